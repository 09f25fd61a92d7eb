"""`when=`: a call that a flag skips, also among failures, timeouts and feeds."""

import ctypes
import random
import sys
import threading

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, SHORT_STALL, eventually, explode, held, put, take_failures
from support.isolated_objects import Worker
from support.placing import Twin
from support.step_tools import REPLAYED, SIZES, Step, cases, memories, rows


@cases()
@pytest.mark.parametrize("size", SIZES)
def test_a_skipped_call_runs_nothing_and_writes_nothing(where, way, form, size):
    for memory, flag_memory in zip(memories(where), np.roll(memories(where), 1), strict=True):
        x, out = (Twin(rows(2, SIZES[size], start), memory) for start in (1, -5))
        flag, runs = Twin([0], flag_memory), []

        def double(a, runs=runs):
            runs.append(hl.current_run())
            return a * 2

        step = Step(where, way, form, double, x.array, out=out.array, when=flag.array, on_error=9)
        for value in 0, 1, 0, 0, -3:
            flag.set([value]), x.set(x.expected + 1)
            assert step.run() == []
            if value and form != "notify":
                out.expected[...] = x.expected * 2
            out.check()
        assert runs == ([0, 0] if way in ("eager", "queue") else [1, 4])
        assert step.task is None or step.task.runs == (1 if way == "eager" else 5)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64"])
@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_every_byte_of_a_flag_counts_and_no_other(device, stream, dtype, shape):
    size = np.dtype(dtype).itemsize
    for byte in range(-1, size + 1):
        memory = put((np.arange(3 * size) == size + byte).astype(np.uint8), device)
        flag = memory.view(dtype)[1:2].reshape(shape)
        result = hl.call(lambda: "ran", when=flag, stream=stream).result()
        assert result == ("ran" if 0 <= byte < size else None)


@cases(["eager", *REPLAYED])
def test_the_flag_is_read_at_the_calls_place_in_the_stream(where, way, form):
    flag, x, seen = put([0], where), put([0], where), []
    step = Step(where, way, form, lambda a: seen.append(a[0]) or a, x, out=x, when=flag)
    with held(step.stream):
        for number in range(12):
            hl.fill(x, number, stream=step.stream), hl.fill(flag, number % 3, stream=step.stream)
            step.start()
    assert step.wait() == [] and seen == [number for number in range(12) if number % 3]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("value", [0, 1])
def test_an_unjoined_call_reads_its_flag_once(device, stream, value, size):
    flag, out = put([value], device), hl.zeros(SIZES[size], "int32", device)
    ones = np.ones(SIZES[size], np.int32)
    task = hl.call(lambda: ones, out=out, when=flag, join=False, stream=stream)
    hl.fill(flag, 1 - value, stream=stream)
    task.join()
    assert task.result() is None and (out.numpy() == value).all()


@cases(REPLAYED, ["call", "in_place", "unjoined"])
@pytest.mark.parametrize("size", SIZES)
def test_a_call_can_clear_its_own_flag(where, way, form, size):
    state = put(np.full(SIZES[size], 3), where)
    step = Step(where, way, form, lambda a: a - 1, state, out=state, when=state[:1])
    for _ in range(5):
        step.start()
    assert step.wait() == [] and not state.numpy().any() and step.task.runs == 5


def test_without_a_stream_it_is_done_on_return(device):
    out = np.zeros(1)
    assert hl.call(explode, out=out, on_error=5, when=put([0], device)).done() and out[0] == 0
    assert hl.notify(explode, out, when=put([False], device)).result() is None
    assert hl.call(len, out, when=put([True], device)).result() == 1


def test_a_torch_comparison_is_a_flag(device):
    torch = pytest.importorskip("torch")
    x = torch.arange(3, device=device.kind)
    assert [hl.call(len, x, when=(x > k).any()).result() for k in (1, 2)] == [3, None]


@cases(REPLAYED, ["call", "unjoined"])
def test_native_and_isolated_functions_are_skipped_too(where, way, form):
    flag, x, runs = put([0], where), put([1], where), []
    native = hl.Native(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: runs.append(hl.current_run()) or 0))
    with hl.Isolated(Worker, 3) as worker:
        steps = [Step(where, way, form, worker.times, x, out=x, when=flag)]
        steps.append(Step(where, way, form, native, when=flag))
        for value in 0, 1, 0, 1:
            hl.copy(np.array([value]), flag)
            assert [step.run() for step in steps] == [[], []]
    assert (x.numpy()[0], runs) == (9, [1, 3])


@cases(["eager", *REPLAYED])
def test_a_skipped_call_needs_no_gil(where, way, form):
    x, flag = put(rows(2, SIZES["large"]), where), put([0], where)
    past = hl.zeros(1, "int32", where, pinned=where == "cuda")
    step, word = Step(where, way, form, explode, x, out=x, when=flag), np.from_dlpack(past)
    with_gil, interval = ctypes.PyDLL(None), sys.getswitchinterval()
    hl.call(hl.Native(with_gil.usleep, 200_000), stream=step.stream)
    step.start()
    hl.fill(past, 1, stream=step.stream)
    sys.setswitchinterval(2 * PATIENCE)
    try:
        assert any(word[0] or with_gil.usleep(10_000) > 0 for _ in range(PATIENCE * 100))
    finally:
        sys.setswitchinterval(interval)
    assert step.wait() == []


