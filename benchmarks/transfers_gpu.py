"""Times selections and conversions on a GPU beside plain copies and peers, and checks each.

A share is a plain copy's time over a contender's. For pages, that is one copy of as many bytes
along the same way. For a conversion, it is a copy in the GPU that reads and writes as many bytes.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transfers_peers import batch, why_no_batches

import hostline as hl

TARGET = 0.85
SMALL_PAGES = [512 << power for power in range(6)]  # Their sizes in bytes, up to 16 KiB.
F32, F16, BF16, U8 = torch.float32, torch.float16, torch.bfloat16, torch.uint8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def seconds(run: Callable[[], Any], repeats: int) -> float:
    """The best of three rounds, on the GPU's clock."""
    times = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / repeats)
    return min(times)


def plain_copy(nbytes: int, source: str = "cuda", target: str = "cuda") -> float:
    src, dst = (
        torch.empty(nbytes, dtype=U8, device=d, pin_memory=d == "cpu") for d in (source, target)
    )
    return seconds(lambda: dst.copy_(src, non_blocking=True), 5)


def require_equal(found: Any, expected: Any, name: str) -> None:
    torch.cuda.synchronize()
    if not torch.equal(*(it.cuda().contiguous().view(U8) for it in (found, expected))):
        raise SystemExit(f"{name} gave a wrong answer")


def report(
    name: str, plain: float, own: float, peers: dict[str, float], target: float | None
) -> None:
    verdict = f"; target {target}: {'met' if plain / own >= target else 'MISSED'}" if target else ""
    shares = ", ".join(f"{who} {plain / it:.2f}" for who, it in {"hostline": own, **peers}.items())
    print(f"{name:52} {own * 1e6:8.1f} µs; {shares}{verdict}", flush=True)


