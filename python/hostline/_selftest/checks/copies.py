"""Each route of a copy gives NumPy's answer, and writes nothing else."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import hostline as hl

from .. import cuda as cu
from ..cuda.arrays import View
from ..target import Skip, Target, expect_equal, noise

Place = Callable[[NDArray[Any]], Any]


class Case(NamedTuple):
    """A view of a source of some shape, copied to a dense array or to every other element."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    view: View
    gaps: bool = False


CASES = [
    Case("dense", (300, 200), "uint32", lambda a: a),
    Case("small", (5, 7), "uint64", np.transpose),
    Case("transposed", (301, 203), "uint32", np.transpose),
    Case("transposed bytes", (512, 256), "uint8", np.transpose),
    Case("channels first", (120, 160, 3), "uint16", lambda a: a.transpose(2, 0, 1)),
    Case("reversed and stepped", (300, 200), "uint32", lambda a: a[::-1, 1::2]),
    Case("broadcast", (200,), "uint32", lambda a: np.broadcast_to(a, (100, 200))),
    Case("into gaps", (150, 200), "uint32", np.transpose, gaps=True),
]
# Larger than the staging, so it goes in pieces. The stand-in would take minutes over it.
LARGE = Case("large", (3000, 3100), "uint64", np.transpose)


def _view(array: Any, view: View) -> Any:
    return array.view(view) if isinstance(array, cu.DeviceArray) else view(array)


def _expect_copies(target: Target, route: str, source: Place, destination: Place) -> None:
    for case in CASES:
        for captured in (False, True) if target.is_gpu else (False,):
            _expect_copy(target, route, case, source, destination, captured)
    if target.is_gpu and not target.is_standin:
        _expect_copy(target, route, LARGE, source, destination, captured=False)


def _expect_copy(
    target: Target, route: str, case: Case, source: Place, destination: Place, captured: bool
) -> None:
    values = noise(case.shape, case.dtype)
    moved = case.view(values)
    expected = np.zeros((*moved.shape, 1 + case.gaps), case.dtype)
    src, dst = source(values), destination(expected)
    copy = functools.partial(hl.copy, _view(src, case.view), dst[..., 0], stream=target.stream)
    run: Callable[[], None] = copy
    if captured:
        with target.capture() as run:
            copy()
    run()
    target.stream.synchronize()
    expected[..., 0] = moved
    expect_equal(dst, expected, f"{route}, {case.name}{', captured' * captured}")


def _expect_round_trips(target: Target, memory: str, place: Place) -> None:
    _expect_copies(target, f"from {memory}", place, target.put)
    _expect_copies(target, f"to {memory}", target.put, place)


def device(target: Target) -> None:
    """Copies within the device's memory, overlapping ones too."""
    _expect_copies(target, "within the device", target.put, target.put)
    values = noise((200, 200))
    x = target.put(values)
    hl.transpose(x, out=x, stream=target.stream)
    target.stream.synchronize()
    expect_equal(x, values.T, "a transpose in place")


def pinned(target: Target) -> None:
    """Copies between the GPU and pinned memory."""

    def pin(values: NDArray[Any]) -> NDArray[Any]:
        array = cu.pinned(values.shape, values.dtype, target.index)
        array[...] = values
        return array

    _expect_round_trips(target, "pinned memory", pin)


def pageable(target: Target) -> None:
    """Copies between the GPU and ordinary memory, and within the latter on the GPU's stream."""
    _expect_round_trips(target, "pageable memory", np.array)
    _expect_copies(target, "within the host", np.array, np.array)


def peer(target: Target) -> None:
    """Copies between two GPUs."""
    count = cu.create("cuDeviceGetCount")
    if count < 2:
        raise Skip("there is one GPU")
    other = (target.index + 1) % count
    _expect_round_trips(target, f"cuda:{other}", functools.partial(cu.upload, device=other))
