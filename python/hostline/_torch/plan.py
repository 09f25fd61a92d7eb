"""How to put a traced call together again each time that its graph runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


class Parts(NamedTuple):
    """The pieces that one run of a call is built from."""

    values: Sequence[Any]
    """The Python objects that were staged."""
    tensors: Sequence[Any] = ()
    """The tensors that the call reads in stream order."""
    enclosed: Sequence[Any] = ()
    """The tensors inside a closure or a container, and the floats that the graph computes."""
    integers: Sequence[int] = ()
    """The integers that the graph computes."""
    outs: Sequence[Any] = ()
    """The tensors that the call writes."""


Recipe: TypeAlias = Callable[[Parts], Any]
"""Builds one Python object, such as an argument or a closure, from a run's parts."""


@dataclass(frozen=True)
class Plan:
    """The recipes for everything that a call is given."""

    fn: Recipe
    args: Sequence[Recipe]
    is_array: Sequence[bool]
    """For each argument, whether it is a tensor or a selection."""
    options: Recipe
    """Builds the keywords of a `call` or a `notify`, or the `vjp` of a `pure_callback`."""
    gpu: Any = None
    """The call's GPU, if a CUDA graph may hold the call."""
    is_fixed: bool = False
    """Whether guards keep the function and its Python arguments the same in every run."""
    uses_cuda_graphs: bool = False
    """Whether Inductor records CUDA graphs of the step, with this call in them or between them."""


def is_gpu(device: Any) -> bool:
    return bool(device.type == "cuda")
