"""Two GPUs in one process."""

import itertools
import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE
from support.samples import assert_same, noise, on


@pytest.fixture(scope="module")
def gpus():
    if len(hl.driver("cuda").query_available_devices()) < 2:
        pytest.skip("needs two GPUs")
    return hl.device("cuda:0"), hl.device("cuda:1")


def test_the_current_gpu_is_the_default_and_stays_current(gpus):
    with cu.context(1):
        assert hl.device("cuda") is gpus[1]
        assert hl.driver("cuda").create_default_device().index == 1
        assert hl.Buffer(8, shareable=True).device is gpus[1]
        hl.Buffer(8, gpus[0], shareable=True).fill_zero()
        gpus[0].allocator.trim()
        assert hl.device("cuda") is gpus[1]


@pytest.mark.standin
def test_a_trim_on_the_cpu_opens_no_gpu(run_script):
    def child():
        hl.device("cuda:1")
        allocator = hl.device("cpu").allocator
        allocator.allocate_buffer(8, hl.MemoryType.HOST_LOCAL)
        retains = cu.standin.calls("cuDevicePrimaryCtxRetain")
        allocator.trim()
        assert cu.standin.calls("cuDevicePrimaryCtxRetain") == retains

    run_script(child)


def test_a_call_takes_arrays_of_either_gpu(gpus):
    values = np.arange(12).reshape(3, 4)
    for stream in (gpu.create_stream() for gpu in gpus):
        args = [on(gpu, values).transpose() for gpu in gpus]
        outs = tuple(hl.empty((4, 3), "int64", stream.device) for _ in range(2))
        hl.call(lambda a, b: (a + b, a * b), *args, out=outs, stream=stream)
        stream.synchronize()
        assert_same(outs[0], 2 * values.T)
        assert_same(outs[1], values.T**2)
    with pytest.raises(ValueError, match="pass stream= to choose"):
        hl.call(print, *args)
    with pytest.raises(ValueError, match="a stream of its GPU"):
        hl.call(print, out=args[0], stream=gpus[1].stream)


def test_a_call_that_waits_on_one_gpu_does_not_hold_up_the_other(gpus):
    released = threading.Event()
    first = hl.call(released.wait, PATIENCE, stream=gpus[0].create_stream(), max_stall=PATIENCE)
    result = hl.zeros(3, "int64", gpus[1])
    hl.call(lambda: [1, 2, 3], out=result)
    gpus[1].synchronize()
    assert result.numpy().tolist() == [1, 2, 3]
    assert not first.done()
    released.set()
    assert first.result() is True


def test_queued_work_crosses_gpus_in_any_order_of_submission(gpus):
    values, seen = noise((5, 7), "int16"), []
    first, second = hl.empty((5, 7), "int16", gpus[0]), hl.empty((7, 5), "int16", gpus[1])
    step = gpus[0].create_semaphore()
    gpus[1].queue_call(seen.append, second, wait=[(step, 2)], signal=[(step, 3)])
    gpus[1].queue_copy(first.transpose(), second, wait=[(step, 1)], signal=[(step, 2)])
    gpus[0].queue_copy(values, first, signal=[(step, 1)])
    assert step.wait(3, PATIENCE)
    assert_same(seen[0], values.T)


def test_a_shareable_buffer_is_reached_from_the_other_gpu(gpus):
    buffer = hl.Buffer(8, gpus[1], shareable=True)
    assert hl.Buffer.open(buffer.export()).device is gpus[1]
    hl.copy(b"abcdefgh", buffer)
    copied = hl.empty(4, "uint8", gpus[0])
    hl.copy(hl.asview(buffer)[::2], copied, stream=gpus[0].stream)
    assert copied.numpy().tobytes() == b"aceg"


@pytest.mark.standin
def test_a_peers_buffer_opens_as_ones_own(gpus):
    buffer = hl.Buffer(4, gpus[1], shareable=True)
    mapped = hl.Buffer.open(buffer.export(), gpus[0])
    assert mapped.device is gpus[0]
    hl.copy(b"abcd", hl.asview(mapped)[::-1])
    assert hl.asview(buffer).numpy().tobytes() == b"dcba"


@pytest.mark.standin
def test_without_peer_access_a_buffer_stays_on_its_gpu(run_script):
    def child():
        buffer = hl.Buffer(4, "cuda:1", shareable=True)
        with pytest.raises(ValueError, match="lies in cuda:1, which cuda:0 cannot reach"):
            hl.Buffer.open(buffer.export(), "cuda:0")
        assert hl.asview(buffer).numpy().tolist() == [0] * 4

    run_script(child, env={"STANDIN_PEER_ACCESS": "0"})


