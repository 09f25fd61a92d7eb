"""Device arrays and pinned host arrays."""

from __future__ import annotations

import copy
import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .library import call, context, create, synchronize
from .streams import Stream, capture_mode

Shape = int | tuple[int, ...]
View = Callable[[NDArray[Any]], NDArray[Any]]

# Freeing waits for every stream and breaks a capture, so a finalizer must not do it.
_unused: list[tuple[str, int, int]] = []


def empty_cache() -> None:
    """Frees the memory of the arrays that have been dropped."""
    while _unused:
        free, device, address = _unused.pop()
        with context(device):
            call(free, address)


class _Memory:
    def __init__(
        self, nbytes: int, device: int, allocate: str = "cuMemAlloc_v2", free: str = "cuMemFree_v2"
    ) -> None:
        self.nbytes = nbytes
        with context(device), capture_mode("relaxed"):
            self.address = create(allocate, max(nbytes, 1))
        weakref.finalize(self, _unused.append, (free, device, self.address))


@functools.cache
def _side_stream(device: int) -> Stream:
    return Stream(device)


class DeviceArray:
    """An array on a GPU. `readonly` and `stream` go into `__cuda_array_interface__`."""

    readonly = False
    stream: Stream | None = None

    def __init__(self, shape: Shape, dtype: DTypeLike, device: int = 0) -> None:
        layout = np.empty(shape, dtype)
        self.shape, self.strides, self.dtype = layout.shape, layout.strides, layout.dtype
        self.device = device
        self.memory = _Memory(layout.nbytes, device)
        self.offset = 0

    @property
    def address(self) -> int:
        return self.memory.address + self.offset

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, self.readonly),
            "stream": self.stream and self.stream.handle,
        }

    def _laid_over(self, host_bytes: NDArray[Any]) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, host_bytes, self.offset, self.strides)

    def view(self, function: View) -> DeviceArray:
        """The view that `function` takes of a NumPy array, such as `lambda a: a.T[::-1]`."""
        host_bytes = np.empty(self.memory.nbytes, np.uint8)
        layout = function(self._laid_over(host_bytes))
        assert layout.base is host_bytes, "the function must return a view"
        view = copy.copy(self)
        view.shape, view.strides, view.dtype = layout.shape, layout.strides, layout.dtype
        view.offset = layout.ctypes.data - host_bytes.ctypes.data if layout.size else 0
        return view

    def __getitem__(self, index: Any) -> DeviceArray:
        return self.view(lambda array: array[index])

    def _copy(self, to: int, source: int, stream: Stream) -> None:
        with context(self.device), capture_mode("relaxed"):
            call("cuMemcpyAsync", to, source, self.memory.nbytes, stream.handle)

    def numpy(self, stream: Stream | None = None) -> NDArray[Any]:
        """The contents after the work of `stream`, or by default of the whole device."""
        if stream is None:
            synchronize(self.device)
        host_bytes = np.empty(self.memory.nbytes, np.uint8)
        stream = stream or _side_stream(self.device)
        self._copy(host_bytes.ctypes.data, self.memory.address, stream)
        with capture_mode("relaxed"):
            stream.synchronize()
        return self._laid_over(host_bytes)

    def peek(self) -> NDArray[Any]:
        """The contents now, whatever is still queued."""
        return self.numpy(_side_stream(self.device))

    def set(self, values: ArrayLike, stream: Stream | None = None) -> DeviceArray:
        """Overwrites a whole array, now or in the order of `stream`. Above 64 KiB, that waits."""
        host = np.empty(self.shape, self.dtype)
        host[...] = values
        assert (host.nbytes, host.strides) == (self.memory.nbytes, self.strides), "this is a view"
        self._copy(self.address, host.ctypes.data, stream or _side_stream(self.device))
        if stream is None:
            with capture_mode("relaxed"):
                _side_stream(self.device).synchronize()
        return self


def empty(shape: Shape, dtype: DTypeLike = np.float32, device: int = 0) -> DeviceArray:
    return DeviceArray(shape, dtype, device)


def zeros(shape: Shape, dtype: DTypeLike = np.float32, device: int = 0) -> DeviceArray:
    return empty(shape, dtype, device).set(0)


def upload(values: ArrayLike, device: int = 0) -> DeviceArray:
    values = np.asarray(values)
    return empty(values.shape, values.dtype, device).set(values)


def pinned(shape: Shape, dtype: DTypeLike = np.float32, device: int = 0) -> NDArray[Any]:
    """A zeroed NumPy array in pinned memory."""
    nbytes = np.empty(shape, dtype).nbytes
    memory = _Memory(nbytes, device, "cuMemAllocHost_v2", "cuMemFreeHost")
    buffer: Any = (ctypes.c_char * nbytes).from_address(memory.address)
    buffer.memory = memory
    array = np.ndarray(shape, dtype, buffer)
    array[...] = 0
    return array
