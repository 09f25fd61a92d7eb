"""Another process sees the same memory, and the same semaphore."""

import contextlib
import os
import signal

import numpy as np

import hostline as hl

from ..target import Target, expect, expect_equal, noise

SHAPE = (64, 64)


class Peer:
    def transpose(self, handle: bytes) -> None:
        view = hl.Buffer.open(handle).view(SHAPE, "uint32")
        hl.transpose(view, out=view)
        view.device.synchronize()

    def relay(self, line: hl.Semaphore) -> None:
        line.device.queue_execute([], wait=(line, 1), signal=(line, 2))
        self.line = line


def buffers(target: Target) -> None:
    """A second process opens a shareable buffer, reads it and writes it."""
    values = noise(SHAPE)
    with hl.Isolated(Peer) as peer:
        for device in {target.device, hl.device("cpu")}:
            buffer = hl.Buffer(values.nbytes, device, shareable=True)
            view = buffer.view(SHAPE, values.dtype)
            hl.copy(values, view)
            peer.transpose(buffer.export())
            expect_equal(view.numpy(), np.transpose(values), f"a buffer of {device.uri}")


def semaphores(target: Target) -> None:
    """A stream signals and waits for a second process, whose death fails their semaphore."""
    line, stream = target.device.create_semaphore(shareable=True), target.device.create_stream()
    with hl.Isolated(Peer) as peer:
        peer.relay(line)
        stream.signal(line, 1)
        stream.wait(line, 2)
        stream.synchronize()
        os.kill(peer.pid, signal.SIGKILL)
        with contextlib.suppress(hl.SemaphoreError):
            line.wait(3, timeout=2)
        expect(f"process {peer.pid} " in repr(line), f"a holder was killed, and left {line!r}")
