"""C functions in place of Python ones."""

import ctypes
import gc

import numpy as np
import pytest

import hostline as hl
from call_tools import Tensor, held, put

Tensors = ctypes.POINTER(Tensor)
Entry = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, Tensors, ctypes.c_int32, Tensors, ctypes.c_int32
)


def floats(tensor):
    pointer = ctypes.cast(tensor.data, ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, tensor.shape[: tensor.ndim])


def test_tensors_are_dense_and_objects_stay_alive(device, stream):
    seen = []

    def scale(user_data, args, n_args, outs, n_outs):
        x = args[0]
        seen.append((n_args, n_outs, x.device[:], x.code, x.bits, x.lanes, x.strides[: x.ndim]))
        floats(outs[0])[...] = floats(x) * ctypes.c_float.from_address(user_data).value
        return 0

    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    x, out = put(values, device).transpose(), hl.zeros((2, 3), "float32", device).transpose()
    with held(stream):
        native = hl.Native(Entry(scale), ctypes.c_float(3))
        task = hl.call(native, None, x, out=(None, out), stream=stream)
        del native
        gc.collect()
    assert task.result() is None
    assert seen == [(1, 1, [1, 0], 2, 32, 1, [2, 1])]
    np.testing.assert_array_equal(out.numpy(), values.T * 3)


def test_a_status_other_than_zero_fails_the_call(device, stream):
    out = put([1.0], device)
    task = hl.call(hl.Native(Entry(lambda *_: 42)), out=out, on_error=-1, stream=stream)
    with pytest.raises(hl.CallbackError, match="returned 42"):
        task.result()
    assert out.numpy()[0] == -1


def test_a_cffi_function(stream):
    ffi = pytest.importorskip("cffi").FFI()

    @ffi.callback("int(int*, void*, int32_t, void*, int32_t)")
    def count_arguments(counter, args, n_args, outs, n_outs):
        counter[0] = n_args
        return 0

    counter = ffi.new("int*")
    hl.notify(hl.Native(count_arguments, counter), np.ones(1), np.ones(1), stream=stream).result()
    assert counter[0] == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "null"),
        ((None,), ValueError, "null"),
        ((Entry(),), ValueError, "null"),
        ((-1,), ValueError, "give an address"),
        ((print,), TypeError, "address must be"),
        ((1 << 20, "text"), TypeError, "user_data must be"),
    ],
)
def test_bad_addresses(arguments, error, message):
    with pytest.raises(error, match=message):
        hl.Native(*arguments)


def test_only_arrays_can_be_passed():
    with pytest.raises(TypeError, match="argument 0 must be an array or None"):
        hl.call(hl.Native(Entry(lambda *_: 0)), 3)
