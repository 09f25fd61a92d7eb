"""The driver's own batch of copies, `cuMemcpyBatchAsync`, as a peer for transfers_gpu.py."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# A CUmemcpyAttributes that reads its sources in stream order, and gives no hints.
IN_STREAM_ORDER = (ctypes.c_int * 6)(1)


def why_no_batches() -> str | None:
    """Says why this driver cannot run `batch`, if it cannot."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    if version.value < 13000:
        return f"it needs CUDA 13.0, and the driver's version is {version.value}"
    return None


def addresses(pool: Any, chosen: Any) -> Any:
    """The address of each chosen page, in every layer of a pool."""
    layer_bytes, page_bytes = (pool.stride(axis) * pool.itemsize for axis in (0, 1))
    layers = pool.data_ptr() + layer_bytes * np.arange(len(pool))
    return (layers[:, None] + page_bytes * chosen.cpu().numpy()).ravel()


def batch(src: Any, take: Any, dst: Any, put: Any) -> Callable[[], None]:
    """Returns a function that queues `dst[:, put] = src[:, take]` on torch's current stream.

    That must not be the default stream. The addresses are worked out beforehand, and not timed.
    """
    function = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync_v2
    sources, targets = addresses(src, take), addresses(dst, put)
    sizes, first = np.full_like(sources, src[0, 0].nbytes), ctypes.c_size_t(0)

    def run() -> None:
        error = function(
            *(array.ctypes for array in (targets, sources, sizes)),
            ctypes.c_size_t(len(sizes)),
            IN_STREAM_ORDER,
            ctypes.byref(first),
            ctypes.c_size_t(1),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        if error:
            raise SystemExit(f"cuMemcpyBatchAsync failed with error {error}")

    return run
