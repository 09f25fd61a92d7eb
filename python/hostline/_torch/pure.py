"""`pure_callback` as a torch operation, with its rules for gradients and for `vmap`.

A gradient is the same operation, one order up. The rules see tensors and a `Spec`, and never the
host functions. So a missing or wrong `vjp` is reported when the gradient runs, not when it is
traced.

There are two ways in. Plain eager code takes `_Direct`, which calls `pure_run.run` itself. Under a
compiler, a transform or a dispatch mode, `_ThroughOperator` goes through an operator that those
can see.
"""

import contextvars
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hostline._native import Native
from hostline._torch import operators, site, steps
from hostline._torch.plan import Plan, Recipe
from hostline._torch.private import eager
from hostline._torch.pure_run import Spec, parse, run
from hostline._typing import VMAP_METHODS

_CPU = torch.device("cpu")


@dataclass(slots=True)
class _Request:
    """What an `autograd.Function` takes beside its tensors. `torch.func` does not look inside."""

    spec: Spec
    integers: Sequence[Any]
    owner: Any
    """The step or the `Staged`, held here so that no hook on saved tensors can drop it."""


def _with_results(
    spec: Spec, integers: Sequence[Any], shapes: Sequence[Any], dtypes: Sequence[Any]
) -> tuple[Spec, list[Any]]:
    """The spec and the integers of the same call, with other results."""
    sizes = [size for shape in shapes for size in shape]
    integers = [*sizes, *integers[sum(spec.ranks) :]]
    return spec._replace(dtypes=tuple(dtypes), ranks=tuple(map(len, shapes))), integers


def _request(
    key: int | None,
    owner: Any,
    tensors: Sequence[Any],
    shapes: Sequence[Any],
    dtypes: Sequence[Any],
    device: Any,
    is_bare: bool,
    vmap_method: str | None,
) -> _Request:
    """`key` is None for an eager call, which always has a step or a `Staged` of its own."""
    # `device` is that of `result_like`, which counts only if no argument is a tensor.
    devices = [tensor.device for tensor in tensors] or [device] * (device.type != "meta")
    device = next((it for it in devices if it.type != "cpu"), _CPU)
    results = (is_bare, device, tuple(dtypes), tuple(map(len, shapes)))
    spec = Spec(key or 0, key is not None, owner is not None, *results, vmap_method, len(tensors))
    return _Request(spec, [size for shape in shapes for size in shape], owner)


def apply_compiled(
    key: int,
    step: Any,
    tensors: Sequence[Any],
    enclosed: Sequence[Any],
    integers: Sequence[Any],
    *results: Any,
) -> tuple[Any, ...]:
    """The results of a call that has been staged. Dynamo puts this in its graph as it is."""
    request = _request(key, step, tensors, *results)
    request.integers = [*request.integers, *integers]
    operands = [*tensors, *enclosed, *([] if step is None else [_constant(step)])]
    return _ThroughOperator.apply(request, *operands)  # type: ignore[no-any-return]


@eager.never_trace
def apply_eagerly(fn: Any, args: Sequence[Any], vjp: Any, *results: Any) -> Any:
    """`results` are the last parameters of `_request`."""
    is_tensor = tuple([isinstance(arg, torch.Tensor) for arg in args])
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    # The tensors are left out of the values, so that only autograd decides how long they live.
    values = [fn, vjp, *[arg for arg in args if not isinstance(arg, torch.Tensor)]]
    refuse_symbolic_trace(values)
    if not _is_function(fn):
        raise TypeError(f"pure_callback: fn must be a callable, not {fn!r:.80}")
    if not (vjp is None or _is_function(vjp)):
        raise TypeError(f"pure_callback: vjp must be a callable, not {vjp!r:.80}")
    staged = site.Staged(_eager_plan(is_tensor), values, contextvars.copy_context())
    request = _request(None, staged, tensors, *results)
    if eager.can_skip_dispatcher(tensors):
        return _Direct.apply(request, *tensors)
    if torch.jit.is_tracing():
        raise TypeError("pure_callback: torch.jit.trace cannot record it; use torch.compile")
    if torch.compiler.is_exporting():
        raise TypeError(
            "pure_callback: torch.export cannot hold a host function; use torch.compile"
        )
    step = _step_with(staged)
    return _ThroughOperator.apply(_Request(request.spec, request.integers, step), *tensors, step)


def _is_function(value: object) -> bool:
    return callable(value) or isinstance(value, Native)


def refuse_symbolic_trace(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, torch.fx.Proxy):
            raise TypeError("pure_callback: torch.fx cannot trace it; use make_fx or torch.compile")


@functools.lru_cache(256)
def _eager_plan(is_tensor: tuple[bool, ...]) -> Plan:
    """The plan for values that are the function, its vjp, and then the other arguments."""

    def argument(index: int) -> Recipe:
        tensors_before = sum(is_tensor[:index])
        if is_tensor[index]:
            return lambda parts: parts.tensors[tensors_before]
        return lambda parts: parts.values[2 + index - tensors_before]

    args = [argument(index) for index in range(len(is_tensor))]
    return Plan(lambda parts: parts.values[0], args, is_tensor, lambda parts: parts.values[1])


def _step_with(staged: site.Staged) -> Any:
    step = _constant(steps.new_step())
    steps.staged_in(step)[0] = staged
    return step


def _constant(step: Any) -> Any:
    """A step may require a gradient to be kept alive. The results must not, on its account."""
    return step.detach() if step.requires_grad else step


def _operator(spec: Spec) -> Any:
    return _between_graphs if spec.is_compiled and spec.has_step else _callback


