"""Dynamo's private interfaces, in the terms that hostline needs.

Dynamo traces bytecode, and represents each Python value by a *variable*. A value that exists before
the compiled function starts also has a *source*, an expression such as `L["model"].step` that
fetches it. A *guard* is a check on a source that must pass for the compiled code to be reused.
Dynamo adds guards for a variable when it first looks at it. Until then the variable is *lazy*.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from hostline._versions import private_parts

with private_parts(torch):
    from torch._dynamo import config, graph_break, mark_static_address
    from torch._dynamo import variables as variables
    from torch._dynamo.codegen import PyCodegen
    from torch._dynamo.comptime import comptime as comptime
    from torch._dynamo.exc import RestartAnalysis, TorchRuntimeError, Unsupported
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
    from torch._dynamo.source import AttrSource, NumpyTensorSource, TensorPropertySource
    from torch._dynamo.variables.tensor import SymNodeVariable as SymNodeVariable
    from torch._guards import CompileContext
    from torch.utils.weak import WeakIdKeyDictionary

Variable = Any
Source = Any

_CONSTANTS = (types.NoneType, bool, int, float, str, bytes, torch.dtype)
# torch compiles a function eight times at most. One changing value may use up this many of them.
_MOST_GUARDED = 3

# The token of each device. They are attributes, so that adding one fails no guard.
_tokens = types.SimpleNamespace()
# For each compiled function, the values that each of its guarded sources has had.
_guarded = WeakIdKeyDictionary()


def break_graph(reason: str) -> None:
    """Ends the graph here. With `fullgraph=True`, compiling fails with the reason instead."""
    graph_break(msg=reason)


def fail_compilation(reason: str) -> NoReturn:
    """Raises an error that Dynamo passes on to the caller, with or without `fullgraph`."""
    raise TorchRuntimeError(reason)


class Tracer:
    """Dynamo, stopped by `comptime` at one line of a traced function."""

    def __init__(self, context: Any) -> None:
        self._tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._output = self._tx.output
        self.locals: dict[str, Variable] = self._tx.symbolic_locals
        self.notes: dict[str, Any] = vars(self._output).setdefault("_hostline_notes", {})
        """What the calls of one graph tell each other."""
        self.lasting_notes: dict[str, Any] = vars(self._tx.speculation_log).setdefault(
            "_hostline_notes", {}
        )
        """The same, but kept when the trace starts again."""
        self.subgraph: object = self._output.current_tracer
        """Identifies the graph, or the body of a checkpoint or a branch, that this line is in."""

    def start_again(self) -> NoReturn:
        """Abandons the trace. Dynamo then traces the function again from its start."""
        self._tx.speculation_log.clear()
        raise RestartAnalysis(restart_reason="hostline must run a call eagerly")

    def at_end(self, finish: Callable[[Any], None]) -> None:
        """Calls `finish` with the complete `GraphModule`, before the back end gets it."""
        self._output.add_graph_finalizer(finish)

    def outliving(self, kind: type) -> list[Variable]:
        """At the graph's end, the objects of a class that it made and that later code can reach."""
        return [
            it for it in self._output.side_effects.id_to_variable.values() if type_of(it) is kind
        ]

    def is_exporting(self) -> bool:
        return bool(self._output.export or torch.compiler.is_exporting())

    def is_in_backward(self) -> bool:
        """Whether this is an `autograd.Function`'s backward, the only place for strict checks."""
        return self._tx.strict_checks_fn is not None

    def enclosing_operator(self) -> str | None:
        """The name of the branch or loop operator around this line, if there is one.

        The body of such an operator may write none of its inputs, and so no token.
        """
        tracer, checkpoint = self._output.current_tracer, "tag_activation_checkpoint"
        while tracer.parent is not None:
            name = getattr(tracer.source_target, "__name__", tracer.source_target)
            if name not in (checkpoint, "autograd.Function"):
                return str(name)
            tracer = tracer.parent
        return None

    def uses_cuda_graphs(self) -> bool:
        options: Any = getattr(self._output.compiler_fn, "get_compiler_config", dict)()
        return bool(options.get("triton.cudagraphs"))

    def token(self, device: Any) -> Variable:
        """The tensor that the operators of a device claim to write, which keeps them in order."""
        name = f"{device.type}{device.index or 0}"
        if not hasattr(_tokens, name):
            with torch.inference_mode(False):
                token = torch.frombuffer(bytearray(4), dtype=torch.float32)
                with torch._C._DisableFuncTorch():
                    setattr(_tokens, name, token.to(device, copy=True))
            # A CUDA graph may write an input only if the input's address never changes.
            mark_static_address(getattr(_tokens, name), guard=False)
        source = AttrSource(AttrSource(self._tx.import_source(__name__), "_tokens"), name)
        return variables.VariableTracker.build(self._tx, getattr(_tokens, name), source)

    def fresh_input(self, make: Callable[[], Any]) -> Variable:
        """An input of the graph that the compiled frame gets from `make` on every run."""
        # Such an input can have no guards, which a dynamic size would need.
        with config.patch(assume_static_by_default=True, automatic_dynamic_shapes=False):
            return self._output.synthetic_graph_input(make, ())

    def before_graph(self, function: Callable[..., None], values: Sequence[Any]) -> None:
        """Has the compiled frame call `function` with these values, just before the graph."""
        code = PyCodegen(self._output.root_tx)
        name = self._output.install_global("__hl", function)
        code.extend_output(code.load_function_name(name, True))
        for value in values:
            code(value)
        code.call_function(len(values), False)
        code.pop_top()
        self._output.pregraph_bytecode.extend(code.get_instructions())

    def can_rebuild(self, variable: Variable) -> bool:
        """Whether Dynamo can make the value before the graph runs, as it can a bound method."""
        trial = PyCodegen(self._output.root_tx)
        try:
            trial(variable)
        except (Unsupported, AssertionError, NotImplementedError):
            return False
        return not trial.graph_outputs

    def stored(self, variable: Variable, name: str) -> Variable | None:
        """What the traced code has assigned to an attribute, if anything. It adds no guard."""
        return self._output.side_effects.store_attr_mutations.get(variable, {}).get(name)

    def field(self, variable: Variable, name: str) -> Variable:
        """An attribute that is never assigned again, fetched with no guard on its value."""
        if (source := source_of(variable)) is None:
            return self._output.side_effects.load_attr(variable.realize(), name)
        source = AttrSource(source, name)
        return variables.LazyVariableTracker.create(self._value_of(source), source)

    def guard_values(self, values: Sequence[Source | Variable], only_constants: bool) -> bool:
        """Adds guards that keep the values the same in every run.

        Returns False, and adds none, if a value cannot be guarded or has changed too often. An
        object is guarded by its identity, which misses changes inside it: `only_constants` refuses
        such objects.
        """
        code = self._output.root_tx.f_code
        number = CompileContext.current_compile_id().frame_compile_id
        first = self.notes.setdefault("guarded", {} if number == 0 else _guarded.get(code, {}))
        history = _guarded[code] = first
        guards = []
        for origin in values:
            if isinstance(origin, variables.VariableTracker):
                if not origin.is_python_constant():
                    return False
                continue
            value = self._value_of(origin)
            parts = [(origin, value)]
            if isinstance(value, types.MethodType):
                names = ("__self__", "__func__")
                parts = [(AttrSource(origin, name), getattr(value, name)) for name in names]
            for source, part in parts:
                is_constant = _is_constant(part)
                seen = history.setdefault(source.name, set())
                seen.add(repr(part) if is_constant else id(part))
                # Without a weak reference, Dynamo cannot tell that an address has been reused.
                has_identity = not only_constants and type(part).__weakrefoffset__
                if len(seen) > _MOST_GUARDED or not (is_constant or has_identity):
                    return False
                check = GuardBuilder.CONSTANT_MATCH if is_constant else GuardBuilder.ID_MATCH
                guards.append(source.make_guard(check))
        install_guard(*guards)
        return True

    def _value_of(self, source: Source) -> Any:
        scopes = {"L": self._output.local_scope, "G": self._output.global_scope}
        return source.get_value(scopes, dict(_get_closure_vars()), {})


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def as_variable(value: Any) -> Variable:
    """The variable for a constant, or for nested tuples of constants and variables."""
    if type(value) is tuple:
        return variables.TupleVariable([as_variable(item) for item in value])
    return variables.ConstantVariable.create(value) if type(value) in _CONSTANTS else value


