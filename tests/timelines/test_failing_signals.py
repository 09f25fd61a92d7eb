"""A signal fails its semaphore if work ahead of it has failed with no plan for that."""

import contextlib
import threading

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, explode, held, put, take_failures


def forget_failures(device):
    with contextlib.suppress(hl.Error):
        device.synchronize(PATIENCE)
    while True:
        with contextlib.suppress(hl.SemaphoreError):
            return take_failures()


def failing_call(stream, x):
    return lambda: hl.call(explode, out=x, stream=stream)


def failing_join(stream, x):
    return lambda: hl.call(explode, out=x, stream=stream, join=False).join()


def bad_index(stream, x):
    index = put([7], stream.device)
    return lambda: hl.copy(hl.select(x, index), x, stream=stream)


def recorded_call(stream, x):
    commands = stream.device.create_command_buffer()
    commands.call(explode, out=x)
    commands.end()
    return lambda: stream.execute(commands)


def captured_call(stream, x):
    if stream.device.kind == "cpu":
        pytest.skip("only a GPU's streams are captured")
    raw = cu.Stream(handle=stream.__cuda_stream__()[1])
    with cu.capture(raw, "relaxed") as graph:
        hl.call(explode, out=x, stream=stream)
    return graph.replay


def timed_out_wait(stream, _):
    return lambda: stream.wait(stream.device.create_semaphore(), 1, max_stall=0.01)


FAILURES = {
    failing_call: "boom",
    failing_join: "boom",
    bad_index: "index 7",
    recorded_call: "boom",
    captured_call: "boom",
    timed_out_wait: "had not reached that value",
}


@pytest.mark.parametrize("prepare", FAILURES)
def test_only_the_signals_behind_a_failure_fail_and_their_work_is_skipped(stream, prepare):
    device = stream.device
    before, behind, copied, later = (device.create_semaphore() for _ in range(4))
    x, kept = put([1], device), put([5], device)
    fail = prepare(stream, x)
    with held(stream):
        stream.signal(before, 1)
        fail()
        stream.signal(behind, 1)
        device.queue_copy(x, kept, wait=(behind, 1), signal=(copied, 1))
    for semaphore in (behind, copied):
        with pytest.raises(hl.SemaphoreError, match=FAILURES[prepare]):
            semaphore.wait(1, PATIENCE)
    assert before.wait(1, PATIENCE)
    forget_failures(device)
    assert kept.numpy() == [5]
    stream.signal(later, 1)
    assert later.wait(1, PATIENCE)


def test_a_failure_that_passes_through_many_streams_keeps_a_short_message():
    cpu = hl.device("cpu")
    streams = [cpu.create_stream() for _ in range(500)]
    links = [cpu.create_semaphore() for _ in streams]
    for stream, before, after in zip(streams[1:], links, links[1:], strict=False):
        stream.wait(before, 1)
        stream.signal(after, 1)
    hl.call(explode, stream=streams[0])
    streams[0].signal(links[0], 1)
    with pytest.raises(hl.SemaphoreError, match=r"explode failed.*boom") as caught:
        links[-1].wait(1, PATIENCE)
    assert len(str(caught.value)) < 1000
    assert isinstance(caught.value.__cause__, ValueError)
    cpu.synchronize(PATIENCE)


def test_a_failure_that_is_raised_meanwhile_still_fails_the_signal(stream):
    go, done = (stream.device.create_semaphore() for _ in "ab")
    with held(stream):
        task = hl.call(explode, stream=stream)
        stream.wait(go, 1)
        stream.signal(done, 1)
    with pytest.raises(hl.CallbackError):
        task.result(PATIENCE)
    go.signal(1)
    with pytest.raises(hl.SemaphoreError, match="boom") as caught:
        done.wait(1, PATIENCE)
    assert isinstance(caught.value.__cause__, ValueError)


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_stream_that_joins_another_s_call_hears_of_its_failure(stream, fails_first):
    device = stream.device
    joiner, x = device.create_stream(), put([1], device)
    before, behind = device.create_semaphore(), device.create_semaphore()
    with contextlib.nullcontext() if fails_first else held(stream):
        task = hl.call(explode, out=x, stream=stream, join=False)
        while fails_first and not task.done():
            assert not before.wait(1, 0.001)
        joiner.signal(before, 1)
        task.join(joiner)
        joiner.signal(behind, 1)
    with pytest.raises(hl.CallbackError, match="boom"):
        joiner.synchronize(PATIENCE)
    with pytest.raises(hl.SemaphoreError, match="boom"):
        behind.wait(1, PATIENCE)
    assert before.wait(1, PATIENCE)


