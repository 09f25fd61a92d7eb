"""Calls that finish later: futures and `async def` functions."""

import asyncio
import atexit
import contextvars
import functools
import os
import queue
import signal
import threading
import time
import weakref
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, SHORT_STALL, eventually, explode, put, take_failures
from support.step_tools import REPLAYED, Step, cases


class Promises:
    """A host function that returns a new future for each run, which the test completes."""

    def __init__(self):
        self._runs = queue.Queue()

    def __call__(self, *args, **keywords):
        self._runs.put((future := Future(), *args, *keywords.values()))
        return future

    def next(self):
        """The future of the next run, then its arguments."""
        return self._runs.get(timeout=PATIENCE)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as executor:
        yield executor


def assert_usable(stream):
    out = put([0.0], stream.device)
    hl.call(lambda: [5], out=out, stream=stream).result()
    assert out.numpy()[0] == 5


@cases(forms=["call", "unjoined"])
def test_the_result_of_a_future_fills_out(where, way, form, pool):
    device = hl.device(where)
    x, out = put([1, 2], device), put([0, 0], device)
    step = Step(where, way, form, lambda a: pool.submit(np.multiply, a, 3), x, out=out)
    for value in (1, 5):
        hl.fill(x, value, stream=step.stream)
        step.stream.synchronize()
        assert step.run() == []
        assert out.numpy().tolist() == [3 * value] * 2


def test_the_stream_waits_and_the_arrays_stay_valid_until_the_future_ends(device, stream):
    x, out, promises = put([1, 2], device), put([0, 0], device), Promises()
    task = hl.call(promises, x, out=out, in_place=True, stream=stream)
    hl.fill(x, 9, stream=stream)
    future, argument, result = promises.next()
    assert not task.done() and not stream.query()
    np.add(argument, 10, out=result)
    future.set_result(None)
    stream.synchronize()
    assert task.done() and (out.numpy().tolist(), x.numpy().tolist()) == ([11, 12], [9, 9])


def test_unjoined_calls_are_under_way_together_and_hold_no_thread(device, stream):
    promises, outs = Promises(), [put([0], device) for _ in range(200)]
    threads = len(os.listdir("/proc/self/task"))
    tasks = [hl.call(promises, out=out, join=False, stream=stream) for out in outs]
    futures = [promises.next()[0] for _ in outs]
    assert len(os.listdir("/proc/self/task")) < threads + 10
    assert_usable(stream)
    for index in reversed(range(1, 200)):
        futures[index].set_result([index])
    tasks[-1].join(after=outs[0])
    tasks[-1].result()
    assert not tasks[0].done()
    with pytest.raises(TimeoutError):
        stream.synchronize(0.01)
    futures[0].set_result([0])
    for task in tasks[:-1]:
        task.join()
    stream.synchronize()
    assert [out.numpy()[0] for out in outs] == list(range(200))


def test_a_call_that_is_done_on_return_or_in_a_queue_waits_for_its_future(device, pool):
    out, done = np.zeros(1), device.create_semaphore()
    hl.call(lambda: pool.submit(lambda: [1]), out=out)
    assert out[0] == 1
    device.queue_call(lambda: pool.submit(lambda: [2]), out=out, signal=(done, 1))
    assert done.wait(1, PATIENCE) and out[0] == 2


def test_without_out_a_future_is_a_return_value(stream):
    future = Future()
    assert hl.call(lambda: future, stream=stream).result() is future


