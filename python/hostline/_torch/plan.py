"""How to put a traced call together again each time its graph runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


class Parts(NamedTuple):
    """What one run has to build from."""

    values: Sequence[Any]
    """Python objects, which went around the graph."""
    tensors: Sequence[Any] = ()
    """Those that the call reads in stream order."""
    enclosed: Sequence[Any] = ()
    """Tensors in a closure or a container, and floats that the graph computes."""
    integers: Sequence[int] = ()
    outs: Sequence[Any] = ()


Recipe: TypeAlias = Callable[[Parts], Any]


@dataclass(frozen=True)
class Plan:
    fn: Recipe
    args: Sequence[Recipe]
    is_array: Sequence[bool]
    """For each argument, whether it is a tensor or a selection."""
    keywords: Recipe
    gpu: Any = None
    """The device, if a CUDA graph may hold the call."""
    is_fixed: bool = False
    """Whether guards keep the function and its Python arguments the same in every run."""


def is_gpu(device: Any) -> bool:
    return bool(device.type == "cuda")
