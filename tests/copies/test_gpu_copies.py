"""Copies in which a GPU's stream takes part: every pair of memories, queued and captured."""

import itertools

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl

MEMORIES = ["gpu", "pinned", "pageable", "other_gpu"]

# Each takes a view of shape (6, 50, 72) of an array of the shape beside it.
LAYOUTS = {
    "dense": ((6, 50, 72), lambda a: a),
    "transposed": ((72, 6, 50), lambda a: a.transpose(1, 2, 0)),
    "reversed": ((50, 72, 6), lambda a: a.transpose(2, 0, 1)[::-1, :, ::-1]),
    "sliced": ((7, 100, 75), lambda a: a[1:, ::2, 2:74]),
}
REPEATED = ((72, 1, 6), lambda a: np.broadcast_to(a.T, (6, 50, 72)))


class Placed:
    """Random contents in one kind of memory, a view of them, and NumPy's twin of both."""

    def __init__(self, memory, shape, view=lambda a: a, dtype=np.uint32):
        if memory == "other_gpu" and cu.create("cuDeviceGetCount") < 2:
            pytest.skip("needs two GPUs")
        self.on_gpu = memory.endswith("gpu")
        if self.on_gpu:
            self.whole = cu.empty(shape, dtype, device=int(memory == "other_gpu"))
        else:
            self.whole = (cu.pinned if memory == "pinned" else np.empty)(shape, dtype)
        self.array = self.whole.view(view) if self.on_gpu else view(self.whole)
        self.expected_whole = np.empty(shape, dtype)
        self.expected = view(self.expected_whole)
        self.shuffle()

    def shuffle(self, seeds=itertools.count()):  # noqa: B008
        noise = np.random.default_rng(next(seeds)).bytes(self.expected_whole.nbytes)
        self.expected_whole.reshape(-1).view(np.uint8)[:] = np.frombuffer(noise, np.uint8)
        if self.on_gpu:
            self.whole.set(self.expected_whole)
        else:
            self.whole[...] = self.expected_whole

    def is_as_expected(self):
        """Compares the gaps too, and waits for no stream."""
        found = self.whole.peek() if self.on_gpu else self.whole
        return found.tobytes() == self.expected_whole.tobytes()


def assert_copied(src, dst, stream):
    stream.synchronize()
    dst.expected[...] = src.expected
    assert dst.is_as_expected()
    assert src.is_as_expected()


@pytest.fixture
def stream(cuda):
    return cu.Stream()


every_pair = pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(MEMORIES, MEMORIES))
)


@every_pair
def test_every_pair_of_layouts(stream, source, target):
    sources = [Placed(source, *layout) for layout in [*LAYOUTS.values(), REPEATED]]
    for src, layout in itertools.product(sources, LAYOUTS.values()):
        dst = Placed(target, *layout)
        hl.copy(src.array, dst.array, stream=stream)
        assert_copied(src, dst, stream)


@every_pair
def test_a_copy_waits_for_its_stream_and_the_caller_does_not(stream, source, target):
    src, dst = Placed(source, *LAYOUTS["sliced"]), Placed(target, *LAYOUTS["reversed"])
    with cu.Latch(stream) as latch:
        hl.copy(src.array, dst.array, stream=stream)
        assert dst.is_as_expected()
        src.shuffle()
    assert_copied(src, dst, stream)
    assert not latch.expired


@every_pair
def test_each_replay_copies_what_the_source_holds_then(stream, source, target):
    src, dst = Placed(source, *LAYOUTS["sliced"]), Placed(target, *LAYOUTS["sliced"])
    with cu.capture(stream) as graph:
        hl.copy(src.array, dst.array, stream=stream)
    assert dst.is_as_expected()
    for _ in range(2):
        src.shuffle()
        graph.replay()
        assert_copied(src, dst, stream)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16"])
