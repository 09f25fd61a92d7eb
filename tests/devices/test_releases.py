"""Memory goes back without waiting for a parked stream, whatever the driver's frees do."""

import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from cuda_driver import standin
from support.call_tools import eventually

pytestmark = pytest.mark.standin

MIB = 1 << 20


def warmed_up():
    """The GPU, a stream of hostline's and a foreign one, with their kernels loaded."""
    gpu = hl.device("cuda")
    stream, other = gpu.create_stream(), cu.Stream()
    hl.call(int, stream=stream).result(), cu.spin(other, 0), cu.synchronize()
    return gpu, stream, other


def test_dropped_device_memory_goes_back_while_a_stream_is_parked(run_script):
    def child():
        gpu, _stream, other = warmed_up()
        before = standin.live()["device_bytes"]
        buffers = [hl.Buffer(300 * MIB, gpu) for _ in range(2)]
        with cu.Latch(other):
            del buffers
            eventually(lambda: standin.live()["device_bytes"] < before + 300 * MIB)
        assert standin.calls("cuMemFree") == 0

    run_script(child)


@pytest.mark.parametrize("waits", ["0", "1"])
@pytest.mark.parametrize("kind", [{}, {"pinned": True}, {"shareable": True}], ids=str)
def test_dropped_memory_outlasts_its_work_and_holds_up_no_call(run_script, kind, waits):
    """The parked function calls the driver, so a release that waits for it would never end."""

    def child(kind):
        gpu, stream, other = warmed_up()
        dropped = threading.Event()

        def ask_the_driver():
            assert dropped.wait(60)
            time.sleep(0.3)
            return other.query()

        idle, used = (hl.Buffer(MIB, gpu, **kind).view(MIB, "uint8") for _ in range(2))
        result = hl.empty(MIB, "uint8", gpu)
        hl.copy(np.full(MIB, 7, np.uint8), used)
        task = hl.call(ask_the_driver, stream=stream, max_stall=20)
        hl.copy(used, result, stream=stream)
        del idle, used
        dropped.set()
        assert task.result(60)
        stream.synchronize()
        assert (result.numpy() == 7).all() and not standin.violations()

    run_script(child, kind, env={"STANDIN_FREE_WAITS": waits, "STANDIN_MAPPING_WAITS": waits})


@pytest.mark.parametrize("step", ["pinned buffers", "calls", "copies"])
def test_memory_is_not_pinned_again_and_again(run_script, step):
    def child(name):
        gpu, stream, _other = warmed_up()
        x = hl.zeros(MIB // 2, "uint8", gpu)
        steps = {
            "pinned buffers": lambda: hl.empty(3 * MIB, "uint8", gpu, pinned=True),
            "calls": lambda: hl.call(np.negative, x, out=x, stream=stream),
            "copies": lambda: hl.copy(x[::2], np.empty(len(x) // 2, np.uint8)),
        }
        before = standin.calls("cuMemHostAlloc")
        for _ in range(40):
            steps[name]()
            stream.synchronize()
        assert standin.calls("cuMemHostAlloc") - before <= 8
        assert standin.calls("cuMemFreeHost") == 0

    run_script(child, step)


def test_idle_pinned_memory_is_capped_and_trimmed(run_script):
    def child():
        gpu, *_streams = warmed_up()
        before = standin.live()["pinned_bytes"]

        def kept():
            return standin.live()["pinned_bytes"] - before

        buffers = [hl.Buffer(4 * MIB, gpu, pinned=True) for _ in range(10)]
        assert kept() >= 40 * MIB
        del buffers
        eventually(lambda: kept() <= 8 * MIB)
        gpu.allocator.trim()
        assert kept() <= 0

    run_script(child, env={"HOSTLINE_PINNED_POOL": str(8 << 20)})
