"""The operators that stand for `call`, `notify` and `join` in a graph.

Each operator claims to write a *token*, a tensor that outlives the graph. So no pass removes one,
or swaps two. torch's own effect tokens would not do: they forbid writing `out`, they hide an
operator's `cudagraph_unsafe` tag, and Inductor 2.11 does not keep their order.
"""

from collections.abc import Callable
from typing import Any

import torch

from hostline._torch import joins, site
from hostline._torch.plan import Parts

_CALL = (
    "(int key, bool is_joined_later, Tensor(a!)[] tokens, Tensor[] tensors, Tensor[] enclosed, "
    "SymInt[] integers, Tensor(b!)[] outs) -> ()"
)
_JOIN = "(int key, Tensor(a!)[] tokens, Tensor[] after, Tensor(b!)[] outs) -> ()"
BETWEEN_GRAPHS = torch.Tag.cudagraph_unsafe
"""The tag of an operator that Inductor runs between two CUDA graphs, and never captures."""

library = torch.library.Library("hostline", "FRAGMENT")


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: Any
) -> Any:
    """Defines `hostline::name`. While tracing, `fake` stands in for `run`."""
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hostline::{name}", fake, lib=library)
    return getattr(torch.ops.hostline, name).default


def _define_call(name: str, *tags: Any, token_is_step: bool = False) -> Any:
    def run(
        key: int,
        is_joined_later: bool,
        tokens: Any,
        tensors: Any,
        enclosed: Any,
        integers: Any,
        outs: Any,
    ) -> None:
        staged = site.find(key, tokens[0] if token_is_step else None)
        parts = Parts(staged.values, site.lend(tensors), enclosed, integers, site.lend(outs))
        queued = site.queue_call(staged, parts)
        if is_joined_later:
            joins.keep_until_join(key, queued, outs)

    return define(name, _CALL, run, lambda *_: None, *tags)


def _join(key: int, tokens: Any, after: Any, outs: Any) -> None:
    joins.join(key, outs)


call = _define_call("call")
call_between_graphs = _define_call("call_between_graphs", BETWEEN_GRAPHS)
call_in_backward = _define_call("call_in_backward", BETWEEN_GRAPHS, token_is_step=True)
join = define("join", _JOIN, _join, lambda *_: None)
join_between_graphs = define("join_between_graphs", _JOIN, _join, lambda *_: None, BETWEEN_GRAPHS)
