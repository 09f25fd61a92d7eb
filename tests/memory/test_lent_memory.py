"""Memory that another library has seen is reused only after a wait for every GPU."""

import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from cuda_driver import standin
from support.call_tools import PATIENCE, eventually

MIB = 1 << 20


def caching(index=0):
    return hl.driver("cuda").create_device(index, allocators=["caching"])


def lend_and_drop(nbytes, **kind):
    return hl.Buffer(nbytes, "cuda", **kind).address


def live_bytes():
    live = standin.live()
    return live["device_bytes"] + live["pinned_bytes"]


def test_lent_memory_outlasts_long_work_on_streams_that_hostline_has_never_seen(cuda):
    kinds = [{}, {"pinned": True}, {"shareable": True}, {"pinned": True, "shareable": True}]
    devices = [cuda, caching()]
    buffers = [hl.Buffer(256, device, **kind) for device in devices for kind in kinds]
    for buffer in buffers:
        hl.copy(np.full(256, 7, np.uint8), buffer)
    stream, results = cu.Stream(), cu.zeros((len(buffers), 256), np.uint8)
    with cu.Latch(stream), cu.context():
        for row, buffer in enumerate(buffers):
            cu.call("cuMemcpyAsync", results[row].address, buffer.address, 256, stream.handle)
        del buffers, buffer
        time.sleep(0.7)  # Time for a release that is too early.
        later = [hl.Buffer(256, device, **kind) for device in devices for kind in kinds[:2]]
    stream.synchronize()
    assert (results.numpy() == 7).all() and later


@pytest.mark.standin
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("wait", ["synchronize", "trim"])
def test_a_wait_for_the_gpu_lets_lent_memory_be_reused(run_script, wait, pinned):
    def program(wait, pinned):
        device = caching()
        waits = {"synchronize": device.synchronize, "trim": hl.device("cuda").allocator.trim}
        waits[wait]()
        address = hl.Buffer(MIB, device, pinned=pinned).address
        device.stream.synchronize()
        other = hl.Buffer(MIB, device, pinned=pinned)
        assert other.address != address
        waits[wait]()
        assert hl.Buffer(MIB, device, pinned=pinned).address == address

    run_script(program, wait, pinned)


@pytest.mark.standin
def test_a_wait_that_began_before_the_drop_does_not_count(run_script):
    def program():
        device, first, second = caching(), cu.Stream(), cu.Stream()
        buffer = hl.Buffer(MIB, device)
        with cu.Latch(first) as earlier:
            (waiter := threading.Thread(target=device.synchronize)).start()
            standin.wait_until_blocked()
            with cu.Latch(second):
                address = buffer.address
                del buffer
                earlier.release()
                waiter.join()
                assert hl.Buffer(MIB, device).address != address

    run_script(program)


@pytest.mark.standin
def test_lent_memory_waits_for_a_gpu_that_only_another_library_has_opened(run_script):
    def program():
        device, elsewhere = caching(), cu.Stream(1)
        with cu.Latch(elsewhere):
            address = hl.Buffer(MIB, device, pinned=True).address
            device.synchronize()
            kept = hl.Buffer(MIB, device, pinned=True)
            assert kept.address != address
        hl.device("cuda:0").allocator.trim()
        assert hl.Buffer(MIB, device, pinned=True).address == address

    run_script(program)


@pytest.mark.standin
def test_dropping_lent_memory_queues_nothing_on_any_stream(cuda):
    """An event on the legacy stream would tie the two blocking streams to each other."""
    foreign = [cu.Stream(blocking=True) for _ in range(2)]
    (waiter, signaller), ready = map(hl.as_stream, foreign), cuda.create_semaphore()
    unrelated = hl.empty(1024, "float32", cuda)
    assert unrelated.address
    waiter.wait(ready, 1, max_stall=5)
    records = standin.calls("cuEventRecord")
    del unrelated
    time.sleep(0.1)  # Time for the reaper.
    assert standin.calls("cuEventRecord") == records
    signaller.signal(ready, 1)
    waiter.synchronize()


@pytest.mark.standin
def test_past_the_first_cap_the_reaper_waits_for_a_quiet_moment(run_script):
    def program():
        stream, go, other = hl.device("cuda").create_stream(), threading.Event(), cu.Stream()
        before = live_bytes()
        # A free would hold up the query, and the query would hold up the free.
        task = hl.call(lambda: go.wait(PATIENCE) and other.query(), stream=stream)
        for _ in range(3):
            hl.empty(100 * MIB, "uint8", "cuda").__dlpack__(stream=-1)
        time.sleep(0.1)
        assert live_bytes() > before + 300 * MIB and standin.calls("cuMemFree") == 0
        go.set()
        assert task.result(PATIENCE)
        eventually(lambda: live_bytes() < before + 100 * MIB)

    run_script(program)


@pytest.mark.standin
@pytest.mark.parametrize("pinned", [False, True])
def test_past_the_second_cap_an_allocation_waits(run_script, pinned):
    def program(pinned):
        # A graph that is replayed all the time leaves no quiet moment.
        hl.device("cuda")
        with cu.capture(stream := cu.Stream()) as graph:
            hl.call(int, stream=stream)
        peak = 0
        for _ in range(14):
            graph.replay()
            assert hl.empty(500 * MIB, "uint8", "cuda", pinned=pinned).address
            peak = max(peak, live_bytes())
        assert peak < 3 << 30
        hl.as_stream(stream).synchronize()

    run_script(program, pinned, env={"HOSTLINE_PINNED_POOL": "0"})


@pytest.mark.standin
def test_the_number_of_small_buffers_that_are_held_is_bounded(run_script):
    def program():
        hl.device("cuda")
        addresses = {hl.empty(1, "uint8", "cuda", pinned=True).address for _ in range(17_000)}
        eventually(lambda: hl.empty(1, "uint8", "cuda", pinned=True).address in addresses)

    run_script(program)


@pytest.mark.standin
@pytest.mark.parametrize("capturing", [False, True])
def test_an_allocation_that_would_fail_takes_lent_memory_back(cuda, capturing):
    stream, total = cu.Stream(), cu.zeros(1)
    cuda.allocator.trim()

    def allocate():
        with standin.limit_memory(standin.live()["device_bytes"] + 4 * MIB):
            return [lend_and_drop(3 * MIB) for _ in range(3)]

    if not capturing:
        assert all(allocate())
        return
    with cu.capture(stream) as graph:
        assert all(allocate())
        cu.add(stream, total, 1)
    graph.replay()
    assert total.numpy() == [1]


@pytest.mark.standin
def test_memory_stays_held_if_the_wait_fails(run_script):
    def program():
        device = caching()
        address = hl.Buffer(MIB, device).address
        with standin.fail("cuMemFree", error="NOT_PERMITTED", times=-1):
            hl.device("cuda").allocator.trim()
            kept = hl.Buffer(MIB, device)
            assert kept.address != address
        hl.device("cuda").allocator.trim()
        assert hl.Buffer(MIB, device).address == address

    run_script(program)
