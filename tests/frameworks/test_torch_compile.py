"""`call` and `notify` under torch.compile."""

import ctypes
import functools
import importlib
import pkgutil
import threading
import weakref

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from call_tools import PATIENCE, Tensor, eventually_dead, explode

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # These take Inductor longer than the tests' kernels do.
    slow = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with importlib.import_module("torch._inductor.config").patch(slow):
        yield


@pytest.fixture(params=["aot_eager", "inductor"])
def backend(request):
    return request.param


def compiled(function, backend="aot_eager", **keywords):
    return torch.compile(function, backend=backend, fullgraph=True, **keywords)


def no_recompiling():
    return torch.compiler.set_stance("fail_on_recompile")


def add(a, amount=1):
    return a + amount


class Adder:
    def __init__(self, amount):
        self.amount = amount

    def add(self, a):
        return a + self.amount


def closure(amount):
    return lambda a: a + amount


def interleaved(x, log, stream):
    """Unused results, updates in place, and memory that a compiler would like to reuse."""
    y = x * 2
    first = hl.notify(lambda a: log.append(a.tolist()), y)
    y.add_(1)
    hl.call(lambda a: log.append(a), y)
    hl.call(lambda: log.append("bare"), stream=stream)
    hl.call(lambda a: log.append("unused") or a, x, out=torch.empty_like(x))
    hl.call(lambda a: a[::-1], y, out=y)
    hl.notify(lambda a: log.append(a.tolist()), x)
    x.add_(10)
    hl.call(add, x[:1], out=x[1:])
    hl.notify(lambda a, b: log.append((a.tolist(), b.item())), x, torch.tensor(7))
    return y * 3, first


def check_interleaved(step, device, steps):
    x = torch.zeros(2, device=device)
    stream = hl.device("cpu").create_stream() if device == "cpu" else None
    for n in range(steps):
        log = []
        x.copy_(torch.tensor([n, 2.0]))
        y, task = step(x, log, stream)
        hl.current_stream(device).synchronize(PATIENCE)
        assert (y.tolist(), x.tolist(), task) == ([15, 6 * n + 3], [n + 10, n + 11], None)
        kept = log.pop(1)
        assert device != "cpu" or kept.tolist() == [2 * n + 1, 5]
        assert log == [[2 * n, 4], "bare", "unused", [n, 2], ([n + 10, n + 11], 7)]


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


def test_a_parameter_as_out_and_inference_mode():
    step = compiled(lambda x: hl.call(add, x, out=x))
    weight = torch.zeros(1, requires_grad=True)
    step(weight)
    with torch.inference_mode():
        x = torch.zeros(1)
        step(x)
    assert (weight.item(), x.item()) == (1, 1)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.POINTER(Tensor), ctypes.c_int32] * 2)
def write_user_data(user_data, args, n_args, outs, n_outs):
    ctypes.c_float.from_address(outs[0].data + outs[0].byte_offset).value = user_data
    return 0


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


def unjoined(x):
    hl.call(add, x, out=x, join=False).join()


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
    hl.current_stream().synchronize(PATIENCE)
    assert log == [3]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (unjoined, "join=False needs its Task"),
        (new_object, "made in the graph cannot reach"),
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
    script = """
        import sys
        for name in sys.argv[2:]:
            __import__(name)
        import hostline as hl, torch
        from torch._dynamo.utils import counters

        x = torch.zeros(1)
        fn = eval(sys.argv[1])
        torch.compile(lambda x: hl.call(fn, x, out=x), fullgraph=True)(x)
        print(x.item(), counters["inductor"]["fxgraph_cache_hit"])
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    first = run_script(script, "lambda a: a + 1", "hostline", "torch", env=env, timeout=280)
    second = run_script(script, "lambda a: a - 1", "torch", "hostline", env=env, timeout=280)
    assert "leaked" not in first.stderr
    assert (first.stdout, second.stdout) == ("1.0 0\n", "-1.0 1\n")


@pytest.mark.standin
def test_a_replay_gets_its_own_step_s_values(monkeypatch):
    """Plays Inductor's part, with host tensors in a graph of the stand-in driver."""
    from hostline._torch import internals, site

    def capturing_backend(module, inputs):
        def run(*tensors):
            nonlocal graph, is_capturing
            if graph is None:
                with cu.capture(stream) as graph:
                    is_capturing = True
                    module(*tensors)
                    is_capturing = False
            graph.replay()
            return ()

        operators.extend(str(node.target) for node in module.graph.nodes)
        return run

    stream, graph, is_capturing, operators = cu.Stream(), None, False, []
    call, fill = site._call, torch.Tensor.fill_
    monkeypatch.setattr(internals, "is_gpu", lambda device: True)
    monkeypatch.setattr(site, "_is_capturing", lambda: is_capturing)
    monkeypatch.setattr(site, "_call", lambda *args: call(*args[:3], stream, *args[4:]))
    step = compiled(lambda x, fn, n: hl.call(fn, n, x, out=x), capturing_backend)

    x, log = torch.zeros(1), []
    with cu.Latch(stream):
        for n in (1, 2, 2, 3):
            step(x, lambda n, a, scale=10 * n: log.append(n) or a + scale, n)
            monkeypatch.setattr(
                torch.Tensor, "fill_", lambda *args: hl.launch_hostfunc(stream, True, fill, *args)
            )
        assert log == []
    hl.as_stream(stream).synchronize(PATIENCE)
    assert (x.item(), log, operators.count("hostline.call.default")) == (80, [1, 2, 2, 3], 1)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_calls_are_kept_and_ordered_on_a_gpu(mode):
    check_interleaved(compiled(interleaved, "inductor", mode=mode), "cuda", 5)


@pytest.mark.gpu
def test_reduce_overhead_captures_calls_and_follows_their_values():
    @functools.partial(compiled, backend="inductor", mode="reduce-overhead")
    def step(x, adder, n):
        y = x * 2
        hl.call(adder.add, y, out=y)
        hl.notify(lambda a, n: log.append((a.item(), n, hl.current_run())), y, n)
        return y + 1

    x, log = torch.ones(1, device="cuda"), []
    results = [step(x, Adder(0), 0).clone()]
    with no_recompiling():
        results += [step(x, Adder(n), n).clone() for n in range(1, 20)]
    hl.current_stream().synchronize(PATIENCE)
    assert torch.cat(results).tolist() == [n + 3 for n in range(20)]
    assert [entry[:2] for entry in log] == [(n + 2, n) for n in range(20)]
    assert log[-1][2] > 10, "the calls were not replayed"


@pytest.mark.gpu
def test_reduce_overhead_with_native_host_and_failing_calls():
    @functools.partial(compiled, backend="inductor", mode="reduce-overhead")
    def step(x, host):
        y = x * 2
        hl.call(native, y, out=y)
        hl.call(np.add, y + 1, host, out=y)
        failed = torch.empty_like(y)
        hl.call(explode, y, out=failed, on_error=100)
        return y + failed

    x, native = torch.ones(1, device="cuda"), hl.Native(write_user_data, 10)
    for n in range(5):
        assert step(x, torch.full((1,), float(n))).item() == 111 + n
        with pytest.raises(hl.CallbackError, match="boom"):
            hl.current_stream().synchronize(PATIENCE)


@pytest.mark.gpu
def test_the_user_s_own_capture_keeps_its_values():
    step = compiled(lambda x, n: hl.call(add, x, n, out=x), "inductor")
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    step(x, 1)
    with torch.cuda.graph(graph):
        step(x, 10)
    step(x, 100)
    graph.replay()
    assert x.item() == 111
