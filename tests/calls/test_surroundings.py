"""A function runs the same wherever it runs, and its call leaves nothing behind."""

import contextvars
import ctypes
import decimal
import mmap
import os
import platform
import sys
import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually

LIBM = ctypes.CDLL("libm.so.6")
UPWARD = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
VARIABLE = contextvars.ContextVar("variable", default="default")


@pytest.fixture(params=["call", "unjoined", "notify", "queue_call", "recorded", "captured"])
def queue_runs(request, device, stream):
    """Queues three runs of a function in one of the ways there are, and returns their wait."""
    if request.param == "captured" and device.kind == "cpu":
        pytest.skip("the CPU device has no capture")

    def queue_runs(function):
        semaphore, commands = device.create_semaphore(), device.create_command_buffer()
        orders = [{"wait": [(semaphore, n)], "signal": [(semaphore, n + 1)]} for n in range(3)]
        if request.param == "captured":
            with cu.capture(foreign := cu.Stream()) as graph:
                hl.call(function, stream=foreign)
            return lambda: (graph.replay(times=3), device.synchronize(PATIENCE))
        if request.param == "recorded":
            commands.call(function)
            commands.end()
            return lambda: (
                [device.queue_execute(commands, **order) for order in orders],
                semaphore.wait(3, PATIENCE),
            )
        for order in orders:
            if request.param == "queue_call":
                device.queue_call(function, **order)
            elif request.param == "notify":
                hl.notify(function, stream=stream)
            else:
                hl.call(function, stream=stream, join=request.param == "call")
        return lambda: device.synchronize(PATIENCE)

    return queue_runs


def test_each_run_has_a_fresh_copy_of_its_callers_context(queue_runs):
    seen = []

    def function():
        seen.append((VARIABLE.get(), np.geterr()["divide"], decimal.getcontext().prec))
        VARIABLE.set("leaked")
        np.seterr(divide="ignore")
        decimal.setcontext(decimal.Context(prec=3))

    token = VARIABLE.set("the caller's")
    with np.errstate(divide="raise"), decimal.localcontext(decimal.Context(prec=7)):
        wait = queue_runs(function)
    VARIABLE.reset(token)
    wait()
    assert seen == [("the caller's", "raise", 7)] * 3
    assert (VARIABLE.get(), np.geterr()["divide"]) == ("default", "warn")


def test_each_run_rounds_to_nearest(queue_runs):
    seen = []

    def function(tiny=1e-40):
        seen.append((1.0 + tiny, np.longdouble(1) + tiny, LIBM.fegetround()))
        LIBM.fesetround(UPWARD)

    LIBM.fesetround(UPWARD)
    try:
        queue_runs(function)()
        assert LIBM.fegetround() == UPWARD
    finally:
        LIBM.fesetround(0)
    assert seen == [(1.0, 1.0, 0)] * 3


def test_a_run_leaves_no_grad_mode_behind(queue_runs):
    torch, seen = pytest.importorskip("torch"), []

    def function():
        seen.append(torch.is_grad_enabled())
        torch.set_grad_enabled(False)

    with torch.no_grad():
        queue_runs(function)()
        assert not torch.is_grad_enabled()
    assert seen == [True] * 3


@pytest.mark.parametrize("mode", ["autocast", "default device"])
def test_a_mode_that_one_run_leaves_on_does_not_change_the_next_ones_values(queue_runs, mode):
    torch, seen = pytest.importorskip("torch"), []

    def function():
        product = torch.full((1, 1), 257.0) @ torch.ones(1, 1)
        seen.append(product.device.type == "cpu" and product.item())
        if mode == "autocast":
            torch.autocast("cpu").__enter__()
        else:
            torch.set_default_device("meta")

    queue_runs(function)()
    assert seen == [257] * 3


def test_a_run_leaves_no_current_stream_or_gpu_behind():
    torch, seen = pytest.importorskip("torch"), []
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    other, stream = torch.cuda.Stream(torch.cuda.device_count() - 1), hl.device("cpu").stream

    def function():
        seen.append(torch.cuda.current_stream())
        seen.append(torch.cuda.current_stream(other.device))
        torch.cuda.set_stream(other)

    for _ in range(5):
        hl.call(function, stream=stream)
    stream.synchronize(PATIENCE)
    assert seen == [torch.cuda.default_stream(0), torch.cuda.default_stream(other.device)] * 5


def test_a_worker_has_the_main_threads_cpus_and_signals(run_script):
    def child():
        import signal

        def state():
            return os.sched_getaffinity(0), signal.pthread_sigmask(signal.SIG_BLOCK, [])

        def change():
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def start_a_worker():
            change()
            seen.append(hl.call(state).result())

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        seen, thread = [], threading.Thread(target=start_a_worker)
        thread.start()
        thread.join()
        assert seen == [state()], seen
        hl.call(change)
        time.sleep(0.1)
        eventually(lambda: hl.call(state).result() == state())

    run_script(child)


def fails(*_):
    raise LookupError


def never_started(memory, stream):
    with pytest.raises(hl.CallbackError, match="was not run"):
        hl.call(fails, memory, hl.select(np.ones(3), np.array([7])), stream=stream).result()


