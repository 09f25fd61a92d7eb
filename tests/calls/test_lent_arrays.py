"""hostline reuses a function's arrays and keeps the GIL between calls. Neither may show."""

import ctypes
import threading
import weakref

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, held, put

KEEPERS = {
    "the array": lambda a: a,
    "a slice": lambda a: a[1:],
    "a memoryview": memoryview,
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_what_a_function_keeps_is_never_reused(device, stream, keep):
    kept = []

    def fn(a, out):
        out[...] = a
        kept.append((keep(a), keep(out)))

    with held(stream):
        for value in range(30):
            x = put([value] * 4, device)
            hl.call(fn, x, out=x, in_place=True, stream=stream)
    stream.synchronize()
    assert [(a[-1], out[-1]) for a, out in kept] == [(value, value) for value in range(30)]


def test_the_arrays_in_a_traceback_stay_as_they_were(device, stream):
    def fail(a):
        raise ValueError

    with pytest.raises(hl.CallbackError) as raised:
        hl.call(fail, put([7], device), join=False, stream=stream).result()
    for _ in range(10):
        hl.call(len, put([8], device), join=False, stream=stream).result()
    assert raised.value.__cause__.__traceback__.tb_frame.f_locals["a"].tolist() == [7]


def test_a_function_cannot_change_the_arrays_of_later_calls(device, stream):
    seen, references = [], []

    def meddle(how, a, out):
        seen.append((out.shape, a.dtype, a.flags.writeable, a.flags.aligned, out.flags.writeable))
        if how == 0:
            out.resize((2, 2))
        elif how == 1:
            out.flags.writeable = a.flags.aligned = False
        else:
            references.append(weakref.ref(a))

    x = put(np.zeros(4, np.float32), device)
    with held(stream):
        for how in [0, 1, 2] * 3:
            hl.call(meddle, how, x, out=x, in_place=True, stream=stream)
    stream.synchronize()
    assert seen == [((4,), np.float32, False, True, True)] * 9
    assert [reference() for reference in references] == [None] * 3


def test_an_array_is_known_to_be_unaligned_after_an_aligned_one():
    memory, seen = np.zeros(40, np.uint8), []
    stream = hl.device("cpu").create_stream()
    with held(stream):
        for offset in (0, 1, 0):
            x = memory[offset : offset + 32].view(np.float64)
            hl.call(lambda a: seen.append(a.flags.aligned), x, stream=stream)
    stream.synchronize()
    assert seen == [True, False, True]


def test_the_gil_is_released_before_a_step_that_is_not_python():
    """The native function waits for a lock that this thread needs the GIL to release."""
    stream, libc, started = hl.device("cpu").create_stream(), ctypes.CDLL(None), threading.Event()
    semaphore = (ctypes.c_long * 8)()
    libc.sem_init(semaphore, 0, 0)
    with held(stream):
        hl.call(started.set, stream=stream)
        task = hl.call(hl.Native(libc.sem_wait, semaphore), stream=stream)
    assert started.wait(PATIENCE)
    libc.sem_post(semaphore)
    task.result()
