"""Arrays that several test files use, with NumPy as the oracle."""

import math

import numpy as np

import hostline as hl

NUMPY_TYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
NUMPY_TYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FP8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
ML_TYPES = ["bfloat16", *(f"float8_{name}" for name in FP8)]
ALL_TYPES = NUMPY_TYPES + ML_TYPES


def noise(shape, name):
    """Seeded random bits, NaNs of every kind included."""
    # This import can take most of a second, which the tests' many small processes should not pay.
    import ml_dtypes

    dtype = np.dtype(getattr(ml_dtypes, name, name))
    size = math.prod(shape) * dtype.itemsize
    bits = np.random.default_rng(7).integers(0, 2 if name == "bool" else 256, size, np.uint8)
    return bits.view(dtype).reshape(shape)


def on(device, values):
    """A dense copy of a NumPy array on a device."""
    view = hl.empty(values.shape, values.dtype, device)
    hl.copy(values, view)
    return view


def assert_same(actual, expected):
    """Equal in shape, type and every bit."""
    actual = hl.asview(actual).numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()
