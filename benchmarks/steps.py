"""What the parts of a step that changes from replay to replay cost: skips, selections and feeds.

On the CPU device a figure is the wall time of a recorded call. On a GPU it is a stall: the time
between two kernels around the call in a graph, read on the GPU, less that of two with nothing
between them.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hostline as hl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import cuda_driver as cu

ROWS, LIVE = 256, [200, 3, 77, 130]
WORK_NS = 200_000

# Records one call with `hl.call` or `commands.call`, and returns its task.
Record = Callable[[Callable[..., hl.Task]], Any]


class Bench:
    def __init__(self, device: hl.Device, quick: bool):
        self.device, self.stream = device, device.create_stream()
        self.on_gpu = device.kind == "cuda"
        # The stand-in driver checks the answers, and its times mean nothing.
        self.is_real = not (self.on_gpu and cu.standin.active)
        quick = quick or not self.is_real
        self.rounds, self.width = (2, 4096) if quick else (41, 128 << 10)
        self.scale = 50 if quick else 1

    def put(self, values: Any) -> hl.BufferView:
        array = hl.empty(np.shape(values), np.asarray(values).dtype, self.device)
        hl.copy(np.asarray(values), array)
        return array

    def report(self, name: str, seconds: float, target: str = "") -> None:
        figure = f"{seconds * 1e6:9.2f} us" if self.is_real else "checked"
        print(f"{name:58}{figure}  {target and 'target: '}{target}", flush=True)

    def medians(self, links: int, *records: Record) -> tuple[Any, int]:
        """The seconds that each takes, measured in turns, and how often each has run."""
        links = max(1, links // self.scale)
        measure = self.stalls if self.on_gpu else self.wall_times
        rounds = [measure(links, record) for record in records]
        times = np.median([[run() for run in rounds] for _ in range(self.rounds + 1)][1:], axis=0)
        return times, links * (self.rounds + 1)

    def wall_times(self, links: int, record: Record) -> Callable[[], float]:
        commands = self.device.create_command_buffer()
        tasks = [record(commands.call) for _ in range(links)]
        commands.end()

        def run() -> float:
            start = time.perf_counter()
            self.stream.execute(commands)
            self.stream.synchronize()
            seconds = time.perf_counter() - start
            assert all(task.runs == tasks[0].runs > 0 for task in tasks)
            return seconds / links

        return run

    def stalls(self, links: int, record: Record) -> Callable[[], float]:
        raw = cu.Stream(handle=self.stream.__cuda_stream__()[1])
        stamps, tasks = cu.zeros((links, 3, 2), np.int64), []
        with cu.capture(raw) as graph:
            for link in range(links):
                cu.spin(raw, WORK_NS)
                cu.stamp(raw, stamps[link, 0])
                cu.stamp(raw, stamps[link, 1])
                tasks.append(record(lambda *args, **more: hl.call(*args, **more, stream=raw)))
                cu.stamp(raw, stamps[link, 2])

        def run() -> float:
            graph.replay()
            self.stream.synchronize()
            assert all(task.runs == tasks[0].runs > 0 for task in tasks)
            # The GPU's clock ticks coarsely, which a mean evens out.
            empty, around = np.diff(stamps.numpy()[..., 0]).mean(axis=0)
            return float(around - empty) / 1e9

        return run


def add_one(array: Any) -> Any:
    return array + 1


def skips(bench: Bench) -> None:
    small, batch = (
        hl.zeros(shape, "float32", bench.device) for shape in (1024, (ROWS, bench.width))
    )
    live = hl.select(batch, bench.put(np.resize(LIVE, ROWS)), count=bench.put([len(LIVE)]))
    no, target = bench.put([False]), "3" if bench.on_gpu else "1"
    (dense, selected), _ = bench.medians(
        6 if bench.on_gpu else 1000,
        lambda call: call(add_one, small, out=small, when=no),
        # A mask has an output alone.
        lambda call: call(add_one, out=live, when=no, on_error="keep"),
    )
    bench.report("a skipped call, 4 KiB in and out", dense, target)
    bench.report(f"a skipped call, out= a selection of {ROWS} x {bench.width}", selected, target)
    (both,), _ = bench.medians(
        4 if bench.on_gpu else 1000, lambda call: call(add_one, live, out=live, when=no)
    )
    bench.report("a skipped call, that selection in and out", both, target)
    assert not small.numpy().any() and not batch.numpy().any()


def selections(bench: Bench) -> None:
    dense, batch = (hl.zeros((n, bench.width), "float32", bench.device) for n in (len(LIVE), ROWS))
    live = hl.select(batch, bench.put(np.resize(LIVE, ROWS)), count=bench.put([len(LIVE)]))
    (whole, selected), runs = bench.medians(
        4,
        lambda call: call(add_one, dense, out=dense),
        lambda call: call(add_one, live, out=live),
    )
    bench.report(f"a call on a dense {len(LIVE)} x {bench.width} float32", whole)
    bench.report(f"a call on {len(LIVE)} live rows of {ROWS}", selected)
    if bench.is_real:
        print(f"{'  the ratio':58}{selected / whole:9.2f}     target: 1.5")
    expected = np.isin(np.arange(ROWS), LIVE)[:, None] * runs
    assert (dense.numpy() == runs).all() and (batch.numpy() == expected).all()


def feeds(bench: Bench) -> None:
    commands, stream, seen, times = bench.device.create_command_buffer(), bench.stream, [], []
    task = commands.call(lambda batch: seen.append(batch))
    commands.end()
    count = 500 // bench.scale
    for _ in range(bench.rounds):
        start = time.perf_counter()
        for batch in range(count):
            task.feed(stream=stream, batch=batch)
        times.append((time.perf_counter() - start) / count)
        stream.execute(commands)
        stream.synchronize()
    bench.report("feed, in the caller's time", np.median(times), "" if bench.on_gpu else "3")
    assert seen == [count - 1] * bench.rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default a GPU, if there is one")
    parser.add_argument("--quick", action="store_true", help="small arrays and few rounds")
    options = parser.parse_args()
    bench = Bench(hl.device(options.device), options.quick)
    print(bench.device.name)
    for measure in skips, selections, feeds:
        measure(bench)


if __name__ == "__main__":
    main()
