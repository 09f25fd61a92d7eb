"""A compiled `join=False` call between its two operators: the call, and its join."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from hostline._torch.site import Queued


class _Unjoined(NamedTuple):
    call: Queued
    outs: Sequence[Any]
    """The tensors that the call was told to write. Holding them keeps their memory allocated."""


class _OnThread(threading.local):
    def __init__(self) -> None:
        self.calls: dict[int, _Unjoined] = {}


_on_thread = _OnThread()


def keep_until_join(key: int, call: Queued, outs: Sequence[Any]) -> None:
    _on_thread.calls[key] = _Unjoined(call, outs)


def join(key: int, outs: Sequence[Any]) -> None:
    """Joins the call that has this key, and leaves its results in `outs`."""
    call, written = _on_thread.calls.pop(key)
    moved = [(old, new) for old, new in zip(written, outs, strict=True) if _differ(old, new)]
    # A compiler may have copied an output since the call, and put other data where it was. The
    # join still writes the old place, so the output moves back there for that long.
    others = [old.clone() for old, _ in moved]
    _copy([old for old, _ in moved], [new.clone() for _, new in moved])
    try:
        call.task.join()
        call.wait_if_on_host()
    finally:
        results = [old.clone() for old, _ in moved]
        _copy([old for old, _ in moved], others)
        _copy([new for _, new in moved], results)


def _differ(first: Any, second: Any) -> bool:
    return (first.data_ptr(), first.stride()) != (second.data_ptr(), second.stride())


def _copy(destinations: Sequence[Any], sources: Sequence[Any]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
