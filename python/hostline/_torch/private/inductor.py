"""Keeps a compiled `join=False` call, the kernels behind it and its join in the order written."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hostline._versions import private_parts


@functools.cache
def keep_kernels_between(calls: tuple[Any, ...], joins: tuple[Any, ...]) -> None:
    """Stops Inductor from moving a kernel up past the call whose join it comes before.

    A join reads its `after` tensors, so their kernels cannot move down past it. But they read
    nothing of the call's, so Inductor could fuse them with earlier kernels. Lowering a join
    therefore gives them an explicit dependency on the call.
    """
    with private_parts(torch):
        from torch._inductor import lowering
        from torch._inductor.virtualized import V

    def is_call(operation: Any, key: int) -> bool:
        return (
            getattr(operation, "op_overload", None) in calls and operation.constant_args[0] == key
        )

    def lower(join: Any, key: int, *operands: Any) -> Any:
        result = lowering.fallback_handler(join, add_to_fallback_set=False)(key, *operands)
        call = None
        for operation in V.graph.operations:
            if call is not None:
                V.graph.additional_buffer_deps[operation.get_operation_name()].add(call.get_name())
            elif is_call(operation, key):
                call = operation
        return result

    for join in joins:
        lowering.register_lowering(join, type_promotion_kind=None)(functools.partial(lower, join))


def splits_cuda_graph(nodes: Sequence[Any]) -> bool:
    """Whether Inductor must end a CUDA graph at one of these nodes of Dynamo's graph."""
    for node in nodes:
        results = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
        if (
            torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ())
            or node.meta.get("unbacked_bindings")
            or any(isinstance(it, torch.Tensor) and it.is_cpu for it in results)
        ):
            return True
    return False
