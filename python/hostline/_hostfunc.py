"""TensorRT-LLM's pair of functions, over `call`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from hostline._entry import call
from hostline._tracing import is_traced
from hostline._typing import StreamLike

_handles = itertools.count(1)
_user_data: dict[int, Callable[[], object]] = {}


def launch_hostfunc(
    stream: StreamLike | None,
    free_user_data: bool,
    fn: Callable[..., object],
    /,
    *args: Any,
    **kwargs: Any,
) -> int | None:
    """Queues `fn(*args, **kwargs)`, with its arguments untouched; later work waits for it.

    Returns `None`, or if `free_user_data` is false a handle for `free_hostfunc_user_data`. Either
    way, queued work and graphs keep `fn` and its arguments alive. Any thread may call it.
    """
    if not callable(fn):
        raise TypeError(f"launch_hostfunc: fn must be a callable, not {fn!r:.80}")
    bound = functools.partial(fn, *args, **kwargs)
    if not is_traced():
        vars(bound)["__qualname__"] = getattr(fn, "__qualname__", f"a {type(fn).__name__}")
    call(bound, stream=stream)
    if free_user_data:
        return None
    handle = next(_handles)
    _user_data[handle] = bound
    return handle


def free_hostfunc_user_data(handle: int) -> None:
    """Frees a handle from `launch_hostfunc`. It is safe while work or a graph still needs it."""
    if _user_data.pop(handle, None) is None:
        raise ValueError(
            f"free_hostfunc_user_data: {handle!r:.80} is unknown or already freed; "
            "free each handle from launch_hostfunc once"
        )
