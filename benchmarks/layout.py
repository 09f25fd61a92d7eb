"""Times hostline's copies beside a plain copy and its peers, and checks every answer.

A share is the plain copy's time over a contender's. On the CPU, the plain copy is the fastest in
that run of hostline's own, torch's, and NumPy's on one thread and on all. A conversion's plain copy
reads and writes as many bytes as it does. Each time is the best of its rounds.
"""

import argparse
import functools
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import layout_shapes as shapes
import layout_workloads as workloads
import numpy as np
import onednn
import torch
from layout_contenders import PLAIN, Contender, across_the_bus, on_cpu, on_gpu
from layout_shapes import Case
from layout_workloads import Workload

import hostline as hl

SECTIONS = {
    "cpu": ["listed", "generated", "cached", "stepped", "pages", "frames", "conversions", "calls"],
    "cuda": ["listed", "generated", "pinned", "calls"],
}
# The geometric mean and the worst share that hostline aims for.
TARGETS = {
    ("cpu", "listed"): (0.7, 0.45),
    ("cpu", "generated"): (0.65, 0.42),
    ("cpu", "cached"): (0.5, 0.3),
    ("cpu", "pages"): (0.75, 0.55),
    ("cuda", "listed"): (0.9, 0.7),
    ("cuda", "generated"): (0.85, 0.6),
    ("cuda", "pinned"): (0.8, 0.8),
}
# hostline counts as behind a peer beyond this factor and this many seconds.
NOISE, SLACK = 1.1, 1e-6
# A round repeats a short copy for about this long.
ROUND = 0.004
# A peer that has had this long gets no more rounds.
PATIENCE = 0.3

Times = dict[str, float]
Results = list[tuple[str, Times]]


def time_round(contender: Contender, repeats: int) -> float:
    run = contender.run
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    contender.wait()
    return (time.perf_counter() - start) / repeats


def is_peer(name: str) -> bool:
    return name not in (PLAIN, "hostline") and "fresh" not in name


def measure(contenders: list[Contender], rounds: int) -> Times:
    """Seconds for a copy. Contenders take turns, so that noise meets them all alike."""
    for contender in contenders:
        contender.check()
    history: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, times in zip(contenders, history, strict=True):
            if sum(times) < PATIENCE or not is_peer(contender.name):
                repeats = int(ROUND / min(times)) if times else 1
                times.append(time_round(contender, max(1, min(repeats, 500))))
                # torch's and XLA's threads spin for a while, which would slow the next contender.
                time.sleep(2 * ROUND if rounds > 2 else 0)
    best: Times = {}
    for contender, times in zip(contenders, history, strict=True):
        best[contender.name] = min(best.get(contender.name, math.inf), *times)
    return best


def peers_ahead(times: Times) -> list[str]:
    peers = filter(is_peer, times)
    return [name for name in peers if times["hostline"] > times[name] * NOISE + SLACK]


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def report(cases: Iterable[Workload], rounds: int, as_shares: bool) -> Results:
    results = []
    for label, nbytes, contenders in cases:
        times = measure(contenders, rounds)
        results.append((label, times))
        cells = [f"{nbytes / 2**20:8.3f} MiB"]
        if as_shares:
            cells += [f"{PLAIN} {nbytes / times[PLAIN] / 1e9:6.1f} GB/s"]
            cells += [f"{n} {times[PLAIN] / t:.2f}" for n, t in times.items() if n != PLAIN]
        else:
            cells += [f"{name} {t * 1e6:9.1f} µs" for name, t in times.items()]
        cells += [f"BEHIND {name}" for name in peers_ahead(times)]
        print(f"{label:40}", *cells, sep="  ", flush=True)
    return results


def compare(
    cases: Iterable[Case], set_up: Callable[[Case], list[Contender]], rounds: int, as_shares: bool
) -> Results:
    return report(((case.name, case.nbytes, set_up(case)) for case in cases), rounds, as_shares)


