"""Event loops: what can be awaited, and what a cancelled wait leaves."""

import asyncio
import threading

import pytest

import hostline as hl
from call_tools import PATIENCE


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


@pytest.mark.parametrize(
    "wait", ["line.wait_async(1)", "shared.wait_async(1, 99)", "fence.wait_async()"]
)
def test_cancelled_waits_do_not_pile_up(run_script, wait):
    run_script(f"""
        import asyncio, gc, os, sys
        import hostline as hl

        cpu = hl.device("cpu")
        line, shared = cpu.create_semaphore(), cpu.create_semaphore(shareable=True)
        fence = hl.Fence.join([(line, 1), (shared, 1)])

        async def wait():
            await {wait}

        async def cancel(count):
            for _ in range(count // 100):
                waits = [asyncio.create_task(wait()) for _ in range(100)]
                await asyncio.sleep(0)
                assert all(wait.cancel() for wait in waits)
                await asyncio.wait(waits)
            gc.collect()
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
            return sys.getallocatedblocks(), resident, len(os.listdir("/proc/self/task"))

        async def main():
            before, after = await cancel(2000), await cancel(45_000)
            blocks, resident, threads = (new - old for old, new in zip(before, after))
            assert blocks < 2000 and resident < 1 << 20 and threads < 3, (before, after)

        asyncio.run(main())
    """)
