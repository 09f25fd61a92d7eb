"""Compiled calls on a GPU: in the CUDA graphs of mode="reduce-overhead", and in the user's own."""

import collections
import contextvars
import functools
import threading

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, explode, held, take_failures
from support.torch_tools import (
    Adder,
    add,
    check_interleaved,
    compiled,
    graphed,
    interleaved,
    no_recompiling,
    replayed_graphs,
    torch,
    write_user_data,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_calls_are_kept_and_ordered_on_a_gpu(mode):
    check_interleaved(compiled(interleaved, "inductor", mode=mode), "cuda", 5)


def test_reduce_overhead_captures_calls_and_follows_their_values():
    @graphed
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


def test_reduce_overhead_with_native_host_and_failing_calls():
    @graphed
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


def test_the_user_s_own_capture_keeps_its_values():
    step = compiled(lambda x, n: hl.call(add, x, n, out=x), "inductor")
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    step(x, 1)
    with torch.cuda.graph(graph):
        step(x, 10)
    step(x, 100)
    graph.replay()
    assert x.item() == 111


def test_steps_queued_ahead_keep_their_values_through_a_failure():
    def record(a, n):
        log.append(n)
        return a / (n != 5 or explode())

    step, log = graphed(lambda x, n: hl.call(record, x, n, out=x + 1)), []
    x, stream = torch.ones(1, device="cuda"), hl.current_stream("cuda")
    for n in range(3):
        step(x, n)
    with held(stream):
        for n in (3, 4, 4, 5, 6):
            step(x, n)
    with pytest.raises(hl.CallbackError, match="record failed in replay 5.*boom"):
        stream.synchronize(PATIENCE)
    assert log == [0, 1, 2, 3, 4, 4, 5, 6]


def test_the_stream_raises_the_failure_of_every_step():
    """Inductor runs the first step, and records the second, on a stream of its own."""
    step, x = graphed(lambda x: hl.call(explode, x, out=x + 1)), torch.ones(1, device="cuda")
    for _ in range(4):
        step(x)
        with pytest.raises(hl.CallbackError, match="boom"):
            hl.current_stream().synchronize(PATIENCE)
        assert take_failures() == []


def test_captured_functions_take_turns_with_the_stream_s_others():
    def slow(_, name):
        # Only a function that has jumped the queue ends this wait early.
        overtaken.wait(0.05)
        log.append(name)

    def quick(_, name):
        log.append(name)
        overtaken.set()

    @graphed
    def step(x):
        hl.notify(slow, x + 1, "captured")
        hl.notify(lambda: log.append("between graphs"))
        hl.notify(slow, x, "after it")
        hl.notify(quick, x + 2, "captured again")

    x, overtaken = torch.ones(1, device="cuda"), threading.Event()
    for _ in range(4):
        log = []
        overtaken.clear()
        hl.notify(slow, x, "eager")
        step(x)
        hl.current_stream().synchronize(PATIENCE)
        assert log == ["eager", "captured", "between graphs", "after it", "captured again"]


def test_dynamic_shapes_do_not_stop_capture():
    def scale(a, size, n, rate):
        runs.append(hl.current_run())
        return a * size + n + rate

    @functools.partial(graphed, dynamic=True)
    def step(x, n, rate):
        y = x * 2
        hl.call(scale, y, len(x) + 1, n, rate, out=y, max_stall=20.0)
        return y + 1

    for size, replays in ((2, [0, 0, 1, 2, 3]), (3, [0, 0, 1, 2, 3]), (2, [4, 5, 6, 7, 8])):
        x, runs = torch.ones(size, device="cuda"), []
        for n in range(2, 7):
            with torch.compiler.set_stance("fail_on_recompile" if runs or size > 2 else "default"):
                assert step(x, n, n / 2).tolist() == [2 * (size + 1) + 1.5 * n + 1] * size
        assert runs == replays


def test_native_calls_and_calls_with_no_tensor_are_part_of_the_one_graph():
    @graphed
    def step(x, n):
        y = x * 2
        hl.call(native, y, out=y)
        hl.call(lambda: log.append(n))
        hl.call(add, y + 1, out=y)
        return y + 1

    x, native, log = torch.ones(1, device="cuda"), hl.Native(write_user_data, 10), []
    with replayed_graphs() as graphs:
        assert [step(x, n).item() for n in range(4)] == [13] * 4
    assert len(set(graphs)) == 1 and log == [0, 1, 2, 3]


def test_each_replay_runs_in_the_context_of_its_step():
    def scale(a):
        return a * len(variable.get())

    @graphed
    def step(x):
        y = pure_callback(scale, x, x + 1)
        hl.notify(lambda a: variable.get().append(a.item()), y)

    pure_callback = pytest.importorskip("hostline.torch").pure_callback
    variable, x = contextvars.ContextVar("variable"), torch.ones(1, device="cuda")
    # Two of the lists are equal, but each must get its own step's value.
    lists = [[0] * n for n in (1, 2, 3, 3, 4)]
    with replayed_graphs() as graphs:
        for each in lists:
            variable.set(each)
            step(x)
    hl.current_stream().synchronize(PATIENCE)
    assert [each[-1] for each in lists] == [2, 4, 6, 6, 8] and len(set(graphs)) == 1


def test_an_isolated_method_gets_a_changed_argument():
    step = graphed(lambda x, amounts: hl.call(worker, x * 1, amounts, out=x))
    x, amounts = torch.zeros(1, device="cuda"), collections.UserList([0])
    with hl.Isolated(lambda: lambda a, amounts: a + amounts[0]) as worker:
        for amounts[0] in (1, 10, 100, 1000):
            step(x, amounts)
        assert x.item() == 1111


@pytest.mark.parametrize("is_pure", [False, True])
def test_the_next_step_raises_a_failure_that_has_no_plan(is_pure):
    def host(a):
        return a + (not failing or explode())

    @graphed
    def step(x):
        if is_pure:
            return pure_callback(host, x, x * 1) + 1
        hl.call(host, x * 1, out=(y := torch.empty_like(x)))
        return y + 1

    pure_callback = pytest.importorskip("hostline.torch").pure_callback
    x = torch.ones(1, device="cuda")
    # The failing steps are the warm-up and a replay.
    for failing in (True, False, False, True, False):
        assert step(x).nan_to_num(-1).item() == (-1 if failing else 3)
        if failing:
            with pytest.raises(hl.CallbackError, match="boom"):
                step(x)
