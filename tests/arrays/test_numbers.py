"""Numbers become elements exactly, or are refused."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hostline as hl
from support.samples import ALL_TYPES


def as_result(value, name):
    out = hl.zeros(np.shape(np.array(value, object)), name, "cpu")
    try:
        hl.call(lambda: value, out=out)
    except hl.CallbackError as error:
        cause = error.__cause__
        raise cause or error from None
    return out.numpy().tolist()


def filled(dst, value):
    device = dst.device
    commands = device.create_command_buffer()
    commands.fill(dst, value)
    commands.end()
    device.queue_execute(commands)
    device.synchronize()
    return hl.asview(dst)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ([2**63 + 1, 1], "uint64"),
        ([2**64 - 1, 1.0, True], "uint64"),
        ([[-(2**63), 2.0], [2**53 + 1, 0]], "int64"),
        ([np.uint64(2**62 + 1), np.int64(-1)], "int64"),
        ([np.array([2**63 + 1], np.uint64), np.array([3])], "uint64"),
        ([2**70, 0.5], "float32"),
        ([2**70, 1j], "complex64"),
        ([-math.inf, 256], "bfloat16"),
        ([ml_dtypes.bfloat16(3)], "int8"),
        ([ml_dtypes.float8_e4m3fn(1), np.int8(17)], "int32"),
        ([], "int32"),
    ],
)
def test_results_are_exact(value, name):
    assert as_result(value, name) == np.array(value, object).tolist()


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ([2**64, 1], "uint64"),
        ([np.longdouble("1e400")], "float64"),
        ([complex(1e300, math.inf)], "complex64"),
        ([2**63, -1], "int64"),
        ([2.0**63], "int64"),
        ([-1, 2**63], "uint64"),
        ([2**53 + 1, 0.5], "float64"),
        (2**24 + 1, "float32"),
        (10**400, "float64"),
        (1e39, "float32"),
        ([1e39j], "complex64"),
        (-1e9, "float16"),
        (-math.inf, "float8_e4m3fn"),
        ([np.longdouble(2**40) + np.longdouble(2) ** -20], "int64"),
        (2, "bool"),
        (math.nan, "int32"),
    ],
)
def test_what_would_change_is_refused(value, name):
    with pytest.raises(ValueError, match=f"does not fit {name}"):
        as_result(value, name)


@pytest.mark.parametrize(
    "value",
    [[np.ma.masked], [np.ma.masked_equal([1, 2], 2)], [np.timedelta64(1, "s")], [Fraction(1, 3)]],
)
def test_what_is_no_plain_number_is_refused(value):
    with pytest.raises(TypeError, match="mask|cannot be written"):
        as_result(value, "float64")


@given(
    st.lists(
        st.integers(-(2**65), 2**65) | st.integers(-300, 300) | st.floats(), min_size=1, max_size=3
    ),
    st.sampled_from(ALL_TYPES),
)
def test_only_a_float_is_ever_rounded(values, name):
    try:
        results = as_result(values, name)
    except ValueError as error:
        assert "does not fit" in str(error)
        return
    for value, result in zip(values, results, strict=True):
        if isinstance(value, int) or isinstance(result, int) or math.isinf(value):
            assert result == value
        else:
            assert np.isfinite(result) == math.isfinite(value)
            assert np.array_equal(result, np.float64(value).astype(name).item(), equal_nan=True)


def test_on_error_is_exact(device):
    out = hl.zeros(2, "uint64", device)
    with pytest.raises(hl.CallbackError):
        hl.call(lambda: 1 / 0, out=out, on_error=2**64 - 1).result()
    assert out.numpy().tolist() == [2**64 - 1] * 2


def test_a_typed_value_fills_a_buffer_with_its_width(device):
    assert filled(hl.Buffer(12, device), np.int32(1)).view("int32").numpy().tolist() == [1] * 3
    half = np.array(0.5, ml_dtypes.bfloat16)
    assert filled(hl.Buffer(4, device), half).view("bfloat16").numpy().tolist() == [0.5] * 2
    assert filled(hl.Buffer(3, device), 1).numpy().tolist() == [1] * 3
    assert filled(hl.zeros(3, "uint8", device), np.int32(1)).numpy().tolist() == [1] * 3
    with pytest.raises(ValueError, match="6 bytes .* 4-byte elements"):
        filled(hl.Buffer(6, device), np.int32(1))


def test_an_opaque_element_takes_only_what_has_its_size():
    for value in (-2, np.int32(-2), np.int32(-2).tobytes()):
        assert filled(hl.zeros(1, "V4", "cpu"), value).view("int32").numpy().tolist() == [-2]
    for value in (2**32, 1.5, np.int64(1)):
        with pytest.raises((TypeError, ValueError), match="V4"):
            filled(hl.zeros(1, "V4", "cpu"), value)


def test_numbers_are_converted_in_the_default_floating_point_mode():
    torch = pytest.importorskip("torch")
    tiny, ones, found = np.float32(1e-40), np.ones(1, np.float32), np.zeros((2, 1), np.float32)
    torch.set_flush_denormal(True)
    try:
        hl.fill(found[0], 1e-40)
        hl.convert(ones, found[1], scale=tiny)
    finally:
        torch.set_flush_denormal(False)
    assert (found == tiny).all()


def test_a_complex_scale_and_a_mask_of_tensors_are_refused():
    torch, x = pytest.importorskip("torch"), np.ones(2)
    with pytest.raises(TypeError, match="scale must be a real number"):
        hl.convert(x, x, scale=np.complex64(2 + 3j))
    with pytest.raises(TypeError, match="the index holds bools"):
        hl.select(x, list(torch.tensor([True, False])))


@pytest.mark.parametrize("kind", [float, np.longdouble])
@pytest.mark.parametrize(
    ("name", "step"), [("bfloat16", 2**-7), ("float16", 2**-10), ("float8_e4m3fn", 2**-3)]
)
def test_a_float_beside_a_tie_is_rounded_once(kind, name, step):
    nudge = np.finfo(kind).eps
    values = [kind(1 + step / 2) + nudge, kind(1 + 3 * step / 2) - nudge]
    assert as_result(values, name) == [1 + step, 1 + step]
