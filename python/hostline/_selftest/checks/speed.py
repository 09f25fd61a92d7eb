"""The headline figures, briefly. They are for the reader: only a wrong answer fails."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hostline as hl

from .. import cuda as cu
from ..target import Figures, Target, expect_equal, noise

WORK_NS = 1_000_000


def _stalls(target: Target, call: Callable[[], object], links: int, rounds: int) -> NDArray[Any]:
    """The time between two kernels on either side of a call in a graph, read on the GPU."""
    stream, stamps = target.cuda_stream, cu.zeros((links, 2, 2), np.int64, target.index)
    with target.capture() as replay:
        for link in range(links):
            cu.spin(stream, WORK_NS)
            cu.stamp(stream, stamps[link, 0])
            call()
            cu.stamp(stream, stamps[link, 1])
    times = []
    for _ in range(rounds):
        replay()
        target.stream.synchronize()
        times.append(np.diff(stamps.peek()[..., 0]).ravel() / 1e9)
    return np.concatenate(times[1:])


def _seconds(target: Target, queue: Callable[[], object], count: int, rounds: int) -> NDArray[Any]:
    """For each round, the host's time for one of `count` pieces of work."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(count):
            queue()
        target.stream.synchronize()
        times.append((time.perf_counter() - start) / count)
    return np.array(times[1:])


def stall(target: Target) -> Figures:
    """What a stream pays for a call with 4 KiB in and out. On a GPU the call is in a graph."""
    links, rounds = (2, 2) if target.is_standin else (50, 7)

    def microseconds(spin: bool) -> NDArray[Any]:
        x = target.put(np.zeros(1024, np.float32))
        call = functools.partial(
            hl.call, lambda x: x + 1, x, out=x, stream=target.stream, spin=spin
        )
        times = (_stalls if target.is_gpu else _seconds)(target, call, links, rounds)
        expect_equal(x, links * rounds, "a chain of calls")
        return np.asarray(times * 1e6)

    times = microseconds(spin=True)
    figures = {"median_us": float(np.median(times))}
    if target.is_gpu:
        figures["p99_us"] = float(np.percentile(times, 99))
        figures["no_spin_median_us"] = float(np.median(microseconds(spin=False)))
    return figures


def copies(target: Target) -> Figures:
    """The speed of a plain copy in bytes written, and the share of it that transposes reach."""
    side, count = (64, 1) if target.is_standin else (8192, 50) if target.is_gpu else (4096, 2)
    values = noise((side, side))
    x, out = target.put(values), target.put(values)

    def best(queue: Callable[[], object]) -> float:
        return float(_seconds(target, queue, count, 4).min())

    def copy_by_the_driver() -> None:
        with cu.context(target.index):
            cu.call("cuMemcpyAsync", out.address, x.address, values.nbytes, handle)

    plain = best(lambda: hl.copy(x, out, stream=target.stream))
    if target.is_gpu:
        handle = target.cuda_stream.handle
        plain = min(plain, best(copy_by_the_driver))
    else:
        plain = min(plain, best(lambda: np.copyto(out, x)))
    figures = {"plain_gb_per_s": values.nbytes / plain / 1e9}
    layouts = {
        "matrix": ("uint32", (side, side), (1, 0)),
        "heads": ("uint16", (-1, 4, 32, 64), (0, 2, 1, 3)),
        "channels": ("uint8", (-1, 4), (1, 0)),
    }
    for name, (dtype, shape, axes) in layouts.items():
        expected = values.view(dtype).reshape(shape).transpose(axes)
        src = hl.asview(x).buffer.view(values.view(dtype).reshape(shape).shape, dtype)
        dst = hl.asview(out).buffer.view(expected.shape, dtype)
        transpose = functools.partial(hl.transpose, src, axes, out=dst, stream=target.stream)
        figures[f"{name}_share"] = plain / best(transpose)
        # `copies` checks every element; here a sample keeps NumPy's time short.
        sample = (slice(None, None, 1 + len(expected) // 64),)
        expect_equal(dst[sample].numpy()[..., :4096], expected[sample][..., :4096], name)
    return figures