WAYS = {
    "never started": never_started,
    "done on return": lambda memory, stream: hl.call(len, memory),
    "result": lambda memory, stream: hl.call(len, memory, stream=stream).result(),
    "synchronize": lambda memory, stream: (
        hl.call(len, memory, stream=stream),
        stream.synchronize(),
    ),
    "the device's synchronize": lambda memory, stream: (
        hl.call(len, memory, stream=stream),
        stream.device.synchronize(),
    ),
    "notify": lambda memory, stream: hl.notify(len, memory, stream=stream).result(),
    "unjoined": lambda memory, stream: hl.call(len, memory, stream=stream, join=False).result(),
    "not an array": lambda memory, stream: hl.call(
        len, [memoryview(memory)], stream=stream
    ).result(),
    "an output": lambda memory, stream: hl.call(
        lambda: np.ones(4096, np.uint8), out=memory, stream=stream
    ).result(),
    "skipped": lambda memory, stream: hl.call(
        fails, memory, out=memory, when=np.frombuffer(memory, np.uint8, 1), stream=stream
    ).result(),
    "a copy": lambda memory, stream: (
        hl.copy(memory, hl.empty(4096, "uint8", stream.device), stream=stream),
        stream.synchronize(),
    ),
    "queue_call": lambda memory, stream: (
        stream.device.queue_call(len, memory),
        stream.device.synchronize(),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_arguments_are_let_go_before_the_wait_returns(stream, way):
    for _ in range(100):
        with mmap.mmap(-1, 4096) as memory:
            WAYS[way](memory, stream)


def test_a_slow_destructor_does_not_keep_the_other_arguments():
    began, go, stream = threading.Event(), threading.Event(), hl.device("cpu").create_stream()

    class Slow:
        def __del__(self, caller=threading.get_ident()):  # noqa: B008
            if threading.get_ident() != caller:
                began.set()
                go.wait(PATIENCE)

    hold = threading.Event()
    hl.call(hold.wait, PATIENCE, stream=stream)
    try:
        with mmap.mmap(-1, 4096) as memory:
            hl.call(lambda *_: None, Slow(), [memoryview(memory)], Slow(), stream=stream)
            hold.set()
            assert began.wait(PATIENCE)
            stream.synchronize()
    finally:
        go.set()


def test_a_small_copy_does_not_wait_for_other_threads_calls(run_script):
    def child():
        began, go = threading.Event(), threading.Event()
        slow = threading.Thread(target=hl.call, args=[lambda: (began.set(), go.wait(20))])
        behind = [
            threading.Thread(target=hl.notify, args=[int]),
            threading.Thread(target=hl.call, args=[int], kwargs={"join": False}),
        ]
        slow.start()
        began.wait()
        for thread in behind:
            thread.start()
            time.sleep(0.05)
        x = np.arange(16).reshape(4, 4)
        assert (hl.transpose(x) == x.T).all()
        assert (hl.contiguous(np.broadcast_to(x, (4096, 4, 4))) == x).all()
        assert all(thread.is_alive() for thread in [slow, *behind])
        go.set()

    run_script(child)


def test_a_function_can_stop_at_a_breakpoint(run_script, device):
    def program(uri):
        import io
        import sys

        def double(x):
            breakpoint()
            return 2 * x

        sys.stdin = io.StringIO("p int(x.sum())\ncontinue\n" * 2)
        x, stream = hl.empty(3, "int64", uri), hl.device(uri).create_stream()
        hl.fill(x, 7, stream=stream)
        for _ in range(2):
            hl.call(double, x, out=x, stream=stream)
        stream.synchronize()
        assert x.numpy().tolist() == [28] * 3

    output = run_script(program, device.uri, env={"PYTHONBREAKPOINT": None}).stdout
    assert "(Pdb) 21" in output and "(Pdb) 42" in output


def test_a_notebook_goes_on_after_an_error_and_an_interrupt(run_script, device):
    def kernel(uri):
        import asyncio
        import signal

        # As in ipykernel, the cells run in a running event loop, and an error is left in `sys`.
        # The program must not import pytest, which the exit treats as it does a prompt.
        async def cells():
            try:
                hl.call(lambda: 1 / 0, stream=stream)
                stream.synchronize()
            except hl.CallbackError as error:
                sys.last_value = error
            assert isinstance(sys.last_value.__cause__, ZeroDivisionError)

            signal.signal(signal.SIGALRM, signal.default_int_handler)
            task = hl.call(go.wait, 60, stream=stream, max_stall=120)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                stream.synchronize()
            except KeyboardInterrupt as error:
                sys.last_value = error
            assert isinstance(sys.last_value, KeyboardInterrupt)

            go.set()
            assert await task and hl.call(len, "abc", stream=stream).result() == 3

        sys.ps1, stream, go = "In : ", hl.device(uri).create_stream(), threading.Event()
        asyncio.run(cells())
        # This outlasts the two seconds of an exit that an exception has caused.
        hl.call(lambda: time.sleep(2.5) or print("saved"), stream=stream)

    assert run_script(kernel, device.uri).stdout == "saved\n"
