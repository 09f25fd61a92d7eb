"""Captured calls."""

import ctypes
import gc
import threading
import weakref

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import (
    PATIENCE,
    SHORT_STALL,
    eventually,
    eventually_dead,
    explode,
    take_failures,
)


@pytest.fixture
def stream():
    return cu.Stream()


def finish(stream):
    hl.as_stream(stream).synchronize(PATIENCE)


@pytest.mark.parametrize("size", [1024, 20_000])
@pytest.mark.parametrize("form", ["plain", "in_place", "deferred"])
def test_a_call_between_two_kernels_runs_on_every_replay(stream, size, form):
    def double(a, out=None):
        runs.append(hl.current_run())
        return np.multiply(a, 2, out=out)

    runs, x = [], cu.zeros(size)
    with cu.capture(stream) as graph:
        cu.add(stream, x, 1)
        keywords = {"in_place": form == "in_place", "join": form != "deferred"}
        task = hl.call(double, x, out=x, stream=stream, **keywords)
        if form == "deferred":
            task.join()
        cu.add(stream, x, 3)
    assert (task.runs, task.result(), task.done()) == (0, None, False)
    graph.replay(times=4)
    finish(stream)
    assert (task.runs, runs) == (4, [0, 1, 2, 3])
    np.testing.assert_array_equal(x.numpy(), 75)


def test_a_small_call_is_one_node(stream):
    x = cu.zeros(1024)
    with cu.capture(stream) as graph:
        hl.call(np.negative, x, out=x, stream=stream)
    assert graph.node_count == 1


def test_a_graph_keeps_its_call_and_lets_go_with_the_last_copy(stream):
    def count(host, owned):
        runs.append(host[0] + owned[0])

    runs, reference = [], weakref.ref(count)
    with cu.capture(stream) as graph:
        hl.call(count, np.array([1]), hl.zeros(1, "int64", "cuda"), stream=stream)
    del count
    gc.collect()
    graph.replay(times=1000)
    graph.destroy()
    finish(stream)
    assert runs == [1] * 1000
    eventually_dead(reference)


def test_a_graph_borrows_a_frameworks_gpu_array(stream):
    x = cu.zeros(4)
    memory, reference = x.memory, weakref.ref(x)
    with cu.capture(stream) as graph:
        task = hl.call(np.negative, x, out=x, stream=stream)
    del x
    eventually_dead(reference)
    graph.replay()
    finish(stream)
    assert task.runs == 1
    del memory


@pytest.mark.standin
def test_ten_thousand_graphs_leave_nothing_behind(stream, cuda):
    class Counted:
        def __call__(self, a):
            return a

    def live():
        cu.standin.settle()
        cuda.allocator.trim()
        return [len(functions), *(cu.standin.live()[k] for k in ("pinned_bytes", "user_objects"))]

    functions, x = weakref.WeakSet(), cu.zeros(1024)
    gc.collect()
    before = live()
    for index in range(10_000):
        function = Counted()
        functions.add(function)
        with cu.capture(stream) as graph:
            hl.call(function, x, out=x, stream=stream)
        graph.replay(times=index % 100 == 0)
        graph.destroy()
    del function
    eventually(lambda: all(now <= then for now, then in zip(live(), before, strict=True)))


@pytest.mark.parametrize("form", ["call", "notify", "deferred"])
@pytest.mark.parametrize("size", [1, 20_000])
def test_replays_queued_ahead_each_see_their_own_input(stream, form, size):
    seen, x, replaying = [], cu.zeros(size), cu.Stream()

    def record(a):
        seen.append((a[0], a[-1]))

    with cu.capture(stream) as graph:
        if form == "notify":
            hl.notify(record, x, stream=stream)
        elif form == "call":
            hl.call(record, x, stream=stream)
        else:
            hl.call(record, x, stream=stream, join=False).join()
    with cu.Latch(replaying):
        for _ in range(20):
            cu.add(replaying, x, 1)
            graph.replay(replaying)
    finish(replaying)
    assert seen == [(k, k) for k in range(1, 21)]


