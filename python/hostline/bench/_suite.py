"""Turns the measurements of a test suite into a result file."""

from __future__ import annotations

import contextlib
import enum
import json
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from . import _document, _engine
from ._axes import Axis, Value, as_float64, as_int64
from ._benchmark import Benchmark
from ._files import write_whole
from ._measure import Measurement
from ._reading import Node
from ._text import Row, axis_cells, figure, markdown, table
from ._timing import Times
from ._trial import Trial
from .results import BenchmarkResult, BenchmarkResultSummary, SubBenchmarkState


def axis_values(parameters: Mapping[str, object], case: str) -> dict[str, Value]:
    """The values of one `parametrize` case, as numbers or text that the next run will repeat.

    What has no such spelling goes by `case`, its id, which pytest keeps unique where a function's
    name is not. If the id only joins a part for each value, that value's part is enough.
    """
    values = {name: _axis_value(value) for name, value in parameters.items()}
    parts = case.split("-")
    if len(parts) != len(values) or any(
        value is not None and part != str(value)
        for part, value in zip(parts, values.values(), strict=True)
    ):
        parts = [case] * len(values)
    return {
        name: part if value is None else value
        for part, (name, value) in zip(parts, values.items(), strict=True)
    }


def _axis_value(value: object) -> Value | None:
    if isinstance(value, enum.Enum):
        return value.name
    is_label = type(value).__name__ in ("dtype", "device", "DType")
    if value is None or is_label or isinstance(value, str | bool | np.bool_ | np.dtype):
        return str(value)
    if isinstance(value, numbers.Real):
        with contextlib.suppress(ValueError):
            return as_int64(value) if isinstance(value, numbers.Integral) else as_float64(value)
        return str(value)
    if isinstance(value, tuple | list) and len(value) <= 8:
        parts = list(map(_axis_value, value))
        return None if None in parts else f"({', '.join(map(str, parts))})"
    return None


def record(benchmark: str, parameters: dict[str, Value], measurement: Measurement) -> Node:
    """One measurement as plain data, which can be sent to another process."""
    gpu = None if measurement.device == "cpu" else int(measurement.device.rpartition(":")[2])
    summaries = list(measurement._summaries.values())
    for key, name, value in (
        ("method", "Method", f"{measurement.method}, {measurement.cache} cache"),
        ("calls_per_sample", "Calls", measurement.calls_per_sample),
        ("warnings", "Warnings", " ".join(measurement.warnings)),
    ):
        if value:
            tag = f"hostline/measure/{key}"
            summaries.append(BenchmarkResultSummary(tag, name, None, None, None, {"value": value}))
    return {
        "benchmark": benchmark,
        "parameters": parameters,
        "gpu": None if gpu is None else _engine.gpus()[gpu],
        "summaries": list(map(_document.summary, summaries)),
    }


def document(records: Sequence[Node], argv: Sequence[object]) -> Node:
    """The root of a result file."""
    groups: dict[str, list[Node]] = {}
    for entry in records:
        groups.setdefault(entry["benchmark"], []).append(entry)
    return {
        "meta": _document.meta(list(map(str, argv))),
        "devices": _gpus(records),
        "benchmarks": [_benchmark(index, group) for index, group in enumerate(groups.values())],
    }


def _gpus(records: Sequence[Node]) -> list[Node]:
    gpus = {entry["gpu"]["id"]: entry["gpu"] for entry in records if entry["gpu"]}
    return [gpus[index] for index in sorted(gpus)]


def _benchmark(index: int, records: Sequence[Node]) -> Node:
    benchmark = Benchmark(id).set_name(records[0]["benchmark"])
    names = dict.fromkeys(name for entry in records for name in entry["parameters"])
    axes = {name: _axis(name, records) for name in names}
    benchmark._axes = tuple(axes.values())
    node = _document.benchmark(benchmark, index, [gpu["id"] for gpu in _gpus(records)])
    for entry in records:
        point = [(axes[name], value) for name, value in entry["parameters"].items()]
        device = entry["gpu"]["id"] if entry["gpu"] else None
        trial = Trial(benchmark, device, point, benchmark._settings, print)
        node["states"].append(_document.state(trial) | {"summaries": entry["summaries"]})
    return node


def _axis(name: str, records: Sequence[Node]) -> Axis:
    """Each state keeps its value's own type, which must not depend on what other tests ran."""
    values = [entry["parameters"][name] for entry in records if name in entry["parameters"]]
    types = set(map(type, values))
    kind = "string" if str in types else "float64" if float in types else "int64"
    return Axis(name, kind, tuple(dict.fromkeys(values)))


def results(root: Node) -> BenchmarkResult:
    result = BenchmarkResult()
    result._parse(root)
    return result


def write(path: Path, root: Node) -> None:
    write_whole(path, json.dumps(root).encode() + b"\n")


def tables(result: BenchmarkResult) -> str:
    return "\n".join(
        f"# {markdown(name)}\n\n{table(list(map(_row, states)))}{''.join(map(_doubt, states))}"
        for name, states in result.items()
    )


def _doubt(state: SubBenchmarkState) -> str:
    warnings = Times(state).noted("warnings")
    title = f"Warn {state.state_name}".strip()
    return "" if warnings is None else f"\n{markdown(f'{title}: {warnings}')}\n"


def _row(state: SubBenchmarkState) -> Row:
    times = Times(state)
    low, high = (
        figure(times.get(f"median/{end}", "hostline"), "duration") for end in ("low", "high")
    )
    cells = {
        "Median": figure(times.get("median"), "duration"),
        "95% Interval": f"{low} to {high}",
        "Min": figure(times.get("min"), "duration"),
        "Samples": str(state.summaries[f"nv/{times.source}/sample_size"].value),
        "Device": "cpu" if state.device is None else f"cuda:{state.device}",
        "Method": str(times.noted("method")),
    }
    return axis_cells(state) | {("", heading): cell for heading, cell in cells.items()}
