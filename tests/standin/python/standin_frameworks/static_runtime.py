"""CuPy's extension has the CUDA runtime linked into it, where the loader cannot replace it."""

import ctypes
import mmap
import platform
import struct
import subprocess

JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"


def _functions(path):
    listing = subprocess.run(["nm", "--defined-only", path], capture_output=True, check=True)
    rows = (line.split() for line in listing.stdout.decode().splitlines())
    return {name: int(offset, 16) for offset, kind, name in rows if kind in "tT"}


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def redirect(path, runtime):
    """Loads the extension, and starts each of its runtime calls with a jump to `runtime`'s."""
    if platform.machine() != "x86_64":
        raise ImportError("CuPy runs on the stand-in driver only on x86-64")
    offsets = _functions(path)
    base = _address(ctypes.CDLL(path).PyInit_runtime) - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(runtime, name):
            _overwrite(base + offset, JUMP_TO_NEXT_WORD + struct.pack("Q", _address(runtime[name])))


def _overwrite(address, code):
    lead = address % mmap.PAGESIZE
    pages = ctypes.c_void_p(address - lead), ctypes.c_size_t(lead + len(code))
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    if ctypes.CDLL(None, use_errno=True).mprotect(*pages, access):
        raise OSError(ctypes.get_errno(), "CuPy's code cannot be made writable")
    ctypes.memmove(address, code, len(code))
