"""Failure is never silent, and nothing hangs."""

import gc
import re
import threading
import weakref

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, SHORT_STALL, eventually, explode, held, put, take_failures


def test_a_failed_call_fills_out_and_the_stream_goes_on(device, stream):
    a, b = put(np.ones(3, np.float32), device), put(np.ones(2, np.int8), device)
    task = hl.call(explode, out=(a, None, b), on_error=(-np.inf, 0, -1), stream=stream)
    after = hl.call(lambda a, b: (a.tolist(), b.tolist()), a, b, stream=stream)
    assert after.result() == ([-np.inf] * 3, [-1, -1])
    for _ in range(2):
        with pytest.raises(hl.CallbackError, match=r"explode failed.*ValueError: boom") as caught:
            task.result()
        assert type(caught.value.__cause__) is ValueError
        assert caught.value.__cause__.__traceback__.tb_frame.f_code.co_name == "explode"
        assert caught.value.run == 0
    stream.synchronize()


@pytest.mark.parametrize(
    ("second", "cause", "message"),
    [
        ([np.ones(2, np.int64)], TypeError, "result 1 has dtype int64 but its output has int32"),
        ([np.ones(3, np.int32)], ValueError, r"result 1 has shape \(3,\) but its output has"),
        ([], ValueError, "tuple of length 1, but out= has length 2"),
        ([None], TypeError, "result 1: the returned value must be an array"),
        ([[0.5, 1]], ValueError, "does not fit int32"),
        ([["1", "2"]], TypeError, "cannot be written as int32"),
    ],
)
def test_all_results_are_checked_before_any_is_written(device, stream, second, cause, message):
    outs = (put([9, 9], device), put(np.int32([9, 9]), device))
    task = hl.call(lambda: (np.ones(2, int), *second), out=outs, stream=stream)
    with pytest.raises(hl.CallbackError, match=message) as caught:
        task.result()
    assert type(caught.value.__cause__) is cause
    assert [out.numpy().tolist() for out in outs] == [[0, 0], [0, 0]]


def test_even_an_exit_or_a_coroutine_is_a_failure(stream):
    def leave():
        raise SystemExit(3)

    async def forgotten():
        pass

    with pytest.raises(hl.CallbackError, match="SystemExit"):
        hl.call(leave, stream=stream).result()
    coroutine = forgotten()
    with pytest.raises(hl.CallbackError, match="coroutine"):
        hl.call(lambda: coroutine, stream=stream).result()
    coroutine.close()


