"""hostline.jax beside JAX's own callbacks, on JAX's default device."""

import contextvars
import functools
import gc
import inspect
import types
import weakref

import numpy as np
import pytest

import hostline as hl
from support.call_tools import eventually, eventually_dead, explode
from support.samples import ML_TYPES, NUMPY_TYPES, assert_same, noise

jax = pytest.importorskip("jax")
ours = pytest.importorskip("hostline.jax")
jnp = jax.numpy
theirs = types.SimpleNamespace(
    pure_callback=jax.pure_callback, io_callback=pytest.importorskip("jax.experimental").io_callback
)
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def agree(program, *args):
    """Runs `program(callbacks, log, *args)` both ways, and compares the results and the logs."""
    outcomes = []
    for callbacks in (ours, theirs):
        log = []
        result = jax.jit(lambda *a, c=callbacks, log=log: program(c, log, *a))(*args)
        jax.block_until_ready(result)
        jax.effects_barrier()
        outcomes.append(jax.tree.map(lambda a: (a.dtype, np.asarray(a).tolist()), (result, log)))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


@pytest.mark.parametrize("name", ["pure_callback", "io_callback"])
def test_signatures(name):
    def parameters(callbacks):
        listed = inspect.signature(getattr(callbacks, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in listed]

    assert parameters(ours) == parameters(theirs)


def test_pytrees_keywords_strides_and_wide_results():
    def host(pair, *, scale):
        a, empty = pair["a"], pair["b"][0]
        return {"t": np.asarray(a).T, "rest": (np.float64(scale) * 2, None, 7, empty)}

    def program(callbacks, _, x):
        shapes = {"t": x.T, "rest": (x[0, 0], None, jnp.int32(0), x[:0])}
        return callbacks.pure_callback(host, shapes, {"a": x, "b": [x[:0]]}, scale=1.5)

    assert agree(program, X)[0]["rest"][0][1] == 3


def test_every_dtype_arrives_bit_for_bit_outside_jit_too():
    with jax.enable_x64():
        arrays = [noise((5,), name) for name in NUMPY_TYPES + ML_TYPES]
        results = ours.pure_callback(lambda *all: [a[::-1] for a in all], arrays, *arrays)
        for result, array in zip(results, arrays, strict=True):
            assert_same(np.asarray(result), array[::-1].copy())


@pytest.mark.parametrize(
    "method",
    ["sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized"],
)
def test_vmap(method):
    def program(callbacks, log, x):
        def host(a, b):
            log.append(np.array(a.shape + b.shape))
            return a + b

        add = lambda a, b: callbacks.pure_callback(host, a, a, b, vmap_method=method)  # noqa: E731
        return jax.vmap(add, in_axes=(1, None))(x, x[:, 0])

    agree(program, X)


def test_scan_cond_and_ordered_effects_mixed_with_jaxs_own():
    def program(callbacks, log, x):
        def step(total, row):
            callbacks.io_callback(log.append, None, row, ordered=True)
            theirs.io_callback(log.append, None, -row, ordered=True)
            doubled = lambda: callbacks.io_callback(lambda a: a * 2, row, row, ordered=True)  # noqa: E731
            summed = lambda: callbacks.pure_callback(np.add, row, row, total)  # noqa: E731
            return jax.lax.cond(row[0] == 4, doubled, summed), total

        return jax.lax.scan(step, x[0], x)

    assert len(agree(program, X)[1]) == 6


def test_unused_effects_stay_and_unused_pure_calls_go():
    def program(callbacks, log, x):
        callbacks.pure_callback(explode, x, x)
        jax.vmap(lambda row: callbacks.io_callback(log.append, None, row))(x)

    assert len(agree(program, X)[1]) == 3


def test_sharding_over_several_devices(run_script):
    def child():
        import jax

        import hostline.jax as ours

        mesh = jax.sharding.Mesh(jax.devices(), "x")
        split = jax.sharding.PartitionSpec("x")
        x = jax.device_put(np.arange(4.0), jax.sharding.NamedSharding(mesh, split))

        def flip(a):
            return ours.pure_callback(np.flip, a, a)

        assert jax.jit(flip)(x).tolist() == [3, 2, 1, 0]

        def ordered(a):
            return ours.io_callback(np.flip, a, a, ordered=True)

        # In JAX 0.10.1, XLA refuses this with JAX's own io_callback too.
        assert jax.__version__ == "0.10.1" or jax.jit(ordered)(x).tolist() == [3, 2, 1, 0]
        each = jax.shard_map(flip, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        assert jax.jit(each)(x).tolist() == [1, 0, 3, 2]

        def impure(a):
            return ours.io_callback(np.flip, a, a)

        each = jax.shard_map(impure, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        assert "@hostline_callback" in jax.jit(each).lower(x).as_text()
        assert jax.jit(each)(x).tolist() == [1, 0, 3, 2]

    run_script(child, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})


@pytest.mark.parametrize("name", ["int2", "int4", "uint2", "uint4", "float4_e2m1fn"])
@pytest.mark.parametrize("api", ["pure_callback", "io_callback"])
def test_types_narrower_than_a_byte(name, api):
    def host(a, *, rows):
        assert a.dtype == rows.dtype == dtype and not a.flags.writeable
        return a[::-1], rows.T, a.astype(np.float32)

    def program(a, rows):
        like = (a, rows.T, jax.ShapeDtypeStruct(a.shape, np.float32))
        return getattr(ours, api)(host, like, a, rows=rows, **order)

    dtype, order = jnp.dtype(name), {"ordered": True} if api == "io_callback" else {}
    every = np.arange(4 if name.endswith("2") else 16, dtype=np.uint8).view(dtype)
    odd = np.resize(every, (3, 5))
    results = jax.jit(program)(every, odd)
    for result, expected in zip(results, (every[::-1], odd.T, every.astype("f4")), strict=True):
        assert result.dtype == expected.dtype
        assert np.asarray(result).astype("f4").tobytes() == expected.astype("f4").tobytes()


def test_custom_vjp():
    @jax.custom_vjp
    def sine(x):
        return ours.pure_callback(np.sin, x, x, vmap_method="expand_dims")

    def backward(x, g):
        return (g * ours.pure_callback(np.cos, x, x, vmap_method="expand_dims"),)

    sine.defvjp(lambda x: (sine(x), x), backward)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(sine)))(X[0]), np.cos(X[0]), rtol=1e-6)


