"""What must happen before hostline queues any work in a process that uses torch.

The runtime asks `PROBES` each time, which takes well under a microsecond. It calls `refuse_tracers`
only if one of them says yes.
"""

import sys

import torch

from hostline._torch.private import eager

PROBES = eager.tracer_probes()

_REMEDY = "use torch.compile or hostline.torch.pure_callback, or wrap it in a torch custom_op"


def refuse_tracers() -> None:
    """Raises if a tracer would make a graph that leaves the work out.

    Tracers record only torch's operators. Work inside an operator is safe, as the graph runs that
    operator again. So what counts is whether a tracer or an operator is nearer on the stack.
    """
    is_jit_tracing, frame = torch.jit.is_tracing(), sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        code = frame.f_code
        if code.co_name == "__torch_dispatch__":
            return
        if is_jit_tracing and code is torch.autograd.Function.apply.__code__:
            return  # torch.jit.trace records an autograd.Function whole.
        if code is torch.fx.Tracer.trace.__code__:
            raise TypeError(
                "torch.fx (make_fx, symbolic_trace or torch.export) is tracing this code, and its "
                f"graph would leave this work out; {_REMEDY}"
            )
    if is_jit_tracing:
        raise TypeError(
            f"torch.jit.trace is tracing this code, and would leave this work out; {_REMEDY}"
        )


def prepare_for_gpu() -> None:
    """Called once, before the first work that a GPU's stream may have to wait for Python for."""
    from hostline._torch.private import launcher

    launcher.release_gil_in_launches()
