"""TensorRT-LLM's decorator and its pair of functions, over `call`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ParamSpec, overload

from hostline._calls import name_of
from hostline._entry import call
from hostline._tracing import is_traced
from hostline._typing import StreamLike

Parameters = ParamSpec("Parameters")

_handles = itertools.count(1)
_user_data: dict[int, Callable[[], object]] = {}


@overload
def hostfunc(fn: Callable[Parameters, object], /) -> Callable[Parameters, None]: ...
@overload
def hostfunc(
    *, max_stall: float | None = None, name: str | None = None, spin: bool = True
) -> Callable[[Callable[Parameters, object]], Callable[Parameters, None]]: ...
def hostfunc(
    fn: Callable[..., object] | None = None,
    /,
    *,
    max_stall: float | None = None,
    name: str | None = None,
    spin: bool = True,
) -> Any:
    """Decorates a function or a method, so that calling it queues it on the current stream.

    The stream's later work waits for it, and a CUDA graph runs it on every replay. The decorated
    function returns `None`, and nothing has to be freed. With no GPU in use, it runs at once.

    Its arguments reach it untouched: a tensor stays a tensor, and is neither copied nor converted.
    So it should read and write only pinned or other host memory. Use `call` to pass a GPU's arrays.

    If it raises, its failure is handled like that of a `call` with no `on_error`. `max_stall`,
    `name` and `spin` are those of `call`.
    """
    if fn is None:
        return functools.partial(hostfunc, max_stall=max_stall, name=name, spin=spin)
    _check_callable("hostfunc", fn)
    name = name_of(fn) if name is None else name

    @functools.wraps(fn)
    def queue(*args: Any, **kwargs: Any) -> None:
        bound = functools.partial(fn, *args, **kwargs)
        _queue(bound, stream=None, max_stall=max_stall, name=name, spin=spin)

    return queue


def _queue(bound: functools.partial[object], **options: Any) -> None:
    if not is_traced():
        call(bound, **options)
        return
    from hostline._torch import traced

    untouched = (*bound.args, *bound.keywords.values())
    traced.call(call, bound, (), join=True, untouched=untouched, **options)


def _check_callable(operation: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"{operation}: fn must be a callable, not {fn!r:.80}")


def launch_hostfunc(
    stream: StreamLike | None,
    free_user_data: bool,
    fn: Callable[..., object] | bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> int | None:
    """Queues `fn(*args, **kwargs)`, with its arguments untouched. Later work waits for it.

    It takes both forms of TensorRT-LLM's binding. The newer one has a bool `low_latency` before
    `fn`, which changes nothing here, since every call already has low latency.

    If `free_user_data` is true, it returns `None`. Otherwise it returns a handle, which you pass to
    `free_hostfunc_user_data`. Either way, queued work and graphs keep `fn` and its arguments alive.
    Any thread may call it.
    """
    function: Any = fn
    if isinstance(fn, bool) and args:
        function, args = args[0], args[1:]
    _check_callable("launch_hostfunc", function)
    bound = functools.partial(function, *args, **kwargs)
    _queue(bound, stream=stream, name=None if is_traced() else name_of(function))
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
