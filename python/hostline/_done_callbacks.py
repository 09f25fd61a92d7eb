"""The callbacks that wait for tasks. They keep their task, which the user may have dropped."""

import contextvars
import os
import sys
import threading
import traceback
from collections.abc import Callable

from hostline._core import Task

Callback = Callable[[Task], object]

_lock = threading.RLock()
# For each task, its subscription and its callbacks.
_waiting: dict[Task, tuple[object, list[tuple[Callback, contextvars.Context]]]] = {}


def add(task: Task, fn: Callback, is_ready: bool) -> None:
    context = contextvars.copy_context()
    with _lock:
        if not is_ready and task not in _waiting:
            _waiting[task] = (task._when_ready(lambda: _run_all(task), may_block=True), [])
        if task in _waiting:
            _waiting[task][1].append((fn, context))
            return
    _run(task, fn, context)


def remove(task: Task, fn: Callback) -> int:
    with _lock:
        _, callbacks = _waiting.get(task, (None, []))
        before = len(callbacks)
        callbacks[:] = [callback for callback in callbacks if callback[0] != fn]
        if not callbacks:
            _waiting.pop(task, None)
        return before - len(callbacks)


def _run_all(task: Task) -> None:
    with _lock:
        _, callbacks = _waiting.pop(task, (None, []))
    for fn, context in callbacks:
        _run(task, fn, context, caught=BaseException)


def _run(
    task: Task, fn: Callback, context: contextvars.Context, caught: type[BaseException] = Exception
) -> None:
    try:
        context.run(fn, task)
    except caught:
        print(f"hostline: a done callback of {task!r} has raised:", file=sys.stderr)
        traceback.print_exc()


def _after_fork() -> None:
    """The tasks end in the parent, and another thread may have held the lock."""
    global _lock
    _lock = threading.RLock()
    _waiting.clear()


os.register_at_fork(after_in_child=_after_fork)
