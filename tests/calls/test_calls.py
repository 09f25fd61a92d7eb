"""What a call passes, returns and keeps alive, on every back end."""

import asyncio
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually_dead, explode, held, put

FORMS = {"plain": {}, "in_place": {"in_place": True}, "deferred": {"join": False}}


def test_chain_runs_in_order_without_blocking_the_caller(device, stream):
    x = put(np.zeros(1024, np.float32), device)
    with held(stream):
        tasks = [hl.call(lambda a, k: a * 2 + k, x, k, out=x, stream=stream) for k in range(5)]
        assert not any(task.done() for task in tasks)
        assert not stream.query()
    stream.synchronize()
    assert all(task.done() and task.runs == 1 and task.result() is None for task in tasks)
    np.testing.assert_array_equal(x.numpy(), 26)


def test_arguments_are_read_only_arrays_and_other_objects_pass_untouched(device, stream):
    other, nested = object(), [1, np.ones(2)]
    x = put(np.arange(6, dtype=np.int16).reshape(2, 3), device)
    task = hl.call(lambda *args: args, None, x, b"ab", 3, other, nested, stream=stream)
    token, array, data, number, same, same_list = task.result()
    assert (token, data, number) == (None, b"ab", 3)
    assert same is other
    assert same_list is nested
    assert type(array) is np.ndarray
    assert array.tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


def test_a_kept_argument_outlives_its_array_and_later_calls(device, stream):
    kept = [hl.call(lambda a: a, put(np.full(64, k), device), stream=stream) for k in range(40)]
    assert [task.result()[-1] for task in kept] == list(range(40))


def test_kept_arguments_use_up_no_staging(run_script):
    def program():
        stream, x, kept = hl.device("cuda").create_stream(), hl.zeros(1 << 18, "int8", "cuda"), []
        for _ in range(12):
            hl.call(kept.append, x, stream=stream).result()
        with cu.Latch(stream):
            for _ in range(2):
                hl.call(kept.append, x, stream=stream)
        stream.synchronize()
        assert len(kept) == 14

    run_script(program, env={"HOSTLINE_STAGING_LIMIT": str(2 << 20)})


@pytest.mark.standin
@pytest.mark.parametrize("size", [4, 10_000])
def test_a_function_may_upload_its_argument_without_waiting(cuda, size):
    def upload(array):
        with cu.context():
            source = array.ctypes.data
            cu.call("cuMemcpyHtoDAsync_v2", uploaded.address, source, array.nbytes, other.handle)

    stream, other, uploaded = cuda.create_stream(), cu.Stream(), cu.zeros(size, np.int32)
    first, second = (put(np.full(size, value, np.int32), cuda) for value in (1, 2))
    with cu.Latch(other):
        hl.call(upload, first, stream=stream).result()
        for _ in range(20):
            hl.call(len, second, stream=stream).result()
    other.synchronize()
    assert set(hl.asview(uploaded).numpy()) == {1}


def test_host_arguments_are_not_copied(stream):
    x = np.zeros(144 << 20, np.uint8)[::-3]
    where = [hl.call(lambda a: (a.ctypes.data, a.strides), x, stream=stream) for _ in range(2)]
    assert [task.result() for task in where] == [(x.ctypes.data, x.strides)] * 2


def test_with_a_host_array_and_no_stream_it_is_done_on_return(device):
    out = np.zeros(3, np.int64)
    task = hl.call(lambda a: a + 1, put(np.arange(3), device), out=out)
    assert task.done()
    assert out.tolist() == [1, 2, 3]


