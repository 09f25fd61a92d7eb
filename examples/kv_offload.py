"""Moves pages of a paged KV cache to a pool in the host's memory and back, as an engine does.

The cache has the sizes of Llama 3.1 8B. Both moves are recorded once, for all layers together. Each
step then writes which pages move, and how many, into three small arrays, and replays.
"""

import argparse
import time

import numpy as np
from numpy.typing import NDArray

import hostline as hl

LAYERS, KV_HEADS, HEAD_SIZE, PAGE_TOKENS = 32, 8, 128, 16
DTYPE = "bfloat16"
# Keys and values are the outer axis, so a page is two runs of 32 KiB in each layer.
PAGE = (PAGE_TOKENS, KV_HEADS, HEAD_SIZE)


class Offloader:
    """A cache on `device`, a pool twice its size, and room to move `most` pages in a step."""

    def __init__(self, device: hl.Device, pages: int, most: int) -> None:
        self.device, self.done, self.steps = device, device.create_semaphore(), 0
        self.cache = [hl.zeros((2, pages, *PAGE), DTYPE, device) for _ in range(LAYERS)]
        # The pool keeps all layers of a page together, so that it could go to a disk in one piece.
        self.pool = hl.zeros((2 * pages, LAYERS, 2, *PAGE), DTYPE, device, pinned=True)
        self.pages, self.slots = (hl.zeros(most, "int32", device) for _ in range(2))
        self.count = hl.zeros(1, "int32", device)

        in_cache = [hl.select(layer, self.pages, count=self.count, axis=1) for layer in self.cache]
        by_layer = self.pool.transpose((1, 2, 0, 3, 4, 5))
        in_pool = [hl.select(by_layer[layer], self.slots, axis=1) for layer in range(LAYERS)]
        self.offload, self.restore = device.create_command_buffer(), device.create_command_buffer()
        self.offload.copy(in_cache, in_pool)
        self.restore.copy(in_pool, in_cache)
        self.offload.end()
        self.restore.end()

    def move(
        self, way: hl.CommandBuffer, pages: NDArray[np.int32], slots: NDArray[np.int32]
    ) -> float:
        """Replays `way` for these pages of the cache and slots of the pool. Returns its seconds."""
        count = len(pages)
        hl.copy(
            [pages, slots, np.array([count], np.int32)],
            [self.pages[:count], self.slots[:count], self.count],
        )
        self.steps += 1
        start = time.perf_counter()
        self.device.queue_execute(way, signal=[(self.done, self.steps)])
        self.done.wait(self.steps)  # Raises if an index or the count was out of range.
        return time.perf_counter() - start


def bits(layer: hl.BufferView) -> hl.BufferView:
    return layer.view("uint16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="a URI; by default the GPU, if there is one")
    parser.add_argument("--pages", type=int, default=128, help="in the cache; each takes 2 MiB")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    device, pages, rng = hl.device(options.device), options.pages, np.random.default_rng(0)
    engine = Offloader(device, pages, most=(pages + 1) // 2)

    # Stands for a model's keys and values.
    expected = rng.integers(0, 1 << 16, (LAYERS, 2, pages, *PAGE), np.uint16)
    hl.copy(list(expected), [bits(layer) for layer in engine.cache])

    for _ in range(options.steps):
        count = int(rng.integers(engine.pages.size // 2, engine.pages.size)) + 1
        evicted = rng.permutation(pages)[:count].astype(np.int32)
        slots = rng.permutation(2 * pages)[:count].astype(np.int32)
        down = engine.move(engine.offload, evicted, slots)
        # The request comes back later, to whichever pages are free by then.
        restored = rng.permutation(evicted)
        up = engine.move(engine.restore, restored, slots)

        expected[:, :, restored] = expected[:, :, evicted]
        for layer, values in zip(engine.cache, expected, strict=True):
            np.testing.assert_array_equal(bits(layer).numpy(), values)
        gigabytes = count * engine.pool[0].nbytes / 1e9
        rates = f"out at {gigabytes / down:5.1f} GB/s, back at {gigabytes / up:5.1f} GB/s"
        print(f"{count:4} pages of {LAYERS} layers on {device}: {rates}, all correct")


if __name__ == "__main__":
    main()
