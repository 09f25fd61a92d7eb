"""`call` and `notify` under torch.compile."""

import contextvars
import functools
import pkgutil
import threading
import types
import weakref

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, eventually_dead, explode
from support.torch_tools import (
    Adder,
    add,
    check_interleaved,
    compiled,
    interleaved,
    no_recompiling,
    torch,
    write_user_data,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def settle():
    """Once torch uses a GPU, a call with no arrays is queued on its stream."""
    hl.current_stream().synchronize(PATIENCE)


def closure(amount):
    return lambda a: a + amount


def test_calls_are_kept_and_ordered(backend):
    check_interleaved(compiled(interleaved, backend), "cpu", 2)


@pytest.mark.parametrize(
    "make", [closure, lambda n: Adder(n).add, lambda n: functools.partial(add, amount=n)]
)
def test_each_step_runs_its_own_function(make):
    @compiled
    def step(x, fn):
        hl.call(fn, x, out=x)

    x = torch.zeros(1)
    step(x, make(1))
    with no_recompiling():
        for amount in (10, 100, 1000):
            step(x, make(amount))
    assert x.item() == 1111


def test_functions_made_in_the_graph_see_each_step_s_values():
    @compiled
    def step(x, adder, n, log):
        def scale(a, factor=2, *, offset=n):
            nonlocal runs
            runs += 1
            return a * factor + offset

        y = x + 1
        hl.call(adder.add, x, out=x)
        hl.call(functools.partial(add, amount=n), x, out=x)
        hl.call(scale, x, out=x)
        hl.notify(lambda: log.append((n, y.item())))

    runs, log = 0, []
    # Dynamo looks at what a partial is given, and so compiles again when it first changes.
    for n in (0, 1):
        step(torch.full((1,), 10.0 * n), Adder(0), n, log)
    with no_recompiling():
        for n in (2, 3):
            x = torch.full((1,), 10.0 * n)
            step(x, Adder(100 * n), n, log)
            assert x.item() == 223 * n
    settle()
    assert (runs, log) == (4, [(n, 10 * n + 1) for n in range(4)])


def test_python_arguments_pass_untouched_and_never_recompile():
    @compiled
    def step(x, *values):
        hl.notify(lambda a, log, *rest: log.append(rest), x, *values, None, [1, {"k": values[1]}])

    def values(n):
        return n, n / 3, f"step {n}", 2**70 + n, object(), np.float32(n), {n: n}

    log, given = [], [values(n) for n in range(4)]
    step(torch.zeros(1), log, *given[0])
    with no_recompiling():
        for row in given[1:]:
            step(torch.zeros(1), log, *row)
    assert log == [(*row, None, [1, {"k": row[0]}]) for row in given]


def test_numbers_that_the_graph_computes_and_dynamic_shapes(backend):
    @functools.partial(compiled, backend=backend, dynamic=True)
    def step(x, n, rate, log):
        out = x.new_empty(2 * len(x))
        hl.call(
            lambda a, *rest: log.append(rest) or a.repeat(2), x, len(x), n + 1, rate / 3, out=out
        )
        return out

    # torch 2.11 compiles again for each value of a float that the graph does arithmetic on.
    log, rates = [], {n: n + 0.5 if torch.__version__ >= "2.16" else 2.5 for n in (2, 3, 4)}
    step(torch.ones(2), 2, rates[2], log)
    with no_recompiling():
        for n in (3, 4):
            assert step(torch.ones(n), n, rates[n], log).tolist() == [1] * 2 * n
    assert log == [(n, n + 1, pytest.approx(rates[n] / 3, rel=1e-15)) for n in (2, 3, 4)]
    assert [type(value) for value in log[-1]] == [int, int, float]


def test_a_module_s_method_with_state():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.seen, self.step = [], 0

        def record(self, a, step):
            self.seen.append((a.item(), step))

        def forward(self, x):
            hl.notify(self.record, x + 1, self.step)

    model = Model()
    step = compiled(model)
    step(torch.zeros(1))
    with no_recompiling():
        for model.step in (1, 2):
            step(torch.zeros(1))
    assert model.seen == [(1, 0), (1, 1), (1, 2)]


def test_a_step_keeps_nothing_alive():
    step = compiled(lambda x, fn: hl.call(fn, x, out=x))
    step(torch.zeros(1), closure(1))
    fn = closure(2)
    reference = weakref.ref(fn)
    step(torch.zeros(1), fn)
    del fn
    eventually_dead(reference)


def test_outputs_in_every_form():
    def fill(a, out):
        out[0][...], out[2][...] = a.T, 7

    @compiled
    def step(x, array, view):
        wide, count = torch.zeros(3, 4), torch.empty((), dtype=torch.int8)
        hl.call(fill, x, out=(wide[:, ::2], None, count), in_place=True)
        half = x.bfloat16()
        hl.call(lambda a, b: (a + a, b + 1, b + 2), half, array, out=[half, array, view])
        return wide, count, half, array * 2

    x, array, view = torch.arange(6.0).view(2, 3), np.zeros(1), hl.zeros(1, "float64", "cpu")
    wide, count, half, doubled = step(x, array, view)
    assert wide.tolist() == [[0, 0, 3, 0], [1, 0, 4, 0], [2, 0, 5, 0]] and count == 7
    assert half.equal(2 * x.bfloat16())
    assert (array[0], doubled[0], view.numpy()[0]) == (1, 2, 2)


def test_training_runs_each_call_once_and_keeps_gradients():
    def loss(weight, log):
        hidden = weight * weight
        scale = torch.empty_like(hidden)
        hl.call(lambda a, w: log.append(1) or a + w, hidden, weight, out=scale)
        shifted = hidden + 1
        hl.call(add, shifted, out=shifted)
        return (shifted * scale).sum()

    weight, log = torch.tensor([1.0, 2.0], requires_grad=True), []
    value = compiled(loss, "aot_eager_decomp_partition")(weight, log)
    value.backward()
    assert (value.item(), weight.grad.tolist(), log) == (42, [4, 24], [1])


class Scale(torch.autograd.Function):
    """A user's own layer, with calls in both directions."""

    @staticmethod
    def forward(ctx, x, request):
        y, ctx.request = torch.empty_like(x), request
        hl.call(lambda a: a * request.factor, x, out=y)
        hl.notify(lambda a: request.log.append(a.item()), y)
        return y

    @staticmethod
    def backward(ctx, cotangent):
        gradient = torch.empty_like(cotangent)
        hl.notify(lambda a, it: it.log.append(a.item()), cotangent, ctx.request)
        hl.call(lambda a, it: a * it.factor, cotangent, ctx.request, out=gradient)
        hl.notify(lambda a, it: it.log.append(a.item()), gradient, ctx.request)
        return gradient, None


def test_calls_in_an_autograd_function(backend, device):
    step = compiled(lambda x, request: Scale.apply(x, request) * 2, backend)
    x, log = torch.ones(1, device=device.kind, requires_grad=True), []
    first = step(x, types.SimpleNamespace(factor=3, log=log))
    with no_recompiling():
        second = step(x, types.SimpleNamespace(factor=5, log=log))
    settle()
    assert (first.item(), second.item(), log) == (6, 10, [3, 5])
    for y, factor in ((first, 3), (second, 5), (first, 3)):
        log.clear()
        assert torch.autograd.grad(y, x, retain_graph=True)[0].item() == 2 * factor
        settle()
        assert log == [2, 2 * factor]


def test_a_function_runs_in_a_fresh_copy_of_the_context_of_its_step():
    def count():
        log.append(variable.get())
        variable.set("changed")

    def first():
        variable.set("first")
        step()

    variable, log = contextvars.ContextVar("variable", default="unset"), []
    step = compiled(lambda: hl.call(count))
    contextvars.copy_context().run(first)
    step()
    settle()
    assert (log, variable.get()) == (["first", "unset"], "unset")


def test_a_parameter_as_out_and_inference_mode():
    step = compiled(lambda x: hl.call(add, x, out=x))
    weight = torch.zeros(1, requires_grad=True)
    step(weight)
    with torch.inference_mode():
        x = torch.zeros(1)
        step(x)
    assert (weight.item(), x.item()) == (1, 1)


def test_native_and_isolated_functions():
    @compiled
    def step(x, native, worker, n):
        hl.call(native, x, None, out=x)
        hl.call(worker, x, n, out=x)
        hl.call(worker.accumulate, x, out=x)

    x = torch.zeros(1)
    with hl.Isolated(pkgutil.resolve_name, "numpy:add") as worker:
        for n in (1, 2):
            step(x, hl.Native(write_user_data, 10 * n), worker, n)
            assert x.item() == 11 * n


def test_a_failure_raises_at_once_on_the_host():
    step = compiled(lambda x, fn: hl.call(fn, x, out=x))
    with pytest.raises(hl.CallbackError, match="boom"):
        step(torch.zeros(1), explode)
    with pytest.raises(TypeError, match="fn must be a callable"):
        step(torch.zeros(1), "add")


def test_a_cpu_stream_with_on_error_and_max_stall():
    @compiled
    def step(x, fn, stream, max_stall):
        hl.call(fn, x, out=x, stream=stream, on_error=-2, max_stall=max_stall)
        return x * 2

    stream, release = hl.device("cpu").create_stream(), threading.Event()
    assert step(torch.ones(1), add, stream, PATIENCE) == 4
    assert step(torch.ones(1), explode, stream, PATIENCE) == -4
    with pytest.raises(hl.CallbackError, match="boom"):
        hl.check()
    assert step(torch.ones(1), lambda a: release.wait(PATIENCE), stream, 0.01) == -4
    release.set()
    with pytest.raises(hl.CallbackTimeout):
        hl.check()


def test_notifying_on_a_cpu_stream_does_not_wait():
    @compiled
    def step(x):
        hl.notify(lambda a: release.wait(PATIENCE) and log.append(a.item()), x, stream=stream)
        x.add_(1)

    stream, release, log, x = hl.device("cpu").create_stream(), threading.Event(), [], torch.ones(1)
    step(x)
    step(x)
    release.set()
    stream.synchronize(PATIENCE)
    assert log == [1, 2]


def test_a_side_stream_is_refused(cuda):
    with pytest.raises(ValueError, match="not the stream that runs the compiled function"):
        compiled(lambda x, s: hl.notify(print, x, stream=s))(torch.zeros(1), cuda.create_stream())


def new_object(x):
    hl.call(Adder(1).add, x, out=x)


def assigning(x):
    def count(a):
        nonlocal amount
        amount += 1
        return a

    amount = 0
    hl.call(count, x, out=x)
    x.add_(amount)


def branching(x):
    def branch(a):
        hl.notify(len, a)
        return a + 1

    x.copy_(torch.cond(x.sum() == 0, branch, branch, (x,)))


def test_a_call_in_a_branch_is_refused():
    with pytest.raises(Exception, match="cannot be compiled inside cond"):
        compiled(branching)(torch.zeros(1))


def test_launch_hostfunc():
    log = []
    compiled(lambda: hl.launch_hostfunc(None, True, lambda n: log.append(n), n=3))()
    settle()
    assert log == [3]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (new_object, "cannot be passed to a host function"),
        (assigning, "count assigns to amount"),
    ],
)
def test_what_a_graph_cannot_hold_breaks_it(step, message):
    x = torch.zeros(1)
    with pytest.raises(Exception, match=message):
        compiled(step)(x)
    torch.compiler.reset()
    torch.compile(step, backend="aot_eager")(x)
    assert x.item() == 1


