"""Calls the driver."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Iterator


@functools.cache
def driver(keep_gil: bool = False) -> ctypes.CDLL:
    return (ctypes.PyDLL if keep_gil else ctypes.CDLL)("libcuda.so.1")


def is_standin() -> bool:
    """Whether the driver is the tests' stand-in, which runs kernels on the host."""
    return hasattr(driver(), "standin_gauge")


@functools.cache
def error_names() -> dict[int, str]:
    names = {}
    for code in range(1000):
        name = ctypes.c_char_p()
        if driver().cuGetErrorName(code, ctypes.byref(name)) == 0 and name.value:
            names[code] = name.value.decode()
    return names


class CudaError(RuntimeError):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function}: {error_names().get(code, code)}")
        self.code = code


def call(function: str, *arguments: object, keep_gil: bool = False) -> None:
    """Calls the driver and raises its error. An integer is passed as 64 bits, whatever it means."""
    widened = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
    if code := getattr(driver(keep_gil), function)(*widened):
        raise CudaError(function, code)


def create(function: str, *arguments: object) -> int:
    """Calls a function whose first argument is its output, and returns that as an integer."""
    output = ctypes.c_uint64()
    call(function, ctypes.byref(output), *arguments)
    return output.value


def is_ready(function: str, *arguments: object) -> bool:
    try:
        call(function, *arguments)
    except CudaError as error:
        if error_names()[error.code] != "CUDA_ERROR_NOT_READY":
            raise
        return False
    return True


def poll(condition: Callable[[], object], limit: float, complaint: str) -> None:
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(complaint)
        time.sleep(0.001)


@functools.cache
def primary_context(device: int) -> int:
    call("cuInit", 0)
    return create("cuDevicePrimaryCtxRetain", device)


@contextlib.contextmanager
def context(device: int = 0, keep_gil: bool = False) -> Iterator[None]:
    """Makes a device's primary context current inside the block."""
    call("cuCtxPushCurrent_v2", primary_context(device), keep_gil=keep_gil)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_uint64()), keep_gil=keep_gil)


def set_device(device: int | None) -> None:
    """Leaves a device current on this thread, as a framework does; None leaves none."""
    call("cuCtxSetCurrent", None if device is None else primary_context(device))


def synchronize(device: int = 0, keep_gil: bool = False) -> None:
    with context(device, keep_gil):
        call("cuCtxSynchronize", keep_gil=keep_gil)
