"""Buffers, views and their types."""

import array
import ctypes
import gc
import hashlib
import itertools
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as strategies

import cuda_driver as cu
import hostline as hl
from support.samples import ALL_TYPES, NUMPY_TYPES, assert_same, noise, on


@pytest.mark.parametrize("name", ALL_TYPES)
def test_every_type_makes_a_round_trip(device, name):
    values = noise((3, 5), name)
    view = on(device, values)
    assert str(view.dtype) == name
    assert (view.shape, view.strides, view.nbytes) == ((3, 5), values.strides, values.nbytes)
    assert_same(view, values)
    assert_same(hl.asview(view.__dlpack__()), values)
    assert_same(hl.asview(view.__dlpack__(max_version=(1, 0))), values)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("torch.float16", "float16"),
        ("torch.float", "float32"),
        ("torch.long", "int64"),
        ("float", "float64"),
        ("<f4", "float32"),
        (" half\r\n", "float16"),
        (np.float32, "float32"),
        (np.longlong, "int64"),
        (np.dtype("uint16"), "uint16"),
        (bool, "bool"),
        (ml_dtypes.bfloat16, "bfloat16"),
        (np.dtype(ml_dtypes.float8_e5m2), "float8_e5m2"),
        ("torch.float4_e2m1fn_x2", "float4_e2m1fn_x2"),
        ("complex32", "complex32"),
        ("V12", "V12"),
        (np.dtype("V4"), "V4"),
    ],
)
def test_every_spelling_of_a_type(spelling, name):
    view = hl.empty(2, spelling, "cpu")
    assert str(view.dtype) == str(hl.empty(2, view.dtype, "cpu").dtype) == name


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ("float13", 'unknown dtype "float13"; use one of bool'),
        (">f4", "byte order"),
        (object, "Python objects"),
        ("U3", r'view\("V12"\)'),
        (np.dtype("i4,f4"), r'view\("V8"\)'),
        (ml_dtypes.int4, r'view\("V1"\)'),
        (4, "dtype must be a name"),
    ],
)
def test_other_types_are_refused(dtype, message):
    with pytest.raises(TypeError, match=message):
        hl.empty(2, dtype, "cpu")
    if dtype not in ("float13", 4):
        with pytest.raises(TypeError, match=message):
            hl.asview(np.zeros(2, dtype))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,) * 32, [2, 3], np.array([2, 3]), 5])
def test_zeros_of_any_shape(device, shape):
    assert_same(hl.zeros(shape, "int16", device), np.zeros(shape, np.int16))


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ((2, -1), ValueError, r"empty: an entry of shape \(2, -1\) is -1, which must not be neg"),
        ((2, 1.5), TypeError, "must be an integer, not 1.5"),
        ("12", TypeError, "sequence of integers"),
        ((1,) * 65, ValueError, "rank 65"),
        ((2**40, 2**40), ValueError, "overflows"),
        (2**100, ValueError, "overflows"),
        (2**60, MemoryError, str(2**60)),
    ],
)
def test_a_bad_shape_is_refused_and_the_device_goes_on(device, shape, error, message):
    with pytest.raises(error, match=message):
        hl.empty(shape, "uint8", device)
    assert hl.zeros(1, "uint8", device).numpy().tolist() == [0]


def test_pinned_memory_is_the_hosts(device):
    view = hl.zeros(4, "float32", device, pinned=True)
    assert (view.device.kind, view.__dlpack_device__()) == ("cpu", (1, 0))
    assert view.address % 64 == 0
    assert repr(view) == "<hostline.BufferView float32 of shape (4,) on cpu, pinned>"
    np.asarray(view)[1] = 2
    assert view.numpy().tolist() == [0, 2, 0, 0]


@given(strategies.basic_indices((4, 1, 5, 3), allow_newaxis=True))
def test_slicing_agrees_with_numpy(device, index):
    values = noise((4, 1, 5, 3), "int16")
    assert_same(on(device, values)[index], np.asarray(values[index]))


