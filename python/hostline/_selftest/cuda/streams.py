"""Streams, events and graphs."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator

from .library import call, context, create, driver, is_ready

CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_host_functions: list[object] = []  # A graph may run one at any time, so none is ever dropped.


def _destroy_with(owner: object, function: str, handle: int) -> Callable[[], object]:
    """Errors are ignored, since the context may be dead or belong to a parent process."""
    finalizer = weakref.finalize(owner, getattr(driver(), function), ctypes.c_void_p(handle))
    finalizer.atexit = False
    return finalizer


class Stream:
    """A new stream, or an existing `handle`: 1 is the legacy stream and 2 the per-thread one."""

    def __init__(
        self, device: int = 0, *, blocking: bool = False, handle: int | None = None
    ) -> None:
        if handle is None:
            with context(device):
                handle = create("cuStreamCreate", 0 if blocking else 1)
            self.destroy = _destroy_with(self, "cuStreamDestroy_v2", handle)
        self.device, self.handle = device, handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def synchronize(self, keep_gil: bool = False) -> None:
        with context(self.device, keep_gil):
            call("cuStreamSynchronize", self.handle, keep_gil=keep_gil)

    def query(self) -> bool:
        with context(self.device):
            return is_ready("cuStreamQuery", self.handle)

    def record(self, event: Event | None = None, *, external: bool = False) -> Event:
        event = event or Event(self.device)
        with context(self.device):
            call("cuEventRecordWithFlags", event.handle, self.handle, external)
        return event

    def wait(self, other: Stream | Event) -> None:
        """Orders later work after an event, or after what another stream holds now."""
        event = other.record() if isinstance(other, Stream) else other
        with context(self.device):
            call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def launch_host_func(self, function: Callable[[], object]) -> None:
        _host_functions.append(HostFunction(lambda _: function()))
        with context(self.device):
            call("cuLaunchHostFunc", self.handle, _host_functions[-1], None)


class Event:
    def __init__(self, device: int = 0, *, timing: bool = True) -> None:
        with context(device):
            self.handle = create("cuEventCreate", 0 if timing else 2)
        self.destroy = _destroy_with(self, "cuEventDestroy_v2", self.handle)

    def synchronize(self) -> None:
        call("cuEventSynchronize", self.handle)

    def query(self) -> bool:
        return is_ready("cuEventQuery", self.handle)

    def seconds_until(self, end: Event) -> float:
        milliseconds = ctypes.c_float()
        call("cuEventElapsedTime", ctypes.byref(milliseconds), self.handle, end.handle)
        return milliseconds.value / 1000


class Graph:
    """What `capture` yields. As in torch, only the executable graph outlives the capture."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def _instantiate(self, graph: ctypes.c_void_p) -> None:
        try:
            count = ctypes.c_size_t()
            call("cuGraphGetNodes", graph, None, ctypes.byref(count))
            self.node_count = count.value
            self.handle = create("cuGraphInstantiateWithFlags", graph, 0)
            self.destroy = _destroy_with(self, "cuGraphExecDestroy", self.handle)
        finally:
            call("cuGraphDestroy", graph)

    def replay(self, stream: Stream | None = None, *, times: int = 1) -> None:
        stream = stream or self.stream
        with context(stream.device):
            for _ in range(times):
                call("cuGraphLaunch", self.handle, stream.handle)


@contextlib.contextmanager
def capture(stream: Stream, mode: str = "global") -> Iterator[Graph]:
    """Captures what the block queues on `stream`. The graph can be replayed after the block."""
    graph, captured = Graph(stream), ctypes.c_void_p()
    with context(stream.device):
        call("cuStreamBeginCapture_v2", stream.handle, CAPTURE_MODES[mode])
    try:
        yield graph
    except BaseException:
        with context(stream.device):
            ended = driver().cuStreamEndCapture(
                ctypes.c_void_p(stream.handle), ctypes.byref(captured)
            )
            if ended == 0:
                call("cuGraphDestroy", captured)
        raise
    with context(stream.device):
        call("cuStreamEndCapture", stream.handle, ctypes.byref(captured))
        graph._instantiate(captured)


@contextlib.contextmanager
def capture_mode(mode: str) -> Iterator[None]:
    """Sets which captures restrict this thread's calls."""
    swapped = ctypes.c_int(CAPTURE_MODES[mode])
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(swapped))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(swapped))
