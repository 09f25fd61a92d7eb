"""A buffer from `queue_alloca` has no address until it has memory, whoever asks."""

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE


@pytest.fixture
def pending():
    """A buffer whose allocation runs, and then signals 2, once its semaphore reaches 1."""
    device = hl.device("cpu")
    semaphore = device.create_semaphore()
    yield device.queue_alloca(64, wait=[(semaphore, 1)], signal=[(semaphore, 2)]), semaphore
    if semaphore.query() == 0:
        semaphore.signal(1)
    device.synchronize(PATIENCE)


def test_fill_zero_inside_a_callback_needs_the_memory(pending):
    buffer, semaphore = pending
    with pytest.raises(hl.CallbackError, match="queue_alloca has not run yet"):
        hl.call(lambda: buffer.fill_zero(), stream=hl.device("cpu").create_stream()).result()
    semaphore.signal(1)
    assert semaphore.wait(2, PATIENCE)
    hl.fill(buffer.view(64, "uint8"), 7)
    hl.call(lambda: buffer.fill_zero(8), stream=hl.device("cpu").create_stream()).result()
    assert bytes(buffer.map()) == bytes([7] * 8 + [0] * 56)


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside a callback"])
def test_every_part_of_work_can_lie_in_one(pending, inside):
    buffer, _ = pending
    words, out = buffer.view(16, "int32"), np.zeros(2, np.int32)
    data, index, count, scale = words[:4], words[4:6], words[6:7], words[7:8]

    def work():
        values = [[5, 6, 7, 8], [3, 1], [2], [10]]
        hl.copy([np.array(it, np.int32) for it in values], [data, index, count, scale])
        hl.convert(hl.select(data, index, count=count), out, scale=scale)
        return hl.transpose(data).numpy().tolist()

    assert (hl.call(work).result() if inside else work()) == [5, 6, 7, 8]
    assert out.tolist() == [80, 60]
    assert hl.call(list, hl.select(data, index, count=count), when=count).result() == [8, 6]
    with pytest.raises(ValueError, match="writes memory that pair"):
        hl.copy([out, out], [words[:2], words[1:3]])


@pytest.mark.parametrize(
    "ask",
    [
        lambda view: view.address,
        lambda view: view.buffer.address,
        lambda view: view.numpy(),
        lambda view: view.map(),
        lambda view: np.from_dlpack(view),
    ],
)
def test_nobody_is_given_its_address_early(pending, ask):
    with pytest.raises(BufferError, match="queue_alloca has not run yet"):
        ask(pending[0].view(16, "int32"))


def test_a_function_can_return_one(pending):
    view, out = pending[0].view(16, "int32"), np.zeros(16, np.int32)
    hl.fill(view, 3)
    hl.call(lambda: view, out=out)
    assert (out == 3).all()
