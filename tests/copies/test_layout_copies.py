"""`copy`, `transpose` and `contiguous` on every device, with NumPy as the oracle."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import hostline as hl
from support.samples import ALL_TYPES, assert_same, noise, on

SIZES = ["uint8", "int16", "float32", "float64", "complex128", "V3", "V6", "V12", "V40"]
EXTENTS = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 15, 16, 17, 33, 64, 70])
SHAPES = st.lists(EXTENTS, max_size=5).filter(lambda shape: math.prod(shape) < 10_000).map(tuple)


@st.composite
def placements(draw, shape, itemsize, is_source):
    """Strides, the first element's offset, and the bytes that hold them all."""
    strides, step = [0] * len(shape), itemsize
    for axis in draw(st.permutations(range(len(shape)))):
        step = step * draw(st.sampled_from([1, 1, 1, 2])) + draw(st.sampled_from([0, 0, 0, 1, 12]))
        strides[axis] = step * draw(st.sampled_from([1, 1, 1, -1, 0 if is_source else 1]))
        step *= max(1, shape[axis])
    below = sum(-s * max(0, n - 1) for s, n in zip(strides, shape, strict=True) if s < 0)
    offset = below + draw(st.integers(0, 17))
    return tuple(strides), offset, offset + step


@settings(max_examples=150)
@given(shape=SHAPES, dtype=st.sampled_from(SIZES), overlapping=st.booleans(), data=st.data())
def test_any_strides_on_both_sides(device, shape, dtype, overlapping, data):
    itemsize = np.dtype(dtype).itemsize
    src_strides, src_at, src_end = data.draw(placements(shape, itemsize, is_source=True))
    dst_strides, dst_at, dst_end = data.draw(placements(shape, itemsize, is_source=False))
    apart = 0 if overlapping else src_end
    expected = noise((max(src_end, apart + dst_end),), "uint8")
    memory = on(device, expected)

    hl.copy(
        memory.buffer.view(shape, dtype, src_strides, src_at),
        memory.buffer.view(shape, dtype, dst_strides, apart + dst_at),
    )
    values = np.ndarray(shape, dtype, expected, src_at, src_strides).copy()
    np.ndarray(shape, dtype, expected, apart + dst_at, dst_strides)[...] = values
    assert_same(memory, expected)


@settings(max_examples=100)
@given(shape=SHAPES, dtype=st.sampled_from(ALL_TYPES), data=st.data())
def test_transpose_is_numpys(device, shape, dtype, data):
    axes = data.draw(st.none() | st.permutations(range(len(shape))))
    values = noise(shape, dtype)
    result = hl.transpose(on(device, values), axes)
    assert_same(result, values.transpose(axes))
    assert result.device == device
    assert result.strides == hl.empty(result.shape, dtype, "cpu").strides


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((2051, 1103), "float32", (1, 0)),
        ((4096, 2304), "uint8", (1, 0)),
        ((3, 1001, 1003, 3), "uint8", (0, 3, 1, 2)),
        ((3, 1001, 3003), "uint8", (1, 2, 0)),
        ((1801, 1703, 3), "uint8", (1, 0, 2)),
        ((37, 41, 13, 43, 7), "float16", (3, 0, 4, 2, 1)),
        ((3, 5, 700_001), "uint8", (1, 0, 2)),
    ],
)
def test_arrays_large_enough_for_threads_and_streaming(shape, dtype, axes):
    values = noise(shape, dtype)
    assert_same(hl.transpose(values, axes), values.transpose(axes))


def test_more_than_two_to_the_31_elements():
    rows = 2**16 + 1
    column = noise((rows, 1), "uint8")
    out = np.empty((rows, 2**15), np.uint8)
    hl.copy(np.broadcast_to(column, out.shape), out)
    assert_same(hl.transpose(out[:, :: 2**15 - 1]), np.stack([column[:, 0]] * 2))


def test_a_square_is_transposed_in_place():
    values = noise((700, 700), "float32")
    expected = values.T.copy()
    assert hl.transpose(values, out=values) is values
    assert_same(values, expected)


def test_contiguous_always_copies():
    values = noise((5, 6), "int32")
    for source in (values, values[::-1, ::2]):
        result = hl.contiguous(source)
        assert type(result) is np.ndarray and result.flags.c_contiguous and result.flags.writeable
        assert not np.shares_memory(result, values)
        assert_same(result, source)


def test_rank_64():
    values = noise((2,) * 10, "int16")
    view = hl.asview(values).buffer.view((2,) * 10 + (1,) * 54, "int16")
    result = hl.transpose(view)
    assert_same(result.buffer.view((2,) * 10, "int16"), values.T)


