"""Runs one `pure_callback`, or its gradient, on tensors that have memory."""

import ast
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hostline import _entry
from hostline._calls import name_of
from hostline._core import _call_here, asview
from hostline._errors import CallbackError
from hostline._torch import site
from hostline._torch.plan import Parts
from hostline._torch.private import eager

# On the host no stream waits behind a slow solver, so it gets the longest limit that there is.
_DAY = 86400.0


class Spec(NamedTuple):
    """The constants of one use of the operator.

    The operator's tensors are, in order: the arguments, the cotangents, the enclosed tensors, and
    the step if it has one. Its integers are the results' sizes, and then those of the plan.
    """

    key: int
    is_compiled: bool
    has_step: bool
    is_bare: bool
    """Whether the function returns one array, and not a tuple."""
    device: Any
    dtypes: tuple[Any, ...]
    ranks: tuple[int, ...]
    vmap_method: str | None
    arguments: int
    cotangents: int = 0
    order: int = 0
    """0 for the function itself, 1 for its gradient, and so on."""
    wanted: tuple[int, ...] = ()
    """For a gradient, the argument that each result belongs to."""

    def text(self) -> str:
        """The spec as a string, which an operator can take as an argument."""
        names = tuple(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        return repr(tuple(self._replace(device=str(self.device), dtypes=names)))

    def shapes(self, integers: Sequence[Any]) -> list[Sequence[Any]]:
        """The shape of each result."""
        return [integers[place] for place in _places_of_shapes(self.ranks)]

    def allocate(self, integers: Sequence[Any]) -> list[Any]:
        """New tensors for the results."""
        places, device = _places_of_shapes(self.ranks), self.device
        return [
            torch.empty(integers[place], dtype=dtype, device=device)
            for place, dtype in zip(places, self.dtypes, strict=True)
        ]


@functools.lru_cache(1024)
def parse(text: str) -> Spec:
    """The inverse of `Spec.text`."""
    spec = Spec(*ast.literal_eval(text))
    dtypes = tuple(getattr(torch, name) for name in spec.dtypes)
    return spec._replace(device=torch.device(spec.device), dtypes=dtypes)


@functools.lru_cache(1024)
def _places_of_shapes(ranks: tuple[int, ...]) -> list[slice]:
    ends = itertools.accumulate(ranks)
    return [slice(end - rank, end) for end, rank in zip(ends, ranks, strict=True)]


def run(
    spec: Spec, staged: site.Staged, tensors: Sequence[Any], integers: Sequence[int]
) -> list[Any]:
    """Returns the results. On a GPU they are written later, in stream order."""
    results = spec.allocate(integers)
    count, on_host = spec.arguments + spec.cotangents, results[0].is_cpu
    arrays, outs = tensors[:count], results
    if spec.is_compiled and not on_host:
        arrays, outs = site.lend(arrays), site.lend(outs)
    plan = staged.plan
    parts = Parts(staged.values, arrays, tensors[count:], integers[sum(spec.ranks) :])
    args = [recipe(parts) for recipe in plan.args]
    if spec.order == 0:
        fn, out = plan.fn(parts), outs[0] if spec.is_bare else tuple(outs)
    elif spec.order == 1 and (vjp := plan.options(parts)) is not None:
        args += arrays[spec.arguments :]
        fn, out = _gradient_call(vjp, spec, arrays[: spec.arguments], outs)
    else:
        # A compiled backward pass gives zeros for the outputs that the loss does not use, and a
        # gradient of those needs no vjp.
        may_be_unused = spec.is_compiled and (on_host or not site.is_capturing())
        cotangents = tensors[spec.arguments : count]
        if not may_be_unused or any(cotangent.any() for cotangent in cotangents):
            raise RuntimeError(_no_gradient(spec, plan.fn(parts)))
        return [result.zero_() for result in results]
    if on_host:
        # Compiled code reuses the memory of its tensors, so a function that keeps one needs a copy.
        staged.context.copy().run(_call_on_host, fn, args, out, spec.is_compiled)
    elif staged.site is None:
        staged.context.copy().run(_entry.call, fn, *args, out=out)
    else:
        is_fed = site.is_python(fn) and staged.site.is_recorded()
        staged.site.queue(staged, fn, args, {"out": out}, (lambda _: fn) if is_fed else None)
    return results


def _call_on_host(fn: Any, args: Sequence[Any], out: Any, copies: bool) -> None:
    """Runs a Python function on this thread, as waking another is slow where every core is busy."""
    if not site.is_python(fn):
        _entry.call(fn, *args, out=out, max_stall=_DAY).result()
        return
    try:
        eager.run_with_default_modes(_call_here, fn, args, out, copies)
    except CallbackError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        raise


def _is_differentiable(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _no_gradient(spec: Spec, fn: object) -> str:
    if spec.order > 1:
        return (
            f"pure_callback: {name_of(fn)} has no second derivative, because its vjp runs on the "
            "host; write an autograd.Function whose backward is a pure_callback with its own vjp"
        )
    return (
        f"pure_callback: the backward pass has reached {name_of(fn)}, which has no vjp; pass "
        "vjp=, or detach its arguments"
    )


def _gradient_call(
    vjp: Callable[..., Any], spec: Spec, arguments: Sequence[Any], outs: Sequence[Any]
) -> tuple[Callable[..., Any], Any]:
    """Returns the function that computes the wanted gradients, and its `out=`."""
    if not site.is_python(vjp):
        # Such a function cannot be wrapped, so it needs an output for every gradient.
        batch = outs[0].shape[: outs[0].ndim - arguments[spec.wanted[0]].ndim]
        wanted = dict(zip(spec.wanted, outs, strict=True))
        for index, argument in enumerate(arguments):
            if index not in wanted and _is_differentiable(argument):
                wanted[index] = argument.new_empty(batch + argument.shape)
        out = tuple(map(wanted.get, range(len(arguments))))
        return vjp, out[0] if len(out) == 1 else out
    # The function keeps only shapes and dtypes. A captured call owns it, and must own no tensor of
    # Inductor's CUDA graph.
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
