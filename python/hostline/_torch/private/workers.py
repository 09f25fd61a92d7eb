"""Undoes what a host function has changed of torch's state on its thread.

Any other function may run on that worker next, and must compute what it would on a new thread.
"""

from collections.abc import Callable

import torch

from hostline._torch.private.tensors import IS_TESTED

_AUTOCAST_DTYPES = {"cpu": torch.bfloat16, "cuda": torch.float16}


def mode_probes() -> tuple[Callable[[], object], ...]:
    """Quick questions that are asked after each function. A true answer calls for `reset_modes`."""
    if IS_TESTED:
        return torch._C._is_any_autocast_enabled, torch._C._len_torch_function_stack
    return (
        lambda: any(map(torch.is_autocast_enabled, _AUTOCAST_DTYPES)),
        lambda: torch.get_default_device().type != "cpu",
    )


def reset_modes() -> None:
    """Gives this thread the grad mode, autocast and default device of a new one."""
    torch.set_grad_enabled(True)
    for device, dtype in _AUTOCAST_DTYPES.items():
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, dtype)
    # While a block counts as open, autocast goes on using its casts of weights that have changed.
    torch.autocast_increment_nesting()
    while torch.autocast_decrement_nesting() > 0:
        pass
    torch.clear_autocast_cache()
    torch.set_default_device(None)


def reset_gpus(has_context: bool) -> None:
    """Gives this thread the current streams and GPU of a new one.

    If the thread has not used CUDA this makes no CUDA call, which could wait for a parked stream.
    """
    for index in range(len(torch.cuda.default_generators)):
        if _has_other_stream(index):
            torch.cuda.set_stream(torch.cuda.default_stream(index))
            has_context = True
    if has_context and IS_TESTED:
        # Unlike set_device, this makes no context on a GPU that the process does not use.
        torch.cuda._maybe_exchange_device(0)
    elif has_context and torch.cuda.current_device() != 0:
        torch.cuda.set_device(0)


def _has_other_stream(index: int) -> bool:
    if IS_TESTED:
        return bool(torch._C._cuda_getCurrentRawStream(index))
    return bool(torch.cuda.current_stream(index).cuda_stream)