@pytest.mark.parametrize(
    "axes", [(-1, 0, -2), [2, 0, 1], np.array([2, 0, 1]), (np.int8(-1), np.uint64(0), 1)]
)
def test_axes_are_spelled_as_in_numpy(axes):
    values = noise((2, 3, 4), "float32")
    assert_same(hl.transpose(values, axes), values.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ((0, 1, 1), ValueError, "axis 1 repeats"),
        ((0, 2, -1), ValueError, "axis -1 repeats"),
        ((0, 1, 3), ValueError, "axis 3 is out of range.*-3 to 2"),
        ((0, 1, -4), ValueError, "axis -4 is out of range"),
        ((1, 0), ValueError, r"axes \(1, 0\) do not match an array of rank 3"),
        ((0, 1, 2.0), TypeError, "axes"),
    ],
)
def test_bad_axes_write_nothing(device, axes, error, message):
    before = np.zeros((2, 2, 2), "int32")
    out = on(device, before)
    with pytest.raises(error, match=message):
        hl.transpose(on(device, before + 1), axes, out=out)
    assert_same(out, before)


@pytest.mark.parametrize(
    ("view", "error", "message"),
    [
        (((3, 2), "int32"), ValueError, r"\(2, 3\).*\(3, 2\)"),
        (((2, 3), "float32"), TypeError, "int32.*float32"),
        (((2, 3), "int32", (0, 4)), ValueError, "overlap"),
        (((2, 3), "int32", (8, 4)), ValueError, "overlap"),
        (((2, 3), "int32", (12, 3)), ValueError, "overlap"),
        (((2, 3), "int32", (2**62, 2**62)), ValueError, "overflows"),
    ],
)
def test_a_bad_destination_is_not_written(device, view, error, message):
    before = np.zeros(6, "int32")
    memory = on(device, before)
    with pytest.raises(error, match=message):
        hl.copy(on(device, np.ones((2, 3), "int32")), memory.buffer.view(*view))
    assert_same(memory, before)


def test_axes_that_interleave_without_touching_are_a_destination(device):
    memory = on(device, np.zeros(8, "int32"))
    hl.copy(np.array([[1, 2, 3], [4, 5, 6]], "int32"), memory.buffer.view((2, 3), "int32", (12, 8)))
    assert memory.numpy().tolist() == [1, 0, 2, 4, 3, 5, 0, 6]


def test_numpy_destinations_that_are_refused():
    ones, out = np.ones(3, "int32"), np.zeros(3, "int32")
    with pytest.raises(ValueError, match="overflows"):
        hl.copy(ones, as_strided(out, (3,), (2**62,)))
    out.flags.writeable = False
    with pytest.raises((ValueError, BufferError), match="read-only"):
        hl.copy(ones, out)
    assert not out.any()


def helpers_after_a_large_copy():
    hl.transpose(np.ones((9, 9)))
    x = np.arange(1 << 21, dtype="int32").reshape(2048, 1024)
    threads = len(os.listdir("/proc/self/task"))
    assert (hl.transpose(x) == x.T).all()
    return len(os.listdir("/proc/self/task")) - threads


def copy_on_one_thread():
    assert helpers_after_a_large_copy() == 0


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [("HOSTLINE_SIMD", "sse9", "portable"), ("HOSTLINE_THREADS", "0", "whole number from 1")],
)
def test_a_bad_setting_lists_the_valid_values(run_script, name, value, valid):
    message = run_script(copy_on_one_thread, env={name: value}, status=1).stderr.splitlines()[-1]
    assert message.startswith("ValueError") and f'{name}="{value}"' in message and valid in message


def test_the_settings_cap_a_copy(run_script):
    run_script(copy_on_one_thread, env={"HOSTLINE_THREADS": "1", "HOSTLINE_SIMD": "portable"})


def test_a_forked_child_has_helpers_of_its_own_within_its_affinity(run_script):
    def child():
        def in_a_child(cpus):
            if not (child := os.fork()):
                os.sched_setaffinity(0, cpus)
                os._exit(helpers_after_a_large_copy())
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        helpers, cpus = helpers_after_a_large_copy(), os.sched_getaffinity(0)
        again = helpers_after_a_large_copy()
        print(helpers, in_a_child(cpus), in_a_child({min(cpus)}), again)

    parent, child, confined, again = map(int, run_script(child).stdout.split())
    assert parent < len(os.sched_getaffinity(0))
    assert (child, confined, again) == (parent, 0, 0)


def test_the_benchmark_runs(run_script, tmp_path):
    for module in ("jax", "matplotlib", "torch"):
        pytest.importorskip(module)
    script, chart = Path(__file__).parents[2] / "benchmarks/layout.py", tmp_path / "chart.png"
    output = run_script(script, "--quick", "--chart", chart, timeout=280).stdout
    assert output.count("geometric mean") >= 8 and chart.read_bytes().startswith(b"\x89PNG")


def test_new_memory_is_not_cleared_all_at_once_between_two_signals(run_script):
    """Each block writes to every huge page of the result."""

    def child():
        import mmap
        import signal

        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * mmap.PAGESIZE

        x, sizes = np.zeros((1 << 19, 512), np.float32), [resident()]
        signal.signal(signal.SIGALRM, lambda *_: sizes.append(resident()))
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        result = hl.transpose(x)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert max(np.diff([*sizes, resident()])) < 0.9 * result.nbytes

    run_script(child, env={"HOSTLINE_THREADS": "1"})
