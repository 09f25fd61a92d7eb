"""C functions in place of Python ones."""

import ctypes
import operator
import sys
from typing import Any, final

_POINTERS = (ctypes._CFuncPtr, ctypes._Pointer, ctypes.c_void_p)  # type: ignore[attr-defined]
_VALUES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array)


@final
class Native:
    """A C function that `call` and `notify` run without ever taking the GIL.

        int fn(void* user_data, const DLTensor* args, int32_t n_args,
               DLTensor* outs, int32_t n_outs);

    It reads `args`, writes `outs` and returns 0; anything else fails the call. Every tensor is in
    host memory, dense and in C order, and is valid until the function returns.

    `address` is an integer, a ctypes or cffi function, or a numba `cfunc`. `user_data` is an
    integer, or a ctypes or cffi object whose address is passed. Queued and captured calls keep
    such objects alive; what an integer points to must outlive them.

    A `None` among a call's arguments or outputs is left out.
    """

    __module__ = "hostline"
    # torch.compile can guard an object by its identity only if it can refer to it weakly.
    __slots__ = ("__weakref__", "_address", "_owners", "_user_data")

    def __init__(self, address: Any, user_data: Any = 0) -> None:
        self._address = _address_of(address, "address")
        self._user_data = _address_of(user_data, "user_data")
        self._owners = (address, user_data)
        # Linux maps nothing in the first page.
        if self._address < 4096:
            raise ValueError(f"Native: address is {address!r}, which is null; give a C function")

    @property
    def address(self) -> int:
        """The function's address."""
        return self._address

    @property
    def user_data(self) -> int:
        """The function's first argument."""
        return self._user_data

    def __repr__(self) -> str:
        return f"hostline.Native({self._address:#x}, user_data={self._user_data:#x})"


def _address_of(value: Any, name: str) -> int:
    cffi = sys.modules.get("_cffi_backend")
    if value is None:
        return 0
    if isinstance(value, _POINTERS):
        return ctypes.cast(value, ctypes.c_void_p).value or 0
    if isinstance(value, _VALUES):
        return ctypes.addressof(value)
    if cffi and isinstance(value, cffi.FFI.CData):
        return int(cffi.FFI().cast("uintptr_t", value))
    try:
        address = operator.index(getattr(value, "address", value))
    except TypeError:
        raise TypeError(
            f"Native: {name} must be an integer, a ctypes or cffi object, or a numba cfunc, "
            f"not {value!r:.80}"
        ) from None
    if not 0 <= address < 2**64:
        raise ValueError(f"Native: {name} is {address}; give an address from 0 to 2**64 - 1")
    return address
