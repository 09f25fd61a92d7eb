"""Copies on the CPU other than transposes: stepped slices, pages of a cache, and conversions."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of its types)
import numpy as np
import onednn
import torch
from layout_contenders import Contender, noise, plain_copies, same_bits, xla

import hostline as hl

# A name, the bytes that a plain copy of the same traffic has, and the contenders.
Workload = tuple[str, int, list[Contender]]

ALL, EVERY_2ND, EVERY_3RD = slice(None), slice(None, None, 2), slice(None, None, 3)
STEPS = {
    "out[:, ::2] = x": ((ALL, ALL), (ALL, EVERY_2ND)),
    "out[:, ::3] = x": ((ALL, ALL), (ALL, EVERY_3RD)),
    "out[:] = x[:, ::2]": ((ALL, EVERY_2ND), (ALL, ALL)),
    "out[:, ::2] = x[:, ::2]": ((ALL, EVERY_2ND), (ALL, EVERY_2ND)),
    "out[::2] = x": ((ALL, ALL), (EVERY_2ND, ALL)),
}
PAGE_BYTES = [512, 1024, 2048, 4096, 8192, 16384, 32768]
CONVERSIONS = [
    ("float32", "float16"),
    ("float32", "bfloat16"),
    ("bfloat16", "float32"),
    ("float16", "bfloat16"),
    ("uint8", "float32"),
    ("float32", "int8"),
    ("float32", "float8_e4m3fn"),
    ("bfloat16", "float8_e4m3fn"),
    ("float8_e4m3fn", "bfloat16"),
    ("float8_e5m2", "float16"),
]


def writers(out: Any, expected: Any, runs: dict[str, Callable[[], Any]]) -> list[Contender]:
    """Contenders that each write `out`, which is zero wherever they do not."""

    def write(run: Callable[[], Any]) -> Any:
        run()
        return out

    spoil = functools.partial(out.view(np.uint8).fill, 0)
    return [
        Contender(name, functools.partial(write, run), expected, spoil=spoil)
        for name, run in runs.items()
    ]


def plain_copies_of(nbytes: int) -> list[Contender]:
    return plain_copies(noise((nbytes,), "uint8"), np.empty(nbytes, np.uint8))


def tensor(array: Any) -> Any:
    """torch takes no array of ml_dtypes."""
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def stepped(sides: list[int]) -> Iterator[Workload]:
    for side in sides:
        for dtype in ("uint8", "float16", "float32", "float64"):
            for name, (taken, written) in STEPS.items():
                x = noise(tuple(side * (it.step or 1) for it in taken), dtype)[taken]
                out = np.zeros([side * (it.step or 1) for it in written], dtype)
                expected = out.copy()
                expected[written] = x
                runs: dict[str, Callable[[], Any]] = {
                    "hostline": functools.partial(hl.copy, x, out[written]),
                    "NumPy": functools.partial(np.copyto, out[written], x),
                }
                yield f"{name}, {dtype}", x.nbytes, writers(out, expected, runs)


def pages(layers: int, layer_bytes: int, page_bytes: int) -> Iterator[Workload]:
    """Moves half of each layer's pages between its pool and a dense array of `layer_bytes`."""
    count, page = layer_bytes // page_bytes, (2, page_bytes // 256, 64)
    pool, dense = (noise((layers, length, *page), "float16") for length in (2 * count, count))
    index = np.random.default_rng(0).permutation(2 * count)[:count]
    selections, rows = [hl.select(layer, index) for layer in pool], list(dense)
    t_index, t_layers = tensor(index), list(zip(tensor(pool), tensor(dense), strict=True))
    plain, gathered = plain_copies_of(dense.nbytes), pool.take(index, axis=1)

    gathers: dict[str, Callable[[], Any]] = {
        "hostline": lambda: hl.copy(selections, rows),
        # The default mode goes through a buffer.
        "NumPy": lambda: pool.take(index, axis=1, out=dense, mode="clip"),
        "torch": lambda: [torch.index_select(p, 0, t_index, out=d) for p, d in t_layers],
    }
    yield (
        f"pages of {page_bytes} B, gathered",
        dense.nbytes,
        plain + writers(dense, gathered, gathers),
    )

    dense[...], scattered = gathered, np.zeros_like(pool)
    scattered[:, index] = dense
    scatters: dict[str, Callable[[], Any]] = {
        "hostline": lambda: hl.copy(rows, selections),
        "NumPy": lambda: pool.__setitem__((ALL, index), dense),
        "torch": lambda: [p.index_copy_(0, t_index, d) for p, d in t_layers],
    }
    yield (
        f"pages of {page_bytes} B, scattered",
        dense.nbytes,
        plain + writers(pool, scattered, scatters),
    )


