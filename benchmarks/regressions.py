"""How often a comparison cries wolf, and how often it catches a 5% slowdown.

    python benchmarks/regressions.py [--runs N] [--trials N] [--load N]

`compare` is given files from new processes with default settings, of which every other one does 5%
more work. Every two runs of the same code are compared, and every run with every slower one.
`compare_functions` is given two functions in one process, with fresh data for each trial.
Meanwhile other programs load every core, unless `--load` is 0. A false alarm is any verdict of SLOW
or FAST on equal code. Only on an idle host has `compare` a target for the slowdowns it catches.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import spin_on_cpu, spin_on_gpu

import hostline as hl
from hostline import _core, bench

# Bursts of arithmetic and of memory traffic, so that the host's speed keeps changing.
LOAD = """
import os, random, time, numpy as np
parent, large, small = os.getppid(), np.ones(1 << 23), np.ones(1 << 12)
while os.getppid() == parent:
    data, end = random.choice([large, small]), time.monotonic() + random.uniform(0.05, 1)
    while time.monotonic() < end:
        np.sqrt(data, out=data)
"""


def fixed_time():
    return lambda percent: lambda: spin_on_cpu(2 * percent)


def sha256():
    data = memoryview(os.urandom(2000 * 105))
    return lambda percent: lambda part=data[: 2000 * percent]: hashlib.sha256(part)


def numpy_sine():
    data, out = np.random.default_rng(0).random(100 * 105), np.empty(100 * 105)
    return lambda percent: lambda x=data[: 100 * percent], y=out[: 100 * percent]: np.sin(x, out=y)


def python_loop():
    return lambda percent: lambda: sum(i * i for i in range(10 * percent))


# Each makes its data, and gives a function from a percentage to that much of the work.
WORKLOADS = (fixed_time, sha256, numpy_sine, python_loop)


def run_once(percent, path):
    def on_cpu(workload):
        def benchmark(state):
            work = workload()(percent)
            state.exec(lambda _: work())

        return benchmark

    def kernel(state):
        stream = hl.as_stream(state.get_stream())
        state.exec(lambda _: spin_on_gpu(stream, 2 * percent), batched=False)

    for workload in WORKLOADS:
        bench.register(on_cpu(workload)).set_name(workload.__name__).set_is_cpu_only(True)
    if _core.bench_gpus():
        bench.register(kernel)
    bench.run_all_benchmarks(["-q", "--json", path])


def of_files(runs, folder):
    """For each benchmark, the statuses of equal runs and those of slower ones."""
    files = {100: [], 105: []}
    for run, percent in itertools.product(range(runs), files):
        files[percent].append(Path(folder, f"{percent}-{run}.json"))
        arguments = ["--run-once", str(percent), files[percent][-1]]
        subprocess.run([sys.executable, __file__, *arguments], check=True)
    equal = (pair for group in files.values() for pair in itertools.combinations(group, 2))
    statuses = collections.defaultdict(lambda: ([], []))
    for kind, pairs in enumerate([equal, itertools.product(*files.values())]):
        for row in (row for pair in pairs for row in bench.compare(*pair)):
            statuses[row.benchmark][kind].append(row.status)
    return statuses


def of_functions(trials):
    statuses = collections.defaultdict(lambda: ([], []))
    for _, workload, kind in itertools.product(range(trials), WORKLOADS, (0, 1)):
        work = workload()
        result = bench.compare_functions(work(100), work(100 + 5 * kind), device="cpu")
        statuses[workload.__name__][kind].append(result.status)
    return statuses


def report(title, statuses, most_false_alarms, least_caught):
    print(f"\n{title:<20}{'False alarms':>20}{'5% slowdowns caught':>24}")
    for name, (equal, slower) in statuses.items():
        alarms, caught = equal.count("SLOW") + equal.count("FAST"), slower.count("SLOW")
        is_met = alarms < most_false_alarms * len(equal)
        is_met &= least_caught is None or caught > least_caught * len(slower)
        rates = (
            f"{n} of {len(of)} ({n / len(of):.1%})" for n, of in ((alarms, equal), (caught, slower))
        )
        print("{:<20}{:>20}{:>24}  {}".format(name, *rates, "met" if is_met else "MISSED"))
    caught = f"over {least_caught:.0%}" if least_caught else "none"
    print(f"{'Target':<20}{f'under {most_false_alarms:.0%}':>20}{caught:>24}")


@contextlib.contextmanager
def loaded(programs):
    children = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in range(programs)]
    try:
        yield
    finally:
        for child in children:
            child.kill()
            child.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--runs", type=int, default=10, help="files of each kind for compare")
    parser.add_argument(
        "--trials", type=int, default=100, help="of each kind for compare_functions"
    )
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--load", type=int, default=2 * cores, help="programs that load the host")
    parser.add_argument("--keep", metavar="FOLDER", help="where to keep the result files")
    parser.add_argument("--run-once", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_once:
        return run_once(int(options.run_once[0]), options.run_once[1])
    start = time.monotonic()
    with loaded(options.load), tempfile.TemporaryDirectory() as folder:
        if options.trials:
            report("compare_functions", of_functions(options.trials), 0.02, 0.95)
        if options.runs > 1:
            statuses = of_files(options.runs, options.keep or folder)
            report("compare", statuses, 0.05, None if options.load else 0.9)
    took, load = time.monotonic() - start, os.getloadavg()[0]
    print(f"\n{took:.0f} s, with a load average of {load:.1f} on {cores} cores.")


if __name__ == "__main__":
    main()
