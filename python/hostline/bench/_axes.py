"""Axes, and the syntax that gives them values on the command line."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Value = int | float | str
_Number = TypeVar("_Number", int, float)

MAX_AXIS_VALUES = 100_000
MAX_STATES = 1_000_000

HELP = f"""\
-a replaces the values of an axis, and keeps its type:

  -a Name=7                one value
  -a "Name=[1,2,4]"        a list
  -a "Name=[2:10]"         2 to 10, both included; numeric axes only
  -a "Name=[2:10:4]"       2, 6 and 10
  -a "Name[pow2]=[10:12]"  1024, 2048 and 4096; integer axes only

Spaces around names and values are ignored, and nothing can be escaped.
An axis holds at most {MAX_AXIS_VALUES:,} values, and a run {MAX_STATES:,} states.
"""


def as_int64(value: Any) -> int:
    """An integer of any library, or a float that is one, as an `int` that fits in 64 bits."""
    if not hasattr(value, "__index__") and as_float64(value).is_integer():
        value = int(value)
    number = operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{number} does not fit in 64 bits")
    return number


def as_float64(value: Any) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{value!r} is not a number")
    if not math.isfinite(value):
        raise ValueError(f"{value} is not finite")
    return float(value)


def as_string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return str.__str__(value)


def parse_int64(text: str) -> int:
    if not re.fullmatch(r"\s*[+-]?\d+\s*", text):
        raise ValueError(f"{text.strip()!r} is not an integer")
    return as_int64(int(text))


def parse_float64(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError(f"{text.strip()!r} is not a number") from None
    return as_float64(number)


_CONVERTERS: dict[str, Callable[[Any], Value]] = {
    "int64": as_int64,
    "float64": as_float64,
    "string": as_string,
}


@dataclass(frozen=True)
class Axis:
    """A named list of values. Those of a power-of-two axis are the powers."""

    name: str
    type: str
    values: tuple[Value, ...]
    pow2: bool = False

    @staticmethod
    def of(name: str, type: str, values: Iterable[Any], pow2: bool = False) -> Axis:
        """Checks `values`, which are exponents if `pow2`."""
        try:
            if isinstance(values, str | bytes):
                raise TypeError(f"expected a list of values, not {values!r}")
            given = itertools.islice(values, MAX_AXIS_VALUES + 1)
            checked = tuple(map(_power_of_two if pow2 else _CONVERTERS[type], given))
            _check_length(len(checked))
            return Axis(as_string(name), type, checked, pow2)
        except (TypeError, ValueError) as error:
            raise error.__class__(f"axis {name!r}: {error}") from None

    def input_string(self, value: Value) -> str:
        """How `value` is typed after `-a`."""
        if self.pow2:
            return str(int(value).bit_length() - 1)
        return self._float_labels[float(value)] if self.type == "float64" else str(value)

    @functools.cached_property
    def _float_labels(self) -> dict[float, str]:
        return float_labels(list(map(float, self.values)))

    def label(self, value: Value) -> str:
        """How `value` appears in the name of a state."""
        return ("2^" if self.pow2 else "") + self.input_string(value)

    def description(self, value: Value) -> str:
        return f"{self.label(value)} = {value}" if self.pow2 else ""


def float_labels(values: Sequence[float]) -> dict[float, str]:
    """Five digits for each, as in NVBench, or all of them where five would not tell it apart."""
    labels = {value: f"{value:.5g}" for value in values}
    uses = Counter(labels.values())
    return {
        v: text if uses[text] == 1 else repr(v).removesuffix(".0") for v, text in labels.items()
    }


def _power_of_two(exponent: Any) -> int:
    exponent = as_int64(exponent)
    if not 0 <= exponent <= 63:
        raise ValueError(f"the exponent {exponent} is outside 0 to 63; give exponents, not powers")
    return 1 << int(exponent)


def _check_length(length: float) -> None:
    if length > MAX_AXIS_VALUES:
        raise ValueError(f"there are more than {MAX_AXIS_VALUES:,} values, which is the limit")


def override(axes: Sequence[Axis], spec: str) -> list[Axis]:
    """`axes` after the option `-a spec`."""
    match = re.fullmatch(r"([^=]*?)(?:\[([^=\[\]]*)\])?\s*=(.*)", spec, re.DOTALL)
    if not match:
        raise ValueError("expected Name=value or Name=[values]; see --help-axis")
    name, flag, text = (group.strip() for group in match.groups(""))
    old = next((axis for axis in axes if axis.name == name), None)
    if old is None:
        known = ", ".join(repr(axis.name) for axis in axes) or "none"
        raise ValueError(f"there is no axis {name!r}; the axes are: {known}")
    if flag and (flag != "pow2" or old.type != "int64"):
        raise ValueError(f"the {old.type} axis {name!r} does not take the flag [{flag}]")
    new = Axis.of(name, old.type, parse_values(text, old.type), pow2=bool(flag))
    return [new if axis is old else axis for axis in axes]


def parse_values(text: str, type: str) -> Sequence[Value]:
    """The values of `v`, `[v]`, `[a,b,c]`, `[start:stop]` or `[start:stop:stride]`."""
    text = text.strip()
    bracketed = text.startswith("[")
    if bracketed and not text.endswith("]"):
        raise ValueError(f"{text!r} lacks its closing bracket")
    inner = text[1:-1] if bracketed else text
    if bracketed and ":" in inner and "," not in inner and type != "string":
        bounds = inner.split(":")
        if len(bounds) > 3:
            raise ValueError(f"{text!r} is not [start:stop] or [start:stop:stride]")
        if type == "int64":
            return _inclusive_range(*map(parse_int64, bounds))
        return _inclusive_range(*map(parse_float64, bounds))
    items = [item.strip() for item in inner.split(",")] if bracketed else [inner]
    if not all(items):
        raise ValueError(f"a value is missing in {text!r}")
    if type == "string":
        return items
    return list(map(parse_int64 if type == "int64" else parse_float64, items))


def _inclusive_range(start: _Number, stop: _Number, stride: _Number = 1) -> list[_Number]:
    if stride == 0:
        raise ValueError("the stride is zero")
    span = stop - start
    steps = span / stride + 0.5 if isinstance(start, float) else span // stride
    if steps < 0:
        raise ValueError(f"a stride of {stride} never leads from {start} to {stop}")
    _check_length(steps)
    # Summed as NVBench sums them, so that both write the same floats.
    return list(itertools.accumulate(itertools.repeat(stride, int(steps)), initial=start))


def points(axes: Sequence[Axis]) -> Iterator[tuple[Value, ...]]:
    """Every combination of values, the first axis changing fastest."""
    for point in itertools.product(*(axis.values for axis in reversed(axes))):
        yield point[::-1]
