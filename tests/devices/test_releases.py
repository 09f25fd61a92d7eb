"""Memory goes back without waiting for a parked stream, whatever the driver's frees do."""

import pytest

pytestmark = pytest.mark.standin

PRELUDE = """
    import numpy as np, cuda_driver as cu, hostline as hl
    from call_tools import eventually

    MIB, standin = 1 << 20, cu.standin
    gpu = hl.device("cuda")
    stream, other = gpu.create_stream(), cu.Stream()
    hl.call(int, stream=stream).result(), cu.spin(other, 0), cu.synchronize()
"""


@pytest.fixture
def run(run_script):
    return lambda script, **env: run_script(PRELUDE + script, env=env)


def test_dropped_device_memory_goes_back_while_a_stream_is_parked(run):
    run("""
    before = standin.live()["device_bytes"]
    buffers = [hl.Buffer(300 * MIB, gpu) for _ in range(2)]
    with cu.Latch(other):
        del buffers
        eventually(lambda: standin.live()["device_bytes"] < before + 300 * MIB)
    assert standin.calls("cuMemFree") == 0
    """)


@pytest.mark.parametrize("waits", ["0", "1"])
@pytest.mark.parametrize("kind", ["", "pinned=True", "shareable=True"])
def test_dropped_memory_outlasts_its_work_and_holds_up_no_call(run, kind, waits):
    """The parked function calls the driver, so a release that waits for it would never end."""
    script = f"""
    import threading, time

    dropped = threading.Event()

    def ask_the_driver():
        assert dropped.wait(60)
        time.sleep(0.3)
        return other.query()

    idle, used = (hl.Buffer(MIB, gpu, {kind}).view(MIB, "uint8") for _ in range(2))
    result = hl.empty(MIB, "uint8", gpu)
    hl.copy(np.full(MIB, 7, np.uint8), used)
    task = hl.call(ask_the_driver, stream=stream, max_stall=20)
    hl.copy(used, result, stream=stream)
    del idle, used
    dropped.set()
    assert task.result(60)
    stream.synchronize()
    assert (result.numpy() == 7).all() and not standin.violations()
    """
    run(script, STANDIN_FREE_WAITS=waits, STANDIN_MAPPING_WAITS=waits)


@pytest.mark.parametrize(
    "step",
    [
        "hl.empty(3 * MIB, 'uint8', gpu, pinned=True)",
        "hl.call(np.negative, x, out=x, stream=stream)",
        "hl.copy(x[::2], np.empty(len(x) // 2, np.uint8))",
    ],
    ids=["pinned buffers", "calls", "copies"],
)
def test_memory_is_not_pinned_again_and_again(run, step):
    run(f"""
    x = hl.zeros(MIB // 2, "uint8", gpu)
    before = standin.calls("cuMemHostAlloc")
    for _ in range(40):
        {step}
        stream.synchronize()
    assert standin.calls("cuMemHostAlloc") - before <= 8
    assert standin.calls("cuMemFreeHost") == 0
    """)


def test_idle_pinned_memory_is_capped_and_trimmed(run):
    script = """
    before = standin.live()["pinned_bytes"]
    kept = lambda: standin.live()["pinned_bytes"] - before
    buffers = [hl.Buffer(4 * MIB, gpu, pinned=True) for _ in range(10)]
    assert kept() >= 40 * MIB
    del buffers
    eventually(lambda: kept() <= 8 * MIB)
    gpu.allocator.trim()
    assert kept() <= 0
    """
    run(script, HOSTLINE_PINNED_POOL=str(8 << 20))