def test_x64_is_as_it_was_where_the_callback_was_traced():
    big = np.zeros(1 << 16)  # JAX runs a small program on the calling thread.
    with jax.enable_x64():
        program = jax.jit(lambda x: ours.pure_callback(lambda a: (a[0] + 2**-40,), x[0], x.sort()))
        assert program(big).item() == 2**-40


def test_a_function_runs_in_a_fresh_copy_of_the_context_that_traced_it():
    def read():
        value = variable.get()
        variable.set(-1)
        return value

    def within(value, function):
        variable.set(value)
        return function()

    variable = contextvars.ContextVar("variable", default=0)
    eager = lambda: ours.io_callback(read, np.int32(0)).item()  # noqa: E731
    jitted = jax.jit(lambda: ours.io_callback(read, np.int32(0)))
    lowered = contextvars.copy_context().run(within, 7, jitted.trace).lower().compile()
    assert [lowered().item(), lowered().item(), variable.get()] == [7, 7, 0]
    assert [contextvars.copy_context().run(within, n, eager) for n in (1, 2)] == [1, 2]


def test_a_function_and_the_workers_it_starts_keep_subnormal_numbers(run_script):
    def child():
        import jax

        import hostline.jax as ours

        tiny, stream = np.float32([1e-40]), hl.device("cpu").create_stream()

        def log(a):
            tasks.append(hl.call(np.log, tiny, stream=stream))
            return np.log(a)

        tasks = []
        print(jax.jit(lambda x: ours.pure_callback(log, x, x))(tiny)[0], tasks[0].result()[0])

    logarithms = map(float, run_script(child).stdout.split())
    assert list(logarithms) == [pytest.approx(-92.10341)] * 2


