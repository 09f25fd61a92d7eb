"""Where CUDA leaves the driver a choice, the stand-in makes the hard one, or either on request."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuda_driver as cu
from cuda_driver import call, create, standin
from hostline import bench

pytestmark = pytest.mark.standin


def free():
    with cu.context():
        call("cuMemFreeHost", create("cuMemAllocHost_v2", 16))


def free_on_device():
    with cu.context():
        call("cuMemFree_v2", create("cuMemAlloc_v2", 16))


def register():
    memory = np.zeros(16, np.uint8)
    with cu.context(), standin.choose("free", waits=False):
        call("cuMemHostRegister_v2", memory.ctypes.data, memory.nbytes, 0)
        call("cuMemHostUnregister", memory.ctypes.data)


@pytest.mark.parametrize(
    ("choice", "action"), [("free", free), ("mapping", register), ("device free", free_on_device)]
)
def test_a_call_returns_at_once_or_waits_and_holds_up_others(choice, action):
    other = cu.Stream()
    with ThreadPoolExecutor(2) as pool, cu.Latch(cu.Stream()) as latch:
        with standin.choose(choice, waits=False):
            action()
        with standin.choose(choice, waits=True):
            waiting = pool.submit(action)
            standin.wait_until_blocked()
            held_up = pool.submit(other.query)
            standin.wait_until_blocked(2)
            latch.release()
            waiting.result()
    assert held_up.result()


@pytest.mark.parametrize(("parked", "stops"), [(7, False), (8, True)])
def test_eight_parked_streams_stop_another(parked, stops):
    other = cu.Stream()
    cu.spin(other, 0), cu.synchronize()
    latches = [cu.Latch(cu.Stream()) for _ in range(parked)]
    event = other.record()
    assert event.query() is not stops
    for latch in latches:
        latch.release()
    cu.synchronize()


def test_a_blocking_launch_returns_when_its_kernel_has_ended(run_script):
    def program():
        stream = cu.Stream()
        assert cu.Latch(stream, limit=0.01).expired
        with cu.capture(stream) as graph:
            latch = cu.Latch(stream, limit=0.01)
        assert not latch.expired
        graph.replay()
        assert latch.expired

    run_script(program, env={"CUDA_LAUNCH_BLOCKING": "1"})


def test_a_call_from_an_exit_handler_is_refused(run_script):
    def program():
        cu.synchronize()
        ctypes.CDLL(None).__cxa_atexit(ctypes.CDLL("libcuda.so.1").cuInit, None, None)

    assert "cuInit: called after exit" in run_script(program, env={"STANDIN_LOG": "1"}).stderr


def test_a_pool_keeps_freed_memory_until_the_host_synchronises():
    stream, before = cu.Stream(), standin.live()["device_bytes"]
    with cu.context():
        pool = create("cuMemPoolCreate", np.int32([1, 0, 1, 0, *[0] * 18]).tobytes())
        address = create("cuMemAllocFromPoolAsync", 1 << 30, pool, stream.handle)
        call("cuMemFreeAsync", address, stream.handle)
        assert stream.query() and standin.live()["device_bytes"] > before + (1 << 29)
        stream.synchronize()
        assert standin.live()["device_bytes"] < before + (1 << 29)
        call("cuMemPoolDestroy", pool)


def test_a_call_that_is_not_modelled_is_a_violation():
    with cu.context(), pytest.raises(cu.CudaError, match="NOT_SUPPORTED"):
        create("cuTexRefCreate")
    assert standin.violations() == ["cuTexRefCreate: the stand-in does not model this call"]


@pytest.mark.parametrize(("version", "is_new"), [("12000", False), ("13000", True)])
def test_an_older_driver_lacks_newer_calls_and_refuses_newer_ptx(run_script, version, is_new):
    def program(is_new):
        library = ctypes.CDLL("libcuda.so.1")
        assert hasattr(library, "cuEventElapsedTime") and hasattr(library, "cuModuleGetFunction")
        for newer in "cuEventElapsedTime_v2", "cuFuncLoad", "cuMulticastGetGranularity":
            assert hasattr(library, newer) == is_new
        with cu.context():
            create("cuModuleLoadData", cu.PTX)
            newer_ptx = cu.PTX.replace(b".version 8.0", b".version 8.8")
            assert (library.cuModuleLoadData((ctypes.c_void_p * 1)(), newer_ptx) == 0) == is_new

    run_script(program, is_new, env={"STANDIN_DRIVER_VERSION": version})


def test_a_driver_call_that_hostline_makes_with_the_gil_is_noted(run_script, tmp_path):
    """The benchmark harness makes such calls on purpose."""

    def program():
        stream = cu.Stream()
        bench.measure(lambda: cu.spin(stream, 1000), stream=stream, min_time=0.01, max_time=0.02)

    run_script(program, env={"STANDIN_JOURNAL": str(tmp_path / "journal")})
    assert "gil cu" in (tmp_path / "journal").read_text()
