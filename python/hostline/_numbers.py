"""Python's numbers as elements of an array: exactly, or not at all."""

from sys import modules
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostline._arrays import explain_subclass

# From here on, not every integer is a float64.
_WHOLE_FLOATS = 2.0**53


def convert(value: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A number, or lists of them, as an array.

    An integer must stay exactly what it is. A float may be rounded to another float type, but may
    not overflow it, and an infinity or NaN must exist in it.
    """
    value = _with_numpy_arrays(value)
    natural = np.asarray(value)
    if natural.dtype.isbuiltin == 2 and isinstance(value, list) and dtype.type is not np.void:
        # ml_dtypes lets int8 and fp8 meet in fp8, which rounds.
        value = _with_plain_numbers(value)
        natural = np.asarray(value)
    if natural.dtype == dtype and (dtype.kind in "biuV" or natural.ndim == 0):
        return natural
    if dtype.type is np.void:
        return _as_opaque(value, natural, dtype)
    if natural.dtype.kind == "O":
        is_number = all(
            isinstance(item, int | float | complex | np.number) for item in natural.flat
        )
        is_complex = any(isinstance(item, complex | np.complexfloating) for item in natural.flat)
    else:
        is_number = natural.dtype.kind not in "SUTMm" and natural.dtype.type is not np.void
        is_complex = _is_complex(natural.dtype)
    if not is_number or (is_complex and not _is_complex(dtype)):
        raise TypeError(
            f"{value!r:.80} cannot be written as {dtype}; give numbers that this dtype can hold"
        )
    with np.errstate(all="ignore"):
        return _cast(value, natural, dtype)


def _cast(value: object, natural: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    wide_type = np.complex128 if _is_complex(dtype) else np.float64
    try:
        wide = natural.astype(wide_type)
    except OverflowError:
        raise _misfit(value, dtype) from None
    converted = _round_once(natural if natural.dtype == np.longdouble else wide, dtype)
    kept = converted.astype(wide_type)
    # NumPy's choice of one type for a list may have rounded its large integers already.
    doubtful = (kept != wide) | (np.abs(wide) >= _WHOLE_FLOATS)
    if is_long := natural.dtype.type in (np.longdouble, np.clongdouble):
        doubtful |= wide != natural
    if not doubtful.any():
        return converted
    given = np.array(value if natural.ndim else natural, dtype=object)
    if dtype.kind in "biu":
        converted[doubtful] = [_whole(_plain(number), dtype) for number in given[doubtful]]
        return converted
    exact = natural if is_long else wide
    lost = np.logical_or.reduce(
        [
            test(part(kept)) != test(part(exact))
            for test in (np.isnan, np.isinf)
            for part in (np.real, np.imag)
        ]
    )
    if lost.any():
        raise _misfit(given[lost][0], dtype)
    if set(map(type, given[doubtful])) != {float}:
        for number, result in zip(
            map(_plain, given[doubtful]), kept[doubtful].tolist(), strict=True
        ):
            if isinstance(number, int) and number != result:  # Python compares them exactly.
                raise _misfit(number, dtype)
    return converted


def _round_once(wide: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Gives the nearest values, where `astype` would round first to float32 and then again."""
    if wide.dtype.kind != "f" or dtype.kind in "biu" or dtype.itemsize > 2:
        return wide.astype(dtype)
    # An inexact float32 takes the neighbour with an odd mantissa, which can never be a tie.
    near = wide.astype(np.float32)
    is_even = near.view(np.uint32) % 2 == 0
    other = np.nextafter(near, np.where(near < wide, np.inf, -np.inf).astype(np.float32))
    return np.where(is_even & ((near < wide) | (near > wide)), other, near).astype(dtype)


def _plain(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def _with_plain_numbers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_with_plain_numbers, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _whole(number: Any, dtype: np.dtype[Any]) -> int:
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    low = -(1 << bits - 1) if dtype.kind == "i" else 0
    if not (low <= number < low + (1 << bits) and number == int(number)):
        raise _misfit(number, dtype)
    return int(number)


def _misfit(number: object, dtype: np.dtype[Any]) -> ValueError:
    remedy = "give a number in its range, and write an integer as a float to allow rounding"
    if dtype.kind in "biu":
        remedy = "give whole numbers in its range"
    return ValueError(f"{number!r:.80} does not fit {dtype}; {remedy}")


def _is_complex(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c" or "complex" in dtype.type.__name__


def _as_opaque(value: object, natural: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An opaque element takes a typed value or bytes of its size, or an integer that fits."""
    if isinstance(value, int):
        try:
            value = value.to_bytes(dtype.itemsize, "little", signed=value < 0)
        except OverflowError:
            raise _misfit(value, dtype) from None
        natural = np.asarray(value)
    if natural.itemsize != dtype.itemsize or type(value) is float or natural.dtype.hasobject:
        raise TypeError(f"{value!r:.80} cannot be written as {dtype}; give a value of that size")
    return natural.view(dtype)


def _with_numpy_arrays(value: object, depth: int = 64) -> object:
    """The same lists, with each array in them checked, and NumPy's."""
    if isinstance(value, np.ndarray):
        if why := explain_subclass(value):
            raise TypeError(f"this {type(value).__name__} {why}")
    elif isinstance(value, list | tuple):
        if set(map(type, value)) <= {int, float, bool}:
            return value
        if depth == 0:
            raise ValueError("the lists are nested more than 64 deep; give a flatter array")
        return [_with_numpy_arrays(item, depth - 1) for item in value]
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.generic):
        # `__array__` knows neither bfloat16 nor tensors that require grad.
        return np.array(modules["hostline"].asview(value))
    return value
