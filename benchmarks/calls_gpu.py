"""What a call costs a GPU's stream, beside the other ways to run Python there.

gpu_stalls.py says what a stall is, and calls_peers.py has the other ways. The headline comes first.
A measurement that fails does not stop the rest, but makes the exit status 1.
"""

import ctypes
import functools
import os
import time
import traceback
from collections.abc import Callable
from typing import Any

# By default JAX takes most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import numpy as np
from calls_peers import PEERS, jax_chain, optional
from gpu_stalls import (
    LINKS,
    REAL,
    ROUNDS,
    STREAM,
    Unavailable,
    add_one,
    cu,
    eagerly,
    expect_count,
    report,
    stalls,
    verdict,
)

import hostline as hl

# How much longer a stall may be with spin=False, in µs.
COST_OF_NOT_SPINNING = 5

failures: list[str] = []


class Adder:
    def add_one(self, array: Any) -> Any:
        return add_one(array)


def attempt(name: str, measure: Callable[[], Any]) -> Any:
    """Returns what `measure` returns, or says why it gave nothing and returns None."""
    try:
        return measure()
    except Unavailable as reason:
        print(f"{name:56} skipped: {reason}", flush=True)
    except Exception:
        print(f"{name:56} FAILED\n{traceback.format_exc()}", flush=True)
        failures.append(name)
    return None


def call_stalls(fn: Any = add_one, spin: bool = True, **options: Any) -> Any:
    """The stalls of `hl.call` with 4 KiB in and out. The options are those of `stalls`."""
    x = cu.zeros(1024)
    (seconds,) = stalls(lambda: hl.call(fn, x, out=x, stream=STREAM, spin=spin), **options)
    expect_count(x, options.get("links", LINKS) * options.get("rounds", ROUNDS))
    return seconds


def beside_the_peers() -> None:
    report("nothing between the two kernels", stalls(int)[0])
    own = report("hl.call, 4 KiB in and out", call_stalls(), 13, 40)
    report("  with spin=False", call_stalls(spin=False), own + COST_OF_NOT_SPINNING)
    medians = {}
    for name, peer in PEERS.items():
        if (seconds := attempt(name, peer)) is not None:
            medians[name] = report(name, seconds)
    if REAL and medians:
        fastest = min(medians, key=medians.__getitem__)
        ratio = medians[fastest] / own
        print(f"The fastest peer is {fastest}.")
        print(
            f"It stalls {ratio:.2f} times as long as hl.call; target over 1: {verdict(ratio > 1)}"
        )


def small_calls() -> None:
    report("hl.call, outside a graph", call_stalls(record=eagerly))
    report("  with spin=False", call_stalls(record=eagerly, spin=False))
    # The second round shows the poller how long the pauses are.
    seldom = call_stalls(links=1, rounds=17 if REAL else 3, warm_up=2, pause=0.2)
    report("hl.call, one replay every 200 ms", seldom, 100)
    report("hl.call, while the main thread runs Python", call_stalls(busy=True, rounds=2))
    with hl.Isolated(Adder) as adder:
        seconds = call_stalls(adder.add_one, busy=True)
        report("hl.Isolated, while the main thread runs Python", seconds, 20)

    # It returns 0 and leaves its output unwritten, so this times the round trip alone.
    native, x = hl.Native(ctypes.CDLL(None).pthread_setconcurrency), cu.zeros(1024)
    report("hl.Native, no arrays", stalls(lambda: hl.call(native, stream=STREAM))[0], 6)
    report("hl.Native, 4 KiB", stalls(lambda: hl.call(native, x, out=x, stream=STREAM))[0], 11)


def unjoined_calls() -> None:
    x, seen, tasks = cu.zeros(1024), [], []
    notified = stalls(lambda: hl.notify(lambda a: seen.append(a[0]), x, stream=STREAM))
    report("hl.notify, 4 KiB", notified[0], 8)
    assert seen == [0] * LINKS * ROUNDS
    send, join = stalls(
        lambda: tasks.append(hl.call(add_one, x, out=x, stream=STREAM, join=False)),
        lambda: tasks.pop().join(),
    )
    expect_count(x)
    report("join=False, 4 KiB: at the call", send, 8)
    report("join=False, 4 KiB: at the join", join, 8)


def large_call() -> None:
    side = 2048 if REAL else 256
    values = np.arange(side * side, dtype=np.float32).reshape(side, side)
    x, out = cu.upload(values), cu.zeros(values.shape)
    (seconds,) = stalls(lambda: hl.call(np.transpose, x, out=out, stream=STREAM), record=eagerly)
    np.testing.assert_array_equal(out.numpy(), values.T)
    report("hl.call, 16 MiB returned transposed", seconds, 2000)


def idle_graph() -> None:
    with cu.capture(STREAM) as graph:
        task = hl.call(int, stream=STREAM)
    if REAL:
        time.sleep(0.5)
        start = time.process_time()
        time.sleep(2)
        share = (time.process_time() - start) / 2
        print(f"An idle graph uses {share:.1%} of a core; target 2%: {verdict(share <= 0.02)}")
    graph.replay()
    hl.as_stream(STREAM).synchronize()
    assert task.runs == 1


def torch_queuing() -> None:
    torch = optional("torch")
    if not torch.cuda.is_available():
        raise Unavailable("torch is installed without CUDA")
    x, out, seconds = torch.ones(1024, device="cuda"), torch.zeros(1024, device="cuda"), []
    for _ in range(ROUNDS):
        # The stream is kept busy, so that no function takes the GIL meanwhile.
        torch.cuda._sleep(20_000_000)
        for _ in range(LINKS):
            start = time.perf_counter()
            hl.call(add_one, x, out=out)
            seconds.append(time.perf_counter() - start)
        torch.cuda.synchronize()
    assert (out == 2).all()
    report("queuing an eager call with two torch tensors", seconds[LINKS:], 10)


def under_jax() -> None:
    theirs, ours = optional("jax").pure_callback, optional("hostline.jax").pure_callback
    report("hostline.jax.pure_callback (wall time)", jax_chain(lambda x: ours(add_one, x, x)))

    def transposed(pure_callback: Any, x: Any) -> Any:
        return pure_callback(lambda a: np.asarray(a).T, x, x)

    for name, callback in {"hostline.jax": ours, "jax": theirs}.items():
        step = functools.partial(transposed, callback)
        seconds = jax_chain(step, np.transpose, side=2048 if REAL else 64, links=3)
        report(f"{name}.pure_callback, 16 MiB transposed (wall time)", seconds)


def main() -> int:
    print(hl.device("cuda").name)
    parts = beside_the_peers, small_calls, unjoined_calls, large_call, idle_graph, torch_queuing
    for part in *parts, under_jax:
        print(f"\n# {part.__name__.replace('_', ' ')}")
        attempt(part.__name__, part)
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
