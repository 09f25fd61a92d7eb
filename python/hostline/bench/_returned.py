"""What a function's return value shows about work that it has left undone."""

from __future__ import annotations

import inspect
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any

_LAZY = (map, filter, zip, enumerate)
_MAX_LEAVES = 64


def refuse_unrun(value: object) -> None:
    """Raises if `value` stands for a body that has not even started."""
    if inspect.iscoroutine(value):
        value.close()
        kind, remedy = "a coroutine", "lambda: loop.run_until_complete(fn())"
    elif inspect.isasyncgen(value):
        kind, remedy = "an asynchronous generator", "a function that runs it to its end"
    elif inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
        kind, remedy = "a generator", "lambda: list(fn())"
    else:
        return
    raise TypeError(f"the function returned {kind}, whose body has not run; pass {remedy}")


class Inspector:
    """Is shown what the first calls return, and keeps a warning if they left work undone."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def __call__(self, value: object) -> None:
        if not self.warnings and (warning := _doubt(value)):
            self.warnings.append(warning)


def _doubt(value: object) -> str | None:
    for leaf in itertools.islice(_leaves(value), _MAX_LEAVES):
        refuse_unrun(leaf)
        if remedy := _how_to_finish(leaf):
            return (
                f"The function returned an unfinished {type(leaf).__name__}, whose work is not "
                f"in the times. {remedy} inside the function."
            )
    return None


def _leaves(value: object, depth: int = 3) -> Iterator[object]:
    if depth and isinstance(value, tuple | list | dict):
        for item in itertools.islice(value.values() if isinstance(value, dict) else value, 8):
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _how_to_finish(value: Any) -> str | None:
    def is_a(module: str, name: str) -> bool:
        return isinstance(value, getattr(sys.modules.get(module), name, ()))

    module = str(type(value).__module__)
    if isinstance(value, _LAZY) or module == "itertools":
        return "Pass it to list()"
    if is_a("jax", "Array") and not value.is_deleted() and not value.is_ready():
        return "Call its block_until_ready()"
    if any(is_a(owner, "Future") for owner in ("concurrent.futures", "asyncio", "torch")):
        return None if value.done() else "Wait for its result"
    # The harness itself waits for hostline's tasks.
    if inspect.isawaitable(value) and module.partition(".")[0] != "hostline":
        return "Await it"
    if is_a("multiprocessing.pool", "ApplyResult") and not value.ready():
        return "Call its get()"
    is_worker = isinstance(value, threading.Thread) or is_a(
        "multiprocessing.process", "BaseProcess"
    )
    if (is_worker and value.is_alive()) or (is_a("subprocess", "Popen") and value.poll() is None):
        return "Wait for it to end"
    return None