@pytest.mark.standin
@pytest.mark.parametrize("peer_access", ["0", "1"])
def test_copies_cross_gpus_eagerly_and_captured_with_any_memory(run_script, peer_access):
    def program():
        def new(kind, gpu, shape):
            if kind == "another library's":
                return hl.asview(cu.zeros(shape, np.int32, gpu))
            nbytes = 4 * shape[0] * shape[1]
            return hl.Buffer(nbytes, f"cuda:{gpu}", shareable=kind == "mapped").view(shape, "int32")

        stream = cu.Stream(0)
        # The last is larger than the piece that goes through pinned memory at once.
        cases = [("pool", 5), ("mapped", 5), ("another library's", 5), ("pool", 2_200_000)]
        for (kind, rows), (source, target) in itertools.product(cases, [(0, 1), (1, 0)]):
            src, dst = new(kind, source, (rows, 4)), new(kind, target, (rows, 4))
            for step in (1, 2) if rows == 5 else (1,):
                values = np.arange(rows * 4, dtype=np.int32).reshape(rows, 4)
                hl.copy(values, src)
                hl.copy(src[::step], dst[::step], stream=stream)
                stream.synchronize()
                assert np.array_equal(dst.numpy()[::step], values[::step])
                with cu.capture(stream) as graph:
                    hl.copy(src[::step], dst[::step], stream=stream)
                hl.copy(-values, src)
                graph.replay()
                stream.synchronize()
                assert np.array_equal(dst.numpy()[::step], -values[::step])
        assert not cu.standin.violations()

    run_script(program, env={"STANDIN_PEER_ACCESS": peer_access})


@pytest.mark.standin
def test_a_pool_is_opened_to_another_gpu_only_when_that_needs_it(run_script):
    def program():
        first = hl.zeros(4, "int32", "cuda:0")
        first.__dlpack__()
        second, stream = hl.zeros(4, "int32", "cuda:1"), cu.Stream(1)
        assert cu.standin.calls("cuMemPoolSetAccess") == 0
        for _ in range(2):
            hl.copy(second, first, stream=first.device.stream)
        assert cu.standin.calls("cuMemPoolSetAccess") == 1
        # Another library's kernel on the second GPU can use what the first one exports.
        first.device.synchronize()
        ones = cu.upload(np.ones(4, np.int32), 1)
        address = first.__cuda_array_interface__["data"][0]
        with cu.context(1):
            cu.call("cuMemcpyAsync", address, ones.address, 16, stream.handle)
        stream.synchronize()
        assert first.numpy().tolist() == [1] * 4

    run_script(program)


def test_the_cache_keeps_pinned_memory_that_the_other_gpu_uses(gpus):
    device = hl.driver("cuda").create_device(0, allocators=["caching"])
    stream, values = gpus[1].create_stream(), cu.upload(np.full(64, 7, np.uint8), 1)
    address = (view := hl.empty(64, "uint8", device, pinned=True)).address
    with cu.Latch(stream, device=1):
        with cu.context(1):
            cu.call("cuMemcpyAsync", address, values.address, 64, stream.__cuda_stream__()[1])
        del view
        time.sleep(0.1)  # Time for a release that is too early.
        other = hl.zeros(64, "uint8", device, pinned=True)
    stream.synchronize()
    assert not other.numpy().any()


@pytest.mark.standin
def test_a_dead_gpu_leaves_the_other_working(run_script):
    def child():
        lost, kept = hl.Buffer(4, "cuda:1", shareable=True), hl.zeros(1, "int64", "cuda:0")
        cu.standin.kill_context(1)
        with pytest.raises(hl.DeviceError, match="killed the CUDA context"):
            hl.Buffer(4, "cuda:1")
        del lost
        hl.call(lambda: [7], out=kept).result()
        hl.device("cuda:0").allocator.trim()
        assert kept.numpy() == [7]

    run_script(child)


def test_a_new_thread_keeps_to_the_gpu_that_torch_uses(gpus, run_script):
    pytest.importorskip("torch")

    def child():
        import ctypes
        from concurrent.futures import ThreadPoolExecutor

        import torch

        def in_use(index):
            flags, active = ctypes.c_uint(), ctypes.c_int()
            cu.call("cuDevicePrimaryCtxGetState", index, ctypes.byref(flags), ctypes.byref(active))
            return bool(active.value)

        def on_host_arrays():
            out = hl.zeros(2, "int64", "cpu", pinned=True)
            hl.call(np.negative, np.arange(2), out=out).result()
            return hl.call(np.sum, out).result(), hl.call(int).result()

        torch.cuda.init()
        assert hl.call(np.sum, np.arange(3)).result() == 3 and not in_use(0)
        torch.cuda.set_device(1)
        torch.empty(1, device="cuda")
        assert ThreadPoolExecutor().submit(on_host_arrays).result() == (-1, 0)
        assert in_use(1) and not in_use(0)

    run_script(child)


def test_a_cupy_array_of_another_gpu_is_taken_with_its_stream(gpus):
    cupy = pytest.importorskip("cupy")
    with cu.context(0):
        with cupy.cuda.Device(1):
            array = cupy.asarray(np.arange(6).reshape(2, 3))
        result = hl.transpose(array)
        assert (result.device.id, result.tolist()) == (1, [[0, 3], [1, 4], [2, 5]])
