"""hostline.torch.pure_callback, beside the same mathematics in torch."""

import contextvars
import functools
import pkgutil
import signal
import threading
import weakref

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, eventually_dead, explode
from support.torch_tools import compiled, torch

pure_callback = pytest.importorskip("hostline.torch").pure_callback
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.usefixtures("fresh_compiler")

METHODS = ["sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized"]
close = torch.testing.assert_close


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return compiled if request.param == "compiled" else lambda function: function


def random(*shape, device="cpu"):
    values = np.random.default_rng(shape).normal(size=shape)
    return torch.tensor(values, device=device, requires_grad=True)


def wave(x, y, method=None):
    return pure_callback(
        lambda a, n, b: n * np.sin(a) * b,
        x,
        x,
        2,
        y,
        vjp=lambda a, n, b, g: (g * n * np.cos(a) * b, g * n * np.sin(a)),
        vmap_method=method,
    )


def reference(x, y, method=None):
    return 2 * x.sin() * y


def scale(x, factor):
    return pure_callback(lambda a: a * factor, x, x, vjp=lambda a, g: g * factor)


def with_gradients(function, *inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result.square().sum(), inputs)


def test_gradcheck():
    assert torch.autograd.gradcheck(wave, (random(2, 3), random(3, 2).T))
    z = torch.tensor([1 + 2j], dtype=torch.complex128, requires_grad=True)
    square = lambda z: pure_callback(np.square, z, z, vjp=lambda a, g: 2 * g * a.conj())  # noqa: E731
    assert torch.autograd.gradcheck(square, z)
    assert torch.autograd.gradcheck(lambda z: square(z.conj()).conj(), z)


def test_opcheck():
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.extend([(operator, args)] * (operator.namespace == "hostline"))
            return operator(*args, **kwargs or {})

    calls = []
    with Recorder():
        wave(random(3), random(3))
    ((operator, args),) = calls
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_several_results_of_any_type_and_gradients_that_are_none(run):
    def host(a, index, weights, b):
        return a.T * weights, index[::-1], 1.5

    def vjp(a, index, weights, b, g, for_index, for_scalar):
        assert (for_index.tolist(), for_scalar) == ([0, 0], 0)
        return (g * weights).T, None, None

    def layer(x, index, y):
        like = (x.T, index, torch.empty((), dtype=torch.bfloat16, device="meta"))
        return pure_callback(host, like, x, index, weights, y, vjp=vjp)

    x, y, weights = random(2, 3), random(1), np.array([1.0, 2.0])
    scaled, flipped, scalar = run(layer)(x, torch.tensor([4, 5]), y)
    close(scaled, x.T * torch.tensor(weights))
    assert (flipped.tolist(), scalar.item(), scalar.dtype) == ([5, 4], 1.5, torch.bfloat16)
    scaled.sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([[1] * 3, [2] * 3], [0])


def test_no_tensor_arguments_and_inference_mode(run):
    like = torch.empty(3, dtype=torch.int64, device="meta")
    with torch.inference_mode():
        assert run(lambda n: pure_callback(np.arange, like, n))(3).tolist() == [0, 1, 2]


def test_compiled_with_dynamic_shapes(backend):
    step = compiled(lambda x, y: wave(wave(x, y), y), backend, dynamic=True)
    twice = lambda x, y: reference(reference(x, y), y)  # noqa: E731
    for n in (2, 3):
        x, y = random(n, 4), random(n, 4)
        with torch.compiler.set_stance("fail_on_recompile" if n > 2 else "default"):
            close(with_gradients(step, x, y), with_gradients(twice, x, y))


def test_each_backward_gets_its_own_forward_s_values_on_any_thread(run):
    step, x = run(scale), random(1)
    results = [step(x, 0.5)]
    with torch.compiler.set_stance("fail_on_recompile"):
        results += [step(x, factor) for factor in (2.0, 3.0)]
    gradients = []
    thread = threading.Thread(
        target=lambda: gradients.extend(torch.autograd.grad(y, x)[0].item() for y in results)
    )
    thread.start()
    thread.join()
    assert gradients == [0.5, 2, 3]


