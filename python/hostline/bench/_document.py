"""The nodes of NVBench's JSON file."""

from __future__ import annotations

from collections.abc import Sequence

from hostline._core import __version__

from ._axes import Axis, Value
from ._benchmark import Benchmark
from ._reading import HOSTLINE_FORMAT, NVBENCH_FORMAT, Node
from ._settings import Settings
from ._trial import Trial
from .results import BenchmarkResultSummary

_TYPE_NAMES = {int: "int64", float: "float64", str: "string"}
_RECORDED_SETTINGS = (
    "min_samples",
    "cold_warmup_runs",
    "cold_max_warmup_walltime",
    "batch_target_time",
    "skip_time",
    "timeout",
)


def meta(argv: Sequence[str]) -> Node:
    def version(major: int, minor: int) -> Node:
        return {"major": major, "minor": minor, "patch": 0, "string": f"{major}.{minor}.0"}

    source = {
        "git_branch": "",
        "git_sha": "",
        "git_version": f"hostline-{__version__}",
        "git_is_dirty": False,
    }
    return {
        "argv": list(argv),
        "version": {
            "json": version(NVBENCH_FORMAT, 0),
            # The version of NVBench whose files these follow.
            "nvbench": version(0, 1) | source,
            "hostline": {"format": HOSTLINE_FORMAT, "string": __version__},
        },
    }


def benchmark(benchmark: Benchmark, index: int, devices: Sequence[int]) -> Node:
    """With no states yet. They come last, so that a file can grow at its end."""
    return {
        "name": benchmark._name,
        "index": index,
        **_settings(benchmark._settings),
        "devices": list(devices),
        "axes": [_axis(axis) for axis in benchmark._axes],
        "states": [],
    }


def state(trial: Trial) -> Node:
    node = {
        "name": trial.name(),
        **_settings(trial.settings),
        "device": trial.device,
        "type_config_index": 0,
        "axis_values": [_triple(axis.name, value) for axis, value in trial.point],
        "summaries": [summary(entry) for entry in trial.summaries.values()],
        "is_skipped": trial.skip_reason is not None,
    }
    if trial.skip_reason is not None:
        node["skip_reason"] = trial.skip_reason
    return node


def summary(entry: BenchmarkResultSummary) -> Node:
    labels = {key: getattr(entry, key) for key in ("tag", "name", "description", "hint", "hide")}
    data = [_triple(name, value) for name, value in entry.data.items()]
    return {key: text for key, text in labels.items() if text is not None} | {"data": data}


def _settings(settings: Settings) -> Node:
    return {name: getattr(settings, name) for name in _RECORDED_SETTINGS}


def _axis(axis: Axis) -> Node:
    values = [
        {"input_string": axis.input_string(v), "description": axis.description(v), "value": v}
        for v in axis.values
    ]
    flags = "pow2" if axis.pow2 else ""
    return {"name": axis.name, "type": axis.type, "flags": flags, "values": values}


def _triple(name: str, value: Value) -> Node:
    text = repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return {"name": name, "type": _TYPE_NAMES[type(value)], "value": text}