def test_a_slice_and_a_transpose_share_memory():
    values = np.arange(24).reshape(2, 3, 4)
    view = hl.asview(values).transpose((2, 0, -2))[::-2, 1, :: 2**62]
    expected = values.transpose(2, 0, 1)[::-2, 1, :1]
    assert (view.address, len(view)) == (expected.ctypes.data, 2)
    assert_same(view, expected)


@pytest.mark.parametrize("index", [3, -4, (0, 0, 0), (..., ...), [0], True, 1.0, 2**80])
def test_a_bad_index_is_refused(index):
    with pytest.raises(IndexError, match="index"):
        hl.empty((3, 2), "uint8", "cpu")[index]


def test_a_buffer_is_zeroed_and_viewed_in_any_layout(device):
    buffer = hl.Buffer(24, device)
    assert (buffer.nbytes, buffer.device) == (24, device)
    assert_same(buffer, np.zeros(24, np.uint8))
    hl.copy(np.arange(6, dtype=np.int32), buffer.view(6, "int32"))
    view = buffer.view((2, 2), "int32", strides=(-12, 4), offset=16)
    assert (view.buffer, view.address) == (buffer, buffer.address + 16)
    assert view.numpy().tolist() == [[4, 5], [1, 2]]
    assert buffer.view(6, "V4")[2].numpy().tobytes() == np.int32(2).tobytes()
    assert hl.asview(buffer.to_dlpack("int32", (2, 3), (1, 2))).numpy().tolist()[1] == [1, 3, 5]
    buffer.fill_zero(4, 8)
    buffer.fill_zero(20)
    assert hl.asview(buffer.to_dlpack("int32")).numpy().tolist() == [0, 0, 0, 3, 4, 0]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda buffer: buffer.view(5, "int32"),
        lambda buffer: buffer.view(2, "int32", offset=12),
        lambda buffer: buffer.view(2, "int32", strides=-4),
        lambda buffer: buffer.view(2, "int32", strides=(4, 4)),
        lambda buffer: buffer.view(3, "int32", strides=2**62),
        lambda buffer: buffer.view(1, "int32", offset=-4),
        lambda buffer: buffer.to_dlpack("int32", (2,), (4,)),
        lambda buffer: buffer.to_dlpack("int32", (2,), (2**62,)),
        lambda buffer: buffer.to_dlpack("V3"),
        lambda buffer: buffer.fill_zero(8, 9),
        lambda buffer: buffer.fill_zero(17),
    ],
)
def test_nothing_reaches_outside_a_buffer(device, misuse):
    buffer = on(device, np.ones(16, np.uint8)).buffer
    with pytest.raises(ValueError, match=r"^Buffer\."):
        misuse(buffer)
    assert_same(buffer, np.ones(16, np.uint8))


def test_zeros_in_pinned_memory_can_be_mapped_at_once(cuda):
    buffer = hl.Buffer(1 << 20, cuda, pinned=True)
    with buffer.map() as data:
        data[-1] = 1
        cu.spin(cu.Stream(handle=1), 20_000_000)
        buffer.fill_zero()
        assert data[-1] == 0


def test_a_mapping_is_the_memory_itself():
    view = hl.zeros((2, 3), "bfloat16", "cpu")
    with view.map() as elements, view.buffer.map() as data:
        elements[1, 0] = 0x3F80
        assert bytes(data[6:8]) == b"\x80\x3f"
        kept = np.frombuffer(data, np.uint16)
    assert np.asarray(view)[1, 0] == 1
    del view
    assert kept[3] == 0x3F80


def test_the_host_is_kept_from_a_gpus_memory(cuda):
    view = hl.zeros(4, "uint8", cuda)
    for reach in (view.map, view.buffer.map, lambda: memoryview(view)):
        with pytest.raises(BufferError, match="the host cannot reach"):
            reach()
    with pytest.raises(TypeError, match=r"numpy\(\)"):
        np.asarray(view)