def test_functions_live_as_long_as_the_autograd_graph(run):
    step, x = run(lambda x, vjp: pure_callback(np.sin, x, x, vjp=vjp)), random(1)
    step(x, functools.partial(np.multiply))
    vjp = functools.partial(np.multiply)
    y, alive = step(x, vjp), weakref.ref(vjp)
    del vjp
    assert alive() is not None
    del y
    eventually_dead(alive)


def test_an_unused_result_is_dropped_and_needs_no_vjp():
    @compiled
    def step(x):
        pure_callback(explode, x, x)
        return x.sum(), pure_callback(np.sort, x, x)

    x = random(2)
    step(x)[0].backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("method", METHODS)
def test_vmap_and_its_gradients(method):
    def nested(function):
        inner = torch.vmap(functools.partial(function, method=method), in_dims=(1, None))
        return torch.vmap(inner, in_dims=(0, None))

    def per_example(function):
        gradient = torch.func.grad(lambda x, y: function(x, y, method).sum(), argnums=(0, 1))
        return torch.vmap(gradient, in_dims=(0, None))

    x, y = random(2, 3, 4), random(3)
    close(with_gradients(nested(wave), x, y), with_gradients(nested(reference), x, y))
    close(per_example(wave)(x[0].T, y), per_example(reference)(x[0].T, y))
    jacobian = torch.func.jacrev(wave)(y, y, method)
    close(jacobian, torch.func.jacrev(reference)(y, y))


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("sequential", [(3,), (3,)]),
        ("expand_dims", [(2, 3), (1, 3)]),
        ("broadcast_all", [(2, 3), (2, 3)]),
        ("legacy_vectorized", [(2, 3), (3,)]),
    ],
)
def test_what_each_vmap_method_passes(method, shapes):
    def host(a, b):
        assert [a.shape, b.shape] == shapes
        return a + b

    x, y = random(2, 3), random(3)
    close(torch.vmap(lambda a: pure_callback(host, a, a, y, vmap_method=method))(x), x + y)


@pytest.mark.parametrize("method", ["sequential", "expand_dims"])
def test_transforms_inside_a_compiled_function(method):
    def program(function, x, y):
        gradient = torch.func.grad(lambda x, y: function(x, y, method).sum(), argnums=1)
        mapped = torch.vmap(lambda a: function(a, y, method))(x)
        return mapped + torch.vmap(gradient, in_dims=(0, None))(x.detach(), y.detach())

    x, y = random(2, 3), random(3)
    ours, theirs = functools.partial(program, wave), functools.partial(program, reference)
    close(with_gradients(compiled(ours), x, y), with_gradients(theirs, x, y))


@pytest.mark.parametrize("way", ["reentrant", "eager", "compiled"])
def test_checkpointing_runs_the_function_again(way):
    def sine(a):
        log.append(1)
        return np.sin(a)

    def block(x):
        return pure_callback(sine, x, x, vjp=lambda a, g: g * np.cos(a)).square()

    def step(x):
        return checkpoint(block, x, use_reentrant=way == "reentrant")

    x, log = random(3), []
    (compiled(step, "aot_eager_decomp_partition") if way == "compiled" else step)(
        x
    ).sum().backward()
    close(x.grad, (2 * x).sin())
    assert len(log) == 2


def test_ctrl_c_a_nested_callback_and_a_kept_argument(run):
    def outer(a):
        kept.append(a)
        return scale(torch.tensor(a), 3)

    def overwrite(x):
        y = x + 1
        return pure_callback(outer, y, y) + 1

    x, kept = torch.ones(2), []
    assert run(overwrite)(x).tolist() == [7, 7] and kept[0].tolist() == [2, 2]
    with pytest.raises(KeyboardInterrupt):
        run(lambda x: pure_callback(lambda a: signal.raise_signal(signal.SIGINT), x, x))(x)


