"""Runs queued work to its end when the program exits.

A host function may submit to an executor or put on a `multiprocessing` queue, so the work must
end before those shut down. `atexit` comes too late for that, and forked workers never run it. So
the work is awaited at up to three moments, each of which costs nothing if none is left:

1. In a `multiprocessing` worker, before its finalizers close its queues.
2. Before `threading` shuts the executors down and joins the threads.
3. In `atexit`, for what those threads have queued.

`_shut_down` then drops what is left, and turns an exit status of 0 into 1 if a failure was never
raised.
"""

import atexit
import contextlib
import os
import sys
import threading

from hostline import _core

_is_interrupted = False


def note_interrupt() -> None:
    """Says that Ctrl-C is ending this process, though the `KeyboardInterrupt` was caught."""
    global _is_interrupted
    _is_interrupted = True


def is_worker() -> bool:
    """Whether `multiprocessing` has started this process. Asking does not import it."""
    process = sys.modules.get("multiprocessing.process")
    return process is not None and process.parent_process() is not None


def fatal_exception() -> BaseException | None:
    """The uncaught exception, or Ctrl-C, that is ending this process."""
    error = sys.exc_info()[1]
    # A prompt and pytest both leave exceptions in `last_value` that have ended nothing.
    if not (is_worker() or hasattr(sys, "ps1") or "pytest" in sys.modules):
        error = getattr(sys, "last_value", None)
    return None if isinstance(error, SystemExit) else error


def _is_abrupt() -> bool:
    return _is_interrupted or fatal_exception() is not None


def _finish_work() -> None:
    _core._finish_work(is_abrupt=_is_abrupt())


def _is_forked_worker() -> bool:
    return is_worker() and sys.modules["multiprocessing"].get_start_method(True) != "spawn"


def _shut_down_threads() -> None:
    # In a worker, the caller is `Process._bootstrap`, which is about to return this status.
    caller = sys._getframe().f_back
    status = caller.f_locals.get("exitcode") if caller and is_worker() else None
    try:
        _core._finish_work(is_abrupt=status == 1 or _is_abrupt())
    finally:
        _python_shutdown()
    if _is_forked_worker():
        # The worker ends by `os._exit`, so this is its last moment.
        _finish_work()
        if _core._shut_down() and status == 0:
            # The exception skips the worker's own flush of its output.
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with contextlib.suppress(ValueError):
                    stream.flush()
            raise SystemExit(1)


def _finish_before_finalizers(_: object = None) -> None:
    sys.modules["multiprocessing.util"].Finalize(None, _finish_work, exitpriority=sys.maxsize)


def _hook_multiprocessing() -> None:
    """A worker clears the finalizers that it has inherited, so they are registered again there."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_finish_before_finalizers, _finish_before_finalizers)
        _finish_before_finalizers()


atexit.register(_core._shut_down)
atexit.register(_finish_work)  # The later handler runs first.
_hook_multiprocessing()
os.register_at_fork(after_in_child=_hook_multiprocessing)
# Python looks this private function up by name at the exit. Its own hook, `_register_atexit`, would
# run after that of an executor which is imported later. Without it, only `atexit` waits.
if hasattr(threading, "_shutdown"):
    _python_shutdown = threading._shutdown
    threading._shutdown = _shut_down_threads