@pytest.mark.standin
@pytest.mark.parametrize("way", ["eager", *REPLAYED])
def test_no_array_of_a_call_with_a_flag_goes_by_a_copy_engine(way):
    """Such a copy could not be skipped."""
    x, copies = put(rows(2, SIZES["large"]), "cuda"), []
    for flag in None, put([0], "cuda"):
        before = cu.standin.calls("cuMemcpyAsync")
        assert Step("cuda", way, "call", np.negative, x, out=x, when=flag).run() == []
        copies.append(cu.standin.calls("cuMemcpyAsync") - before)
    assert copies == [2, 0]


@cases(REPLAYED, ["call", "in_place", "unjoined"])
@pytest.mark.parametrize("size", SIZES)
def test_skips_failures_and_feeds_stay_in_step(where, way, form, size):
    rng, flag, out = random.Random(1), put([0], where), hl.zeros(SIZES[size], "int64", where)
    fates = rng.choices(["skipped", "raises", "succeeds"], k=30)
    history, expected, value = hl.zeros((len(fates), SIZES[size]), "int64", where), [], 0

    def answer(number, fate):
        assert number == hl.current_run() and fate == "succeeds"
        return np.full(SIZES[size], number)

    step = Step(where, way, form, answer, out=out, when=flag, on_error=-1)
    with held(step.stream):
        for number, fate in enumerate(fates):
            step.feed(number=number, fate=fate)
            hl.fill(flag, fate != "skipped", stream=step.stream)
            step.start()
            hl.copy(out, history[number], stream=step.stream)
            expected.append(value := {"skipped": value, "raises": -1, "succeeds": number}[fate])
    failed = [failure.run for failure in step.wait()]
    assert failed == [number for number, fate in enumerate(fates) if fate == "raises"]
    assert (expected == history.numpy().T).all() and step.task.runs == len(fates)


@cases(REPLAYED, ["call", "in_place", "unjoined"])
@pytest.mark.parametrize("size", SIZES)
def test_a_timeout_puts_neither_skips_nor_feeds_out_of_step(where, way, form, size):
    flag, out = put([1], where), hl.zeros(SIZES[size], "int64", where)
    go, seen = threading.Event(), []

    def answer(number):
        seen.append((hl.current_run(), number))
        go.wait(PATIENCE)
        return np.full(SIZES[size], number + 100)

    def run(value):
        hl.fill(flag, value, stream=step.stream)
        step.feed(number=step.task.runs)
        return step.run()

    step = Step(
        where, way, form, answer, out=out, when=flag, on_error="keep", max_stall=SHORT_STALL
    )
    (late,), skipped, (refused,) = run(1), run(0), run(1)
    assert (type(late), late.run, skipped, refused.run) == (hl.CallbackTimeout, 0, [], 2)
    go.set()
    assert run(0) == [] and not out.numpy().any()
    eventually(lambda: run(1) == [])
    last = step.task.runs - 1
    assert seen == [(0, 0), (last, last)] and (out.numpy() == last + 100).all()


@cases(REPLAYED, ["call"])
def test_a_closed_task_fails_only_the_replays_that_would_run(where, way, form):
    step = Step(where, way, form, int, when=(flag := put([0], where)))
    step.task.close()
    assert step.run() == []
    hl.fill(flag, 1, stream=step.stream)
    assert ["closed" in str(failure) for failure in step.run()] == [True]


@pytest.mark.parametrize(
    ("flag", "error", "message"),
    [
        (True, TypeError, "an array of one element"),
        (np.True_, TypeError, "an array of one element"),
        ("yes", TypeError, "when must be"),
        ([1], TypeError, "when must be"),
        (np.ones(1), TypeError, "float64; use an integer type or bool"),
        (np.ones(2, bool), ValueError, r"shape \(2,\); give it one element"),
        (np.ones(0, int), ValueError, r"shape \(0,\); give it one element"),
    ],
)
def test_a_bad_flag_is_refused_everywhere(device, stream, flag, error, message):
    commands = device.create_command_buffer()
    for queue in hl.call, hl.notify:
        with pytest.raises(error, match=message):
            queue(explode, when=flag, stream=stream)
    for queue in commands.call, commands.notify, device.queue_call:
        with pytest.raises(error, match=message):
            queue(explode, when=flag)
    commands.end()
    stream.execute(commands)
    assert hl.call(int, stream=stream).result() == 0 and take_failures() == []


def test_a_gpus_flag_cannot_be_read_by_the_cpu_device(cuda):
    with pytest.raises(ValueError, match="cuda:0"):
        hl.call(explode, when=put([1], cuda), stream=hl.device("cpu").stream)