def failure(callbacks, api, host):
    with pytest.raises(Exception) as caught:
        jax.jit(lambda x: getattr(callbacks, api)(host, x, x))(X).block_until_ready()
    # An effect's failure is raised once more, by whatever next waits for effects.
    jax._src.dispatch.runtime_tokens.clear()
    return caught.value


@pytest.mark.parametrize("api", ["pure_callback", "io_callback"])
def test_an_exception_is_logged_and_reaches_the_caller(api, caplog):
    error = failure(ours, api, explode)
    assert 'raise ValueError("boom")' in str(error) and "ValueError: boom" in str(error)
    (record,) = caplog.records
    assert (record.levelname, record.getMessage()) == ("ERROR", f"hostline.jax.{api} failed")
    assert record.exc_info[0] is ValueError
    assert type(error) is type(failure(theirs, api, explode))


@pytest.mark.parametrize(
    ("host", "facts"),
    [
        (np.ravel, ["Incorrect output shape for return value #0", "(12,)", "(3, 4)"]),
        (np.int32, ["Incorrect output dtype for return value #0", "int32", "float32"]),
        (lambda a: (a, a), ["Mismatched number of outputs from callback", " 1", " 2"]),
        (lambda a: None, ["Mismatched number of outputs from callback", " 1", " 0"]),
    ],
)
def test_wrong_results_fail_as_jax_s_do(host, facts):
    errors = [failure(callbacks, "pure_callback", host) for callbacks in (ours, theirs)]
    assert type(errors[0]) is type(errors[1])
    for error in errors:
        line = next(line for line in str(error).splitlines() if line.startswith("RuntimeError: "))
        assert all(fact in line for fact in facts)
    assert str(errors[0]).startswith("INTERNAL")


def test_misuse():
    with pytest.raises(ValueError, match="vmap_method is 'all'"):
        ours.pure_callback(np.sin, X, X, vmap_method="all")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        ours.pure_callback(np.sin, np.zeros(1), X)
    with pytest.raises(TypeError, match="must be a callable"):
        ours.io_callback(3, None)
    with pytest.raises(ValueError, match="Pure callbacks do not support JVP.*custom_vjp"):
        jax.grad(lambda x: ours.pure_callback(np.sin, x, x))(1.0)
    with pytest.raises(ValueError, match="IO callbacks do not support JVP.*stop_gradient"):
        jax.grad(lambda x: ours.io_callback(np.sin, x, x))(1.0)
    for transform in (jax.grad, jax.jit):
        with pytest.raises(TypeError, match="hostline.jax.pure_callback"):
            transform(lambda x: hl.call(np.sin, x))(1.0)
    with pytest.raises(ValueError, match="cannot be vmapped"):
        jax.vmap(lambda x: ours.io_callback(print, None, x, ordered=True))(X)


def test_a_callback_goes_with_its_program():
    def host(a):
        return a

    def run(function):
        return jax.jit(lambda x: ours.pure_callback(function, x, x))(X)

    result, reference = run(host), weakref.ref(host)
    del host
    np.testing.assert_array_equal(result, X)
    eventually(lambda: jax.clear_caches() or (gc.collect(), reference())[1] is None)


def test_random_keys_and_float0_cross_as_with_jax():
    nothing = jax.ShapeDtypeStruct((2,), jax.dtypes.float0)

    def program(callbacks, _, keys):
        empty = callbacks.pure_callback(lambda: np.zeros(2, jax.dtypes.float0), nothing)
        like = jax.random.key_data(keys)
        return callbacks.pure_callback(lambda k, e: np.asarray(k) + len(e), like, keys, empty)

    agree(program, jax.random.split(jax.random.key(0), 3))


