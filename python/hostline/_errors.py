"""The errors that are not misuse. Misuse raises Python's own classes."""


class Error(RuntimeError):
    """The base of hostline's run-time errors.

    Bad arguments raise `TypeError`, `ValueError`, `IndexError`, `BufferError` or `MemoryError`
    instead, at once, before anything is queued or written. A wait that reaches its `timeout` raises
    `TimeoutError`.
    """

    __module__ = "hostline"


class DeviceError(Error):
    """A device or its driver failed, or is missing."""

    __module__ = "hostline"
    code: int = 0
    """The driver's error code, or 0 where it gave none."""


class CallbackError(Error):
    """A queued function failed. Its exception is the `__cause__`.

    It is also raised in these cases:

    - The function returned the wrong number of results, or the wrong shape or dtype.
    - A graph's capture ended before a `join=False` call in it was joined.
    - A queued copy had a selection whose index or count was out of range.

    If its cause is a `DeviceError`, a kernel has crashed the CUDA context, and you must restart the
    process.
    """

    __module__ = "hostline"
    run: int = 0
    """Which run of the call failed, counting from 0."""


class CallbackTimeout(CallbackError):
    """A stream waited `max_stall` seconds for a function, and went on without it.

    A watchdog thread releases the stream, and needs neither the GIL nor CUDA to do so. A result
    that comes later is discarded. The message says which of these happened:

    - The function never got the GIL. On CPython 3.10 to 3.14 the message names the thread that
      held it, and the function, file and line where that thread was blocked. If that line is in a
      library, the message adds the nearest line of your own code. If the failure is printed while
      the GIL is still held, it has only the thread's number. After such a timeout, calls of Python
      functions on every stream fail at once until the GIL is free again. So keep every `max_stall`
      well above the GIL's switch interval, which is 5 ms by default.
    - The function started but had not finished. Raise `max_stall`, or find what it waits for.
    - The function returned, but its future, its coroutine or the work of a deferred `Native` had
      not finished. A coroutine cannot run while its loop's thread is blocked, as in
      `synchronize()`.
    - An earlier run of the same call timed out and is still running. Replays fail at once until
      that one ends.
    - The function could not start, because an earlier `notify` or `join=False` function of its
      stream is still running. Give that slow function a stream of its own.
    - The process was stopped, as by Ctrl-Z or a debugger, and a spinning kernel reached its own
      limit meanwhile. With `spin=False` the GPU waits for a stopped process instead.
    - Two replays overlapped on different streams, and one waited too long for the other.
    """

    __module__ = "hostline"


class SemaphoreError(Error):
    """A semaphore has failed, so it will never reach the value that was waited for."""

    __module__ = "hostline"
