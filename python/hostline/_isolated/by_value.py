"""Pickling of what the other process cannot import: closures, and a notebook's classes."""

import functools
import types
import weakref
from typing import IO, Any

import cloudpickle

from hostline._isolated import main_module
from hostline._isolated.pickled_call import PickledCall

# The classes that went to a child, by id. It may name one at any time, so they are kept.
_sent: dict[int, type] = {}
_ids_in_parent: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A reply only names the parent's classes, or loading it would replace their methods."""

    def __init__(self, file: IO[bytes], is_reply: bool) -> None:
        super().__init__(file)
        self._is_reply = is_reply
        self._classes: dict[int, type] = {}

    def dump(self, value: object) -> None:
        super().dump(PickledCall(_note_classes, value, self._classes))

    def reducer_override(self, value: Any) -> Any:
        is_class = isinstance(value, type)
        if is_class and self._is_reply and value in _ids_in_parent:
            return _find_sent, (_ids_in_parent[value],)
        if (is_class or isinstance(value, types.FunctionType)) and main_module.shares(value):
            return NotImplemented
        reduced = super().reducer_override(value)
        if is_class and not self._is_reply and reduced is not NotImplemented:
            self._classes[id(value)] = _sent[id(value)] = value
            if len(reduced) == 6:  # The last is what sets the class's attributes.
                return *reduced[:5], functools.partial(_set_state_once, reduced[5])
        return reduced


def _set_state_once(set_state: Any, kind: type, state: object) -> None:
    """Like a class that is imported, it keeps what the child has made of it since."""
    if kind not in _ids_in_parent:
        set_state(kind, state)


def _note_classes(value: object, classes: dict[int, type]) -> object:
    _ids_in_parent.update({kind: number for number, kind in classes.items()})
    return value


def _find_sent(number: int) -> type:
    return _sent[number]
