"""Private parts of eager torch. Importing this module does not import the compiler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from hostline._torch.private import IS_TESTED

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def never_trace(function: _Function) -> _Function:
    """Keeps Dynamo from starting a graph in a function, or in anything that the function calls.

    Unlike `torch.compiler.disable`, it adds no time to a call, and traced code can still inline it.
    """
    if not IS_TESTED:
        return cast(_Function, torch.compiler.disable(function))
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def can_skip_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether an operator would get these tensors unchanged, with no mode or tracer watching."""
    if (
        not IS_TESTED
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch.overrides.has_torch_function(tensors)
    ):
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
        if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
            return False
    return True


def run_with_default_modes(function: Callable[..., None], *args: Any) -> None:
    """Calls `function` with autograd on and autocast off, as a new thread has them."""
    if IS_TESTED and not torch._C._is_any_autocast_enabled():
        with torch._C._InferenceMode(False):
            function(*args)
    else:
        off = functools.partial(torch.autocast, enabled=False)
        with torch.inference_mode(False), torch.enable_grad(), off("cpu"), off("cuda"):
            function(*args)


def has_saved_tensor_hooks() -> bool:
    """Whether autograd would hand what it saves to a hook, as `save_on_cpu` has it do."""
    return not IS_TESTED or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def borrow(tensor: Any) -> Any:
    """A tensor of the same memory that does not keep it allocated. Only compiled code needs one."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def tracer_probes() -> tuple[Callable[[], object], Callable[[], object]]:
    """Two quick questions: is `torch.jit.trace` tracing this thread, and might `torch.fx` be?"""
    if not IS_TESTED:
        return torch.jit.is_tracing, lambda: True
    tracing = torch.fx._symbolic_trace
    # Older versions keep one flag for all threads.
    if state := getattr(tracing, "_is_fx_tracing_tls", None):
        # Most threads have no flag, and `getattr` would build an exception for each operation.
        return torch._C._is_tracing, lambda: state.__dict__.get("flag")
    return torch._C._is_tracing, functools.partial(getattr, tracing, "_is_fx_tracing_flag")


class ConvertibleModule(torch.nn.Module):  # type: ignore[misc]
    """A module that decides for itself what `to`, `cuda`, `half` and the like do to it."""

    def _convert(self, convert: Callable[[Any], Any]) -> None:
        """`convert` is what torch would have applied to each parameter and buffer."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        self._convert(fn)
        return self


def convert_tensors(module: Any, convert: Callable[[Any], Any]) -> None:
    """Replaces the data of each parameter and buffer, as `Module.to` does."""
    module._apply(convert)


def count_writes(tensor: Any) -> int:
    """How often a tensor has been written in place. It is 0 where torch keeps no such count."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)
