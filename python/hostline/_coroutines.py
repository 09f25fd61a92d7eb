"""Runs an `async def` host function on the event loop of the line that queued it.

This module is imported by the first such call, since asyncio is slow to import.
"""

import asyncio
import contextlib
import contextvars
import inspect
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any

from hostline._errors import Error

CoroutineFunction = Callable[..., Coroutine[Any, Any, Any]]

_CENTURY = 100 * 365 * 86_400
_LOOP_CLOSED = "its event loop was closed before it finished; await the task before the loop ends"

# For each loop, the runs that it has yet to finish.
_unfinished: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, set[_Run]]"
_unfinished = weakref.WeakKeyDictionary()


class OnLoop:
    """A plain function that starts `fn` on the running loop, and returns a future of its result."""

    def __init__(self, fn: CoroutineFunction, name: str) -> None:
        loop = asyncio._get_running_loop()
        if loop is None:
            raise Error(
                f"{name} is an async def function, and no event loop is running in this "
                "thread; queue it from a coroutine, or pass a plain function"
            )
        self._fn, self._name, self._loop, self._runs = fn, name, loop, _runs_of(loop)

    def __call__(self, /, *args: Any, **keywords: Any) -> "_Run":
        run = _Run(self._loop, self._runs)
        try:
            self._loop.call_soon_threadsafe(run.start, self._fn, args, keywords)
        except RuntimeError:
            run.fail(Error(_LOOP_CLOSED))
        return run

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._fn, follow_wrapped=False)

    def refuse_to_block(self, remedy: str) -> None:
        """Raises if this thread runs the loop, which could not run `fn` while the thread waits."""
        if asyncio._get_running_loop() is self._loop:
            raise Error(
                f"{self._name} is an async def function, and waiting for it here would "
                f"block the event loop that must run it; {remedy}"
            )


class _Run(Future[Any]):
    """One run of the coroutine. It is done only once the coroutine can no longer touch `out`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, runs: "set[_Run]") -> None:
        super().__init__()
        self._loop, self._runs = loop, runs
        self._task: asyncio.Task[Any] | None = None
        runs.add(self)

    def start(self, fn: CoroutineFunction, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        try:
            self._task = self._loop.create_task(fn(*args, **keywords))
        except Exception as error:
            self.fail(error)
        else:
            self._task.add_done_callback(self._end)

    def cancel(self) -> bool:
        """Asks the loop to cancel the coroutine. Any thread may call it."""
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())
        return False

    def fail(self, error: BaseException) -> None:
        self._runs.discard(self)
        # A worker and the thread that closes the loop can both find it closed.
        with contextlib.suppress(InvalidStateError):
            self.set_exception(error)

    def _end(self, task: "asyncio.Task[Any]") -> None:
        self._task = None
        if task.cancelled():
            self.fail(Error("its coroutine was cancelled, as happens when its event loop ends"))
        elif error := task.exception():
            self.fail(error)
        else:
            self._runs.discard(self)
            self.set_result(task.result())


def _runs_of(loop: asyncio.AbstractEventLoop) -> set[_Run]:
    """The set of a loop's unfinished runs, which all fail when the loop is closed."""
    if loop not in _unfinished:
        runs = _unfinished[loop] = set()

        def never() -> None:
            """A loop announces no closing, but it then lets go of its timers, and so of this."""

        loop.call_later(_CENTURY, never, context=contextvars.Context())
        weakref.finalize(never, _fail_all, runs).atexit = False
    return _unfinished[loop]


def _fail_all(runs: set[_Run]) -> None:
    for run in runs.copy():
        run.fail(Error(_LOOP_CLOSED))
