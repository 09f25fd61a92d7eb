"""Python in the middle of a GPU stream: in microseconds, inside CUDA graphs, without deadlocks.

PYTEST_DONT_REWRITE: pytest takes this package for part of its plugin, and would warn otherwise.
"""

# These add methods to the extension's classes, and give it its hooks.
from hostline import _asyncio, _done_callbacks, _exit, _hooks  # noqa: F401
from hostline._cmake import get_cmake_dir
from hostline._core import (
    Allocator,
    Buffer,
    BufferView,
    CommandBuffer,
    Device,
    Driver,
    Event,
    Fence,
    Semaphore,
    Stream,
    Task,
    as_stream,
    asview,
    check,
    contiguous,
    convert,
    copy,
    current_run,
    current_stream,
    device,
    driver,
    drivers,
    empty,
    fill,
    is_nvls_supported,
    transpose,
    zeros,
)
from hostline._core import __version__ as __version__
from hostline._entry import call, notify
from hostline._errors import CallbackError, CallbackTimeout, DeviceError, Error, SemaphoreError
from hostline._flags import BufferUsage, MemoryType
from hostline._hostfunc import free_hostfunc_user_data, hostfunc, launch_hostfunc
from hostline._isolated import Isolated, restart
from hostline._native import Native
from hostline._selection import Selection, select
from hostline._span import span

__all__ = [
    # Devices and streams
    "Device",
    "Driver",
    "Stream",
    "as_stream",
    "current_stream",
    "device",
    "driver",
    "drivers",
    # Calls
    "Isolated",
    "Native",
    "Task",
    "call",
    "check",
    "current_run",
    "free_hostfunc_user_data",
    "hostfunc",
    "launch_hostfunc",
    "notify",
    "restart",
    "span",
    # Memory
    "Allocator",
    "Buffer",
    "BufferUsage",
    "BufferView",
    "MemoryType",
    "asview",
    "empty",
    "is_nvls_supported",
    "zeros",
    # Layout copies
    "Selection",
    "contiguous",
    "convert",
    "copy",
    "fill",
    "select",
    "transpose",
    # Timelines and queues
    "CommandBuffer",
    "Event",
    "Fence",
    "Semaphore",
    # C++ extensions
    "get_cmake_dir",
    # Errors
    "CallbackError",
    "CallbackTimeout",
    "DeviceError",
    "Error",
    "SemaphoreError",
]
