"""Drivers, GPUs and contexts that differ from the usual ones."""

import contextlib
import ctypes
import mmap
import os
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from cuda_driver import standin
from support.call_tools import PATIENCE, eventually

pytestmark = pytest.mark.standin

# Attributes of a device, by their numbers in cuda.h.
HOST_POINTER_FOR_REGISTERED_MEMORY, MEMORY_POOLS, MULTICAST = 91, 115, 132
PAGE = mmap.PAGESIZE


def test_the_toolkits_stub_on_the_library_path_is_never_loaded(run_script):
    def program():
        assert hl.zeros(2, "int8").device.kind == "cuda"
        cu.synchronize()
        assert "/stubs/" not in Path("/proc/self/maps").read_text()

    stubs = Path(os.environ["HOSTLINE_STANDIN"], "stubs")
    assert ctypes.CDLL(str(stubs / "libcuda.so")).cuInit(0) == 34
    run_script(program, env={"LD_LIBRARY_PATH": f"{stubs}:{os.environ['LD_LIBRARY_PATH']}"})


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"STANDIN_DRIVER_VERSION": "11080"}, "CUDA 11.8, which is too old"),
        ({"STANDIN_DEVICES": "0"}, "CUDA_ERROR_NO_DEVICE"),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_a_driver_that_cannot_be_used_warns_once_with_the_cause(run_script, env, cause):
    def program():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert hl.zeros(1, "int8", "cpu", pinned=True).device.kind == "cpu" and not caught
            assert hl.device().kind == hl.empty(1, "int8").device.kind == "cpu"
        for warning in caught:
            print(warning.category.__name__, warning.filename, warning.message)

    lines = run_script(program, env=env).stdout.splitlines()
    assert len(lines) == (1 if cause else 0)
    assert all(line.startswith("RuntimeWarning <string>") and cause in line for line in lines)


def test_a_cuda_12_driver_runs_this_build_or_names_the_remedy(run_script):
    """Which of the two depends on the nvcc of the build."""

    def program():
        assert not cu.has_call("cuFuncLoad")
        try:
            stream = hl.device("cuda").create_stream()
        except hl.DeviceError as error:
            print(error)
        else:
            x = hl.zeros((2, 3), "int32", "cuda")
            hl.call(lambda a: a + 1, hl.transpose(x), out=x.transpose(), stream=stream).result()
            print(x.numpy().sum())

    printed = run_script(program, env={"STANDIN_DRIVER_VERSION": "12000"}).stdout
    assert printed == "6\n" or ("compiled with nvcc 13." in printed and "CUDACXX" in printed)


@contextlib.contextmanager
def registered(*ranges):
    """An array of sevens over four pages, of which each (first, count) is registered."""
    host = np.frombuffer(mmap.mmap(-1, 4 * PAGE), np.int32).reshape(4, -1)
    host[:] = 7
    with cu.context():
        for first, count in ranges:
            cu.call("cuMemHostRegister_v2", host[first].ctypes.data, count * PAGE, 3)
        yield host
        for first, _ in ranges:
            cu.call("cuMemHostUnregister", host[first].ctypes.data)


class ClaimsToBePinned:
    def __init__(self, array):
        self.__cuda_array_interface__ = array.__array_interface__


@pytest.mark.parametrize("wrap", [np.asarray, ClaimsToBePinned])
@pytest.mark.parametrize(
    ("ranges", "same_address"),
    [([(0, 1)], True), ([(0, 3)], True), ([(0, 2), (2, 2)], True), ([(0, 4)], False)],
    ids=["the first page", "all but the last", "in two parts", "at another address"],
)
def test_memory_that_kernels_cannot_use_whole_is_pageable(cuda, ranges, same_address, wrap):
    stream = cuda.create_stream()
    with (
        standin.set_attribute(HOST_POINTER_FOR_REGISTERED_MEMORY, same_address),
        registered(*ranges) as host,
    ):
        out = hl.empty(host.T.shape, "int32", cuda)
        hl.copy(wrap(host.T), out, stream=stream)
        hl.call(lambda a: a + 1, out, out=out, stream=stream).result()
        hl.copy(out, wrap(host.T))
        assert (host == 8).all()


def test_memory_that_is_registered_whole_is_pinned_on_a_thread_with_no_context(cuda):
    out = hl.empty(PAGE // 4, "int32", cuda)
    with registered((0, 4)) as host, ThreadPoolExecutor(1) as pool:
        # A copy of pageable memory would be done on return, and so wait for the latch.
        with cu.Latch(cuda.stream, limit=10):
            pool.submit(hl.copy, host[3], out).result()
        assert (out.numpy() == 7).all()


@contextlib.contextmanager
def green_context():
    resource = ctypes.create_string_buffer(4096)
    cu.call("cuDeviceGetDevResource", 0, resource, 1)
    green = cu.create("cuGreenCtxCreate", cu.create("cuDevResourceGenerateDesc", resource, 1), 0, 1)
    cu.call("cuCtxPushCurrent_v2", cu.create("cuCtxFromGreenCtx", green))
    try:
        yield
    finally:
        cu.create("cuCtxPopCurrent_v2")
        cu.call("cuGreenCtxDestroy", green)


def test_a_green_contexts_streams_are_refused_by_name(cuda):
    if not cu.has_call("cuGreenCtxCreate"):
        pytest.skip("needs CUDA 12.4")
    x, y = (hl.zeros(4, "int32", cuda) for _ in range(2))
    primary = cuda.create_stream()
    with green_context():
        green = cu.create("cuStreamCreate", 1)
        for stream in None, 0, 1, 2, cuda.stream, green:
            with pytest.raises(ValueError, match="green context"):
                hl.copy(x, y, stream=stream)
            with pytest.raises(ValueError, match="green context"):
                hl.call(print, x, stream=stream)
        cu.call("cuStreamDestroy_v2", green)
        hl.call(lambda: [1, 2, 3, 4], out=x, stream=primary).result()
    assert x.numpy().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("why", ["not supported", "cannot be made"])
def test_a_gpu_without_pools_works_and_its_frees_hold_up_no_call(run_script, why):
    def program(why):
        if why == "not supported":
            standin.set_attribute(MEMORY_POOLS, 0)
        else:
            standin.fail("cuMemPoolCreate", error="OUT_OF_MEMORY", times=-1)
        stream, other, go = hl.device("cuda").create_stream(), cu.Stream(), threading.Event()
        before = standin.live()["device_bytes"]
        dropped, out = hl.Buffer(64 << 20, "cuda"), hl.zeros(1, "bool", "cuda")
        hl.call(lambda: [go.wait(PATIENCE) and other.query()], out=out, stream=stream, max_stall=5)
        del dropped
        time.sleep(0.1)  # Time for a free that is too early.
        go.set()
        stream.synchronize()
        assert out.numpy()[0]
        eventually(lambda: standin.live()["device_bytes"] < before + (32 << 20))

    run_script(program, why)


def test_a_failed_multicast_query_fails_no_shareable_buffer(cuda):
    with standin.set_attribute(MULTICAST, 1), standin.fail("cuMulticastGetGranularity", times=-1):
        assert hl.asview(hl.Buffer(4, cuda, shareable=True)).numpy().tolist() == [0] * 4
