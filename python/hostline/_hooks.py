"""Gives the extension the Python classes and functions that it needs.

The extension imports nothing from this package. rust/python/src/interpreter/hooks.rs declares these
names, and importing hostline fails if the two lists differ.
"""

import importlib

from hostline import (
    _arrays,
    _calls,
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

_core._set_hooks(
    {
        "ERROR": _errors.Error,
        "DEVICE_ERROR": _errors.DeviceError,
        "CALLBACK_ERROR": _errors.CallbackError,
        "CALLBACK_TIMEOUT": _errors.CallbackTimeout,
        "SEMAPHORE_ERROR": _errors.SemaphoreError,
        "FORMAT_TRACEBACK": _calls.format_traceback,
        "NAME_OF_THREAD": _calls.name_of_thread,
        "BUFFER_USAGE": _flags.BufferUsage,
        "MEMORY_TYPE": _flags.MemoryType,
        "SELECTION": _selection.Selection,
        "NATIVE": _native.Native,
        "REMOTE": _isolated.Remote,
        "LAUNCH": _launch.Launch,
        "EXPLAIN_SUBCLASS": _arrays.explain_subclass,
        "EXPLAIN_TENSOR": _arrays.explain_tensor,
        "EXPLAIN_JAX_ARRAY": _arrays.explain_jax_array,
        "EXPORTABLE_TENSOR": _arrays.exportable_tensor,
        "FORBID_RESIZING": _arrays.forbid_resizing,
        "TORCH_SAMPLE": _arrays.torch_sample,
        "JAX_ARRAY_LIKE": _arrays.jax_array_like,
        "CONVERT_NUMBERS": _numbers.convert,
        "NAME_OF": _calls.name_of,
        "ON_RUNNING_LOOP": _calls.on_running_loop,
        "WARN_OF_KEPT_ARGUMENT": _calls.warn_of_kept_argument,
        "RESET_TORCH_GPUS": _calls.reset_torch_gpus,
        "IMPORT_TORCH_QUEUING": lambda: importlib.import_module("hostline._torch.queuing"),
        "FEED_NAMES": _feed.Names,
        "PARAMETERS_OF": _feed.parameters_of,
        "CURRENT_SPAN": _span.current_path,
        "DEBUG_SINK": _trace.debug_sink,
        "KEEP_DEVICE": _trace.keep_device,
        "DUMP_ARGUMENTS": pickles.dump_arguments,
        "DUMP_WITH_SHARED": pickles.dump_with_shared,
        "DUMP_RESULT": pickles.dump_result,
        "DUMP_EXCEPTION": pickles.dump_exception,
        "LOAD_PICKLE": pickles.load,
        "LOAD_EXCEPTION": pickles.load_exception,
    }
)
