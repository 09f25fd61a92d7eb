"""`hostline plot`: time or throughput against an axis."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ._files import write_whole
from ._text import axis_cells, printable
from ._timing import Times
from .results import BenchmarkResult, SubBenchmarkResult, SubBenchmarkState

MAX_PANELS = 24
MAX_LINES = 20

# The end of the summary's tag, the label, and the unit.
_RATES = {
    "items": ("bw/item_rate", "Items per second", ""),
    "bytes": ("bw/global/bytes_per_second", "Bandwidth", "B/s"),
}

# Names are drawn as they are, not as TeX, and stay text in an SVG.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 10}


class _Point(NamedTuple):
    x: Any
    y: float
    below: float
    above: float
    kind: str


def plot(
    result: BenchmarkResult, path: Path, names: Sequence[str], axis: str | None, quantity: str
) -> None:
    """Draws a panel for each benchmark in `names`, or for all that have something to show."""
    if path.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"-o {path}: the name must end in .png or .svg")
    if unknown := [name for name in names if name not in result]:
        raise ValueError(f"-b {unknown[0]}: the benchmarks are {', '.join(map(repr, result))}")
    chosen = [result[name] for name in names or result]
    if axis is not None:
        known = {name: None for b in chosen for name in _axis_values(b)}
        if axis not in known:
            raise ValueError(f"-x {axis}: the axes are {', '.join(map(repr, known)) or 'none'}")
        chosen = [b for b in chosen if axis in _axis_values(b)]
    chosen = [b for b in chosen if any(_point(state, None, quantity) for state in b)]
    if not chosen:
        remedy = "; add_element_count and add_global_memory_reads give rates"
        raise ValueError(
            f"-y {quantity}: no state has that quantity" + remedy * (quantity in _RATES)
        )
    if len(chosen) > MAX_PANELS:
        raise ValueError(
            f"there are {len(chosen)} benchmarks, and the limit is {MAX_PANELS}; choose with -b"
        )
    columns = math.ceil(math.sqrt(len(chosen) / 2))
    rows = math.ceil(len(chosen) / columns)
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(figsize=(8 * columns, 4.5 * rows), layout="constrained")
        for index, benchmark in enumerate(chosen):
            _draw(canvas.add_subplot(rows, columns, index + 1), benchmark, axis, quantity)
        image = io.BytesIO()
        canvas.savefig(image, format=path.suffix[1:].lower(), dpi=120)
    write_whole(path, image.getvalue())


def _axis_values(benchmark: SubBenchmarkResult) -> dict[str, dict[Any, None]]:
    values: dict[str, dict[Any, None]] = {}
    for state in benchmark:
        for name, value in state.parameters.items():
            values.setdefault(name, {})[value] = None
    return values


def _point(state: SubBenchmarkState, axis: str | None, quantity: str) -> _Point | None:
    times, x = Times(state), state.parameters.get(axis or "", "")
    if not times.exist():
        return None
    mean, kind = times.get("mean"), "median and quartiles"
    low, y, high = (times.get(name) for name in ("q1", "median", "q3"))
    if not 0 < low <= y <= high < math.inf:
        # Older NVBench files have no quartiles.
        noise = times.get("stdev/relative")
        noise = noise if 0 <= noise < math.inf else 0
        low, y, high, kind = mean / (1 + noise), mean, mean * (1 + noise), "mean and noise"
    if quantity in _RATES:
        rate = state._number(f"nv/{times.source}/{_RATES[quantity][0]}")
        if not rate:
            return None
        low, y, high = (rate * mean / time for time in (high, y, low))
    return _Point(x, y, y - low, high - y, kind)


def _draw(panel: Axes, benchmark: SubBenchmarkResult, axis: str | None, quantity: str) -> None:
    values = _axis_values(benchmark)
    numeric = {name: all(isinstance(v, int | float) for v in values[name]) for name in values}
    if axis is None and values:
        axis = max(values, key=lambda n: (len(values[n]) > 1, numeric[n], len(values[n])))
    lines = _lines(benchmark, axis, quantity, [n for n in values if len(values[n]) > 1])
    as_bars = axis is None or not numeric[axis]
    ticks: list[Any] = list(values[axis]) if axis else [""]
    places = {value: place for place, value in enumerate(ticks)}
    handles: list[Any] = []
    for index, points in enumerate(lines.values()):
        if not as_bars:
            points.sort()
        xs, ys, *errors, _ = zip(*points, strict=True)
        if as_bars:
            width = 0.8 / len(lines)
            centers = [places[x] - 0.4 + width * (index + 0.5) for x in xs]
            hatch = "//" * (index // 10)
            handles.append(panel.bar(centers, ys, width, yerr=errors, capsize=3, hatch=hatch))
        else:
            style = "s--" if index // 10 else "o-"
            handles.append(panel.errorbar(xs, ys, errors, fmt=style, markersize=4, capsize=3))
    if len(lines) > 1:
        panel.legend(handles, list(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    if as_bars:
        labels = [printable(str(value)) for value in places]
        slanted = sum(map(len, labels)) > 60
        panel.set_xticks(
            range(len(labels)), labels, rotation=30 * slanted, ha="right" if slanted else "center"
        )
    else:
        _scale_x(panel, sorted(places), axis in benchmark._powers_of_two)
    _scale_y(
        panel,
        [p for points in lines.values() for p in points],
        quantity,
        panel.get_xscale() == "log",
    )
    panel.set_title(printable(benchmark.name))
    panel.set_xlabel(printable(axis or ""))
    panel.set_axisbelow(True)
    panel.grid(axis="y" if as_bars else "both", alpha=0.3)


def _lines(
    benchmark: SubBenchmarkResult, axis: str | None, quantity: str, varying: Sequence[str]
) -> dict[str, list[_Point]]:
    """The points for each combination of the other axes."""
    lines: dict[str, list[_Point]] = {}
    for state in benchmark:
        if (axis is None or axis in state.parameters) and (point := _point(state, axis, quantity)):
            words = [f"Device={state.device}"] if len(benchmark.devices) > 1 else []
            cells = axis_cells(state)
            # A power of two is named by its value alone.
            cells |= {("axis", n): str(v) for n, v in state.parameters.items() if type(v) is int}
            words += [f"{n}={cells.get(('axis', n))}" for n in varying if n != axis]
            lines.setdefault(printable(" ".join(words)), []).append(point)
    if len(lines) > MAX_LINES:
        raise ValueError(
            f"{benchmark.name!r} has {len(lines)} lines against {axis!r}, and the limit is "
            f"{MAX_LINES}; choose another axis with -x, or run fewer states"
        )
    return lines


def _scale_x(panel: Axes, xs: Sequence[float], powers_of_two: bool) -> None:
    if powers_of_two or (xs[0] > 0 and xs[-1] / xs[0] >= 50):
        panel.set_xscale("log", base=2 if powers_of_two else 10)
        panel.xaxis.set_minor_locator(ticker.NullLocator())
        panel.xaxis.set_major_formatter(
            (lambda x, _: f"2^{math.log2(x):g}") if powers_of_two else ticker.EngFormatter(sep="")
        )
    if powers_of_two and len(xs) <= 12:
        panel.set_xticks(xs)


def _scale_y(
    panel: Axes, points: Sequence[_Point], quantity: str, may_be_logarithmic: bool
) -> None:
    _, label, unit = _RATES.get(quantity, ("", "Time", "s"))
    ys = [point.y for point in points]
    if may_be_logarithmic and max(ys) / min(ys) >= 50:
        panel.set_yscale("log")
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
    panel.yaxis.set_major_formatter(ticker.EngFormatter(unit))
    panel.set_ylabel(f"{label} ({points[0].kind})")
