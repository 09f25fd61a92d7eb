"""The host function behind `OnHost`. An isolated process imports this module, and no compiler."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

# A string, so that a guard can compare it and a pickle can hold it.
_TENSOR = "<a tensor of hostline.torch.OnHost>"


def take_tensors(value: Any, tensors: list[Any]) -> Any:
    """Moves the tensors in nested tuples, lists and dicts to `tensors`. Returns what is left."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return _TENSOR
    return _map(lambda item: take_tensors(item, tensors), value)


def put_tensors(structure: Any, tensors: Iterator[Any]) -> Any:
    """The inverse of `take_tensors`."""
    if isinstance(structure, str) and structure == _TENSOR:
        return next(tensors)
    return _map(lambda item: put_tensors(item, tensors), structure)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: function(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [function(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class HostModule:
    """Runs a module on the NumPy arrays of an `in_place` call."""

    def __init__(self, module: Any = None) -> None:
        self.module = module

    def adopt(self, module: Any, threads: int) -> None:
        """In an isolated process, takes the parent's module and its number of threads."""
        torch.set_num_threads(threads)
        self.module = module

    def __call__(self, structure: Any, *arrays: Any, out: tuple[Any, ...]) -> None:
        # The module gets copies, so it may change or keep them, on either device.
        args, keywords = put_tensors(structure, (_as_tensor(array.copy()) for array in arrays))
        results: list[Any] = []
        with torch.no_grad():
            take_tensors(self.module(*args, **keywords), results)
            outs = [_as_tensor(array) for array in out]
            if _types_of(results) != _types_of(outs):
                raise ValueError(
                    f"the module returned {_describe(results)}, but OnHost expected "
                    f"{_describe(outs)}; pass like=, a function that gives tensors like the results"
                )
            for destination, result in zip(outs, results, strict=True):
                destination.copy_(result)


def _as_tensor(array: Any) -> Any:
    """A tensor of the same memory. `from_numpy` lacks bfloat16 and the rest of ml_dtypes."""
    if array.dtype.type.__module__ == np.__name__:
        return torch.from_numpy(array)
    bits = array.view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def _types_of(tensors: list[Any]) -> list[Any]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]


def _describe(tensors: list[Any]) -> str:
    each = [f"{tensor.dtype} of shape {tuple(tensor.shape)}" for tensor in tensors]
    return " and ".join(each) or "no tensor"
