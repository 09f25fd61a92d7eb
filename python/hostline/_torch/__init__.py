"""What Dynamo traces in place of `call`, `notify` and `pure_callback`. The first trace imports it.

Tensors, and numbers that the graph computes, go through an operator. The function and
every other Python value go around the graph: just before it runs, the compiled frame hands them to
the call's `Site`. So no guard depends on them, and a graph holds nothing of them but a site's key.
"""

from collections.abc import Callable
from typing import Any, cast

import torch

from hostline import _entry
from hostline._core import Task
from hostline._torch import internals, operators, pure
from hostline._torch.frame import CannotPass, Frame
from hostline._torch.plan import Plan
from hostline._torch.site import Site
from hostline._versions import private_parts

torch.compiler.allow_in_graph(pure.apply)


def call(fn: Any, args: Any, **keywords: Any) -> Task:
    if not keywords["join"]:
        internals.break_graph(
            "hostline.call: join=False needs its Task, which a compiled graph cannot return; "
            "use join=True or hostline.notify, or call and join outside the compiled function"
        )
    elif _add_call(False, fn, args, keywords):
        return cast(Task, None)
    return cast(Task, _eagerly(_entry.call, fn, args, keywords))


def notify(fn: Any, args: Any, **keywords: Any) -> Task:
    if _add_call(True, fn, args, keywords):
        return cast(Task, None)
    return cast(Task, _eagerly(_entry.notify, fn, args, keywords))


def pure_callback(fn: Any, args: Any, keywords: Any, *results: Any) -> Any:
    """None where the graph had to be broken instead. `results` end `pure.apply`'s arguments."""
    found: Any = None
    internals.comptime(_read_pure_callback)  # It reads the parameters, and sets `found`.
    if not _is_found(found):
        return None
    key, step, tensors, enclosed, integers = found
    return pure.apply(key, True, step, tensors, _as_tensors(enclosed), integers, *results)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(entry: Callable[..., Task], fn: Any, args: Any, keywords: Any) -> Task:
    return entry(fn, *args, **keywords)


def _add_call(notifies: bool, fn: Any, args: Any, keywords: Any) -> bool:
    """False where the graph had to be broken instead."""
    found: Any = None
    internals.comptime(_read_call)
    if not _is_found(found):
        return False
    operator, key, tokens, tensors, enclosed, integers, outs = found
    getattr(operators, operator)(
        key,
        notifies,
        list(tokens),
        _as_tensors(tensors),
        _as_tensors(enclosed),
        list(integers),
        _as_tensors(outs),
    )
    return True


def _is_found(found: Any) -> bool:
    if isinstance(found, str):
        internals.break_graph(found)
    return isinstance(found, tuple)


def _as_tensors(values: Any) -> list[Any]:
    return [_as_tensor(value) for value in values]


def _as_tensor(value: Any) -> Any:
    if isinstance(value, float):
        # An operator's float argument would be compiled in.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return (value if isinstance(value, torch.Tensor) else torch.from_numpy(value)).detach()


def _reader(read: Callable[[internals.Tracer, Frame], Any]) -> Callable[[Any], None]:
    def answer(context: Any) -> None:
        with private_parts(torch):
            tracer = internals.Tracer(context)
            try:
                found = read(tracer, Frame(tracer))
            except CannotPass as refusal:
                found = f"hostline: {refusal}"
            tracer.locals["found"] = internals.as_variable(found)

    return answer


def _stage(tracer: internals.Tracer, frame: Frame, plan: Plan, runs_once: bool) -> int:
    site = Site(plan)
    if frame.step is not None:
        tracer.before_graph(site.stage_in_step, [frame.step.source, *frame.values])
    else:
        tracer.before_graph(site.stage if runs_once else site.stage_for_good, frame.values)
    return site.key


@_reader
def _read_call(tracer: internals.Tracer, frame: Frame) -> Any:
    plan = frame.plan_call()
    outside = "call_between_graphs" if frame.step is None else "call_in_backward"
    operands = (frame.tokens, frame.tensors, frame.enclosed, frame.integers, frame.outs)
    key = _stage(tracer, frame, plan, runs_once=True)
    return outside if plan.gpu is None else "call", key, *map(tuple, operands)


@_reader
def _read_pure_callback(tracer: internals.Tracer, frame: Frame) -> Any:
    key = _stage(tracer, frame, frame.plan_pure_callback(), runs_once=False)
    return key, frame.step, *map(tuple, (frame.tensors, frame.enclosed, frame.integers))