def _gradients(
    request: _Request, tensors: Sequence[Any], cotangents: Sequence[Any], needs: Sequence[bool]
) -> list[Any]:
    """One gradient, or None, for each of `tensors`."""
    spec, gradients = request.spec, [None] * len(tensors)
    count = spec.arguments + spec.cotangents
    wanted = tuple([index for index in range(count) if needs[index]])
    if not wanted:
        return gradients
    if any(cotangent is None for cotangent in cotangents):
        pairs = zip(cotangents, spec.allocate(request.integers), strict=True)
        cotangents = [zero.zero_() if given is None else given for given, zero in pairs]
    shapes, dtypes = [tensors[i].shape for i in wanted], [tensors[i].dtype for i in wanted]
    spec = spec._replace(
        arguments=count, cotangents=len(cotangents), order=spec.order + 1, wanted=wanted
    )
    spec, integers = _with_results(spec, request.integers, shapes, dtypes)
    owner, operands = request.owner, [*tensors[:count], *cotangents, *tensors[count:]]
    is_direct = isinstance(owner, site.Staged)
    if is_direct and not torch.is_grad_enabled() and eager.can_skip_dispatcher(operands):
        results = run(spec, owner, operands, integers)
    else:
        if is_direct:
            operands.append(owner := _step_with(owner))
        results = _ThroughOperator.apply(_Request(spec, integers, owner), *operands)
    for index, result in zip(wanted, results, strict=True):
        gradients[index] = result.to(tensors[index].device)
    return gradients


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """The derivatives that both ways in share."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[1:]
        return None, *_gradients(ctx.request, ctx.saved_tensors, cotangents, needs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(
            "pure_callback: forward-mode derivatives are not supported; use reverse mode, with vjp="
        )


class _Direct(_Differentiable):
    @staticmethod
    def forward(ctx: Any, request: _Request, *tensors: Any) -> tuple[Any, ...]:
        ctx.request = request
        ctx.save_for_backward(*tensors)
        return tuple(run(request.spec, request.owner, tensors, request.integers))


class _ThroughOperator(_Differentiable):
    """`torch.func` needs an `autograd.Function`: it cannot use the operator's own formula."""

    generate_vmap_rule = True

    @staticmethod
    def forward(request: _Request, *tensors: Any) -> tuple[Any, ...]:
        spec = request.spec
        return tuple(_operator(spec)(list(tensors), request.integers, spec.text()))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.request = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])


def _run_operator(tensors: list[Any], integers: list[int], text: str) -> list[Any]:
    spec = parse(text)
    return run(spec, site.find(spec.key, tensors[-1] if spec.has_step else None), tensors, integers)


def _fake_operator(tensors: Sequence[Any], integers: Sequence[Any], text: str) -> list[Any]:
    return parse(text).allocate(integers)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    tensors, integers, text = inputs
    ctx.request = _Request(parse(text), integers, None)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    gradients = _gradients(ctx.request, ctx.saved_tensors, cotangents, ctx.needs_input_grad[0])
    return gradients, None if ctx.request.integers else [], None


def _batch(
    info: Any, axes: Sequence[Any], tensors: Sequence[Any], integers: Sequence[Any], text: str
) -> tuple[list[Any], list[int]]:
    """The operator's rule for `vmap`."""
    spec, size = parse(text), info.batch_size
    count, method = spec.arguments + spec.cotangents, spec.vmap_method
    if method is None:
        raise NotImplementedError(
            f"pure_callback: a call under vmap needs vmap_method; pass one of {VMAP_METHODS[:-1]}"
        )
    if any(axis is not None for axis in axes[0][count:]):
        raise NotImplementedError(
            "pure_callback: a batched tensor is in a closure or a container; pass it as an argument"
        )
    is_batched = [axis is not None for axis in axes[0]]
    pairs = zip(tensors, axes[0], strict=True)
    tensors = [tensor if axis is None else tensor.movedim(axis, 0) for tensor, axis in pairs]
    shapes = [(size, *shape) for shape in spec.shapes(integers)]
    whole, sizes = _with_results(spec, integers, shapes, spec.dtypes)
    if not method.startswith("sequential"):
        if method != "legacy_vectorized":
            extent = size if method == "broadcast_all" else 1
            for index in (index for index in range(count) if not is_batched[index]):
                tensors[index] = tensors[index].expand(extent, *tensors[index].shape)
        results = _operator(spec)(tensors, sizes, whole.text())
    elif size == 0:
        results = whole.allocate(sizes)
    else:
        slices = [
            it.unbind() if b else [it] * size for it, b in zip(tensors, is_batched, strict=True)
        ]
        rows = [_operator(spec)(list(row), integers, text) for row in zip(*slices, strict=True)]
        results = [torch.stack(column) for column in zip(*rows, strict=True)]
    return results, [0] * len(results)


def _define(name: str, *tags: Any) -> Any:
    schema = "(Tensor[] tensors, SymInt[] integers, str spec) -> Tensor[]"
    operator = operators.define(name, schema, _run_operator, _fake_operator, *tags)
    torch.library.register_vmap(operator, _batch, lib=operators.library)
    return operator


_callback = _define("pure_callback")
torch.library.register_autograd(_callback, _backward, setup_context=_save, lib=operators.library)
# Only compiled graphs hold this operator, and they already hold its gradient. So it has no formula,
# which would send each run through Python and the dispatcher once more.
_between_graphs = _define("pure_callback_between_graphs", operators.BETWEEN_GRAPHS)
