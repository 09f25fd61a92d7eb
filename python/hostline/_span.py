"""`span`: the user's own name for a stretch of the program."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from hostline._core import _begin_span
from hostline._tracing import is_traced

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

_path = contextvars.ContextVar[str | None]("hostline.span", default=None)
current_path = _path.get


@contextlib.contextmanager
def _opened(name: str) -> Iterator[None]:
    if is_traced():
        yield
        return
    opened, error = _begin_span(name), None
    token = _path.set(opened.path)
    try:
        yield
    except Exception as raised:
        error = raised
        raise
    finally:
        opened.end(error)
        del error
        # A generator that was left in its span may be closed from any other context.
        with contextlib.suppress(ValueError):
            _path.reset(token)


class Span:
    """What `span` returns. It is entered once, but may decorate any function."""

    def __init__(self, name: str) -> None:
        self._name, self._block = name, _opened(name)

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._block.__exit__(*exception)

    def __call__(self, function: Decorated) -> Decorated:
        import inspect

        if not inspect.iscoroutinefunction(function):
            return _opened(self._name)(function)

        @functools.wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with _opened(self._name):
                return await function(*args, **kwargs)

        return cast(Decorated, awaited)


def span(name: str) -> Span:
    """Names a `with` block, or a function that it decorates, for traces, NVTX and errors.

    The block becomes an NVTX range. It also appears, with its times on the host, in every trace
    that is open when the block ends. A span never waits for queued work.

    A call or a copy that is queued, captured or recorded in the block remembers the names of the
    spans around it, such as `"decode/mask"`. Traces and failure messages show those names.

    Each thread and each asyncio task has spans of its own. NVTX knows only threads, so its ranges
    are right only if no other task's span begins or ends during an `await`. Inside
    `torch.compile` it does nothing.
    """
    return cast(Span, _opened(name)) if is_traced() else Span(name)
