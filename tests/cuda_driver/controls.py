"""What only the stand-in driver can do. Each `with` block undoes its change."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

from hostline._selftest.cuda.library import (
    call,
    driver,
    error_names,
    is_standin,
    poll,
    primary_context,
)

PYTHON_DIRECTORY = Path(__file__).parents[1] / "standin" / "python"
BUILD_DIRECTORY = Path(__file__).parents[2] / "build" / "standin"
GAUGES = (
    "streams",
    "events",
    "graphs",
    "graph_execs",
    "user_objects",
    "memory_handles",
    "reservations",
    "device_bytes",
    "pinned_bytes",
)


def use_standin():
    """Makes the stand-in the driver of this process and its children.

    Call it before any use of CUDA, and before torch or CuPy is imported.
    """
    directory = os.environ.get("HOSTLINE_STANDIN", str(BUILD_DIRECTORY))
    library = Path(directory, "libcuda.so")
    if not library.exists():
        raise FileNotFoundError(f"{library} is missing: run `make standin`")
    ctypes.CDLL(str(library))
    os.environ["HOSTLINE_STANDIN"] = directory
    _put_first("LD_LIBRARY_PATH", directory)
    _put_first("PYTHONPATH", str(PYTHON_DIRECTORY))
    os.environ["JAX_PLATFORMS"] = "cpu"
    sys.path.append(str(PYTHON_DIRECTORY))
    import standin_frameworks

    standin_frameworks.install()


def has_call(function):
    """Whether the driver has this function. An older driver lacks the newer ones."""
    return hasattr(driver(), function)


def _put_first(variable, directory):
    search_path = [entry for entry in os.environ.get(variable, "").split(":") if entry]
    if directory not in search_path:
        os.environ[variable] = ":".join([directory, *search_path])


def _control(name, *arguments, returns=ctypes.c_int64):
    function = getattr(driver(), f"standin_{name}")
    function.restype = returns
    return function(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments))


def _code(error):
    """An error is a number, or a name with or without `CUDA_ERROR_`."""
    codes = {name.removeprefix("CUDA_ERROR_"): code for code, name in error_names().items()}
    return error if isinstance(error, int) else codes[error.removeprefix("CUDA_ERROR_")]


def _undone_by(undo, *arguments):
    stack = contextlib.ExitStack()
    stack.callback(undo, *arguments)
    return stack


class Standin:
    @property
    def active(self):
        """Whether this process's driver is the stand-in."""
        return is_standin()

    def live(self):
        """Counts of live objects and bytes, by kind."""
        return {name: _control("gauge", name.encode()) for name in GAUGES}

    def calls(self, function=None):
        """How often a function, named without `_v2`, has been called; by default, any function."""
        return _control("calls", function and function.encode())

    def violations(self):
        """Takes the list of illegal accesses, stale handles and CUDA calls from callbacks."""
        return _control("take_violations", returns=ctypes.c_char_p).decode().splitlines()

    def settle(self, limit=60.0):
        """Waits until no work is queued and every due user-object destructor has run."""
        poll(lambda: _control("is_settled"), limit, "work is still queued")

    def wait_until_blocked(self, calls=1, limit=60.0):
        """Returns once that many driver calls, on other threads, are waiting."""
        poll(lambda: _control("gauge", b"blocked_calls") >= calls, limit, "no driver call blocked")

    def fail(self, function, nth=1, error="UNKNOWN", times=1):
        """Fails `times` calls (-1: all) of a function named without `_v2`, from the nth on."""
        _control("fail", function.encode(), nth, times, _code(error))
        return _undone_by(_control, "clear_failures")

    def kill_context(self, device=0, error="ILLEGAL_ADDRESS"):
        """Gives the context a sticky error: its kernels stop, and its queued work never runs."""
        primary_context(device)
        call("standin_set_sticky_error", device, _code(error))
        return _undone_by(self.revive_context, device)

    def revive_context(self, device=0):
        """Clears a sticky error, which on a real GPU takes a new process."""
        call("standin_set_sticky_error", device, 0)

    def choose(self, choice, waits):
        """Whether a "free" of host memory, a change of "mapping" or a "device free" waits."""
        index = ("free", "mapping", "device free").index(choice)
        before = _control("choose", index, waits, returns=ctypes.c_bool)
        return _undone_by(_control, "choose", index, before)

    def limit_memory(self, nbytes, device=0):
        """Caps the total memory of a device, or with `device="pinned"` all pinned memory."""
        index = -1 if device == "pinned" else device
        before = _control("set_memory_limit", index, nbytes)
        return _undone_by(_control, "set_memory_limit", index, before)

    def set_attribute(self, attribute, value):
        """Changes a CU_DEVICE_ATTRIBUTE, given by its number, on every device."""
        before = _control("set_attribute", attribute, value, returns=ctypes.c_int)
        return _undone_by(_control, "set_attribute", attribute, before)

    def set_sm_clock(self, khz):
        """Sets the rate of `clock64`. The device's attribute stays at `default_sm_clock`."""
        _control("set_sm_clock", int(khz))
        return _undone_by(_control, "set_sm_clock", self.default_sm_clock)

    default_sm_clock = 1_980_000

    def virtual_time(self, enabled=True):
        """Stops the GPUs' clock, so that only kernels move it.

        Each `now_ns()` or `clock64()` adds 32 ns, `spin` adds its time at once, and `relax()`
        adds the real time that it waits.
        """
        _control("set_virtual_time", enabled)
        return _undone_by(_control, "set_virtual_time", False)


standin = Standin()
