"""The operators that stand for calls in a graph.

Each claims to write a token, a tensor that outlives the graph, and so no pass removes or reorders
it. torch's own effect tokens do not serve: they forbid writing `out`, they hide an operator's
`cudagraph_unsafe` tag, and Inductor 2.11 does not keep their order.
"""

from collections.abc import Callable
from typing import Any

import torch

from hostline import _entry
from hostline._torch import site
from hostline._torch.plan import Parts

_SCHEMA = (
    "(int key, bool notifies, Tensor(a!)[] tokens, Tensor[] tensors, Tensor[] enclosed, "
    "SymInt[] integers, Tensor(b!)[] outs) -> ()"
)
BETWEEN_GRAPHS = torch.Tag.cudagraph_unsafe

library = torch.library.Library("hostline", "FRAGMENT")


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: Any
) -> Any:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hostline::{name}", fake, lib=library)
    return getattr(torch.ops.hostline, name).default


def _define_call(name: str, *tags: Any, token_is_step: bool = False) -> Any:
    def run(
        key: int, notifies: bool, tokens: Any, tensors: Any, enclosed: Any, integers: Any, outs: Any
    ) -> None:
        found, values = site.find(key, tokens[0] if token_is_step else None)
        parts = Parts(values, site.lend(tensors), enclosed, integers, site.lend(outs))
        found.queue(_entry.notify if notifies else _entry.call, parts)

    return define(name, _SCHEMA, run, lambda *_: None, *tags)


call = _define_call("call")
call_between_graphs = _define_call("call_between_graphs", BETWEEN_GRAPHS)
call_in_backward = _define_call("call_in_backward", BETWEEN_GRAPHS, token_is_step=True)
