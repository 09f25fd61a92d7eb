"""Futures, `async def` functions and `hostfunc` under torch.compile."""

import asyncio
import concurrent.futures

import pytest

import hostline as hl
from support.call_tools import PATIENCE
from support.torch_tools import add, compiled, graphed, replayed_graphs, torch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_a_future_and_a_hostfunc_are_part_of_the_one_graph():
    @hl.hostfunc(spin=False)
    def note(text):
        log.append(text)

    @graphed
    def step(x, n):
        out = torch.empty_like(x)
        task = hl.call(lambda a: pool.submit(add, a, n), x * 2, out=out, join=False, spin=False)
        note("queued")
        task.join(after=(other := x * 3))
        return out + other

    x, log = torch.ones(1, device="cuda"), []
    with concurrent.futures.ThreadPoolExecutor(1) as pool, replayed_graphs() as graphs:
        assert [step(x, n).item() for n in range(4)] == [5, 6, 7, 8]
    assert len(set(graphs)) == 1 and log == ["queued"] * 4


def test_a_coroutine_on_a_gpu_runs_unless_inductor_would_block_its_loop():
    async def on_loop(a, n):
        await asyncio.sleep(0)
        return a + n

    def step(x, n):
        hl.call(on_loop, x, n, out=x)

    async def main():
        for n in (1, 10):
            compiled(step)(x, n)
        await hl.current_stream().synchronize_async(PATIENCE)
        with pytest.raises(hl.Error, match="block the event loop.*run_coroutine_threadsafe"):
            graphed(step)(x, 100)

    x = torch.zeros(1, device="cuda")
    asyncio.run(main())
    assert x.item() == 11


def test_a_hostfunc_is_ordered_with_the_host_tensors_that_it_is_given(device, backend):
    @hl.hostfunc
    def double(source, *, destination):
        destination.copy_(source * 2)

    def step(x, down, up):
        down.copy_(x + 1, non_blocking=True)
        double(down, destination=up)
        return up.to(x.device, non_blocking=True) + 1

    step, is_pinned = compiled(step, backend), device.kind == "cuda"
    down, up = torch.zeros(1, pin_memory=is_pinned), torch.zeros(1, pin_memory=is_pinned)
    for n in (1.0, 2.0):
        assert step(torch.tensor([n], device=device.kind), down, up).item() == 2 * n + 3


def test_a_future_on_the_host_and_a_coroutine_that_would_block_its_loop():
    async def on_loop(a):
        return a

    async def main():
        for stream in (None, hl.device("cpu").create_stream()):
            with pytest.raises(hl.Error, match="would block the event loop"):
                step(x, on_loop, stream)

    step, x = compiled(lambda x, fn, stream: hl.call(fn, x, out=x, stream=stream)), torch.zeros(1)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        step(x, lambda a: pool.submit(add, a), None)
    assert x.item() == 1
    asyncio.run(main())
