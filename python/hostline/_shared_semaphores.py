"""The ways in which Python ends a process that holds shareable semaphores.

It is imported with the first of them, as multiprocessing is slow to import.
"""

import os
import sys
import threading
from multiprocessing import util

from hostline import _core, _exit, _sharing  # noqa: F401


def _release_semaphores() -> None:
    if (error := _exit.fatal_exception()) is not None:
        _core._release_semaphores(f"the process {os.getpid()} that held it ended with {error!a}")
    elif _exit.is_worker():
        # A worker may end by os._exit. Its threads and queued work may have signals to give first.
        threading._shutdown()  # type: ignore[attr-defined]
        _core._finish_work(is_abrupt=False)
        _core._shut_down()
        _core._release_semaphores(None)


def _release_at_exit() -> None:
    util.Finalize(None, _release_semaphores, exitpriority=-sys.maxsize)


def _start_worker(_: object) -> None:
    _core._hold_inherited_semaphores()
    _release_at_exit()


_release_at_exit()
os.register_at_fork(after_in_child=_release_at_exit)
util.register_after_fork(_start_worker, _start_worker)
