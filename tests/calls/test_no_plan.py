"""What a call's defaults do when it fails."""

import time

import ml_dtypes
import numpy as np
import pytest

import hostline as hl
from support.call_tools import explode, put
from support.step_tools import SIZES, Step, cases

FLOATS = ["float16", "float64", "complex64", "complex128", ml_dtypes.bfloat16]
FLOATS += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz]


@pytest.mark.parametrize("size", SIZES.values())
@cases(forms=["call", "in_place", "unjoined"])
def test_floats_get_nan_and_others_zero(where, way, form, size):
    dtypes = [*FLOATS, "int32", "bool"]
    outs = tuple(put(np.ones(size, dtype), hl.device(where)) for dtype in dtypes)
    assert len(Step(where, way, form, explode, out=outs).run()) == 1
    assert all(np.isnan(out.numpy()).all() for out in outs[:-2])
    assert not any(out.numpy().any() for out in outs[-2:])


def test_an_explicit_zero_is_zero(device, stream):
    out = put([1.0], device)
    with pytest.raises(hl.CallbackError):
        hl.call(explode, out=out, on_error=0, stream=stream).result()
    assert out.numpy()[0] == 0


def test_the_environment_sets_the_default_max_stall(run_script):
    def program():
        device = hl.device("cpu")
        commands = device.create_command_buffer()
        commands.call(time.sleep, 1)
        commands.end()
        for queue in [
            lambda stream: hl.call(time.sleep, 1, stream=stream),
            lambda stream: stream.execute(commands),
            lambda stream: stream.wait(device.create_semaphore(), 1),
            lambda stream: device.queue_call(time.sleep, 1),
        ]:
            queue(device.create_stream())
            try:
                device.synchronize()
            except hl.CallbackTimeout as error:
                print("50ms" in str(error))
        hl.call(time.sleep, 0.1, max_stall=30)

    assert run_script(program, env={"HOSTLINE_MAX_STALL": "0.05"}).stdout == "True\n" * 4


@pytest.mark.parametrize("value", ["soon", "0", "inf"])
def test_a_bad_default_max_stall_is_named(run_script, value):
    result = run_script(
        "import hostline; hostline.call(int)", status=1, env={"HOSTLINE_MAX_STALL": value}
    )
    assert f'HOSTLINE_MAX_STALL is "{value}"; give seconds' in result.stderr
