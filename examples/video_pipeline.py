"""A video pipeline with three frames in flight, ordered by timelines alone.

A producer process draws frames into shareable buffers. This process uploads each, turns HWC bytes
into normalised CHW floats in one pass, runs a torch model and hands the scores to a function.
"""

import argparse
import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hostline as hl

HEIGHT, WIDTH, CLASSES = 720, 1280, 10
IN_FLIGHT = 3
# ImageNet's statistics, for values from 0 to 1.
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def draw(number: int, frame: NDArray[np.uint8]) -> None:
    """Stands for a decoder."""
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    for channel in range(3):
        frame[..., channel] = (rows * (channel + 1) + columns * number) >> (number + channel) % 7


def produce(frames: list[hl.BufferView], requests: Connection) -> None:
    """The producer process. Only frame numbers go through its pipe."""
    while (number := requests.recv()) is not None:
        draw(number, frames[number % IN_FLIGHT].numpy())
        requests.send(number)


def build_model(device: hl.Device) -> Callable[[Any], Any]:
    """A function from a normalised CHW frame to its scores. Only this process imports torch."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)  # Leaves cores for the other stages.
    layers = nn.Conv2d(3, 16, 8, stride=8), nn.ReLU(), nn.Conv2d(16, CLASSES, 3, stride=2)
    network = nn.Sequential(*layers).requires_grad_(False).to(device.uri)
    return lambda frame: network(torch.from_dlpack(frame).to(device.uri)).mean((1, 2))


class Pipeline:
    """The stages. Frame `n` uses slot `n % IN_FLIGHT` of each stage's output."""

    def __init__(self, device: hl.Device) -> None:
        self.device, self.model = device, build_model(device)
        hwc, chw, slots = (HEIGHT, WIDTH, 3), (3, HEIGHT, WIDTH), range(IN_FLIGHT)
        shared = [hl.Buffer(HEIGHT * WIDTH * 3, device, pinned=True, shareable=True) for _ in slots]
        self.frames = [buffer.view(hwc, "uint8") for buffer in shared]
        self.uploads = [hl.empty(hwc, "uint8", device) for _ in slots]
        self.planes = [hl.empty(chw, "float32", device) for _ in slots]
        self.scores = [hl.empty(CLASSES, "float32", device) for _ in slots]
        factors = {"scale": 1 / (255 * DEVIATION), "bias": -MEAN / DEVIATION}
        upload = device.allocator.allocate_buffer_copy
        self.factors: dict[str, Any] = {name: upload(value) for name, value in factors.items()}
        self.results: list[NDArray[np.float32]] = []

        spawn = multiprocessing.get_context("spawn")
        self.requests, theirs = spawn.Pipe()
        self.producer = spawn.Process(target=produce, args=(self.frames, theirs), daemon=True)
        self.producer.start()
        theirs.close()

    def close(self) -> None:
        self.requests.send(None)
        self.producer.join()

    def capture(self, number: int) -> None:
        self.requests.send(number)
        self.requests.recv()

    def infer(self, slot: int) -> None:
        hl.copy(self.model(self.planes[slot]), self.scores[slot])
        if self.device.kind == "cuda":
            hl.current_stream(self.device).synchronize()

    def collect(self, scores: NDArray[np.float32]) -> None:
        self.results.append(scores.copy())

    def run_in_turn(self, count: int) -> None:
        for number in range(count):
            slot = number % IN_FLIGHT
            self.capture(number)
            hl.copy(self.frames[slot], self.uploads[slot])
            hl.convert(self.uploads[slot].transpose((2, 0, 1)), self.planes[slot], **self.factors)
            self.infer(slot)
            hl.call(self.collect, self.scores[slot]).result()

    def run_on_timelines(self, count: int) -> None:
        """Queues every stage of every frame, and then waits once."""
        # A function that launches GPU work, or waits for long, belongs on the CPU's queue.
        host, device = hl.device("cpu"), self.device
        normalise = functools.partial(device.queue_convert, **self.factors)
        # Each semaphore counts the frames that its stage has finished.
        done = [device.create_semaphore() for _ in range(5)]
        for number in range(count):
            slot = number % IN_FLIGHT
            stages: list[tuple[Callable[..., None], tuple[Any, ...]]] = [
                (host.queue_call, (self.capture, number)),
                (device.queue_copy, (self.frames[slot], self.uploads[slot])),
                (normalise, (self.uploads[slot].transpose((2, 0, 1)), self.planes[slot])),
                (host.queue_call, (self.infer, slot)),
                (device.queue_call, (self.collect, self.scores[slot])),
            ]
            for stage, (queue, arguments) in enumerate(stages):
                # A frame enters once its slots are free, and each stage takes frames in order.
                free = (done[-1], max(number + 1 - IN_FLIGHT, 0))
                ready = (done[stage - 1], number + 1) if stage else free
                signal = [(done[stage], number + 1)]
                queue(*arguments, wait=[ready, (done[stage], number)], signal=signal)
        done[-1].wait(count)  # Raises the first failure of any stage.


def expected_scores(model: Callable[[Any], Any], count: int) -> NDArray[np.float32]:
    """The scores by NumPy and torch alone."""
    frame, scores = np.empty((HEIGHT, WIDTH, 3), np.uint8), []
    for number in range(count):
        draw(number, frame)
        planes = (frame.transpose(2, 0, 1).astype(np.float32, order="C") / 255 - MEAN) / DEVIATION
        scores.append(model(planes).tolist())
    return np.array(scores, np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=120)
    parser.add_argument("--trace", type=Path, default=Path("video_pipeline.json"))
    options = parser.parse_args()
    import torch

    device = hl.device("cuda" if torch.cuda.is_available() else "cpu")
    with contextlib.closing(Pipeline(device)) as pipeline:
        expected = expected_scores(pipeline.model, options.frames)
        pipeline.run_on_timelines(IN_FLIGHT)  # Warms up.
        runs = {"one after another": pipeline.run_in_turn, "pipelined": pipeline.run_on_timelines}
        for name, run in runs.items():
            pipeline.results.clear()
            start = time.perf_counter()
            run(options.frames)
            rate = options.frames / (time.perf_counter() - start)
            np.testing.assert_allclose(np.array(pipeline.results), expected, atol=1e-5)
            print(f"{name:>17}: {rate:6.1f} frames a second on {device}, all correct")
        with device.profile(options.trace):
            pipeline.run_on_timelines(min(options.frames, 30))
    print(f"Open {options.trace} in Perfetto to see the stages overlap.")


if __name__ == "__main__":
    main()
