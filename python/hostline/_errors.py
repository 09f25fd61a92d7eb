"""The errors that are not misuse. Misuse raises Python's own classes."""


class Error(RuntimeError):
    """The base of hostline's run-time errors.

    Misuse raises `TypeError`, `ValueError`, `IndexError`, `BufferError` or `MemoryError` instead,
    at the call, before anything is queued or written. A wait that runs out raises `TimeoutError`.
    """

    __module__ = "hostline"


class DeviceError(Error):
    """A device or its driver failed, or is missing."""

    __module__ = "hostline"
    code: int = 0
    """The driver's error code, or 0 where it gave none."""


class CallbackError(Error):
    """A queued function failed. Its exception is the `__cause__`.

    It also stands for a result of the wrong count, shape or dtype, a capture that ended without
    `Task.join`, and a queued copy's bad index or count. If its cause is a `DeviceError`, a kernel
    has killed the context, and the process must be restarted.
    """

    __module__ = "hostline"
    run: int = 0
    """Which run of the call failed, counting from 0."""


class CallbackTimeout(CallbackError):
    """A stream waited `max_stall` seconds for a function, and went on without it.

    A watchdog releases the stream, with no need of the GIL or of CUDA, and a late result is
    discarded. The message says which of these happened:

    - The function never got the GIL. Python calls on every stream then fail at once until the GIL
      is free again, so keep every `max_stall` well above the GIL's switch interval. On CPython 3.10
      to 3.14 the message names the thread that held it, and the function, file and line at which
      that thread gave it up. That is the line of the call that blocked. If it is in a library, the
      message adds the nearest line of your own code. A failure that is printed while the GIL is
      still held has only the thread's number.
    - It started but had not finished. Raise `max_stall`, or find what it waits for.
    - It returned, but its future, coroutine or completion had not finished. A coroutine cannot run
      while its loop's thread is blocked, as in `synchronize()`.
    - An earlier run timed out and is still running. Replays fail at once until that one ends.
    - An earlier `notify` or `join=False` function is still running. Give it a stream of its own.
    - The process was stopped, as by Ctrl-Z or a debugger, and a spinning kernel reached its own
      limit meanwhile. With `spin=False` the GPU waits for a stopped process instead.
    - Two replays overlapped on different streams, and one waited too long for the other.
    """

    __module__ = "hostline"


class SemaphoreError(Error):
    """A semaphore has failed, so its value will never be reached."""

    __module__ = "hostline"
