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

    A call that fails, or that the stream has waited `max_stall` seconds for, fills `out` with
    `on_error` and lets the stream go on. Queued work keeps its arrays alive; a CUDA graph
    borrows other libraries' GPU arrays. Any thread may call it. Under `torch.compile` it
    returns `None`.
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
    waits for room. An array inside a list or another container gets no snapshot. Any thread may
    call it. Under `torch.compile` it returns `None`.
    """
    if is_traced():
        from hostline import _torch

        return _torch.notify(fn, args, stream=stream, when=when, name=name)
    return _notify(fn, args, stream, when, name)
