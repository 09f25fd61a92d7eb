"""The JSON and CSV outputs, and what all outputs share."""

from __future__ import annotations

import csv
import io
import json
from array import array
from collections.abc import Iterable
from typing import Any

from . import _document
from ._files import Destination, GrowingFile
from ._reading import Node
from ._trial import Trial
from .results import BenchmarkResultSummary, SubBenchmarkResult, SubBenchmarkState


class Output:
    """Hears of a run as it goes, and saves it after each state."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination

    def begin_run(self, root: Node) -> None:
        """`root` has an empty list of benchmarks."""

    def begin_benchmark(self, node: Node, result: SubBenchmarkResult) -> None:
        """`node` has an empty list of states. `result` gains them as they end."""

    def log(self, level: str, text: str) -> None:
        pass

    def add_state(self, trial: Trial, node: Node, state: SubBenchmarkState) -> None:
        raise NotImplementedError

    def end_run(self, interrupted: bool) -> None:
        self.destination.close()


class Json(Output):
    """One line for each state."""

    def begin_run(self, root: Node) -> None:
        self._unsaved = self._left_open(root)
        self._has_benchmark = False

    def begin_benchmark(self, node: Node, result: SubBenchmarkResult) -> None:
        self._unsaved += ("\n]},\n" if self._has_benchmark else "\n") + self._left_open(node)
        self._has_benchmark = True
        self._separator = "\n"

    def add_state(self, trial: Trial, node: Node, state: SubBenchmarkState) -> None:
        self.destination.append(self._unsaved + self._separator + json.dumps(node), "\n]}\n]}\n")
        self._unsaved, self._separator = "", ",\n"

    @staticmethod
    def _left_open(node: Node) -> str:
        return json.dumps(node).removesuffix("]}")


class JsonWithSamples(Json):
    """Also writes each state's samples and clock rates, as float32, in folders beside the file."""

    def __init__(self, destination: Destination) -> None:
        if not isinstance(destination, GrowingFile):
            raise ValueError("samples are written beside a file, so this must be a file's path")
        super().__init__(destination)
        self._file, self._path = destination, destination.path
        self._written = {"bin": 0, "freqs-bin": 0}
        for kind in self._written:
            folder = self._path.with_name(f"{self._path.name}-{kind}")
            if folder.exists() and not folder.is_dir():
                raise NotADirectoryError(f"{folder} is in the way of the folder for samples")

    def add_state(self, trial: Trial, node: Node, state: SubBenchmarkState) -> None:
        source = "cpu_only" if trial.settings.is_cpu_only else "cold"
        series = (("bin", "times", trial.samples), ("freqs-bin", "freqs", trial.frequencies))
        files = [self._write(kind, source, what, values) for kind, what, values in series if values]
        super().add_state(trial, node | {"summaries": node["summaries"] + files}, state)

    def _write(self, kind: str, source: str, what: str, values: array[float]) -> Node:
        name = f"{self._path.name}-{kind}/{self._written[kind]}.bin"
        self._written[kind] += 1
        self._file.replace(self._path.parent / name, values.tobytes())
        summary = BenchmarkResultSummary(
            tag=f"nv/json/{kind}:nv/{source}/sample_{what}",
            name=f"Sample {what} file",
            hint=f"file/sample_{what}",
            hide="Not needed in tables.",
            description="Little-endian float32 values with no header",
            data={"filename": name, "size": len(values)},
        )
        return _document.summary(summary)


_CSV_SUFFIXES = {
    "duration": " (sec)",
    "item_rate": " (elem/sec)",
    "bytes": " (bytes)",
    "byte_rate": " (bytes/sec)",
}


class Csv(Output):
    """One table, which is written afresh whenever a state brings a new column."""

    def begin_run(self, root: Node) -> None:
        self._device_names = {device["id"]: device["name"] for device in root["devices"]}
        self._columns: dict[tuple[str, str], None] = {}
        # Each with its number of cells. New columns come last, so a line only needs padding.
        self._lines: list[tuple[str, int]] = []

    def add_state(self, trial: Trial, node: Node, state: SubBenchmarkState) -> None:
        row: dict[tuple[str, str], Any] = {
            ("", "Benchmark"): trial.benchmark.get_name(),
            ("", "Device"): trial.device,
            ("", "Device Name"): self._device_names.get(trial.device),
        }
        for axis, value in trial.point:
            if axis.pow2:
                row["exponent", f"{axis.name} (pow2)"] = axis.label(value)
            row["axis", axis.name] = value
        row["", "Skipped"] = "Yes" if state.is_skipped else "No"
        for summary in state.summaries.values():
            if not summary.hide:
                suffix = _CSV_SUFFIXES.get(summary.hint or "", "")
                row[summary.tag, f"{summary.name}{suffix}"] = summary.value
        known = len(self._columns)
        self._columns |= dict.fromkeys(row)
        width = len(self._columns)
        self._lines.append((_csv_line(map(row.get, self._columns)), width))
        header, lines = "", self._lines[-1:]
        if width > known:
            self.destination.restart()
            header, lines = _csv_line(heading for _, heading in self._columns) + "\n", self._lines
        padded = (line + ',""' * (width - cells) + "\n" for line, cells in lines)
        self.destination.append(header + "".join(padded))


def _csv_line(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_defused, cells))
    return line.getvalue().removesuffix("\n")


def _defused(cell: Any) -> Any:
    """Spreadsheets run a cell that starts like a formula, even a quoted one."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