def test_replays_do_not_wait_for_a_notification(stream):
    go, seen, x = threading.Event(), [], cu.zeros(1)
    with cu.capture(stream) as graph:
        cu.add(stream, x, 1)
        hl.notify(lambda a: go.wait(PATIENCE) and seen.append(a), x, stream=stream)
    graph.replay(times=30)
    stream.synchronize()
    graph.destroy()
    go.set()
    finish(stream)
    assert [a[0] for a in seen] == list(range(1, 31))


def test_gpu_work_overlaps_an_unjoined_call(stream):
    x, y, out = cu.zeros(1), cu.pinned(1), cu.zeros(1)

    def after_the_kernel(a):
        eventually(lambda: y[0] > hl.current_run())
        return a + y

    with cu.capture(stream) as graph:
        task = hl.call(after_the_kernel, x, out=out, join=False, stream=stream)
        cu.add(stream, y, 1)
        cu.add(stream, x, 10)
        task.join()
    graph.replay(times=3)
    finish(stream)
    assert out.numpy()[0] == 23


def test_failures_are_reported_one_at_a_time_with_their_run(stream):
    x, history, replaying = cu.zeros(1), [], cu.Stream()
    with cu.capture(stream) as graph:
        odd_fail = lambda: explode() if hl.current_run() % 2 else [hl.current_run()]  # noqa: E731
        task = hl.call(odd_fail, out=x, on_error=-1, stream=stream)
        hl.call(lambda a: history.append(a[0]), x, stream=stream)
    graph.replay(replaying, times=6)
    with pytest.raises(hl.CallbackError, match="in replay 1"):
        finish(replaying)
    for run in (3, 5):
        with pytest.raises(hl.CallbackError) as caught:
            task.result()
        assert caught.value.run == run
    assert (task.result(), task.runs, history) == (None, 6, [0, -1, 2, -1, 4, -1])


def test_replays_fail_at_once_while_a_late_function_runs(stream):
    go, entered, x = threading.Event(), [], cu.zeros(1)

    def slow():
        entered.append(hl.current_run())
        return [go.wait(PATIENCE)]

    with cu.capture(stream) as graph:
        task = hl.call(slow, out=x, stream=stream, max_stall=SHORT_STALL, on_error=-1)
    graph.replay(times=200)
    stream.synchronize()
    failures = take_failures()
    assert (entered, len(failures), x.numpy()[0]) == ([0], 200, -1)
    assert all("still running" in str(failure) for failure in failures[1:])
    go.set()
    eventually(lambda: graph.replay() or stream.synchronize() or not take_failures())
    assert x.numpy()[0] == 1
    task.result()


def test_close_lets_go_of_the_function_and_fails_later_replays(stream):
    def one():
        return [1]

    x, reference = cu.zeros(1), weakref.ref(one)
    with cu.capture(stream) as graph:
        task = hl.call(one, out=x, on_error=5, stream=stream)
    del one
    graph.replay()
    finish(stream)
    task.close()
    eventually_dead(reference)
    graph.replay()
    with pytest.raises(hl.CallbackError, match="closed"):
        finish(stream)
    assert x.numpy()[0] == 5


@pytest.mark.parametrize("size", [2, 20_000])
@pytest.mark.parametrize("first_kept", [0, 2])
@pytest.mark.parametrize("form", ["plain", "unjoined", "selected", "notify"])
def test_a_kept_argument_survives_later_replays(stream, size, first_kept, form):
    def keep(a):
        if hl.current_run() >= first_kept:
            kept.append(a[1:])

    kept, x = [], cu.zeros(size)
    with cu.capture(stream) as graph:
        match form:
            case "plain":
                hl.call(keep, x, stream=stream)
            case "unjoined":
                hl.call(keep, x, join=False, stream=stream).join()
            case "selected":
                hl.call(keep, hl.select(x, count=size), stream=stream)
            case "notify":
                hl.notify(keep, x, stream=stream)
        cu.add(stream, x, 1)
        hl.call(lambda a: a[::-1], x, out=x, stream=stream)
    graph.replay(times=5)
    finish(stream)
    graph.destroy()
    assert [set(a) for a in kept] == [{run} for run in range(first_kept, 5)]


