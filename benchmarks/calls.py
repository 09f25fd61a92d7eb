"""Calls on the CPU device beside JAX's callbacks, and the memory and threads that calls take.

The yardstick is `jax.experimental.buffer_callback`, the faster of JAX's two ways. It writes its
result in place, so the rows that have a target give hostline the same function, in place too.
"""

import argparse
import queue
import resource
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

import hostline as hl
from hostline.jax import pure_callback

STREAM = hl.device("cpu").create_stream()
YARDSTICK, SLOWEST = "jax buffer_callback", "jax.pure_callback"
# How many times faster than the yardstick each way must be, in a chain of 201 calls at 4 KiB.
TARGETS = {
    "replayed, in place": 2.5,
    "on a stream, in place": 1.3,
    "done on return, in place": 1.0,
    "hostline.jax.pure_callback": 1.0,
}


class Function(NamedTuple):
    """The same work, as a function that returns its result and as one that writes it."""

    returns: Callable[[Any], Any]
    writes: Callable[[Any, Any], object]


ADD = Function(lambda a: a + 1, lambda a, out: np.add(a, 1, out=out))
TRANSPOSE = Function(lambda a: a.T, lambda a, out: np.copyto(out, a.T))


def hostline_ways(function: Function, start: Any, links: int) -> dict[str, Callable[[], Any]]:
    pair = [np.empty_like(start), np.empty_like(start)]
    arrays = [(pair[1 - link % 2] if link else start, pair[link % 2]) for link in range(links)]

    def eager(fn: Any, stream: hl.Stream | None, in_place: bool) -> Callable[[], Any]:
        def run() -> Any:
            for source, out in arrays:
                hl.call(fn, source, out=out, stream=stream, in_place=in_place)
            STREAM.synchronize()
            return out

        return run

    def replayed(fn: Any, in_place: bool) -> Callable[[], Any]:
        commands = STREAM.device.create_command_buffer()
        for source, out in arrays:
            commands.call(fn, source, out=out, in_place=in_place)
        commands.end()

        def run() -> Any:
            STREAM.execute(commands)
            STREAM.synchronize()
            return out

        return run

    ways = {}
    for form, fn, in_place in [
        (", in place", function.writes, True),
        ("", function.returns, False),
    ]:
        ways[f"replayed{form}"] = replayed(fn, in_place)
        ways[f"on a stream{form}"] = eager(fn, STREAM, in_place)
        ways[f"done on return{form}"] = eager(fn, None, in_place)
    return ways


def jax_ways(function: Function, start: Any, links: int) -> dict[str, Callable[[], Any]]:
    on_cpu = jax.device_put(start, jax.devices("cpu")[0])
    like = jax.ShapeDtypeStruct(start.shape, start.dtype)

    def jitted(link: Callable[[Any], Any]) -> Callable[[], Any]:
        @jax.jit
        def program(array: Any) -> Any:
            for _ in range(links):
                array = link(array)
            return array

        return lambda: program(on_cpu).block_until_ready()

    def writes(_context: object, out: Any, a: Any) -> None:
        function.writes(np.asarray(a), np.asarray(out))

    def returns(a: Any) -> Any:
        return function.returns(np.asarray(a))

    return {
        "hostline.jax.pure_callback": jitted(lambda a: pure_callback(function.returns, like, a)),
        YARDSTICK: jitted(buffer_callback(writes, like)),
        SLOWEST: jitted(lambda a: jax.pure_callback(returns, like, a)),
    }


def chain(function: Function, side: int, links: int, rounds: int) -> dict[str, float]:
    """Seconds for each link of a chain in which every call reads what the last one wrote.

    The ways take turns, so that a change in the machine's speed reaches them all alike. Only
    `jax.pure_callback` runs apart. It leaves the second core idle for so long that the core can be
    slower afterwards, which only the ways that use a worker would feel.
    """
    expected = start = np.arange(side * side, dtype=np.float32).reshape(side, side) % 1000
    for _ in range(links):
        expected = function.returns(expected)
    ways = hostline_ways(function, start, links) | jax_ways(function, start, links)
    times: dict[str, list[float]] = {name: [] for name in ways}
    in_turns = [name for name in ways if name != SLOWEST]
    for name in in_turns * rounds + [SLOWEST] * rounds:
        # The first run is checked, and wakes the threads that this way uses.
        assert np.array_equal(ways[name](), expected), name
        began = time.perf_counter()
        ways[name]()
        times[name].append(time.perf_counter() - began)
    return {name: float(np.median(each)) / links for name, each in times.items()}


def resident_after(calls: int) -> int:
    x = np.zeros(1024, np.float32)
    for _ in range(calls // 1000):
        for _ in range(1000):
            hl.call(np.add, x, 1, out=x, stream=STREAM)
        STREAM.synchronize()
    assert (x == calls).all()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def count_threads() -> int:
    return len(list(Path("/proc/self/task").iterdir()))


def threads_while_futures_wait(calls: int) -> int:
    """This process's threads while that many calls wait for their futures."""
    futures: queue.Queue[Future[Any]] = queue.Queue()

    def promise() -> Future[Any]:
        futures.put(future := Future())
        return future

    outs = np.zeros((calls, 1), np.int64)
    tasks = [hl.call(promise, out=out, stream=STREAM, join=False) for out in outs]
    waiting = [futures.get(timeout=30) for _ in tasks]
    threads = count_threads()
    for number, (task, future) in enumerate(zip(tasks, waiting, strict=True)):
        future.set_result([number])
        task.join()
    STREAM.synchronize()
    assert (outs[:, 0] == np.arange(calls)).all()
    return threads


def threads_around_a_burst(quiet: float) -> tuple[int, int, int]:
    """This process's threads before 200 calls that run at once, during them, and `quiet` later."""
    before, all_running = count_threads(), threading.Barrier(201, timeout=30)
    streams = [hl.device("cpu").create_stream() for _ in range(200)]
    tasks = [hl.call(all_running.wait, stream=stream) for stream in streams]
    all_running.wait()
    most = count_threads()
    assert len({task.result() for task in tasks}) == 200
    deadline = time.monotonic() + quiet
    while count_threads() > before and time.monotonic() < deadline:
        time.sleep(1)
    return before, most, count_threads()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="check the answers, briefly")
    quick = parser.parse_args().quick
    for label, function, side, links, rounds in [
        ("4 KiB", ADD, 32, 3 if quick else 201, 61),
        ("16 MiB, transposed", TRANSPOSE, 64 if quick else 2048, 5, 5),
    ]:
        times = chain(function, side, links, 1 if quick else rounds)
        print(f"{label}, a chain of {links}: each call, and times faster than {YARDSTICK}")
        for name, each in times.items():
            target = f"  target: {TARGETS[name]}" if function is ADD and name in TARGETS else ""
            print(f"  {name:28} {each * 1e6:9.2f} us {times[YARDSTICK] / each:6.2f}{target}")
    waiting = 100 if quick else 10_000
    # hostline starts its threads at first use, and they are not the futures' cost.
    threads_while_futures_wait(waiting)
    one, many = threads_while_futures_wait(1), threads_while_futures_wait(waiting)
    print(f"threads while 1 call waits for its future: {one}; while {waiting:,} do: {many}")
    calls = 10_000 if quick else 1_000_000
    before, after = resident_after(calls // 10), resident_after(calls)
    print(f"resident memory grew by {(after - before) / 1024:.0f} KiB over {calls:,} calls")
    before, most, after = threads_around_a_burst(0 if quick else 60)
    print(f"200 slow calls at once added {most - before} threads; {after - before} stayed")


if __name__ == "__main__":
    main()
