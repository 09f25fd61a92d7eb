"""`synchronize` waits for the functions that were queued before it, and for no others."""

import asyncio
import threading
import time
import weakref
from concurrent import futures

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, eventually, held, put


def notify(function, stream):
    hl.notify(function, stream=stream)


def call_unjoined(function, stream):
    return hl.call(function, stream=stream, join=False)


def call(function, stream):
    hl.call(function, stream=stream, max_stall=2 * PATIENCE)


def replay(function, stream):
    commands = stream.device.create_command_buffer()
    commands.notify(function)
    commands.end()
    stream.execute(commands)


class Gated:
    """A host function that says when it has started, and returns once it is released."""

    def __init__(self):
        self.started, self.released = threading.Event(), threading.Event()

    def __call__(self):
        self.started.set()
        assert self.released.wait(2 * PATIENCE)


@pytest.fixture
def later(stream):
    function = Gated()
    yield function
    function.released.set()
    stream.synchronize()


@pytest.mark.parametrize("queue_later", [notify, call_unjoined, call, replay])
@pytest.mark.parametrize("queue_earlier", [notify, replay])
def test_an_await_leaves_out_later_functions(stream, later, queue_earlier, queue_later):
    earlier = Gated()

    async def main():
        with held(stream):
            queue_earlier(earlier, stream)
            wait = asyncio.ensure_future(stream.synchronize_async(PATIENCE))
            _task = queue_later(later, stream)
        done, _ = await asyncio.wait([wait], timeout=0.05)
        earlier.released.set()
        assert not done
        await wait

    asyncio.run(main())


def submit(function, stream):
    stream.device.queue_call(function, max_stall=2 * PATIENCE)


def returns_while_later_function_runs(synchronize, stream, queue_later, head_start):
    earlier, later = Gated(), Gated()
    with futures.ThreadPoolExecutor(1) as pool:
        with held(stream):
            notify(earlier, stream)
            wait = pool.submit(synchronize)
            eventually(wait.running)
            time.sleep(head_start)
            _task = queue_later(later, stream)
        has_waited = not wait.done()
        earlier.released.set()
        has_returned = later.started.wait(PATIENCE) and not futures.wait([wait], 1).not_done
        later.released.set()
    wait.result()
    stream.device.synchronize()
    assert has_waited
    return has_returned


def assert_leaves_out(synchronize, stream, queue_later):
    # A wait that took in later functions would still miss some by luck, so there are five rounds.
    for _ in range(5):
        # Nothing shows that the other thread has entered its wait, so it gets ever longer to do so.
        assert any(
            returns_while_later_function_runs(synchronize, stream, queue_later, head_start)
            for head_start in (0.01, 0.2, 1, 4)
        )


# A blocking wait cannot tell a GPU's later replays from its earlier ones, so `replay` is left out.
@pytest.mark.parametrize("queue_later", [notify, call_unjoined, call])
def test_a_wait_leaves_out_what_another_thread_queues_meanwhile(stream, queue_later):
    assert_leaves_out(stream.synchronize, stream, queue_later)


# The driver's wait for a whole GPU may include later calls that hold their streams.
@pytest.mark.parametrize("queue_later", [notify, call_unjoined])
def test_a_devices_wait_leaves_it_out_too(stream, queue_later):
    assert_leaves_out(stream.device.synchronize, stream, queue_later)


def test_a_devices_wait_leaves_out_operations_that_are_submitted_meanwhile():
    cpu = hl.device("cpu")
    assert_leaves_out(cpu.synchronize, cpu.create_stream(), submit)


def test_the_joining_stream_finds_the_host_outputs_written_and_released(stream):
    joining = stream.device.create_stream()
    for _ in range(50):
        whole = np.zeros(4)
        out = whole[:]
        reference = weakref.ref(out)
        hl.call(lambda: np.ones(4), out=out, stream=stream, join=False).join(joining)
        del out
        joining.synchronize(PATIENCE)
        assert whole.tolist() == [1] * 4
        stream.synchronize(PATIENCE)
        assert reference() is None


@pytest.mark.parametrize("out", [None, "host", "device"])
@pytest.mark.parametrize("runs", [False, True])
def test_a_wait_needs_no_join(stream, runs, out):
    seen = []
    out = {None: None, "host": np.zeros(1), "device": put([0.0], stream.device)}[out]

    def function():
        seen.append(1)
        return None if out is None else np.ones(1)

    task = hl.call(function, out=out, when=put([runs], stream.device), stream=stream, join=False)
    stream.synchronize(PATIENCE)
    assert len(seen) == runs
    task.join()
    stream.synchronize(PATIENCE)
