"""What a call costs a GPU's stream, beside CuPy's host function and jax.pure_callback.

A stall is the time between two kernels that follow 2 ms of work, read on the GPU.
"""

import ctypes
import importlib.util
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hostline as hl
from hostline import bench

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import cuda_driver as cu

WORK_NS = 2_000_000
# The stand-in driver checks the answers, and its times mean nothing.
REAL = not cu.standin.active
LINKS, REPLAYS = (50, 6) if REAL else (2, 2)
STREAM = cu.Stream()

Step = Callable[[], object]


def report(name: str, seconds: Any, target: str = "") -> None:
    median, worst = np.percentile(seconds, [50, 99]) * 1e6
    figures = f"median {median:8.1f} us  99th percentile {worst:8.1f} us" if REAL else "checked"
    print(f"{name:52} {figures}  {target and 'target: '}{target}", flush=True)


def shape_of_run(pause: float = 0) -> tuple[int, int]:
    """The steps in a round, and the rounds."""
    return (1, 17) if pause and REAL else (LINKS, REPLAYS)


def stalls(*steps: Step, captured: bool = True, busy: bool = False, pause: float = 0) -> Any:
    """For each step, its stalls in seconds. Every step runs as `shape_of_run` says."""
    links, replays = shape_of_run(pause)
    stamps = cu.zeros((links, len(steps), 2, 2), np.int64)

    def queue() -> None:
        for link in range(links):
            for index, step in enumerate(steps):
                cu.spin(STREAM, WORK_NS)
                cu.stamp(STREAM, stamps[link, index, 0])
                step()
                cu.stamp(STREAM, stamps[link, index, 1])

    if captured:
        with cu.capture(STREAM) as graph:
            queue()
    rounds = []
    for _ in range(replays):
        time.sleep(pause)
        graph.replay() if captured else queue()
        while busy and not STREAM.query():
            sum(range(2_000_000))
        hl.as_stream(STREAM).synchronize()
        times = stamps.numpy()[..., 0]
        rounds.append((times[..., 1] - times[..., 0]) / 1e9)
    # The first round warms up, and the second shows the poller how long the pauses are.
    return np.concatenate(rounds[2 if pause and REAL else 1 :]).T


def add_one(array: Any) -> Any:
    return array + 1


class Adder:
    def add_one(self, array: Any) -> Any:
        return array + 1


def counting(name: str, fn: Any, target: str = "", **options: Any) -> None:
    x = cu.zeros(1024)
    report(name, stalls(lambda: hl.call(fn, x, out=x, stream=STREAM), **options)[0], target)
    assert (x.numpy() == np.prod(shape_of_run(options.get("pause", 0)))).all()


def small_calls() -> None:
    report("nothing between the two kernels", stalls(int)[0])
    counting("hl.call, 4 KiB in and out", add_one, "13; 40")
    counting("  outside a graph", add_one, captured=False)
    counting("  one replay every 200 ms", add_one, "100", pause=0.2)
    counting("  while the main thread runs Python", add_one, busy=True)
    with hl.Isolated(Adder) as adder:
        counting("hl.Isolated, while the main thread runs Python", adder.add_one, "20", busy=True)

    # It returns 0 and leaves its output unwritten, so this times the round trip alone.
    native, x = hl.Native(ctypes.CDLL(None).pthread_setconcurrency), cu.zeros(1024)
    report("hl.Native, no arrays", stalls(lambda: hl.call(native, stream=STREAM))[0], "6")
    report("hl.Native, 4 KiB", stalls(lambda: hl.call(native, x, out=x, stream=STREAM))[0], "11")


def unjoined_calls() -> None:
    x, seen, tasks = cu.zeros(1024), [], []
    report("hl.notify, 4 KiB", stalls(lambda: hl.notify(seen.append, x, stream=STREAM))[0], "8")
    send, join = stalls(
        lambda: tasks.append(hl.call(add_one, x, out=x, stream=STREAM, join=False)),
        lambda: tasks.pop().join(),
    )
    report("join=False, 4 KiB: at the call", send, "8")
    report("join=False, 4 KiB: at the join", join, "8")
    assert len(seen) == x.numpy()[0] == LINKS * REPLAYS


def large_call() -> None:
    values = np.arange(2048 * 2048 if REAL else 256 * 256, dtype=np.float32)
    values = values.reshape(int(values.size**0.5), -1)
    x, out = cu.upload(values), cu.zeros(values.shape)
    times = stalls(lambda: hl.call(np.transpose, x, out=out, stream=STREAM), captured=False)
    report("hl.call, 16 MiB returned transposed", times[0], "2000")
    np.testing.assert_array_equal(out.numpy(), values.T)


def idle_graph() -> None:
    with cu.capture(STREAM) as graph:
        task = hl.call(int, stream=STREAM)
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(2 if REAL else 0)
    if REAL:
        print(
            f"a graph that is not replayed uses {(time.process_time() - start) / 2:.1%} of a core"
        )
    graph.replay()
    hl.as_stream(STREAM).synchronize()
    assert task.runs == 1


def torch_queuing() -> None:
    import torch

    x, out, times = torch.ones(1024, device="cuda"), torch.zeros(1024, device="cuda"), []
    for _ in range(20):
        # The stream is kept busy, so that no callback takes the GIL meanwhile.
        torch.cuda._sleep(20_000_000)
        for _ in range(100):
            start = time.perf_counter()
            hl.call(add_one, x, out=out)
            times.append(time.perf_counter() - start)
        torch.cuda.synchronize()
    assert (out == 2).all()
    report("queuing an eager call with two torch tensors", times[100:], "10")


def cupy_peer() -> None:
    import cupy

    x, host = cupy.zeros(1024, "float32"), cu.pinned(1024)
    stream = cupy.cuda.Stream.from_external(hl.as_stream(STREAM))
    cu.synchronize()

    def step() -> None:
        x.data.copy_to_host_async(host.ctypes.data, host.nbytes, stream)
        stream.launch_host_func(lambda _: np.add(host, 1, out=host), None)
        x.data.copy_from_host_async(host.ctypes.data, host.nbytes, stream)

    report("CuPy's host function, 4 KiB", stalls(step, captured=False)[0])
    assert (x.get() == LINKS * REPLAYS).all()


def jax_peer(label: str = "4 KiB", fn: Any = add_one, side: int = 32) -> None:
    import jax

    from hostline.jax import pure_callback

    ones = jax.numpy.ones((side, side))
    for name, callback in {"jax": jax.pure_callback, "hostline.jax": pure_callback}.items():

        @jax.jit
        def chain(array: Any, callback: Any = callback) -> Any:
            for _ in range(10):
                array = callback(lambda a: fn(np.asarray(a)), array, array)
            return array

        assert chain(ones)[0, 0] == (11 if fn is add_one else 1)
        measured = bench.measure(lambda chain=chain: chain(ones).block_until_ready(), device="cpu")
        report(f"{name}.pure_callback, {label} (wall time)", measured.samples / 10)


def main() -> None:
    print(hl.device("cuda").name)
    small_calls()
    unjoined_calls()
    large_call()
    idle_graph()
    peers = {
        "torch": [torch_queuing],
        "cupy": [cupy_peer],
        "jax": [jax_peer, lambda: jax_peer("16 MiB transposed", np.transpose, 2048)],
    }
    for module, measures in peers.items():
        if REAL and importlib.util.find_spec(module):
            for measure in measures:
                measure()
        else:
            print(f"skipped: {module} on a GPU")


if __name__ == "__main__":
    main()