def frames(count: int, dtype: str, compiles: bool) -> Workload:
    """1080p uint8 NHWC to normalised NCHW. Every way of torch's writes an existing array."""
    x = np.random.default_rng(0).integers(0, 256, (count, 1080, 1920, 3), np.uint8)
    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
    scale, bias = (it.reshape(3, 1, 1) for it in (1 / (255 * deviation), -mean / deviation))
    planes = x.transpose(0, 3, 1, 2)
    expected = (planes * scale + bias).astype(dtype, order="C")
    out = np.empty_like(expected)
    t, t_out, t_scale, t_bias = tensor(x), tensor(out), tensor(scale), tensor(bias)
    t_planes, factors = t.permute(0, 3, 1, 2), (t_scale.to(t_out.dtype), t_bias.to(t_out.dtype))

    def in_place(source: Any, target: Any) -> None:
        target.copy_(source).mul_(factors[0]).add_(factors[1])

    def addcmul(source: Any, target: Any) -> None:
        torch.addcmul(factors[1], target.copy_(source), factors[0], out=target)

    def by_frame(way: Callable[[Any, Any], None]) -> None:
        for source, target in zip(t_planes, t_out, strict=True):
            way(source, target)

    def expression(t: Any, target: Any) -> None:
        target.copy_(t.permute(0, 3, 1, 2).float() * t_scale + t_bias)

    eager: list[Callable[[], Any]] = [
        lambda: expression(t, t_out),
        lambda: torch.addcmul(t_bias, t_planes, t_scale, out=t_out),
        *(functools.partial(way, t_planes, t_out) for way in (in_place, addcmul)),
        *(functools.partial(by_frame, way) for way in (in_place, addcmul)),
    ]
    peers = [peer for run in eager for peer in writers(out, expected, {"torch": run})]
    if compiles:
        compiled = functools.partial(torch.compile(expression, dynamic=False), t, t_out)
        compiled()
        peers += writers(out, expected, {"torch.compile": compiled})
    for peer in peers:
        # torch rounds after each step, or fuses the two.
        peer.tolerance = 8 * float(np.finfo(dtype).eps)
    own = {"hostline": lambda: hl.convert(planes, out, scale=scale, bias=bias)}
    nbytes = (x.nbytes + out.nbytes) // 2
    contenders = plain_copies_of(nbytes) + writers(out, expected, dict(own)) + peers
    return f"{count} frames to {dtype}", nbytes, contenders


def conversions(side: int) -> Iterator[Workload]:
    values = np.random.default_rng(0).standard_normal((side, side), np.float32)
    # Whole numbers get the same answer from peers that truncate and from those that round.
    whole = np.rint(np.abs(values) * 20).clip(0, 127)
    for source, target in CONVERSIONS:
        x = (whole if "int" in source + target else values).astype(np.dtype(source))
        out = x.astype(np.dtype(target))
        converted, nbytes = out.copy(), (x.nbytes + out.nbytes) // 2
        for order, axes in {"": (0, 1), ", transposed": (1, 0)}.items():
            src, expected = x.transpose(axes), converted.transpose(axes).copy()
            runs: dict[str, Callable[[], Any]] = {
                "hostline": functools.partial(hl.convert, src, out),
                "NumPy": functools.partial(np.copyto, out, src, casting="unsafe"),
                "torch": functools.partial(tensor(out).copy_, tensor(x).permute(axes)),
            }
            # oneDNN rounds some numbers twice. Where its answer differs, it is no peer.
            if (reorder := onednn.reorder(src, out)) and same_bits(reorder(), expected):
                runs["oneDNN"] = reorder
            contenders = [*writers(out, expected, runs), xla(x, axes, expected, "cpu")]
            yield f"{source} to {target}{order}", nbytes, plain_copies_of(nbytes) + contenders
