"""Event loops: what can be awaited, and what a cancelled wait leaves."""

import asyncio
import contextvars
import gc
import os
import queue
import sys
import threading
from pathlib import Path

import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually, explode, put


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_a_fence_is_awaited_as_it_was_at_the_call(device):
    first, second = device.create_semaphore(), device.create_semaphore()
    fence = hl.Fence.join([(first, 1), (second, 1)])

    async def main():
        assert await hl.Fence().wait_async() and not await fence.wait_async(0.001)
        wait = asyncio.create_task(fence.wait_async())
        fence.insert(first, 9)
        first.signal(1)
        await asyncio.sleep(0.01)
        assert not wait.done()
        threading.Thread(target=second.signal, args=(1,)).start()
        assert await wait is True

    run(main())
    with pytest.raises(ValueError, match="timeout is -1"):
        fence.wait_async(-1)


def test_an_awaited_fence_raises_at_the_first_failure(device):
    silent, failing = device.create_semaphore(), device.create_semaphore()

    async def main():
        asyncio.get_running_loop().call_later(0.01, failing.fail, "no data")
        await hl.Fence.join([(silent, 1), (failing, 1)]).wait_async()

    with pytest.raises(hl.SemaphoreError, match="no data"):
        run(main())


def test_a_stream_is_awaited_for_what_it_had_at_the_call(stream):
    first, second, seen = threading.Event(), threading.Event(), []

    async def main():
        await stream.synchronize_async()
        hl.call(first.wait, stream=stream)
        threads = len(os.listdir("/proc/self/task"))
        waits = [asyncio.create_task(stream.synchronize_async()) for _ in range(200)]
        hl.call(second.wait, stream=stream)
        with pytest.raises(TimeoutError, match="still busy"):
            await stream.synchronize_async(0.01)
        assert not any(wait.done() for wait in waits)
        first.set()
        assert await asyncio.gather(*waits) == [None] * 200
        assert len(os.listdir("/proc/self/task")) < threads + 20
        hl.notify(seen.append, 1, stream=stream)
        second.set()
        await stream.synchronize_async()
        assert seen == [1]

    run(main())


@pytest.mark.parametrize("how", ["notify", "unjoined", "replayed"])
def test_an_awaited_stream_waits_for_the_functions_that_it_has_passed(cuda, how):
    raw, go = cu.Stream(), threading.Event()
    stream = hl.as_stream(raw)
    if how == "replayed":
        with cu.capture(raw) as graph:
            task = hl.notify(go.wait, stream=stream)
        graph.replay()
    elif how == "unjoined":
        task = hl.call(go.wait, stream=stream, join=False)
    else:
        task = hl.notify(go.wait, stream=stream)

    async def main():
        asyncio.get_running_loop().call_later(0.05, go.set)
        await stream.synchronize_async()
        assert task.runs == 1

    run(main())


def test_a_cancelled_wait_leaves_the_streams_failure_to_the_next(stream):
    go = threading.Event()

    async def main():
        hl.call(go.wait, stream=stream)
        task = hl.call(explode, out=put([0], stream.device), stream=stream)
        cancelled = asyncio.create_task(stream.synchronize_async())
        await asyncio.sleep(0)
        cancelled.cancel()
        go.set()
        with pytest.raises(hl.CallbackError, match="explode"):
            await stream.synchronize_async()
        await stream.synchronize_async()
        # A wait for finished work never yields, so the loop may not have run the cancellation yet.
        await asyncio.wait([cancelled])
        assert task.done() and cancelled.cancelled()

    run(main())


def test_a_capture_has_no_end_to_wait_for(cuda):
    stream = cu.Stream()
    with cu.capture(stream):
        task = hl.call(int, stream=stream)
        with pytest.raises(ValueError, match="being captured"):
            hl.as_stream(stream).synchronize_async()
    with pytest.raises(ValueError, match="never done"):
        task.add_done_callback(print)


@pytest.mark.standin
def test_a_dead_context_ends_an_awaited_stream(run_script):
    def child():
        stream = hl.device("cuda").create_stream()
        with cu.Latch(stream):
            wait = stream.synchronize_async(60)
            cu.standin.kill_context()
            with pytest.raises(hl.DeviceError, match="ILLEGAL_ADDRESS"):
                asyncio.run(wait)

    run_script(child)


def test_done_callbacks_run_in_order_and_in_their_context(stream, capfd):
    go, seen, variable = threading.Event(), queue.SimpleQueue(), contextvars.ContextVar("index")
    task = hl.call(lambda: go.wait() and 7, stream=stream)
    for index in range(3):
        variable.set(index)
        task.add_done_callback(lambda done: seen.put((variable.get(), done.result(0))))
        task.add_done_callback(explode if index == 0 else seen.put)
    assert (task.remove_done_callback(seen.put), task.remove_done_callback(seen.put)) == (2, 0)
    with pytest.raises(TypeError, match="fn must be callable"):
        task.add_done_callback(None)
    del task
    go.set()
    assert [seen.get(timeout=PATIENCE) for _ in range(3)] == [(0, 7), (1, 7), (2, 7)]
    assert "in explode" in capfd.readouterr().err
    (task := hl.call(int, stream=stream)).result()
    task.add_done_callback(seen.put)
    assert seen.get_nowait() is task and seen.empty()


def test_a_slow_done_callback_holds_up_no_stream_and_no_loop(stream):
    go, slow, seen = threading.Event(), threading.Event(), []
    hl.call(go.wait, stream=stream).add_done_callback(lambda _: seen.append(slow.wait(PATIENCE)))

    async def main():
        go.set()
        assert await hl.call(int, stream=stream) == 0
        await stream.synchronize_async()

    run(main())
    slow.set()
    eventually(lambda: seen == [True])


@pytest.mark.parametrize(
    "wait", ["line.wait_async(1)", "shared.wait_async(1, 99)", "fence.wait_async()", "task"]
)
def test_cancelled_waits_do_not_pile_up(run_script, wait):
    def child(awaited):
        cpu = hl.device("cpu")
        line, shared = cpu.create_semaphore(), cpu.create_semaphore(shareable=True)
        fence = hl.Fence.join([(line, 1), (shared, 1)])

        go = threading.Event()
        task = hl.call(go.wait, stream=cpu.create_stream(), max_stall=99)

        async def wait():
            await eval(awaited, {"line": line, "shared": shared, "fence": fence, "task": task})

        async def cancel(count):
            for _ in range(count // 100):
                waits = [asyncio.create_task(wait()) for _ in range(100)]
                await asyncio.sleep(0)
                assert all(wait.cancel() for wait in waits)
                await asyncio.wait(waits)
            gc.collect()
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf(
                "SC_PAGESIZE"
            )
            return sys.getallocatedblocks(), resident, len(os.listdir("/proc/self/task"))

        async def main():
            before, after = await cancel(2000), await cancel(45_000)
            blocks, resident, threads = (new - old for old, new in zip(before, after, strict=True))
            assert blocks < 2000 and resident < 1 << 20 and threads < 3, (before, after)

        asyncio.run(main())
        go.set()

    run_script(child, wait)
