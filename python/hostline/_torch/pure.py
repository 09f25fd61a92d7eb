"""The operator of `pure_callback`, with its rules for gradients and for `vmap`.

A gradient is the same operator, one order up. Rules see tensors and a `Spec`, never the host
functions, so what is wrong with those is told when the operator runs, not when it is traced.
"""

import ast
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from hostline import _entry
from hostline._calls import name_of
from hostline._core import _call_here, asview
from hostline._errors import CallbackError
from hostline._torch import internals, operators, site
from hostline._torch.plan import Parts
from hostline._typing import VMAP_METHODS

# On the host nothing is parked behind a slow solver, so it gets the longest limit that there is.
_DAY = 86400.0


class Spec(NamedTuple):
    """The operator's constants.

    Its tensors are the arguments, the cotangents, the enclosed tensors, and the step if it has one.
    Its integers are the results' sizes, and then the plan's.
    """

    key: int
    is_compiled: bool
    has_step: bool
    device: str
    dtypes: tuple[str, ...]
    ranks: tuple[int, ...]
    vmap_method: str | None
    arguments: int
    cotangents: int = 0
    order: int = 0
    wanted: tuple[int, ...] = ()
    """For a gradient, the argument that each result belongs to."""

    def text(self) -> str:
        """As an operator takes it."""
        return repr(tuple(self))

    def shapes(self) -> list[slice]:
        """Where each result's is among the integers."""
        ends = itertools.accumulate(self.ranks)
        return [slice(end - rank, end) for end, rank in zip(ends, self.ranks, strict=True)]


@functools.lru_cache(1024)
def _parse(text: str) -> Spec:
    return Spec(*ast.literal_eval(text))


@functools.lru_cache(1024)
def _allocators(text: str) -> list[tuple[slice, Callable[..., Any]]]:
    spec = _parse(text)
    empty = functools.partial(torch.empty, device=torch.device(spec.device))
    each = [functools.partial(empty, dtype=getattr(torch, name)) for name in spec.dtypes]
    return list(zip(spec.shapes(), each, strict=True))


@dataclass(frozen=True)
class _Request:
    """What an `autograd.Function` takes beside its tensors. `torch.func` does not look inside."""

    spec: Spec
    integers: Sequence[Any]
    step: Any
    """Keeps the functions alive, whatever hooks do to saved tensors."""


def _with_results(
    spec: Spec, integers: Sequence[Any], shapes: Sequence[Any], dtypes: Sequence[Any]
) -> tuple[Spec, list[Any]]:
    names = tuple(str(dtype).removeprefix("torch.") for dtype in dtypes)
    sizes = [size for shape in shapes for size in shape]
    integers = [*sizes, *integers[sum(spec.ranks) :]]
    return spec._replace(dtypes=names, ranks=tuple(map(len, shapes))), integers


def apply(
    key: int,
    is_compiled: bool,
    step: Any,
    tensors: Sequence[Any],
    enclosed: Sequence[Any],
    integers: Sequence[Any],
    shapes: Sequence[Any],
    dtypes: Sequence[Any],
    device: Any,
    vmap_method: str | None,
) -> tuple[Any, ...]:
    """The results of a call that has been staged. Dynamo puts this in its graph as it is."""
    # With no tensor among the arguments, only `result_like` can name a device.
    devices = [tensor.device for tensor in tensors] or [device] * (device.type != "meta")
    device = next((it for it in devices if it.type != "cpu"), "cpu")
    spec = Spec(key, is_compiled, step is not None, str(device), (), (), vmap_method, len(tensors))
    request = _Request(*_with_results(spec, integers, shapes, dtypes), step)
    operands = [*tensors, *enclosed, *([] if step is None else [step])]
    return _Callback.apply(request, *operands)  # type: ignore[no-any-return]


def _allocate(tensors: Sequence[Any], integers: Sequence[Any], text: str) -> list[Any]:
    return [empty(integers[sizes]) for sizes, empty in _allocators(text)]


