"""Reading hostline's host memory waits for the writes that hostline has queued to it on streams."""

import threading

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, held

READS = {
    "numpy": lambda view: view.numpy(),
    "map": lambda view: view.map(),
    "the buffer's map": lambda view: view.buffer.map(),
    "memoryview": memoryview,
    "asarray": np.asarray,
    "__array__": lambda view: view.__array__(),
    "from_dlpack": np.from_dlpack,
    "a DLPack copy": lambda view: hl.asview(view.__dlpack__(copy=True)).numpy(),
    "to_dlpack": lambda view: hl.asview(view.buffer.to_dlpack("uint8")).numpy(),
    "a slice": lambda view: view[:].numpy(),
    "an allocated copy": lambda view: view.device.allocator.allocate_buffer_copy(view).numpy(),
}


def sevens():
    return np.full(4, 7, np.uint8)


def joined(out, stream):
    hl.call(sevens, out=out, stream=stream.device.create_stream(), join=False).join(stream)


def executed(out, stream):
    commands = stream.device.create_command_buffer()
    commands.copy(sevens(), out)
    commands.end()
    stream.execute(commands)


WRITES = {
    "copy": lambda out, stream: hl.copy(sevens(), out, stream=stream),
    "convert": lambda out, stream: hl.convert(sevens().astype("float32"), out, stream=stream),
    "call": lambda out, stream: hl.call(sevens, out=out, stream=stream),
    "join": joined,
    "command buffer": executed,
}


def delay(stream):
    """Holds the stream for long enough that a read which does not wait comes too early."""
    hl.call(threading.Event().wait, 0.05, stream=stream)


@pytest.mark.parametrize("read", READS)
def test_every_way_to_read_waits(stream, read):
    out = hl.zeros(4, "uint8", stream.device, pinned=True)
    delay(stream)
    hl.copy(sevens(), out, stream=stream)
    assert bytes(READS[read](out)) == b"\7" * 4


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_every_way_to_write_is_waited_for(stream, write, pinned):
    out = hl.zeros(4, "uint8", "cpu", pinned=pinned)
    delay(stream)
    WRITES[write](out, stream)
    assert out.numpy().tolist() == [7] * 4


def test_the_writes_of_several_streams_are_all_waited_for(device):
    out = hl.zeros((2, 4), "uint8", device, pinned=True)
    slow, fast = device.create_stream(), device.create_stream()
    delay(slow)
    hl.copy(sevens(), out[0], stream=slow)
    hl.copy(sevens(), out[1], stream=fast)
    assert (out.numpy() == 7).all()


def test_a_read_waits_for_no_other_part_and_no_other_reader(stream):
    ring, copied = hl.zeros((2, 4), "uint8", stream.device, pinned=True), np.ones(4, np.uint8)
    with held(stream):
        hl.copy(sevens(), ring[1], stream=stream)
        hl.copy(ring[0], copied, stream=stream)
        assert not ring[0].numpy().any() and ring[1].address and not stream.query()
    stream.synchronize()


def test_a_read_waits_for_no_queue_operation_and_no_unjoined_call(device, stream):
    out, line = hl.zeros(4, "uint8", device, pinned=True), device.create_semaphore()
    device.queue_copy(sevens(), out, wait=[(line, 1)], signal=[(line, 2)])
    task = hl.call(sevens, out=out, stream=stream, join=False)
    assert not out.numpy().any()
    task.join()
    line.signal(1)
    assert line.wait(2, PATIENCE) and out.numpy().tolist() == [7] * 4


def test_a_read_waits_for_no_captured_write(cuda):
    out, foreign = hl.zeros(4, "uint8", cuda, pinned=True), cu.Stream()
    with held(stream := hl.as_stream(foreign)):
        with cu.capture(foreign):
            hl.call(sevens, out=out, stream=stream)
        assert not out.numpy().any() and not stream.query()
    stream.synchronize()


def test_a_host_function_never_waits(stream):
    out = hl.zeros(4, "uint8", stream.device, pinned=True)
    with held(stream):
        task = hl.call(lambda: out.numpy().tolist(), stream=stream)
        hl.copy(sevens(), out, stream=stream)
    assert task.result(PATIENCE) == [0] * 4 and out.numpy().tolist() == [7] * 4


def test_a_buffer_that_has_no_memory_yet_cannot_be_read(device):
    line = device.create_semaphore()
    buffer = device.queue_alloca(4, wait=[(line, 1)], signal=[(line, 2)])
    with pytest.raises(BufferError, match="queue_alloca has not run yet"):
        hl.asview(buffer).numpy()
    line.signal(1)
    assert line.wait(2, PATIENCE) and hl.asview(buffer).numpy().shape == (4,)
