"""C functions in place of Python ones."""

import ctypes
import operator
import sys
from typing import Any, NoReturn, final

_POINTERS = (ctypes._CFuncPtr, ctypes._Pointer, ctypes.c_void_p)  # type: ignore[attr-defined]
_VALUES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array)


@final
class Native:
    """A C function that `call` and `notify` run without ever taking the GIL.

        int fn(void* user_data, const DLTensor* args, int32_t n_args,
               DLTensor* outs, int32_t n_outs);

    It reads `args`, writes `outs` and returns 0. Any other result fails the call, and so does a C++
    exception. Every tensor is in host memory, dense and in C order, and is valid until the function
    returns. The outputs start as zeros. A `None` among a call's arguments or outputs is left out.

    With `deferred=True` the call finishes later. The function gets a sixth argument,
    `HostlineCompletion* done`, hands its work to another thread and returns 0. That thread then
    calls `done->finish(done, NULL)` once, or passes a message to fail the call. The tensors stay
    valid until then. A function that fails or throws must not use `done`. `hostline/native.h`
    declares these types in plain C, with nothing to link.

    `address` is an integer, a capsule, a ctypes or cffi function, or a numba `cfunc`. `user_data`
    is an integer, a capsule, or a ctypes or cffi object whose address is passed. Queued and
    captured calls keep such objects alive. What an integer points to must outlive those calls.

    A copy, even a deep one, is the same function with the same `user_data`. It cannot be pickled,
    since an address means nothing in another process.
    """

    __module__ = "hostline"
    # torch.compile can guard an object by its identity only if it can refer to it weakly.
    __slots__ = ("__weakref__", "_address", "_deferred", "_owners", "_user_data")

    def __init__(self, address: Any, user_data: Any = 0, *, deferred: bool = False) -> None:
        self._address = _address_of(address, "address")
        self._user_data = _address_of(user_data, "user_data")
        self._deferred = bool(deferred)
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

    @property
    def deferred(self) -> bool:
        """Whether the function takes a `HostlineCompletion`, and finishes later."""
        return self._deferred

    def __copy__(self) -> "Native":
        return self

    def __deepcopy__(self, memo: object) -> "Native":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a hostline.Native cannot be pickled, since its address means nothing in another "
            "process; make it again there, or save a model's state_dict() instead of the model"
        )

    def __repr__(self) -> str:
        deferred = ", deferred=True" if self._deferred else ""
        return f"hostline.Native({self._address:#x}, user_data={self._user_data:#x}{deferred})"


def _pointer_in(capsule: object) -> int:
    # The functions of `ctypes.pythonapi` are shared, so their types must not be set.
    get_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    name = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return int(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


def _address_of(value: Any, name: str) -> int:
    cffi = sys.modules.get("_cffi_backend")
    if value is None:
        return 0
    if type(value).__name__ == "PyCapsule":
        return _pointer_in(value)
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
            f"Native: {name} must be an integer, a capsule, a ctypes or cffi object, or a numba "
            f"cfunc, not {value!r:.80}"
        ) from None
    if not 0 <= address < 2**64:
        raise ValueError(f"Native: {name} is {address}; give an address from 0 to 2**64 - 1")
    return address