class Pages:
    """A quarter of the pages of every layer of one pool, and where they go in another."""

    def __init__(
        self, layers: int, moved: int, nbytes: int, source: str, target: str, indices: str = "cuda"
    ) -> None:
        self.name = f"{source} to {target}, indices on {indices}".replace("cpu", "pinned")
        self.source, self.target = source, target
        shape = (layers, 4 * moved, nbytes // F16.itemsize)
        self.src, self.dst = (
            torch.empty(shape, dtype=F16, device=d, pin_memory=d == "cpu") for d in (source, target)
        )
        self.src.copy_(torch.rand(shape, dtype=F16, device="cuda"))
        self.take, self.put = (
            torch.randperm(4 * moved)[:moved].pin_memory().to(indices) for _ in range(2)
        )
        self.sources = [hl.select(layer, self.take) for layer in self.src]
        self.targets = [hl.select(layer, self.put) for layer in self.dst]

    def move(self) -> None:
        hl.copy(self.sources, self.targets, stream=torch.cuda.current_stream())

    def move_with_torch(self) -> None:
        take, put = self.take.to(self.source), self.put.to(self.target)
        self.dst.index_copy_(1, put, self.src.index_select(1, take).to(self.target))

    def captured(self) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.move()
        return graph.replay

    def time(self, move: Callable[[], None], repeats: int = 5) -> float:
        """Times a way to move the pages, and checks what it has moved."""
        self.dst.zero_()
        best = seconds(move, repeats)
        found, expected = (
            self.dst[:, self.put.to(self.target)],
            self.src[:, self.take.to(self.source)],
        )
        require_equal(found, expected, self.name)
        return best

    def plain(self) -> float:
        return plain_copy(self.src[:, : len(self.take)].nbytes, self.source, self.target)


def time_pages(layers: int, moved: int) -> None:
    print(f"# {layers} layers of {moved} pages of 32 KiB, gathered and scattered")
    for way in [("cuda", "cpu"), ("cpu", "cuda"), ("cpu", "cuda", "cpu"), ("cuda", "cuda")]:
        pages = Pages(layers, moved, 32 << 10, *way)
        plain, peers = pages.plain(), {"torch": pages.time(pages.move_with_torch, 1)}
        target = TARGET if "cpu" in way else None
        report(pages.name, plain, pages.time(pages.move), peers, target)
        report("  in a graph", plain, pages.time(pages.captured()), peers, target)
    times = []
    for _ in range(layers):
        torch.cuda.synchronize()
        start = time.perf_counter()
        pages.move()
        times.append(time.perf_counter() - start)
    print(f"{'queuing all layers':52} {statistics.median(times) * 1e6:8.1f} µs")


def time_small_pages(layers: int, moved: int, sizes: list[int]) -> None:
    print(f"\n# {layers} layers of {moved} smaller pages")
    if reason := why_no_batches():
        print(f"cuMemcpyBatchAsync is skipped: {reason}")
    for nbytes, way in itertools.product(sizes, [("cuda", "cpu"), ("cpu", "cuda")]):
        pages, peers = Pages(layers, moved, nbytes, *way), {}
        if not reason:
            run = batch(pages.src, pages.take, pages.dst, pages.put)
            peers["cuMemcpyBatchAsync"] = pages.time(run, 1)
        report(f"{nbytes} B, {pages.name}", pages.plain(), pages.time(pages.move), peers, None)


def conversions(
    side: int, video: tuple[int, int, int]
) -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    """Yields a name, the source, the destination's type, and the scale and the bias.

    Matrices are squares of `side`. `video` is the number of frames, their height and their width.
    """

    def sample(shape: tuple[int, ...], dtype: Any) -> Any:
        return (torch.rand(shape, device="cuda") * 200).to(dtype)

    def name(dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    pairs = [(U8, F32), (U8, F16), (U8, BF16), (F32, F16), (F32, BF16), (F16, F32), (BF16, F16)]
    pairs += [
        (F32, E4M3),
        (BF16, E4M3),
        (F16, E5M2),
        (E4M3, BF16),
        (E5M2, F32),
        (torch.float64, F32),
    ]
    for source, target in pairs:
        yield (
            f"{name(source)} to {name(target)}",
            sample((side, side), source),
            target,
            {"scale": 0.5},
        )
    rows = {"scale": torch.rand(side, 1, device="cuda")}
    yield "bfloat16 to float8_e4m3fn, a scale for each row", sample((side, side), BF16), E4M3, rows
    columns = {"scale": torch.rand(side, device="cuda")}
    yield (
        "float8_e4m3fn to bfloat16, one for each column",
        sample((side, side), E4M3),
        BF16,
        columns,
    )
    for source, target in [(F32, F16), (BF16, F32), (BF16, E4M3)]:
        yield (
            f"{name(source)} to {name(target)}, transposed",
            sample((side, side), source).T,
            target,
            {},
        )
    frames = sample((*video, 3), U8)
    factors = {"scale": torch.rand(3, device="cuda"), "bias": torch.rand(3, device="cuda")}
    planar = {key: value.view(3, 1, 1) for key, value in factors.items()}
    for target in (F16, F32):
        yield f"1080p uint8 NHWC to {name(target)} NCHW", frames.permute(0, 3, 1, 2), target, planar
        yield f"1080p uint8 NHWC to {name(target)} NHWC", frames, target, factors


def time_conversion(name: str, src: Any, dtype: Any, factors: dict[str, Any]) -> None:
    dst, expected = (torch.empty(src.shape, dtype=dtype, device="cuda") for _ in range(2))

    def with_torch() -> None:
        values = src.float() if factors and src.itemsize < 4 else src
        values = values * factors["scale"] if "scale" in factors else values
        expected.copy_(values + factors["bias"] if "bias" in factors else values)

    own, peer = seconds(lambda: hl.convert(src, dst, **factors), 10), seconds(with_torch, 3)
    require_equal(dst, expected, name)
    report(name, plain_copy((src.nbytes + dst.nbytes) // 2), own, {"torch": peer}, TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small arrays, as a check")
    quick = parser.parse_args().quick
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU and a CUDA build of torch")
    if quick:
        print("With --quick the arrays are small, and the targets do not apply.")
    torch.cuda.set_stream(torch.cuda.Stream())  # cuMemcpyBatchAsync refuses the default stream.
    time_pages(*((2, 2) if quick else (32, 128)))
    time_small_pages(*((2, 2, SMALL_PAGES[:1]) if quick else (16, 512, SMALL_PAGES)))
    print("\n# conversions")
    for case in conversions(*((8, (1, 4, 8)) if quick else (8192, (16, 1080, 1920)))):
        time_conversion(*case)


if __name__ == "__main__":
    main()
