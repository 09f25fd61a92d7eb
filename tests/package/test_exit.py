"""Daemon threads that are inside hostline when the interpreter exits."""

import sys
import threading
import time

import numpy as np

import hostline as hl
from hostline import bench


def busy_daemons(uri):
    device = hl.device(uri)
    stream, line = device.create_stream(), device.create_semaphore()
    x, host = hl.zeros((8, 8), "float32", device), np.ones((512, 512))

    def nap(*_, sleep=time.sleep):
        sleep(0.001)

    class Slow:
        "Each way into Python lets go of the GIL."

        __del__ = nap

        def __index__(self):
            return nap() or 4

        def __float__(self):
            return nap() or 0.001

        def __iter__(self):
            yield nap() or hl.Fence()

        def __getattr__(self, name):
            return nap() or getattr(host, name)

    steps = [
        lambda: hl.call(nap, x, stream=device.create_stream()).result(),
        lambda: hl.call(nap, host),
        lambda: (hl.notify(nap, x, stream=stream), stream.synchronize()),
        lambda: hl.call(id, [Slow()], stream=stream).result(),
        lambda: line.wait(1),
        lambda: line.wait(1, timeout=Slow()),
        lambda: hl.transpose(host),
        lambda: x.numpy(),
        lambda: hl.empty([Slow()], "uint8", device),
        lambda: hl.asview(Slow()),
        lambda: hl.Fence.join(Slow()),
        lambda: bench.measure(nap, device="cpu", max_time=1000, min_time=1000),
    ]

    def repeat(step):
        while True:
            step()

    for step in steps:
        threading.Thread(target=repeat, args=(step,), daemon=True).start()

    class Late:
        def __del__(self, sleep=time.sleep):
            sleep(0.1)

    # The threads wake while the modules are being torn down.
    sys.modules["late"] = Late()
    time.sleep(0.1)


def test_they_neither_abort_the_exit_nor_print_a_traceback(run_script, device):
    printed = run_script(busy_daemons, device.uri).stderr
    assert [word for word in ("Traceback", "panicked", "Fatal", "leaked") if word in printed] == []


def test_the_main_thread_is_still_told_of_the_exit(run_script):
    def child():
        import atexit

        atexit.register(lambda: hl.call(int, stream=hl.device("cpu").stream).result())
        import hostline as hl

    result = run_script(child)
    assert "CallbackError" in result.stderr and "the process is exiting" in result.stderr
