"""A stream or a queue operation that waits holds no thread."""

import os
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually


def test_more_streams_can_wait_than_there_can_be_workers():
    cpu = hl.device("cpu")
    go, streams = cpu.create_semaphore(), [cpu.create_stream() for _ in range(1100)]
    for stream in streams:
        stream.wait(go, 1, max_stall=PATIENCE)
    signaller = cpu.create_stream()
    threads = hl.call(lambda: len(os.listdir("/proc/self/task")), stream=signaller)
    assert threads.result(PATIENCE) < len(streams) // 2
    assert not any(stream.query() for stream in streams)
    signaller.signal(go, 1)
    cpu.synchronize(PATIENCE)


def test_a_queues_call_holds_no_thread_while_it_waits(run_script):
    def program():
        cpu, futures, lock = hl.device("cpu"), [], threading.Lock()
        signals = [(cpu.create_semaphore(), 1) for _ in range(60)]
        outs = np.zeros((len(signals), 1), np.int64)

        def start():
            with lock:
                futures.append(Future())
                return futures[-1]

        for count, (out, signal) in enumerate(zip(outs, signals, strict=True), 1):
            cpu.queue_call(start, out=out, signal=signal)
            eventually(lambda count=count: len(futures) == count)
        assert len(os.listdir("/proc/self/task")) < len(signals) // 2
        for value, future in enumerate(futures):
            future.set_result([value])
        assert hl.Fence.join(signals).wait(PATIENCE)
        assert outs[:, 0].tolist() == list(range(len(signals)))

    run_script(program)


@pytest.mark.standin
def test_a_gpus_stream_waits_with_no_kernel_running(cuda):
    stream, go = cuda.create_stream(), cuda.create_semaphore()
    before = cu.standin.calls("cuStreamWaitValue32")
    stream.wait(go, 1)
    assert cu.standin.calls("cuStreamWaitValue32") == before + 1
    assert not stream.query()
    go.signal(1)
    stream.synchronize(PATIENCE)


def test_a_wait_that_times_out_says_so_and_forgets_its_semaphore(stream):
    silent = stream.device.create_semaphore()
    stream.wait(silent, 3, max_stall=0.01)
    with pytest.raises(hl.CallbackTimeout, match="value 3 failed: the semaphore had not reached"):
        stream.synchronize(PATIENCE)
    silent.fail("too late")
    stream.synchronize(PATIENCE)