def test_threads_keep_their_own_values():
    @compiled
    def step(x, n, meet, stream):
        hl.call(lambda a: meet.wait(PATIENCE), x, stream=stream)
        hl.call(add, x, n, out=x)

    xs, meet = [torch.zeros(1), torch.zeros(1)], threading.Barrier(2)
    streams = [hl.device("cpu").create_stream() for _ in xs]
    step(torch.zeros(1), 0, threading.Barrier(1), streams[0])
    threads = [
        threading.Thread(target=step, args=(xs[n], n + 1, meet, streams[n])) for n in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [x.item() for x in xs] == [1, 2]


def test_either_order_of_imports_and_a_shared_cache(run_script, tmp_path):
    """The second process finds the first one's graph, whose key now means another function."""

    def child(arg0, arg1, arg2):
        import sys

        for name in sys.argv[2:]:
            __import__(name)
        import torch
        from torch._dynamo.utils import counters

        import hostline as hl

        x = torch.zeros(1)
        fn = eval(arg0)
        torch.compile(lambda x: hl.call(fn, x, out=x), fullgraph=True)(x)
        print(x.item(), counters["inductor"]["fxgraph_cache_hit"])

    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    first = run_script(child, "lambda a: a + 1", "hostline", "torch", env=env, timeout=280)
    second = run_script(child, "lambda a: a - 1", "torch", "hostline", env=env, timeout=280)
    assert "leaked" not in first.stderr
    assert (first.stdout, second.stdout) == ("1.0 0\n", "-1.0 1\n")
