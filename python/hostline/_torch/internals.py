"""Every use of torch's private interfaces, apart from what `frame` reads of Dynamo's variables."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hostline._versions import private_parts

with private_parts(torch):
    from torch._C import _construct_storage_from_data_pointer, _DisableAutocast, _InferenceMode
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo import graph_break, mark_static_address
    from torch._dynamo import variables as variables
    from torch._dynamo.codegen import PyCodegen
    from torch._dynamo.comptime import comptime as comptime
    from torch._dynamo.exc import Unsupported
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
    from torch._dynamo.source import AttrSource, NumpyTensorSource, TensorPropertySource
    from torch._dynamo.types import FrameAction, FrameExecStrategy
    from torch._dynamo.variables.tensor import SymNodeVariable as SymNodeVariable
    from torch._guards import CompileContext
    from torch.utils.weak import WeakIdKeyDictionary

Variable = Any
Source = Any
DisableAutocast, InferenceMode = _DisableAutocast, _InferenceMode

_CONSTANTS = (types.NoneType, bool, int, float, str)
# A value is guarded until it has caused this many compilations, of the eight that torch allows.
_MOST_GUARDED = 3

# One tensor for each device, as attributes, so that a new one fails no guard.
_tokens = types.SimpleNamespace()
# For each compiled function, what each of its guarded sources has been.
_guarded = WeakIdKeyDictionary()


def break_graph(reason: str) -> None:
    """With `fullgraph=True`, fails with the reason."""
    graph_break(msg=reason)


def never_trace(function: Any) -> Any:
    """For what a compiled frame calls. Unlike `torch.compiler.disable`, it costs nothing."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def borrow(tensor: Any) -> Any:
    """A tensor of the same memory that does not keep it allocated."""
    owner = tensor.untyped_storage()
    storage = _construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class Tracer:
    """Dynamo, stopped by `comptime` at one line of a traced function."""

    def __init__(self, context: Any) -> None:
        self._tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._output = self._tx.output
        self.locals: dict[str, Variable] = self._tx.symbolic_locals
        self.notes: dict[str, Any] = vars(self._output).setdefault("_hostline_notes", {})
        """Shared by the calls of one graph."""

    def is_in_backward(self) -> bool:
        """Dynamo is strict only in the backward of an `autograd.Function`."""
        return self._tx.strict_checks_fn is not None

    def enclosing_operator(self) -> str | None:
        """The name of a branch or a loop around this line, whose body may write no input."""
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
        name = f"{device.type}{device.index or 0}"
        if not hasattr(_tokens, name):
            with torch.inference_mode(False):
                token = torch.frombuffer(bytearray(4), dtype=torch.float32)
                with torch._C._DisableFuncTorch():
                    setattr(_tokens, name, token.to(device, copy=True))
            # A CUDA graph may write no other kind of input.
            mark_static_address(getattr(_tokens, name), guard=False)
        source = AttrSource(AttrSource(self._tx.import_source(__name__), "_tokens"), name)
        return variables.VariableTracker.build(self._tx, getattr(_tokens, name), source)

    def fresh_input(self, make: Callable[[], Any]) -> Variable:
        """An input of the graph that the compiled frame gets from `make` on every run."""
        return self._output.synthetic_graph_input(make, ())

    def before_graph(self, function: Callable[..., None], values: Sequence[Any]) -> None:
        """Has the compiled frame call `function` with these sources and variables."""
        code = PyCodegen(self._output.root_tx)
        name = self._output.install_global("__hl", function)
        code.extend_output(code.load_function_name(name, True))
        for value in values:
            code(value)
        code.call_function(len(values), False)
        code.pop_top()
        self._output.pregraph_bytecode.extend(code.get_instructions())

    def can_rebuild(self, variable: Variable) -> bool:
        """Whether Dynamo can do so with no help from the graph, as for a bound method."""
        trial = PyCodegen(self._output.root_tx)
        try:
            trial(variable)
        except (Unsupported, AssertionError, NotImplementedError):
            return False
        return not trial.graph_outputs

    def cell_contents(self, cell: Variable) -> Variable | None:
        """`load_cell` would guard them."""
        return self._output.side_effects.store_attr_mutations.get(cell, {}).get("cell_contents")

    def field(self, variable: Variable, name: str) -> Variable:
        """Of a frozen dataclass, with no guard on its value."""
        if (source := source_of(variable)) is None:
            return self._output.side_effects.load_attr(variable.realize(), name)
        source = AttrSource(source, name)
        return variables.LazyVariableTracker.create(self._value_of(source), source)

    def guard_values(self, values: Sequence[Source | Variable]) -> bool:
        """Keeps the values the same in every run, unless one cannot be, or keeps changing."""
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
                # Dynamo cannot tell when such an object has died and its address is reused.
                if len(seen) > _MOST_GUARDED or not (is_constant or type(part).__weakrefoffset__):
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
    """Of nested tuples of constants and variables."""
    if type(value) is tuple:
        return variables.TupleVariable([as_variable(item) for item in value])
    return variables.ConstantVariable.create(value) if type(value) in _CONSTANTS else value


def is_lazy(variable: Variable) -> bool:
    return issubclass(type(variable), variables.LazyVariableTracker) and not variable.is_realized()


def is_unspecialized_number(variable: Variable) -> bool:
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
    if (source := source_of(variable)) is not None:
        install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