@pytest.mark.parametrize("skew", [0, 1])
def test_tiles_of_every_element_size_at_any_address(stream, dtype, skew):
    nbytes = 131 * 203 * np.dtype(dtype).itemsize
    src = Placed("gpu", nbytes + skew, lambda a: a[skew:].view(dtype).reshape(131, 203).T, "u1")
    dst = Placed("gpu", nbytes + skew, lambda a: a[skew:].view(dtype).reshape(203, 131), "u1")
    hl.copy(src.array, dst.array, stream=stream)
    assert_copied(src, dst, stream)


@pytest.mark.parametrize(
    ("source", "target"),
    [(np.s_[:, :], np.s_[::-1, :]), (np.s_[1:], np.s_[:-1]), (np.s_[:, :-1], np.s_[:, 1:])],
)
@pytest.mark.parametrize("captured", [False, True])
def test_overlap_is_as_through_a_temporary(stream, source, target, captured):
    both = Placed("gpu", (150, 150))
    if captured:
        with cu.capture(stream) as graph:
            hl.copy(both.array[source], both.array[target], stream=stream)
        graph.replay()
    else:
        hl.copy(both.array[source], both.array[target], stream=stream)
    stream.synchronize()
    both.expected[target] = both.expected[source].copy()
    assert both.is_as_expected()


@pytest.mark.parametrize("inward", [True, False])
def test_a_pageable_copy_of_many_pieces_can_be_replayed(stream, inward):
    host = Placed("pageable", (701, 410), lambda a: a[::-1, 3:], "c16")
    gpu = Placed("gpu", (407, 701), np.transpose, "c16")
    src, dst = (host, gpu) if inward else (gpu, host)
    with cu.capture(stream) as graph:
        hl.copy(src.array, dst.array, stream=stream)
    for _ in range(2):
        src.shuffle()
        graph.replay()
        assert_copied(src, dst, stream)


@pytest.mark.standin
def test_staging_grows_with_neither_the_array_nor_the_queue(stream):
    src = Placed("pinned", (3, 3000, 512), lambda a: a.transpose(1, 0, 2), "c16")
    dst = Placed("gpu", (3000, 3, 512), dtype="c16")
    before = cu.standin.live()["device_bytes"]
    with cu.Latch(stream):
        for _ in range(2):
            hl.copy(src.array, dst.array, stream=stream)
        assert cu.standin.live()["device_bytes"] - before <= 32 << 20
    assert_copied(src, dst, stream)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("source", "src_layout", "dst_layout", "launches", "plain_copies"),
    [
        ("gpu", "dense", "dense", 0, 1),
        ("gpu", "reversed", "reversed", 0, 1),
        ("gpu", "transposed", "sliced", 1, 0),
        ("pinned", "transposed", "transposed", 0, 1),
        ("pinned", "transposed", "dense", 1, 1),
    ],
)
def test_a_copy_takes_the_fewest_operations(
    stream, source, src_layout, dst_layout, launches, plain_copies
):
    src, dst = Placed(source, *LAYOUTS[src_layout]), Placed("gpu", *LAYOUTS[dst_layout])
    functions = ["cuLaunchKernel", "cuMemcpyAsync"]
    before = np.array([cu.standin.calls(function) for function in functions])
    hl.copy(src.array, dst.array, stream=stream)
    made = [cu.standin.calls(function) for function in functions] - before
    assert made.tolist() == [launches, plain_copies]
    assert_copied(src, dst, stream)


@pytest.mark.standin
def test_a_copy_with_no_memory_for_its_temporary_writes_nothing(stream):
    both = Placed("gpu", (1111, 77), dtype="c16")
    with cu.standin.limit_memory(0), pytest.raises(MemoryError, match="cannot allocate"):
        hl.copy(both.array[::-1], both.array, stream=stream)
    stream.synchronize()
    assert both.is_as_expected()


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(stream):
    src, dst = Placed("gpu", (65537, 32771), np.transpose, "u1"), cu.empty((32771, 65537), "u1")
    hl.copy(src.array, dst, stream=stream)
    found = dst.numpy(stream)
    assert all(np.array_equal(found[row], src.expected[row]) for row in range(32770, -1, -331))
