"""Faster replacements for `jax.pure_callback` and `io_callback`, with the same signatures.

Both functions work on the CPU and on CUDA, under `jit`, `vmap`, `scan`, `cond` and `shard_map`, and
take pytrees and keyword arguments. `jax.effects_barrier()` waits for them.

- **Arguments.** A callback gets read-only NumPy arrays, which it may keep. Types narrower than a
  byte arrive as ml_dtypes arrays.
- **Context.** A callback runs in a fresh copy of the `contextvars` context of the line that called
  it, which holds NumPy's `errstate`. Under `jit`, that line runs only when JAX traces it.
- **Failure.** An exception in a callback is logged to `hostline.jax`. It then reaches the caller as
  JAX's runtime error, with the traceback in its message. So does a wrong count, shape or dtype of
  results.
- **`shard_map`.** JAX is told that the results differ between devices wherever an argument does, so
  it sums gradients over the right axes. If an `io_callback` gives each device its own data, pass it
  an argument that says which, such as `jax.lax.axis_index("data")`.

They use JAX's private rules for effects, batching and sharding, and so need JAX 0.10.1 to 0.12. If
another version lacks one of those, an `ImportError` says so.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hostline._jax_callback import Callback
from hostline._jax_primitives import io_callback_p, pure_callback_p
from hostline._typing import VMAP_METHODS

__all__ = ["io_callback", "pure_callback"]


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: Any = None,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """Calls a function that has no effects, as `jax.pure_callback` does.

    JAX may leave out a call whose results are unused, or repeat one.
    """
    if vmap_method not in VMAP_METHODS:
        raise ValueError(
            f"pure_callback: vmap_method is {vmap_method!r}; use one of {VMAP_METHODS}"
        )
    options = {"sharding": sharding, "vmap_method": vmap_method}
    return _bind(pure_callback_p, callback, result_shape_dtypes, (args, kwargs), options)


def io_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: Any = None,
    ordered: bool = False,
    **kwargs: Any,
) -> Any:
    """Calls a function that has effects, as `jax.experimental.io_callback` does.

    Calls with `ordered=True` run in the program's order, also among JAX's own ordered callbacks.
    """
    options = {"sharding": sharding, "ordered": ordered}
    return _bind(io_callback_p, callback, result_shape_dtypes, (args, kwargs), options)


def _bind(
    primitive: Any, callback: Any, results: Any, arguments: Any, options: dict[str, Any]
) -> Any:
    if not callable(callback):
        raise TypeError(f"{primitive.name}: callback must be a callable, not {callback!r:.80}")
    leaves, argument_tree = jax.tree.flatten(arguments)
    results, result_tree = jax.tree.flatten(results)
    for dtype in (np.dtype(result.dtype) for result in results):
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError(
                f"{primitive.name}: a result has dtype {dtype}; use a 32-bit dtype, or set "
                "jax_enable_x64"
            )
    avals = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    traced = Callback.traced_here(callback, argument_tree)
    outputs = primitive.bind(*leaves, callback=traced, result_avals=avals, **options)
    return jax.tree.unflatten(result_tree, outputs)