def test_the_arguments_are_let_go_before_result_returns(stream):
    x, out, future = np.ones(2), np.zeros(2), Future()
    reference, task = weakref.ref(x), hl.call(lambda a: future, x, out=out, stream=stream)
    del x
    threading.Timer(0.02, future.set_result, [[1, 2]]).start()
    task.result()
    assert reference() is None and out.tolist() == [1, 2]


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    ("end", "cause", "message"),
    [
        (Future.cancel, CancelledError, "future was cancelled"),
        (lambda future: future.set_exception(KeyError("lost")), KeyError, "lost"),
        (lambda future: future.set_result(np.zeros(3)), ValueError, r"shape \(3,\)"),
        (lambda future: future.set_result(np.zeros(2, "int8")), TypeError, "dtype int8"),
    ],
)
def test_a_future_that_ends_badly_fails_the_call(device, stream, end, cause, message, is_early):
    out, future, started = put([1.0, 2.0], device), Future(), threading.Event()
    if is_early:
        end(future)
    task = hl.call(lambda: started.set() or future, out=out, stream=stream)
    if not is_early:
        assert started.wait(PATIENCE)
        end(future)
    with pytest.raises(hl.CallbackError, match=message) as raised:
        task.result()
    assert isinstance(raised.value.__cause__, cause) and np.isnan(out.numpy()).all()
    assert_usable(stream)


@pytest.mark.parametrize("join", [True, False])
def test_a_future_that_nobody_completes_times_out_and_is_let_go(stream, join):
    futures = weakref.WeakSet()

    def forget():
        futures.add(future := Future())
        return future

    task = hl.call(
        forget, out=put([0.0], stream.device), join=join, max_stall=SHORT_STALL, stream=stream
    )
    with pytest.raises(hl.CallbackTimeout, match="future.* had not finished"):
        task.result()
    eventually(lambda: not futures)
    assert_usable(stream)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_future_that_ends_after_its_timeout_writes_nothing(device, stream, in_place):
    out, promises, commands = put([1], device), Promises(), device.create_command_buffer()
    commands.call(promises, out=out, in_place=in_place, on_error=-1, max_stall=SHORT_STALL)
    commands.end()
    stream.execute(commands)
    late, *staged = promises.next()
    with pytest.raises(hl.CallbackTimeout):
        stream.synchronize()
    if in_place:
        # The late future could still write the memory that the next replay would use.
        stream.execute(commands)
        with pytest.raises(hl.CallbackTimeout, match="earlier run"):
            stream.synchronize()
        staged[0][...] = 7
        late.set_result(None)
        assert out.numpy()[0] == -1
    stream.execute(commands)
    future, *staged = promises.next()
    if in_place:
        staged[0][...] = 2
    else:
        late.set_result([7])
    future.set_result(None if in_place else [2])
    stream.synchronize()
    assert out.numpy()[0] == 2


