"""Awaiting what becomes ready on another thread, with no thread for each waiter."""

import asyncio
import contextlib
from collections.abc import Callable, Generator
from typing import Any

from hostline._core import Fence, Stream, Task


async def until(
    when_ready: Callable[[Callable[[], None]], object], timeout: float | None = None
) -> None:
    """Returns once the callback given to `when_ready` has been called, or after `timeout` seconds.

    Any thread may call it. What `when_ready` returns is kept for as long as the wait lasts.
    """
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
        # A traceback keeps this frame.
        del subscription
        if timer:
            timer.cancel()


def await_task(task: Task) -> Generator[Any, None, Any]:
    yield from until(task._when_ready).__await__()
    return task.result()


async def await_fence(fence: Fence, timeout: float | None) -> bool:
    if fence.wait(0):
        return True
    await until(fence._when_reached, timeout)
    return fence.wait(0)


async def await_stream(stream: Stream, synchronized: Fence, timeout: float | None) -> None:
    if not await await_fence(synchronized, timeout):
        raise TimeoutError(
            f"synchronize_async: the stream on {stream.device.uri} is still busy at the timeout; "
            "its work goes on"
        )
    stream._check()
