"""Checks and times hostline on a real GPU, in parts. It builds and downloads nothing.

    python tools/check_on_gpu.py                        # as many parts as fit in nine minutes
    python tools/check_on_gpu.py selftest calls
    python tools/check_on_gpu.py suite -- tests/calls   # what follows `--` goes to pytest
    tests/standin/run python tools/check_on_gpu.py --quick    # a rehearsal, with no GPU

The parts that tell most come first. Each has a time limit, so that a hang costs only that part. A
part that is left out or cut short for lack of time is no failure, and the summary names it.

It uses what `make gpu-kit` put in build/kit, or else the installed hostline. Output goes to the
terminal and to log.txt as it comes, and summary.txt has a line for each part that has ended.
"""

import argparse
import contextlib
import importlib.util
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).parents[1]
KIT = ROOT / "build/kit"
TOTAL = 540.0
# The seconds of the total that are kept for starting this program, and for its summary.
MARGIN = 3.0
# No part starts with fewer seconds than these left.
SHORTEST = 10.0
# The end of a part's time, in which an interrupted pytest prints its failures.
GRACE = 10.0


class Part(NamedTuple):
    command: str
    # Its time limit when all parts run, in seconds. A part that is asked for by name has none.
    limit: float = math.inf
    # Whether it is many tests, of which some may be left unrun at that limit.
    may_be_cut: bool = False


PYTEST = "{python} -m pytest -q -o pythonpath=tests -p no:cacheprovider --timeout 120"
# compute-sanitizer can make a launch wait for its kernel, so tests that hold a stream are left out.
SANITIZE = (
    "compute-sanitizer --kernel-name kns=hostline_co --error-exitcode 1 --report-api-errors no "
    f"--tool {{tool}} {PYTEST} tests/copies/test_gpu_copies.py tests/copies/test_selections.py "
    "tests/copies/test_conversions.py -k 'not waits_for_its_stream'"
)
# These compile transformers' `generate` with calls in it.
MODEL_TESTS = "tests/frameworks/test_torch_models.py tests/frameworks/test_torch_launches.py"
PARTS = {
    "selftest": Part("{python} -m hostline selftest --device cuda --json {out}/selftest.json", 120),
    "calls": Part("{python} benchmarks/calls_gpu.py", 90),
    "gpu-tests": Part(PYTEST + " {workers} -m gpu {pytest}", 120, may_be_cut=True),
    "decoding": Part("{python} examples/guided_decoding.py --random-weights --isolated", 90),
    "models": Part(PYTEST + " {workers} " + MODEL_TESTS + " {pytest}", 120, may_be_cut=True),
    "layouts": Part("{python} benchmarks/layout_gpu.py {quick}", 60),
    "transfers": Part("{python} benchmarks/transfers_gpu.py {quick}", 60),
    "steps": Part("{python} benchmarks/steps.py --device cuda {quick}", 45),
    "call-tests": Part(PYTEST + " {workers} tests/calls {pytest}", 90, may_be_cut=True),
    "host-layers": Part("{python} benchmarks/host_layers.py --device cuda {quick}", 180),
    "timelines": Part("{python} benchmarks/timelines_gpu.py {quick}", 45),
    "torch-calls": Part("{python} benchmarks/torch_callback.py --device cuda {quick}", 90),
    "compiled-layouts": Part("{python} benchmarks/layout_gpu.py --compile {quick}", 120),
    "layout-calls": Part(
        "{python} benchmarks/layout.py --device cuda --sections calls {quick}", 45
    ),
    "serve": Part("{python} examples/serve.py --random-weights --device cuda", 60),
    "harness": Part("{python} benchmarks/harness.py", 90),
    "allocator": Part("{python} benchmarks/allocator.py", 45),
    "cupti": Part("{python} benchmarks/counters_gpu.py", 45),
    "memcheck": Part(SANITIZE.replace("{tool}", "memcheck"), 240, may_be_cut=True),
    "racecheck": Part(SANITIZE.replace("{tool}", "racecheck"), 240, may_be_cut=True),
    "suite": Part(PYTEST + " {workers} {pytest}", may_be_cut=True),
}
GROUPS = {
    "copies": ["layouts", "transfers", "compiled-layouts", "layout-calls"],
    "sanitizer": ["memcheck", "racecheck"],
}


class Outcome(NamedTuple):
    status: int | None  # It is None if the command was stopped at its limit.
    output: str