def test_a_future_that_ends_in_a_forked_child_leaves_the_parents_call_alone(run_script):
    def program():
        out, promises = np.zeros(1), Promises()
        task = hl.call(promises, out=out, stream=hl.device("cpu").stream)
        [future] = promises.next()
        eventually(lambda: future._done_callbacks)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            future.set_result([1])
            hl.call(lambda a: a + 3, out, out=out)
            os._exit(int(out[0]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        future.set_result([2])
        task.result()
        assert out[0] == 2

    run_script(program)


def test_the_exit_waits_for_a_future_and_discards_one_that_ends_too_late(run_script, device):
    def program(uri):
        late = Future()
        # Handlers run last to first, so this one runs after hostline has shut down.
        atexit.register(lambda: print(late.set_result([9]), out[0]))
        import hostline

        stream, out = hostline.device(uri).create_stream(), np.zeros(1)
        pool = ThreadPoolExecutor(1)
        hostline.call(lambda: pool.submit(lambda: time.sleep(0.3) or [1]), out=out, stream=stream)
        hostline.call(lambda: late, out=out, on_error="keep", max_stall=SHORT_STALL, stream=stream)

    result = run_script(program, device.uri)
    assert result.stdout == "None 1.0\n" and "had not finished" in result.stderr


def test_a_future_works_in_compiled_code(pool):
    torch = pytest.importorskip("torch")

    def start(a):
        return pool.submit(np.multiply, a, 3)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        tripled = torch.empty_like(x)
        task = hl.call(start, x, out=tripled, join=False)
        other = x + 1
        task.join(after=other)
        return tripled + other

    for where in ("cpu", "cuda"):
        assert step(torch.ones(2, device=where)).tolist() == [5, 5]


async def triple(a):
    await asyncio.sleep(0)
    return a * 3


@cases(ways=["eager", *REPLAYED], forms=["call", "unjoined"])
def test_an_async_function_runs_on_the_loop_that_queued_it(where, way, form):
    device, threads = hl.device(where), []
    x, out = put([1, 2], device), put([0, 0], device)

    async def fn(a):
        threads.append(threading.current_thread())
        return await triple(a)

    async def main():
        step = Step(where, way, form, fn, x, out=out)
        for value in (1, 5):
            hl.fill(x, value, stream=step.stream)
            step.start()
            await step.stream.synchronize_async()
            assert out.numpy().tolist() == [3 * value] * 2

    asyncio.run(main())
    assert threads == [threading.current_thread()] * 2


def test_any_async_callable_gives_a_value_in_the_context_of_its_line(stream):
    request = contextvars.ContextVar("request")

    class Service:
        async def __call__(self, number):
            return request.get(), number

    async def main():
        request.set("mine")
        service = Service()
        for fn, args in [
            (service, [1]),
            (service.__call__, [1]),
            (functools.partial(service.__call__, 1), []),
        ]:
            assert await hl.call(fn, *args, stream=stream) == ("mine", 1)
            assert await hl.notify(fn, *args, stream=stream) == ("mine", 1)

    asyncio.run(main())


def test_an_async_function_can_be_fed(device, stream):
    seen, commands = [], device.create_command_buffer()

    async def note(*, step):
        seen.append(step)

    async def main():
        task = commands.call(note)
        commands.end()
        with pytest.raises(TypeError, match="no keyword 'stop'"):
            task.feed(stop=1, stream=stream)
        for step in range(3):
            task.feed(step=step, stream=stream)
            stream.execute(commands)
        await stream.synchronize_async()

    asyncio.run(main())
    assert seen == [0, 1, 2]


def test_an_async_function_is_refused_where_its_loop_cannot_run_it(stream):
    with pytest.raises(hl.Error, match="no event loop is running"):
        hl.call(triple, 1, stream=stream)

    async def main():
        with pytest.raises(hl.Error, match="would block the event loop.*pass stream="):
            hl.call(triple, np.ones(1))
        task = hl.call(triple, 1, stream=stream)
        with pytest.raises(hl.Error, match="would block the event loop.*await (the|its) task"):
            task.result()
        assert await task == 3
        with pytest.raises(hl.CallbackError, match="pass the async def function itself"):
            await hl.call(lambda: triple(1), stream=stream)

    asyncio.run(main())


def test_an_async_function_that_fails_or_times_out(stream):
    async def fail():
        explode()

    async def hang(cancelled):
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            cancelled.set()

    async def main():
        with pytest.raises(hl.CallbackError, match="boom"):
            await hl.call(fail, stream=stream)
        with pytest.raises(hl.CallbackError, match="positional argument"):
            await hl.call(fail, 1, stream=stream)
        with pytest.raises(hl.CallbackTimeout):
            await hl.call(hang, cancelled := asyncio.Event(), max_stall=SHORT_STALL, stream=stream)
        await asyncio.wait_for(cancelled.wait(), PATIENCE / 2)

    asyncio.run(main())
    assert_usable(stream)


@pytest.mark.parametrize("when", ["before it starts", "while it runs", "by asyncio.run"])
def test_a_loop_that_closes_fails_its_calls_at_once(stream, when):
    closed, started = threading.Event(), asyncio.Event()

    async def hang():
        started.set()
        # The test closes the loop on purpose, so asyncio need not warn of that.
        asyncio.current_task()._log_destroy_pending = False
        await asyncio.sleep(PATIENCE)

    async def main():
        if when == "before it starts":
            hl.call(closed.wait, PATIENCE, stream=stream)
        task = hl.call(hang, on_error=0, max_stall=PATIENCE, stream=stream)
        if when != "before it starts":
            await started.wait()
        return task

    if when == "by asyncio.run":
        task = asyncio.run(main())
    else:
        loop = asyncio.new_event_loop()
        task = loop.run_until_complete(main())
        loop.close()
    closed.set()
    with pytest.raises(hl.CallbackError, match="event loop (was closed|ends)"):
        task.result(PATIENCE / 2)
    assert take_failures() == []
    assert_usable(stream)
