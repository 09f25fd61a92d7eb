"""`Task.feed`: Python values for the replays that follow."""

import ctypes
import functools
import gc
import threading
import weakref

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually, eventually_dead, held, put
from support.isolated_objects import Worker
from support.step_tools import REPLAYED, Step, cases

replayed = cases(REPLAYED, ["call"])


class Value:
    pass


@pytest.fixture(scope="module")
def worker():
    with hl.Isolated(Worker) as isolated:
        yield isolated


@cases(REPLAYED)
def test_replays_queued_ahead_each_get_the_feed_before_them(where, way, form):
    seen, x = [], put([0], where)

    def note(x, batch=None, extra=None):
        seen.append((hl.current_run(), batch, extra))
        return x

    step = Step(where, way, form, note, x, out=x)
    with held(step.stream):
        step.start()
        for batch in range(20):
            step.feed(batch="replaced", extra="replaced")
            step.feed(batch=batch)
            step.start(), step.start()
        step.feed()
        step.start()
        assert seen == []
    assert step.wait() == []
    batches = [None, *(batch for batch in range(20) for _ in range(2)), None]
    assert seen == [(run, batch, None) for run, batch in enumerate(batches)]


@replayed
def test_values_pass_by_reference_and_the_function_cannot_change_the_feed(where, way, form):
    seen, value, array = [], Value(), put([1], where)
    step = Step(where, way, form, lambda **values: seen.append((values.pop("a"), values.pop("b"))))
    step.feed(a=value, b=array)
    assert step.run() == step.run() == []
    assert len(seen) == 2 and all(a is value and b is array for a, b in seen)


def test_with_no_stream_it_is_the_current_one(device):
    seen, commands, stream = [], device.create_command_buffer(), hl.current_stream(device)
    task = commands.call(lambda k: seen.append(k))
    commands.end()
    with held(stream):
        for k in range(3):
            task.feed(k=k)
            stream.execute(commands)
    stream.synchronize()
    assert seen == [0, 1, 2]


def test_a_semaphore_orders_a_queue_after_a_feed(device, stream):
    seen, commands, line = [], device.create_command_buffer(), device.create_semaphore()
    task = commands.call(lambda k: seen.append(k))
    commands.end()
    for k in range(0, 40, 2):
        task.feed(stream=stream, k=k)
        stream.signal(line, k + 1)
        device.queue_execute(commands, wait=(line, k + 1), signal=(line, k + 2))
        assert line.wait(k + 2, PATIENCE)
    assert seen == list(range(0, 40, 2))


def test_a_torch_graph_is_fed_on_torchs_stream():
    torch = pytest.importorskip("torch")
    total = torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        task = hl.call(lambda x, digit: x * 10 + digit, total, out=total)
    with torch.cuda.stream(stream := torch.cuda.Stream()), cu.Latch(stream):
        for digit in 1, 2, 3:
            task.feed(digit=digit)
            graph.replay()
    stream.synchronize()
    assert total.item() == 123


@replayed
def test_a_feed_does_not_wait_for_the_function_that_runs(where, way, form):
    entered, go, seen = threading.Event(), threading.Event(), []
    step = Step(where, way, form, lambda k: (entered.set(), go.wait(PATIENCE), seen.append(k)))
    step.feed(k=1), step.start()
    assert entered.wait(PATIENCE)
    step.feed(k=2), step.start()
    go.set()
    assert step.wait() == [] and seen == [1, 2]


@cases(REPLAYED, ["notify"])
def test_a_notification_that_runs_late_has_the_values_of_its_replay(where, way, form):
    go, seen = threading.Event(), []
    step = Step(where, way, form, lambda k: (go.wait(PATIENCE), seen.append(k)))
    for k in range(50):
        step.feed(k=k), step.start()
    go.set()
    assert step.wait() == [] and seen == list(range(50))


@replayed
def test_feeds_that_no_replay_takes_do_not_pile_up(where, way, form):
    step, alive = Step(where, way, form, lambda value: None), weakref.WeakSet()
    for _ in range(2000):
        alive.add(value := Value())
        step.feed(value=value)
    last = weakref.ref(value)
    del value
    eventually(lambda: len(alive) == 1)
    assert last() in alive
    step.task.close()
    eventually_dead(last)


@replayed
def test_values_go_with_the_graph(where, way, form):
    step, value = Step(where, way, form, lambda value: None), Value()
    step.feed(value=value)
    assert step.run() == []
    task, reference = step.task, weakref.ref(value)
    del step, value
    gc.collect()
    eventually_dead(reference)
    with pytest.raises(ValueError, match="is gone"):
        task.feed(value=1)


@cases(REPLAYED, ["call", "in_place", "unjoined"])
def test_an_isolated_method_gets_them_as_they_were_at_the_feed(where, way, form, worker):
    x, digits = put([0], where), []
    step = Step(where, way, form, worker.append_digits, x, out=x, writes_out=True)
    with held(step.stream):
        step.start()
        for digit in 1, 2, 3:
            digits[:] = [digit]
            step.feed(digits=digits)
            step.start()
    assert step.wait() == [] and x.numpy()[0] == 123
    with pytest.raises(TypeError, match=r"append_digits has no keyword 'digit'.*digits"):
        step.feed(digit=1)
    with pytest.raises(TypeError, match=r"fed to Worker\.append_digits cannot be pickled"):
        step.feed(digits=threading.Lock())
    assert step.run() == [] and x.numpy()[0] == 1233


def test_an_isolated_method_keeps_its_values_through_a_restart():
    x, shared = np.zeros(1, np.int64), hl.device("cpu").create_semaphore(4, shareable=True)
    with hl.Isolated(Worker) as worker:
        step = Step("cpu", "recorded", "call", worker.append_digits, x, out=x)
        step.feed(digits=[5], semaphore=shared)
        del shared
        assert step.run() == []
        hl.restart(worker)
        assert step.run() == [] and x[0] == 5454


