"""Tells whether a module has changed since a copy of it was sent to another process."""

from itertools import chain
from operator import is_
from typing import Any

import torch

from hostline._torch.private import eager
from hostline._torch.weights import tensors_of


class Snapshot:
    """What a module and its children held at one moment.

    It is compared at each call, so it looks only at which objects are held: by the modules, and by
    the dicts, lists, sets and plain objects that are their attributes. It reads no tensor's values.
    """

    def __init__(self, module: Any, unshared: list[Any]) -> None:
        """`unshared` are the tensors whose writes the other process does not see."""
        children = module.modules() if isinstance(module, torch.nn.Module) else [module]
        own = [vars(child) for child in children if hasattr(child, "__dict__")]
        attributes = {id(value): value for each in own for value in each.values()}.values()
        held = [_contents(value) for value in attributes]
        # A dict's view follows the dict, so these are made once.
        self._collections = [it.values() for it in own] + [it for it in held if it is not None]
        self._tensors = tensors_of(module)
        self._unshared = unshared
        self._objects, self._facts = self._list_objects(), self._list_facts()

    def is_current(self) -> bool:
        objects = self._list_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and self._list_facts() == self._facts
        )

    def _list_objects(self) -> list[Any]:
        return list(chain.from_iterable(self._collections))

    def _list_facts(self) -> list[Any]:
        layouts = [(it.data_ptr(), it.dtype, it.shape, it.stride()) for it in self._tensors]
        return [layouts, [eager.count_writes(it) for it in self._unshared]]


def _contents(value: Any) -> Any:
    """A live collection of the objects that `value` holds, or `None` if they are not watched."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (list, set)):
        return value
    return vars(value).values() if hasattr(value, "__dict__") and not callable(value) else None
