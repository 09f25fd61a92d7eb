"""Calls of an object in another process."""

import asyncio
import pickle
import threading

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, SHORT_STALL, eventually, held, put, take_failures
from support.isolated_objects import Worker, refuse
from support.samples import assert_same, noise


@pytest.fixture(scope="module")
def worker():
    with hl.Isolated(Worker, scale=3) as worker:
        yield worker


def assert_usable(worker, stream):
    x = put([1, 2], stream.device)
    hl.call(worker.times, x, out=x, stream=stream).result(PATIENCE)
    assert x.numpy().tolist() == [3, 6]


@pytest.mark.parametrize("join", [True, False])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 5), (300, 500)])
def test_results_reach_the_next_work(worker, stream, shape, in_place, join):
    values = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    x = put(values, stream.device).transpose()
    method = worker.times_in_place if in_place else worker.times
    for _ in range(2):
        task = hl.call(method, x, out=x, stream=stream, in_place=in_place, join=join)
        if not join:
            task.join()
    assert task.result(PATIENCE) is None
    assert_same(x.numpy(), np.asarray(values.T * 9))


def test_tuples_tokens_and_host_arrays(worker, stream):
    x = np.arange(12.0).reshape(3, 4)[::-1, ::2]
    turned, total = np.zeros((2, 6))[:, ::2], put(0.0, stream.device)
    hl.call(worker.pair, x, None, 0.5, out=(turned, None, total), stream=stream).result(PATIENCE)
    assert np.array_equal(turned, x.T) and total.numpy() == x.sum() + 0.5


@pytest.mark.parametrize("dtype", ["bool", "complex64", "bfloat16"])
def test_values_come_back(worker, stream, dtype):
    x, long = noise((3, 2), dtype), bytes(range(256)) * 1000
    task = hl.call(worker.echo, put(x, stream.device), long, {"a": None}, stream=stream)
    same, *others = task.result(PATIENCE)
    assert_same(same, x)
    assert others == [long, {"a": None}]


def test_other_arguments_are_pickled_when_queued(worker, stream):
    items = [1]
    with held(stream):
        task = hl.call(worker.echo, items, stream=stream)
        items.append(2)
    assert task.result(PATIENCE) == ([1],)


def test_a_callable_object_is_a_function(worker):
    out = np.zeros(2)
    hl.call(worker, np.ones(2), out=out)
    assert out.tolist() == [2, 2] and worker(4) == 5


def test_direct_calls(worker):
    assert worker.echo(1, self_=2) == ((1,), {"self_": 2})
    for length in range(65_400, 65_540, 7):
        assert worker.echo(b"x" * length) == (b"x" * length,)
    with pytest.raises(KeyError, match="unknown") as caught:
        worker.throw("unknown")
    assert "isolated_objects.py" in str(caught.value.__cause__)
    assert worker.is_on_main_thread()
    assert not {"torch", "pytest"} & worker.modules()


def test_awaiting(worker, device):
    async def value():
        return await hl.call(worker.times, 2, stream=device.stream)

    assert asyncio.run(value()) == 6


@pytest.mark.parametrize("queue", [hl.call, hl.notify])
@pytest.mark.parametrize("size", [4, 50_000])
def test_a_kept_argument_keeps_its_contents(worker, stream, queue, size):
    x = put(np.ones(size, "int32"), stream.device)
    for _ in range(4):
        queue(worker.keep, x, stream=stream)
        hl.call(worker.times, x, out=x, stream=stream)
        stream.synchronize(PATIENCE)
    assert [set(kept) for kept in worker.take_kept()] == [{1}, {3}, {9}, {27}]


def test_a_kept_output_cannot_spoil_a_later_call(worker, stream):
    outs = [put([0, 0], stream.device) for _ in range(3)]
    for out in outs:
        hl.call(worker.keep_out, out=out, in_place=True, stream=stream).result(PATIENCE)
    assert [out.numpy().tolist() for out in outs] == [[1, 1]] * 3
    assert [kept.tolist() for kept in worker.take_kept()] == [[-1, -1], [-1, -1], [1, 1]]


