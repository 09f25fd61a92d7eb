"""The transposes that benchmarks/layout.py measures: a list from real programs, and random ones."""

import json
import math
import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

DTYPES = ["uint8", "float16", "float32", "float32", "float64", "complex128"]


@dataclass(frozen=True)
class Case:
    """A dense array of `shape`, to be copied into `numpy.transpose(array, perm)` order."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    perm: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def resized(self, nbytes: int) -> "Case":
        """Halves the longest axis until the array has at most `nbytes`."""
        case = self
        while case.nbytes > nbytes:
            shape = list(case.shape)
            shape[shape.index(max(shape))] //= 2
            case = replace(case, shape=tuple(shape))
        return case


def listed() -> list[Case]:
    entries = json.loads(Path(__file__).with_name("layout_cases.json").read_bytes())
    return [Case(e["name"], e["dtype"], tuple(e["shape"]), tuple(e["perm"])) for e in entries]


def generated(count: int, seed: int, nbytes: int = 200_000_000) -> list[Case]:
    """Ranks 2 to 6 in turn, with uneven extents. One axis in five is narrow, from 2 to 7."""
    rng = random.Random(seed)
    cases = []
    for index in range(count):
        rank, dtype = 2 + index % 5, rng.choice(DTYPES)
        narrow = [rng.randint(2, 7) for _ in range(rank - 1) if rng.random() < 0.25]
        weights = [rng.uniform(0.5, 1.5) for _ in range(rank - len(narrow))]
        left = nbytes / np.dtype(dtype).itemsize / math.prod(narrow)
        wide = [max(2, round(left ** (weight / sum(weights)))) for weight in weights[1:]]
        shape = [*narrow, *wide, max(2, round(left / math.prod(wide)))]
        rng.shuffle(shape)
        perm = list(range(rank))
        while perm == sorted(perm):
            rng.shuffle(perm)
        name = f"{dtype} {'x'.join(map(str, shape))} {''.join(map(str, perm))}"
        cases.append(Case(name, dtype, tuple(shape), tuple(perm)))
    return cases


def in_cache(count: int, seed: int) -> list[Case]:
    """Generated cases from 64 KiB to 6 MiB, evenly spread over the logarithm of the size."""
    rng = random.Random(seed)
    sizes = [round((64 << 10) * 96 ** ((index + 0.5) / count)) for index in range(count)]
    return [generated(5, rng.getrandbits(32), size)[index % 5] for index, size in enumerate(sizes)]


def listed_in_cache() -> list[Case]:
    return [
        Case("attention-heads, 128 tokens", "float16", (1, 128, 32, 128), (0, 2, 1, 3)),
        Case("attention-heads, 512 tokens", "float16", (1, 512, 32, 128), (0, 2, 1, 3)),
        Case("attention-keys, 128 tokens", "float16", (1, 128, 32, 128), (0, 2, 3, 1)),
        Case("matrix", "float32", (512, 512), (1, 0)),
        Case("matrix, uneven", "float32", (500, 520), (1, 0)),
        Case("image", "uint8", (1080, 1920), (1, 0)),
    ]


def sweep(largest: int) -> list[Case]:
    """Four everyday kinds of copy, at sizes from 1 KiB up by factors of four."""
    cases = []
    for power in range(10, largest.bit_length(), 2):
        nbytes = 1 << power
        side = math.isqrt(nbytes // 4)
        heads = max(2, math.isqrt(nbytes // 128))
        cases += [
            Case("matrix", "float32", (side, side), (1, 0)),
            Case("pixels", "uint8", (nbytes // 3, 3), (1, 0)),
            Case("rows", "float16", (heads, nbytes // 128 // heads, 64), (1, 0, 2)),
            Case("dense", "uint8", (nbytes,), (0,)),
        ]
    return cases
