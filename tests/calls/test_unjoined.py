"""Calls that the stream passes without waiting: `join=False` and `notify`."""

import threading

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, eventually, explode, held, put


def passed(stream):
    """Whether the stream gets past what is queued now, judged without a callback."""
    flag = hl.zeros(1, "uint8", stream.device, pinned=True)
    mapped = flag.numpy()  # Mapping it later would wait for the copy.
    hl.copy(put(np.uint8([1]), "cpu"), flag, stream=stream)
    return lambda: bool(mapped[0])


@pytest.mark.parametrize("host", [False, True])
def test_the_stream_goes_on_and_out_is_filled_at_the_join(device, stream, host):
    go, home = threading.Event(), "cpu" if host else device
    x, out, nines = put([1, 2], home), put([0, 0], home), put([9, 9], home)
    task = hl.call(lambda a: go.wait(PATIENCE) * a * 10, x, out=out, join=False, stream=stream)
    hl.copy(nines, x, stream=stream)
    eventually(passed(stream))
    assert not task.done()
    go.set()
    stream.synchronize()
    assert task.done()
    assert out.numpy().tolist() == [0, 0]
    task.join()
    task.result()
    assert (x.numpy().tolist(), out.numpy().tolist()) == ([9, 9], [10, 20])


def test_another_stream_can_join(device, stream):
    other, out = device.create_stream(), put([0], device)
    with held(stream):
        task = hl.call(lambda: [4], out=out, join=False, stream=stream)
        task.join(other)
        after = hl.call(lambda a: a[0], out, stream=other)
        assert not other.query()
    assert after.result() == 4


def test_without_a_stream_the_snapshot_and_the_join_are_done_on_return(device):
    go, x, out = threading.Event(), np.array([1]), np.array([0])
    add = lambda a, b: go.wait(PATIENCE) * (a + b)  # noqa: E731
    task = hl.call(add, x, put([2], device), out=out, join=False)
    x[0] = 100
    go.set()
    task.join()
    assert out[0] == 3
    failing = hl.call(explode, put([2], device), out=out, join=False, on_error=8)
    with pytest.raises(hl.CallbackError, match="boom"):
        failing.join()
    assert out[0] == 8


@pytest.mark.parametrize("host", [False, True])
def test_max_stall_counts_from_the_join(device, stream, host):
    go, out = threading.Event(), put([1.0], "cpu" if host else device)
    task = hl.call(
        go.wait, PATIENCE, out=out, join=False, stream=stream, max_stall=0.05, on_error=-1
    )
    with pytest.raises(TimeoutError):
        task.result(0.2)
    task.join()
    with pytest.raises(hl.CallbackTimeout):
        task.result()
    assert hl.call(lambda a: a[0], out, stream=stream).result(PATIENCE) == -1
    go.set()


def test_bad_joins_leave_the_stream_usable(device, stream):
    task = hl.call(int, join=False, stream=stream)
    elsewhere = hl.device("cuda" if device.kind == "cpu" else "cpu").stream
    with pytest.raises(ValueError, match="pass a stream of the call's device"):
        task.join(elsewhere)
    task.join()
    with pytest.raises(ValueError, match="already joined"):
        task.join()
    with pytest.raises(ValueError, match="nothing to join"):
        hl.call(int, stream=stream).join()
    assert task.result() == 0
    stream.synchronize()


@pytest.mark.parametrize("host", [False, True])
def test_notify_snapshots_and_synchronize_waits_for_it(device, stream, host):
    go, seen, home = threading.Event(), [], "cpu" if host else device
    x, values = put([0], home), put(np.arange(50), home)
    hl.notify(go.wait, PATIENCE, stream=stream)
    for k in range(50):
        hl.copy(values[k : k + 1], x, stream=stream)
        hl.notify(lambda a: seen.append(a[0]), x, stream=stream)
    eventually(passed(stream))
    assert not seen
    assert not stream.query()
    go.set()
    stream.synchronize()
    assert seen == list(range(50))


def test_large_snapshots_of_host_arrays_keep_their_place(stream):
    x, seen, index = np.zeros((2, 1 << 17), np.int32), [], np.array([1])
    outs = [np.zeros_like(x) for _ in range(5)]

    def note(array):
        seen.append((array.min(), array.max()))
        return array

    for step, out in enumerate(outs):
        hl.fill(x, step, stream=stream)
        hl.notify(note, x, stream=stream)
        task = hl.call(note, x, out=out, join=False, stream=stream)
        hl.call(note, hl.select(x, index), stream=stream)
        hl.fill(x, -1, stream=stream)
        task.join()
    stream.synchronize(PATIENCE)
    assert seen == [(step, step) for step in range(5) for _ in range(3)]
    assert all((out == step).all() for step, out in enumerate(outs))


def test_calls_of_one_stream_never_overlap(stream):
    order, go = [], threading.Event()
    hl.notify(lambda: go.wait(PATIENCE) and order.append("notify"), stream=stream)
    deferred = hl.call(order.append, "deferred", join=False, stream=stream)
    last = hl.call(order.append, "blocking", stream=stream)
    with pytest.raises(TimeoutError):
        last.result(0.05)
    go.set()
    deferred.join()
    stream.synchronize()
    assert order == ["notify", "deferred", "blocking"]


def test_a_call_behind_a_stuck_notification_says_so(stream):
    go, started = threading.Event(), threading.Event()
    hl.notify(lambda: started.set() or go.wait(PATIENCE), stream=stream)
    assert started.wait(PATIENCE)
    with pytest.raises(hl.CallbackTimeout, match="earlier notify"):
        hl.call(explode, stream=stream, max_stall=0.05).result()
    go.set()
    stream.synchronize()


def test_a_full_backlog_holds_the_stream_and_loses_nothing(device, stream):
    go, seen, big = threading.Event(), [], hl.zeros(128 << 20, "uint8", device)
    for k in range(2):
        hl.notify(lambda k, _: go.wait(PATIENCE) and seen.append(k), k, big, stream=stream)
    eventually(passed(stream))
    assert not stream.query()
    hl.notify(seen.append, 2, stream=stream)
    has_passed = passed(stream)
    with pytest.raises(TimeoutError):
        stream.synchronize(0.1)
    assert not has_passed()
    go.set()
    stream.synchronize()
    assert has_passed()
    assert seen == [0, 1, 2]


def test_a_failed_notification_is_raised_by_synchronize(stream):
    task = hl.notify(explode, stream=stream)
    with pytest.raises(hl.CallbackError, match="boom"):
        stream.synchronize()
    assert task.done()


def test_notifications_that_a_gpu_passes_with_a_full_backlog_keep_their_place(cuda):
    stream, big = cuda.create_stream(), hl.zeros(128 << 20, "uint8", cuda)
    go, seen = threading.Event(), []
    with held(stream):
        for k in range(2):
            hl.notify(lambda k, _: go.wait(PATIENCE) and seen.append(k), k, big, stream=stream)
        hl.notify(seen.append, 2, stream=stream)
        last = hl.call(seen.append, 3, join=False, stream=stream)
    eventually(passed(stream))
    assert not stream.query()
    go.set()
    last.join()
    stream.synchronize()
    assert seen == [0, 1, 2, 3]
