"""The results of a run, from `run_all_benchmarks` or from a JSON file of hostline or NVBench.

The classes are those of `cuda.bench.results`. All of them can be copied and pickled.

A `BenchmarkResult` maps each benchmark's name to a `SubBenchmarkResult`, which is a sequence of
states. A state's figures are its *summaries*, and each summary has a *tag* that names it:

    state = BenchmarkResult.from_json("run.json")["my_benchmark"][0]
    seconds = state.summaries["nv/cold/time/gpu/mean"].value

A file may have up to 2 GiB, which is about 300,000 states. Its format is version 1.0.0 of NVBench's
JSON. hostline adds `meta.version.hostline.format`, which is 1, and these summaries:

| Tag under `hostline/` | Meaning |
|---|---|
| `{cold,cpu_only}/time/{cpu,gpu}/median/{low,high}` | The 95% interval of the median |
| `cpu_only/time/cpu/p10` | The tenth percentile, or the fifth quickest sample if that is slower |
| `cpu_only/host/reference/{min,median}` | The time of a fixed task, which shows the host's speed |
| `cpu_only/host/wait` | The share of the time spent waiting for a core |
| `cold/throttled` | The share of samples that were kept although the GPU was throttled |
| `measure/method` | The `method` of the pytest fixture, whose GPU times are under the `cold` tags |
| `measure/warnings` | The warnings of the pytest fixture's measurement |
"""

from __future__ import annotations

import functools
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

from . import _reading
from ._aliases import with_keywords
from ._axes import float_labels
from ._reading import Node, items, optional, required, typed_value

__all__ = [
    "BenchmarkResult",
    "BenchmarkResultDevice",
    "BenchmarkResultSummary",
    "SubBenchmarkResult",
    "SubBenchmarkState",
]

_T = TypeVar("_T")
_Folder = str | os.PathLike[str]

# For the times and the clock rates: how the tag of their file's summary starts, and how it ends.
_SAMPLE_TAGS = (("nv/json/bin:", "sample_times"), ("nv/json/freqs-bin:", "sample_freqs"))


@dataclass(frozen=True)
class BenchmarkResultDevice:
    """A GPU that the run used. `data` is its whole entry in the JSON file."""

    id: int
    name: str
    data: dict[str, Any]


@dataclass(frozen=True, slots=True)
class BenchmarkResultSummary:
    """One figure of a state, such as its mean GPU time.

    Times are in seconds. A figure that tables show in percent is a fraction here.
    """

    tag: str
    name: str | None
    hint: str | None
    hide: str | None
    description: str | None
    data: dict[str, Any]

    @property
    def value(self) -> Any:
        """The figure itself."""
        return self.data.get("value")

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def get(self, key: str, default: Any = None) -> Any:
        """Returns `data[key]`, or `default` if there is no such entry."""
        return self.data.get(key, default)


def _parse_summary(node: Node) -> BenchmarkResultSummary:
    tag = required(node, "tag", str)
    labels = {key: optional(node, key, str) for key in ("name", "hint", "description")}
    data = {
        required(triple, "name", str): typed_value(triple, f"the summary {tag!r}")
        for triple in items(node, "data", dict)
    }
    return BenchmarkResultSummary(tag, data=data, hide=node.get("hide"), **labels)