def test_the_vjp_runs_in_the_context_of_the_forward_line(run):
    variable, x = contextvars.ContextVar("variable", default=0.0), random(1)
    step = run(lambda x: pure_callback(np.sin, x, x, vjp=lambda a, g: g * variable.get()))
    context = contextvars.copy_context()
    context.run(variable.set, 7.0)
    context.run(step, x).backward()
    assert x.grad.item() == 7


def test_isolated_functions():
    x, ufunc = random(3), functools.partial(hl.Isolated, pkgutil.resolve_name)
    with ufunc("numpy:multiply") as multiply:
        y = pure_callback(lambda a: a * a / 2, x, x, vjp=multiply)
        close(torch.autograd.grad(y.sum(), x)[0], x)
        close(pure_callback(multiply, x, x, x), x * x)


def test_an_object_made_in_the_graph_breaks_it():
    class Doubler:
        def __call__(self, a):
            return a * 2

    step, x = lambda x: pure_callback(Doubler(), x, x) + 1, torch.ones(1)
    assert torch.compile(step, backend="aot_eager")(x).item() == 3


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda a, b, g: g, "vjp returned 1 gradients for 2 tensor arguments"),
        (lambda a, b, g: (g, g, g), "vjp returned 3 gradients for 2"),
        (lambda a, b, g: (g, g[:1]), r"shape \(1,\) for tensor argument 1, which needs \(3,\)"),
        (lambda a, b, g: (g, np.float32(g)), "vjp.*float32.*float64"),
        (explode, "vjp explode.*boom"),
    ],
)
def test_a_bad_vjp(vjp, message):
    x = random(3)
    with pytest.raises(hl.CallbackError, match=message):
        pure_callback(np.add, x, x, x, vjp=vjp).sum().backward()


def test_a_gradient_with_no_vjp(run):
    y = run(lambda x: pure_callback(np.sin, x, x))(random(3))
    with pytest.raises(RuntimeError, match="backward pass has reached sin, which has no vjp"):
        y.sum().backward()


