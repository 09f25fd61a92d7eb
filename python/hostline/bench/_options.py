"""NVBench's command line, turned into a plan for a run."""

from __future__ import annotations

import argparse
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from . import _axes, _engine
from ._axes import parse_float64, parse_int64
from ._benchmark import Benchmark
from ._errors import NVBenchRuntimeError, blamed_on
from ._settings import CRITERIA


class Option(NamedTuple):
    """One flag, as `key`, and as the user typed it."""

    key: str
    value: str
    typed: str


def percent(text: str) -> float:
    return parse_float64(text.removesuffix("%")) / 100


# Flags that set the field of `Settings` with the same name.
_SETTINGS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "min-samples": (parse_int64, "N", "least number of samples to take (10)"),
    "timeout": (parse_float64, "S", "wall time allowed for each measurement (15)"),
    "skip-time": (parse_float64, "S", "skip states whose warm-up is quicker (off)"),
    "cold-warmup-runs": (parse_int64, "N", "launches before the samples (1)"),
    "cold-max-warmup-walltime": (
        parse_float64,
        "S",
        "wall time allowed for the warm-up (no limit)",
    ),
    "throttle-threshold": (percent, "PERCENT", "discard samples under this SM clock (75)"),
    "throttle-recovery-delay": (parse_float64, "S", "pause after such a sample (0.05)"),
    "batch-target-time": (parse_float64, "S", "GPU time of the batch measurement (0.5)"),
    "min-time": (parse_float64, "S", "stdrel: time that the samples must add up to (0.5)"),
    "max-noise": (percent, "PERCENT", "stdrel: noise to get under (0.5)"),
    "max-angle": (parse_float64, "DEGREES", "entropy: slope to get under (0.048)"),
    "min-r2": (parse_float64, "R2", "entropy: fit that the slope needs (0.36)"),
    "target-samples": (parse_int64, "N", "sample-count: samples to take (100)"),
}
_PARAMETERS = {name for names in CRITERIA.values() for name in names}
_SWITCHES = {
    "no-batch": ("batch", False),
    "profile": ("run_once", True),
    "disable-blocking-kernel": ("disable_blocking_kernel", True),
}

# Names, the key first; the name of the value, if there is one; help.
_SCOPED = [
    ("--axis -a", "NAME=VALUES", "replace the values of an axis; see --help-axis"),
    ("--devices --device -d", "IDS", "all (the default), 0, [0,2] or [0:3]"),
    ("--stopping-criterion", "NAME", "stdrel (the default), entropy or sample-count"),
    *((f"--{key}", metavar, text) for key, (_, metavar, text) in _SETTINGS.items()),
    ("--no-batch", None, "leave out the batch measurement"),
    ("--profile --run-once", None, "one sample, between the profiler's start and stop"),
    ("--disable-blocking-kernel", None, "let the stream run while the launcher queues work"),
]
_UNSCOPED = [
    ("--benchmark -b", "NAME", "run this benchmark, by name or index; repeatable"),
    ("--markdown --md", "PATH", "write Markdown to a file, stdout or stderr"),
    ("--csv", "PATH", "write CSV"),
    ("--json", "PATH", "write JSON"),
    ("--jsonbin", "PATH", "write JSON, and every sample in folders beside it"),
    ("--quiet -q", None, "print no Markdown"),
    ("--color", None, "color the log, as NVBENCH_COLOR=1 does"),
    ("--list -l", None, "list the devices and benchmarks"),
    ("--jsonlist-benches", None, "list the benchmarks as JSON"),
    ("--jsonlist-devices", None, "list the devices as JSON"),
    ("--persistence-mode --pm", "0|1", "set the devices' persistence mode; needs root"),
    ("--lock-gpu-clocks --lgc", "RATE", "lock their clocks to base or max, or reset; needs root"),
    ("--help -h", None, "print this"),
    ("--help-axis --help-axes", None, "print the syntax of -a"),
    ("--version", None, "print the version"),
]
NEED_NO_BENCHMARK = (
    *("help", "help-axis", "version", "list", "jsonlist-devices"),
    *("persistence-mode", "lock-gpu-clocks"),
)
_SCOPED_KEYS = {names.split()[0][2:] for names, _, _ in _SCOPED}


