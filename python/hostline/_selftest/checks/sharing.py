"""Another process sees the same memory."""

import numpy as np

import hostline as hl

from ..target import Target, expect_equal, noise

SHAPE = (64, 64)


class Peer:
    def transpose(self, handle: bytes) -> None:
        view = hl.Buffer.open(handle).view(SHAPE, "uint32")
        hl.transpose(view, out=view)
        view.device.synchronize()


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