def test_a_capture_that_ends_without_the_join(stream):
    x = cu.zeros(1)
    with cu.capture(stream) as graph:
        task = hl.call(explode, out=x, join=False, stream=stream)
    with pytest.raises(ValueError, match="join it inside the same capture"):
        task.join()
    with pytest.raises(hl.CallbackError, match=r"ended without task\.join"):
        task.result()
    graph.replay(times=3)
    assert hl.call(lambda: 1, stream=stream).result(PATIENCE) == 1
    with pytest.raises(hl.CallbackError, match=r"ended without.*2 other calls"):
        hl.check()


def test_a_join_does_not_draw_its_stream_into_a_later_capture(stream):
    x, other = cu.zeros(1), cu.Stream()
    task = hl.call(lambda: [5], out=x, join=False, stream=stream)
    with cu.capture(stream), pytest.raises(ValueError, match="now being captured"):
        task.join(other)
    task.join(other)
    task.result(PATIENCE)
    assert x.numpy()[0] == 5


def test_what_cannot_be_captured_leaves_the_capture_intact(stream):
    x = cu.zeros(1)
    eager = hl.call(int, join=False, stream=stream)
    with cu.capture(stream) as graph:
        with pytest.raises(ValueError, match="join it outside"):
            eager.join()
        with pytest.raises(ValueError, match="being captured"):
            finish(stream)
        hl.launch_hostfunc(stream, True, int)
        hl.call(lambda: [2], out=x, stream=stream)
    eager.join()
    graph.replay()
    assert x.numpy()[0] == 2


@pytest.mark.parametrize("size", [1, 20_000])
def test_overlapping_replays_of_one_call_are_serialised(size):
    streams, x, raw = [cu.Stream(), cu.Stream()], cu.zeros(size), ctypes.c_void_p()
    with cu.context():
        cu.call("cuStreamBeginCapture_v2", streams[0].handle, 0)
        hl.call(lambda a: a + 1, x, out=x, stream=streams[0])
        cu.call("cuStreamEndCapture", streams[0].handle, ctypes.byref(raw))
        copies = [cu.create("cuGraphInstantiateWithFlags", raw, 0) for _ in streams]
        for _ in range(25):
            for executable, stream in zip(copies, streams, strict=True):
                cu.call("cuGraphLaunch", executable, stream.handle)
        np.testing.assert_array_equal(x.numpy(), 50)
        cu.call("cuGraphDestroy", raw)
        for executable in copies:
            cu.call("cuGraphExecDestroy", executable)


@pytest.mark.standin
def test_a_call_that_could_not_record_its_event_breaks_no_capture(stream):
    x, other = cu.zeros(1), cu.Stream()
    with cu.capture(stream, "relaxed") as graph:
        with cu.standin.fail("cuEventRecord"):
            task = hl.call(lambda: 3, stream=other)
        assert task.result(PATIENCE) == 3
        cu.add(stream, x, 1)
    graph.replay()
    assert x.numpy()[0] == 1


@pytest.mark.parametrize("size", [1, 20_000])
def test_overlapping_replays_that_both_time_out_leave_later_ones_in_step(size):
    streams, out, raw = [cu.Stream(), cu.Stream()], cu.zeros(size), ctypes.c_void_p()
    go = threading.Event()

    def slow():
        go.wait(PATIENCE)
        return np.full(size, hl.current_run(), np.float32)

    def replay(*which):
        for index in which:
            cu.call("cuGraphLaunch", copies[index], streams[index].handle)
        cu.synchronize()
        return [failure.run for failure in take_failures()]

    with cu.context():
        cu.call("cuStreamBeginCapture_v2", streams[0].handle, 0)
        task = hl.call(slow, out=out, on_error=-1, max_stall=SHORT_STALL, stream=streams[0])
        cu.call("cuStreamEndCapture", streams[0].handle, ctypes.byref(raw))
        copies = [cu.create("cuGraphInstantiateWithFlags", raw, 0) for _ in streams]
        assert replay(0, 1) == [0, 1] and (out.numpy() == -1).all()
        go.set()
        eventually(lambda: replay(0) == [])
        for which in [1], [0, 1], [0]:
            assert replay(*which) == [] and (out.numpy() == task.runs - 1).all()
        cu.call("cuGraphDestroy", raw)
        for executable in copies:
            cu.call("cuGraphExecDestroy", executable)