def test_other_derivatives_are_refused():
    x = random(1)
    (gradient,) = torch.autograd.grad(wave(x, x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="has no second derivative"):
        gradient.backward()
    with pytest.raises(RuntimeError, match="has no second derivative"):
        torch.func.grad(torch.func.grad(lambda x: wave(x, x)))(x[0])
    with pytest.raises(NotImplementedError, match="forward-mode derivatives are not supported"):
        torch.func.jvp(wave, (x, x), (x, x))


def test_misuse():
    x = torch.ones(2)
    with pytest.raises(TypeError, match="result_like must be a tensor"):
        pure_callback(np.sin, (2,), x)
    with pytest.raises(TypeError, match="vjp must be a callable, not 3"):
        pure_callback(np.sin, x, x, vjp=3)
    with pytest.raises(ValueError, match="vmap_method is 'all'"):
        pure_callback(np.sin, x, x, vmap_method="all")
    with pytest.raises(NotImplementedError, match="needs vmap_method"):
        torch.vmap(lambda a: pure_callback(np.sin, a, a))(x)
    with pytest.raises(hl.CallbackError, match=r"shape \(\) but its output has \(2,\)"):
        pure_callback(np.sum, x, x)


@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_training_on_a_gpu(mode):
    def loss(x, y):
        return wave(x * 2, y) + 1

    step = loss if mode == "eager" else compiled(loss, "inductor", mode=mode)
    for n in range(5):
        x, y = random(3, device="cuda") + n, random(3, device="cuda")
        expected = with_gradients(lambda x, y: reference(x * 2, y) + 1, x, y)
        close(with_gradients(step, x, y), expected)


def test_captured_forward_and_backward_and_a_failure():
    x = random(3, device="cuda")
    graphed = torch.cuda.make_graphed_callables(
        lambda x: wave(x, x), (x.detach().requires_grad_(),)
    )
    for n in range(3):
        y = x + n
        close(with_gradients(graphed, y), with_gradients(lambda x: reference(x, x), y))
    failed = pure_callback(explode, x, x)
    with pytest.raises(hl.CallbackError, match="boom"):
        hl.current_stream().synchronize(PATIENCE)
    assert failed.isnan().all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_replays_both_directions_and_tells_every_failure(dynamic):
    def double(a):
        runs.append(hl.current_run())
        return 2 * a

    def layer(x):
        return pure_callback(double, x, x + 1, vjp=explode) + 1

    step, runs = compiled(layer, "inductor", mode="reduce-overhead", dynamic=dynamic), []
    for n in range(4):
        x = torch.full((3,), float(n), device="cuda", requires_grad=True)
        torch.compiler.cudagraph_mark_step_begin()
        (y := step(x)).backward(torch.ones_like(x))
        with pytest.raises(hl.CallbackError, match="boom") as caught:
            hl.current_stream().synchronize(PATIENCE)
        assert y.tolist() == [2 * n + 3] * 3 and x.grad.isnan().all()
    assert runs == [0, 0, 1, 2] and caught.value.run == 2


def test_the_functions_find_autocast_off_and_autograd_on(device, run):
    def square(a):
        return torch.tensor(a) @ torch.tensor(a)

    def vjp(a, g):
        a = torch.tensor(a, requires_grad=True)
        return torch.autograd.grad(a @ a, a, torch.tensor(g))[0]

    x = torch.full((1, 1), 1.001, device=device.kind, requires_grad=True)
    with torch.autocast("cpu"):
        y = run(lambda x: pure_callback(square, x, x, vjp=vjp))(x)
    assert [y.item(), torch.autograd.grad(y, x)[0].item()] == pytest.approx([1.002001, 2.002])


@pytest.mark.parametrize("saves_callback", [False, True])
def test_a_selective_checkpoint_that_saves_every_other_operator(saves_callback):
    def policy(_, operator, *args, **keywords):
        return saves_callback or "hostline" not in str(operator)

    make_contexts = torch.utils.checkpoint.create_selective_checkpoint_contexts
    contexts, inputs = functools.partial(make_contexts, policy), (random(3), random(3))
    saved = functools.partial(checkpoint, wave, use_reentrant=False, context_fn=contexts)
    close(with_gradients(saved, *inputs), with_gradients(reference, *inputs))


def test_a_tuple_from_the_vjp_is_never_one_gradient():
    x = random(2)
    y = pure_callback(np.multiply, x, x, 2.0, vjp=lambda a, k, g: (g.sum(), 0.0))
    with pytest.raises(hl.CallbackError, match="returned 2 gradients for 1 tensor"):
        y.sum().backward()


def to_bfloat16_and_back():
    def pack(tensor):
        return tensor.dtype, tensor.bfloat16() if tensor.is_floating_point() else tensor.clone()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda it: it[1].to(it[0]))


@pytest.mark.parametrize(
    "hooks", [lambda: torch.autograd.graph.save_on_cpu(pin_memory=True), to_bfloat16_and_back]
)
def test_hooks_that_save_copies_of_tensors(device, run, hooks):
    step, x = run(scale), random(2, device=device.kind)
    with hooks():
        results = [step(x, factor) for factor in (2, 3)]
        assert not step(x.detach(), 2).requires_grad
    assert [torch.autograd.grad(y.sum(), x)[0].tolist() for y in results] == [[2, 2], [3, 3]]


def test_a_vectorized_backward_pass_of_a_plain_forward_pass():
    x = random(3)
    y = wave(x, x, "expand_dims")
    row = lambda cotangent: torch.autograd.grad(y, x, cotangent, retain_graph=True)[0]  # noqa: E731
    jacobian = torch.func.jacrev(lambda x: reference(x, x))(x)
    close(torch.vmap(row)(torch.eye(3, dtype=x.dtype)), jacobian)
