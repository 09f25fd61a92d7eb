"""`hostline bench`, `hostline compare` and `hostline plot`."""

from __future__ import annotations

import argparse
import functools
import gc
import importlib.util
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from hostline._exit import note_interrupt

from . import _compare, _options, _timing
from ._axes import parse_float64
from ._benchmark import registry
from ._errors import NotSaved, NVBenchRuntimeError
from ._runner import run_all_benchmarks
from ._text import emit, printable

_BAD_INPUT = 2
_INTERRUPTED = 130


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    # With no prefix for flags, all of them are left to NVBench's rules.
    bench = commands.add_parser(
        "bench", help="run the benchmarks in a file", add_help=False, prefix_chars="\0"
    )
    bench.add_argument("words", nargs=argparse.REMAINDER)
    bench.set_defaults(run=_bench)

    compare = commands.add_parser(
        "compare",
        help="compare two result files",
        description="Compares two JSON files of hostline or NVBench. Exits with 1 if a state is "
        "slower by more than both the threshold and the noise, or newly fails; "
        "with 2 on bad input.",
    )
    compare.add_argument("ref", metavar="REF", type=Path, help="the results before a change")
    compare.add_argument("new", metavar="NEW", type=Path, help="the results after it")
    compare.add_argument(
        "--threshold",
        metavar="PERCENT",
        type=_threshold,
        default=_compare.DEFAULT_THRESHOLD,
        help=f"the smallest change that counts ({_compare.DEFAULT_THRESHOLD:g})",
    )
    compare.add_argument(
        "--fail-on-missing",
        action="store_true",
        help="also exit with 1 if a state that REF timed is absent from NEW, or skipped there",
    )
    compare.set_defaults(run=functools.partial(_refusing_bad_input, "compare", _run_compare))

    plot = commands.add_parser("plot", help="draw time or throughput against an axis")
    plot.add_argument("result", metavar="RESULT", type=Path, help="a JSON result file")
    plot.add_argument(
        "-o", "--output", metavar="FILE", type=Path, required=True, help="a .png or .svg to write"
    )
    plot.add_argument("-x", metavar="AXIS", help="by default the numeric axis with most values")
    plot.add_argument(
        "-y",
        choices=("time", "items", "bytes"),
        default="time",
        help="time (the default), or items or bytes a second",
    )
    plot.add_argument(
        "-b", "--benchmark", metavar="NAME", action="append", default=[], help="repeatable"
    )
    plot.set_defaults(run=functools.partial(_refusing_bad_input, "plot", _run_plot))


def parse_threshold(text: str) -> float:
    if (percent := parse_float64(text.removesuffix("%"))) < 0:
        raise ValueError(f"{text} is negative")
    return percent


def _threshold(text: str) -> float:
    try:
        return parse_threshold(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _refusing_bad_input(
    command: str, run: Callable[[argparse.Namespace], int], arguments: argparse.Namespace
) -> int:
    # A pass of the collector over a large result would hold up Ctrl-C, and find nothing.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return run(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:  # Left uncaught, it would give status 1, which means a regression.
        cause = str(error) if isinstance(error, OSError | ValueError) else repr(error)
        print(f"hostline {command}: {printable(cause)}", file=sys.stderr)
        return _BAD_INPUT
    finally:
        if was_collecting:
            gc.enable()


def _bench(arguments: argparse.Namespace) -> int:
    argv: list[str] = arguments.words or ["--help"]
    try:
        options = _options.parse(argv)
        if not argv[0].startswith("-"):
            _execute(Path(argv[0]), argv)
            if not registry.was_asked and not registry.benchmarks():
                raise NVBenchRuntimeError(f"{argv[0]} registers nothing with hostline.bench")
        elif not any(option.key in _options.NEED_NO_BENCHMARK for option in options):
            raise NVBenchRuntimeError("name the file first: hostline bench FILE [options]")
        if not registry.was_asked:
            run_all_benchmarks(argv)
    except KeyboardInterrupt:
        note_interrupt()
        return _INTERRUPTED
    except NotSaved:
        return _BAD_INPUT
    except NVBenchRuntimeError as error:
        print(f"hostline bench: {error}", file=sys.stderr)
        return _BAD_INPUT if error.results is None else 1
    return 0


def _execute(script: Path, argv: list[str]) -> None:
    """As `python FILE` would, so that benchmarks registered under `__main__` are found too."""
    if not script.is_file():
        raise NVBenchRuntimeError(f"{script} is not a file")
    sys.argv = argv
    sys.path.insert(0, str(script.resolve().parent))
    registry.command_line = argv
    runpy.run_path(str(script), run_name="__main__")


def _run_compare(arguments: argparse.Namespace) -> int:
    rows = _compare.compare(arguments.ref, arguments.new, arguments.threshold)
    emit(f"{rows}\n", sys.stdout)
    if rows.regressions or (arguments.fail_on_missing and rows.missing):
        return 1
    if all(row.status == "NO DATA" for row in rows):
        raise ValueError("the files have no timed state in common")
    return 0


def _run_plot(arguments: argparse.Namespace) -> int:
    result = _timing.read(arguments.result)
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("it needs matplotlib: pip install 'hostline[plot]'")
    from ._plot import plot

    plot(result, arguments.output, arguments.benchmark, arguments.x, arguments.y)
    return 0
