"""Times a semaphore between processes beside multiprocessing's ways, and checks every answer."""

import asyncio
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import hostline as hl

ROUNDS, TRIPS, KILLS = 9, 2000, 9
PAUSE, PAUSED_TRIPS = 0.002, 50
SPAWN = multiprocessing.get_context("spawn")


class Timeline:
    name = "hostline"

    def __init__(self) -> None:
        self.line = hl.device("cpu").create_semaphore(shareable=True)

    def ask(self, trip: int) -> None:
        self.line.signal(2 * trip + 1)
        assert self.line.wait(2 * trip + 2)

    def answer(self, trip: int) -> None:
        self.line.wait(2 * trip + 1)
        self.line.signal(2 * trip + 2)


class Pipe:
    name = "Pipe, of bytes"

    def __init__(self) -> None:
        self.here, self.there = SPAWN.Pipe()

    def ask(self, trip: int) -> None:
        self.here.send_bytes(b"?")
        assert self.here.recv_bytes() == b"?"

    def answer(self, trip: int) -> None:
        self.there.send_bytes(self.there.recv_bytes())


class Counting:
    name = "multiprocessing.Semaphore"

    def __init__(self) -> None:
        self.asked, self.answered = SPAWN.Semaphore(0), SPAWN.Semaphore(0)

    def ask(self, trip: int) -> None:
        self.asked.release()
        assert self.answered.acquire()

    def answer(self, trip: int) -> None:
        self.asked.acquire()
        self.answered.release()


def answer(way: Timeline | Pipe | Counting, trips: int) -> None:
    for trip in range(trips):
        way.answer(trip)


def round_trips(title: str, trips: int, pause: float) -> list[float]:
    """The median of each way, from rounds that they take in turns."""
    ways: list[Timeline | Pipe | Counting] = [Timeline(), Pipe(), Counting()]
    peers = [SPAWN.Process(target=answer, args=(way, ROUNDS * trips)) for way in ways]
    samples: list[list[float]] = [[] for _ in ways]
    for peer in peers:
        peer.start()
    for first in range(0, ROUNDS * trips, trips):
        for way, times in zip(ways, samples, strict=True):
            for trip in range(first, first + trips):
                if pause:
                    time.sleep(pause)
                start = time.perf_counter()
                way.ask(trip)
                times.append(time.perf_counter() - start)
    for peer in peers:
        peer.join()
    medians = [statistics.median(times) for times in samples]
    print(title)
    for way, seconds in zip(ways, medians, strict=True):
        print(f"  {way.name:28} {seconds * 1e6:8.2f} us {seconds / medians[0]:6.1f}x")
    return medians


def hold(line: hl.Semaphore, nbytes: int) -> None:
    memory = np.ones(nbytes, np.uint8)
    line.signal(1)
    time.sleep(600 + memory.size)


def after_a_kill(wait: Callable[[hl.Semaphore], Any], nbytes: int) -> float:
    line = hl.device("cpu").create_semaphore(shareable=True)
    holder = SPAWN.Process(target=hold, args=(line, nbytes))
    holder.start()
    line.wait(1)
    start = time.perf_counter()
    holder.kill()
    try:
        wait(line)
    except hl.SemaphoreError as error:
        seconds = time.perf_counter() - start
        assert str(holder.pid) in str(error)
    holder.join()
    return seconds


def busy_share(wait: Callable[[hl.Semaphore], Any]) -> float:
    line = hl.device("cpu").create_semaphore(shareable=True)
    start, used = time.perf_counter(), time.process_time()
    assert not wait(line)
    return (time.process_time() - used) / (time.perf_counter() - start)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def main() -> None:
    ours, pipe, _ = round_trips("a round trip", TRIPS, 0)
    print(f"  at least 3x Pipe: {verdict(pipe >= 3 * ours)}")
    round_trips(f"the same after a pause of {PAUSE * 1e3:.0f} ms", PAUSED_TRIPS, PAUSE)
    loop = asyncio.new_event_loop()
    waits: dict[str, Callable[[hl.Semaphore], Any]] = {
        "wait": lambda line: line.wait(2, 2.0),
        "wait_async": lambda line: loop.run_until_complete(line.wait_async(2, 2.0)),
    }
    for name, wait in waits.items():
        for nbytes, kills in (0, KILLS), (1 << 30, 2):
            worst = max(after_a_kill(wait, nbytes) for _ in range(kills))
            print(
                f"a holder of {nbytes >> 30} GiB is killed, until {name} raises: "
                f"{worst * 1e3:.0f} ms at worst; within 100 ms: {verdict(worst <= 0.1)}"
            )
        print(f"{name} while nothing is signalled: {busy_share(wait):.2%} of a core")


if __name__ == "__main__":
    main()
