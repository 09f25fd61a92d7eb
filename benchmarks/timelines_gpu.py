"""Times one link of a chain of dependent queued copies beside the same chain with raw CUDA events.

The raw chain is torch's: each copy waits for the event of the one before, on the other of two
streams. It is also timed on the GPU alone, queued in full behind a kernel that holds it back.
"""

import argparse
import time
from collections.abc import Callable

import torch

import hostline as hl

TARGET = 2.0
# Long enough for Python to queue a whole chain behind it.
HOLD_CYCLES = 50_000_000

Cells = list[torch.Tensor]
# Queues the links after what a stream holds, and has that stream wait for the last.
Chain = Callable[[Cells, torch.cuda.Stream], None]


def raw_chain(links: int) -> Chain:
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    events = [torch.cuda.Event() for _ in range(links + 1)]

    def queue(cells: Cells, origin: torch.cuda.Stream) -> None:
        origin.record_event(events[0])
        for link in range(links):
            stream = streams[link % 2]
            stream.wait_event(events[link])
            torch.cuda.set_stream(stream)
            cells[link + 1].copy_(cells[link], non_blocking=True)
            stream.record_event(events[link + 1])
        torch.cuda.set_stream(origin)
        origin.wait_event(events[links])

    return queue


def queued_chain(cells: Cells, origin: torch.cuda.Stream) -> None:
    device = hl.device("cuda")
    line = device.create_semaphore()
    line.import_timepoint(1, origin.record_event())
    for link in range(len(cells) - 1):
        device.queue_copy(cells[link], cells[link + 1], [(line, link + 1)], [(line, link + 2)])
    line.export_timepoint(len(cells)).wait(origin)


def time_link(chain: Chain, held: bool, links: int, rounds: int) -> float:
    """The best of several rounds, in seconds: the GPU's time if `held`, else the caller's."""
    cells = list(torch.zeros(links + 1, 1024, dtype=torch.int32, device="cuda"))
    origin, times = torch.cuda.current_stream(), []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for mark in range(1, rounds + 1):
        cells[0].fill_(mark)
        torch.cuda.synchronize()
        if held:
            torch.cuda._sleep(HOLD_CYCLES)
        began = time.perf_counter()
        start.record()
        chain(cells, origin)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 if held else time.perf_counter() - began)
        assert bool((cells[-1] == mark).all())
    return min(times) / links


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short chain, as a check")
    links, rounds = (4, 1) if parser.parse_args().quick else (200, 20)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU and a CUDA build of torch")
    print(f"one link of {links} copies of 4 KiB on {torch.cuda.get_device_name()}")
    for title, held in (("on the GPU", True), ("from Python", False)):
        ours, raw = (time_link(it, held, links, rounds) for it in (queued_chain, raw_chain(links)))
        verdict = "met" if ours <= TARGET * raw else "MISSED"
        print(
            f"{title:12} hostline {ours * 1e6:.2f} us, raw events {raw * 1e6:.2f} us: "
            f"{ours / raw:.2f}x, at most {TARGET}x: {verdict}"
        )


if __name__ == "__main__":
    main()
