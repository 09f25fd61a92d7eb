"""What `copy`, `deepcopy` and `pickle` do with hostline's objects, as when a model holds one.

`copy.copy` of any of them gives the object itself. For the other two:

| Object | `copy.deepcopy` | `pickle` |
|---|---|---|
| `Device`, `Driver` | The object itself | By its name |
| `Stream`, `Allocator` | The object itself | Refused |
| `Buffer`, `BufferView` | Refused | The same memory, if it is shareable |
| `Semaphore` | The same semaphore, if it is shareable | Likewise |
| `Task`, `CommandBuffer`, `Fence`, `Event` | Refused | Refused |

A deep copy may share where work runs. It may not share recorded work, which would go on reading
and writing the arrays of the original.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn, TypeVar

from hostline import _core
from hostline._core import Buffer, BufferView, Device, Driver, Semaphore
from hostline._methods import method_of
from hostline._typing import DTypeLike, Integers

Value = TypeVar("Value")


def _itself(self: Value, memo: object = None) -> Value:
    return self


def _refusal(action: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(self: object, memo: object = None) -> NoReturn:
        raise TypeError(f"a hostline.{type(self).__name__} {action}; {remedy}")

    return refuse


def _define(owner: Any, *, deepcopy: str | None = None, pickle: str | None = None) -> None:
    """Each keyword that is given refuses that operation, and is the remedy in its message."""
    owner.__copy__ = _itself
    owner.__deepcopy__ = _refusal("cannot be deep-copied", deepcopy) if deepcopy else _itself
    if pickle:
        owner.__reduce__ = _refusal("cannot be pickled", pickle)


_MAKE_ANOTHER = "leave it out in __getstate__, and make another for the new object"

for _owner in Device, Driver:
    _define(_owner)
for _shared in _core.Stream, _core.Allocator:
    _define(_shared, pickle=_MAKE_ANOTHER)
for _memory in Buffer, BufferView:
    _define(_memory, deepcopy="copy its memory with hl.contiguous")
for _work in _core.Task, _core.CommandBuffer, _core.Fence, _core.Event:
    _define(_work, deepcopy=_MAKE_ANOTHER, pickle=_MAKE_ANOTHER)
# A semaphore's deep copy goes through its `__reduce__`.
Semaphore.__copy__ = _itself  # type: ignore[attr-defined]


# Pickles name these functions, since the extension's own cannot be pickled.


def open_device(uri: str) -> Device:
    return _core.device(uri)


def open_driver(name: str) -> Driver:
    return _core.driver(name)


def open_buffer(handle: bytes) -> Buffer:
    return Buffer.open(handle)


def open_semaphore(handle: bytes) -> Semaphore:
    return Semaphore.open(handle)


def view_buffer(
    buffer: Buffer, shape: Integers, dtype: DTypeLike, strides: Integers, offset: int
) -> Any:
    return buffer if isinstance(buffer, Lost) else buffer.view(shape, dtype, strides, offset)


@method_of(Device, "__reduce__")
def _reduce_device(self: Device) -> tuple[Any, ...]:
    return open_device, (self.uri,)


@method_of(Driver, "__reduce__")
def _reduce_driver(self: Driver) -> tuple[Any, ...]:
    return open_driver, (self.name,)


@method_of(Buffer, "__reduce__")
def _reduce_buffer(self: Buffer) -> tuple[Any, ...]:
    return open_buffer, (self._pickled_handle(in_transit=False),)


@method_of(Semaphore, "__reduce__")
def _reduce_semaphore(self: Semaphore) -> tuple[Any, ...]:
    return open_semaphore, (self._pickled_handle(in_transit=False),)


@method_of(BufferView, "__reduce__")
def _reduce_view(self: BufferView) -> tuple[Any, ...]:
    return view_buffer, (self.buffer, self.shape, self.dtype, self.strides, self._offset)


def reduce_in_transit(value: Buffer | Semaphore) -> tuple[Any, ...]:
    """As `__reduce__`, but this process keeps the memory until the pickle has been loaded once."""
    opener = open_buffer if isinstance(value, Buffer) else open_semaphore
    return receive, (opener, value._pickled_handle(in_transit=True))


def receive(opener: Callable[[bytes], object], handle: bytes) -> object:
    """Opens what another process has sent, or else returns a `Lost`.

    Raising here would end the thread that reads a `Pool`'s results, and the pool would hang.
    """
    try:
        return opener(handle)
    except Exception as error:
        return Lost(type(error), str(error))


class Lost:
    """Stands for a buffer or a semaphore that was received but could not be opened."""

    def __init__(self, kind: type[Exception], message: str) -> None:
        self._kind, self._message = kind, message

    def __getattr__(self, name: str) -> NoReturn:
        raise self._kind(f"this object was lost on its way from another process: {self._message}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Lost, (self._kind, self._message)

    def __repr__(self) -> str:
        return f"<an object that hostline could not receive: {self._message}>"


def prepare_to_share(kind: str) -> None:
    """Runs before a shareable `kind` is made. Until then, multiprocessing is not loaded."""
    import_module("hostline._shared_semaphores" if kind == "Semaphore" else "hostline._sharing")
