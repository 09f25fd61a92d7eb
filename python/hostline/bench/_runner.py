"""Runs the registered benchmarks."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hostline._core import __version__

from . import _axes, _clocks, _document, _engine, _markdown, _options, _returned
from ._benchmark import registry
from ._errors import Interrupted, NotSaved, NVBenchRuntimeError, blamed_on
from ._files import GrowingFile, cannot_write, open_destination
from ._options import Option, Selection
from ._outputs import Csv, Json, JsonWithSamples, Output
from ._progress import Progress
from ._state import State
from ._text import emit
from ._trial import Trial
from .results import BenchmarkResult, SubBenchmarkResult

# How many samples the returned results keep in all. --jsonbin saves every one.
_MAX_SAMPLES_KEPT = 1 << 24


def run_all_benchmarks(argv: list[str] | None = None) -> BenchmarkResult:
    """Runs the registered benchmarks under NVBench's flags, and returns the results.

    Pass `sys.argv` as `argv` to take the flags from the command line. `--help` lists the flags, and
    `--help-axis` the syntax of `-a`. `-b NAME` selects a benchmark. A flag before the first `-b`
    applies to all benchmarks, and a later flag to the benchmark of the `-b` before it. Flags
    override a `Benchmark`'s settings, and a `State`'s setters override flags.

    **Errors**

    - A bad flag raises `NVBenchRuntimeError` before anything is measured.
    - If a state fails, the other states still run and the outputs are written. Then
      `NVBenchRuntimeError` is raised, and its `results` has the whole run.
    - If an output cannot be written, one line on stderr names it, and a file that was there before
      is put back. The other outputs are still written. Then `NVBenchRuntimeError` is raised, which
      ends a script with status 2.
    - Ctrl-C saves the finished states, and exits with status 130.

    The command `hostline bench` exits with 1 for a failed state. It exits with 2 for a bad flag, a
    bad path or a failed write.

    **When sampling stops.** A measurement takes at least `--min-samples` samples, and then goes on
    until its `--stopping-criterion` is met. `--timeout` ends it sooner, with a warning. A sample is
    discarded if the GPU ran below `--throttle-threshold` of its default clock rate. The criteria
    are these, with their flags' defaults in brackets:

    - `stdrel`, the default, stops when the samples add up to `--min-time` (0.5), and their noise is
      under `--max-noise` (0.5%) or has stopped changing.
    - `entropy` stops when their entropy has levelled off (`--max-angle` 0.048, `--min-r2` 0.36).
    - `sample-count` stops at `--target-samples` (100).

    `--md`, `--csv` and `--json` take a path, `stdout` or `stderr`. `--jsonbin PATH` adds every
    sample, as float32 files in the folders `PATH-bin` and `PATH-freqs-bin`. Files are replaced
    atomically after each state; past 200 states, Markdown's tables wait for the end of the run.

    An axis has up to 100,000 values, and a run 1,000,000 states. A measurement that reaches 2²³
    samples ends there, with a warning. The results keep up to 2²⁴ samples in all, and the `samples`
    of later states are `None`.
    """
    argv = [] if argv is None else argv
    if not isinstance(argv, list) or not all(isinstance(arg, str | os.PathLike) for arg in argv):
        raise TypeError(f"run_all_benchmarks: argv must be a list of strings, not {argv!r}")
    if registry.running:
        raise RuntimeError("run_all_benchmarks: benchmarks are already running")
    argv = [os.fspath(arg) for arg in argv] or registry.command_line
    registry.was_asked = True
    options = _options.parse(argv)
    if _answer_question(options, argv) or _clocks.adjust(options):
        return BenchmarkResult.empty()
    if not registry.benchmarks():
        raise RuntimeError("run_all_benchmarks: nothing is registered; call register(fn) first")
    selections = _options.select(options, registry.benchmarks())
    _options.check_size(selections)
    run = _Run(selections, _open_outputs(options))
    registry.running = True
    try:
        run.execute(argv)
    except KeyboardInterrupt:
        print(f"Interrupted after {run.done} of {run.total} states.", file=sys.stderr)
        raise Interrupted(run.results) from None
    finally:
        registry.running = False
    error: NVBenchRuntimeError
    if run.unsaved:
        error = NotSaved(run.unsaved[0])
    elif run.failures:
        error = NVBenchRuntimeError(
            f"{run.failures} of {run.total} states failed. The first was {run.first_failure}"
        )
    else:
        return run.results
    error.results = run.results
    raise error


def _answer_question(options: Sequence[Option], argv: Sequence[str]) -> bool:
    """Prints the help or a listing, if a flag asks for that."""
    keys = {option.key for option in options}
    if "help" in keys:
        print(_options.help_text(), end="")
    elif "help-axis" in keys:
        print(_axes.HELP, end="")
    elif "version" in keys:
        print(f"hostline {__version__}")
    elif "jsonlist-devices" in keys:
        print(json.dumps({"devices": _engine.gpus()}, indent=2))
    elif keys & {"list", "jsonlist-benches"}:
        listed = [
            (_document.benchmark(s.benchmark, index, s.devices()), s.configurations())
            for index, s in enumerate(_options.select(options, registry.benchmarks()))
        ]
        if "list" in keys:
            devices = _markdown.list_devices(_engine.gpus())
            emit(devices + _markdown.list_benchmarks(listed), sys.stdout)
        else:
            root = {"meta": _document.meta(argv), "benchmarks": [node for node, _ in listed]}
            print(json.dumps(root, indent=2))
    else:
        return False
    return True


def _open_outputs(options: Sequence[Option]) -> dict[Output, str]:
    """Each with the name that the user gave it."""
    keys = {option.key for option in options}
    color = "color" in keys or os.environ.get("NVBENCH_COLOR") == "1"
    writers = {"csv": Csv, "json": Json, "jsonbin": JsonWithSamples}
    wanted = [option for option in options if option.key in ("markdown", *writers)]
    if "quiet" not in keys and all(option.value != "stdout" for option in wanted):
        wanted.append(Option("markdown", "stdout", "stdout"))
    outputs: dict[Output, str] = {}
    paths: dict[Path, Option] = {}
    for option in wanted:
        with blamed_on(option.typed):
            destination = open_destination(option.value, live=option.key == "markdown")
            if isinstance(destination, GrowingFile):
                if destination.path in paths:
                    raise ValueError(f"{paths[destination.path].typed} writes the same file")
                paths[destination.path] = option
            if option.key == "markdown":
                outputs[_markdown.Markdown(destination, color)] = option.value
            else:
                outputs[writers[option.key](destination)] = option.value
    return outputs


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Lets outputs be brought to a consistent state before Ctrl-C takes effect."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []
    signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if pressed:
        signal.raise_signal(signal.SIGINT)


class _Run:
    def __init__(self, selections: Sequence[Selection], outputs: dict[Output, str]) -> None:
        self.selections = selections
        self.outputs = outputs
        self.results = BenchmarkResult()
        self.total = sum(selection.states() for selection in selections)
        self.progress = Progress(self.total)
        self.done = self.failures = self.samples_kept = 0
        self.first_failure = self.title = ""
        self.unsaved: list[str] = []

    def tell(self, news: Callable[[Output], None]) -> None:
        """Passes `news` to every output, and gives up those that cannot be written."""
        for output in list(self.outputs):
            try:
                news(output)
            except OSError as error:
                self.unsaved.append(cannot_write(self.outputs.pop(output), error))
                with _ctrl_c_deferred(), contextlib.suppress(OSError):
                    output.destination.undo()
                with contextlib.suppress(OSError):
                    emit(f"hostline bench: {self.unsaved[-1]}\n", sys.stderr)

    def is_in_vain(self) -> bool:
        return bool(self.unsaved) and not self.outputs

    def execute(self, argv: Sequence[str]) -> None:
        devices = _engine.gpus() if any(s.devices() for s in self.selections) else []
        self.results._set_devices(devices)
        for output in self.outputs:
            output.begin_run({"meta": _document.meta(argv), "devices": devices, "benchmarks": []})
        interrupted = True
        try:
            for index, selection in enumerate(self.selections):
                if not self.is_in_vain():
                    self.run_benchmark(index, selection)
            interrupted = False
        finally:
            self.progress.clear()
            with _ctrl_c_deferred():
                self.tell(lambda output: output.end_run(interrupted))

    def run_benchmark(self, index: int, selection: Selection) -> None:
        benchmark = selection.benchmark
        axes, settings = benchmark._axes, benchmark._settings
        node = _document.benchmark(benchmark, index, selection.devices())
        result = SubBenchmarkResult(node)
        for output in self.outputs:
            output.begin_benchmark(node, result)
        try:
            for device in selection.devices() or (None,):
                for values in _axes.points(axes):
                    if self.is_in_vain():
                        return
                    point = list(zip(axes, values, strict=True))
                    trial = Trial(benchmark, device, point, settings, self.log)
                    self.run_state(trial)
                    with _ctrl_c_deferred():
                        self.save(trial, result)
        finally:
            # A copy, since the states of a namesake are added to it.
            returned = copy.copy(result)
            returned.states = list(result.states)
            self.results._add(returned)

    def run_state(self, trial: Trial) -> None:
        self.title = trial.title()
        self.log("Run", f"[{self.done + 1}/{self.total}] {self.title}")
        state = State(trial)
        try:
            _returned.refuse_unrun(
                _engine.call_on(trial.device, lambda: trial.benchmark._fn(state))
            )
        except Exception as error:
            self.fail(trial, error)
        else:
            if trial.skip_reason is not None:
                self.log("Skip", trial.skip_reason)
            elif trial.samples is None:
                self.log("Warn", "Nothing was measured: the function did not call state.exec.")
        finally:
            state._trial = None

    def fail(self, trial: Trial, error: Exception) -> None:
        reason = "".join(traceback.format_exception_only(error)).strip()
        frames = traceback.extract_tb(error.__traceback__)
        users = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
        trial.skip_reason = f"Unexpected error: {reason}"
        self.log("Fail", "".join([trial.skip_reason, "\n", *traceback.format_list(users)]))
        self.failures += 1
        self.first_failure = self.first_failure or f"{self.title}: {reason}"

    def save(self, trial: Trial, result: SubBenchmarkResult) -> None:
        node = _document.state(trial)
        state = result._add(node)
        self.samples_kept += len(trial.samples or ())
        if self.samples_kept <= _MAX_SAMPLES_KEPT:
            state.samples, state.frequencies = trial.samples, trial.frequencies
        self.done += 1
        self.tell(lambda output: output.add_state(trial, node, state))

    def log(self, level: str, text: str) -> None:
        self.progress.clear()
        self.tell(lambda output: output.log(level, text))
        self.progress.show(self.done, self.title)
