"""The checks, in the order in which they run. One that measures returns its figures."""

from collections.abc import Callable
from typing import NamedTuple

from ..target import Figures, Target
from . import calls, copies, driver, sharing, speed, timelines


class Check(NamedTuple):
    run: Callable[[Target], Figures | None]
    needs_gpu: bool = False

    @property
    def name(self) -> str:
        return f"{self.run.__module__.rpartition('.')[2]}.{self.run.__name__}"


_ALL = [
    Check(calls.eager),
    Check(calls.captured, needs_gpu=True),
    Check(calls.unjoined),
    Check(calls.no_spin, needs_gpu=True),
    Check(calls.native),
    Check(calls.isolated),
    Check(calls.failures),
    Check(copies.device),
    Check(copies.pinned, needs_gpu=True),
    Check(copies.pageable, needs_gpu=True),
    Check(copies.peer, needs_gpu=True),
    Check(timelines.semaphores),
    Check(timelines.commands),
    Check(sharing.buffers),
    Check(sharing.semaphores),
    Check(driver.timer, needs_gpu=True),
    Check(driver.pinned_memory, needs_gpu=True),
    Check(driver.shared_memory, needs_gpu=True),
    Check(driver.loaded_kernels, needs_gpu=True),
    Check(driver.parked_stream, needs_gpu=True),
    Check(driver.four_parked, needs_gpu=True),
    Check(driver.free_waits, needs_gpu=True),
    Check(driver.user_objects, needs_gpu=True),
    Check(driver.capture, needs_gpu=True),
    Check(speed.stall),
    Check(speed.copies),
]
CHECKS = {check.name: check for check in _ALL}