@pytest.mark.parametrize("name", [*NUMPY_TYPES, "V3"])
def test_the_buffer_protocol_says_what_numpy_says(name):
    values = noise((4, 6), name)[::-1, ::2]
    ours, numpys = memoryview(hl.asview(values)), memoryview(values)
    for field in ("format", "shape", "strides", "itemsize", "nbytes", "readonly"):
        assert getattr(ours, field) == getattr(numpys, field)
    assert ours.tobytes() == values.tobytes()


def test_a_consumer_of_flat_bytes_gets_them_or_an_error():
    values = noise((4, 6), "bfloat16")
    assert hashlib.md5(hl.asview(values)).digest() == hashlib.md5(values.tobytes()).digest()
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.md5(hl.asview(values.T))


@pytest.mark.parametrize(
    ("exporter", "expected"),
    [
        (b"ab", np.uint8([97, 98])),
        (bytearray(b"ab"), np.uint8([97, 98])),
        (array.array("d", [1, 2]), np.float64([1, 2])),
        (memoryview(array.array("h", range(5)))[::-2], np.int16([4, 2, 0])),
        ((ctypes.c_int32 * 2 * 1)((3, 4)), np.int32([[3, 4]])),
        (np.float32(2), np.array(2, np.float32)),
    ],
)
def test_buffer_exporters_are_arrays(exporter, expected):
    assert_same(exporter, expected)


def test_a_view_stops_its_exporter_from_resizing():
    data = bytearray(4)
    view = hl.asview(data)
    with pytest.raises(BufferError):
        data.append(0)
    del view
    data.append(0)


def test_read_only_stays_read_only():
    values = np.arange(4, dtype=np.uint8)
    values.flags.writeable = False
    view = hl.asview(values)
    derived = [view[1:], view.transpose(), view.buffer.view(2, "uint8")]
    derived += [hl.asview(view.__dlpack__(max_version=(1, 0))), hl.asview(view.map())]
    derived += [hl.asview(view.numpy()), hl.asview(view.buffer.to_dlpack("uint8"))]
    for each in derived:
        with pytest.raises(ValueError, match="read-only"):
            hl.copy(np.zeros(each.shape, np.uint8), each)
    with pytest.raises(ValueError, match="read-only"):
        view.buffer.fill_zero()
    with pytest.raises(ValueError):
        view.numpy().flags.writeable = True
    with pytest.raises(BufferError, match="legacy DLPack"):
        view.__dlpack__()
    assert values.tolist() == [0, 1, 2, 3]


def test_numpy_can_ask_for_a_copy_or_another_type():
    view = on("cpu", np.ones(3, ml_dtypes.bfloat16))
    assert np.shares_memory(np.asarray(view), view.numpy())
    assert not np.shares_memory(np.array(view), view.numpy())
    assert_same(np.asarray(view, np.float32), np.ones(3, np.float32))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_the_last_holder_of_an_array_releases_it(order):
    values = np.arange(4, dtype=np.uint8)
    alive, view = weakref.ref(values), hl.asview(values)
    holders = [view, view.buffer, view.map(), view.numpy()]
    del values, view
    for index in order:
        assert alive() is not None
        assert bytes(holders[index]) == bytes(range(4))
        holders[index] = None
    assert alive() is None


def test_calls_leave_no_references_behind(device):
    values, view = np.ones((2, 3), np.float32), hl.empty((2, 3), "float32", device)
    watched = (values, values.dtype, view, device)

    def counts():
        for _ in range(20):
            hl.copy(hl.transpose(values.T), view)
            hl.asview(view.__dlpack__()).numpy()
            with pytest.raises(ValueError):
                hl.copy(values.T, view)
        gc.collect()
        return [sys.getrefcount(each) for each in watched]

    assert counts() == pytest.approx(counts(), abs=10)
