"""Arrays in any memory, each with a NumPy twin that says what it should hold."""

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl

ON_A_GPU = ["gpu", "pinned", "pageable", "other_gpu"]
WAYS = ["queued", "queue", "commands", "captured"]


def prepare(way, device, operation, *operands, **keywords):
    """A function that does `operation` on `device`, and waits for it."""
    stream = device.create_stream()

    def on_queue(method, *args, **more):
        done = device.create_semaphore()
        method(*args, **more, signal=[(done, 1)])
        assert done.wait(1, timeout=60)

    if way == "queue":
        return lambda: on_queue(getattr(device, f"queue_{operation}"), *operands, **keywords)
    if way == "commands":
        commands = device.create_command_buffer()
        getattr(commands, operation)(*operands, **keywords)
        commands.end()
        return lambda: on_queue(device.queue_execute, commands)
    if way == "queued":
        return lambda: (
            getattr(hl, operation)(*operands, **keywords, stream=stream),
            stream.synchronize(),
        )
    if device.kind != "cuda":
        pytest.skip("only a GPU's streams are captured")
    with cu.capture(cu.Stream()) as graph:
        getattr(hl, operation)(*operands, **keywords, stream=graph.stream)
    # A graph is replayed on any stream, which then has to tell of its failure.
    other = cu.Stream()
    return lambda: (graph.replay(other), hl.as_stream(other).synchronize())


def memory_of(device):
    return "gpu" if device.kind == "cuda" else "pageable"


class Twin:
    """`values` in `memory`. `array` is `view` of them, and `expected` the same of NumPy's."""

    def __init__(self, values, memory, view=lambda a: a):
        if memory == "other_gpu" and cu.create("cuDeviceGetCount") < 2:
            pytest.skip("needs two GPUs")
        self.expected_whole = np.array(values, order="C")
        shape, dtype = self.expected_whole.shape, self.expected_whole.dtype
        if memory == "pageable":
            self.whole = np.empty(shape, dtype)
        else:
            device = "cuda:1" if memory == "other_gpu" else "cuda:0"
            self.whole = hl.empty(shape, dtype, device, pinned=memory == "pinned")
        self.array, self.expected = view(self.whole), view(self.expected_whole)
        self.set(self.expected_whole)

    def set(self, values):
        self.expected_whole[...] = values
        hl.copy(self.expected_whole, self.whole)

    def shuffle(self, rng):
        self.set(noise(rng, self.expected_whole.shape, self.expected_whole.dtype))

    def read(self):
        return np.array(hl.asview(self.whole).numpy())

    def check(self):
        """Compares the gaps too. Any NaN stands for any other."""
        found, expected = self.read(), self.expected_whole
        with np.errstate(invalid="ignore"):
            both_nan = (found != found) & (expected != expected)
        found[both_nan] = expected[both_nan]
        if found.tobytes() != expected.tobytes():
            np.testing.assert_array_equal(found, expected)
            raise AssertionError("the signs of zeros differ")


def noise(rng, shape, dtype):
    """Random bits."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


def strided(rng, shape, dtype, memory):
    """Noise of `shape`, with its axes in any order, and some stepped, padded or reversed."""
    order = rng.permutation(len(shape))
    steps = [int(rng.choice([1, 1, 1, -1, 2])) for _ in shape]
    extents = [
        n * abs(step) + int(rng.choice([0, 0, 3])) for n, step in zip(shape, steps, strict=True)
    ]
    cut = tuple(slice(0, n * abs(step)) for n, step in zip(shape, steps, strict=True))

    def view(whole):
        ordered = whole.transpose(tuple(int(axis) for axis in np.argsort(order)))
        return ordered[cut][tuple(slice(None, None, step) for step in steps)]

    return Twin(noise(rng, [extents[axis] for axis in order], dtype), memory, view)
