"""`measure` and `compare_functions`: the time of a callable, or the ratio of two, in one line."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hostline import _core
from hostline._core import Stream
from hostline._launch import cupy_stream
from hostline._typing import DeviceLike, StreamLike

from . import _engine, _tracers
from ._compare import DEFAULT_THRESHOLD, as_fraction
from ._returned import Inspector
from ._text import figure
from .results import BenchmarkResultSummary

_LEGACY_STREAM = 1
_WARM_UP_CALLS = 2


@dataclass(frozen=True, eq=False)
class Measurement:
    """The result of `measure`. All times are in seconds, for one call of the function."""

    median: float
    """The median of the samples. This is the figure to report."""
    interval: tuple[float, float]
    """A 95% confidence interval for the median. It does not cover differences between runs."""
    mean: float
    """The mean of the samples."""
    stdev: float
    """The standard deviation of the samples."""
    samples: NDArray[np.float64]
    """The samples in the order of measurement. Each is the mean of `calls_per_sample` calls."""
    calls_per_sample: int
    """How many calls were timed together for each sample."""
    device: str
    """The device on which the function was timed, such as `"cpu"` or `"cuda:0"`."""
    method: Literal["clock", "events", "graph"]
    """How the function was timed. `measure` describes the three methods."""
    cache: Literal["warm", "cold"]
    """`"cold"` if the caches were emptied before each call, and otherwise `"warm"`."""
    warnings: tuple[str, ...]
    """The text of each warning that was issued about this measurement."""
    _summaries: dict[str, BenchmarkResultSummary] = field(default_factory=dict)

    def __repr__(self) -> str:
        median, low, high = (figure(time, "duration") for time in (self.median, *self.interval))
        return (
            f"{median} (95%: {low} to {high}; {len(self.samples)} samples, "
            f"{self.device}, {self.method}, {self.cache} cache)"
        )


@dataclass(frozen=True, eq=False)
class FunctionComparison:
    """The result of `compare_functions`."""

    ratio: float
    """The time of `new` divided by the time of `ref`: 1.05 means that `new` takes 5% longer.

    Each pair of turns gives one such ratio, and this is their median.
    """
    interval: tuple[float, float]
    """A 95% confidence interval for the ratio."""
    status: Literal["SLOW", "FAST", "SAME", "NOISY"]
    """The verdict on `new`. With `threshold=5`, for example:

    | Status | The ratio is | And its whole interval is |
    |---|---|---|
    | `SLOW` | More than 5% above 1 | More than 2.5% above 1 |
    | `FAST` | More than 5% below 1 | More than 2.5% below 1 |
    | `SAME` | Within 5% of 1 | Within 10% of 1 |

    In any other case the status is `NOISY`: the samples vary too much to tell.
    """
    ref: Measurement
    """The times of the reference function."""
    new: Measurement
    """The times of the new function."""
    warnings: tuple[str, ...]
    """The text of each warning that was issued about either function."""

    def __repr__(self) -> str:
        low, high = self.interval
        before, after = (figure(side.median, "duration") for side in (self.ref, self.new))
        return (
            f"{self.status}: {self.ratio:.3f} times as long (95%: {low:.3f} to {high:.3f}; "
            f"{before} to {after}, {len(self.ref.samples)} pairs)"
        )


def measure(
    fn: Callable[[], object],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    cache: Literal["warm", "cold"] = "warm",
    graph: bool | None = None,
    min_time: float = 0.2,
    max_time: float = 1.0,
    precision: float = 0.01,
) -> Measurement:
    """Calls `fn()` many times, and returns how long one call takes.

    **Where.** `device=None` means the GPU that this process is using, or else the CPU. On a GPU,
    `measure` times the work that `fn` queues on `stream`. If you pass no stream, hostline picks one
    and makes it the current stream of torch and CuPy. That stream waits for CUDA's default stream,
    so work on the default stream is timed too.

    **What is timed** depends on the method, which the result's `method` names:

    - `"graph"`: up to 128 calls are captured in a CUDA graph, and its replays are timed. This
      counts GPU work and the gaps between kernels. The Python in `fn` runs only during the capture.
      This is the default on a GPU, if the cache is warm and `fn` can be captured. Pass `graph=True`
      to require it, or `graph=False` to rule it out. With a cold cache the graph has one call.
    - `"events"`: one call is timed between two CUDA events. A kernel holds the stream while `fn`
      queues its work, so this counts only GPU work, and a few microseconds for the events.
    - `"clock"`: the host's clock times all that `fn` does before it returns. If `fn` leaves work
      queued on the CPU device, each sample waits for that work, and you get a warning. For JAX,
      time `lambda: f(x).block_until_ready()` with `device="cpu"`.

    `cache="cold"` empties the caches before every call. Tracers and profilers, such as `pytest
    --cov`, cProfile or a debugger, see one call of `fn`, and are then paused until the end.

    **How long.** Sampling lasts for at least `min_time` seconds and six samples. It then goes on,
    for up to `max_time` seconds in all, while either of these holds:

    - The median is not yet precise. `precision=0.01` asks for a 95% confidence interval that lies
      within 1% of the median.
    - The times are drifting up or down. The older half of the samples is then dropped as warm-up.

    **Warnings.** You get a `RuntimeWarning` for anything that makes the result doubtful:

    - The times still drift at the end, or the GPU has throttled.
    - `fn` leaves work on another stream, or its work in a device's queue has failed.
    - `fn` returns something that is not ready, such as a future or a JAX array.
    - `fn` queues nothing on the GPU's stream, and so was timed on the host. If you named a GPU,
      this is an error instead.

    An `async def` function or a generator raises `TypeError`, because calling it runs none of its
    body.
    """
    plan = _Plan("measure", [fn], device, stream, cache, graph, min_time, max_time, precision)
    fields = plan.run(lambda: _core.bench_measure(fn, plan.timed, plan.options))
    fields["warnings"] += tuple(plan.inspector.warnings)
    plan.issue(fields["warnings"])
    return plan.measurement(fields)


def compare_functions(
    ref: Callable[[], object],
    new: Callable[[], object],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    cache: Literal["warm", "cold"] = "warm",
    graph: bool | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    min_time: float = 0.2,
    max_time: float = 2.0,
    precision: float = 0.01,
) -> FunctionComparison:
    """Times `ref()` and `new()` in alternation, and returns the ratio of their times.

    The two take short turns, so any other load on the machine slows both alike. The verdict thus
    holds on a busy host, where two separate runs cannot be compared. `threshold` is the smallest
    change that counts, in percent. The other arguments are those of `measure`.

    Sampling lasts for at least `min_time` seconds, and calls each function at least a dozen times.
    It then goes on, for up to `max_time` seconds in all, while any of these holds:

    - The ratio's confidence interval is wider than `precision`.
    - The interval includes the threshold, so the verdict could go either way.
    - A few calls took much longer than the rest. If such calls keep coming from one function, you
      get a warning, since a median hides them.

    Both functions are timed by the same method. So if only one of them can be captured in a CUDA
    graph, neither is timed in a graph.
    """
    operation, functions = "compare_functions", [ref, new]
    fraction = as_fraction(operation, threshold)
    plan = _Plan(operation, functions, device, stream, cache, graph, min_time, max_time, precision)
    options = plan.options | {"threshold": fraction}
    ratio, interval, status, sides = plan.run(
        lambda: _core.bench_compare(ref, new, plan.timed, options)
    )
    before, after = map(plan.measurement, sides)
    doubts = (
        *plan.inspector.warnings,
        *(f"ref: {warning}" for warning in before.warnings),
        *(f"new: {warning}" for warning in after.warnings),
    )
    plan.issue(doubts)
    return FunctionComparison(ratio, interval, status, before, after, doubts)


class _Plan:
    """The checked arguments of `measure` or `compare_functions`."""

    def __init__(
        self,
        operation: str,
        functions: list[Callable[[], object]],
        device: DeviceLike | None,
        stream: StreamLike | None,
        cache: Literal["warm", "cold"],
        graph: bool | None,
        min_time: float,
        max_time: float,
        precision: float,
    ) -> None:
        for fn in functions:
            if not callable(fn):
                raise TypeError(
                    f"{operation}: {fn!r} is not callable; pass the function, not its result"
                )
        if cache not in ("warm", "cold"):
            raise ValueError(f'{operation}: cache is {cache!r}; give "warm" or "cold"')
        self.operation, self.cache, self.inspector = operation, cache, Inspector()
        self.functions = functions
        self.options = {
            "min_time": min_time,
            "max_time": max_time,
            "precision": precision,
            "cold": cache == "cold",
            "graph": graph,
            "or_host": device is None and stream is None and not graph,
            "inspect": self.inspector,
            "inspections": _WARM_UP_CALLS,
        }
        if device is None and stream is None:
            self.call_each()  # A function may be the first to use a GPU.
        self.timed = _timed_stream(operation, device, stream)

    def call_each(self) -> None:
        for fn in self.functions:
            self.inspector(fn())

    def run(self, time: Callable[[], Any]) -> Any:
        """Calls `time`, with the timed stream current and with tracers paused."""
        with _made_current(self.timed):
            return _tracers.untraced(time, self.inspector.warnings, self.call_each)

    def measurement(self, fields: dict[str, Any]) -> Measurement:
        fields["samples"] = np.frombuffer(fields["samples"])
        summaries = _engine.parse_summaries(fields.pop("summaries"))
        timed = None if fields["method"] == "clock" else self.timed
        device = "cpu" if timed is None else timed.device.uri
        return Measurement(**fields, device=device, cache=self.cache, _summaries=summaries)

    def issue(self, doubts: Iterable[str]) -> None:
        for doubt in doubts:
            warnings.warn(f"{self.operation}: {doubt}", RuntimeWarning, stacklevel=3)


def _timed_stream(
    operation: str, device: DeviceLike | None, stream: StreamLike | None
) -> Stream | None:
    """Returns the stream whose work is timed, or None if the host's clock times the function."""
    chosen = None if device is None else _core.device(device)
    if stream is not None:
        timed = _core.as_stream(stream)
        if chosen and (chosen.kind, chosen.index) != (timed.device.kind, timed.device.index):
            raise ValueError(
                f"{operation}: the stream is on {timed.device.uri}, not on {chosen.uri}"
            )
        return timed
    if chosen is None:
        gpu = _core.bench_gpu_in_use()
    else:
        gpu = chosen.index if chosen.kind == "cuda" else None
    return None if gpu is None else _core.bench_timed_stream(gpu)


@contextlib.contextmanager
def _made_current(timed: Stream | None) -> Iterator[None]:
    """Has torch and CuPy launch on the timed stream, after what they have queued so far."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    with contextlib.ExitStack() as stack:
        if timed is not None and timed.device.kind == "cuda":
            gpu, handle = timed.device.index, timed.__cuda_stream__()[1]
            if torch is not None and torch.cuda.is_initialized():
                torch.cuda.current_stream(gpu).synchronize()
                if handle > _LEGACY_STREAM:
                    stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(handle, gpu)))
            if cupy is not None:
                stack.enter_context(cupy.cuda.Device(gpu))
                cupy.cuda.get_current_stream().synchronize()
                stack.enter_context(cupy_stream(cupy.cuda, timed))
        yield
