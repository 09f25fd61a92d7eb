"""hostline.torch.pure_callback at 4 KiB, forward and backward, beside a hand-written custom_op.

On the CPU, the time of a compiled step. On a GPU, the stall between two kernels that follow 2 ms
of work, read on the GPU, beside that of hl.call.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hostline as hl
from hostline import bench
from hostline.torch import pure_callback

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import cuda_driver as cu

SIZE, WORK_NS = 1024, 2_000_000


def square(a: Any) -> Any:
    return a * a


def square_vjp(a: Any, cotangent: Any) -> Any:
    return 2 * a * cotangent


@torch.library.custom_op("benchmark::square", mutates_args=())
def by_hand(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(square(x.numpy(force=True))).to(x.device)


@torch.library.custom_op("benchmark::square_vjp", mutates_args=())
def by_hand_vjp(x: torch.Tensor, cotangent: torch.Tensor) -> torch.Tensor:
    gradient = square_vjp(x.numpy(force=True), cotangent.numpy(force=True))
    return torch.from_numpy(gradient).to(x.device)


by_hand.register_fake(lambda x: torch.empty_like(x))
by_hand_vjp.register_fake(lambda x, cotangent: torch.empty_like(x))
by_hand.register_autograd(
    lambda ctx, cotangent: by_hand_vjp(*ctx.saved_tensors, cotangent),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def with_custom_op(x: torch.Tensor) -> torch.Tensor:
    return by_hand(x)


def with_hostline(x: torch.Tensor) -> torch.Tensor:
    return pure_callback(square, x, x, vjp=square_vjp)


def operands(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.arange(float(SIZE)).to(device).requires_grad_()
    return x, torch.full((SIZE,), 3.0).to(device)


def step(layer: Callable[..., Any], x: torch.Tensor, cotangent: torch.Tensor) -> tuple[Any, Any]:
    y = layer(x)
    return y, torch.autograd.grad(y, x, cotangent)[0]


def check(y: torch.Tensor, gradient: torch.Tensor) -> None:
    np.testing.assert_array_equal(y.numpy(force=True), np.arange(SIZE) ** 2)
    np.testing.assert_array_equal(gradient.numpy(force=True), np.arange(SIZE) * 6)


def on_cpu(seconds: float) -> None:
    print(f"{'forward and backward':24}{'custom_op':>12}{'pure_callback':>16}  ratio (95%)")
    for name, prepare in {
        "compiled (target: 1.2)": functools.partial(torch.compile, fullgraph=True),
        "eager (target: 1.5)": lambda layer: layer,
    }.items():
        layers = map(prepare, (with_custom_op, with_hostline))
        ref, new = (functools.partial(step, layer, *operands("cpu")) for layer in layers)
        check(*ref())
        check(*new())
        found = bench.compare_functions(ref, new, device="cpu", min_time=seconds, max_time=seconds)
        low, high = found.interval
        times = f"{found.ref.median * 1e6:9.1f} us{found.new.median * 1e6:13.1f} us"
        print(f"{name:24}{times}  {found.ratio:.2f} ({low:.2f} to {high:.2f})")


def stalls(name: str, forward: Any, backward: Any, links: int, captured: bool = True) -> None:
    """Reports the stall of `y = forward()`, and that of `gradient = backward(y)`."""
    current = torch.cuda.current_stream()
    stream, stamps = cu.Stream(handle=current.cuda_stream), cu.zeros((links, 2, 2, 2), np.int64)

    def timed(place: Any, work: Callable[..., Any], *args: Any) -> Any:
        cu.spin(stream, WORK_NS)
        cu.stamp(stream, place[0])
        result = work(*args)
        cu.stamp(stream, place[1])
        return result

    def queue() -> tuple[Any, Any]:
        for link in range(links):
            y = timed(stamps[link, 0], forward)
            gradient = timed(stamps[link, 1], backward, y)
        return y.detach(), gradient

    results, rounds = queue(), []
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=current):
            results = queue()
    for _ in range(6):
        graph.replay() if captured else queue()
        hl.current_stream().synchronize()
        rounds.append(np.diff(stamps.numpy()[..., 0])[..., 0] / 1e3)
    check(*results)
    for direction, times in zip(("forward", "backward"), np.concatenate(rounds[1:]).T, strict=True):
        median, worst = np.percentile(times, [50, 99])
        figures = f"median {median:8.1f} us  99th percentile {worst:8.1f} us"
        # The stand-in driver checks the answers, and its times mean nothing.
        print(f"{name:40}{direction:10}{'checked' if cu.standin.active else figures}", flush=True)


def on_gpu(links: int) -> None:
    print(f"{hl.device('cuda').name}; the target of pure_callback is the stall of hl.call")
    x, cotangent = operands("cuda")

    def call(fn: Callable[..., Any], *args: Any) -> torch.Tensor:
        hl.call(fn, *args, out=(out := torch.empty_like(x)))
        return out

    def backward(y: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(y, x, cotangent)[0]

    calls = lambda: call(square, x), lambda _: call(square_vjp, x, cotangent)
    stalls("hl.call, in a graph", *calls, links)
    ours, theirs = (torch.compile(it, fullgraph=True) for it in (with_hostline, with_custom_op))
    stalls("pure_callback, in a graph", lambda: with_hostline(x), backward, links)
    stalls("pure_callback, compiled, in a graph", lambda: ours(x), backward, links)
    stalls("pure_callback, compiled", lambda: ours(x), backward, links, captured=False)
    stalls("custom_op, compiled (cannot be captured)", lambda: theirs(x), backward, links, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="check the answers, briefly")
    options = parser.parse_args()
    if options.device == "cpu":
        on_cpu(0.01 if options.quick else 3.0)
    else:
        with torch.cuda.stream(torch.cuda.Stream()):
            on_gpu(1 if options.quick else 40)


if __name__ == "__main__":
    main()