def count_behind(results: Results) -> None:
    behind = sum(bool(peers_ahead(times)) for _, times in results)
    print(f"10% behind a peer in {behind} of {len(results)} cases; target 0: {verdict(not behind)}")


def report_speedup(results: Results, peer: str, target: float | None) -> None:
    ratios = [times[peer] / times["hostline"] for _, times in results]
    line = f"from {min(ratios):.2f} to {max(ratios):.2f} times as fast as {peer}"
    print(f"{line}; target {target:g}: {verdict(min(ratios) >= target)}" if target else line)


def summarise(results: Results, target: tuple[float, float] | None) -> None:
    for name in dict.fromkeys(name for _, times in results for name in times if name != PLAIN):
        shares = [times[PLAIN] / times[name] for _, times in results if name in times]
        mean, worst = statistics.geometric_mean(shares), min(shares)
        line = f"{name:16} geometric mean {mean:.2f}, worst {worst:.2f}"
        if name == "hostline" and target:
            is_met = mean >= target[0] and worst >= target[1]
            line += f"; target {target[0]:.2f} and {target[1]:.2f}: {verdict(is_met)}"
        print(line)


def report_call(label: str, seconds: float, target: float) -> None:
    print(
        f"{label:52} {seconds * 1e6:6.2f} µs; target {target:g}: {verdict(seconds * 1e6 <= target)}"
    )


def time_calls(device: str, rounds: int) -> None:
    """What a call costs with a cached plan. On a GPU that is the time to queue it."""
    values = np.arange(16, dtype=np.float32).reshape(4, 4)
    x = values if device == "cpu" else torch.from_numpy(values).cuda()
    out = np.empty_like(x) if device == "cpu" else torch.empty_like(x)
    transposed, expected = x.T, values.T.copy()
    calls = {
        "hl.copy(x.T, out), 4 x 4": lambda: hl.copy(transposed, out) or out,
        "hl.transpose(x, (1, 0), out=out)": lambda: hl.transpose(x, (1, 0), out=out),
        "hl.transpose(x)": lambda: hl.transpose(x),
    }
    for label, call in calls.items():
        contender = Contender(label, call, expected, spoil=lambda: hl.copy(x, out))
        times = []
        for _ in range(20 * rounds):
            # The check waits for the GPU, so its queue never fills.
            contender.check()
            times.append(time_round(contender, 200))
        report_call(label, statistics.median(times), 1.5 if device == "cpu" else 8)


def time_planning(device: str, count: int) -> None:
    """How much longer the first call on a shape takes than the next.

    The arrays are small, as a large copy's noise would drown the figure. `cargo bench -p
    hostline-layout` times planning alone, on shapes of every size.
    """
    extra = []
    for case in shapes.generated(count, seed=99, nbytes=100_000):
        contender = (on_cpu if device == "cpu" else on_gpu)(case, False, False)[-1]
        contender.spoil()
        first, second = (time_round(contender, 1) for _ in range(2))
        contender.check()
        extra.append(first - second)
    report_call("first call on a shape, over the second: median", statistics.median(extra), 50)


