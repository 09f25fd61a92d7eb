"""Semaphores and fences: on the host, in streams, and as CUDA events."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually_dead, held, put

TOP = 2**64 - 1


@pytest.mark.parametrize("value", [1, 2**31, 2**32 + 1, 2**63, TOP])
def test_every_bit_of_a_value_counts(device, value):
    semaphore, copy = device.create_semaphore(value - 1), device.create_semaphore()
    device.queue_execute([], wait=[(semaphore, value)], signal=[(copy, value)])
    assert semaphore.query() == value - 1
    assert not semaphore.wait(value, timeout=0)
    assert not copy.wait(1, timeout=0.001)
    semaphore.signal(np.uint64(value))
    assert copy.wait(value, PATIENCE)
    assert (semaphore.query(), copy.query()) == (value, value)


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (5, ValueError, "5 does not rise above the semaphore's current value, 5"),
        (4, ValueError, "4 does not rise"),
        (-1, ValueError, "negative"),
        (2**64, ValueError, "overflows"),
        (6.0, TypeError, "integer"),
        (None, TypeError, "integer"),
    ],
)
def test_a_bad_value_changes_nothing(stream, value, error, words):
    device = stream.device
    semaphore = device.create_semaphore(5)
    for signal in (
        semaphore.signal,
        lambda value: stream.signal(semaphore, value),
        lambda value: device.queue_execute([], signal=[(semaphore, value)]),
        lambda value: hl.Fence.create_at(semaphore, value).signal(),
    ):
        with pytest.raises(error, match=words):
            signal(value)
    stream.synchronize()
    assert semaphore.query() == 5


def test_waiters_wake_at_their_own_values(device):
    semaphore = device.create_semaphore()
    with ThreadPoolExecutor(4) as threads:
        waits = [threads.submit(semaphore.wait, value, PATIENCE) for value in (1, 2, 3, 9)]
        semaphore.signal(3)
        assert [wait.result() for wait in waits[:3]] == [True] * 3
        assert not waits[3].done()
        semaphore.fail("stopped")
        with pytest.raises(hl.SemaphoreError, match="stopped"):
            waits[3].result()


def test_a_failure_keeps_its_first_message(device):
    semaphore = device.create_semaphore(3)
    semaphore.fail('première {"x"}')
    semaphore.fail("second")
    for use in (semaphore.query, lambda: semaphore.wait(1), lambda: semaphore.signal(4)):
        with pytest.raises(hl.SemaphoreError, match='première {"x"}$'):
            use()
    assert "première" in repr(semaphore)


def test_asyncio_waits_without_a_thread_each(device):
    semaphore = device.create_semaphore()

    async def main():
        assert await semaphore.wait_async(0)
        assert not await semaphore.wait_async(1, timeout=0.001)
        waits = [asyncio.create_task(semaphore.wait_async(value)) for value in range(1, 501)]
        doomed = asyncio.create_task(semaphore.wait_async(TOP))
        await asyncio.sleep(0)
        threading.Thread(target=semaphore.signal, args=(500,)).start()
        assert await asyncio.gather(*waits) == [True] * 500
        semaphore.fail("stopped")
        with pytest.raises(hl.SemaphoreError, match="stopped"):
            await doomed

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_cancelled_wait_leaves_nothing_behind(device):
    semaphore = device.create_semaphore()

    async def main():
        wait = asyncio.create_task(semaphore.wait_async(1))
        for _ in range(3):
            await asyncio.sleep(0)
        wait.cancel()
        await asyncio.wait([wait])
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(main())
    gc.collect()
    eventually_dead(loop)


def test_a_fence_keeps_the_highest_value_of_each_semaphore(device):
    semaphores = [device.create_semaphore() for _ in range(20)]
    fence = hl.Fence()
    assert fence.wait(0)
    for value in (2, 7, 3):
        for semaphore in semaphores:
            fence.insert(semaphore, value)
    fence.extend(fence)
    joined = hl.Fence.join([hl.Fence.create_at(semaphores[-1], 9), fence, hl.Fence()])
    assert (fence.timepoint_count, joined.timepoint_count) == (20, 20)
    assert not fence.wait(0.001)
    fence.signal()
    assert fence.wait()
    assert not joined.wait(0)
    assert [semaphore.query() for semaphore in semaphores] == [7] * 20


def test_a_fence_signals_all_or_nothing(device):
    behind, ahead = device.create_semaphore(), device.create_semaphore(5)
    fence = hl.Fence.join([(behind, 1), (ahead, 1)])
    with pytest.raises(ValueError, match="does not rise"):
        fence.signal()
    assert behind.query() == 0
    fence.fail("both")
    for semaphore in (behind, ahead):
        with pytest.raises(hl.SemaphoreError, match="both"):
            semaphore.query()


def test_failing_the_second_member_ends_the_wait_while_the_first_is_pending(device):
    first, second, after = (device.create_semaphore() for _ in range(3))
    fence = hl.Fence.join([(first, 1), (second, 1)])
    device.queue_execute([], wait=fence, signal=[(after, 1)])
    with ThreadPoolExecutor(1) as thread:
        wait = thread.submit(fence.wait, 2 * PATIENCE)
        assert not fence.wait(0.01)
        second.fail("the second")
        with pytest.raises(hl.SemaphoreError, match="the second"):
            wait.result(PATIENCE)
    with pytest.raises(hl.SemaphoreError, match="the second"):
        after.query()


def test_a_callback_cannot_wait_for_its_own_device(stream):
    semaphore = stream.device.create_semaphore(1)
    assert hl.call(semaphore.wait, 1, stream=stream).result()
    with pytest.raises(hl.CallbackError, match="inside a host function would deadlock"):
        hl.call(semaphore.wait, 2, stream=stream).result()


def test_a_stream_signals_after_its_earlier_work(stream):
    semaphore = stream.device.create_semaphore()
    with held(stream):
        stream.signal(semaphore, 1)
        assert not semaphore.wait(1, 0.01)
    stream.synchronize()
    assert semaphore.query() == 1


@pytest.mark.parametrize("signal_first", [True, False])
def test_a_stream_waits_for_another(device, signal_first):
    producer, consumer, semaphore = (
        *(device.create_stream() for _ in "ab"),
        device.create_semaphore(),
    )
    new, shared, seen = (put([value], device) for value in (7, 0, 0))

    def consume():
        consumer.wait(semaphore, 1)
        hl.copy(shared, seen, stream=consumer)

    with held(producer):
        if not signal_first:
            consume()
        hl.copy(new, shared, stream=producer)
        producer.signal(semaphore, 1)
        if signal_first:
            consume()
        assert not consumer.query()
    consumer.synchronize()
    assert seen.numpy() == [7]


def test_a_parked_stream_is_released_by_failure_and_by_max_stall(stream):
    failing, silent = (stream.device.create_semaphore() for _ in "ab")
    stream.wait(failing, 1)
    failing.fail("no data")
    with pytest.raises(hl.SemaphoreError, match=r"stream\.wait.*no data"):
        stream.synchronize()
    stream.wait(silent, 3, max_stall=0.02)
    with pytest.raises(hl.CallbackTimeout, match=r"stream\.wait for the value 3"):
        stream.synchronize()
    with pytest.raises(ValueError, match="max_stall"):
        stream.wait(silent, 3, max_stall=0)


def test_signals_and_waits_are_refused_under_capture(cuda):
    stream, semaphore = cu.Stream(), cuda.create_semaphore(1)
    with cu.capture(stream) as graph:
        for method in (hl.as_stream(stream).signal, hl.as_stream(stream).wait):
            with pytest.raises(ValueError, match="being captured"):
                method(semaphore, 2)
    assert graph.node_count == 0


class TorchEvent:
    def __init__(self, event):
        self.cuda_event = event.handle


class CuPyEvent:
    def __init__(self, event):
        self.ptr = event.handle


@pytest.mark.parametrize("spelling", [TorchEvent, CuPyEvent, lambda it: it, lambda it: it.handle])
def test_events_go_in_and_out_with_no_wait_on_the_host(cuda, spelling):
    producer, consumer, semaphore = cu.Stream(), cu.Stream(), cuda.create_semaphore()
    source, target = cu.zeros(4, np.int32), cu.zeros(4, np.int32)
    with cu.Latch(producer):
        cu.add(producer, source, 5)
        event = producer.record()
        semaphore.import_timepoint(1, spelling(event))
        event.destroy()
        cuda.queue_copy(source, target, wait=[(semaphore, 1)], signal=[(semaphore, 2)])
        exported = semaphore.export_timepoint(2)
        exported.wait(consumer)
        cu.add(consumer, target, 1)
        assert (semaphore.query(), exported.query(), consumer.query()) == (0, False, False)
        with pytest.raises(TimeoutError):
            exported.synchronize(0)
    consumer.synchronize()
    assert semaphore.query() == 2
    assert target.numpy().tolist() == [6] * 4
    assert int(exported) == exported.handle == exported.ptr == exported.cuda_event


def test_only_an_issued_signal_can_be_exported(cuda):
    semaphore, x = cuda.create_semaphore(1), put([1], cuda)
    assert semaphore.export_timepoint(1).query()
    cuda.queue_copy(x, x, wait=[(semaphore, 2)], signal=[(semaphore, 3)])
    with pytest.raises(ValueError, match="value 3 has not been issued"):
        semaphore.export_timepoint(3)
    semaphore.signal(2)
    semaphore.export_timepoint(3).synchronize()
    assert semaphore.query() == 3


@pytest.mark.parametrize(
    ("event", "error"), [(0, ValueError), (24, ValueError), ("e", TypeError), (None, TypeError)]
)
def test_what_is_not_an_event_is_refused(cuda, event, error):
    semaphore = cuda.create_semaphore()
    with pytest.raises(error, match="event"):
        semaphore.import_timepoint(1, event)
    assert semaphore.query() == 0


def test_ctrl_c_ends_a_wait(run_script):
    def child():
        import signal

        semaphore = hl.device("cpu").create_semaphore()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for wait in (lambda: semaphore.wait(1), hl.Fence.create_at(semaphore, 1).wait):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                wait()
                raise SystemExit(1)
            except KeyboardInterrupt:
                pass

    run_script(child)


def test_a_forked_child_has_queues_of_its_own(run_script):
    def child():
        import os
        import sys

        cpu = hl.device("cpu")
        inherited = cpu.create_semaphore()
        cpu.queue_call(print, "held", wait=[(inherited, 1)])
        if os.fork() == 0:
            try:
                inherited.signal(1)
                sys.exit(1)
            except hl.Error as error:
                assert "before a fork" in str(error)
            del inherited
            own = cpu.create_semaphore()
            cpu.queue_call(int, signal=[(own, 1)])
            cpu.synchronize()
            sys.exit(own.query() - 1)
        assert os.wait()[1] == 0

    run_script(child)


def test_events_are_exchanged_with_torch(cuda):
    torch = pytest.importorskip("torch")
    producer, consumer, semaphore = (
        torch.cuda.Stream(),
        torch.cuda.Stream(),
        cuda.create_semaphore(),
    )
    source, target = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    # A kernel's first launch would wait for the latch.
    source += 1
    torch.cuda.synchronize()
    with cu.Latch(hl.as_stream(producer)):
        with torch.cuda.stream(producer):
            source += 4
        semaphore.import_timepoint(1, producer.record_event())
        cuda.queue_copy(source, target, wait=[(semaphore, 1)], signal=[(semaphore, 2)])
        consumer.wait_event(semaphore.export_timepoint(2))
        assert not consumer.query()
    consumer.synchronize()
    assert target.tolist() == [5] * 4
