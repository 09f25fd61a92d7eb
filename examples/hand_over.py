"""Frames go from one process to another through a ring of shared memory, on a GPU or the CPU.

Two semaphores are all that the processes say to each other: no socket, no pipe and no polling. The
producer queues all its work at once, and each piece starts when its place in the ring is free.
"""

import multiprocessing
import os
import signal

import numpy as np
from numpy.typing import NDArray

import hostline as hl

FRAMES, PLACES, SHAPE = 20, 3, (480, 640)


def render(index: int, out: NDArray[np.uint8]) -> None:
    out.fill(index)


def produce(ring: hl.BufferView, written: hl.Semaphore, read: hl.Semaphore, dies: bool) -> None:
    for index in range(FRAMES // 2 if dies else FRAMES):
        ring.device.queue_call(
            render,
            index,
            out=ring[index % PLACES],
            in_place=True,
            wait=[(written, index), (read, max(index + 1 - PLACES, 0))],
            signal=(written, index + 1),
        )
    read.wait(index + 1)
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)


def consume(device: hl.Device, producer_dies: bool) -> None:
    buffer = hl.Buffer(PLACES * SHAPE[0] * SHAPE[1], device, shareable=True)
    ring = buffer.view((PLACES, *SHAPE), "uint8")
    written, read = (device.create_semaphore(shareable=True) for _ in range(2))
    arguments = (ring, written, read, producer_dies)
    producer = multiprocessing.get_context("spawn").Process(target=produce, args=arguments)
    producer.start()
    try:
        for index in range(FRAMES):
            written.wait(index + 1)
            assert (ring[index % PLACES].numpy() == index).all()
            read.signal(index + 1)
        print(f"{FRAMES} frames arrived on {device}")
    except hl.SemaphoreError as error:
        print(f"after {index} frames: {error}")
    producer.join()


if __name__ == "__main__":
    consume(hl.device(), producer_dies=False)
    consume(hl.device(), producer_dies=True)
