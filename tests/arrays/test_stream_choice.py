"""Which stream a copy runs on, when it is done, and what it keeps alive."""

import gc
import math
import struct
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.samples import assert_same, on

VALUES = np.arange(6, dtype=np.int32)


@pytest.fixture(params=["torch", "cupy"])
def framework(request):
    """The framework, with a new stream as its current one."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        current = module.cuda.stream(own := module.cuda.Stream())
        handle, upload = own.cuda_stream, lambda values: module.tensor(values, device="cuda")
    else:
        current = module.cuda.Stream(non_blocking=True)
        handle, upload = current.ptr, module.asarray
    stream = cu.Stream(handle=handle)

    def add(array, addend):
        address = array.__cuda_array_interface__["data"][0]
        params = struct.pack("QQQd", address, address, math.prod(array.shape), addend)
        cu.launch(stream, "test_add_int32", params)

    with current:
        yield SimpleNamespace(module=module, stream=stream, upload=upload, add=add)


def test_with_an_ordinary_array_and_no_stream_a_copy_is_done_on_return(device):
    result, pinned = np.zeros(6, np.int32), hl.zeros(6, "int32", pinned=True)
    hl.copy(on(device, VALUES), pinned)
    hl.copy(pinned, result)
    assert_same(result, VALUES)


def test_without_ordinary_arrays_a_copy_is_queued_on_the_current_stream(cuda):
    source, first, second = on(cuda, VALUES), cu.pinned(6, np.int32), cu.pinned(6, np.int32)
    with cu.Latch(hl.current_stream(cuda)):
        hl.copy(source, first)
        hl.copy(first, second)
        assert not first.any() and not second.any()
    cuda.stream.synchronize()
    assert_same(second, VALUES)


def test_on_a_named_stream_a_copy_is_queued_and_keeps_its_arrays(cuda):
    source, result, stream = VALUES.copy(), np.zeros(6, np.int32), cuda.create_stream()
    alive, between = weakref.ref(source), hl.empty(6, "int32", cuda)
    with cu.Latch(stream):
        hl.copy(source, between, stream=stream)
        hl.copy(between, result, stream=stream)
        del source, between
        gc.collect()
        assert alive() is not None and not result.any()
    stream.synchronize()
    assert_same(result, VALUES)


@pytest.mark.standin
def test_arrays_of_two_gpus_need_a_stream(cuda):
    source, result = on(cuda, VALUES), hl.empty(6, "int32", "cuda:1")
    with pytest.raises(ValueError, match="on cuda:0 and on cuda:1; pass stream= to choose"):
        hl.copy(source, result)
    hl.copy(source, result, stream=cuda.create_stream())
    assert_same(result, VALUES)


@pytest.mark.parametrize(
    ("source", "stream", "error", "message"),
    [
        (np.zeros(6, np.int64), None, TypeError, "int64 and the destination int32"),
        (np.zeros(5, np.int32), None, ValueError, r"\(5,\) and the destination \(6,\)"),
        (np.zeros(6, ">i4"), None, TypeError, "^copy: src: dtype >i4"),
        ([0] * 6, None, TypeError, "^copy: src is of type list and dst of type BufferView"),
        (None, None, TypeError, "^copy: src must be an array"),
        (np.zeros(6, np.int32), "now", TypeError, "^copy: stream must be"),
    ],
)
def test_a_refused_copy_writes_nothing(device, source, stream, error, message):
    result = on(device, VALUES)
    with pytest.raises(error, match=message):
        hl.copy(source, result, stream=stream)
    assert_same(result, VALUES)


def test_a_cpu_stream_cannot_reach_a_gpu(cuda):
    with pytest.raises(ValueError, match="use cuda:0 or one of its streams"):
        hl.contiguous(on(cuda, VALUES), stream=hl.device("cpu").stream)


def test_a_frameworks_current_stream_is_used_and_waited_for(framework):
    array, other = framework.upload(np.zeros((2, 3), np.int32)), hl.device("cuda").create_stream()
    out, stream = cu.pinned((2, 3), np.int32), framework.stream
    assert hl.current_stream("cuda") == hl.as_stream(stream)
    assert hl.current_stream("cpu") == hl.device("cpu").stream
    hl.transpose(array), hl.copy(array, out), framework.add(array, 0)

    with cu.Latch(stream):
        framework.add(array, 1)
        result = hl.transpose(array)
        hl.copy(array, out, stream=other)
        with pytest.raises(TimeoutError):
            other.synchronize(timeout=0.05)
    other.synchronize()
    assert type(result) is type(array)
    assert result.tolist() == out.T.tolist() == [[1, 1]] * 3

    with cu.capture(stream) as graph:
        hl.copy(array, out)
        with pytest.raises(ValueError, match="not be captured"):
            hl.copy(array, np.empty((2, 3), np.int32))
    framework.add(array, 1)
    graph.replay()
    stream.synchronize()
    assert out.tolist() == [[2] * 3] * 2


def test_in_a_capture_a_named_stream_waits_for_the_frameworks(framework):
    array, out = framework.upload(np.zeros(6, np.int32)), cu.pinned(6, np.int32)
    stream, branch = framework.stream, cu.Stream()
    hl.copy(array, out, stream=branch), framework.add(array, 0), cu.synchronize()
    with cu.capture(stream) as graph:
        branch.wait(stream)
        cu.spin(stream, 50e6)
        framework.add(array, 1)
        hl.copy(array, out, stream=branch)
        stream.wait(branch)
    graph.replay()
    stream.synchronize()
    assert out.tolist() == [1] * 6


def test_a_framework_takes_a_view_in_a_capture(framework, cuda):
    view, out = on(cuda, VALUES), cu.pinned(6, np.int32)
    interface = type("Interface", (), {})()
    framework.add(framework.upload(VALUES), 0), cu.synchronize()
    with cu.capture(framework.stream) as graph:
        interface.__cuda_array_interface__ = view.__cuda_array_interface__
        for array in (framework.module.asarray(interface), framework.module.from_dlpack(view)):
            framework.add(array, 1)
        hl.copy(view, out)
    graph.replay()
    framework.stream.synchronize()
    assert_same(out, VALUES + 2)


def test_a_stream_that_is_first_seen_in_its_capture_is_recognised(cuda):
    """hostline asks cuStreamGetCtx, which cuda.h does not forbid there."""
    source, out, stream = on(cuda, VALUES), cu.pinned(6, np.int32), cu.Stream()
    cuda.stream.synchronize()
    with cu.capture(stream) as graph:
        assert hl.as_stream(stream.handle).device is cuda
        hl.copy(source, out, stream=stream.handle)
    assert not out.any()
    graph.replay()
    stream.synchronize()
    assert_same(out, VALUES)


@pytest.mark.standin
def test_host_work_does_not_start_the_driver(run_script):
    pytest.importorskip("cupy")

    def child():

        hl.copy(hl.transpose(np.ones((2, 3))), hl.empty((3, 2), float, "cpu"))
        assert cu.standin.calls("cuInit") == 0

    run_script(child)
