"""`call` and `notify`: in Python, so that torch.compile can trace into them."""

from sys import modules
from typing import Any

from hostline._core import Task, _call, _notify
from hostline._typing import Array, Function, StreamLike


def is_traced() -> bool:
    """Whether torch.compile is tracing the caller. Asking imports nothing."""
    return "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()


def call(
    fn: Function,
    *args: Any,
    out: Array | None = None,
    stream: StreamLike | None = None,
    in_place: bool = False,
    join: bool = True,
    on_error: Any = 0,
    max_stall: float = 30.0,
    when: Array | None = None,
    name: str | None = None,
) -> Task:
    """Queues `fn(*args)` after the stream's earlier work; later work waits for it.

    Arrays in `args` reach `fn` as read-only NumPy arrays. `out` is an array, or a tuple of
    arrays and `None`s, and `fn` returns the same; with `in_place` it writes its `out=` keyword
    instead. With `join=False` the stream goes on, and waits at `task.join()`. Lists and other
    containers pass untouched, so arrays inside them are neither copied nor ordered.

    An argument or an output may be a `select`ion: `fn` sees, and returns, a dense array of just
    those slices, and no other slice is moved or written. An index or a count that is out of range
    fails the call with an `IndexError`, and `fn` does not run.

    `when` is an array of one bool or integer. If it is zero at the call's place in the stream,
    `fn` does not run, `out` is not written, and the result is `None`; the replay still counts. A
    GPU then does not wait for the host, if the flag is in its own or in pinned memory. With
    `join=False` the flag, indices and counts are read once, at the call.

    A call that fails, or that the stream has waited `max_stall` seconds for, fills `out` with
    `on_error` and lets the stream go on. `on_error` is a number, `"keep"` to leave an output as it
    was, or a list with one of those for each output. `name` stands for `fn` in errors, traces and
    NVTX ranges.

    Queued work keeps its arrays alive; a CUDA graph borrows other libraries' GPU arrays. With no
    `stream`, and an ordinary host array or no GPU in use, it is done on return. Any thread may call
    it. Under `torch.compile` it returns `None`.
    """
    if is_traced():
        from hostline import _torch

        return _torch.call(
            fn,
            args,
            out=out,
            stream=stream,
            in_place=in_place,
            join=join,
            on_error=on_error,
            max_stall=max_stall,
            when=when,
            name=name,
        )
    return _call(fn, args, out, stream, in_place, join, on_error, max_stall, when, name)


def notify(
    fn: Function,
    *args: Any,
    stream: StreamLike | None = None,
    when: Array | None = None,
    name: str | None = None,
) -> Task:
    """Queues `fn` on snapshots of its arrays, and lets the stream go on without it.

    Functions run in order. With 65,536 of them or 256 MiB of snapshots waiting, the stream
    waits for room. An array inside a list or another container gets no snapshot.

    Selections, `when` and `name` are as for `call`. Any thread may call it. Under `torch.compile`
    it returns `None`.
    """
    if is_traced():
        from hostline import _torch

        return _torch.notify(fn, args, stream=stream, when=when, name=name)
    return _notify(fn, args, stream, when, name)