def test_an_unseen_failure_is_raised_once_by_its_own_stream_or_by_check(device):
    first, second = device.create_stream(), device.create_stream()
    functions = [explode, lambda: 1 // 0, lambda: 1 // 0]
    tasks = [hl.call(function, stream=first, on_error=0) for function in functions]
    eventually(tasks[-1].done)
    second.synchronize()
    with pytest.raises(hl.CallbackError, match="boom"):
        first.synchronize()
    with pytest.raises(hl.CallbackError, match="ZeroDivisionError"):
        hl.check()
    with pytest.raises(hl.CallbackError, match="ZeroDivisionError"):
        device.synchronize()
    first.synchronize()


def test_work_done_on_return_raises_at_once(device):
    out = np.ones(2)
    with pytest.raises(hl.CallbackError, match="boom"):
        hl.call(explode, put([1], device), out=out, on_error=5)
    assert out.tolist() == [5, 5]


def test_failures_past_the_limit_are_counted():
    stream = hl.device("cpu").create_stream()
    tasks = [hl.call(explode, stream=stream, on_error=0) for _ in range(1030)]
    eventually(tasks[-1].done)
    failures = take_failures()
    assert len(failures) == 1024
    assert "6 later failures were not kept" in str(failures[-1])


def test_failures_of_dropped_streams_are_counted_and_a_live_stream_keeps_its_own():
    cpu = hl.device("cpu")
    live = cpu.create_stream()
    for index in range(4000):
        hl.call(explode, stream=live if index == 1500 else cpu.create_stream(), on_error=0)
        if index % 20 == 0:
            eventually(hl.call(int, stream=live).done)
    with pytest.raises(hl.CallbackError, match="boom"):
        live.synchronize()
    with pytest.raises(hl.CallbackError, match="boom"):
        cpu.synchronize()
    failures = take_failures()
    counted = re.findall(r"(\d+) later failures were not kept", "".join(map(str, failures)))
    assert len(failures) < 3 * 1024
    assert 2 + len(failures) + sum(map(int, counted)) == 4000


def test_a_failure_with_no_task_is_printed_at_a_limited_rate(device, run_script):
    def child(device):
        stream = hl.device(device).create_stream()
        for _ in range(50):
            hl.call(explode, stream=stream, on_error=0)
        hl.call(int, stream=stream).result()
        assert len(take_failures()) == 50

    printed = run_script(child, device).stderr
    assert printed.count('raise ValueError("boom")') == 5
    assert printed.count("more calls are failing") == 1


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("size", [4, 40_000])
def test_a_slow_function_times_out_and_its_result_is_discarded(device, stream, in_place, size):
    go, ended = threading.Event(), threading.Event()

    def slow(out=None):
        go.wait(PATIENCE)
        result = np.ones(size) if out is None else out.fill(1)
        ended.set()
        return result

    out = hl.zeros(size, "float64", device)
    task = hl.call(
        slow, out=out, stream=stream, max_stall=SHORT_STALL, on_error=-1, in_place=in_place
    )
    assert hl.call(lambda a: a.sum(), out, stream=stream).result(PATIENCE) == -size
    with pytest.raises(hl.CallbackTimeout, match="got the GIL and started"):
        task.result()
    go.set()
    assert ended.wait(PATIENCE)
    assert hl.call(lambda a: a.sum(), out, stream=stream).result() == -size


def test_max_stall_counts_from_when_the_stream_arrives(stream):
    with held(stream):
        task = hl.call(lambda: "in time", stream=stream, max_stall=1.0)
        with pytest.raises(TimeoutError):
            task.result(1.2)
    assert task.result() == "in time"


def test_waiting_for_its_own_device_inside_a_callback_raises(device, stream):
    later, x = [], hl.zeros(1, "int8", device)
    waits = [
        stream.synchronize,
        device.create_stream().synchronize,
        device.synchronize,
        lambda: hl.call(int, stream=stream).result(),
        lambda: hl.call(later.append, x, np.zeros(1)),
    ]
    for wait in waits:
        with pytest.raises(
            hl.CallbackError, match="inside a host function would deadlock"
        ) as caught:
            hl.call(wait, stream=stream).result()
        assert type(caught.value.__cause__) is hl.Error
    stream.synchronize()
    assert not later


def test_host_copies_work_inside_a_callback(device):
    x = np.arange(6).reshape(2, 3)
    result = hl.call(hl.transpose, put(x, device), stream=device.stream).result()
    np.testing.assert_array_equal(result, x.T)


def test_a_task_that_its_own_traceback_holds_is_collected(stream):
    class Engine:
        def step(self):
            explode()

    engine = Engine()
    engine.task = hl.call(engine.step, stream=stream)
    with pytest.raises(hl.CallbackError):
        engine.task.result()
    reference = weakref.ref(engine)
    del engine
    eventually(lambda: (gc.collect(), reference())[1] is None)


def test_closing_a_queued_task_fails_it(stream):
    with held(stream):
        task = hl.call(int, stream=stream)
        task.close()
    with pytest.raises(hl.CallbackError, match="closed"):
        task.result()


def test_a_message_keeps_its_surrogates_and_zero_bytes():
    def fail():
        raise ValueError("bad " + b"caf\xe9\0.txt".decode(errors="surrogateescape"))

    with pytest.raises(hl.CallbackError, match=r"ValueError: bad caf\\udce9\x00.txt"):
        hl.call(fail).result()