@pytest.mark.parametrize("api", ["pure_callback", "io_callback"])
def test_eager_callbacks_share_a_compilation_and_each_get_their_own_context(monkeypatch, api):
    def read(a):
        return a * variable.get() + (np.geterr()["divide"] == "ignore")

    def call(step):
        variable.set(np.float32(step))
        with hl.span(f"step {step}"), np.errstate(divide="ignore" if step % 2 else "warn"):
            return getattr(ours, api)(read, X, X)

    variable, lowered, register = contextvars.ContextVar("variable"), [], hl._core._xla_register
    monkeypatch.setattr(hl._core, "_xla_register", lambda *a: lowered.append(a) or register(*a))
    results = [contextvars.copy_context().run(call, step) for step in range(4)]
    for step, result in enumerate(results):
        assert_same(np.asarray(result), X * step + step % 2)
    assert len(lowered) == 1


def test_an_eager_callback_lets_go_of_its_context():
    def call():
        variable.set(value := np.ones(1))
        ours.pure_callback(np.negative, X, X).block_until_ready()
        ours.io_callback(lambda: None, None)
        jax.effects_barrier()
        return weakref.ref(value)

    variable = contextvars.ContextVar("variable")
    eventually_dead(contextvars.Context().run(call))


def test_results_under_shard_map_vary_as_the_arguments_do(run_script):
    def program():
        import jax

        from hostline.jax import io_callback, pure_callback

        whole, split = jax.sharding.PartitionSpec(), jax.sharding.PartitionSpec("data")
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
        data = np.arange(8, dtype=np.float32)

        def step(callback, weight, x):
            carried, _ = jax.lax.scan(lambda a, _: (callback(np.sin, a, a), None), x, length=2)
            scale = callback(np.exp, weight, weight)  # This one is equal on all devices.
            return jax.grad(lambda w: (w * carried).sum())(weight), scale

        for callback in pure_callback, io_callback:
            each = functools.partial(step, callback)
            each = jax.shard_map(each, mesh=mesh, in_specs=(whole, split), out_specs=whole)
            gradient, scale = jax.jit(each)(np.float32(0), data)
            np.testing.assert_allclose([gradient, scale], [np.sin(np.sin(data)).sum(), 1], 1e-5)
        eager = jax.shard_map(
            lambda x: pure_callback(np.flip, x, x), mesh=mesh, in_specs=split, out_specs=split
        )
        assert eager(data).tolist() == [3, 2, 1, 0, 7, 6, 5, 4]

    run_script(program, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"})


def test_a_callback_is_let_go_at_the_exit_whichever_handler_runs_last(run_script):
    def child():
        weakref.finalize(weakref, int)
        import jax
        import numpy as np

        import hostline as hl
        import hostline.jax

        _stream = hl.device("cpu").create_stream()
        jax.jit(lambda x: hostline.jax.pure_callback(lambda a: a, x, x))(np.float32(0))

    assert "leaked" not in run_script(child).stderr


@pytest.mark.parametrize("side", [0, 3, 200])
def test_small_and_large_arrays_follow_the_same_rules(side):
    def host(a):
        kept.append((a, a.flags.writeable, hl.current_run(), variable.get()))
        variable.set("changed")
        return (a + 1).T

    kept, variable = [], contextvars.ContextVar("variable", default="fresh")
    x = np.arange(side * side, dtype=np.float32).reshape(side, side)
    program = jax.jit(lambda a: ours.io_callback(host, a, a * 1))
    assert_same(np.asarray(program(program(x))), x + 2)
    jax.effects_barrier()
    assert [run[1:] for run in kept] == [(False, 0, "fresh")] * 2
    assert_same(kept[0][0], x)
