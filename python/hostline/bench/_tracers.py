"""Keeps tracers and profilers, such as coverage.py and cProfile, out of the times.

One that is told of every line or call makes Python several times slower.
"""

from __future__ import annotations

import sys
import threading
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


def untraced(time: Callable[[], Result], first: Callable[[], object] | None = None) -> Result:
    """Calls `time` with this thread's tracers and profilers paused.

    If there are any, they see a call of `first` beforehand, so that its code counts as covered.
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
        return time()
    finally:
        for tool in paused:
            tool.resume()
        if resume_profiler:
            resume_profiler()
        sys.settrace(tracer)
        threading.settrace(for_new_threads[0])
        threading.setprofile(for_new_threads[1])


def warnings() -> list[str]:
    """Names what slows Python down, and what `untraced` cannot pause."""
    found = []
    if (profiler := sys.getprofile()) and not _how_to_resume(profiler):
        found.append(f"The profiler {profiler!r} is tracing calls")
    if (tracemalloc := sys.modules.get("_tracemalloc")) and tracemalloc.is_tracing():
        found.append("tracemalloc is tracing allocations")
    return [f"{what}, and its cost is in the times. Stop it while you measure." for what in found]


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
