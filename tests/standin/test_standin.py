"""Each fault that the stand-in driver models does fire. Unmarked tests ask the same of a GPU."""

import ctypes
import re
import signal
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cuda_driver as cu
from cuda_driver import PTX, HostFunction, call, create, standin

only_standin = pytest.mark.standin


def raises(error):
    return pytest.raises(cu.CudaError, match=f"CUDA_ERROR_{error}$")


@pytest.fixture
def stream():
    stream = cu.Stream()
    cu.spin(stream, 0)  # Loads the kernels.
    stream.synchronize()
    return stream


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_ptx_has_the_kernels_of_its_source():
    source = (Path(__file__).with_name("test_kernels.cu")).read_text()
    assert re.findall(r"\.entry (\w+)", PTX.decode()) == re.findall(r"_KERNEL\((\w+)", source)


def test_streams_are_asynchronous_and_ordered_by_events(stream):
    x, other = cu.upload(np.arange(5000, dtype=np.int32)), cu.Stream()
    with cu.Latch(stream):
        cu.add(stream, x, 1)
        other.wait(stream)
        cu.add(other, x, 2)
        assert not other.query()
        assert x.peek()[7] == 7
    np.testing.assert_array_equal(x.numpy(other), np.arange(5000) + 3)


def test_views_describe_the_same_memory():
    values = np.arange(24, dtype=np.int64).reshape(2, 3, 4)
    view = cu.upload(values)[1].view(lambda array: array.T[::-2])
    np.testing.assert_array_equal(view.numpy(), values[1].T[::-2])


def test_barriers_and_shared_memory(stream):
    x = cu.upload(np.arange(1024, dtype=np.int32))
    cu.launch(stream, "test_reverse", struct.pack("Q", x.address), grid=4, block=256)
    expected = np.arange(1024).reshape(4, 8, 32)[:, ::-1]
    np.testing.assert_array_equal(x.numpy(), expected.ravel())


def test_legacy_stream_waits_for_blocking_streams_only(stream):
    legacy, blocking = cu.Stream(handle=1), cu.Stream(blocking=True)
    with cu.Latch(stream):
        legacy.record().synchronize()
        with cu.Latch(blocking):
            event = legacy.record()
            assert not event.query()
        event.synchronize()


def test_calls_need_a_current_context():
    with raises("INVALID_CONTEXT"):
        on_another_thread(lambda: cu.Stream() and create("cuMemAlloc_v2", 16))


def test_latch_gives_up(stream):
    with pytest.raises(AssertionError, match="ran out of time"), cu.Latch(stream, limit=0.01):
        stream.synchronize()


def test_branches_of_a_graph_replay(stream):
    x, y, side = cu.zeros(8), cu.zeros(8), cu.Stream()
    with cu.capture(stream) as graph:
        cu.add(stream, x, 1)
        side.wait(stream)
        cu.add(side, x, 10, out=y)
        stream.wait(side)
    assert (graph.node_count, x.numpy()[0]) == (2, 0)
    graph.replay(times=3)
    assert (x.numpy()[0], y.numpy()[0]) == (3, 13)


def test_unjoined_capture_fails(stream):
    side = cu.Stream()
    with raises("STREAM_CAPTURE_UNJOINED"), cu.capture(stream):
        side.wait(stream)
        cu.spin(side, 0)


def allocate():
    with cu.context():
        call("cuMemFree_v2", create("cuMemAlloc_v2", 16))


@pytest.mark.parametrize(
    ("illegal", "error"),
    [
        (lambda stream, _: stream.synchronize(), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda stream, _: stream.query(), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda *_: cu.synchronize(), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda *_: allocate(), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda *_: on_another_thread(allocate), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda stream, _: stream.record().query(), "CAPTURED_EVENT"),
        (lambda stream, earlier: stream.wait(earlier), "STREAM_CAPTURE_ISOLATION"),
        (lambda *_: cu.spin(cu.Stream(handle=1), 0), "STREAM_CAPTURE_IMPLICIT"),
    ],
)
def test_illegal_call_invalidates_the_capture(stream, illegal, error):
    captured, earlier = cu.Stream(blocking=True), stream.record()
    with raises("STREAM_CAPTURE_INVALIDATED"), cu.capture(captured), raises(error):
        illegal(captured, earlier)
    captured.synchronize()


def test_capture_modes_permit_allocation(stream):
    with cu.capture(stream, "thread_local"):
        on_another_thread(allocate)
    with cu.capture(stream, "relaxed"):
        allocate()
    with cu.capture(stream), cu.capture_mode("relaxed"):
        allocate()


