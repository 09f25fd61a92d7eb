"""A small framework over libcuda that plays torch's part, and shares no code with the runtime.

    stream = Stream()
    x = upload(np.arange(4, dtype=np.float32))
    with Latch(stream):  # Holds the stream until the block ends.
        add(stream, x, 1)
    with capture(stream) as graph:
        add(stream, x, 1)
    graph.replay()
    x.numpy()

Any other call is `call("cuName_v2", *arguments)` inside `with context():`. No function here leaves
a context current, except `set_device`, so code that relies on one fails.
"""

from .arrays import DeviceArray, empty, empty_cache, pinned, upload, zeros
from .kernels import PTX, Latch, UnloadedKernel, add, launch, spin, stamp
from .library import CudaError, call, context, create, is_standin, set_device, synchronize
from .streams import Event, Graph, HostFunction, Stream, capture, capture_mode

__all__ = [
    "PTX",
    "CudaError",
    "DeviceArray",
    "Event",
    "Graph",
    "HostFunction",
    "Latch",
    "Stream",
    "UnloadedKernel",
    "add",
    "call",
    "capture",
    "capture_mode",
    "context",
    "create",
    "empty",
    "empty_cache",
    "is_standin",
    "launch",
    "pinned",
    "set_device",
    "spin",
    "stamp",
    "synchronize",
    "upload",
    "zeros",
]
