"""Carries one run's Python values to its backward pass, on whichever thread and however late.

A step is a host tensor that holds its own number. Autograd saves it as it does any operand, and its
memory owns the values, so they live exactly as long as something can still ask for them.
"""

import array
import itertools
import weakref
from typing import Any

import torch

from hostline._torch.internals import never_trace


class _Memory(array.array):  # type: ignore[type-arg]
    __slots__ = ("calls",)
    calls: dict[int, Any]


_numbers = itertools.count()
_live: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()


@never_trace
def new_step() -> Any:
    number = next(_numbers)
    memory = _live[number] = _Memory("q", (number,))
    memory.calls = {}
    return torch.frombuffer(memory, dtype=torch.int64)


def calls_of(step: Any) -> dict[int, Any]:
    """What the step holds for each call, by its key."""
    try:
        # `item` is an operator, whose answer a selective checkpoint may take from an earlier step.
        return _live[step.tolist()[0]].calls
    except KeyError:
        raise RuntimeError(
            "hostline: a host function is gone by the time that its graph needs it; it cannot be "
            "exported, and hooks on saved tensors must leave a host tensor of one element as it is"
        ) from None
