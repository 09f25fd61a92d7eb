"""What Dynamo traces in place of `call`, `notify` and `Task.join`.

Each stops Dynamo at a `comptime` line. There a *reader* looks at the function's locals, arranges
for the Python values to be staged, and leaves the operator's operands in the local `found`. If the
graph cannot hold the call, `found` is the reason instead, and the call runs eagerly after a graph
break.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch

from hostline._core import Task
from hostline._torch import operators, site, steps
from hostline._torch.plan import Parts, Plan
from hostline._torch.private import IS_TESTED, eager, inductor
from hostline._versions import private_parts

if IS_TESTED:
    from hostline._torch.private import dynamo
    from hostline._torch.private.frame import CannotPass, Frame

_NOT_JOINED = (
    "a join=False call is not joined in the graph that makes it; call task.join() before the "
    "compiled function returns, or use hostline.notify if there is nothing to wait for"
)
_ONLY_JOIN = "only join may be called on the task of a compiled call"
_UNTESTED = "hostline compiles calls only with the versions of torch that it is tested with"


class CompiledTask:
    """What a `join=False` call returns in compiled code. Only `join` may be called on it."""

    def __init__(self, key: int) -> None:
        self._key = key

    @eager.never_trace
    def join(self, stream: Any = None, *, after: Any = None) -> None:
        """As `Task.join`. The kernels that make `after` are launched before the stream waits."""
        found: Any = None
        if torch.compiler.is_dynamo_compiling():
            dynamo.comptime(_read_join)
        if found is None:
            raise ValueError("Task.join: the task has already been joined; join it once")
        operator, key, tokens, outs = found
        after = [] if after is None else after if isinstance(after, (tuple, list)) else [after]
        if not all(isinstance(tensor, torch.Tensor) for tensor in after):
            raise TypeError(
                "Task.join: in compiled code, after must be a tensor, or a tuple or list of tensors"
            )
        getattr(operators, operator)(key, list(tokens), as_tensors(after), as_tensors(outs))

    def __getattr__(self, name: str) -> NoReturn:
        if torch.compiler.is_dynamo_compiling() and hasattr(Task, name):
            dynamo.comptime(_read_other_method)
        raise AttributeError(f"hostline: {_ONLY_JOIN}, and not {name}")


@eager.never_trace
def call(entry: Callable[..., Task], fn: Any, args: Any, **keywords: Any) -> Task:
    """`entry` is `hostline.call` or `hostline.notify`, and `keywords` are all of its own.

    A `hostfunc` adds the keyword `untouched`: the arguments that it has bound into `fn`.
    """
    if IS_TESTED and (task := _add_call(entry, fn, args, keywords)) is not None:
        return cast(Task, None if keywords.get("join", True) else task)
    keywords.pop("untouched", None)
    return cast(Task, run_eagerly(entry, fn, *args, **keywords))


@torch.compiler.disable(reason=_UNTESTED)  # type: ignore[untyped-decorator]
def run_eagerly(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    return function(*args, **keywords)


def _add_call(entry: Any, fn: Any, args: Any, keywords: Any) -> CompiledTask | None:
    """Adds the call's operator to the graph, and returns its task. None after a graph break."""
    is_joined_later = not keywords.get("join", True)
    found: Any = None
    dynamo.comptime(_read_call)
    if not is_found(found):
        return None
    operator, key, tokens, tensors, enclosed, integers, outs = found
    getattr(operators, operator)(
        key,
        is_joined_later,
        list(tokens),
        as_tensors(tensors),
        as_tensors(enclosed),
        list(integers),
        as_tensors(outs),
    )
    return CompiledTask(key)


def is_found(found: Any) -> bool:
    """Whether a reader has given operands. If it has given a reason, this breaks the graph."""
    if isinstance(found, str):
        dynamo.break_graph(found)
    return isinstance(found, tuple)


def as_tensors(values: Any) -> list[Any]:
    return [_as_tensor(value) for value in values]


def _as_tensor(value: Any) -> Any:
    if isinstance(value, float):
        # As a plain argument of the operator, the float's value would be compiled in.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return (value if isinstance(value, torch.Tensor) else torch.from_numpy(value)).detach()


def reader(read: Callable[["dynamo.Tracer", "Frame"], Any]) -> Callable[[Any], None]:
    """Makes a callback for `comptime`, which puts what `read` returns in the local `found`."""

    def answer(context: Any) -> None:
        with private_parts(torch):
            tracer = dynamo.Tracer(context)
            try:
                found = read(tracer, Frame(tracer, steps.new_step))
            except CannotPass as refusal:
                found = f"hostline: {refusal}"
            tracer.locals["found"] = dynamo.as_variable(found)

    return answer


def stage(tracer: "dynamo.Tracer", frame: "Frame", plan: Plan, is_pure: bool) -> int:
    """Makes the call's site, has the compiled frame stage its values, and returns its key."""
    new = site.Site(plan, tracer.locals["entry"].as_python_constant(), is_pure)
    if frame.step is not None:
        tracer.before_graph(new.stage_in_step, [frame.step.source, *frame.values])
    else:
        tracer.before_graph(new.stage_fixed if is_pure else new.stage, frame.values)
    return new.key


