"""What must happen before hostline queues any work in a process that uses torch.

rust/python/src/streams/frameworks.rs calls these functions by name. For each operation it asks the
two quick questions below, and calls `refuse_tracers` only if either answer is yes.
"""

import sys

import torch
from torch.autograd.function import FunctionCtx

from hostline._torch.private import eager, launcher

is_jit_tracing, may_be_fx_tracing = eager.tracer_probes()

_REMEDY = "use torch.compile, or wrap the work in a torch custom_op"


def refuse_tracers() -> None:
    """Raises if a tracer would make a graph that leaves the work out.

    Tracers record only torch's operators. Work inside an operator is safe, as the graph runs that
    operator again. So what counts is whether a tracer or an operator is nearer on the stack.
    """
    in_jit, frame = is_jit_tracing(), sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        code = frame.f_code
        if code.co_name == "__torch_dispatch__":
            return
        if in_jit and any(isinstance(it, FunctionCtx) for it in frame.f_locals.values()):
            return  # torch.jit.trace records an autograd.Function whole.
        if code.co_name == "trace" and isinstance(frame.f_locals.get("self"), torch.fx.Tracer):
            raise TypeError(
                "torch.fx (make_fx, symbolic_trace or torch.export) is tracing this code, and its "
                f"graph would leave this work out; {_REMEDY}"
            )
    if in_jit:
        raise TypeError(
            f"torch.jit.trace is tracing this code, and would leave this work out; {_REMEDY}"
        )


def prepare_for_gpu_waits() -> None:
    """Called once, before the first work that can make a GPU's stream wait for Python."""
    if torch.version.cuda is not None:
        launcher.release_gil_in_launches()
