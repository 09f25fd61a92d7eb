"""Semaphores order queued work."""

import numpy as np

import hostline as hl

from .. import cuda as cu
from ..target import Target, expect, expect_equal, noise

LINKS = 10


def semaphores(target: Target) -> None:
    """Waits before their signals, in queues and streams; events; failure."""
    device, stream, values = target.device, target.stream, noise((256,))
    line = device.create_semaphore()
    cells = [target.put(values), *(target.put(0 * values) for _ in range(LINKS + 1))]
    for link in reversed(range(LINKS)):
        device.queue_copy(cells[link], cells[link + 1], [(line, link + 1)], [(line, link + 2)])
    expect(not line.wait(2, timeout=0.01), "a copy ran before its wait was reached")
    line.signal(1)
    expect(line.wait(LINKS + 1, timeout=10), "a chain of copies never ended")
    expect_equal(cells[LINKS], values, "a chain of copies")

    stream.wait(line, 100)
    hl.copy(cells[0], cells[-1], stream=stream)
    stream.signal(line, 101)
    expect(not line.wait(101, timeout=0.01), "a stream went past its wait")
    line.signal(100)
    expect(line.wait(101, timeout=10), "a stream never gave its signal")
    expect_equal(cells[-1], values, "a copy between a stream's wait and its signal")

    if target.is_gpu:
        with cu.Latch(target.cuda_stream, limit=10):
            event = target.cuda_stream.record()
            line.import_timepoint(200, event.handle)
            expect(not line.wait(200, timeout=0.01), "an imported event was reached early")
        line.export_timepoint(200).synchronize(timeout=10)

    after = device.create_semaphore()
    device.queue_copy(cells[0], cells[1], [(line, 300)], [(after, 1)])
    line.fail("on purpose")
    try:
        after.wait(1, timeout=10)
    except hl.SemaphoreError as error:
        expect("on purpose" in str(error), f"a failure lost its message: {error}")
    else:
        raise AssertionError("a failure did not flow from a wait to its signal")


def commands(target: Target) -> None:
    """A command buffer with a fill, a call and a copy, run several times."""
    device = target.device
    step, total, result = (target.put(np.zeros((16, 16), np.int32)) for _ in range(3))
    recorded = device.create_command_buffer()
    recorded.fill(step[::2], 3)
    recorded.call(np.add, total, step, out=total)
    recorded.copy(total[::-1], result)
    recorded.end()
    line = device.create_semaphore()
    for run in range(LINKS):
        device.queue_execute(recorded, [(line, run)], [(line, run + 1)])
    expect(line.wait(LINKS, timeout=10), "the runs never ended")
    expect_equal(result, 3 * LINKS * (np.arange(16) % 2)[:, None], f"{LINKS} runs")
