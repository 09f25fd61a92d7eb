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
from hostline._torch.plan import Parts, Plan, Recipe, is_gpu
from hostline._torch.private import dynamo
from hostline._torch.private.dynamo import Variable, is_lazy, source_of, type_of, variables

_REMEDY = "make it outside the compiled function, or pass its parts as arguments"
_CPU = torch.device("cpu")


class CannotPass(Exception):
    """Says why a graph cannot hold a call."""


class Frame:
    """The traced frame of one call, whose locals are the call's function, arguments and options.

    Reading it sorts their variables into lists that match the fields of `Parts`, and gives a recipe
    that finds each again in those lists. A variable is left lazy wherever its value can be fetched
    at run time. Even `isinstance` on a lazy variable would guard its value.
    """

    def __init__(self, tracer: dynamo.Tracer, new_step: Callable[[], Any]) -> None:
        self._tracer = tracer
        self._new_step = new_step
        self.device = _CPU
        self.values: list[Variable] = []
        self.tensors: list[Variable] = []
        self.enclosed: list[Variable] = []
        self.integers: list[Variable] = []
        self.outs: list[Variable] = []
        self.tokens: list[Variable] = []
        self.step: Variable | None = None
        self._operands: dict[int, Recipe] = {}
        self._being_read: set[int] = set()
        self._is_capturable = True

    def plan_call(self) -> Plan:
        """Reads a `call` or a `notify`. Each keyword but `out` is read as an argument is."""
        self.refuse_misplaced_call()
        given = self._tracer.locals
        args, named = given["args"].items, dict(given["keywords"].keys_as_python_constant())
        if "untouched" in named:
            self._order_host_tensors(named.pop("untouched").items)
        keywords = _dictionary(
            {
                name: self._out(value) if name == "out" else self._argument(value)
                for name, value in named.items()
            }
        )
        is_array = [_is_tensor(arg) or type_of(arg) is Selection for arg in args]
        arrays = {index: self._argument(arg) for index, arg in enumerate(args) if is_array[index]}
        options_end = len(self.values)
        fn = self.read(given["fn"])
        function_end = len(self.values)
        arguments = [arrays.get(index) or self._argument(arg) for index, arg in enumerate(args)]
        self.device = self._device_of_call()
        uses_graphs = self._tracer.uses_cuda_graphs()
        uncaptured = Plan(fn, arguments, is_array, keywords, uses_cuda_graphs=uses_graphs)
        if not self.take_tokens(self.device) or type_of(named["stream"]) is not types.NoneType:
            return uncaptured
        # A CUDA graph keeps the call's options as they were captured, so guards must keep them so.
        # Only a Python function of this process can be fed a new function and new arguments.
        dynamo.guard_type(given["fn"])
        is_fixed = issubclass(type_of(given["fn"]), (Native, Remote))
        guard = self._tracer.guard_values
        if is_fixed and not guard(self.values[function_end:], only_constants=True):
            return uncaptured
        if not guard(
            self.values[: function_end if is_fixed else options_end], only_constants=False
        ):
            return uncaptured
        return Plan(fn, arguments, is_array, keywords, self.device, is_fixed, uses_graphs)

    def plan_pure_callback(self) -> Plan:
        """Reads a `pure_callback`.

        Its operator may run again in the backward pass, before which nothing is staged. So either
        guards fix its values, and a CUDA graph can hold it, or its values travel in a step.
        """
        self._refuse_export()
        given = self._tracer.locals
        args = given["args"].items
        is_array = [_is_tensor(arg) and type_of(arg) is not np.ndarray for arg in args]
        arguments = [
            self._argument(arg) if is_tensor else self._python_argument(arg)
            for arg, is_tensor in zip(args, is_array, strict=True)
        ]
        arguments_end = len(self.values)
        fn, vjp = self.read(given["fn"]), self.read(given["vjp"])
        # Another process gets a copy of each argument when the call is captured.
        is_remote = any(issubclass(type_of(given[name]), Remote) for name in ("fn", "vjp"))
        devices = set(map(dynamo.device_of, self.tensors))
        if (
            self._is_capturable
            and len(devices) == 1
            and is_gpu(device := devices.pop())
            and self._tracer.uses_cuda_graphs()
            and self._tracer.guard_values(self.values[:arguments_end], only_constants=is_remote)
            and self._tracer.guard_values(self.values[arguments_end:], only_constants=False)
        ):
            return Plan(fn, arguments, is_array, vjp, device, is_fixed=True)
        self._take_step()
        return Plan(fn, arguments, is_array, vjp)

    def refuse_misplaced_call(self) -> None:
        self._refuse_export()
        if (operator := self._tracer.enclosing_operator()) is not None:
            raise CannotPass(f"a call cannot be compiled inside {operator}; move it out")

    def _refuse_export(self) -> None:
        if self._tracer.is_exporting():
            raise CannotPass("torch.export cannot hold a host function; use torch.compile")

    def take_tokens(self, device: Any) -> bool:
        """Orders the operator after hostline's last one. Returns whether a CUDA graph may hold it.

        The operator writes its own device's token, and that of the last operator's device.
        """
        if self._tracer.is_in_backward():
            self.tokens = [self._take_step()]
            return False
        before = self._tracer.notes.get("device", device)
        self._tracer.notes["device"] = device
        self.tokens = [self._tracer.token(it) for it in dict.fromkeys([device, before])]
        is_alone = {before, *self._devices()} == {device}
        return self._is_capturable and is_alone and is_gpu(device)

    def _take_step(self) -> Variable:
        if "step" not in self._tracer.notes:
            self._tracer.notes["step"] = self._tracer.fresh_input(self._new_step)
        self.step = self._tracer.notes["step"]
        return self.step

    def _devices(self) -> list[Any]:
        return list(map(dynamo.device_of, self.tensors + self.enclosed + self.outs))

    def _device_of_call(self) -> Any:
        devices = self._devices()
        if not devices and self._tracer.uses_cuda_graphs() and torch.cuda.is_initialized():
            # As in eager code, a call with no tensor goes to the current GPU.
            return torch.device("cuda", torch.cuda.current_device())
        return next(filter(is_gpu, devices), _CPU)

    def _argument(self, variable: Variable) -> Recipe:
        if _is_tensor(variable):
            index = _append(self.tensors, variable.realize())
            return lambda parts: parts.tensors[index]
        if type_of(variable) is Selection:
            return self._selection(variable, self._argument)
        return self._python_argument(variable)

    def _order_host_tensors(self, arguments: list[Variable]) -> None:
        """A `hostfunc` may read and write the host tensors that are bound into its function."""
        for variable in arguments:
            is_tensor = issubclass(type_of(variable), torch.Tensor) and _is_tensor(variable)
            if is_tensor and not is_gpu(dynamo.device_of(variable)):
                self._operands[id(variable.realize())] = self._out(variable)

    def _selection(self, variable: Variable, read_array: Callable[[Variable], Recipe]) -> Recipe:
        """A selection's tensors become operands, so that the call is ordered with their writers."""
        dynamo.guard_type(variable)
        field = functools.partial(self._tracer.field, variable)
        rest = [self._argument(field(name)) for name in ("index", "count", "axis")]
        return _each(lambda fields: Selection(*fields), [read_array(field("array")), *rest])

    def _python_argument(self, variable: Variable) -> Recipe:
        if _is_tensor(variable):
            return self._computed(variable.realize())
        dynamo.guard_type(variable)
        self._is_capturable &= not _is_other_array(variable)
        return self.read(variable)

    def _out(self, variable: Variable) -> Recipe:
        if issubclass(type_of(variable), (tuple, list)):
            return _each(tuple, [self._out(item) for item in variable.realize().items])
        if _is_tensor(variable):
            index = _append(self.outs, variable.realize())
            return lambda parts: parts.outs[index]
        if type_of(variable) is Selection:
            return self._selection(variable, self._out)
        return self._argument(variable)

    def read(self, variable: Variable) -> Recipe:
        """The recipe for a Python value. One that exists before the graph runs is staged whole."""
        if not is_lazy(variable) and (recipe := self._operands.get(id(variable.realize()))):
            return recipe
        if (source := source_of(variable)) is not None:
            return self._value(source)
        if is_lazy(variable) and self._tracer.can_rebuild(variable):
            return self._value(variable)
        variable = variable.realize()
        if (source := source_of(variable)) is not None:
            return self._value(source)
        if id(variable) in self._being_read:
            raise CannotPass(
                "a value that the compiled function creates refers to itself, and so cannot be "
                f"passed to a host function; {_REMEDY}"
            )
        self._being_read.add(id(variable))
        recipe = self._made_in_graph(variable)
        self._being_read.remove(id(variable))
        return recipe

    def _made_in_graph(self, variable: Variable) -> Recipe:
        """Traced code never really makes its objects, so the recipe builds one from its parts."""
        if isinstance(variable, (variables.TensorVariable, dynamo.SymNodeVariable)):
            return self._computed(variable)
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return self._function(variable)
        if isinstance(variable, variables.CellVariable):
            if (stored := self._tracer.stored(variable, "cell_contents")) is None:
                raise CannotPass(
                    "a host function uses a local variable of the compiled function that is not "
                    f"yet assigned; {_REMEDY}"
                )
            contents = self.read(stored)
            return lambda parts: types.CellType(contents(parts))
        if isinstance(variable, variables.FunctoolsPartialVariable):
            args = _each(tuple, map(self.read, [variable.func, *variable.args]))
            keywords = self._items(variable.keywords)
            return lambda parts: functools.partial(*args(parts), **keywords(parts))
        kind = type_of(variable)
        if kind in (tuple, list, torch.Size):
            return _each(kind, map(self.read, variable.items))
        if kind is dict:
            return self._items(variable.keys_as_python_constant())
        if self._tracer.can_rebuild(variable):
            return self._value(variable)
        name = kind.__name__
        raise CannotPass(
            f"a {name} that the compiled function creates cannot be passed to a host function; "
            f"{_REMEDY}"
        )

    def _computed(self, variable: Variable) -> Recipe:
        """The recipe for a number or a tensor that the graph computes, and that is no array."""
        kind = variable.python_type()
        if kind is bool:
            truth = bool(variable.evaluate_expr())
            return lambda _: truth
        # Inductor records a new CUDA graph for each value of an integer. A size has few values.
        self._is_capturable &= kind is int and dynamo.is_size(variable)
        if kind is int:
            index = _append(self.integers, variable)
            return lambda parts: parts.integers[index]
        index = _append(self.enclosed, variable)
        if kind is float or dynamo.is_unspecialized_number(variable):
            return lambda parts: parts.enclosed[index].item()
        # The function gets a copy, as it may run after the graph has reused the memory.
        if kind is np.ndarray:
            return lambda parts: parts.enclosed[index].numpy().copy()
        return lambda parts: parts.enclosed[index].clone()

    def _function(self, variable: Variable) -> Recipe:
        code, scope = variable.get_code(), variable.f_globals
        cells = variable.closure.items if variable.closure else []
        assigned = {it.argval for it in dis.get_instructions(code) if it.opname == "STORE_DEREF"}
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if name in assigned and source_of(cell) is None:
                raise CannotPass(
                    f"{code.co_name} assigns to {name}, a local variable of the compiled "
                    f"function; {_REMEDY}"
                )
        closure = _each(tuple, map(self.read, cells))
        defaults, keyword_defaults = (
            (lambda _: None) if part is None else self.read(part)
            for part in (variable.defaults, variable.kwdefaults)
        )

        def build(parts: Parts) -> Any:
            function = types.FunctionType(code, scope, None, defaults(parts), closure(parts))
            function.__kwdefaults__ = keyword_defaults(parts)
            return function

        return build

    def _items(self, items: dict[Any, Variable]) -> Recipe:
        return _dictionary({key: self.read(value) for key, value in items.items()})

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
    """Whether the graph can take the value as a tensor, as it can most NumPy arrays."""
    kind = type_of(variable)
    if kind is np.ndarray and is_lazy(variable):
        array = variable.peek_value()
        return bool(array.dtype.kind in "biufc" and min(array.strides, default=0) >= 0)
    is_number = dynamo.is_unspecialized_number(variable)
    return issubclass(kind, (torch.Tensor, np.ndarray)) and not is_number


def _is_other_array(variable: Variable) -> bool:
    """Whether the value is an array that the graph cannot see, such as one of CuPy's."""
    try:
        asview(dynamo.peek(variable))
    except (TypeError, ValueError, BufferError):
        return False
    return True
