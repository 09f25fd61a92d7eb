"""Calls on the CPU device beside jax.pure_callback, memory over a million calls, and threads."""

import argparse
import resource
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import hostline as hl
from hostline import bench
from hostline.jax import pure_callback

STREAM = hl.device("cpu").create_stream()


def chain(fn: Callable[..., Any], side: int, links: int, seconds: float) -> dict[str, float]:
    """Seconds for each link of a chain in which every call reads what the last one wrote."""
    start = np.arange(side * side, dtype=np.float32).reshape(side, side) % 1000
    expected = start
    for _ in range(links):
        expected = fn(expected)
    pair = [np.empty_like(start), np.empty_like(start)]

    def with_hostline(stream: hl.Stream | None) -> Any:
        source = start
        for link in range(links):
            hl.call(fn, source, out=pair[link % 2], stream=stream)
            source = pair[link % 2]
        STREAM.synchronize()
        return source

    on_cpu = jax.device_put(start, jax.devices("cpu")[0])

    def jitted(callback: Callable[..., Any]) -> Callable[[], Any]:
        @jax.jit
        def program(array: Any) -> Any:
            for _ in range(links):
                array = callback(lambda a: fn(np.asarray(a)), array, array)
            return array

        return lambda: program(on_cpu).block_until_ready()

    ways = {
        "hl.call on a stream": lambda: with_hostline(STREAM),
        "hl.call, done on return": lambda: with_hostline(None),
        "hostline.jax.pure_callback": jitted(pure_callback),
        "jax.pure_callback": jitted(jax.pure_callback),
    }
    for way in ways.values():
        np.testing.assert_array_equal(way(), expected)
    return {
        name: bench.measure(way, device="cpu", min_time=seconds, max_time=seconds).median / links
        for name, way in ways.items()
    }


def resident_after(calls: int) -> int:
    x = np.zeros(1024, np.float32)
    for _ in range(calls // 1000):
        for _ in range(1000):
            hl.call(np.add, x, 1, out=x, stream=STREAM)
        STREAM.synchronize()
    assert (x == calls).all()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def threads_around_a_burst(quiet: float) -> tuple[int, int, int]:
    """This process's threads before 200 calls that run at once, during them, and `quiet` later."""

    def count() -> int:
        return len(list(Path("/proc/self/task").iterdir()))

    before, all_running = count(), threading.Barrier(201, timeout=30)
    streams = [hl.device("cpu").create_stream() for _ in range(200)]
    tasks = [hl.call(all_running.wait, stream=stream) for stream in streams]
    all_running.wait()
    most = count()
    assert len({task.result() for task in tasks}) == 200
    deadline = time.monotonic() + quiet
    while count() > before and time.monotonic() < deadline:
        time.sleep(1)
    return before, most, count()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="check the answers, briefly")
    quick = parser.parse_args().quick
    cases = [
        ("4 KiB", lambda a: a + 1, 32, links, target)
        for links, target in ([(3, 25)] if quick else [(100, 25), (20, None), (201, None)])
    ]
    cases.append(("16 MiB returned transposed", lambda a: a.T, 64 if quick else 2048, 5, 3))
    for label, fn, side, links, target in cases:
        times = chain(fn, side, links, 0.01 if quick else 1.0)
        print(f"{label}, a chain of {links}" + (f" (target: {target} times JAX)" if target else ""))
        for name, each in times.items():
            ratio = times["jax.pure_callback"] / each
            print(f"  {name:26} {each * 1e6:9.1f} us {ratio:6.1f} times")
    calls = 10_000 if quick else 1_000_000
    before, after = resident_after(calls // 10), resident_after(calls)
    print(f"resident memory grew by {(after - before) / 1024:.0f} KiB over {calls:,} calls")
    before, most, after = threads_around_a_burst(0 if quick else 60)
    print(f"200 slow calls at once added {most - before} threads; {after - before} stayed")


if __name__ == "__main__":
    main()
