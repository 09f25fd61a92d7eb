"""What a check works with, and how it fails."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import hostline as hl

from . import cuda as cu

Figures = dict[str, float]


class Skip(Exception):
    """The machine lacks what the check needs."""


def expect(condition: object, complaint: str) -> None:
    """`assert`, also under `python -O`."""
    if not condition:
        raise AssertionError(complaint)


def read(array: Any) -> NDArray[Any]:
    """The contents now, wherever the array is."""
    return array.peek() if isinstance(array, cu.DeviceArray) else np.asarray(array)


def expect_equal(array: Any, expected: ArrayLike, what: str) -> None:
    found = read(array)
    expected = np.broadcast_to(expected, found.shape)
    wrong = np.argwhere(found != expected)
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {found.size} elements are wrong; "
            f"at {at} is {found[at]}, not {expected[at]}"
        )


def noise(shape: tuple[int, ...], dtype: DTypeLike = np.uint32) -> NDArray[Any]:
    """Seeded integers that use all of their bits."""
    return np.random.default_rng(0).integers(0, np.iinfo(str(np.dtype(dtype))).max, shape, dtype)


class Target:
    """The device under test, and a stream on it. A GPU's arrays come straight from the driver."""

    def __init__(self, uri: str | None) -> None:
        self.device = hl.device(uri)
        self.index = self.device.index
        self.is_gpu = self.device.kind == "cuda"
        self.is_standin = self.is_gpu and cu.is_standin()
        self.stream = self.device.create_stream()

    @property
    def cuda_stream(self) -> cu.Stream:
        return cu.Stream(self.index, handle=self.stream.__cuda_stream__()[1])

    def put(self, values: ArrayLike) -> Any:
        """A copy in the device's memory."""
        return cu.upload(values, self.index) if self.is_gpu else np.array(values)

    def add_one(self, array: Any) -> None:
        """Queues work that is not a call, where the device has such: a kernel."""
        if self.is_gpu:
            cu.add(self.cuda_stream, array, 1)
        else:
            hl.call(np.add, array, 1, out=array, stream=self.stream)

    @contextlib.contextmanager
    def capture(self) -> Iterator[Callable[[], None]]:
        """Captures the block on a GPU's stream, and gives what replays it."""
        cu.spin(self.cuda_stream, 0)  # Loads the kernels.
        with cu.capture(self.cuda_stream) as graph:
            yield graph.replay