class _Record(argparse.Action):
    """Keeps the order of the flags, on which their scope depends."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        text = "" if self.nargs == 0 else value
        namespace.options.append(Option(self.option_strings[0][2:], text, f"{flag} {text}".strip()))


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            "hostline bench", "%(prog)s FILE [options]", add_help=False, allow_abbrev=False
        )
        scope = "options for the preceding -b, or for all benchmarks before the first -b"
        for title, flags in (("options", _UNSCOPED), (scope, _SCOPED)):
            group = self.add_argument_group(title)
            for names, metavar, text in flags:
                nargs = None if metavar else 0
                group.add_argument(
                    *names.split(), action=_Record, nargs=nargs, metavar=metavar, help=text
                )

    def error(self, message: str) -> NoReturn:
        raise NVBenchRuntimeError(f"{message}; see --help")


def help_text() -> str:
    return _Parser().format_help()


def parse(argv: Sequence[str]) -> list[Option]:
    """The flags of `argv`, which may start with the program's name."""
    flags = argv[1:] if argv and (argv[0] in ("-", "-c") or argv[0][:1] != "-") else argv
    options: list[Option] = []
    _Parser().parse_args(flags, argparse.Namespace(options=options))
    return options


@dataclass
class Selection:
    """A benchmark with the flags applied to a copy of it."""

    benchmark: Benchmark
    chosen_devices: list[int] | None = None

    def devices(self) -> list[int]:
        if self.benchmark._settings.is_cpu_only:
            return []
        return parse_devices("all") if self.chosen_devices is None else self.chosen_devices

    def configurations(self) -> int:
        return math.prod(len(axis.values) for axis in self.benchmark._axes)

    def states(self) -> int:
        return self.configurations() * max(len(self.devices()), 1)


def select(options: Sequence[Option], registered: Sequence[Benchmark]) -> list[Selection]:
    """What `options` ask to run."""
    shared: list[Option] = []
    scopes: list[tuple[Benchmark, list[Option]]] = []
    for option in options:
        if option.key == "benchmark":
            with blamed_on(option.typed):
                scopes.append((_find(option.value, registered), []))
        elif option.key in _SCOPED_KEYS:
            (scopes[-1][1] if scopes else shared).append(option)
    selections = []
    for benchmark, own in scopes or [(benchmark, []) for benchmark in registered]:
        selection = Selection(copy.copy(benchmark))
        _apply_scope(selection, shared)
        _apply_scope(selection, own)
        selections.append(selection)
    return selections


def check_size(selections: Sequence[Selection]) -> None:
    """Refuses a run with an empty axis, or with too many states."""
    total = 0
    for selection in selections:
        name, axes = selection.benchmark._name, selection.benchmark._axes
        total += selection.states()
        if empty := [axis.name for axis in axes if not axis.values]:
            raise NVBenchRuntimeError(
                f"benchmark {name!r}: axis {empty[0]!r} has no values; give some with -a"
            )
        if total > _axes.MAX_STATES:
            sizes = " x ".join(f"{axis.name} ({len(axis.values):,})" for axis in axes)
            raise NVBenchRuntimeError(
                f"benchmark {name!r}: with the axes {sizes} the run has {total:,} states, and the "
                f"limit is {_axes.MAX_STATES:,}; narrow them with -a"
            )


def parse_devices(text: str) -> list[int]:
    present = [gpu["id"] for gpu in _engine.gpus()]
    if text.strip() == "all":
        return present
    chosen = [int(index) for index in _axes.parse_values(text, "int64")]
    if missing := [index for index in chosen if index not in present]:
        raise ValueError(f"there is no GPU {missing[0]}; the GPUs are: {present or 'none'}")
    return list(dict.fromkeys(chosen))


def _find(name: str, registered: Sequence[Benchmark]) -> Benchmark:
    for benchmark in registered:
        if benchmark._name == name:
            return benchmark
    if name.isdecimal() and int(name) < len(registered):
        return registered[int(name)]
    known = ", ".join(f"[{index}] {benchmark._name}" for index, benchmark in enumerate(registered))
    raise ValueError(f"there is no such benchmark; choose from {known}")


def _apply_scope(selection: Selection, options: Sequence[Option]) -> None:
    settled_by = None
    for option in options:
        with blamed_on(f"{option.typed} (benchmark {selection.benchmark._name!r})"):
            if option.key == "stopping-criterion" and settled_by:
                raise ValueError(
                    f"choosing a criterion here would undo {settled_by}; choose it once, before "
                    "any of its parameters"
                )
            _apply(selection, option.key, option.value)
        if option.key == "stopping-criterion" or option.key in _PARAMETERS:
            settled_by = option.typed


def _apply(selection: Selection, key: str, value: str) -> None:
    benchmark = selection.benchmark
    if key == "axis":
        benchmark._axes = tuple(_axes.override(benchmark._axes, value))
    elif key == "devices":
        selection.chosen_devices = parse_devices(value)
    elif key == "stopping-criterion":
        benchmark.set_stopping_criterion(value)
    elif key in _SWITCHES:
        benchmark._set(*_SWITCHES[key])
    elif key in _PARAMETERS:
        benchmark._set_parameter(key, _SETTINGS[key][0](value))
    else:
        benchmark._set(key.replace("-", "_"), _SETTINGS[key][0](value))
