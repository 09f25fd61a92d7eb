"""oneDNN's reorder, which copies and converts between any two layouts, through its C API.

It is used where the loader finds `libdnnl.so.3`, as from conda-forge's package `onednn`.
"""

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from ctypes import byref, c_int64, c_void_p
from typing import Any

# These numbers are those of dnnl_types.h and dnnl_common_types.h.
TYPES = {
    "float16": 1,
    "bfloat16": 2,
    "float32": 3,
    "int8": 5,
    "uint8": 6,
    "float8_e5m2": 9,
    "float8_e4m3fn": 10,
}
CPU_ENGINE, IN_ORDER, SOURCE, DESTINATION, MAX_RANK, UNIMPLEMENTED = 1, 1, 1, 17, 12, 3


class Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", c_void_p))


@functools.cache
def library() -> Any:
    name = ctypes.util.find_library("dnnl")
    return name and ctypes.CDLL(name)


def create(function: str, *args: Any) -> c_void_p:
    """The handle that a function makes. It is null where oneDNN does not implement the case."""
    handle = c_void_p()
    status = getattr(library(), f"dnnl_{function}")(byref(handle), *args)
    if status not in (0, UNIMPLEMENTED):
        raise SystemExit(f"oneDNN's {function} failed with status {status}")
    return handle


@functools.cache
def engine_and_stream() -> tuple[c_void_p, c_void_p]:
    engine = create("engine_create", CPU_ENGINE, ctypes.c_size_t(0))
    return engine, create("stream_create", engine, IN_ORDER)


def describe(array: Any) -> c_void_p:
    extents = c_int64 * MAX_RANK
    strides = extents(*(stride // array.itemsize for stride in array.strides))
    dtype = TYPES[array.dtype.name]
    return create(
        "memory_desc_create_with_strides", array.ndim, extents(*array.shape), dtype, strides
    )


def reorder(source: Any, destination: Any) -> Callable[[], Any] | None:
    """A function that copies one NumPy array to another, or None if oneDNN cannot do that."""
    arrays = (source, destination)
    if not library() or any(array.dtype.name not in TYPES for array in arrays):
        return None
    engine, stream = engine_and_stream()
    layouts = [describe(array) for array in arrays]
    plan = create("reorder_primitive_desc_create", layouts[0], engine, layouts[1], engine, None)
    if not plan:
        return None
    primitive = create("primitive_create", plan)
    arguments = (Argument * 2)()
    for position, role in enumerate((SOURCE, DESTINATION)):
        address = c_void_p(arrays[position].ctypes.data)
        arguments[position] = role, create("memory_create", layouts[position], engine, address)
    execute = library().dnnl_primitive_execute

    def run() -> Any:
        # On a CPU engine, the work is done when this returns.
        execute(primitive, stream, 2, arguments)
        return arrays[1]

    return run
