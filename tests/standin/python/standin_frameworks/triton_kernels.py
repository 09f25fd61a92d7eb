"""Inductor's kernels. Each is compiled and launched as on a GPU, and the stand-in skips it. Then
Triton's interpreter does its work, in the same place in the stream."""

import contextlib
import functools
import linecache
import threading
from unittest import mock

import numpy as np
import torch
import triton
from torch._inductor import config
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.compiler import ASTSource
from triton.runtime import interpreter

from . import libdevice, torch_kernels

# The interpreter patches `triton.language` while it runs, under any compiler that is using it.
_language = threading.RLock()


@functools.cache
def _function(source):
    """A kernel that came from Inductor's cache has its source, but no Python function."""
    name = f"<Triton kernel {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"__name__": __name__, "triton": triton, "tl": triton.language}
    scope |= {"triton_helpers": triton_helpers, "tl_math": triton.language.math}
    scope |= {"libdevice": libdevice.FUNCTIONS}
    exec(compile(source, name, "exec"), scope)
    return interpreter.InterpretedFunction(list(scope.values())[-1])


def _call_helper(helper, *args, **kwargs):
    return interpreter.InterpretedFunction(helper.fn)(*args, **kwargs)


def _interpret(source, grid, *args, **constants):
    with (
        _language,
        # A GPU computes masked lanes too, and says nothing of their overflows.
        np.errstate(all="ignore"),
        mock.patch.object(triton.JITFunction, "__call__", _call_helper),
        mock.patch.object(triton_helpers, "libdevice", libdevice.FUNCTIONS),
        mock.patch.object(interpreter, "_convert_float", libdevice.convert_float),
        # The memory is the host's already, and other streams may be using the rest of it.
        mock.patch.object(interpreter.GridExecutor, "_init_args_hst", lambda _, *given: given),
        mock.patch.object(interpreter.GridExecutor, "_restore_args_dev"),
    ):
        _function(source)[grid](*args, **constants)


@contextlib.contextmanager
def _uncounted_skips():
    torch_kernels.driver_with_gil.standin_count_skips(False)
    try:
        yield
    finally:
        torch_kernels.driver_with_gil.standin_count_skips(True)


def install():
    launch, make_ir = triton_heuristics.CachingAutotuner.run, ASTSource.make_ir

    def run(kernel, *args, **kwargs):
        if kernel.device_props.type != "cuda":
            return launch(kernel, *args, **kwargs)
        with _uncounted_skips():
            result = launch(kernel, *args, **kwargs)
            chosen = kernel.launchers[0].config
            args, grid = kernel._interpret_args_grid(args, chosen)
            work = functools.partial(_interpret, kernel.fn.src, grid)
            device = torch.device("cuda", kernel.device_props.index)
            # Only the real launcher may release the GIL, or a test could not tell if it does.
            arguments = (tuple(args), chosen.kwargs)
            torch_kernels.launch(kernel.fn.__name__, work, device, arguments, keeps_gil=True)
        return result

    def make_ir_alone(*args, **kwargs):
        with _language:
            return make_ir(*args, **kwargs)

    triton_heuristics.CachingAutotuner.run, ASTSource.make_ir = run, make_ir_alone
    # Skipped kernels all take the same time.
    config.triton.autotune_pointwise = False