def environment() -> dict[str, str]:
    paths = [str(KIT), os.environ.get("PYTHONPATH", "")]
    # JAX would take most of the GPU's memory from the other frameworks.
    defaults = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    ours = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    return defaults | os.environ | ours


def tell(text: str, file: TextIO) -> None:
    for destination in sys.stdout, file:
        print(text, end="", file=destination, flush=True)


def run(command: list[str], limit: float, log: TextIO) -> Outcome:
    """Runs a command for at most `limit` seconds, and leaves none of its processes behind."""
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    chunks, status = [], None

    def relay() -> None:
        assert process.stdout
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            chunks.append(chunk.decode(errors="replace"))
            tell(chunks[-1], log)

    (reader := threading.Thread(target=relay, daemon=True)).start()
    grace = min(GRACE, limit / 4)
    try:
        status = process.wait(limit - grace if math.isfinite(limit) else None)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        reader.join(1)
    return Outcome(status, "".join(chunks))


def run_part(part: Part, limit: float, time_left: float, log: TextIO) -> str:
    """Returns the part's line of the summary, which starts with FAILED if it has failed."""
    if time_left < SHORTEST:
        return "NOT RUN: no time left"
    command = shlex.split(part.command)
    try:
        status, output = run(command, min(limit, time_left), log)
    except FileNotFoundError:
        return f"FAILED: {command[0]} is not installed"
    if status is not None:
        return f"FAILED with status {status}" if status else "ok"
    # These are a benchmark's mark of a failure, and pytest's in its progress or its last line.
    if re.search(r"\bFAILED\b|^[.sxX]*[FE][.sxXFE]*( |$)|\b\d+ (failed|error)", output, re.M):
        return "FAILED, and was then cut short"
    if time_left < limit or (part.may_be_cut and re.search(r"\b\d+ passed", output)):
        return "CUT SHORT: nothing had failed"
    return f"FAILED: stopped at the limit of {limit:.0f} s"


def parse(argv: Sequence[str]) -> argparse.Namespace:
    table = "\n".join(f"  {name:<12}{' '.join(parts)}" for name, parts in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"parts: {' '.join(PARTS)}\ngroups:\n{table}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="parts or groups, run in the order given")
    add("--out", type=Path, default=ROOT / "build/gpu-results", help="the folder for results")
    add("--limit", type=float, help="seconds for each part, in place of its own limit")
    add("--total", type=float, default=TOTAL, help="seconds for all parts, or inf (%(default).0f)")
    # Spinning kernels of different processes share a GPU by time slices, so more would not help.
    add("--workers", type=int, default=min(3, os.cpu_count() or 1), help="for pytest-xdist")
    add("--quick", action="store_true", help="have the benchmarks use small arrays")
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:split])
    options.pytest = argv[split + 1 :]
    named = [part for name in options.parts for part in GROUPS.get(name, [name])]
    if unknown := [part for part in named if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {' '.join([*PARTS, *GROUPS])}")
    if named and options.limit is None:
        options.limit = math.inf
    options.parts = named or list(PARTS)
    return options


def main(argv: Sequence[str]) -> int:
    options = parse(argv)
    deadline = time.monotonic() + options.total - MARGIN
    sys.path.insert(0, str(KIT))
    fields = {
        "python": shlex.quote(sys.executable),
        "out": shlex.quote(str(options.out.resolve())),
        "workers": f"-n {options.workers}" if importlib.util.find_spec("xdist") else "",
        "pytest": shlex.join(options.pytest),
        "quick": "--quick" if options.quick else "",
    }
    options.out.mkdir(parents=True, exist_ok=True)
    summary, has_failed = options.out / "summary.txt", False
    summary.write_text("")
    with (options.out / "log.txt").open("w", encoding="utf-8") as log:
        # Without this, the suite would pass on the stand-in and the benchmarks on the CPU.
        if run([sys.executable, "-c", "import hostline; hostline.device('cuda')"], 60, log)[0] != 0:
            raise SystemExit("this needs hostline, and a GPU that it can use")
        for name in options.parts:
            part, start = PARTS[name], time.monotonic()
            part = part._replace(command=part.command.format(**fields))
            tell(f"\n== {name}: {part.command}\n", log)
            ending = run_part(part, options.limit or part.limit, deadline - start, log)
            has_failed |= ending.startswith("FAILED")
            with summary.open("a") as file:
                print(f"{name:<18}{time.monotonic() - start:4.0f} s  {ending}", file=file)
        tell(f"\n== summary\n{summary.read_text()}", log)
    return int(has_failed)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
