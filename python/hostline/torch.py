"""Host functions as differentiable torch operations."""

from collections.abc import Callable
from typing import Any

import torch

from hostline import _torch
from hostline._native import Native
from hostline._torch import pure, steps
from hostline._torch.plan import Plan, Recipe
from hostline._torch.site import Site
from hostline._typing import VMAP_METHODS, Function

__all__ = ["pure_callback"]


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

    `vjp(*args, *cotangents)` runs on the host too, with a cotangent for each result. It returns a
    gradient or `None` for each tensor argument: bare, if there is one. A `Native` or `Isolated`
    one gives a gradient for each floating-point tensor. Without `vjp`, asking for a gradient
    raises, as does a second derivative. Tensors in a closure or a container get no gradient.

    Under `vmap`, `vmap_method` is as in JAX, and holds for `vjp` as well. `"sequential"` calls the
    function for each element. The others call it once, for results with a leading batch axis, and
    give unbatched tensors a leading axis of one (`"expand_dims"`), of the batch's size
    (`"broadcast_all"`), or none (`"legacy_vectorized"`).

    It works eagerly, in a CUDA graph, and under `torch.compile`, `torch.func` and checkpointing.
    Once compiled, its backward pass raises under hooks that copy saved host tensors, as
    `save_on_cpu(pin_memory=True)` does.

    For host tensors it runs on the calling thread, as the body of a `custom_op` does, and a failure
    raises `CallbackError` at once. On a GPU the caller does not wait for the function: after a
    failure, or 30 s, results are NaN (integers 0), and `hostline.check()` raises it.
    """
    is_bare = not isinstance(result_like, (tuple, list))
    likes = [result_like] if is_bare else result_like
    if not likes or not all(isinstance(like, torch.Tensor) for like in likes):
        raise TypeError(
            "pure_callback: result_like must be a tensor or a tuple of tensors, such as "
            "torch.empty(shape, dtype=dtype, device='meta')"
        )
    if vmap_method not in VMAP_METHODS:
        raise ValueError(
            f"pure_callback: vmap_method is {vmap_method!r}; use one of {VMAP_METHODS}"
        )
    shapes, dtypes = [like.shape for like in likes], [like.dtype for like in likes]
    keywords, results = {"vjp": vjp, "is_bare": is_bare}, None
    if torch.compiler.is_dynamo_compiling():
        results = _torch.pure_callback(
            fn, args, keywords, shapes, dtypes, likes[0].device, vmap_method
        )
    if results is None:
        results = _eagerly(fn, args, keywords, shapes, dtypes, likes[0].device, vmap_method)
    return results[0] if is_bare else results


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(fn: Function, args: Any, keywords: dict[str, Any], *results: Any) -> Any:
    for name, function in (("fn", fn), ("vjp", keywords["vjp"])):
        if not (
            callable(function) or isinstance(function, Native) or (name, function) == ("vjp", None)
        ):
            raise TypeError(f"pure_callback: {name} must be a callable, not {function!r:.80}")
    tensors: list[Any] = []

    def recipe(arg: Any) -> Recipe:
        if not isinstance(arg, torch.Tensor):
            return lambda _: arg
        index = len(tensors)
        tensors.append(arg)
        return lambda parts: parts.tensors[index]

    is_tensor = [isinstance(arg, torch.Tensor) for arg in args]
    plan = Plan(lambda _: fn, [recipe(arg) for arg in args], is_tensor, lambda _: keywords)
    site, step = Site(plan, is_compiled=False), steps.new_step()
    site.stage_in_step(step)
    return pure.apply(site.key, False, step, tensors, (), (), *results)