@reader
def _read_call(tracer: "dynamo.Tracer", frame: "Frame") -> Any:
    tasks = _Tasks.of(tracer) if tracer.locals["is_joined_later"].as_python_constant() else None
    if tasks is not None:
        tasks.refuse_if_eager()
    plan = frame.plan_call()
    key = stage(tracer, frame, plan, is_pure=False)
    if tasks is not None:
        tasks.add(key, tracer.subgraph, frame, plan)
    uncaptured = "call_between_graphs" if frame.step is None else "call_in_backward"
    operands = (frame.tokens, frame.tensors, frame.enclosed, frame.integers, frame.outs)
    return uncaptured if plan.gpu is None else "call", key, *map(tuple, operands)


@reader
def _read_join(tracer: "dynamo.Tracer", frame: "Frame") -> Any:
    tasks = _Tasks.of(tracer)
    if (task := tasks.find(tracer.locals["self"])) is None or task.is_joined:
        return None
    if task.subgraph is not tracer.subgraph:
        tasks.make_eager(task, "a call and its join are not in the same checkpoint or branch")
    if dynamo.type_of(stream := tracer.locals["stream"]) is not type(None):
        # Compiled code orders every stream that it accepts, so the join only checks this one.
        recipe = frame.read(stream)
        tracer.before_graph(lambda *it: site.refuse_side_stream(recipe(Parts(it))), frame.values)
    task.is_joined = True
    is_captured = frame.take_tokens(task.device) and task.is_captured
    return (
        "join" if is_captured else "join_between_graphs",
        task.key,
        tuple(frame.tokens),
        task.outs,
    )


@reader
def _read_other_method(tracer: "dynamo.Tracer", frame: "Frame") -> None:
    tasks = _Tasks.of(tracer)
    if (task := tasks.find(tracer.locals["self"])) is not None:
        tasks.make_eager(task, _ONLY_JOIN)


@dataclasses.dataclass
class _TracedTask:
    """What a join needs to know of its call."""

    key: int
    number: int
    """Its place among the graph's `join=False` calls, which is the same if the trace restarts."""
    subgraph: object
    device: Any
    is_captured: bool
    outs: tuple[Any, ...]
    is_joined: bool = False


class _Tasks:
    """The `join=False` calls of the graph that is being traced.

    A graph can hold such a call only together with its join, and that is known only later. If the
    task turns out to be needed in another way, the trace starts again, and the call then runs
    eagerly and returns a real `Task`.
    """

    def __init__(self, tracer: "dynamo.Tracer") -> None:
        self._tracer = tracer
        self._by_key: dict[int, _TracedTask] = {}
        self._reasons_to_be_eager: dict[int, str] = tracer.lasting_notes.setdefault("eager", {})
        tracer.at_end(self._finish)
        calls = (operators.call, operators.call_between_graphs, operators.call_in_backward)
        inductor.keep_kernels_between(calls, (operators.join, operators.join_between_graphs))

    @classmethod
    def of(cls, tracer: "dynamo.Tracer") -> "_Tasks":
        if "tasks" not in tracer.notes:
            tracer.notes["tasks"] = cls(tracer)
        return tracer.notes["tasks"]  # type: ignore[no-any-return]

    def refuse_if_eager(self) -> None:
        """Refuses the next call if an earlier trace found that it must run eagerly."""
        if reason := self._reasons_to_be_eager.get(len(self._by_key)):
            raise CannotPass(reason)

    def add(self, key: int, subgraph: object, frame: "Frame", plan: Plan) -> None:
        number, is_captured = len(self._by_key), plan.gpu is not None
        outs = tuple(frame.outs)
        self._by_key[key] = _TracedTask(key, number, subgraph, frame.device, is_captured, outs)

    def find(self, variable: Any) -> _TracedTask | None:
        """None for a `CompiledTask` that another graph has made."""
        key = self._tracer.stored(variable.realize(), "_key")
        return None if key is None else self._by_key[key.as_python_constant()]

    def make_eager(self, task: _TracedTask, reason: str) -> NoReturn:
        self._reasons_to_be_eager[task.number] = reason
        self._tracer.start_again()

    def _finish(self, module: Any) -> None:
        reachable = [self.find(it) for it in self._tracer.outliving(CompiledTask)]
        for task in self._by_key.values():
            if task.is_joined:
                continue
            if task.outs and not any(task is it for it in reachable):
                # Nothing can ever join it, so its outputs would stay unwritten.
                dynamo.fail_compilation(f"hostline: {_NOT_JOINED}")
            self.make_eager(task, _NOT_JOINED)
        while _move_a_split_pair_out_of_cuda_graphs(module.graph):
            module.recompile()


def _move_a_split_pair_out_of_cuda_graphs(graph: Any) -> bool:
    """A CUDA graph cannot end between a call and its join. Returns whether a pair had to move."""
    nodes, calls = list(graph.nodes), {}
    for index, node in enumerate(nodes):
        if node.target is operators.call:
            calls[node.args[0]] = index
        elif node.target in (operators.join, operators.join_between_graphs):
            start = calls.get(node.args[0])
            if start is not None and inductor.splits_cuda_graph(nodes[start : index + 1]):
                nodes[start].target = operators.call_between_graphs
                node.target = operators.join_between_graphs
                return True
    return False