@pytest.mark.parametrize("join", [True, False])
@pytest.mark.parametrize("size", [4, 20_000])
def test_replays(worker, cuda, size, join):
    stream, x = cu.Stream(), put(np.ones(size, "int64"), cuda)
    with cu.capture(stream) as graph:
        hl.notify(worker.keep, x, stream=stream)
        task = hl.call(worker.times, x, out=x, stream=stream, join=join)
        if not join:
            task.join()
    graph.replay(times=20)
    hl.as_stream(stream).synchronize(PATIENCE)
    assert task.runs == 20 and set(x.numpy()) == {3**20}
    assert [set(kept) for kept in worker.take_kept()] == [{3**run} for run in range(20)]


def test_a_failed_replay_is_counted(worker, cuda):
    stream, out = cu.Stream(), put(0, cuda)
    with cu.capture(stream) as graph:
        task = hl.call(worker.fail_in_run, 1, out=out, on_error=-1, stream=stream)
    seen = []
    for _ in range(3):
        graph.replay()
        stream.synchronize()
        seen.append(out.numpy().item())
    with pytest.raises(hl.CallbackError) as caught:
        task.result()
    assert seen == [0, -1, 2] and caught.value.run == 1


def test_an_exception_comes_with_its_traceback(worker, stream):
    out = put(5, stream.device)
    task = hl.call(worker.fail_in_run, 0, out=out, on_error=-1, stream=stream)
    with pytest.raises(hl.CallbackError, match="Worker.fail_in_run.*KeyError: 'boom'") as caught:
        task.result(PATIENCE)
    cause = caught.value.__cause__
    assert type(cause) is KeyError and 'raise KeyError("boom")' in str(cause.__cause__)
    assert out.numpy() == -1
    with pytest.raises(hl.Error, match="not running a host function"):
        worker.run()


@pytest.mark.parametrize(
    ("kind", "text"),
    [("stubborn", "Stubborn: 1 and 2"), ("unpicklable", "locked"), ("exit", "SystemExit: 3")],
)
def test_an_exception_that_cannot_travel_comes_as_text(worker, kind, text):
    with pytest.raises(hl.Error, match=text) as caught:
        worker.throw(kind)
    assert "in throw" in str(caught.value.__cause__)


def test_wrong_results_are_refused(worker, stream):
    x = put([1.0, 2.0], stream.device)
    for out, message in ([0, 0], "dtype float64"), ([0.0], r"shape \(2,\)"):
        with pytest.raises(hl.CallbackError, match=message):
            hl.call(worker.times, x, out=put(out, stream.device), stream=stream).result(PATIENCE)
    with pytest.raises(hl.CallbackError, match="result of lock cannot be pickled"):
        hl.call(worker.lock, stream=stream).result(PATIENCE)
    assert_usable(worker, stream)


def test_bad_input(worker, stream):
    with pytest.raises(TypeError, match="argument of Worker.echo cannot be pickled"):
        hl.call(worker.echo, threading.Lock(), stream=stream)
    with pytest.raises(TypeError, match="argument of Worker.echo cannot be pickled"):
        worker.echo(x for x in "generator")
    with pytest.raises(AttributeError, match="no attribute 'tiems'"):
        hl.call(worker.tiems, stream=stream)
    with pytest.raises(AttributeError, match="'scale' of the Worker is not a method"):
        hl.call(worker.scale, stream=stream)
    with pytest.raises(TypeError, match="only its parent"):
        pickle.dumps(worker)
    with pytest.raises(hl.CallbackError, match="bytes of shared memory") as caught:
        hl.call(worker.echo, np.broadcast_to(0, 1 << 45), stream=stream).result(PATIENCE)
    assert type(caught.value.__cause__) is MemoryError
    assert_usable(worker, stream)


