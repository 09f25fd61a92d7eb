"""cuTENSOR's permutation, through nvmath-python's bindings, as a peer for layout_gpu.py."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# The types that cuTENSOR permutes. For each: its cudaDataType_t, the type of the factor that it
# multiplies by, and the precision of that product.
TYPES = {
    torch.float16: (2, np.float32, "COMPUTE_32F"),
    torch.float32: (0, np.float32, "COMPUTE_32F"),
    torch.float64: (1, np.float64, "COMPUTE_64F"),
    torch.complex64: (4, np.complex64, "COMPUTE_32F"),
    torch.complex128: (5, np.complex128, "COMPUTE_64F"),
}
# What torch's allocator gives at least, in bytes.
ALIGNMENT = 256


@functools.cache
def library() -> tuple[Any, int] | None:
    """The bindings and a handle. Where they cannot be had, it says why, once."""
    try:
        from nvmath.bindings import cutensor

        return cutensor, cutensor.create()
    except Exception as error:  # A missing library and an unusable GPU have no error in common.
        print(f"cuTENSOR is skipped; it needs nvmath-python and cutensor-cu13: {error}")
        return None


def permutation(x: Any, perm: tuple[int, ...], out: Any) -> Callable[[], Any] | None:
    """Returns a function that queues `out[...] = x.permute(perm)`, if cuTENSOR can do that."""
    if not (loaded := library()) or x.dtype not in TYPES:
        return None
    (cutensor, handle), (data_type, factor_type, precision) = loaded, TYPES[x.dtype]
    source, target = (
        cutensor.create_tensor_descriptor(
            handle, it.ndim, list(it.shape), list(it.stride()), data_type, ALIGNMENT
        )
        for it in (x, out)
    )
    identity, compute = cutensor.Operator.OP_IDENTITY, getattr(cutensor.ComputeDesc, precision)()
    try:
        operation = cutensor.create_permutation(
            handle, source, list(range(x.ndim)), identity, target, list(perm), compute
        )
        choice = cutensor.create_plan_preference(
            handle, cutensor.Algo.DEFAULT, cutensor.JitMode.NONE
        )
        plan = cutensor.create_plan(handle, operation, choice, 0)
    except cutensor.cuTENSORError as error:
        print(f"cuTENSOR is skipped for the next case: {error}")
        return None
    one, stream = np.ones(1, factor_type), torch.cuda.current_stream().cuda_stream

    def run() -> Any:
        cutensor.permute(handle, plan, one.ctypes.data, x.data_ptr(), out.data_ptr(), stream)
        return out

    return run
