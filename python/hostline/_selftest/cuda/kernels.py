"""Launches the kernels of tests/standin/test_kernels.cu."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostline._core import _pause_frees

from .arrays import DeviceArray, pinned
from .library import call, context, create, poll
from .streams import Stream

PTX = Path(__file__).with_name("kernels.ptx").read_bytes()

Operand = DeviceArray | NDArray[Any]


def _new_module(device: int) -> int:
    """Under lazy loading, none of its kernels is loaded yet."""
    with context(device):
        return create("cuModuleLoadData", PTX)


def _load_kernel(module: int, name: str, device: int, keep_gil: bool = False) -> int:
    function = ctypes.c_uint64()
    with context(device, keep_gil):
        call(
            "cuModuleGetFunction", ctypes.byref(function), module, name.encode(), keep_gil=keep_gil
        )
    return function.value


@functools.cache
def _loaded_kernels(device: int) -> dict[str, int]:
    module, names = _new_module(device), re.findall(r"\.entry (\w+)", PTX.decode())
    return {name: _load_kernel(module, name, device) for name in names}


def launch(
    stream: Stream,
    kernel: str | int,
    params: bytes,
    *,
    grid: int = 1,
    block: int = 1,
    keep_gil: bool = False,
) -> None:
    """Launches a kernel, given by name or handle, with the bytes of its one argument."""
    function = _loaded_kernels(stream.device)[kernel] if isinstance(kernel, str) else kernel
    arguments = (ctypes.c_char_p * 1)(params)
    shape = (grid, 1, 1, block, 1, 1, 0)
    with context(stream.device, keep_gil):
        call("cuLaunchKernel", function, *shape, stream.handle, arguments, None, keep_gil=keep_gil)


def _address(array: Operand) -> int:
    return array.address if isinstance(array, DeviceArray) else array.ctypes.data


def add(
    stream: Stream,
    array: Operand,
    addend: float,
    *,
    out: Operand | None = None,
    keep_gil: bool = False,
) -> None:
    """Queues `out = array + addend`, in place by default, on dense float32, int32 or int64."""
    to = array if out is None else out
    params = struct.pack("QQQd", _address(to), _address(array), array.size, addend)
    block = max(1, min(array.size, 256))
    grid = min(1 + array.size // 4096, 1024)
    launch(stream, f"test_add_{array.dtype}", params, grid=grid, block=block, keep_gil=keep_gil)


def spin(stream: Stream, ns: float) -> None:
    """Keeps the stream busy for `ns` nanoseconds of the GPU's clock."""
    launch(stream, "test_spin", struct.pack("Q", int(ns)))


def stamp(stream: Stream, out: Operand) -> None:
    """Writes the GPU's time in nanoseconds, then its cycle count, to two 64-bit elements."""
    launch(stream, "test_stamp", struct.pack("Q", _address(out)))


class UnloadedKernel:
    """A kernel whose first launch loads it, and so waits for all the work on its device."""

    def __init__(self, device: int = 0) -> None:
        self._module = _new_module(device)

    def launch(self, stream: Stream, keep_gil: bool = False) -> None:
        function = _load_kernel(self._module, "test_spin", stream.device, keep_gil)
        launch(stream, function, struct.pack("Q", 0), keep_gil=keep_gil)


class Latch:
    """Holds a stream until `release`, the end of a `with` block or `limit` seconds.

    The stream is anything with `__cuda_stream__`; `device` is needed if it is not a `Stream`.
    `words` are two zeroed 64-bit elements that the GPU reaches, in place of new pinned ones.
    """

    _IDLE, _EXPIRED = 0, 3

    def __init__(
        self, stream: Any, limit: float = 60.0, device: int = 0, words: NDArray[Any] | None = None
    ) -> None:
        if not isinstance(stream, Stream):
            stream = Stream(device, handle=stream.__cuda_stream__()[1])
        self._limit = limit
        # A free in the background would wait for the latch, and could hold up the thread that is to
        # release it.
        self._pause: object = _pause_frees()
        self._words = pinned(2, np.uint64, stream.device) if words is None else words
        address = self._words.ctypes.data
        launch(stream, "test_latch", struct.pack("QQQ", address, address + 8, int(limit * 1e9)))

    def wait_until_reached(self) -> None:
        """Returns once all that was queued before the latch is done."""
        poll(lambda: self._words[1] != self._IDLE, 2 * self._limit, "the latch was never reached")

    @property
    def expired(self) -> bool:
        return bool(self._words[1] == self._EXPIRED)

    def release(self) -> None:
        self._words[0] = 1
        self._pause = None

    def __enter__(self) -> Latch:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.release()
        if self.expired and not error_type:
            raise AssertionError("the latch ran out of time before its release")