def draw(results: Results, device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    names = dict.fromkeys(
        n for _, times in results for n in times if n != PLAIN and "fresh" not in n
    )
    for name, marker in zip(names, "osD^vP", strict=False):
        rows = [(row, t[PLAIN] / t[name]) for row, (_, t) in enumerate(results) if name in t]
        size = 60 if name == "hostline" else 24
        axes.scatter(
            [r[1] for r in rows], [r[0] for r in rows], size, marker=marker, label=name, zorder=3
        )
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(range(len(results)), [name for name, _ in results], parse_math=False)
    axes.set(xlim=(0, None), ylim=(len(results) - 0.5, -0.5))
    axes.set_xlabel(
        f"Speed on the {'CPU' if device == 'cpu' else 'GPU'}, as a share of a plain copy"
    )
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"\nThe chart is {path}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=sorted({"sweep"}.union(*SECTIONS.values())),
        help="by default, all that the device has but sweep",
    )
    parser.add_argument("--count", type=int, default=30, help="how many shapes to generate")
    parser.add_argument(
        "--seed",
        type=int,
        default=random.randrange(10**6),
        help="for the generated shapes; new on each run",
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="for transposes")
    parser.add_argument("--chart", type=Path, default=Path("build/layout.png"))
    parser.add_argument(
        "--quick", action="store_true", help="a few small cases, to check that it all works"
    )
    options = parser.parse_args()
    if min(options.count, options.rounds) < 1:
        parser.error("--count and --rounds must be at least 1")
    options.sections = options.sections or SECTIONS[options.device]
    if missing := set(options.sections) - {"sweep", *SECTIONS[options.device]}:
        parser.error(f"--device {options.device} has no section {', '.join(sorted(missing))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    return options


def time_transposes(section: str, options: argparse.Namespace) -> None:
    device, quick, rounds = options.device, options.quick, options.rounds
    set_up = on_cpu if device == "cpu" else on_gpu
    # On the CPU, peers take seconds for each large array, and one table of them says enough.
    peers = options.peers and (device, section) != ("cpu", "generated")

    def run(cases: list[Case], as_shares: bool = True) -> Results:
        cases = [case.resized(1 << 20) for case in cases[::15]] if quick else cases
        return compare(cases, lambda c: set_up(c, peers, section == "listed"), rounds, as_shares)

    if section == "listed":
        results = run(shapes.listed())
        summarise(results, TARGETS[device, section])
        draw(results, device, options.chart)
    elif section == "generated":
        summarise(run(shapes.generated(options.count, options.seed)), TARGETS[device, section])
    elif section == "cached":
        results = run(shapes.in_cache(options.count, options.seed))
        summarise(results, TARGETS[device, section])
        results += run(shapes.listed_in_cache())
        if peers:
            count_behind(results)
    else:
        results = run(shapes.sweep(1 << 30), as_shares=False)
        if peers:
            count_behind(results)


def time_section(section: str, options: argparse.Namespace) -> None:
    device, quick, rounds = options.device, options.quick, options.rounds
    if section == "stepped":
        results = report(workloads.stepped([64] if quick else [300, 1500]), rounds, False)
        report_speedup(results, "NumPy", 1)
    elif section == "pages":
        layers, layer_bytes = (2, 64 << 10) if quick else (32, 4 << 20)
        sizes = workloads.PAGE_BYTES[:1] if quick else workloads.PAGE_BYTES
        cases = (case for size in sizes for case in workloads.pages(layers, layer_bytes, size))
        summarise(report(cases, rounds, True), TARGETS[device, section])
    elif section == "frames":
        cases = (workloads.frames(1 if quick else 8, d, not quick) for d in ("float16", "float32"))
        results = report(cases, rounds, False)
        report_speedup(results, "torch", 4)
        if not quick:
            report_speedup(results, "torch.compile", None)
    elif section == "conversions":
        for side in [64] if quick else [200, 512, 4000]:
            results = report(workloads.conversions(side), rounds, True)
            summarise(results, None)
            count_behind(results)
    elif section == "calls":
        time_calls(device, rounds)
        time_planning(device, 5 if quick else 200)
    elif section == "pinned":
        transfers = [case.resized(1 << 20) if quick else case for case in shapes.listed()[::3]]
        for upward in (True, False):
            print("to the GPU" if upward else "from the GPU")
            set_up = functools.partial(across_the_bus, upward=upward)
            summarise(compare(transfers, set_up, rounds, True), TARGETS[device, section])
    else:
        time_transposes(section, options)


def main() -> None:
    options = parse_arguments()
    print(f"Shapes are generated from --seed {options.seed}.")
    if options.device == "cpu" and not onednn.library():
        print("oneDNN is not installed, and is left out.")
    if options.quick:
        options.rounds = 2
        print("With --quick the arrays are small, and the targets do not apply.")
    for section in options.sections:
        print(f"\n# {section}")
        time_section(section, options)


if __name__ == "__main__":
    main()
