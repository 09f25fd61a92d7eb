"""Selections as a call's arguments and outputs, and `on_error="keep"`."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hostline as hl
from support.call_tools import PATIENCE, Tensor, explode, held, put
from support.isolated_objects import Worker
from support.placing import Twin, strided
from support.step_tools import FORMS, REPLAYED, SIZES, Step, cases, memories, rows

WRITING = ["call", "in_place", "unjoined"]


@cases()
@pytest.mark.parametrize("size", SIZES)
def test_the_function_sees_and_writes_the_live_rows_alone(where, way, form, size):
    x, out = (Twin(rows(6, SIZES[size], start), memories(where)[0]) for start in (0, -99))
    index, count = (Twin(values, memories(where)[0]) for values in ([0, 0, 0, 0], [0]))
    seen = []

    def double(a):
        assert a.flags.c_contiguous and not a.flags.writeable
        seen.append(a.copy())
        return a * 2

    arg, result = (hl.select(it.array, index.array, count=count.array) for it in (x, out))
    step = Step(where, way, form, double, arg, out=result)
    # What lies past the count is never looked at.
    for live in [4, 1], [], [5, 0, 3, 2], [2]:
        index.set(live + [-7] * (4 - len(live))), count.set([len(live)]), x.set(x.expected + 1)
        assert step.run() == []
        np.testing.assert_array_equal(seen.pop(), x.expected[live], strict=True)
        if form != "notify":
            out.expected[live] = x.expected[live] * 2
        out.check()


@cases(["eager", "recorded", "queue"], ["call"])
@settings(max_examples=30)
@given(seed=st.integers(0, 2**32))
def test_any_axis_strides_and_memory(where, way, form, seed):
    rng = np.random.default_rng(seed)
    form = rng.choice(WRITING[:2] if way == "queue" else FORMS)
    shape = [int(n) for n in rng.choice([1, 2, 3, 7], rng.integers(1, 4))]
    shape[rng.integers(len(shape))] *= int(rng.choice([1, 300]))
    axis, dtype = int(rng.integers(-len(shape), len(shape))), rng.choice(["u1", "i2", "i4", "c16"])
    extent, on_error = shape[axis], [0, 3, "keep"][rng.integers(3)]
    limit = int(rng.integers(0, extent + 1))

    def selection():
        array = strided(rng, shape, dtype, rng.choice(memories(where)))
        kind = rng.choice(["none", "list", "int32", "int64"])
        index = np.arange(extent) if kind == "none" else rng.permutation(extent)[:limit]
        given = None if kind == "none" else index.tolist()
        if kind.startswith("int"):
            given = Twin(index.astype(kind), rng.choice(memories(where))).array
        return array, index, hl.select(array.array, given, count=count.array, axis=axis)

    count = Twin(np.zeros((), rng.choice(["i8", "u4", "i2"])), rng.choice(memories(where)))
    (x, x_index, arg), (out, out_index, result), seen = selection(), selection(), []

    def copy(a):
        seen.append(a.copy())
        assert not fails
        return a

    step = Step(where, way, form, copy, arg, out=result, on_error=on_error)
    for fails in False, True, False:
        count.set(n := int(rng.integers(0, limit + 1))), x.shuffle(rng)
        assert len(step.run()) == fails
        live = np.take(x.expected, x_index[:n], axis)
        assert (seen[-1].shape, seen[-1].tobytes()) == (live.shape, live.tobytes())
        if form != "notify" and not (fails and on_error == "keep"):
            written = on_error if fails else np.moveaxis(live, axis, 0)
            np.moveaxis(out.expected, axis, 0)[out_index[:n]] = written
        out.check()


@cases(["eager", *REPLAYED])
@pytest.mark.parametrize("size", SIZES)
def test_steps_queued_ahead_each_have_their_own_rows(where, way, form, size):
    expected, seen = rows(5, SIZES[size]), []
    x, index, count = put(expected, where), put([0, 0, 0], where), put([0], where)
    lives = [[3], [0, 4, 1], [], [4, 3], [2]]
    indices = [put(live + [0] * (3 - len(live)), where) for live in lives]
    live_rows = hl.select(x, index, count=count)
    step = Step(where, way, form, lambda a: seen.append(len(a)) or a + 1, live_rows, out=live_rows)
    with held(step.stream):
        for live, positions in zip(lives, indices, strict=True):
            hl.copy(positions, index, stream=step.stream)
            hl.fill(count, len(live), stream=step.stream)
            step.start()
            expected[live] += form != "notify"
    assert step.wait() == [] and seen == [1, 3, 0, 2, 1]
    np.testing.assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("fails", [False, True])
def test_an_unjoined_call_reads_its_index_and_count_once(device, stream, size, fails):
    for memory in memories(device.kind):
        x, index, count = (Twin(it, memory) for it in (rows(4, SIZES[size]), [3, 1], [1]))
        live = hl.select(x.array, index.array, count=count.array)
        fn = explode if fails else np.negative
        task = hl.call(fn, live, out=live, join=False, on_error=5, stream=stream)
        hl.fill(index.array, 0, stream=stream), hl.fill(count.array, 2, stream=stream)
        task.join()
        with pytest.raises(hl.CallbackError) if fails else contextlib.nullcontext():
            stream.synchronize()
        x.expected[3] = 5 if fails else -x.expected[3]
        x.check()


@cases(["eager", *REPLAYED], WRITING)
@pytest.mark.parametrize("size", SIZES)
def test_a_call_can_write_its_own_index_and_count(where, way, form, size):
    x, index, count = put(rows(4, SIZES[size]), where), put([3, 1], where), put([1], where)
    live, expected = hl.select(x, index, count=count), rows(4, SIZES[size])
    step = Step(where, way, form, lambda a: ([0, 2], [2], -a), live, out=(index, count, live))
    assert step.run() == step.run() == []
    expected[[3, 0, 2]] *= -1
    np.testing.assert_array_equal(x.numpy(), expected)


@cases(["eager", "recorded"], WRITING)
@pytest.mark.parametrize("size", SIZES)
def test_native_and_isolated_functions_get_dense_slices(where, way, form, size, worker):
    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p, *[ctypes.POINTER(Tensor), ctypes.c_int] * 2])
    def copy(_, args, n_args, outs, n_outs):
        assert args[0].shape[:2] == outs[0].shape[:2] == [SIZES[size], 2]
        ctypes.memmove(outs[0].data, args[0].data, SIZES[size] * 2 * 4)
        return 0

    remote = worker.times_in_place if form == "in_place" else worker.times
    for fn, scale in (hl.Native(copy), 1), (remote, 3):
        x, out = (Twin(rows(SIZES[size], 4, start), memories(where)[0]) for start in (0, 7))
        count = put([2], where)
        arg = hl.select(x.array, put([3, 0, 1], where), count=count, axis=1)
        result = hl.select(out.array, put([1, 2, 0], where), count=count, axis=1)
        assert Step(where, way, form, fn, arg, out=result, writes_out=True).run() == []
        out.expected[:, [1, 2]] = x.expected[:, [3, 0]] * scale
        out.check()


@pytest.fixture(scope="module")
def worker():
    with hl.Isolated(Worker, 3) as isolated:
        yield isolated


@cases()
@pytest.mark.parametrize("size", SIZES)
def test_an_index_or_count_out_of_range_fails_the_call(where, way, form, size):
    x, out = (Twin(rows(3, SIZES[size], start), memories(where)[0]) for start in (0, 50))
    index, count = (Twin(values, memories(where)[0]) for values in ([0, 0], [0]))
    arg, result = (hl.select(it.array, index.array, count=count.array) for it in (x, out))
    seen = []
    step = Step(
        where, way, form, lambda a: seen.append(a.copy()) or a, arg, out=result, on_error="keep"
    )
    for positions, n in ([1, 3], 2), ([-1, 0], 1), ([2**40, 0], 1), ([0, 1], 3), ([0, 1], -1):
        index.set(positions), count.set([n])
        (failure,) = step.run()
        assert "queue" in way or isinstance(failure.__cause__, IndexError)
        out.check()
    index.set([2, 0]), count.set([2])
    assert step.run() == [] and [it.tolist() for it in seen] == [x.expected[[2, 0]].tolist()]


@cases(["eager", "recorded"], WRITING)
@pytest.mark.parametrize("size", SIZES)
def test_with_a_bad_output_index_the_valid_slices_get_on_error(where, way, form, size):
    for memory in memories(where):
        padded, other = Twin(rows(5, SIZES[size]), memory, lambda a: a[1:4]), Twin([1], memory)
        result = hl.select(padded.array, Twin([-1, 1, 3], memory).array)
        step = Step(where, way, form, explode, out=(result, other.array), on_error=-2)
        (failure,) = step.run()
        assert isinstance(failure.__cause__, IndexError)
        other.expected[...] = padded.expected[1] = -2
        padded.check(), other.check()


def test_done_on_return_a_bad_index_is_raised_as_it_is(device):
    with pytest.raises(IndexError, match="5"):
        hl.call(explode, hl.select(put(rows(2, 2), device), np.array([5])))


@cases(["eager", "recorded"], ["call", "unjoined"])
def test_a_skipped_call_does_not_look_at_its_index(where, way, form):
    live = hl.select(put(rows(3, SIZES["large"]), where), put([99], where))
    assert Step(where, way, form, explode, live, out=live, when=put([0], where)).run() == []


def test_a_function_returns_as_many_slices_as_it_got(device, stream):
    x = put(rows(4, 2), device)
    live = hl.select(x, count=put([1], device))
    with pytest.raises(hl.CallbackError, match=r"shape \(4, 2\) but its output has \(1, 2\)"):
        hl.call(lambda: rows(4, 2), out=live, on_error=9, stream=stream).result()
    assert x.numpy().tolist() == [[9, 9], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("count", "error", "message"),
    [
        (np.ones(1), TypeError, "use an integer type"),
        (np.ones(1, bool), TypeError, "use an integer type"),
        (np.ones(2, int), ValueError, "give it one element"),
        (1.0, TypeError, "count must be an integer"),
        (5, IndexError, "a count from 0 to 4"),
    ],
)
def test_a_bad_count_is_refused_before_anything_is_queued(device, stream, count, error, message):
    with pytest.raises(error, match=message):
        hl.call(explode, hl.select(put(rows(4, 2), device), count=count), stream=stream)
    stream.synchronize()


@cases(forms=WRITING)
@pytest.mark.parametrize("size", SIZES)
def test_keep_leaves_that_output_as_it_was(where, way, form, size):
    for memory in memories(where):
        kept, filled = (Twin(rows(2, SIZES[size], 1), memory) for _ in range(2))
        answer, outs = [], (kept.array, filled.array)
        step = Step(where, way, form, lambda a=answer: (a[0], a[0]), out=outs, on_error=["keep", 4])
        for value in None, 8, None:
            answer[:] = [np.full((2, SIZES[size]), value, np.int32)] if value else []
            kept.set(kept.expected + 1)
            assert len(step.run()) == (value is None)
            kept.expected[...], filled.expected[...] = value or kept.expected, value or 4
            kept.check(), filled.check()


@cases(["eager", "recorded"], ["in_place"])
@pytest.mark.parametrize("size", SIZES)
def test_keep_holds_against_a_function_that_writes_after_its_timeout(where, way, form, size):
    go, written = threading.Event(), threading.Event()
    out = Twin(rows(2, SIZES[size]), memories(where)[0])

    def late(out):
        out[...] = -1
        go.wait(PATIENCE)
        out[...] = -2
        written.set()

    keywords = {"out": out.array, "on_error": "keep", "max_stall": 0.2, "writes_out": True}
    assert [type(it) for it in Step(where, way, form, late, **keywords).run()] == [
        hl.CallbackTimeout
    ]
    go.set()
    assert written.wait(PATIENCE)
    out.check()


@cases(["eager", "recorded"], ["call"])
def test_keep_holds_for_native_and_isolated_functions(where, way, form, worker):
    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p, *[ctypes.POINTER(Tensor), ctypes.c_int] * 2])
    def scribble(_, args, n_args, outs, n_outs):
        ctypes.memset(outs[0].data, 255, 8)
        return 1

    for fn in hl.Native(scribble), worker.times:
        out = put([6], where)
        assert len(Step(where, way, form, fn, out=out, on_error="keep").run()) == 1
        assert out.numpy()[0] == 6


def test_keep_is_the_only_word_for_on_error():
    with pytest.raises((TypeError, ValueError), match=r"on_error.*keep"):
        hl.call(int, out=np.zeros(()), on_error="Keep")
