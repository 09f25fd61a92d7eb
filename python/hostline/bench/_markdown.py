"""The Markdown output, and the listing of `--list`."""

from __future__ import annotations

from collections.abc import Sequence

from ._files import Destination, GrowingFile
from ._outputs import Output
from ._reading import Node
from ._text import Row, axis_cells, colored, escaped, figure, lay_out, markdown, printable
from ._trial import Trial
from .results import SubBenchmarkResult, SubBenchmarkState

_LEVEL_COLORS = {"Pass": "green", "Warn": "yellow", "Skip": "blue", "Fail": "red"}

# Tables have to be laid out afresh for every new row. Past this many they wait for the run's end,
# and until then the log alone has the times.
_MAX_ROWS_REDRAWN = 200
# Past this many, they would hold up Ctrl-C.
_MAX_ROWS_AFTER_INTERRUPT = 5000


class Markdown(Output):
    """The devices, the log, then a table for each benchmark and device."""

    def __init__(self, destination: Destination, color: bool) -> None:
        super().__init__(destination)
        self._is_file = isinstance(destination, GrowingFile)
        self._color = color and not self._is_file
        # Each benchmark's name, and its rows by device.
        self._benchmarks: list[tuple[str, dict[int | None, list[Row]]]] = []
        self._unsaved: list[str] = []
        self._rows = 0

    def begin_run(self, root: Node) -> None:
        self._device_names = {device["id"]: device["name"] for device in root["devices"]}
        self._unsaved.append(list_devices(root["devices"]) + "# Log\n\n```\n")

    def begin_benchmark(self, node: Node, result: SubBenchmarkResult) -> None:
        devices: list[int | None] = [*result.devices] or [None]
        self._benchmarks.append((result.name, {device: [] for device in devices}))

    def log(self, level: str, text: str) -> None:
        label = f"{level}:".ljust(5)
        if self._color and level in _LEVEL_COLORS:
            label = colored(label, _LEVEL_COLORS[level])
        # Indented lines cannot close the fence that they stand in.
        lines = "\n      ".join(map(printable, text.splitlines()))
        self._unsaved.append(f"{label} {lines}\n")
        if not self._is_file:
            self._save(with_tables=False)

    def add_state(self, trial: Trial, node: Node, state: SubBenchmarkState) -> None:
        self._rows += 1
        if not state.is_skipped:
            self._benchmarks[-1][1][trial.device].append(escaped(_row(state)))
        if self._is_file:
            self._save(with_tables=self._rows <= _MAX_ROWS_REDRAWN)

    def end_run(self, interrupted: bool) -> None:
        if self._rows or not self._is_file:
            self._save(with_tables=not interrupted or self._rows <= _MAX_ROWS_AFTER_INTERRUPT)
        super().end_run(interrupted)

    def _save(self, with_tables: bool) -> None:
        text, self._unsaved = "".join(self._unsaved), []
        self.destination.append(text, "```\n" + (self._tables() if with_tables else ""))

    def _tables(self) -> str:
        parts = ["\n# Benchmark Results\n"]
        for name, rows_by_device in self._benchmarks:
            parts.append(f"\n## {markdown(name)}\n")
            for device, rows in rows_by_device.items():
                if device is not None:
                    parts.append(f"\n### [{device}] {self._device_names[device]}\n")
                parts.append("\n" + (lay_out(rows) if any(rows) else "No data -- check log.\n"))
        return "".join(parts)


def _row(state: SubBenchmarkState) -> dict[tuple[str, str], str]:
    shown = (summary for summary in state.summaries.values() if not summary.hide)
    return axis_cells(state) | {(s.tag, str(s.name)): figure(s.value, s.hint) for s in shown}


def list_devices(devices: Sequence[Node]) -> str:
    sections = [
        f"## [{d['id']}] `{d['name']}`\n"
        f"* SM Version: {d['sm_version']}\n"
        f"* Number of SMs: {d['number_of_sms']}\n"
        f"* SM Default Clock Rate: {d['sm_default_clock_rate'] // 10**6} MHz\n"
        f"* Global Memory: {d['global_memory_size'] >> 20} MiB\n"
        f"* Global Memory Bus Peak: {d['global_memory_bus_bandwidth'] // 10**9} GB/sec "
        f"({d['global_memory_bus_width']}-bit DDR "
        f"@{d['global_memory_bus_peak_clock_rate'] // 10**6}MHz)\n"
        f"* Max Shared Memory: {d['shared_memory_per_sm'] >> 10} KiB/SM, "
        f"{d['shared_memory_per_block'] >> 10} KiB/Block\n"
        f"* L2 Cache Size: {d['l2_cache_size'] >> 10} KiB\n"
        f"* Maximum Active Blocks: {d['max_blocks_per_sm']}/SM\n"
        f"* Maximum Active Threads: {d['max_threads_per_sm']}/SM, "
        f"{d['max_threads_per_block']}/Block\n"
        f"* Available Registers: {d['registers_per_sm']}/SM, {d['registers_per_block']}/Block\n"
        f"* ECC Enabled: {'Yes' if d['ecc_state'] else 'No'}\n\n"
        for d in devices
    ]
    return "# Devices\n\n" + ("".join(sections) or "No GPU is in use.\n\n")


def list_benchmarks(benchmarks: Sequence[tuple[Node, int]]) -> str:
    """Each is a node and its number of configurations."""
    lines = ["# Benchmarks"]
    for node, count in benchmarks:
        lines.append(f"\n## [{node['index']}] {markdown(node['name'])} ({count} configurations)")
        if node["axes"]:
            lines.append("\n### Axes\n")
        for axis in node["axes"]:
            flags = f" [{axis['flags']}]" if axis["flags"] else ""
            lines.append(f"* {markdown(axis['name'])} : {axis['type']}{flags}")
            for value in axis["values"]:
                note = f" ({value['description']})" if value["description"] else ""
                lines.append(f"  * {markdown(value['input_string'])}{note}")
    return "\n".join(lines) + "\n"
