"""A function in place cannot lose its result, nor leave another call's bytes in `out`."""

import ctypes

import numpy as np
import pytest

import hostline as hl
from support.call_tools import put
from support.step_tools import SIZES, Step, cases


def rebind(a, out):
    out = a + 1
    return out


@pytest.mark.parametrize(
    "fn", [rebind, lambda a, out: a, lambda a, out: (out, a + 1), lambda a, out: [hl.asview(a + 1)]]
)
def test_returning_another_array_fails_the_call(device, stream, fn):
    x, out = put([1.0, 2.0], device), put([0.0, 0.0], device)
    with pytest.raises(hl.CallbackError, match=r"not its out; write .* out\[\.\.\.\]"):
        hl.call(fn, x, out=out, in_place=True, stream=stream).result()
    assert np.isnan(out.numpy()).all()


@pytest.mark.parametrize("returns", [lambda it: it, lambda it: (it[1:], None), np.sum, len])
def test_returning_out_or_no_array_is_fine(device, stream, returns):
    def fn(a, out):
        return returns(np.add(a, 1, out=out))

    x = put([1, 2], device)
    hl.call(fn, x, out=x, in_place=True, stream=stream).result()
    assert x.numpy().tolist() == [2, 3]


@pytest.mark.parametrize("size", SIZES.values())
@cases(forms=["in_place"])
def test_out_starts_as_zeros_in_every_run(where, way, form, size):
    def count(out):
        out += 1

    out = put(np.full(size, 7, np.int32), hl.device(where))
    step = Step(where, way, form, count, out=out, writes_out=True)
    for _ in range(3):
        assert step.run() == []
        assert (out.numpy() == 1).all()


def test_a_native_function_that_writes_nothing_gives_zeros(device, stream):
    out = put(np.zeros(64, np.int32), device)
    hl.call(lambda out: out.fill(4242), out=out, in_place=True, stream=stream).result()
    hl.call(hl.Native(ctypes.CDLL(None).sched_yield), out=out, stream=stream).result()
    assert not out.numpy().any()