def test_bad_factories():
    with pytest.raises(TypeError, match="must be a class or a function"):
        hl.Isolated("Worker")
    lock = threading.Lock()
    for recipe in [lambda: lock], [Worker, lock]:
        with pytest.raises(TypeError, match="factory or an argument cannot be pickled"):
            hl.Isolated(*recipe)
    with pytest.raises(LookupError, match="no such grammar") as caught:
        hl.Isolated(refuse)
    assert "in refuse" in str(caught.value.__cause__)


def test_a_late_answer_spoils_nothing(worker, stream):
    name, outs = f"late on {stream.device}", [put([0, 0], stream.device) for _ in range(9)]
    late = hl.call(
        worker.write_late, name, out=outs[0], in_place=True, stream=stream, max_stall=SHORT_STALL
    )
    with pytest.raises(hl.CallbackTimeout, match="max_stall"):
        late.result(PATIENCE)
    x = put([1, 2], stream.device)
    tasks = [hl.call(worker.times, x, out=out, stream=stream, join=False) for out in outs[1:]]
    eventually(tasks[-1].done)
    worker.open(name)
    assert worker.wait(f"{name} ended")
    for task in tasks:
        task.join()
    stream.synchronize(PATIENCE)
    assert [out.numpy().tolist() for out in outs] == [[0, 0]] + [[3, 6]] * 8


def test_a_slow_method_does_not_hold_up_another_stream(worker, device):
    name = f"slow on {device}"
    streams = [device.create_stream() for _ in range(3)]
    slow = [hl.call(worker.wait, name, stream=stream) for stream in streams[:2]]
    hl.call(worker.open, name, stream=streams[2])
    assert [task.result(PATIENCE) for task in slow] == [True, True]


def test_many_streams_keep_their_orders(worker):
    streams = [hl.device("cpu").create_stream() for _ in range(100)]
    values = [np.array([index]) for index in range(100)]
    for _ in range(10):
        for stream, x in zip(streams, values, strict=True):
            hl.call(worker.times, x, out=x, stream=stream)
    for stream in streams:
        stream.synchronize(PATIENCE)
    assert [x.item() for x in values] == [index * 3**10 for index in range(100)]
    assert take_failures() == []


def test_queues_and_command_buffers(worker, device):
    x, semaphore = put([1, 2], device), device.create_semaphore()
    device.queue_call(worker.times, x, out=x, wait=[(semaphore, 1)], signal=[(semaphore, 2)])
    semaphore.signal(1)
    assert semaphore.wait(2, PATIENCE) and x.numpy().tolist() == [3, 6]
    commands = device.create_command_buffer()
    commands.call(worker.times, x, out=x)
    commands.end()
    device.queue_execute([commands, commands], signal=[(semaphore, 3)])
    assert semaphore.wait(3, PATIENCE) and x.numpy().tolist() == [27, 54]


def test_a_class_that_travels_by_value_keeps_its_state_in_the_child():
    class Request:
        served = 0

    def serve(_):
        Request.served += 1
        return Request.served

    with hl.Isolated(lambda: serve) as server:
        assert [server(Request()), hl.call(server, Request()).result(), server(Request)] == [
            1,
            2,
            3,
        ]


def test_shareable_objects_live_until_the_other_side_has_opened_them():
    def exchange(semaphore):
        fresh = hl.device("cpu").create_semaphore(semaphore.query() + 1, shareable=True)
        return fresh, hl.Buffer(8, "cpu", shareable=True)

    cpu = hl.device("cpu")
    with hl.Isolated(lambda: exchange) as child:
        with held(stream := cpu.create_stream()):
            task = hl.call(child, cpu.create_semaphore(4, shareable=True), stream=stream)
        semaphore, buffer = child(task.result(PATIENCE)[0])
        assert (semaphore.query(), buffer.nbytes) == (6, 8)
