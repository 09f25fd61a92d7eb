"""What the tests of calls share."""

import contextlib
import ctypes
import gc
import threading
import time

import numpy as np

import cuda_driver as cu
import hostline as hl
from support.samples import on

PATIENCE = 60
# The `max_stall` of a call that must start and then time out.
# A busy machine may need most of it to give the function a core.
SHORT_STALL = 1.0

# Each blocks until the stream has gone past its calls, and never lets go of the GIL.
BLOCKERS = {
    "first launch": lambda stream, x, unloaded: unloaded.launch(stream, keep_gil=True),
    "full launch queue": lambda stream, x, _: [
        cu.add(stream, x, 1, keep_gil=True) for _ in range(5000)
    ],
    "synchronize": lambda stream, *_: stream.synchronize(keep_gil=True),
}

# It returns 0 whatever it is given.
NATIVE = hl.Native(ctypes.CDLL(None).sched_yield)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def put(values, device):
    """A copy of a list or an array on a device."""
    return on(device, np.asarray(values))


@contextlib.contextmanager
def held(stream):
    """Holds a stream until the block ends."""
    if stream.device.kind == "cuda":
        with cu.Latch(stream):
            yield
        return
    released = threading.Event()
    hl.call(released.wait, PATIENCE, stream=stream, max_stall=2 * PATIENCE)
    try:
        yield
    finally:
        released.set()


def eventually(condition):
    """Waits for what another thread does soon, such as a deferred release."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def eventually_dead(reference):
    eventually(lambda: reference() is None or (gc.collect(0) and False))


def take_failures():
    """The failures that nobody had seen."""
    failures = []
    while True:
        try:
            hl.check()
        except hl.CallbackError as error:
            failures.append(error)
        else:
            return failures


def explode(*_, **__):
    raise ValueError("boom")
