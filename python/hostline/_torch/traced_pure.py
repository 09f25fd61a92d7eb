"""What Dynamo traces in place of `pure_callback`. It works as the functions of `traced` do."""

from typing import Any

import torch

from hostline._torch import pure, traced
from hostline._torch.private import IS_TESTED, eager

if IS_TESTED:
    from hostline._torch.private import dynamo
    from hostline._torch.private.frame import Frame

    torch.compiler.allow_in_graph(pure.apply_compiled)


@eager.never_trace
def pure_callback(entry: Any, fn: Any, args: Any, vjp: Any, *results: Any) -> Any:
    """`entry` is `hostline.call`, and `results` describes what `fn` returns."""
    if IS_TESTED and (found := _add_callback(entry, fn, args, vjp, results)) is not None:
        return found
    return traced.run_eagerly(pure.apply_eagerly, fn, args, vjp, *results)


def _add_callback(entry: Any, fn: Any, args: Any, vjp: Any, results: Any) -> Any:
    """Adds the operator to the graph, and returns its results. None after a graph break."""
    found: Any = None
    dynamo.comptime(_read_pure_callback)
    if not traced.is_found(found):
        return None
    key, step, tensors, enclosed, integers = found
    return pure.apply_compiled(key, step, tensors, traced.as_tensors(enclosed), integers, *results)


@traced.reader
def _read_pure_callback(tracer: "dynamo.Tracer", frame: "Frame") -> Any:
    key = traced.stage(tracer, frame, frame.plan_pure_callback(), is_pure=True)
    return key, frame.step, *map(tuple, (frame.tensors, frame.enclosed, frame.integers))
