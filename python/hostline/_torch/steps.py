"""Carries one step's staged values to its backward pass, on whichever thread and however late.

A *step* is a small host tensor that holds a unique number, and whose memory owns the staged values.
It is an operand of the operator, so autograd saves it like any other. The values then live exactly
as long as a backward pass can still ask for them.
"""

import array
import itertools
import weakref
from typing import Any

import torch

from hostline._torch.private import eager

# Multiplying by an odd number spreads the steps' numbers over 64 bits. A hook that damages one then
# gives an error, and not another step's values.
_SPREAD = 0x9E3779B97F4A7C15


class _Memory(array.array):  # type: ignore[type-arg]
    """A step's number, with one byte in each float, so that a cast to bfloat16 keeps it exact."""

    __slots__ = ("staged",)
    staged: dict[int, Any]


_numbers = itertools.count()
_live: weakref.WeakValueDictionary[tuple[float, ...], _Memory] = weakref.WeakValueDictionary()


@eager.never_trace
def new_step() -> Any:
    """A step for one run of a function, with nothing staged in it yet."""
    digits = tuple((next(_numbers) * _SPREAD % 2**64).to_bytes(8, "little"))
    memory = _live[digits] = _Memory("f", digits)
    memory.staged = {}
    step = torch.frombuffer(memory, dtype=torch.float32)
    if eager.has_saved_tensor_hooks():
        # A hook may save a copy and drop the tensor. Autograd's graph also holds each input that
        # requires a gradient, whatever hooks do.
        step.requires_grad_()
    return step


def staged_in(step: Any) -> dict[int, Any]:
    """What has been staged in a step for each call, by the call's key."""
    try:
        # `tolist` is no operator, so a selective checkpoint cannot answer it from an earlier step.
        return _live[tuple(step.tolist())].staged
    except KeyError:
        raise RuntimeError(
            "hostline: the graph needs a host function that no longer exists. Either the graph "
            "was saved and loaded, which hostline's operators do not support, or a hook on saved "
            "tensors changed the values of a host tensor of 8 elements; make the hook leave such "
            "a tensor unchanged"
        ) from None
