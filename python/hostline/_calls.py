"""The rare steps of a call, which are simpler in Python than through the C API."""

import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

_LIBRARY_MARKS = ("-packages/", "/lib/python3", "<frozen ")


def name_of(function: object) -> str:
    """As errors and traces call it."""
    return getattr(function, "__qualname__", f"a {type(function).__name__}")


def on_running_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Binds an `async def` function to the running event loop. Any other is returned as it is."""
    from inspect import iscoroutinefunction

    if not (iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)):
        return function
    from hostline._coroutines import OnLoop

    return OnLoop(function, name_of(function))


def format_traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    return text.encode(errors="backslashreplace").decode()


def describe_thread(ident: int) -> str:
    """A thread's name and the line that it is on, as the subject of a sentence."""
    # The thread may move on at any time, so its place comes first. If it is this one, it has.
    frame = None if ident == threading.get_ident() else sys._current_frames().get(ident)
    stack = [(it.f_code, line) for it, line in traceback.walk_stack(frame)] if frame else []
    names = (f'"{thread.name}"' for thread in threading.enumerate() if thread.ident == ident)
    subject = f"Thread {next(names, ident)}"
    if not stack:
        return subject
    places = [f"{code.co_name} at {code.co_filename}:{line}" for code, line in stack]
    own = next((it for it in places if not any(mark in it for mark in _LIBRARY_MARKS)), places[0])
    return f"{subject} (in {places[0]}{'' if own == places[0] else f', under {own}'})"
