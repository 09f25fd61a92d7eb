"""The callbacks that wait for tasks. They keep their task, which the user may have dropped."""

import contextvars
import os
import sys
import threading
import traceback
from collections.abc import Callable

from hostline._core import Task
from hostline._methods import method_of

Callback = Callable[[Task], object]

_lock = threading.RLock()
# For each task, its subscription and its callbacks.
_waiting: dict[Task, tuple[object, list[tuple[Callback, contextvars.Context]]]] = {}


@method_of(Task)
def add_done_callback(self: Task, fn: Callable[[Task], object]) -> None:
    """Calls `fn(task)` when the task has ended, which is when `result` would no longer wait.

    If the task has ended already, `fn` runs at once. Otherwise it runs later on a worker thread,
    and no stream waits for it. Such callbacks run one at a time, in the order in which they were
    added to their task. Each runs in the `contextvars` context that added it. If `fn` raises, the
    exception is printed. To reach an event loop from `fn`, use `call_soon_threadsafe`.

    It raises `ValueError` for a captured call, which can always be replayed again.
    """
    is_ready = self._is_ready()
    if not callable(fn):
        raise TypeError(f"Task.add_done_callback: fn must be callable, not {fn!r:.80}")
    context = contextvars.copy_context()
    with _lock:
        if not is_ready and self not in _waiting:
            _waiting[self] = (self._when_ready(lambda: _run_all(self), may_block=True), [])
        if self in _waiting:
            _waiting[self][1].append((fn, context))
            return
    _run(self, fn, context)


@method_of(Task)
def remove_done_callback(self: Task, fn: Callable[[Task], object]) -> int:
    """Removes the waiting callbacks that equal `fn`, and returns how many there were."""
    with _lock:
        _, callbacks = _waiting.get(self, (None, []))
        before = len(callbacks)
        callbacks[:] = [callback for callback in callbacks if callback[0] != fn]
        if not callbacks:
            _waiting.pop(self, None)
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
