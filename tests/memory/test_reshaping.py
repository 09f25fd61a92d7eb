"""`reshape` and `view` give NumPy's views, and refuse where it would copy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hostline as hl
from support.samples import assert_same, noise, on

EXTENTS = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 4, 6]), max_size=4)


@st.composite
def strided(draw):
    shape = draw(EXTENTS)
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    values = noise(shape, "int16")[(*(slice(None, None, step) for step in steps), ...)]
    return values.transpose(draw(st.permutations(range(len(shape)))))


@settings(max_examples=300)
@given(strided(), st.data())
def test_reshape_is_a_view_wherever_numpys_is(values, data):
    shape, left = [], values.size or 4
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 37) if left % n == 0])))
        left //= shape[-1]
    shape.insert(data.draw(st.integers(0, len(shape))), -1)
    expected, view = values.reshape(shape), hl.asview(values)
    assert (view.ndim, view.size) == (values.ndim, values.size)
    if values.size == 0 or np.shares_memory(expected, values):
        assert_same(view.reshape(shape), expected)
    else:
        with pytest.raises(ValueError, match="not dense"):
            view.reshape(shape)


@given(strided().filter(np.ndim), st.sampled_from(["uint8", "float16", "int32", "complex64"]))
def test_view_reinterprets_as_numpy_does(values, name):
    try:
        expected = values.view(name)
    except ValueError:
        with pytest.raises(ValueError, match="last axis"):
            hl.asview(values).view(name)
    else:
        assert_same(hl.asview(values).view(name), expected)


@pytest.mark.parametrize("shape", [(5,), (-1, 4), (-1, -1), (-2, -3), (0, -1), (2**62, 2**62, 6)])
def test_a_shape_of_another_size_is_refused(shape):
    with pytest.raises(ValueError, match="6 elements|not valid"):
        hl.empty((2, 3), "uint8", "cpu").reshape(shape)


def test_they_share_memory_on_any_device_and_stay_read_only(device):
    view = on(device, np.arange(12, dtype=np.int32))[4:]
    other = view.reshape(2, 4).view("int64")
    assert (other.address, other.shape, math.prod(other.shape)) == (
        view.address,
        (2, 2),
        other.size,
    )
    assert_same(other, np.arange(4, 12, dtype=np.int32).reshape(2, 4).view("int64"))
    assert hl.asview(b"abcd").view("int16").reshape((2, 1)).readonly
