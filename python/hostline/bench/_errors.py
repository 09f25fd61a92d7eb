"""How a run ends other than well."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hostline._exit import note_interrupt

from .results import BenchmarkResult


class NVBenchRuntimeError(RuntimeError):
    """`run_all_benchmarks` refused a flag or an output path, or one of its states failed.

    If a state failed, `results` holds the results of the whole run.
    """

    results: BenchmarkResult | None = None


class NotSaved(NVBenchRuntimeError, SystemExit):
    """An output could not be written, as stderr has said. Uncaught, it exits with 2."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 2


class Interrupted(SystemExit, KeyboardInterrupt):
    """Ctrl-C ended a run, which is saved. Uncaught, it exits with 130 and no traceback."""

    def __init__(self, results: BenchmarkResult) -> None:
        super().__init__(130)
        self.results = results

    def __getattribute__(self, name: str) -> Any:
        # Python leaves no trace of an uncaught `SystemExit`. But it reads `code` when no frame is
        # left to catch it, which tells this Ctrl-C from one that the program has handled.
        if name == "code" and sys._getframe().f_back is None:
            note_interrupt()
        return super().__getattribute__(name)


@contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """Reports bad input as an `NVBenchRuntimeError` that starts with `culprit`."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise NVBenchRuntimeError(f"{culprit}: {error}") from None
