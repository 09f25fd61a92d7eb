"""Host functions as parts of a torch model: differentiable operations, and whole modules."""

from collections.abc import Callable
from typing import Any

import torch

from hostline._entry import call
from hostline._native import Native
from hostline._torch import pure
from hostline._torch.on_host import OnHost, Submitted
from hostline._typing import VMAP_METHODS, Function

__all__ = ["OnHost", "Submitted", "pure_callback"]


def pure_callback(
    fn: Function,
    result_like: Any,
    *args: Any,
    vjp: Callable[..., Any] | Native | None = None,
    vmap_method: str | None = None,
) -> Any:
    """Returns `fn(*args)` as new tensors on the arguments' device, by way of `hostline.call`.

    `fn` gets tensors as read-only NumPy arrays, and other arguments as they are. It must have no
    effects, since torch may drop or repeat it. `result_like` gives the shape and dtype of what it
    returns: a tensor, a meta tensor, or a tuple of them.

    `vjp(*args, *cotangents)` runs on the host too, with a cotangent for each result. A cotangent is
    what torch calls `grad_output`. `vjp` returns a tuple with a gradient or `None` for each tensor
    argument, or just the gradient if there is only one such argument. If `vjp` is a `Native` or an
    `Isolated` method, it must give a gradient for each floating-point tensor. Without `vjp`, asking
    for a gradient raises. Asking for a second derivative always raises. Tensors in a closure or a
    container get no gradient.

    `vmap_method` says how `fn` and `vjp` are called under `vmap`, as in JAX. `"sequential"` calls
    the function once for each element of the batch. The other methods call it once for the whole
    batch, and expect results with a leading batch axis. They differ in how they pass a tensor that
    is not batched:

    - `"expand_dims"` adds a leading axis of size one.
    - `"broadcast_all"` adds a leading axis of the batch's size.
    - `"legacy_vectorized"` passes it unchanged.

    It works eagerly, in a CUDA graph, and under `torch.compile`, `torch.func` and checkpointing.

    For host tensors it runs on the calling thread, as the body of a `custom_op` does, and a failure
    raises `CallbackError` at once. On a GPU the caller does not wait for the function. If it fails,
    or takes longer than `HOSTLINE_MAX_STALL`, its results are NaN (integers 0), and the next call,
    compiled step or `hostline.check()` raises the failure.
    """
    is_bare = not isinstance(result_like, (tuple, list))
    likes = [result_like] if is_bare else result_like
    if not likes or not all(isinstance(like, torch.Tensor) for like in likes):
        pure.refuse_symbolic_trace(likes)
        raise TypeError(
            "pure_callback: result_like must be a tensor or a tuple of tensors, such as "
            "torch.empty(shape, dtype=dtype, device='meta')"
        )
    if vmap_method not in VMAP_METHODS:
        raise ValueError(
            f"pure_callback: vmap_method is {vmap_method!r}; use one of {VMAP_METHODS}"
        )
    shapes, dtypes = [like.shape for like in likes], [like.dtype for like in likes]
    description = shapes, dtypes, likes[0].device, is_bare, vmap_method
    if torch.compiler.is_dynamo_compiling():
        from hostline._torch import traced_pure

        results = traced_pure.pure_callback(call, fn, args, vjp, *description)
    else:
        results = pure.apply_eagerly(fn, args, vjp, *description)
    return results[0] if is_bare else results
