"""Devices and streams."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl


def test_equal_spellings_give_one_object(cuda):
    assert hl.device("cpu") is hl.device("cpu://") is hl.device(hl.device("cpu"))
    assert cuda is hl.device("cuda:0") is hl.device("cuda://0") is hl.device()
    assert hl.device("cpu://?threads=2") is not hl.device("cpu")
    assert hl.empty(1, "uint8", "cpu://?threads=2").device.uri == "cpu://?threads=2"


def test_a_device_describes_itself(device):
    assert hl.device(device.uri) is device is device.stream.device
    assert (device.kind, device.index) == (device.uri.split(":")[0], 0)
    assert device.name in repr(device)
    assert device.stream == device.stream == hl.current_stream(device) != device.create_stream()
    assert len({device.stream, device.stream}) == 1
    assert device.stream != 0


@pytest.mark.parametrize(
    ("uri", "error", "message"),
    [
        ("tpu", ValueError, 'device: unknown device "tpu"; use "cpu"'),
        ("cpu://?threads=0", ValueError, "threads=0"),
        ("cuda:99", ValueError, "99"),
        (1.5, TypeError, "device must be a Device"),
    ],
)
def test_a_bad_device_is_refused(uri, error, message):
    with pytest.raises(error, match=message):
        hl.device(uri)


def test_every_kind_of_foreign_stream_is_the_same_stream(cuda):
    stream = cu.Stream()
    spellings = [
        stream,
        stream.handle,
        np.uint64(stream.handle),
        SimpleNamespace(__cuda_stream__=(0, stream.handle)),
        SimpleNamespace(cuda_stream=stream.handle),
        SimpleNamespace(ptr=stream.handle, wait_event=None),
    ]
    wrapped = [hl.as_stream(spelling) for spelling in spellings]
    assert len(set(wrapped)) == 1
    assert wrapped[0].__cuda_stream__() == (0, stream.handle)
    assert wrapped[0].device is cuda
    assert hl.as_stream(wrapped[0]) is wrapped[0]
    assert hl.as_stream(0) == hl.as_stream(1) == cuda.stream


@pytest.mark.standin
def test_a_default_stream_belongs_to_the_gpu_that_its_object_names():
    assert hl.as_stream(SimpleNamespace(cuda_stream=0, device_index=1)).device.index == 1
    assert hl.as_stream(cu.Stream(1)).device.index == 1


def test_a_wrapper_keeps_its_stream_alive():
    stream = cu.Stream()
    alive, wrapper = weakref.ref(stream), hl.as_stream(stream)
    del stream
    gc.collect()
    assert alive() is not None
    del wrapper
    assert alive() is None


@pytest.mark.parametrize(
    ("stream", "error", "message"),
    [
        ("fast", TypeError, "stream must be a Stream"),
        (True, TypeError, "stream must be a Stream"),
        (SimpleNamespace(ptr=4096), TypeError, "stream must be a Stream"),
        (SimpleNamespace(__cuda_stream__=lambda: (1, 0)), TypeError, r"must be \(0, handle\)"),
        (-5, ValueError, "must not be negative"),
        (2**70, ValueError, "overflows"),
        (12345, ValueError, "0x3039 is not a CUDA stream"),
    ],
)
def test_a_bad_stream_is_refused(stream, error, message):
    with pytest.raises(error, match=message):
        hl.as_stream(stream)


def test_a_cpu_stream_has_no_cuda_handle():
    with pytest.raises(TypeError, match="no CUDA handle"):
        hl.device("cpu").stream.__cuda_stream__()


def test_a_wait_ends_at_its_timeout(cuda):
    stream = cuda.create_stream()
    with cu.Latch(stream):
        assert not stream.query()
        for waiter in (stream, cuda):
            with pytest.raises(TimeoutError, match="still busy"):
                waiter.synchronize(timeout=0.01)
    stream.synchronize()
    assert stream.query()


@pytest.mark.parametrize(("timeout", "error"), [(-1, ValueError), ("soon", TypeError)])
def test_a_bad_timeout_is_refused(device, timeout, error):
    with pytest.raises(error, match="timeout"):
        device.stream.synchronize(timeout)


def test_a_wait_yields_to_a_signal_handler(run_script):
    def child():
        import os
        import signal
        import threading

        stream = hl.device("cuda").create_stream()
        with cu.Latch(stream) as _latch:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                stream.synchronize()
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                stream.synchronize()
        stream.synchronize()

    run_script(child)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("env", "reason", "code"),
    [
        ({"STANDIN_DRIVER_VERSION": "11080"}, "CUDA 11.8, which is too old", 35),
        ({"STANDIN_DEVICES": "0"}, "", 100),
    ],
)
def test_without_cuda_the_cpu_works_and_the_reason_is_given(run_script, env, reason, code):
    def child():
        import hostline._cli

        assert hl.device().kind == hl.zeros(3, "int8", pinned=True).device.kind == "cpu"
        try:
            hl.device("cuda")
        except hl.DeviceError as error:
            print(error.code, error)
        hostline._cli.main(["info"])

    first, *_, last = run_script(child, env=env).stdout.splitlines()
    assert first.startswith(f"{code} device: CUDA is unavailable") and reason in first
    assert last.startswith("cuda") and first.endswith(last.split(maxsplit=1)[1])


def test_after_a_fork_the_cpu_works_and_cuda_raises(run_script):
    def child():
        import os

        gpu, stream = hl.zeros(4, "int32", "cuda"), hl.device("cpu").create_stream()
        source, result = np.arange(4, dtype=np.int32), np.zeros(4, np.int32)
        hl.copy(source, result, stream=stream)
        stream.synchronize()
        if os.fork() == 0:
            hl.copy(source[::-1], result, stream=stream)
            stream.synchronize()
            assert hl.contiguous(result).tolist() == [3, 2, 1, 0]
            with pytest.raises(hl.DeviceError, match="fork"):
                gpu.numpy()
            del gpu
            raise SystemExit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        assert gpu.numpy().tolist() == [0] * 4

    run_script(child)