@settings(max_examples=120)
@given(
    shape=st.lists(st.integers(0, 7), max_size=3) | st.just([70, 130]),
    dtype=st.sampled_from([np.uint8, ml_dtypes.bfloat16, np.float32, np.int64, np.complex128]),
    steps=st.tuples(*[st.sampled_from([1, 1, 2, -1])] * 2),
    skip=st.integers(0, 3),
    form=st.sampled_from(list(FORMS)),
    host_out=st.booleans(),
    fails=st.booleans(),
)
def test_any_strides_on_both_sides(device, shape, dtype, steps, skip, form, host_out, fails):
    def window(array, step):
        return array[(slice(skip, skip + shape[0] * abs(step)),)][::step] if shape else array

    def canvas(step):
        padded = (shape[0] * abs(step) + 4, *shape[1:]) if shape else ()
        return (np.arange(np.prod(padded, dtype=int)) % 97).astype(dtype).reshape(padded)

    def flip(a, out=None):
        result = np.asfortranarray(np.flip(a)).reshape(a.shape)
        return np.copyto(out, result) if out is not None else result

    stream = device.create_stream()
    source, expected = canvas(steps[0]), canvas(steps[1])
    target = expected.copy() if host_out else put(expected, device)
    task = hl.call(
        explode if fails else flip,
        window(put(source, device), steps[0]),
        out=window(target, steps[1]),
        stream=stream,
        on_error=7,
        **FORMS[form],
    )
    if form == "deferred":
        task.join()
    if fails:
        with pytest.raises(hl.CallbackError, match="boom"):
            task.result()
    stream.synchronize()
    window(expected, steps[1])[...] = 7 if fails else np.flip(window(source, steps[0]))
    np.testing.assert_array_equal(hl.asview(target).numpy(), expected)


def test_many_arrays_of_odd_sizes(device, stream):
    values = [np.arange(3 * k + 1, dtype=np.uint8) for k in range(20)]
    outs = tuple(hl.zeros(v.shape, v.dtype, device) for v in values)
    args = [put(v, device) for v in values]
    hl.call(lambda *arrays: [a + 1 for a in arrays], *args, out=outs, stream=stream).result()
    assert [out.numpy().tolist() for out in outs] == [(v + 1).tolist() for v in values]


def test_tokens_scalars_and_lists_as_results(device, stream):
    a, b = hl.zeros((), "float16", device), hl.zeros((2, 2), "uint8", device)
    hl.call(lambda: (1.5, None, [[1, 2], [3, 4]]), out=(a, None, b), stream=stream).result()
    assert (a.numpy(), b.numpy().tolist()) == (1.5, [[1, 2], [3, 4]])


def test_in_place_gets_the_form_of_out(device, stream):
    def write(*, out):
        first, token, second = out
        first[:], second[:] = token is None, 2

    a, b = hl.zeros(2, "int32", device), np.zeros(3)
    hl.call(write, out=(a, None, b), in_place=True, stream=stream).result()
    assert (a.numpy().tolist(), b.tolist()) == ([1, 1], [2, 2, 2])


def test_outputs_may_be_the_arguments_in_another_order(device, stream):
    a, b = put([1, 2], device), put([3, 4], device)
    hl.call(lambda a, b: (b[::-1], a), a, b, out=(a, b), stream=stream).result()
    assert (a.numpy().tolist(), b.numpy().tolist()) == ([4, 3], [1, 2])


def test_queued_work_keeps_its_function_and_arrays_and_then_lets_go(stream):
    def double(a):
        return a * 2

    x, out = np.arange(4), np.zeros(4, int)
    references = weakref.ref(x), weakref.ref(double)
    with held(stream):
        task = hl.call(double, x, out=out, stream=stream)
        del x, double
        assert all(reference() is not None for reference in references)
    task.result()
    assert out.tolist() == [0, 2, 4, 6]
    for reference in references:
        eventually_dead(reference)


def test_five_thousand_calls_behind_a_slow_one(stream):
    seen, go = [], threading.Event()
    hl.call(go.wait, PATIENCE, stream=stream)
    for index in range(5000):
        # A GPU's launch queue blocks the caller at about a thousand entries.
        if index == 300 and stream.device.kind == "cuda":
            go.set()
        hl.call(seen.append, index, stream=stream)
    go.set()
    stream.synchronize()
    assert seen == list(range(5000))


def test_a_slow_callback_holds_up_no_other_stream(device):
    first, second, go = device.create_stream(), device.create_stream(), threading.Event()
    slow = hl.call(go.wait, PATIENCE, stream=first)
    assert hl.call(lambda: 5, stream=second).result(PATIENCE) == 5
    assert not slow.done()
    go.set()
    assert slow.result() is True