@only_standin
def test_user_object_outlives_the_last_launch_and_may_not_call_cuda(stream):
    threads = []

    @HostFunction
    def destructor(_):
        threads.append(threading.get_ident())
        with raises("NOT_PERMITTED"):
            stream.query()

    status, handle = ctypes.c_int(), ctypes.c_void_p()
    outputs = (ctypes.byref(status), None, ctypes.byref(handle), None, None)
    with cu.capture(stream) as graph:
        call("cuStreamGetCaptureInfo_v2", stream.handle, *outputs)
        user_object = create("cuUserObjectCreate", None, destructor, 1, 1)
        call("cuGraphRetainUserObject", handle, user_object, 1, 1)
    with cu.Latch(stream):
        graph.replay()
        graph.destroy()
        call("cuUserObjectRetain", user_object, 1)  # Fails once its last reference has gone.
        call("cuUserObjectRelease", user_object, 1)
    standin.settle()
    assert len(threads) == 1 and threads[0] != threading.get_ident()
    assert "cuCtxPushCurrent was called from a user object's destructor" in standin.violations()


def free_pinned(_):
    with cu.context():
        call("cuMemFreeHost", create("cuMemAllocHost_v2", 16))


@only_standin
@pytest.mark.parametrize(
    "action",
    [
        lambda _: cu.UnloadedKernel().launch(cu.Stream()),
        lambda _: allocate(),
        free_pinned,
        lambda stream: cu.empty(1 << 20).set(1, stream),
        lambda stream: [cu.spin(stream, 0) for _ in range(1020)],
    ],
    ids=["first launch", "free", "free pinned", "pageable copy", "full queue"],
)
def test_call_blocks_behind_a_parked_stream(stream, action):
    with standin.choose("free", True), ThreadPoolExecutor(1) as pool, cu.Latch(stream):
        future = pool.submit(action, stream)
        standin.wait_until_blocked()
        assert not future.done()
    future.result()


@only_standin
def test_calls_that_return_behind_a_parked_stream(stream):
    with cu.Latch(stream), cu.context():
        x, other = cu.empty(4).set(1, stream), cu.Stream()
        call("cuMemFreeAsync", create("cuMemAllocAsync", 16, stream.handle), stream.handle)
        for _ in range(1000):
            cu.add(stream, x, 1)
        cu.spin(other, 0)
        other.synchronize()
    assert x.numpy()[0] == 1001


def test_one_host_function_holds_up_the_others(stream):
    started, release, order, other = threading.Event(), threading.Event(), [], cu.Stream()
    stream.launch_host_func(lambda: (started.set(), release.wait(60), order.append("first")))
    started.wait(60)
    other.launch_host_func(lambda: order.append("second"))
    assert not other.query()
    release.set()
    cu.synchronize()
    assert order == ["first", "second"]


