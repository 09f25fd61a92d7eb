"""The names that the signatures of `hostline._core` and of the frameworks' glue use."""

import os
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy

VMAP_METHODS = (
    "sequential",
    "sequential_unrolled",
    "expand_dims",
    "broadcast_all",
    "legacy_vectorized",
    None,
)

NumPyArray: TypeAlias = numpy.ndarray[Any, Any]

Array: TypeAlias = Any
"""Anything with `__dlpack__`, `__cuda_array_interface__` or the buffer protocol."""

Operands: TypeAlias = Any
"""An array or a `Selection`, or a list of them."""

Factor: TypeAlias = Any
"""A number, an array, or lists of numbers."""

DeviceLike: TypeAlias = Any
"""A `Device`, a URI such as `"cuda:1"`, or a `torch.device`."""

DTypeLike: TypeAlias = Any
"""A name such as `"float16"`, or a NumPy, ml_dtypes or torch dtype."""

Function: TypeAlias = Any
"""A callable, a `Native`, or a method of an `Isolated`."""

StreamLike: TypeAlias = Any
"""A `Stream`, anything with `__cuda_stream__`, a torch or CuPy stream, or an integer handle."""

Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
"""A shape, strides or axes."""

Timepoints: TypeAlias = Any
"""A `Fence`, a `(semaphore, value)` pair, or a list of those."""

DebugSink: TypeAlias = Callable[[str, list[NumPyArray]], object]

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