def test_a_plan_for_failure_and_another_stream_leave_a_signal_alone(stream):
    device, done = stream.device, stream.device.create_semaphore()
    other, x = device.create_stream(), put([1], device)
    tasks = [hl.call(explode, stream=other), hl.call(explode, out=x, on_error=-1, stream=stream)]
    while not tasks[0].done():
        assert not done.wait(1, 0.001)
    stream.signal(done, 1)
    assert done.wait(1, PATIENCE)
    assert x.numpy() == [-1]
    assert len(take_failures()) == 2


def test_a_signal_does_not_wait_for_a_notification_and_fails_when_that_does(stream):
    done, release = stream.device.create_semaphore(), threading.Event()
    hl.notify(lambda: release.wait(PATIENCE) and explode(), stream=stream)
    stream.signal(done, 1)
    assert done.wait(1, PATIENCE)
    release.set()
    with pytest.raises(hl.SemaphoreError, match="boom"):
        done.wait(2, PATIENCE)


@pytest.mark.parametrize("signal_first", [True, False])
def test_a_failure_passes_from_stream_to_stream(device, signal_first):
    streams = [device.create_stream() for _ in range(3)]
    links = [device.create_semaphore() for _ in streams]

    def produce():
        hl.call(explode, stream=streams[0])
        streams[0].signal(links[0], 1)

    with held(streams[0]):
        signal_first and produce()
        for stream, upstream, downstream in zip(streams[1:], links, links[1:], strict=False):
            stream.wait(upstream, 1)
            stream.signal(downstream, 1)
        signal_first or produce()
    with pytest.raises(hl.SemaphoreError, match=r"stream\.wait.*boom") as caught:
        links[-1].wait(1, PATIENCE)
    assert isinstance(caught.value.__cause__, ValueError)
    forget_failures(device)


def test_work_behind_a_call_can_still_be_exported_as_an_event(cuda):
    stream, line = cuda.create_stream(), cuda.create_semaphore()
    x, y = put([0], cuda), put([0], cuda)
    with held(stream):
        hl.call(lambda: np.array([3]), out=x, stream=stream)
        stream.signal(line, 1)
        cuda.queue_copy(x, y, wait=(line, 1), signal=(line, 2))
        event = line.export_timepoint(2)
        assert not event.query()
    event.synchronize(PATIENCE)
    assert y.numpy() == [3]


def test_an_exported_event_does_not_hide_the_failure(cuda):
    producer, consumer = cuda.create_stream(), cuda.create_stream()
    made, used = cuda.create_semaphore(), cuda.create_semaphore()
    with held(producer):
        hl.call(explode, stream=producer)
        producer.signal(made, 1)
        event = made.export_timepoint(1)
        event.wait(consumer)
        consumer.signal(used, 1)
    for wait in (event.synchronize, event.query, lambda: used.wait(1, PATIENCE)):
        with pytest.raises(hl.SemaphoreError, match="boom"):
            wait()
    forget_failures(cuda)


def test_another_process_is_told_why(device, run_script):
    def produce(uri, handle):
        stream = hl.device(uri).create_stream()
        task = hl.call(explode, stream=stream)
        stream.signal(hl.Semaphore.open(handle), 1)
        with pytest.raises(hl.CallbackError):
            stream.synchronize()
        assert task.done()

    done = hl.device("cpu").create_semaphore(shareable=True)
    run_script(produce, device.uri, done.export())
    with pytest.raises(hl.SemaphoreError, match="explode failed: ValueError: boom"):
        done.wait(1, PATIENCE)


def test_the_exit_fails_a_signal_whose_work_it_cuts_off(device, run_script):
    def produce(uri, handle):
        device = hl.device(uri)
        stream, x = device.create_stream(), put([0], device)
        stream.wait(device.create_semaphore(), 1)
        hl.call(np.negative, x, out=x, on_error=0, stream=stream)
        stream.signal(hl.Semaphore.open(handle), 1)

    done = hl.device("cpu").create_semaphore(shareable=True)
    run_script(produce, device.uri, done.export(), status=None)
    with pytest.raises(hl.SemaphoreError, match="exit"):
        done.wait(1, PATIENCE)


@pytest.mark.parametrize("waiter", ["stream", "device"])
def test_synchronize_finds_that_a_late_failure_has_failed_the_signals(stream, waiter):
    released = threading.Event()
    hl.notify(lambda: released.wait(PATIENCE) and explode(), stream=stream)
    # Failing this many takes longer than waking the waiter.
    semaphores = [stream.device.create_semaphore() for _ in range(300)]
    for semaphore in semaphores:
        stream.signal(semaphore, 1)
    assert semaphores[-1].wait(1, PATIENCE)
    released.set()
    with pytest.raises(hl.CallbackError, match="boom"):
        {"stream": stream, "device": stream.device}[waiter].synchronize(PATIENCE)
    for semaphore in reversed(semaphores):
        with pytest.raises(hl.SemaphoreError, match="boom"):
            semaphore.query()