def _run(tensors: list[Any], integers: list[int], text: str) -> list[Any]:
    spec, results = _parse(text), _allocate(tensors, integers, text)
    found, values = site.find(spec.key, tensors[-1] if spec.has_step else None)
    count, on_host = spec.arguments + spec.cotangents, spec.device == "cpu"
    arrays, outs = tensors[:count], results
    if spec.is_compiled and not on_host:
        arrays, outs = site.lend(arrays), site.lend(outs)
    plan, parts = found.plan, Parts(values, arrays, tensors[count:], integers[sum(spec.ranks) :])
    args, keywords = [recipe(parts) for recipe in plan.args], plan.keywords(parts)
    if spec.order == 0:
        fn, out = plan.fn(parts), outs[0] if keywords["is_bare"] else tuple(outs)
    elif spec.order == 1 and keywords["vjp"] is not None:
        args += arrays[spec.arguments :]
        fn, out = _gradient_call(keywords["vjp"], spec, arrays[: spec.arguments], outs)
    else:
        # A compiled backward pass gives zeros for the outputs that the loss does not use.
        may_be_unused = spec.is_compiled and (on_host or not site.is_capturing())
        cotangents = tensors[spec.arguments : count]
        if not may_be_unused or any(cotangent.any() for cotangent in cotangents):
            raise RuntimeError(_no_gradient(spec, plan.fn(parts)))
        return [result.zero_() for result in results]
    if on_host:
        # Compiled code reuses the memory of its tensors, and the function may keep them.
        found.context.copy().run(_call_on_host, fn, args, out, spec.is_compiled)
    else:
        # The failure is told later, and a gradient of zeros would train on meanwhile.
        each = out if isinstance(out, tuple) else [out]
        on_error = [math.nan if _is_differentiable(it) else 0 for it in each if it is not None]
        options: dict[str, Any] = {"out": out, "on_error": on_error, "stream": found.stream()}
        found.context.copy().run(_entry.call, fn, *args, **options)
    return results


def _call_on_host(fn: Any, args: Sequence[Any], out: Any, copies: bool) -> None:
    """A Python function runs on this thread: waking another is slow where every core is busy."""
    if not site.is_python(fn):
        _entry.call(fn, *args, out=out, max_stall=_DAY).result()
        return
    try:
        # As on a worker, the function finds autograd on and autocast off.
        with internals.InferenceMode(False), internals.DisableAutocast():
            _call_here(fn, args, out, copies)
    except CallbackError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        raise