def takes(a, /, b, c=0, *, d=0):
    pass


def takes_any(a, /, b, **values):
    pass


@functools.wraps(takes)
def decorated(*args, extra=0, **values):
    pass


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (takes, "cd", {"a": "has no keyword 'a'", "b": "already gets 'b'", "e": "one of: c, d"}),
        (takes_any, ["a", "z", "fn", "values", "not a name"], {"b": "already gets 'b'"}),
        (functools.partial(takes, 0), "d", {"c": "already gets 'c'"}),
        (lambda a, b: None, "", {"c": "give it a parameter"}),
        (decorated, ["extra", "c"], {}),
        (max, ["key"], {}),
    ],
)
def test_names_are_checked_at_the_feed(fn, good, bad):
    step = Step("cpu", "recorded", "call", fn, 1, 2)
    step.feed(**dict.fromkeys(good))
    for name, message in bad.items():
        with pytest.raises(TypeError, match=message):
            step.feed(**{name: 0})
    assert step.run() == []


def test_out_cannot_be_fed_to_a_call_in_place():
    step = Step("cpu", "recorded", "in_place", lambda: 1, out=np.zeros(1))
    with pytest.raises(TypeError, match="already gets 'out'"):
        step.feed(out=np.zeros(1))


@replayed
def test_a_value_that_was_never_fed_fails_the_replay(where, way, form):
    step = Step(where, way, form, lambda batch: None)
    (failure,) = step.run()
    assert isinstance(failure.__cause__, TypeError) and "batch" in str(failure)
    step.feed(batch=1)
    assert step.run() == []


@replayed
def test_a_bad_feed_leaves_the_values_and_the_stream_as_they_were(where, way, form):
    seen = []
    step = Step(where, way, form, lambda k: seen.append(k), name="mask")
    step.feed(k=1)
    other = hl.device("cpu" if where == "cuda" else "cuda").create_stream()
    with pytest.raises(TypeError, match="mask has no keyword 'j'; feed one of: k"):
        step.feed(k=2, j=2)
    with pytest.raises(ValueError, match="a stream of the call's device"):
        step.task.feed(stream=other, k=2)
    with pytest.raises(TypeError, match="stream must be"):
        step.task.feed(stream="default", k=2)
    with pytest.raises(TypeError):
        step.task.feed({"k": 2})
    if where == "cuda":
        with cu.capture(step.raw) as graph, pytest.raises(ValueError, match="being captured"):
            step.feed(k=2)
        assert graph.node_count == 0
    assert step.run() == [] and seen == [1]
    step.task.close()
    with pytest.raises(ValueError, match="mask is closed"):
        step.feed(k=2)


@replayed
def test_a_native_function_cannot_be_fed(where, way, form):
    step = Step(where, way, form, hl.Native(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)))
    with pytest.raises(TypeError, match=r"is native.*user_data"):
        step.feed(k=1)
    assert step.run() == []


def test_a_call_that_runs_once_cannot_be_fed(stream):
    with held(stream), pytest.raises(ValueError, match="neither captured nor recorded"):
        hl.call(lambda k=0: k, stream=stream).feed(stream=stream, k=1)
    stream.synchronize()


def recording(device, form, seen, **keywords):
    commands = device.create_command_buffer()
    task = getattr(commands, form)(lambda k=None: seen.append((hl.current_run(), k)), **keywords)
    commands.end()
    return commands, task


@pytest.mark.parametrize("form", ["call", "notify"])
def test_a_feed_with_no_stream_goes_to_the_later_replays_of_any_stream(device, stream, form):
    commands, task = recording(device, form, seen := [])
    task.feed(stream=(other := device.create_stream()), k="replaced")
    with held(stream):
        for k in range(20):
            task.feed(k=k)
            (other if k % 2 else stream).execute(commands)
    device.synchronize()
    assert sorted(seen) == [(k, k) for k in range(20)]


def test_a_feed_does_not_reach_the_replays_that_were_queued_before_it(device, stream):
    commands, task = recording(device, "call", seen := [])
    with held(stream):
        stream.execute(commands)
        task.feed(k=1)
        hl.current_stream(device).synchronize()
    stream.synchronize()
    assert seen == [(0, None)]


def test_each_stream_keeps_its_own_values_and_others_get_the_latest(device):
    commands, task = recording(device, "call", seen := [])
    first, second, unfed = (device.create_stream() for _ in range(3))
    task.feed(stream=first, k="first")
    task.feed(stream=second, k="second")
    for stream in (first, second, unfed, first):
        stream.execute(commands)
    device.synchronize()
    assert [k for _, k in sorted(seen)] == ["first", "second", "second", "first"]


def test_a_foreign_stream_keeps_its_values_while_nothing_wraps_it(cuda):
    commands, task = recording(cuda, "call", seen := [])
    task.feed(stream=(raw := cu.Stream()), k="raw")
    for _ in range(20):
        task.feed(stream=cuda.create_stream(), k="other")
    cuda.synchronize()
    hl.as_stream(raw).execute(commands)
    cuda.synchronize()
    assert seen == [(0, "raw")]


def test_the_values_of_skipped_replays_and_dropped_streams_are_let_go(device, stream):
    commands, task = recording(device, "notify", [], when=put([False], device))
    alive = weakref.WeakSet()
    for _ in range(50):
        for each in (stream, device.create_stream()):
            alive.add(value := Value())
            task.feed(stream=each, k=value)
            each.execute(commands)
            each.synchronize()
    eventually(lambda: len(alive) < 20)
