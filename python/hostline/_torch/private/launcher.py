"""Makes Inductor launch its kernels without the GIL.

A loop that is faster than its GPU fills CUDA's launch queue, and from then on each launch blocks
until there is room. Inductor's own launcher holds the GIL meanwhile. If the GPU is at a call, the
function waits for the GIL, the launcher for the GPU, and the GPU for the function. Loading a kernel
blocks in the same way.

That launcher reaches the driver through one table of function pointers, `lazyNVRTC`. This module
points the entries that can block at ctypes wrappers, which pass their arguments on unchanged and
release the GIL around the call. That also covers the kernels that are already compiled.
"""

import ctypes
import functools
import mmap
import os
import re
import sys
from pathlib import Path

import numpy as np
import torch

from hostline._torch.private import IS_TESTED

# The driver's functions that can block, with how many arguments each takes. Every argument is a
# pointer or an integer, so each can be passed on as one machine word.
_BLOCKING = {
    "cuLaunchKernel": 11,
    "cuLaunchKernelEx": 4,
    "cuModuleLoad": 2,
    "cuModuleLoadData": 2,
    "cuModuleGetFunction": 3,
    "cuModuleUnload": 1,
    "cuFuncGetAttribute": 3,
}
_TABLE = b"_ZN2at4cuda6detail9lazyNVRTCE"
# Until its first use, an entry of the table points at a stub that is named for its function.
_STUB = re.compile(rb"_ZN2at4cuda6detail6_stubs\d+(cu[A-Za-z]+?)E[^a-z][^.]*")

# The parts of ELF64's `Elf64_Shdr` and `Elf64_Sym` that are needed to find a symbol.
_SECTION = np.dtype(
    {
        "names": ["type", "flags", "address", "offset", "size", "link"],
        "formats": ["u4", "u8", "u8", "u8", "u8", "u4"],
        "offsets": [4, 8, 16, 24, 32, 40],
        "itemsize": 64,
    }
)
_SYMBOL = np.dtype([("name", "u4"), ("kind", "u4"), ("address", "u8"), ("size", "u8")])
_SYMBOL_TABLE, _WRITABLE = 2, 1


@functools.cache
def release_gil_in_launches() -> None:
    """Takes effect for the whole process. The driver must be loaded."""
    if not (IS_TESTED and _wrap_table()):
        _choose_tritons_launcher()


def _choose_tritons_launcher() -> None:
    """Triton's launcher releases the GIL. Kernels that are already compiled keep Inductor's."""
    if (config := sys.modules.get("torch._inductor.config")) is not None:
        config.use_static_cuda_launcher = False  # type: ignore[attr-defined]
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"


def _wrap_table() -> bool:
    """False if torch's library has been stripped of the symbols that name the table."""
    path = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
    if not path.exists():
        return False
    symbols = _Symbols(path)
    if (table := symbols.find_pointers(_TABLE)) is None:
        return False
    driver, wrapped = ctypes.CDLL("libcuda.so.1"), set()
    functions = {ctypes.cast(driver[name], ctypes.c_void_p).value: name for name in _BLOCKING}
    for index, address in enumerate(table):
        stub = _STUB.fullmatch(symbols.name_at(address))
        name = stub[1].decode() if stub else functions.get(address)
        if name in _BLOCKING:
            table[index] = _without_gil(driver, name)
            wrapped.add(name)
    return "cuLaunchKernel" in wrapped


def _without_gil(driver: ctypes.CDLL, name: str) -> int:
    """The address of a wrapper. It runs no Python code, so Ctrl-C cannot make it skip a launch."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * _BLOCKING[name])
    wrapper = signature(signature((name, driver)))
    # torch may call it while the interpreter shuts down, so it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(wrapper))
    return ctypes.cast(wrapper, ctypes.c_void_p).value or 0


class _Symbols:
    """The symbols of a loaded library, including those that it does not export."""

    def __init__(self, path: Path) -> None:
        # glibc's handle is a `link_map`, whose first member is where the library was loaded.
        handle = ctypes.CDLL(str(path), os.RTLD_NOLOAD)._handle
        self._base = ctypes.c_size_t.from_address(handle).value
        with path.open("rb") as file:
            self._file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = int.from_bytes(self._file[0x28:0x30], sys.byteorder)
        count = int.from_bytes(self._file[0x3C:0x3E], sys.byteorder)
        sections = np.frombuffer(self._file, _SECTION, count, start)
        self._data = sections["address"][sections["flags"] & _WRITABLE != 0].min()
        self._symbols, self._names = np.empty(0, _SYMBOL), 0
        for table in sections[sections["type"] == _SYMBOL_TABLE]:
            count, start = int(table["size"]) // _SYMBOL.itemsize, int(table["offset"])
            self._symbols = np.frombuffer(self._file, _SYMBOL, count, start)
            self._names = int(sections[table["link"]]["offset"])

    def find_pointers(self, name: bytes) -> "ctypes.Array[ctypes.c_size_t] | None":
        """A variable of the library, as an array of addresses that can be written."""
        for symbol in self._symbols[self._symbols["address"] >= self._data]:
            if self._name_of(symbol) == name:
                kind = ctypes.c_size_t * (int(symbol["size"]) // ctypes.sizeof(ctypes.c_size_t))
                return kind.from_address(self._base + int(symbol["address"]))
        return None

    def name_at(self, address: int) -> bytes:
        """Empty for an address that is no symbol of this library."""
        offset = np.uint64(max(address - self._base, 1))
        return next(map(self._name_of, self._symbols[self._symbols["address"] == offset]), b"")

    def _name_of(self, symbol: np.void) -> bytes:
        start = self._names + int(symbol["name"])
        return self._file[start : self._file.find(b"\0", start)]
