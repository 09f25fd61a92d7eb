"""Checks and times hostline on a real GPU, in parts. It builds and downloads nothing.

    python tools/check_on_gpu.py                        # every part, in order
    python tools/check_on_gpu.py selftest calls
    python tools/check_on_gpu.py suite -- tests/calls   # what follows `--` goes to pytest

It uses what `make gpu-kit` put in build/kit, or else the installed hostline. Output goes to the
terminal and to log.txt as it comes, and summary.txt has a line for each part that has ended.
"""

import argparse
import contextlib
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).parents[1]
KIT = ROOT / "build/kit"
LIMIT = 480.0
# The end of a part's time, in which an interrupted pytest prints its failures.
GRACE = 10.0

PYTEST = "{python} -m pytest -q -o pythonpath=tests -p no:cacheprovider --timeout 120"
# compute-sanitizer can make a launch wait for its kernel, so tests that hold a stream are left out.
SANITIZE = (
    "compute-sanitizer --kernel-name kns=hostline_co --error-exitcode 1 --report-api-errors no "
    f"--tool {{tool}} {PYTEST} tests/copies/test_gpu_copies.py tests/copies/test_selections.py "
    "tests/copies/test_conversions.py -k 'not waits_for_its_stream'"
)
# The self-test, the headline benchmarks, the other benchmarks, the suite, then NVIDIA's tools.
PARTS = {
    "selftest": "{python} -m hostline selftest --device cuda --json {out}/selftest.json",
    "calls": "{python} benchmarks/calls_gpu.py",
    "torch-calls": "{python} benchmarks/torch_callback.py --device cuda",
    "steps": "{python} benchmarks/steps.py --device cuda",
    "layouts": "{python} benchmarks/layout_gpu.py",
    "transfers": "{python} benchmarks/transfers_gpu.py",
    "decoding": "{python} examples/guided_decoding.py --random-weights --isolated",
    "serve": "{python} examples/serve.py --random-weights --device cuda",
    "timelines": "{python} benchmarks/timelines_gpu.py",
    "harness": "{python} benchmarks/harness.py",
    "allocator": "{python} benchmarks/allocator.py",
    "gpu-tests": PYTEST + " {workers} -m gpu {pytest}",
    "suite": PYTEST + " {workers} {pytest}",
    "cupti": "{python} benchmarks/counters_gpu.py",
    "memcheck": SANITIZE.replace("{tool}", "memcheck"),
    "racecheck": SANITIZE.replace("{tool}", "racecheck"),
}
GROUPS = {
    "all": [part for part in PARTS if part != "gpu-tests"],  # The suite includes those.
    "calls": ["calls", "torch-calls"],
    "copies": ["layouts", "transfers"],
    "sanitizer": ["memcheck", "racecheck"],
}


def environment() -> dict[str, str]:
    paths = [str(KIT), os.environ.get("PYTHONPATH", "")]
    # JAX would take most of the GPU's memory from the other frameworks.
    defaults = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    ours = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    return defaults | os.environ | ours


def tell(text: str, file: TextIO) -> None:
    for destination in sys.stdout, file:
        print(text, end="", file=destination, flush=True)


def run(command: list[str], limit: float, log: TextIO) -> str:
    """Gives "ok" or what went wrong, within the limit, and leaves no process behind."""
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except FileNotFoundError:
        return f"FAILED: {command[0]} is not installed"

    def relay() -> None:
        assert process.stdout
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            tell(chunk.decode(errors="replace"), log)

    (reader := threading.Thread(target=relay, daemon=True)).start()
    grace = min(GRACE, limit / 4)
    try:
        status = process.wait(limit - grace)
        return f"FAILED with status {status}" if status else "ok"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        return f"FAILED: stopped at the limit of {limit:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        reader.join(1)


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
    add("--limit", type=float, default=LIMIT, help="seconds for each part (%(default).0f)")
    add("--total", type=float, default=float("inf"), help="seconds for all parts together")
    add("--workers", type=int, default=min(8, os.cpu_count() or 1), help="for pytest-xdist")
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:split])
    options.pytest = argv[split + 1 :]
    options.parts = [part for name in options.parts or ["all"] for part in GROUPS.get(name, [name])]
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {' '.join([*PARTS, *GROUPS])}")
    return options


def main(argv: Sequence[str]) -> int:
    options, began = parse(argv), time.monotonic()
    sys.path.insert(0, str(KIT))
    fields = {
        "python": shlex.quote(sys.executable),
        "out": shlex.quote(str(options.out.resolve())),
        "workers": f"-n {options.workers}" if importlib.util.find_spec("xdist") else "",
        "pytest": shlex.join(options.pytest),
    }
    options.out.mkdir(parents=True, exist_ok=True)
    summary, passed = options.out / "summary.txt", True
    summary.write_text("")
    with (options.out / "log.txt").open("w", encoding="utf-8") as log:
        # Without this, the suite would pass on the stand-in and the benchmarks on the CPU.
        if run([sys.executable, "-c", "import hostline; hostline.device('cuda')"], 60, log) != "ok":
            raise SystemExit("this needs hostline, and a GPU that it can use")
        for part in options.parts:
            command, start = PARTS[part].format(**fields), time.monotonic()
            tell(f"\n== {part}: {command}\n", log)
            limit = min(options.limit, options.total - (start - began))
            ending = run(shlex.split(command), limit, log) if limit > 1 else "NOT RUN: no time left"
            passed &= ending == "ok"
            with summary.open("a") as file:
                print(f"{part:<12}{time.monotonic() - start:4.0f} s  {ending}", file=file)
        tell(f"\n== summary\n{summary.read_text()}", log)
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
