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
    """What `measure` found. Times are seconds for one call."""

    median: float
    interval: tuple[float, float]
    """A 95% confidence interval for the median, under the conditions of this run."""
    mean: float
    stdev: float
    samples: NDArray[np.float64]
    """In the order taken. Each is the mean of `calls_per_sample` calls."""
    calls_per_sample: int
    device: str
    """Such as "cpu" or "cuda:0"."""
    method: Literal["clock", "events", "graph"]
    """The host's clock, CUDA events around one call, or events around a graph of calls."""
    cache: Literal["warm", "cold"]
    warnings: tuple[str, ...]
    _summaries: dict[str, BenchmarkResultSummary] = field(default_factory=dict)

    def __repr__(self) -> str:
        median, low, high = (figure(time, "duration") for time in (self.median, *self.interval))
        return (
            f"{median} (95%: {low} to {high}; {len(self.samples)} samples, "
            f"{self.device}, {self.method}, {self.cache} cache)"
        )


@dataclass(frozen=True, eq=False)
class FunctionComparison:
    """What `compare_functions` found."""

    ratio: float
    """The time of `new` over that of `ref`, as a median of their turns: 1.05 means 5% longer."""
    interval: tuple[float, float]
    """A 95% confidence interval for the ratio."""
    status: Literal["SLOW", "FAST", "SAME", "NOISY"]
    """`SLOW` or `FAST` if the ratio is beyond the threshold, and the interval beyond half of it.
    `SAME` if the ratio is within the threshold, and the interval within twice that."""
    ref: Measurement
    new: Measurement
    warnings: tuple[str, ...]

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
    """Times `fn()`, calling it as often as that takes.

    **Where.** `device=None` means the GPU that this process is using, or else the CPU. On a GPU,
    the work that `fn` queues on `stream` is timed. By default hostline picks that stream, and makes
    it the current one in torch and CuPy. It waits for CUDA's default stream.

    **What is timed** is given by the result's `method`:

    - `"graph"`: a CUDA graph of up to 128 calls, or of one call with a cold cache. This counts GPU
      work and the gaps between kernels. The Python in `fn` runs only during the capture. It is the
      default on a GPU with `cache="warm"`, if `fn` can be captured; `graph` forces either way.
    - `"events"`: one call, queued behind a kernel that holds the stream. This counts GPU work, and
      a few microseconds for the CUDA events.
    - `"clock"`: all that `fn` does before it returns, on the host's clock. If it leaves work on the
      CPU device, each sample waits for that, with a warning. For JAX, time `lambda:
      f(x).block_until_ready()` with `device="cpu"`.

    `cache="cold"` empties the caches before every call. Tracers and profilers, such as `pytest
    --cov`, cProfile or a debugger, see one call of `fn`, and are then paused until the end.

    **How long.** Sampling lasts for `min_time` seconds, and takes at least six samples. It goes on
    for up to `max_time` while the times drift, or while the 95% interval reaches further from the
    median than the fraction `precision`. While the times drift, the older half counts as warm-up.

    **Doubts.** Anything that casts doubt on the figure is issued as a `RuntimeWarning`: drift,
    throttling, work that is left on another stream, queue work that has failed, or a result that is
    not ready, such as a future or a JAX array. An `async def` function or a generator raises
    `TypeError`, because calling it runs none of its body. A function that queues nothing on the
    GPU's stream is timed on the host with a warning, or refused if you named a GPU.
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
    """Times `ref()` and `new()` in short turns, and gives the ratio of their times.

    Both meet the same machine, so the verdict holds on a busy host, where two runs made one after
    the other cannot be compared. `threshold` is the smallest change that counts, in percent.

    The other arguments are those of `measure`. Past `min_time`, sampling goes on for up to
    `max_time` while the interval is wider than `precision` or includes the threshold. It also goes
    on if a few calls took much longer than the rest. If those keep coming from one function, you
    get a warning, since a median hides them.

    Each is called at least a dozen times. If only one can be captured in a graph, neither is.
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
