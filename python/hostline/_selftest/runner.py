"""Starts a process for each check, and reports on it. This process opens no GPU."""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hostline import _info
from hostline.bench._files import Destination, open_destination

from . import child
from .checks import CHECKS
from .target import Figures

FORMAT = 1
# Beyond its own limit, a process gets this long to start, and to print its stacks.
GRACE = 5.0
OUTPUT_LINES = 80


@dataclasses.dataclass
class Result:
    name: str
    seconds: float
    status: str = "failed"
    note: str = ""
    figures: Figures = dataclasses.field(default_factory=dict)
    output: str = ""
    device: dict[str, str] | None = None


def _wait(command: list[str], log: Path, limit: float) -> int | None:
    """The exit status, or None past the limit. Nothing that the command started is left."""
    # The child imports this very package, wherever it was found.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=log.parent,
            env=env,
            start_new_session=True,
        )
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # Not waited for: a process that is stuck in the driver may outlast the signal.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_check(name: str, uri: str, timeout: float) -> Result:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log, outcome = Path(folder, "log"), Path(folder, "outcome.json")
        command = [sys.executable, "-m", child.__name__, name, uri, str(timeout), str(outcome)]
        status = _wait(command, log, timeout + GRACE)
        fields = json.loads(outcome.read_bytes() or "{}") if outcome.exists() else {}
        output = log.read_text(errors="backslashreplace")
    result = Result(name, round(time.monotonic() - start, 2), **fields)
    if status != 0 and not (fields and result.status == "failed"):
        if status is None or (status == 1 and "Timeout (" in output):
            ending = f"did not end within {timeout:g} s"
        elif status < 0:
            ending = f"died: {signal.strsignal(-status)}"
        else:
            ending = f"ended with status {status}"
        result.status = "failed"
        result.note = f"{'after the check, ' * bool(fields)}the process {ending}"
    result.output = "\n".join(output.splitlines()[-OUTPUT_LINES:])
    return result


def _print(result: Result) -> None:
    figures = ", ".join(f"{name} {value:.4g}" for name, value in result.figures.items())
    status = "FAILED" if result.status == "failed" else result.status
    line = f"{status:<8}{result.name:<22}{result.seconds:5.1f} s  {result.note or figures}"
    print(line.rstrip(), flush=True)
    if result.status == "failed" and result.output and result.name != child.OPEN:
        print(textwrap.indent(result.output, " " * 8), flush=True)


def _json(facts: dict[str, str], results: list[Result], complete: bool) -> str:
    checks: list[dict[str, Any]] = [dataclasses.asdict(result) for result in results]
    devices = [check.pop("device") for check in checks]
    report = {"format": FORMAT, "facts": facts, "device": devices[0]}
    return json.dumps(report | {"checks": checks, "complete": complete}, indent=1) + "\n"


def _chosen(arguments: argparse.Namespace) -> list[str]:
    if not 0 < arguments.timeout <= 3600:
        arguments.error(f"--timeout is {arguments.timeout}; give more than 0 and up to 3600 s")
    groups = {name: name.partition(".")[0] for name in CHECKS}
    if unknown := set(arguments.checks) - {*groups, *groups.values()}:
        arguments.error(f"there is no check {min(unknown)!r}; choose from {', '.join(CHECKS)}")
    wanted = set(arguments.checks or CHECKS)
    return [name for name, group in groups.items() if {name, group} & wanted]


def _results(names: list[str], arguments: argparse.Namespace) -> Iterator[Result]:
    yield (opened := run_check(child.OPEN, arguments.device or "", arguments.timeout))
    for name in names:
        if opened.device is None:
            return
        if opened.device["kind"] != "cpu" or not CHECKS[name].needs_gpu:
            yield run_check(name, opened.device["uri"], arguments.timeout)
        elif arguments.checks:
            yield Result(name, 0, "skipped", "it needs a GPU")


def _report(names: list[str], arguments: argparse.Namespace, file: Destination | None) -> int:
    facts, results = _info.print_facts(), list[Result]()
    print(flush=True)

    def save(complete: bool) -> None:
        if file:
            file.restart()
            file.append(_json(facts, results, complete))

    for result in _results(names, arguments):
        results.append(result)
        _print(result)
        save(complete=False)
    save(complete=True)
    counts = Counter(result.status for result in results)
    summary = ", ".join(f"{counts[status]} {status}" for status in ("ok", "failed", "skipped"))
    print(f"\n{summary} in {sum(result.seconds for result in results):.0f} s")
    return int(counts["failed"] > 0)


def main(arguments: argparse.Namespace) -> int:
    names = _chosen(arguments)
    try:
        if not arguments.json:
            return _report(names, arguments, None)
        with contextlib.closing(open_destination(arguments.json)) as file:
            return _report(names, arguments, file)
    except OSError as error:
        print(
            f"hostline selftest: cannot write {arguments.json or 'a temporary file'}: {error}",
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt:
        return 130
