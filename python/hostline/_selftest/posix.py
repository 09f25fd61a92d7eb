"""A signal that C code gives with no need of the GIL."""

import ctypes
import time

libc = ctypes.CDLL(None)


class PosixSemaphore:
    """`libc.sem_post(address)` signals it, so that function can serve as a C callback."""

    def __init__(self) -> None:
        self._memory = (ctypes.c_uint64 * 8)()
        self.address = ctypes.addressof(self._memory)
        libc.sem_init(self._memory, 0, 0)

    def wait_holding_the_gil(self, seconds: float) -> bool:
        """Whether it was signalled in time."""
        whole, fraction = divmod(time.time() + seconds, 1)
        deadline = (ctypes.c_int64 * 2)(int(whole), int(fraction * 1e9))
        return bool(ctypes.PyDLL(None).sem_timedwait(self._memory, deadline) == 0)