def test_hundreds_of_streams_from_several_threads(device):
    streams = [device.create_stream() for _ in range(200)]
    counts = hl.zeros((len(streams), 1), "int64", device)

    def work(indices):
        for _ in range(3):
            for i in indices:
                hl.call(lambda a, i: a * 2 + i, counts[i], i, out=counts[i], stream=streams[i])

    threads = [threading.Thread(target=work, args=(range(k, 200, 4),)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    device.synchronize()
    assert counts.numpy().ravel().tolist() == [7 * i for i in range(200)]


def test_waits_time_out_and_the_work_goes_on(device, stream):
    with held(stream):
        task = hl.call(lambda: "late", stream=stream)
        for wait in (task.result, stream.synchronize, device.synchronize):
            with pytest.raises(TimeoutError):
                wait(timeout=0.01)
    assert task.result() == "late"


def test_current_run(stream):
    assert hl.call(hl.current_run, stream=stream).result() == 0
    with pytest.raises(hl.Error, match="not running a host function"):
        hl.current_run()


def test_tasks_are_awaitable_without_a_thread_each(stream):
    def native_threads():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("Threads"))

    async def main():
        before = native_threads()
        with held(stream):
            tasks = [hl.call(abs, -k, stream=stream) for k in range(300)]
            failing = asyncio.ensure_future(hl.call(explode, stream=stream))
            gathered = asyncio.gather(*tasks)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(tasks[0], 0.01)
        assert await gathered == list(range(300))
        with pytest.raises(hl.CallbackError, match="boom"):
            await failing
        assert await tasks[5] == 5
        assert native_threads() - before < 50

    asyncio.run(main())


def test_launch_hostfunc_passes_its_arguments_untouched(device, stream):
    seen, x = [], hl.zeros(1, "int8", device)

    def record(*args, **kwargs):
        seen.append((args, kwargs))

    with held(stream):
        assert hl.launch_hostfunc(stream, True, record, x, [x], stream=1, fn=2) is None
        handle = hl.launch_hostfunc(stream, False, record)
        hl.free_hostfunc_user_data(handle)
    stream.synchronize()
    assert seen == [((x, [x]), {"stream": 1, "fn": 2}), ((), {})]
    for stale in (handle, 12345678):
        with pytest.raises(ValueError, match="unknown or already freed"):
            hl.free_hostfunc_user_data(stale)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"fn": 3}, TypeError, "fn must be a callable"),
        ({"out": 3}, TypeError, "out must be an array"),
        ({"out": (np.zeros(1), "x")}, TypeError, "out must be an array"),
        ({"out": np.broadcast_to(1, 3)}, ValueError, "read-only"),
        ({"out": np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,))}, ValueError, "overlap"),
        ({"in_place": True}, ValueError, "needs out="),
        ({"max_stall": 0}, ValueError, "max_stall is 0"),
        ({"max_stall": float("nan")}, ValueError, "max_stall is NaN"),
        ({"max_stall": float("inf")}, ValueError, "up to 86400"),
        ({"max_stall": "1"}, TypeError, "max_stall must be a number"),
        ({"out": np.zeros(1, np.uint8), "on_error": -1}, ValueError, "does not fit uint8"),
        ({"out": np.zeros(1, int), "on_error": np.nan}, ValueError, "does not fit int64"),
        ({"out": np.zeros(1), "on_error": "1"}, TypeError, 'a number or "keep"'),
        ({"out": np.zeros(1), "on_error": [None]}, TypeError, "cannot be written as float64"),
        (
            {"out": np.zeros(1), "on_error": (1, 2)},
            ValueError,
            "2 values, but the number of outputs is 1",
        ),
        ({"stream": "default"}, TypeError, "stream must be"),
    ],
)
def test_misuse_raises_before_anything_is_queued(stream, keywords, error, message):
    ran = []
    keywords = {"fn": lambda **_: ran.append(1), "stream": stream, **keywords}
    with pytest.raises(error, match=message):
        hl.call(keywords.pop("fn"), **keywords)
    stream.synchronize()
    assert not ran


def test_gpu_arrays_where_they_cannot_go(cuda):
    x = hl.zeros(1, "int8", cuda)
    cycle = [{"key": (1, x)}]
    cycle.insert(0, cycle)
    with pytest.raises(TypeError, match="argument 1 is a list that holds a GPU array"):
        hl.call(print, 1, cycle)
    with pytest.raises(ValueError, match="CPU device cannot reach"):
        hl.call(print, x, stream=hl.device("cpu").stream)
