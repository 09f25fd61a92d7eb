"""Keeps tracers and profilers, such as coverage.py and cProfile, out of the times.

One that is told of every line or call makes Python several times slower.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

# Python 3.12 added this second way to trace. It has room for six tools.
_monitoring: Any = getattr(sys, "monitoring", None)
_TOOLS = range(6)
# The events that a tool can ask of one function alone, as coverage.py does.
_LOCAL_EVENTS = (
    *("PY_START", "PY_RESUME", "PY_RETURN", "PY_YIELD", "STOP_ITERATION"),
    *("CALL", "LINE", "INSTRUCTION", "JUMP"),
    *(("BRANCH_LEFT", "BRANCH_RIGHT") if sys.version_info >= (3, 14) else ("BRANCH",)),
)


def untraced(
    measure: Callable[[], Result], warnings: list[str], first: Callable[[], object] | None = None
) -> Result:
    """Calls `measure` with this thread's tracers and profilers paused.

    If there are any, they see a call of `first` beforehand, so that its code counts as covered.
    One that cannot be paused adds a line to `warnings`.
    """
    # A tracer pairs each call with a return, so this one frame both pauses and resumes them.
    tracer, profiler, tools = sys.gettrace(), sys.getprofile(), _tools_in_use()
    resume_profiler = _how_to_resume(profiler)
    for_new_threads = threading.gettrace(), threading.getprofile()
    paused: list[_PausedTool] = []
    try:
        threading.settrace(None)
        threading.setprofile(None)
        if first and (tracer or profiler or tools):
            first()
        sys.settrace(None)
        if resume_profiler:
            sys.setprofile(None)
        paused.extend(map(_PausedTool, tools))
        return _warning_of_the_rest(measure, warnings)
    finally:
        for tool in paused:
            tool.resume()
        if resume_profiler:
            resume_profiler()
        sys.settrace(tracer)
        threading.settrace(for_new_threads[0])
        threading.setprofile(for_new_threads[1])


def _warning_of_the_rest(measure: Callable[[], Result], warnings: list[str]) -> Result:
    """Calls `measure`, and adds a warning for each tracer that could not be paused."""
    process_began, thread_began = time.process_time(), time.thread_time()
    result = measure()
    in_all, here = time.process_time() - process_began, time.thread_time() - thread_began
    others = (it for thread, it in sys._current_frames().items() if thread != threading.get_ident())
    tracemalloc = sys.modules.get("_tracemalloc")
    causes = {
        "A profiler": sys.getprofile() is not None,
        "tracemalloc": tracemalloc and tracemalloc.is_tracing(),
        "The tracer of another busy thread": 2 * here < in_all and any(it.f_trace for it in others),
    }
    warnings += (
        f"{cause} could not be paused, and its cost may be in the times. Measure without it."
        for cause, is_present in causes.items()
        if is_present
    )
    return result


def _how_to_resume(profiler: Any) -> Callable[[], object] | None:
    if callable(profiler):
        return lambda: sys.setprofile(profiler)
    # Before Python 3.12, cProfile installs an object that `sys.setprofile` cannot take back.
    return getattr(profiler, "enable", None)


def _tools_in_use() -> list[int]:
    return [tool for tool in _TOOLS if _monitoring and _monitoring.get_tool(tool) is not None]


class _PausedTool:
    """Turns one tool of `sys.monitoring` off, until `resume`."""

    def __init__(self, tool: int) -> None:
        self._tool, self._events = tool, _monitoring.get_events(tool)
        _monitoring.set_events(tool, 0)
        # Nothing lists the functions that have events of their own. So each such event is answered
        # with DISABLE, which turns it off at that place.
        events = (getattr(_monitoring.events, name) for name in _LOCAL_EVENTS)
        self._callbacks = {
            event: _monitoring.register_callback(tool, event, lambda *_: _monitoring.DISABLE)
            for event in events
        }

    def resume(self) -> None:
        for event, callback in self._callbacks.items():
            _monitoring.register_callback(self._tool, event, callback)
        _monitoring.restart_events()
        _monitoring.set_events(self._tool, self._events)
