"""Times selections and conversions on a GPU beside plain copies and torch, and checks each.

A share is a plain copy's time over a contender's. For pages, that is one copy of as many bytes
along the same way. For a conversion, it is a copy in the GPU that reads and writes as many bytes.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hostline as hl

TARGET = 0.85
LAYERS, PAGES, MOVED = 32, 512, 128
PAGE = (2, 8, 8, 128)  # 32 KiB of float16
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


def report(name: str, plain: float, own: float, peer: float, target: float | None) -> None:
    verdict = f"; target {target}: {'met' if plain / own >= target else 'MISSED'}" if target else ""
    shares = f"hostline {plain / own:.2f}, torch {plain / peer:.2f}"
    print(f"{name:52} {own * 1e6:8.1f} µs; {shares}{verdict}", flush=True)


class Pages:
    """Some pages of every layer of one pool, and where they go in another."""

    def __init__(self, source: str, target: str, indices: str = "cuda") -> None:
        self.name = f"{source} to {target}, indices on {indices}".replace("cpu", "pinned")
        self.source, self.target = source, target
        shape = (LAYERS, PAGES, *PAGE)
        self.src, self.dst = (
            torch.empty(shape, dtype=F16, device=d, pin_memory=d == "cpu") for d in (source, target)
        )
        self.src.copy_(torch.rand(shape, dtype=F16, device="cuda"))
        self.take, self.put = (
            torch.randperm(PAGES)[:MOVED].pin_memory().to(indices) for _ in range(2)
        )
        self.sources = [hl.select(layer, self.take) for layer in self.src]
        self.targets = [hl.select(layer, self.put) for layer in self.dst]

    def move(self) -> None:
        hl.copy(self.sources, self.targets)

    def move_with_torch(self) -> None:
        take, put = self.take.to(self.source), self.put.to(self.target)
        self.dst.index_copy_(1, put, self.src.index_select(1, take).to(self.target))

    def check(self) -> None:
        self.dst.zero_()
        self.move()
        torch.cuda.synchronize()
        found, expected = (
            self.dst[:, self.put.to(self.target)],
            self.src[:, self.take.to(self.source)],
        )
        require_equal(found, expected, self.name)

    def plain(self) -> float:
        return plain_copy(self.src[:, :MOVED].nbytes, self.source, self.target)

    def captured(self) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.move()
        return graph.replay


def time_pages() -> None:
    print(f"# {LAYERS} layers of {MOVED} pages of 32 KiB, gathered and scattered")
    for way in [("cuda", "cpu"), ("cpu", "cuda"), ("cpu", "cuda", "cpu"), ("cuda", "cuda")]:
        pages = Pages(*way)
        pages.check()
        plain, peer = pages.plain(), seconds(pages.move_with_torch, 1)
        target = TARGET if "cpu" in way else None
        report(pages.name, plain, seconds(pages.move, 5), peer, target)
        report("  in a graph", plain, seconds(pages.captured(), 5), peer, target)
    times = []
    for _ in range(50):
        torch.cuda.synchronize()
        start = time.perf_counter()
        pages.move()
        times.append(time.perf_counter() - start)
    print(f"{'queuing all layers':52} {statistics.median(times) * 1e6:8.1f} µs")


def conversions() -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    """A name, the source, the destination's type, and the scale and the bias."""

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
            sample((8192, 8192), source),
            target,
            {"scale": 0.5},
        )
    rows = {"scale": torch.rand(8192, 1, device="cuda")}
    yield "bfloat16 to float8_e4m3fn, a scale for each row", sample((8192, 8192), BF16), E4M3, rows
    columns = {"scale": torch.rand(8192, device="cuda")}
    yield (
        "float8_e4m3fn to bfloat16, one for each column",
        sample((8192, 8192), E4M3),
        BF16,
        columns,
    )
    for source, target in [(F32, F16), (BF16, F32), (BF16, E4M3)]:
        yield (
            f"{name(source)} to {name(target)}, transposed",
            sample((8192, 8192), source).T,
            target,
            {},
        )
    frames = sample((16, 1080, 1920, 3), U8)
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
    report(name, plain_copy((src.nbytes + dst.nbytes) // 2), own, peer, TARGET)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU and a CUDA build of torch")
    time_pages()
    print("\n# conversions")
    for case in conversions():
        time_conversion(*case)


if __name__ == "__main__":
    main()
