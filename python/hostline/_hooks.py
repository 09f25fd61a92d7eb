"""Gives the extension the Python classes and functions that it needs.

The extension imports nothing from this package. rust/python/src/interpreter/hooks.rs declares these
names, and importing hostline fails if the two lists differ.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from hostline import (
    _arrays,
    _calls,
    _copying,
    _core,
    _errors,
    _feed,
    _flags,
    _isolated,
    _launch,
    _native,
    _numbers,
    _selection,
    _span,
    _trace,
)
from hostline._isolated import pickles


def _of_torch(module: str, name: str) -> Callable[..., Any]:
    """A function of `hostline._torch.private`. That imports torch, so it loads on first use."""
    load = functools.cache(
        lambda: getattr(import_module(f"hostline._torch.private.{module}"), name)
    )
    return lambda *args: load()(*args)


_core._set_hooks(
    {
        "ERROR": _errors.Error,
        "DEVICE_ERROR": _errors.DeviceError,
        "CALLBACK_ERROR": _errors.CallbackError,
        "CALLBACK_TIMEOUT": _errors.CallbackTimeout,
        "SEMAPHORE_ERROR": _errors.SemaphoreError,
        "FORMAT_TRACEBACK": _calls.format_traceback,
        "DESCRIBE_THREAD": _calls.describe_thread,
        "BUFFER_USAGE": _flags.BufferUsage,
        "MEMORY_TYPE": _flags.MemoryType,
        "SELECTION": _selection.Selection,
        "NATIVE": _native.Native,
        "REMOTE": _isolated.Remote,
        "LAUNCH": _launch.Launch,
        "EXPLAIN_SUBCLASS": _arrays.explain_subclass,
        "EXPLAIN_TENSOR": _of_torch("tensors", "explain_tensor"),
        "EXPLAIN_JAX_ARRAY": _arrays.explain_jax_array,
        "EXPORTABLE_TENSOR": _arrays.exportable_tensor,
        "FORBID_RESIZING": _arrays.forbid_resizing,
        "TORCH_SAMPLE": _of_torch("tensors", "torch_sample"),
        "JAX_ARRAY_LIKE": _arrays.jax_array_like,
        "CONVERT_NUMBERS": _numbers.convert,
        "NAME_OF": _calls.name_of,
        "ON_RUNNING_LOOP": _calls.on_running_loop,
        "RESET_TORCH_GPUS": _of_torch("workers", "reset_gpus"),
        "RESET_TORCH_MODES": _of_torch("workers", "reset_modes"),
        "TORCH_MODE_PROBES": _of_torch("workers", "mode_probes"),
        "IMPORT_TORCH_QUEUING": lambda: import_module("hostline._torch.queuing"),
        "FEED_NAMES": _feed.Names,
        "PARAMETERS_OF": _feed.parameters_of,
        "CURRENT_SPAN": _span.current_path,
        "DEBUG_SINK": _trace.debug_sink,
        "KEEP_DEVICE": _trace.keep_device,
        "PREPARE_TO_SHARE": _copying.prepare_to_share,
        "DUMP_ARGUMENTS": pickles.dump_arguments,
        "DUMP_WITH_SHARED": pickles.dump_with_shared,
        "DUMP_RESULT": pickles.dump_result,
        "DUMP_EXCEPTION": pickles.dump_exception,
        "LOAD_PICKLE": pickles.load,
        "LOAD_EXCEPTION": pickles.load_exception,
    }
)
