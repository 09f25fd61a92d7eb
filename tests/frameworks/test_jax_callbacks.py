"""hostline.jax beside JAX's own callbacks, on JAX's default device."""

import ctypes
import gc
import inspect
import types
import weakref

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from call_tools import eventually, explode
from samples import ML_TYPES, NUMPY_TYPES, assert_same, noise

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
    script = """
        import jax, numpy as np, hostline.jax as ours
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        split = jax.sharding.PartitionSpec("x")
        x = jax.device_put(np.arange(4.0), jax.sharding.NamedSharding(mesh, split))
        flip = lambda a: ours.pure_callback(np.flip, a, a)
        assert jax.jit(flip)(x).tolist() == [3, 2, 1, 0]
        ordered = lambda a: ours.io_callback(np.flip, a, a, ordered=True)
        assert jax.jit(ordered)(x).tolist() == [3, 2, 1, 0]
        each = jax.shard_map(flip, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        assert jax.jit(each)(x).tolist() == [1, 0, 3, 2]
        flip = lambda a: ours.io_callback(np.flip, a, a)
        each = jax.shard_map(flip, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        assert "@hostline_callback" in jax.jit(each).lower(x).as_text()
        assert jax.jit(each)(x).tolist() == [1, 0, 3, 2]
    """
    run_script(script, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (explode, r'(?s)ValueError: boom.*raise ValueError\("boom"\)'),
        (np.ravel, r"shape \(12,\) but its output has \(3, 4\)"),
        (np.int32, "dtype int32 but its output has float32"),
        (lambda a: (a, a), "2 results"),
    ],
)
def test_errors_reach_the_caller(host, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.jit(lambda x: ours.pure_callback(host, x, x))(X).block_until_ready()


def test_misuse():
    with pytest.raises(ValueError, match="vmap_method is 'all'"):
        ours.pure_callback(np.sin, X, X, vmap_method="all")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        ours.pure_callback(np.sin, np.zeros(1), X)
    with pytest.raises(TypeError, match="must be a callable"):
        ours.io_callback(3, None)
    with pytest.raises(ValueError, match="custom_jvp"):
        jax.grad(lambda x: ours.pure_callback(np.sin, x, x))(1.0)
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


def test_the_gpu_handler_on_a_frame_laid_out_as_xla_does():
    def words(*values):
        kept.append((ctypes.c_uint64 * len(values))(*values))
        return ctypes.addressof(kept[-1])

    def callback(body):
        kept.append(ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.POINTER(ctypes.c_uint64))(body))
        return ctypes.cast(kept[-1], ctypes.c_void_p).value

    def run(host):
        key = hl._core._xla_register(host, 1, 1)
        token, array = words(0, 0, 17, 0, 0, 0), words(0, 0, 11, x.address, 2, words(3, 4))
        buffers = (0, 0, 2, 0, words(token, array))
        attributes = (0, 0, 1, words(3), 0, words(words(9, words(key))))
        status = handler(words(0, 0, api, 0, 3, *buffers, *buffers, *attributes))
        hl._core._xla_forget(key)
        return status

    kept, errors, stream, x = [], [], cu.Stream(), cu.upload(X)
    create_error = callback(lambda request: errors.append(ctypes.string_at(request[2])) or 1)
    get_stream = callback(lambda request: request.__setitem__(3, stream.handle) or 0)
    api = words(0, 0, 0, 0, 0, 0, create_error, 0, 0, 0, get_stream)
    handler = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)(hl._core._xla_handler(True))
    assert run(lambda a: (a + 1,)) == 0
    np.testing.assert_array_equal(x.numpy(stream), X + 1)
    assert run(explode) == 1
    assert b"ValueError: boom" in errors[0]
    stream.synchronize()