def is_lazy(variable: Variable) -> bool:
    """Whether Dynamo has yet to look at the variable, and so to guard it."""
    return issubclass(type(variable), variables.LazyVariableTracker) and not variable.is_realized()


def is_unspecialized_number(variable: Variable) -> bool:
    """Whether this is a Python number that Dynamo passes to the graph as a tensor."""
    return not is_lazy(variable) and isinstance(variable, variables.UnspecializedPythonVariable)


def is_size(variable: Variable) -> bool:
    """Whether a symbolic integer depends on the shapes of the graph's inputs alone."""
    node = variable.sym_num.node
    sources = [node.shape_env.var_to_sources.get(it, [None])[0] for it in node.expr.free_symbols]
    return all(isinstance(source, TensorPropertySource) for source in sources)


def source_of(variable: Variable) -> Source:
    """Where the compiled frame finds the value on entry, if it exists by then."""
    if is_unspecialized_number(variable):
        return None
    source = variable.source or (None if is_lazy(variable) else variable.realize().source)
    return source.base if isinstance(source, NumpyTensorSource) else source


def type_of(variable: Variable) -> Any:
    """The type of the variable's value, with no guard on it."""
    try:
        return variable.peek_type() if is_lazy(variable) else variable.python_type()
    except NotImplementedError:
        return object


def peek(variable: Variable) -> Any:
    """The object that a variable stands for, if there is one yet, with no guard on it."""
    return variable.peek_value() if is_lazy(variable) else vars(variable.realize()).get("value")


def device_of(variable: Variable) -> Any:
    example = variable.as_proxy().node.meta["example_value"]
    return getattr(example, "device", torch.device("cpu"))


def guard_type(variable: Variable) -> None:
    """Makes a value of another type compile again."""
    if (source := source_of(variable)) is not None:
        install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
