"""Objects and exceptions on their way between the two processes."""

import contextlib
import io
import pickle
from typing import Any

from hostline._copying import reduce_in_transit
from hostline._core import Buffer, Semaphore
from hostline._errors import Error
from hostline._isolated import main_module
from hostline._isolated.pickled_call import PickledCall


class RemoteTraceback(Exception):
    """The cause of an exception from the child: its traceback there, as text."""


class _MainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in main_module.NAMES:
            main_module.load(name)
            module = "__main__"
        return super().find_class(module, name)


def load(pickled: bytes) -> Any:
    if b"_main__" in pickled:
        return _MainUnpickler(io.BytesIO(pickled)).load()
    return pickle.loads(pickled)


def _dump(value: object, is_reply: bool) -> tuple[bytes, pickle.Pickler]:
    """Uses plain pickle if the other process can import all that it names, else cloudpickle."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        pickler.dump(value)
        if b"__main__" not in (pickled := file.getvalue()) or main_module.can_import_all():
            return pickled, pickler
    from hostline._isolated import by_value

    file = io.BytesIO()
    pickler = by_value.Pickler(file, is_reply)
    pickler.dump(value)
    return file.getvalue(), pickler


def dump_with_shared(value: object, what: str, is_reply: bool = False) -> tuple[bytes, list[Any]]:
    """Returns a pickle and the shareable objects in it, which must live until it is loaded."""
    try:
        pickled, pickler = _dump(value, is_reply)
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(
            f"{what} cannot be pickled for another process ({error}); pass the values that it is "
            "built from, and build it in that process"
        ) from error
    # The pickle of a shareable object names a function of hostline's, so most need no search.
    met = pickler.memo.copy().values() if b"hostline." in pickled else ()
    return pickled, [item for _, item in met if isinstance(item, Buffer | Semaphore)]


def dump_arguments(arguments: object, method: str) -> tuple[bytes, list[object]]:
    return dump_with_shared(arguments, f"an argument of {method}")


def dump_result(result: object, method: str) -> bytes:
    """Returns a pickle that loads even if this process drops the shareable objects in it."""
    pickled, shared = dump_with_shared(result, f"the result of {method}", is_reply=True)
    if not shared:
        return pickled
    reduced = [reduce_in_transit(value) for value in shared]
    return pickle.dumps(PickledCall(_load_holding, pickled, reduced))


def _load_holding(pickled: bytes, reduced: list[Any]) -> Any:
    _held = [open_shared(*args) for open_shared, args in reduced]
    return load(pickled)


def dump_exception(error: BaseException) -> bytes:
    """Returns no bytes if it cannot be pickled. The parent then gets only its text."""
    try:
        return _dump(error, is_reply=True)[0]
    except Exception:
        return b""


def load_exception(pickled: bytes, summary: str, traceback: str) -> BaseException:
    error: Exception = Error(summary)
    with contextlib.suppress(Exception):
        # The child's SystemExit must not end this process.
        if isinstance(original := load(pickled), Exception):
            error = original
    if traceback:
        error.__cause__ = RemoteTraceback(f"in the isolated process:\n{traceback.rstrip()}")
    return error