def _is_differentiable(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _no_gradient(spec: Spec, fn: object) -> str:
    if spec.order > 1:
        return (
            f"pure_callback: a second derivative was asked of {name_of(fn)}, whose vjp runs on the "
            "host; write an autograd.Function whose backward is a pure_callback with its own vjp"
        )
    return (
        f"pure_callback: a gradient was asked of {name_of(fn)}, which has no vjp; pass vjp=, or "
        "detach its arguments"
    )


def _gradient_call(
    vjp: Callable[..., Any], spec: Spec, arguments: Sequence[Any], outs: Sequence[Any]
) -> tuple[Callable[..., Any], Any]:
    """The function that fills `outs`, and its `out=`."""
    if not site.is_python(vjp):
        # Nothing can stand between the stream and such a function, so it gives every gradient.
        batch = outs[0].shape[: outs[0].ndim - arguments[spec.wanted[0]].ndim]
        wanted = dict(zip(spec.wanted, outs, strict=True))
        for index, argument in enumerate(arguments):
            if index not in wanted and _is_differentiable(argument):
                wanted[index] = argument.new_empty(batch + argument.shape)
        out = tuple(map(wanted.get, range(len(arguments))))
        return vjp, out[0] if len(out) == 1 else out
    # A captured call owns its function, which must not own a graph's tensors.
    likes = [(tuple(out.shape), out.dtype) for out in outs]

    def gradients(*args: Any) -> list[Any]:
        given = vjp(*args)
        is_numbers = isinstance(given, list) and spec.arguments == 1 and len(given) != 1
        if is_numbers or not isinstance(given, (tuple, list)):
            given = (given,)
        if len(given) != spec.arguments:
            raise ValueError(
                f"the vjp returned {len(given)} gradients for {spec.arguments} tensor arguments; "
                "return one gradient or None for each"
            )
        return [_checked(given[i], i, *like) for i, like in zip(spec.wanted, likes, strict=True)]

    gradients.__qualname__ = f"the vjp {name_of(vjp)}"
    return gradients, tuple(outs)


def _checked(gradient: Any, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
    if gradient is None:
        return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
    given = gradient.shape if type(gradient) is np.ndarray else _shape(gradient)
    if given != shape:
        raise ValueError(
            f"the vjp returned a gradient of shape {given} for tensor argument {index}, which "
            f"needs {shape}; return that shape, or None"
        )
    return gradient


def _shape(value: Any) -> tuple[int, ...]:
    return (
        np.shape(value)
        if isinstance(value, (tuple, list, int, float, complex))
        else asview(value).shape
    )


def _operator(spec: Spec) -> Any:
    return _between_graphs if spec.is_compiled and spec.has_step else _callback


def _gradients(
    request: _Request, tensors: Sequence[Any], cotangents: Sequence[Any], needs: Sequence[bool]
) -> list[Any]:
    """One for each of the operator's tensors."""
    spec, gradients = request.spec, [None] * len(tensors)
    count = spec.arguments + spec.cotangents
    wanted = tuple(index for index in range(count) if needs[index])
    if not wanted:
        return gradients
    if any(cotangent is None for cotangent in cotangents):
        zeros = _allocate(tensors, request.integers, spec.text())
        pairs = zip(cotangents, zeros, strict=True)
        cotangents = [zero.zero_() if given is None else given for given, zero in pairs]
    shapes, dtypes = zip(*[(tensors[i].shape, tensors[i].dtype) for i in wanted], strict=True)
    spec = spec._replace(
        arguments=count, cotangents=len(cotangents), order=spec.order + 1, wanted=wanted
    )
    request = _Request(*_with_results(spec, request.integers, shapes, dtypes), request.step)
    results = _Callback.apply(request, *tensors[:count], *cotangents, *tensors[count:])
    for index, result in zip(wanted, results, strict=True):
        gradients[index] = result.to(tensors[index].device)
    return gradients


class _Callback(torch.autograd.Function):  # type: ignore[misc]
    """`torch.func` cannot use the formula that is registered with the operator."""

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

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[1:]
        return None, *_gradients(ctx.request, ctx.saved_tensors, cotangents, needs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(
            "pure_callback: it has no forward-mode derivative; use reverse mode, with vjp="
        )


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    tensors, integers, text = inputs
    ctx.request = _Request(_parse(text), integers, None)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    gradients = _gradients(ctx.request, ctx.saved_tensors, cotangents, ctx.needs_input_grad[0])
    return gradients, None if ctx.request.integers else [], None


def _batch(
    info: Any, axes: Sequence[Any], tensors: Sequence[Any], integers: Sequence[Any], text: str
) -> tuple[list[Any], list[int]]:
    spec, size = _parse(text), info.batch_size
    count, method = spec.arguments + spec.cotangents, spec.vmap_method
    if method is None:
        raise NotImplementedError(
            f"pure_callback: under vmap it needs vmap_method; pass one of {VMAP_METHODS[:-1]}"
        )
    if any(axis is not None for axis in axes[0][count:]):
        raise NotImplementedError(
            "pure_callback: a batched tensor is in a closure or a container; pass it as an argument"
        )
    is_batched = [axis is not None for axis in axes[0]]
    pairs = zip(tensors, axes[0], strict=True)
    tensors = [tensor if axis is None else tensor.movedim(axis, 0) for tensor, axis in pairs]
    shapes = [(size, *integers[shape]) for shape in spec.shapes()]
    whole, sizes = _with_results(spec, integers, shapes, spec.dtypes)
    if not method.startswith("sequential"):
        if method != "legacy_vectorized":
            extent = size if method == "broadcast_all" else 1
            for index in (index for index in range(count) if not is_batched[index]):
                tensors[index] = tensors[index].expand(extent, *tensors[index].shape)
        results = _operator(spec)(tensors, sizes, whole.text())
    elif size == 0:
        results = _allocate(tensors, sizes, whole.text())
    else:
        slices = [
            it.unbind() if b else [it] * size for it, b in zip(tensors, is_batched, strict=True)
        ]
        rows = [_operator(spec)(list(row), integers, text) for row in zip(*slices, strict=True)]
        results = [torch.stack(column) for column in zip(*rows, strict=True)]
    return results, [0] * len(results)


def _define(name: str, *tags: Any) -> Any:
    schema = "(Tensor[] tensors, SymInt[] integers, str spec) -> Tensor[]"
    operator = operators.define(name, schema, _run, _allocate, *tags)
    torch.library.register_vmap(operator, _batch, lib=operators.library)
    return operator


_callback = _define("pure_callback")
torch.library.register_autograd(_callback, _backward, setup_context=_save, lib=operators.library)
# Only compiled graphs hold this one, and they hold its gradient too. A formula would send each of
# its runs through Python and the dispatcher once more.
_between_graphs = _define("pure_callback_between_graphs", operators.BETWEEN_GRAPHS)
