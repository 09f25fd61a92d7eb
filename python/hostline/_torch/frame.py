"""Reads a traced call out of Dynamo's variables: its plan, and the operands of its operator."""

import dis
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from hostline._core import asview
from hostline._isolated import Remote
from hostline._native import Native
from hostline._selection import Selection
from hostline._torch import internals, steps
from hostline._torch.internals import Variable, is_lazy, source_of, type_of, variables
from hostline._torch.plan import Parts, Plan, Recipe, is_gpu

_REMEDY = "make it outside the compiled function, or pass its parts as arguments"
_CPU = torch.device("cpu")


class CannotPass(Exception):
    """Why a graph cannot hold a call."""


class Frame:
    """The traced frame of one call, whose locals are `fn`, `args` and `keywords`.

    Dynamo guards a value when it first looks at it, which even `isinstance` on its variable does.
    So variables are left lazy wherever their value can be fetched at run time.
    """

    def __init__(self, tracer: internals.Tracer) -> None:
        self._tracer = tracer
        self.values: list[Variable] = []
        self.tensors: list[Variable] = []
        self.enclosed: list[Variable] = []
        self.integers: list[Variable] = []
        self.outs: list[Variable] = []
        self.tokens: list[Variable] = []
        self.step: Variable | None = None
        self._open: set[int] = set()
        self._is_capturable = True

    def plan_call(self) -> Plan:
        """Of `call` or `notify`. Any keyword but `out` is treated as an argument is."""
        if (operator := self._tracer.enclosing_operator()) is not None:
            raise CannotPass(f"a call cannot be compiled inside {operator}; move it out")
        given = self._tracer.locals
        args, named = given["args"].items, given["keywords"].keys_as_python_constant()
        keywords = _dictionary(
            {
                name: self._out(value) if name == "out" else self._argument(value)
                for name, value in named.items()
            }
        )
        is_array = [_is_tensor(arg) or type_of(arg) is Selection for arg in args]
        arrays = {index: self._argument(arg) for index, arg in enumerate(args) if is_array[index]}
        # A CUDA graph keeps the values so far as they were when it was captured.
        captured = len(self.values)
        fn = self._recipe(given["fn"])
        arguments = [arrays.get(index) or self._argument(arg) for index, arg in enumerate(args)]
        if self._tracer.is_in_backward():
            self.tokens = [self._take_step()]
            return Plan(fn, arguments, is_array, keywords)
        gpu = self._take_tokens()
        if gpu is None or type_of(named["stream"]) is not types.NoneType:
            return Plan(fn, arguments, is_array, keywords)
        # A replay can be given new values for a function in this process, and for nothing else.
        internals.guard_type(given["fn"])
        is_fixed = issubclass(type_of(given["fn"]), (Native, Remote))
        if not self._tracer.guard_values(self.values if is_fixed else self.values[:captured]):
            return Plan(fn, arguments, is_array, keywords)
        return Plan(fn, arguments, is_array, keywords, gpu, is_fixed)

    def plan_pure_callback(self) -> Plan:
        """Its operator may run again in the backward pass, which nothing stages."""
        given = self._tracer.locals
        args = given["args"].items
        is_array = [_is_tensor(arg) and type_of(arg) is not np.ndarray for arg in args]
        arguments = [
            self._argument(arg) if is_tensor else self._python_argument(arg)
            for arg, is_tensor in zip(args, is_array, strict=True)
        ]
        fn, keywords = self._recipe(given["fn"]), self._recipe(given["keywords"])
        devices = set(map(internals.device_of, self.tensors))
        if (
            self._is_capturable
            and len(devices) == 1
            and is_gpu(device := devices.pop())
            and self._tracer.uses_cuda_graphs()
            and self._tracer.guard_values(self.values)
        ):
            return Plan(fn, arguments, is_array, keywords, device, is_fixed=True)
        self._take_step()
        return Plan(fn, arguments, is_array, keywords)

    def _take_step(self) -> Variable:
        if "step" not in self._tracer.notes:
            self._tracer.notes["step"] = self._tracer.fresh_input(steps.new_step)
        self.step = self._tracer.notes["step"]
        return self.step

    def _take_tokens(self) -> Any:
        """Chains this call to the one before. Returns its GPU, if a CUDA graph may hold it."""
        devices = list(map(internals.device_of, self.tensors + self.enclosed + self.outs))
        device = next(filter(is_gpu, devices), _CPU)
        before = self._tracer.notes.get("device", device)
        self._tracer.notes["device"] = device
        self.tokens = [self._tracer.token(it) for it in dict.fromkeys([device, before])]
        is_alone = {before, *devices} == {device}
        return device if self._is_capturable and is_alone and is_gpu(device) else None

    def _argument(self, variable: Variable) -> Recipe:
        if _is_tensor(variable):
            index = _append(self.tensors, variable.realize())
            return lambda parts: parts.tensors[index]
        if type_of(variable) is Selection:
            return self._selection(variable, self._argument)
        return self._python_argument(variable)

    def _selection(self, variable: Variable, read_array: Callable[[Variable], Recipe]) -> Recipe:
        """Its tensors become operands, so that the graph orders the call with their writers."""
        internals.guard_type(variable)
        field = functools.partial(self._tracer.field, variable)
        rest = [self._argument(field(name)) for name in ("index", "count", "axis")]
        return _each(lambda fields: Selection(*fields), [read_array(field("array")), *rest])

    def _python_argument(self, variable: Variable) -> Recipe:
        if _is_tensor(variable):
            return self._computed(variable.realize())
        internals.guard_type(variable)
        self._is_capturable &= not _is_other_array(variable)
        return self._recipe(variable)

    def _out(self, variable: Variable) -> Recipe:
        if issubclass(type_of(variable), (tuple, list)):
            return _each(tuple, [self._out(item) for item in variable.realize().items])
        if _is_tensor(variable):
            index = _append(self.outs, variable.realize())
            return lambda parts: parts.outs[index]
        if type_of(variable) is Selection:
            return self._selection(variable, self._out)
        return self._argument(variable)

    def _recipe(self, variable: Variable) -> Recipe:
        if (source := source_of(variable)) is not None:
            return self._value(source)
        if is_lazy(variable) and self._tracer.can_rebuild(variable):
            return self._value(variable)
        variable = variable.realize()
        if (source := source_of(variable)) is not None:
            return self._value(source)
        if id(variable) in self._open:
            raise CannotPass(f"a value made in the graph refers to itself; {_REMEDY}")
        self._open.add(id(variable))
        recipe = self._made_in_graph(variable)
        self._open.remove(id(variable))
        return recipe

    def _made_in_graph(self, variable: Variable) -> Recipe:
        if isinstance(variable, (variables.TensorVariable, internals.SymNodeVariable)):
            return self._computed(variable)
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return self._function(variable)
        if isinstance(variable, variables.CellVariable):
            if (stored := self._tracer.cell_contents(variable)) is None:
                raise CannotPass(f"a function uses a local that is not yet assigned; {_REMEDY}")
            contents = self._recipe(stored)
            return lambda parts: types.CellType(contents(parts))
        if isinstance(variable, variables.FunctoolsPartialVariable):
            args = _each(tuple, map(self._recipe, [variable.func, *variable.args]))
            keywords = self._items(variable.keywords)
            return lambda parts: functools.partial(*args(parts), **keywords(parts))
        kind = type_of(variable)
        if kind in (tuple, list, torch.Size):
            return _each(kind, map(self._recipe, variable.items))
        if kind is dict:
            return self._items(variable.keys_as_python_constant())
        if self._tracer.can_rebuild(variable):
            return self._value(variable)
        name = kind.__name__
        raise CannotPass(f"a {name} made in the graph cannot reach a host function; {_REMEDY}")

    def _computed(self, variable: Variable) -> Recipe:
        kind = variable.python_type()
        if kind is bool:
            truth = bool(variable.evaluate_expr())
            return lambda _: truth
        # Inductor records a CUDA graph for each value of an integer, which suits only a size.
        self._is_capturable &= kind is int and internals.is_size(variable)
        if kind is int:
            index = _append(self.integers, variable)
            return lambda parts: parts.integers[index]
        index = _append(self.enclosed, variable)
        if kind is float or internals.is_unspecialized_number(variable):
            return lambda parts: parts.enclosed[index].item()
        # The graph reuses the memory, and the function may run later.
        if kind is np.ndarray:
            return lambda parts: parts.enclosed[index].numpy().copy()
        return lambda parts: parts.enclosed[index].clone()

    def _function(self, variable: Variable) -> Recipe:
        code, scope = variable.get_code(), variable.f_globals
        cells = variable.closure.items if variable.closure else []
        assigned = {it.argval for it in dis.get_instructions(code) if it.opname == "STORE_DEREF"}
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if name in assigned and source_of(cell) is None:
                raise CannotPass(f"{code.co_name} assigns to {name}, a local; {_REMEDY}")
        closure = _each(tuple, map(self._recipe, cells))
        defaults, keyword_defaults = (
            (lambda _: None) if part is None else self._recipe(part)
            for part in (variable.defaults, variable.kwdefaults)
        )

        def build(parts: Parts) -> Any:
            function = types.FunctionType(code, scope, None, defaults(parts), closure(parts))
            function.__kwdefaults__ = keyword_defaults(parts)
            return function

        return build

    def _items(self, items: dict[Any, Variable]) -> Recipe:
        return _dictionary({key: self._recipe(value) for key, value in items.items()})

    def _value(self, origin: Any) -> Recipe:
        index = _append(self.values, origin)
        return lambda parts: parts.values[index]


def _append(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


def _each(kind: Callable[[list[Any]], Any], recipes: Iterable[Recipe]) -> Recipe:
    each = list(recipes)
    return lambda parts: kind([recipe(parts) for recipe in each])


def _dictionary(recipes: dict[Any, Recipe]) -> Recipe:
    return lambda parts: {key: recipe(parts) for key, recipe in recipes.items()}


def _is_tensor(variable: Variable) -> bool:
    """Dynamo treats a NumPy array as a tensor, too."""
    kind = type_of(variable)
    if kind is np.ndarray and is_lazy(variable):
        array = variable.peek_value()
        return bool(array.dtype.kind in "biufc" and min(array.strides, default=0) >= 0)
    is_number = internals.is_unspecialized_number(variable)
    return issubclass(kind, (torch.Tensor, np.ndarray)) and not is_number


def _is_other_array(variable: Variable) -> bool:
    try:
        asview(internals.peek(variable))
    except (TypeError, ValueError, BufferError):
        return False
    return True
