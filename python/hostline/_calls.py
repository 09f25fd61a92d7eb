"""The rare steps of a call, which are simpler in Python than through the C API."""

import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any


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


def reset_torch_gpus(has_context: bool) -> None:
    """Gives this thread the current streams and GPU of a new one.

    Unless the thread has used CUDA it makes no call of it, which could wait for a parked stream.
    """
    torch = sys.modules["torch"]
    for index in range(len(torch.cuda.default_generators)):
        if torch._C._cuda_getCurrentRawStream(index):
            torch.cuda.set_stream(torch.cuda.default_stream(index))
            has_context = True
    if has_context:
        # Unlike set_device, this makes no context on a GPU that the process does not use.
        torch.cuda._maybe_exchange_device(0)


def warn_of_kept_argument(name: str) -> None:
    warnings.warn(
        f"{name} kept a GPU argument of a captured call, which the next replay overwrites; "
        "keep a copy instead",
        RuntimeWarning,
        stacklevel=1,
    )


def name_of_thread(ident: int, native_id: int) -> str | None:
    """A new thread takes over an ended one's `ident` at once, so only `native_id` can find that."""
    # Importing it here could make this worker its main thread.
    if (threading := sys.modules.get("threading")) is None:
        return None
    if native_id:
        threads = [*threading.enumerate(), *getattr(threading, "_dangling", ())]
        return next((thread.name for thread in threads if thread.native_id == native_id), None)
    return next((thread.name for thread in threading.enumerate() if thread.ident == ident), None)
