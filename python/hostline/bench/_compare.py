"""Which states became slower or faster between two runs."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from . import _timing
from ._axes import as_float64
from ._text import Row, axis_cells, figure, markdown, table
from ._timing import Estimate, Times
from .results import BenchmarkResult, SubBenchmarkState

Status = Literal["SLOW", "FAST", "SAME", "NOISY", "FAIL", "NO DATA"]
Source = BenchmarkResult | str | os.PathLike[str]

DEFAULT_THRESHOLD = 2.5

_MEANINGS: dict[Status, str] = {
    "SLOW": "slower",
    "FAST": "faster",
    "SAME": "unchanged",
    "NOISY": "too noisy to tell",
    "FAIL": "failed",
    "NO DATA": "not timed in both",
}


@dataclass(frozen=True)
class ComparisonRow:
    """The comparison of one state between two runs.

    Times are in seconds. `change`, `noise` and the times are `None` unless both runs have a time.
    """

    benchmark: str
    """The benchmark's name."""
    state: str
    """The state's name, such as `N=2^10 Q=0.5`."""
    status: Status
    """The verdict. `compare` lists the possible ones."""
    change: float | None = None
    """The change in time, as a fraction: 0.05 means that the new run takes 5% longer."""
    noise: float | None = None
    """The largest change that the two runs' noise would explain, as a fraction."""
    statistic: str | None = None
    """Which statistic was compared, such as `"GPU median"`."""
    ref_time: float | None = None
    """That statistic in the reference run."""
    new_time: float | None = None
    """That statistic in the new run."""
    parameters: dict[str, int | float | str] = field(default_factory=dict, hash=False)
    """The value of each axis in this state."""


class Comparison(list[ComparisonRow]):
    """The result of `compare`: a list with a row for each state that both runs have.

    Printing it gives the tables of the command `hostline compare`.
    """

    def __init__(self) -> None:
        self.only_in_ref: list[str] = []
        """The names of the states that only the reference run has."""
        self.only_in_new: list[str] = []
        """The names of the states that only the new run has."""
        self.missing: list[str] = []
        """The states that the reference run timed, and that the new run lacks or has skipped."""
        self.notes: list[str] = []
        """Remarks that may affect the verdicts, such as that the runs used different GPUs."""
        self._tables: dict[str, list[Row]] = {}

    @property
    def regressions(self) -> list[ComparisonRow]:
        """The rows that are `SLOW` or `FAIL`."""
        return [row for row in self if row.status in ("SLOW", "FAIL")]

    def __str__(self) -> str:
        parts = [f"# {markdown(name)}\n\n{table(rows)}" for name, rows in self._tables.items()]
        for side, names in (("REF", self.only_in_ref), ("NEW", self.only_in_new)):
            if names:
                parts.append(f"# Only in {side}\n\n" + "".join(f"* {markdown(n)}\n" for n in names))
        counts = Counter(row.status for row in self)
        totals = [f"{counts[s]} {text}" for s, text in _MEANINGS.items() if counts[s]]
        totals.append(f"{len(self.only_in_ref) + len(self.only_in_new)} unmatched")
        lines = [", ".join(totals) + ".", *map(markdown, self.notes)]
        return "\n".join([*parts, "# Summary\n\n" + "\n\n".join(lines)])


def compare(ref: Source, new: Source, threshold: float = DEFAULT_THRESHOLD) -> Comparison:
    """Compares two runs, each a result file or a `BenchmarkResult`.

    States are matched by their benchmark's name and their axis values. `threshold` is the smallest
    change that counts, in percent. A missing file raises `OSError`, and a damaged one `ValueError`.

    | Status | Meaning |
    |---|---|
    | `SAME` | The change is within the threshold |
    | `SLOW`, `FAST` | The change is larger than both the threshold and the noise |
    | `NOISY` | The change is larger than the threshold, but noise could explain it |
    | `FAIL` | The state fails in `new`, and did not in `ref` |
    | `NO DATA` | One run skipped the state, or the runs have no statistic in common |

    It compares the first of these statistics that both runs have:

    - The minimum of CPU-only times, because other work on a host only ever adds time. The minimum
      is used only if it lies within 25% of the tenth percentile. The noise is the distance between
      those two figures in the slower run. If the median moved and the minimum did not, the status
      is `NOISY`.
    - The median of cold GPU times, or of CPU-only times. A run's noise is half its interquartile
      range, or half the median's 95% interval if that is wider.
    - The mean, which is all that older NVBench files have. A run's noise is its standard deviation.

    For a median or a mean, the two runs' noises are combined as the root of their sum of squares.

    CPU-only runs also record how fast and how busy the host was. A slowdown of up to 90% that the
    host can explain counts as noise, so on a busy host small slowdowns are often `NOISY`. The
    speed of Python code can differ by a quarter between processes. To judge such code, raise
    `threshold` or use `compare_functions`.
    """
    fraction = as_fraction("compare", threshold)
    ref, new = _load("ref", ref), _load("new", new)
    comparison = Comparison()
    before, after = _index(ref), _index(new)
    for key, (name, state) in after.items():
        if key not in before:
            comparison.only_in_new.append(_title(name, state))
            continue
        earlier = before[key][1]
        row = _judge(name, earlier, state, fraction)
        comparison.append(row)
        device = {("", "Device"): str(state.device)} if len(new[name].devices) > 1 else {}
        comparison._tables.setdefault(name, []).append(device | axis_cells(state) | _cells(row))
        comparison.notes += (f"{_title(name, state)} {note}." for note in _notes(earlier, state))
    for key, (name, state) in before.items():
        if key not in after:
            comparison.only_in_ref.append(_title(name, state))
        if Times(state).exist() and not (key in after and Times(after[key][1]).exist()):
            comparison.missing.append(_title(name, state))
    for index in ref.devices.keys() & new.devices.keys():
        was, now = (side.devices[index].name for side in (ref, new))
        if was != now:
            comparison.notes.append(f"GPU {index} is {was} in REF, and {now} in NEW.")
    if any(row.status == "NOISY" for row in comparison):
        comparison.notes.append(
            "The noise may come from other work on the machine. To decide, run both versions in "
            "one process with bench.compare_functions."
        )
    return comparison


