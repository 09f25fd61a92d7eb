"""Objects may be dropped in any order, and those that remain go on working."""

import itertools

import numpy as np
import pytest

import hostline as hl

PINNED = hl.MemoryType.HOST_VISIBLE | hl.MemoryType.DEVICE_VISIBLE
DATA = b"12345678"


def create(kind):
    driver = hl.driver(kind)
    device = driver.create_default_device(["caching", "debug"])
    buffer = device.allocator.allocate_buffer(8, PINNED)
    view = buffer.view((2, 4), "uint8")
    mapping = view.map().cast("B")
    mapping[:] = DATA
    semaphore = device.create_semaphore()
    return locals()


USES = {
    "driver": lambda driver: driver.query_available_devices()[0]["device_id"] == 0,
    # The debug layer would poison a block that came back too early.
    "device": lambda device: hl.empty(8, "uint8", device, device.kind == "cuda").nbytes == 8,
    "buffer": lambda buffer: bytes(buffer) == DATA,
    "view": lambda view: np.asarray(view).tobytes() == DATA,
    "mapping": lambda mapping: bytes(mapping) == DATA,
    "semaphore": lambda it: it.signal(value := it.query() + 1) or it.wait(value, 0),
}


@pytest.mark.parametrize("first", USES)
def test_the_survivors_work(device, first):
    for rest in itertools.permutations(name for name in USES if name != first):
        objects = create(device.kind)
        del objects["kind"]
        for dropped in first, *rest:
            del objects[dropped]
            assert all(USES[name](survivor) for name, survivor in objects.items()), (first, rest)
