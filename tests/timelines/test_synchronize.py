"""A stream's `synchronize` waits for the functions that were queued before it, and for no others."""

import asyncio
import threading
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


@pytest.mark.parametrize("queue_later", [notify, call_unjoined, call])
def test_a_wait_leaves_out_what_another_thread_queues_meanwhile(stream, queue_later):
    def returns_with_later_function_running(head_start):
        earlier, later = Gated(), Gated()
        with futures.ThreadPoolExecutor(1) as pool:
            with held(stream):
                notify(earlier, stream)
                wait = pool.submit(stream.synchronize)
                eventually(wait.running)
                with pytest.raises(TimeoutError):
                    stream.synchronize(head_start)
                _task = queue_later(later, stream)
            has_waited = not wait.done()
            earlier.released.set()
            has_returned = later.started.wait(PATIENCE) and not futures.wait([wait], 1).not_done
            later.released.set()
        stream.synchronize()
        assert has_waited
        return has_returned

    # Nothing shows that the other thread is inside its wait, so it gets longer and longer to enter.
    assert any(returns_with_later_function_running(seconds) for seconds in (0.02, 0.2, 1, 4))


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