def as_fraction(operation: str, threshold: float) -> float:
    try:
        if as_float64(threshold) < 0:
            raise ValueError(f"{threshold} is negative")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{operation}: threshold: {error}; give it in percent") from None
    return float(threshold) / 100


def _load(role: str, source: Source) -> BenchmarkResult:
    if isinstance(source, BenchmarkResult):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"compare: {role} is a {type(source).__name__}; pass a result file's path, or what "
            "run_all_benchmarks returned. compare_functions takes callables"
        )
    return _timing.read(Path(source))


def _title(benchmark: str, state: SubBenchmarkState) -> str:
    return f"{benchmark} {state.state_name}".strip()


def _index(result: BenchmarkResult) -> dict[Hashable, tuple[str, SubBenchmarkState]]:
    """States by what identifies them: not the order of the axes, nor how a number was spelled."""
    states: dict[Hashable, tuple[str, SubBenchmarkState]] = {}
    repeats: Counter[Hashable] = Counter()
    for name, benchmark in result.items():
        for state in benchmark:
            point = frozenset(
                (axis, float(f"{value:.12g}") if isinstance(value, float) else value)
                for axis, value in state.parameters.items()
            )
            # By position, so that a run on one GPU matches a run on any other.
            device = (
                benchmark.devices.index(state.device) if state.device in benchmark.devices else 0
            )
            identity = (name, device, point)
            repeats[identity] += 1
            states[identity, repeats[identity]] = name, state
    return states


def _notes(ref: SubBenchmarkState, new: SubBenchmarkState) -> list[str]:
    notes = ["was throttled"] if "hostline/cold/throttled" in ref.summaries | new.summaries else []
    was, now = (Times(state).noted("method") for state in (ref, new))
    if was and now and was != now:
        notes.append(f"was timed by {was} in REF, and by {now} in NEW")
    for side, state in (("REF", ref), ("NEW", new)):
        if warnings := Times(state).noted("warnings"):
            notes.append(f"had a warning in {side}: {warnings.removesuffix('.')}")
    return notes


def _judge(
    name: str, ref: SubBenchmarkState, new: SubBenchmarkState, threshold: float
) -> ComparisonRow:
    untimed = ComparisonRow(name, new.state_name, "NO DATA", parameters=dict(new.parameters))
    if new.failed and not ref.failed:
        return replace(untimed, status="FAIL")
    before, after = _timing.estimates(ref), _timing.estimates(new)
    shared = [statistic for statistic in before if statistic in after]
    if not shared:
        return untimed
    runs = Times(ref), Times(new)
    best, *others = (
        _verdict(replace(untimed, statistic=it), before[it], after[it], runs, threshold)
        for it in shared[:-1] or shared
    )
    # A change that spares the quickest samples may be the host's doing, but is worth a mention.
    moved = next((other for other in others if other.status in ("SLOW", "FAST")), None)
    return replace(moved, status="NOISY") if moved and best.status == "SAME" else best


def _verdict(
    row: ComparisonRow, ref: Estimate, new: Estimate, runs: tuple[Times, Times], threshold: float
) -> ComparisonRow:
    change = new.time / ref.time - 1
    noise = max(ref, new).noise if ref.one_sided else math.hypot(ref.noise, new.noise)
    quick, slow = runs if change > 0 else runs[::-1]
    host = _timing.host_noise(quick, slow, by_minimum=ref.one_sided)
    # As a change, a speed-up is smaller than the slowdown that undoes it.
    noise = max(noise, host if change > 0 else host / (1 + host))
    status: Status
    if abs(change) <= threshold:
        status = "SAME"
    elif abs(change) <= noise:
        status = "NOISY"
    else:
        status = "SLOW" if change > 0 else "FAST"
    return replace(
        row, status=status, change=change, noise=noise, ref_time=ref.time, new_time=new.time
    )


def _cells(row: ComparisonRow) -> dict[tuple[str, str], str]:
    cells = dict.fromkeys(("Statistic", "Ref Time", "New Time", "Change", "Noise"), "")
    if row.statistic is not None:
        cells = {
            "Statistic": row.statistic,
            "Ref Time": figure(row.ref_time, "duration"),
            "New Time": figure(row.new_time, "duration"),
            "Change": f"{row.change:+.2%}",
            "Noise": figure(row.noise, "percentage"),
        }
    return {("", heading): cell for heading, cell in (cells | {"Status": row.status}).items()}
