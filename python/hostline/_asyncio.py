"""The methods that let asyncio wait for tasks, fences, semaphores and streams.

No waiter has a thread. Each subscribes a callback, which wakes its event loop.
"""

import contextlib
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from hostline._core import Fence, Semaphore, Stream, Task
from hostline._methods import method_of


@method_of(Task, "__await__")
def await_task(self: Task) -> Generator[Any, None, Any]:
    yield from _until(self._when_ready).__await__()
    return self.result()


# The next three are not `async def`, so that bad arguments raise at once, and so that they wait for
# what was there at the call, not at the `await`.


@method_of(Semaphore, "wait_async")
def await_semaphore(
    self: Semaphore, value: int, timeout: float | None = None
) -> Coroutine[Any, Any, bool]:
    """`wait` as a coroutine for asyncio. It needs no thread, and can be cancelled."""
    return _reach(*self._prepare_wait(value, timeout))


@method_of(Fence, "wait_async")
def await_fence(self: Fence, timeout: float | None = None) -> Coroutine[Any, Any, bool]:
    """`wait` as a coroutine for asyncio, for the timepoints that the fence has now.

    It needs no thread, and can be cancelled.
    """
    return _reach(*self._prepare_wait(timeout))


@method_of(Stream)
def synchronize_async(self: Stream, timeout: float | None = None) -> Coroutine[Any, Any, None]:
    """`synchronize` as a coroutine for asyncio, for the work that is queued now.

    It needs no thread, and can be cancelled. Cancelling does not stop the work, and a failure of
    that work is then raised by the next `synchronize` or `check`.
    """
    return _synchronize(self, *self._prepare_wait(timeout))


async def _until(
    when_ready: Callable[[Callable[[], None]], object], timeout: float | None = None
) -> None:
    """Returns once the callback given to `when_ready` has been called, or after `timeout` seconds.

    Any thread may call that callback. What `when_ready` returns is kept while the wait lasts.
    """
    import asyncio  # It is slow to import, and most programs never await.

    loop = asyncio.get_running_loop()
    ready: asyncio.Future[None] = loop.create_future()

    def finish() -> None:
        if not ready.done():
            ready.set_result(None)

    def wake() -> None:
        # The loop may have been closed since.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(finish)

    subscription = when_ready(wake)
    timer = None if timeout is None else loop.call_later(timeout, finish)
    try:
        await ready
    finally:
        # A traceback may keep this frame alive, and must not keep the subscription.
        del subscription
        if timer:
            timer.cancel()


async def _reach(fence: Fence, timeout: float | None) -> bool:
    if fence.wait(0):
        return True
    await _until(fence._when_reached, timeout)
    return fence.wait(0)


async def _synchronize(stream: Stream, synchronized: Fence, timeout: float | None) -> None:
    if not await _reach(synchronized, timeout):
        raise TimeoutError(
            f"synchronize_async: the stream on {stream.device.uri} is still busy at the timeout; "
            "its work goes on"
        )
    stream._check()
