"""Teaches multiprocessing to send shareable buffers and semaphores.

A queue or a pool drops what it has sent before the receiver opens it, so each is sent in transit.
"""

import multiprocessing
from multiprocessing import util
from multiprocessing.reduction import ForkingPickler

from hostline._copying import reduce_in_transit
from hostline._core import Buffer, Semaphore, _wait_for_couriers

# The receiver may be waiting for this process to end, so the wait must be short.
SECONDS_TO_BE_RECEIVED = 2.0
# A queue flushes its last messages at the priority -5, and lower priorities run later.
AFTER_QUEUES_FLUSH = -100


def _wait_to_be_received() -> None:
    """A pool's worker may exit right after sending its result, which would take the memory away."""
    if multiprocessing.parent_process() is not None:
        _wait_for_couriers(SECONDS_TO_BE_RECEIVED)


def _wait_at_exit(_: object = None) -> None:
    util.Finalize(None, _wait_to_be_received, exitpriority=AFTER_QUEUES_FLUSH)


ForkingPickler.register(Buffer, reduce_in_transit)
ForkingPickler.register(Semaphore, reduce_in_transit)
_wait_at_exit()
# A new worker starts by forgetting the finalizers that it has.
util.register_after_fork(_wait_at_exit, _wait_at_exit)