def _exact(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _spellings(axis: Node) -> dict[str, str]:
    """How each value of an axis is typed after `-a`, by the value as text."""
    entries = [entry for entry in items(axis, "values", dict) if "value" in entry]
    spellings = {str(e["value"]): required(e, "input_string", str) for e in entries}
    if len(set(spellings.values())) < len(spellings) and axis.get("type") == "float64":
        labels = float_labels([float(text) for text in spellings])
        return {text: labels[float(text)] for text in spellings}
    return spellings


class SubBenchmarkState:
    """The results of one state of a benchmark.

    You normally get one by indexing a `SubBenchmarkResult`. To build one yourself, pass the state's
    part of the JSON file as `node`, and the names of its power-of-two axes as `powers_of_two`.
    NVBench's arguments work too: `(state, axes_names, axes_values, json_dir)`.
    """

    @with_keywords(state="node", axes_names="powers_of_two")
    def __init__(
        self,
        node: Node,
        powers_of_two: set[str] | Mapping[str, str],
        axes_values: Mapping[str, Mapping[str, str]] | None = None,
        json_dir: _Folder | None = None,
    ) -> None:
        self.state_name = required(node, "name", str)
        self.device = optional(node, "device", int)
        self.type_config_index = optional(node, "type_config_index", int)
        self.axis_values: list[Node] = items(node, "axis_values", dict)
        self.is_skipped = bool(optional(node, "is_skipped", int))
        self.skip_reason = optional(node, "skip_reason", str)
        self.summaries = {s.tag: s for s in map(_parse_summary, items(node, "summaries", dict))}
        """The state's figures, by their tags."""
        self.parameters: dict[str, Any] = {}
        """The value of each axis, by the axis's name."""
        self.point: dict[str, str] = {}
        """The value of each axis as text, as it would be typed after `-a`."""
        if not isinstance(powers_of_two, Mapping):
            powers_of_two = {name: f"{name}[pow2]" for name in powers_of_two}
        for triple in self.axis_values:
            name = required(triple, "name", str)
            self._add_axis(triple, powers_of_two.get(name, name), (axes_values or {}).get(name, {}))
        self.samples: array[float] | None = None
        """The time of each sample in seconds, or `None` if the samples were not kept."""
        self.frequencies: array[float] | None = None
        """The GPU's clock rate in each sample, or `None` if the rates were not kept."""
        if json_dir is not None:
            self._load_samples(Path(json_dir))

    def _add_axis(self, triple: Node, key: str, spellings: Mapping[str, str]) -> None:
        name = triple["name"]
        if "value" not in triple:
            self.parameters[name] = self.point[key] = optional(triple, "input_string", str) or ""
            return
        value = typed_value({"type": "string"} | triple, f"the axis {name!r}")
        self.parameters[name] = value
        is_power = key.endswith("[pow2]") and key != name and isinstance(value, int)
        unlisted = str(int(value or 0).bit_length() - 1) if is_power else _exact(value)
        self.point[key] = spellings.get(str(triple["value"]), spellings.get(str(value), unlisted))

    def __repr__(self) -> str:
        return f"<SubBenchmarkState {self.state_name!r}>"

    @functools.cached_property
    def bw(self) -> float | None:
        """The share of the GPU's peak memory bandwidth that was used."""
        return self._number("nv/cold/bw/global/utilization")

    @property
    def failed(self) -> bool:
        """Whether the state was skipped because of an error, and not by `State.skip`."""
        return self.is_skipped and str(self.skip_reason).startswith("Unexpected error")

    def name(self) -> str:
        """The axis values, as they would be typed after `-a`."""
        return " ".join(f"{key}={value}" for key, value in self.point.items()) or self.state_name

    def center(self, estimator: Callable[[array[float]], _T]) -> _T | None:
        """Returns `estimator(samples)`, as in `center(np.median)`, or `None` with no samples."""
        return None if self.samples is None else estimator(self.samples)

    def center_with_frequencies(
        self, estimator: Callable[[array[float], array[float]], _T]
    ) -> _T | None:
        """Returns `estimator(samples, frequencies)`, or `None` if either was not kept."""
        if self.samples is None or self.frequencies is None:
            return None
        return estimator(self.samples, self.frequencies)

    def _number(self, tag: str) -> float | None:
        value = self.summaries[tag].value if tag in self.summaries else None
        # By way of text, an integer too large for a float becomes infinite.
        return float(str(value)) if isinstance(value, int | float) else None

    def _sample_files(self) -> list[Node | None]:
        """The name and size of the file of times, and of the file of clock rates."""

        def find(start: str, end: str) -> Node | None:
            tags = (f"{start}nv/{source}/{end}" for source in ("cold", "cpu_only"))
            hinted = (tag for tag, it in self.summaries.items() if it.hint == f"file/{end}")
            tag = next((tag for tag in (*tags, *hinted) if tag in self.summaries), None)
            return None if tag is None else self.summaries[tag].data

        return [find(*ends) for ends in _SAMPLE_TAGS]

    def _load_samples(self, folder: Path) -> None:
        times, rates = (
            None if data is None else _reading.read_samples(data, folder)
            for data in self._sample_files()
        )
        if times is not None and rates is not None and len(times) != len(rates):
            raise ValueError(
                f"the sample count ({len(times)}) of {self.state_name!r} is not its "
                f"frequency count ({len(rates)})"
            )
        self.samples, self.frequencies = times, rates


class SubBenchmarkResult(Sequence[SubBenchmarkState]):
    """The results of one benchmark, as a sequence of its states.

    You normally get one from a `BenchmarkResult`. To build one yourself, pass the benchmark's part
    of the JSON file as `node`, which NVBench calls `bench`. To read the samples too, pass that
    file's folder as `json_dir`.
    """

    @with_keywords(bench="node")
    def __init__(self, node: Node, json_dir: _Folder | None = None) -> None:
        self.name = required(node, "name", str)
        self.devices = items(node, "devices", int)
        self._is_cpu_only = "devices" in node and not self.devices
        self.axes: list[Node] = items(node, "axes", dict)
        self._spellings = {required(axis, "name", str): _spellings(axis) for axis in self.axes}
        self._powers_of_two = {axis["name"] for axis in self.axes if axis.get("flags") == "pow2"}
        self.states: list[SubBenchmarkState] = []
        for state in items({"states": node["states"]}, "states", dict):
            self._add(state, json_dir)

    def _add(self, node: Node, json_dir: _Folder | None = None) -> SubBenchmarkState:
        state = SubBenchmarkState(node, self._powers_of_two, self._spellings, json_dir)
        if self._is_cpu_only:
            state.device = None  # NVBench leaves it undefined.
        self.states.append(state)
        return state

    def __repr__(self) -> str:
        return f"<SubBenchmarkResult {self.name!r} of {len(self)} states>"

    def __len__(self) -> int:
        return len(self.states)

    @overload
    def __getitem__(self, index: int) -> SubBenchmarkState: ...
    @overload
    def __getitem__(self, index: slice) -> list[SubBenchmarkState]: ...
    def __getitem__(self, index: int | slice) -> SubBenchmarkState | list[SubBenchmarkState]:
        return self.states[index]

    def _by_name(self) -> Iterator[tuple[str, SubBenchmarkState]]:
        """The states, under names that all differ."""
        seen: Counter[str] = Counter()
        for state in self.states:
            name = state.name()
            if len(self.devices) > 1 and state.point:
                name = f"Device={state.device} {name}"
            seen[name] += 1
            yield name if seen[name] == 1 else f"{name} #{seen[name]}".strip(), state

    def centers(self, estimator: Callable[[array[float]], _T]) -> dict[str, _T | None]:
        """Returns a dict from each state's name to its `center(estimator)`.

        The names are unique. With several GPUs, each name starts with `Device=`. If a state was run
        a second time, its name ends in `#2`.
        """
        return {name: state.center(estimator) for name, state in self._by_name()}

    def centers_with_frequencies(
        self, estimator: Callable[[array[float], array[float]], _T]
    ) -> dict[str, _T | None]:
        """Does what `centers` does, with each state's `center_with_frequencies`."""
        return {name: state.center_with_frequencies(estimator) for name, state in self._by_name()}


class BenchmarkResult(Mapping[str, SubBenchmarkResult]):
    """A whole run: a mapping from the names of its benchmarks to their states."""

    def __init__(self, *, metadata: Any = None) -> None:
        self.metadata = metadata
        self.devices: dict[int, BenchmarkResultDevice] = {}
        self.subbenches: dict[str, SubBenchmarkResult] = {}

    @classmethod
    def empty(cls, *, metadata: Any = None) -> BenchmarkResult:
        """Returns a result with no benchmarks. `metadata` is any value that you want stored."""
        return cls(metadata=metadata)

    @classmethod
    def from_json(
        cls, json_path: str | os.PathLike[str], *, metadata: Any = None
    ) -> BenchmarkResult:
        """Reads a file of at most 2 GiB, written by `--json` or `--jsonbin`.

        Any other file raises `ValueError`. `--jsonbin` puts each state's samples in a file of their
        own. If that file is missing, the state's `samples` is `None`. If it has the wrong size,
        `ValueError` is raised.
        """
        result = cls(metadata=metadata)
        result._read(Path(json_path), with_samples=True)
        return result

    def _read(self, path: Path, with_samples: bool) -> None:
        root, folder = _reading.read_document(path), path.absolute().parent
        with _reading.blamed_on_file(path):
            self._parse(root, folder if with_samples else None)
            for state in () if with_samples else (s for b in self.values() for s in b):
                for data in filter(None, state._sample_files()):
                    _reading.check_own_samples(data, path)

    def _parse(self, root: Node, folder: Path | None = None) -> None:
        _reading.check_version(root)
        self._set_devices(items(root, "devices", dict))
        for node in items(root, "benchmarks", dict):
            self._add(SubBenchmarkResult(node, folder))

    def _set_devices(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            index = required(node, "id", int)
            self.devices[index] = BenchmarkResultDevice(index, required(node, "name", str), node)

    def _add(self, benchmark: SubBenchmarkResult) -> None:
        """A benchmark that was selected twice gets the states of both."""
        first = self.subbenches.setdefault(benchmark.name, benchmark)
        if first is not benchmark:
            first.states += benchmark.states
            first.devices = list(dict.fromkeys(first.devices + benchmark.devices))

    def __repr__(self) -> str:
        return f"<BenchmarkResult of {list(self)}>"

    def __len__(self) -> int:
        return len(self.subbenches)

    def __iter__(self) -> Iterator[str]:
        return iter(self.subbenches)

    def __getitem__(self, name: str) -> SubBenchmarkResult:
        return self.subbenches[name]

    def centers(self, estimator: Callable[[array[float]], _T]) -> dict[str, dict[str, _T | None]]:
        """Returns a dict from each benchmark's name to its `centers(estimator)`."""
        return {name: benchmark.centers(estimator) for name, benchmark in self.items()}

    def centers_with_frequencies(
        self, estimator: Callable[[array[float], array[float]], _T]
    ) -> dict[str, dict[str, _T | None]]:
        """Returns a dict from each benchmark's name to its `centers_with_frequencies`."""
        return {name: b.centers_with_frequencies(estimator) for name, b in self.items()}
