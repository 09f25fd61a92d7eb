"""The times that stand for a state in comparisons and plots."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from .results import BenchmarkResult, SubBenchmarkState

# A minimum this far ahead of the tenth percentile is a fluke, and stands for nothing.
_MAX_LEAD = 1.25
# A host is busy if a run waited for a core this share of the time, or its speed varied this much.
_BUSY = 0.03
# An interpreter suffers three times as much from a busy sibling thread as the reference work does.
_MAX_SENSITIVITY = 3.0
# Work whose samples spread less than this, such as a spin, does not feel a sibling thread.
_STEADY = 0.01
# Work whose samples spread more than this, such as an interpreter's, also differs between
# processes: by up to three times its spread, and by no more than the limit.
_UNSTEADY, _MAX_PROCESS_NOISE = 0.03, 0.25
# Twice the time is never put down to the host.
_MAX_HOST_NOISE = 0.9


class Estimate(NamedTuple):
    """A time, and how far it may be off as a share of it: infinitely, where that is not known."""

    time: float
    noise: float
    one_sided: bool = False
    """Whether the time can only be too long."""


def read(path: Path) -> BenchmarkResult:
    """A result file. The samples that were saved with it are checked, and not kept."""
    result = BenchmarkResult()
    result._read(path, with_samples=False)
    return result


class Times:
    """The statistics of a state's cold GPU times, or else of its CPU-only times."""

    def __init__(self, state: SubBenchmarkState) -> None:
        self._state = state
        on_gpu = "nv/cold/time/gpu/mean" in state.summaries
        self.source, self.clock = ("cold", "GPU") if on_gpu else ("cpu_only", "CPU")

    def get(self, name: str, owner: str = "nv") -> float:
        """NaN if the file lacks it."""
        value = self._state._number(f"{owner}/{self.source}/time/{self.clock.lower()}/{name}")
        return math.nan if value is None else value

    def exist(self) -> bool:
        return not self._state.is_skipped and 0 < self.get("mean") < math.inf

    def noted(self, name: str) -> str | None:
        """The "method" or the "warnings" of `measure`, if that took the times."""
        summary = self._state.summaries.get(f"hostline/measure/{name}")
        return None if summary is None else str(summary.value)

    def host(self, name: str) -> float:
        """A figure about the host during CPU-only samples. NaN if the file lacks it."""
        value = self._state._number(f"hostline/{self.source}/host/{name}")
        return math.nan if value is None else value


def host_noise(quick: Times, slow: Times, by_minimum: bool) -> float:
    """How much slower than `quick` the host alone may have made `slow`. 0 if a file does not say.

    CPU-only runs also time fixed reference work. Where that slowed down, so may the benchmark have,
    in so far as its own samples spread as the reference's do: a sleep does not feel the host's
    speed. On a busy host, even the quickest sample of a run may be as slow as a typical one: the
    reference work is brief, and finds quiet moments that no sample does.
    """
    runs = (quick, slow)
    lows, typical = ([run.host(f"reference/{it}") for run in runs] for it in ("min", "median"))
    own = [(run.get("min"), run.get("median")) for run in runs]
    if not all(0 < time < math.inf for time in (*lows, *typical, *own[0], *own[1])):
        return 0.0
    spreads = [median / low - 1 for low, median in own]
    reference_spreads = [median / low - 1 for low, median in zip(lows, typical, strict=True)]
    sensitivity = min(_MAX_SENSITIVITY, 3 * sum(spreads) / max(sum(reference_spreads), 1e-3))
    slowdown = max(1, lows[1] / lows[0], 1 if by_minimum else typical[1] / typical[0]) - 1
    explained = sensitivity * slowdown
    if reference_spreads[1] > _BUSY and spreads[1] > _STEADY:
        explained = max(explained, _MAX_SENSITIVITY * (typical[1] / lows[0] - 1))
    is_busy = any(share > _BUSY for share in (*reference_spreads, *(r.host("wait") for r in runs)))
    noise = explained + spreads[0] * is_busy
    if is_busy and min(spreads) > _UNSTEADY:
        noise = max(noise, min(3 * max(spreads), _MAX_PROCESS_NOISE))
    return min(noise, _MAX_HOST_NOISE)


def estimates(state: SubBenchmarkState) -> dict[str, Estimate]:
    """By name, from the one that repeats best to the mean, which every file has."""
    times = Times(state)
    if not times.exist():
        return {}
    figure, clock = times.get, times.clock
    mean, noise = figure("mean"), figure("stdev/relative")
    if not 0 <= noise < math.inf:
        return {f"{clock} mean": Estimate(mean, math.inf)}
    found = {}
    # Whatever else a host is doing only ever adds time, so the quickest sample repeats best.
    quickest, p10 = figure("min"), figure("p10", "hostline")
    if 0 < quickest <= p10 < _MAX_LEAD * quickest:
        found[f"{clock} min"] = Estimate(quickest, p10 / quickest - 1, one_sided=True)
    median, spread = figure("median"), figure("q3") - figure("q1")
    if median > 0 and spread >= 0:
        interval = figure("median/high", "hostline") - figure("median/low", "hostline")
        spread = interval if interval > spread else spread
        found[f"{clock} median"] = Estimate(median, spread / 2 / median)
    return found | {f"{clock} mean": Estimate(mean, noise)}
