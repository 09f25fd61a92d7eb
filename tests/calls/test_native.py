"""C functions in place of Python ones."""

import copy
import ctypes
import gc
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hostline as hl
from support.call_tools import Tensor, eventually, held, put
from support.step_tools import Step, cases

INCLUDE = Path(__file__).parents[2] / "cpp/include"

Tensors = ctypes.POINTER(Tensor)
Entry = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, Tensors, ctypes.c_int32, Tensors, ctypes.c_int32
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "functions.so"
    source = Path(__file__).with_name("native_functions.cpp")
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-pthread", f"-I{INCLUDE}", source, "-o", path], check=True
    )
    return ctypes.CDLL(str(path))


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


def test_the_header_is_plain_c():
    command = ["cc", "-xc", "-std=c99", "-pedantic-errors", "-fsyntax-only", f"-I{INCLUDE}"]
    subprocess.run([*command, INCLUDE / "hostline/native.h"], check=True)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(
    ("name", "message"), [("throw_error", "grammar is stuck"), ("throw_number", "not a std::")]
)
def test_an_exception_fails_the_call(library, stream, name, message, deferred):
    out = put([1.0], stream.device)
    task = hl.call(hl.Native(library[name], deferred=deferred), out=out, stream=stream)
    with pytest.raises(hl.CallbackError, match=message):
        task.result()
    assert np.isnan(out.numpy()[0])


@pytest.mark.parametrize("name", ["add_one_on_a_thread", "add_one_at_once"])
@cases(forms=["call", "unjoined"])
def test_a_deferred_function_finishes_from_any_thread(library, where, way, form, name):
    x = put(np.float32([1, 2]), hl.device(where))
    step = Step(where, way, form, hl.Native(library[name], deferred=True), x, out=x)
    assert step.run() + step.run() == []
    assert x.numpy().tolist() == [3, 4]


def test_a_deferred_function_that_returns_a_status_fails_at_once(library, stream):
    with pytest.raises(hl.CallbackError, match="returned 3"):
        hl.call(hl.Native(library.refuse, deferred=True), stream=stream).result()


@pytest.mark.parametrize("end", ["success", "error", "too late"])
def test_a_deferred_call_keeps_its_tensors_until_it_is_finished(library, device, stream, end):
    is_waiting, out = ctypes.c_int(), put(np.float32([0, 0]), device)
    native = hl.Native(library.leave_waiting, is_waiting, deferred=True)
    max_stall = 0.5 if end == "too late" else None
    task = hl.call(
        native, np.float32([1, 2]), out=out, on_error=-1, max_stall=max_stall, stream=stream
    )
    eventually(lambda: is_waiting.value)
    if end == "too late":
        with pytest.raises(hl.CallbackTimeout, match="completion had not finished"):
            task.result()
    else:
        assert not task.done()
    library.finish_waiting(b"the disk is gone" if end == "error" else None)
    if end == "error":
        with pytest.raises(hl.CallbackError, match="the disk is gone"):
            task.result()
    stream.synchronize()
    assert out.numpy().tolist() == ([2, 3] if end == "success" else [-1, -1])


def test_capsules_give_the_function_and_its_data(stream):
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule, name, seen = new(("PyCapsule_New", ctypes.pythonapi)), b"function", []
    entry = Entry(lambda user_data, *_: seen.append(user_data) or 0)
    native = hl.Native(capsule(entry, name, None), capsule(4096, None, None))
    hl.call(native, stream=stream).result()
    assert seen == [4096]


def test_it_can_be_copied_but_not_pickled():
    native = hl.Native(ctypes.CDLL(None).sched_yield, ctypes.c_int())
    for other in (copy.copy(native), copy.deepcopy({"hook": native})["hook"]):
        assert (other.address, other.user_data) == (native.address, native.user_data)
        hl.call(other, np.ones(1))
    with pytest.raises(TypeError, match=r"hostline\.Native cannot be pickled"):
        pickle.dumps(native)