@only_standin
def test_one_hardware_queue_makes_one_parked_stream_stop_all(run_script):
    def child():
        parked, other = cu.Stream(), cu.Stream()
        latch = cu.Latch(parked, limit=0.1)
        cu.spin(parked, 0)
        cu.spin(other, 0)
        other.synchronize()
        assert latch.expired

    run_script(child, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


def test_host_faults_on_device_memory(run_script):
    def child():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = cu.zeros(4)
        print(x.numpy().sum(), flush=True)
        ctypes.string_at(x.address, 4)

    assert run_script(child, status=-signal.SIGSEGV).stdout == "0.0\n"


# These run apart, since hostline would take the context for dead in the tests that follow.
def access_badly():
    stream = cu.Stream()
    pageable, other_device, own = np.zeros(8, np.int32), cu.empty(8, device=1), cu.empty(7, "i1")
    with cu.context():
        freed = cu.create("cuMemAllocAsync", 16, stream.handle)
        cu.call("cuMemFreeAsync", freed, stream.handle)
    for address in (
        pageable.ctypes.data,
        other_device.address,
        freed,
        own.address + 4,
        own.address + 2,
    ):
        cu.launch(stream, "test_add_int32", struct.pack("QQQd", address, address, 1, 1))
        for later_call in (stream.synchronize, cu.Event):
            try:
                later_call()
            except cu.CudaError as error:
                print(error.code, end=" ")
        cu.zeros(1, device=1)
        print(*cu.standin.violations())
        cu.standin.revive_context()


@only_standin
def test_bad_access_is_a_sticky_error_of_its_context(run_script):
    lines = run_script(access_badly).stdout.splitlines()
    causes = ["pageable", "no peer access", "freed", "past the end", "misaligned"]
    for line, cause in zip(lines, causes, strict=True):
        assert line.startswith("716 716" if cause == "misaligned" else "700 700")
        assert "test_add_int32" in line and cause in line


@only_standin
def test_copy_past_an_allocation_is_refused(stream):
    x = cu.empty(4)
    with cu.context(), raises("INVALID_VALUE"):
        call("cuMemcpyAsync", x.address, cu.empty(8).address, 17, stream.handle)


@only_standin
def test_freed_memory_is_refused_and_reported(stream):
    with cu.Latch(stream), cu.context():
        address = create("cuMemAllocAsync", 16, stream.handle)
        call("cuMemFreeAsync", address, stream.handle)
        with raises("INVALID_VALUE"):
            call("cuMemFreeAsync", address, stream.handle)
    assert "not the start of a live allocation" in standin.violations()[0]
    stream.synchronize()
    with cu.context(), raises("INVALID_VALUE"):
        call("cuMemcpyAsync", cu.empty(4).address, address, 16, stream.handle)
    assert standin.violations() == ["cuMemcpyAsync: the memory has been freed"]


@only_standin
def test_host_functions_never_run_in_a_dead_context(run_script):
    def child():
        stream = cu.Stream()
        cu.Latch(stream).wait_until_reached()
        stream.launch_host_func(lambda: print("ran"))
        cu.standin.kill_context(error="LAUNCH_FAILED")
        cu.standin.settle()
        stream.synchronize()

    result = run_script(child, status=1)
    assert not result.stdout and "CUDA_ERROR_LAUNCH_FAILED" in result.stderr


@only_standin
def test_injected_errors_and_counts(run_script):
    def child():
        cu.standin.fail("cuEventCreate", nth=2, error="OUT_OF_MEMORY")
        events = []
        for _ in range(3):
            try:
                events.append(cu.Event())
            except cu.CudaError as error:
                print(len(events), error)
        print(cu.standin.live()["events"], cu.standin.calls("cuEventCreate"))

    assert run_script(child).stdout == "1 cuEventCreate: CUDA_ERROR_OUT_OF_MEMORY\n2 3\n"


@only_standin
def test_memory_limit():
    with standin.limit_memory(1 << 20), raises("OUT_OF_MEMORY"):
        cu.empty(1 << 20)
    cu.empty(1 << 20)


@only_standin
def test_stale_handle_is_reported():
    event = cu.Event()
    event.destroy()
    with raises("INVALID_HANDLE"):
        event.query()
    assert standin.violations() == ["cuEventQuery: a handle is not one of the live events"]


@only_standin
def test_virtual_time_is_exact(stream):
    stamps = cu.pinned((2, 2), np.uint64)
    with standin.virtual_time(), standin.set_sm_clock(500_000):
        cu.stamp(stream, stamps[0])
        start = stream.record()
        cu.spin(stream, 4e9)
        end = stream.record()
        cu.stamp(stream, stamps[1])
        stream.synchronize()
    assert start.seconds_until(end) == 4
    assert list(stamps[1] - stamps[0]) == [4_000_000_064, 2_000_000_032]


def test_graph_allocates_in_each_launch(stream):
    x = cu.zeros(4, np.int32)
    with cu.capture(stream) as graph, cu.context():
        scratch = create("cuMemAllocAsync", 16, stream.handle)
        call("cuMemcpyAsync", scratch, x.address, 16, stream.handle)
        cu.launch(stream, "test_add_int32", struct.pack("QQQd", scratch, scratch, 4, 1))
        call("cuMemcpyAsync", x.address, scratch, 16, stream.handle)
        call("cuMemFreeAsync", scratch, stream.handle)
    graph.replay(times=3)
    assert list(x.numpy()) == [3] * 4


def share_with_a_child():
    SIZE, ON_DEVICE_0 = 2 << 20, struct.pack("ii", 1, 0)
    cu.set_device(0)
    if is_child := len(sys.argv) > 1:
        handle = cu.create("cuMemImportFromShareableHandle", int(sys.argv[1]), 1)
    else:
        handle = cu.create("cuMemCreate", SIZE, struct.pack("ii8s16x", 1, 1, ON_DEVICE_0), 0)
        file = cu.create("cuMemExportToShareableHandle", handle, 1, 0)
    address = cu.create("cuMemAddressReserve", SIZE, 0, 0, 0)
    cu.call("cuMemMap", address, SIZE, 0, handle, 0)
    cu.call("cuMemRelease", handle)
    cu.call("cuMemSetAccess", address, SIZE, ON_DEVICE_0 + struct.pack("i", 3), 1)
    if is_child:
        cu.call("cuMemsetD8_v2", address, 7, 8)
        cu.synchronize()
    else:
        subprocess.run([*sys.orig_argv, str(file)], pass_fds=[file], check=True)
        print(hex(cu.create("cuMemcpyDtoH_v2", address, 8)))
    cu.call("cuMemUnmap", address, SIZE)
    cu.call("cuMemAddressFree", address, SIZE)


def test_virtual_memory_is_shared_between_processes(run_script):
    assert run_script(share_with_a_child).stdout == "0x707070707070707\n"


def test_forked_child_cannot_use_cuda(run_script):
    def child():
        import os

        stream = cu.Stream()
        if os.fork() == 0:
            stream.query()
        os.wait()

    assert "CUDA_ERROR_NOT_INITIALIZED" in run_script(child).stderr
