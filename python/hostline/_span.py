"""`span`: the user's own name for a stretch of the program."""

import contextlib
import contextvars
from collections.abc import Iterator

from hostline._core import _begin_span
from hostline._entry import is_traced

_path = contextvars.ContextVar[str | None]("hostline.span", default=None)
current_path = _path.get


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Names a `with` block, or a function that it decorates, for traces, NVTX and errors.

    The block is an NVTX range, and a span of the host's time in every trace that is open when it
    ends. A call or a copy that is queued, captured or recorded in it carries the names of the
    spans around it, such as `"decode/mask"`, into traces and into its failures. It waits for
    nothing.

    Each thread and each asyncio task has spans of its own. NVTX knows only threads, so its ranges
    are right only if no other task's span begins or ends during an `await`. Inside
    `torch.compile` it does nothing.
    """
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
