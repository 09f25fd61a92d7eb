"""Measures what a step costs a GPU's stream, for calls_gpu.py and its peers.

A stall is the time from one kernel to the next, read on the GPU, with the step between them. Each
follows 2 ms of other work, so that whoever serves the step has had time to fall asleep.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hostline as hl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import cuda_driver as cu

WORK_NS = 2_000_000
# The stand-in driver checks the answers, but its times mean nothing. It gets short runs.
REAL = not cu.standin.active
LINKS, ROUNDS = (50, 6) if REAL else (2, 2)
STREAM = cu.Stream()

Step = Callable[[], object]
# Takes the function that queues one round, and returns a function that starts one.
Recorder = Callable[[Step], Step]


class Unavailable(Exception):
    """This machine lacks what a measurement needs."""


def add_one(array: Any) -> Any:
    """The function that hostline and every peer run."""
    return array + 1


def in_a_graph(queue: Step) -> Step:
    with cu.capture(STREAM) as graph:
        queue()
    return graph.replay


def eagerly(queue: Step) -> Step:
    return queue


def stalls(
    *steps: Step,
    record: Recorder = in_a_graph,
    links: int = LINKS,
    rounds: int = ROUNDS,
    warm_up: int = 1,
    pause: float = 0,
    busy: bool = False,
) -> Any:
    """Returns each step's stalls, in seconds, leaving out the first `warm_up` rounds.

    A round runs every step `links` times, after a `pause`. With `busy`, this thread runs pure
    Python meanwhile.
    """
    stamps = cu.zeros((links, len(steps), 2, 2), np.int64)
    cu.spin(STREAM, 0)  # This loads the kernels, which must not happen in a capture.

    def queue() -> None:
        for link in range(links):
            for index, step in enumerate(steps):
                cu.spin(STREAM, WORK_NS)
                cu.stamp(STREAM, stamps[link, index, 0])
                step()
                cu.stamp(STREAM, stamps[link, index, 1])

    start_round, measured = record(queue), []
    for _ in range(rounds):
        time.sleep(pause)
        start_round()
        while busy and not STREAM.query():
            sum(range(2_000_000))
        hl.as_stream(STREAM).synchronize()
        times = stamps.numpy()[..., 0]
        measured.append((times[..., 1] - times[..., 0]) / 1e9)
    return np.concatenate(measured[warm_up:]).T


def expect_count(array: Any, count: int = LINKS * ROUNDS) -> None:
    """Checks an array that began as zeros, and that each step has passed through `add_one`."""
    np.testing.assert_array_equal(array.numpy(), count)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def report(name: str, seconds: Any, *targets: float) -> float:
    """Prints a line and returns the median. The targets, in µs, are for it and for the 99th."""
    figures = np.percentile(seconds, [50, 99]) * 1e6
    line = "median {:8.1f} us  99th percentile {:8.1f} us".format(*figures)
    if targets:
        is_met = all(figures[: len(targets)] <= targets)
        line += f"  target {'; '.join(f'{it:.4g}' for it in targets)}: {verdict(is_met)}"
    print(f"{name:56} {line if REAL else 'checked'}", flush=True)
    return float(figures[0])
