"""Each kind of call gives the right answer, in stream order."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hostline as hl

from ..posix import PosixSemaphore, libc
from ..target import Target, expect, expect_equal, noise

REPLAYS = 20


def double(array: NDArray[Any]) -> Any:
    return array * 2


def _expect_order(target: Target, step: Callable[[Any], object], captured: bool = False) -> None:
    """`step(x)` queues doubling `x`. Additions around it show any fault of order."""
    values = np.arange(1024, dtype=np.int64)
    x = target.put(values)

    def queue() -> None:
        target.add_one(x)
        step(x)
        target.add_one(x)

    run: Callable[[], None] = queue
    if captured:
        with target.capture() as run:
            queue()
    for _ in range(REPLAYS):
        run()
        values = 2 * (values + 1) + 1
    target.stream.synchronize()
    expect_equal(x, values, f"{REPLAYS} {'replays' if captured else 'calls'}")


def _expect_order_both_ways(target: Target, step: Callable[[Any], object]) -> None:
    _expect_order(target, step)
    if target.is_gpu:
        _expect_order(target, step, captured=True)


def _expect_no_need_of_the_gil(target: Target, queue: Callable[[], object]) -> None:
    done = PosixSemaphore()
    # The pause lets this thread queue the rest, and take the GIL for good.
    hl.call(hl.Native(libc.usleep, 100_000), stream=target.stream)
    queue()
    hl.call(hl.Native(libc.sem_post, done.address), stream=target.stream)
    expect(done.wait_holding_the_gil(10), "the stream stopped while another thread held the GIL")
    target.stream.synchronize()


def eager(target: Target) -> None:
    """Calls with small, large, strided and host arrays."""
    stream = target.stream
    _expect_order(target, lambda x: hl.call(double, x, out=x, stream=stream))
    for shape in (3, 5), (700, 300):
        values = noise(shape)
        x, out = target.put(values), target.put(np.zeros(shape[::-1], values.dtype))
        host = np.zeros_like(values)
        hl.call(np.transpose, x[::-1], out=out, stream=stream)
        hl.call(double, x, out=host, stream=stream)
        stream.synchronize()
        expect_equal(out, values[::-1].T, f"a transposed result of shape {shape}")
        expect_equal(host, double(values), f"a result of shape {shape} in host memory")


def captured(target: Target) -> None:
    """Calls in a CUDA graph run on every replay."""
    stream = target.stream
    _expect_order(target, lambda x: hl.call(double, x, out=x, stream=stream), captured=True)
    values = noise((700, 300))
    x = target.put(values)
    with target.capture() as replay:
        task = hl.call(lambda x: x + np.uint32(hl.current_run()), x, out=x, stream=stream)
    for _ in range(4):
        replay()
    stream.synchronize()
    expect_equal(x, values + np.uint32(0 + 1 + 2 + 3), "a large array after four replays")
    expect(task.runs == 4, f"four replays were counted as {task.runs}")


def unjoined(target: Target) -> None:
    """`join=False` and `notify` see snapshots, and let the stream go on."""
    stream, seen = target.stream, []

    def step(x: Any) -> None:
        task = hl.call(double, x, out=x, stream=stream, join=False)
        target.add_one(x)  # The result overwrites this.
        task.join()

    _expect_order_both_ways(target, step)
    x = target.put(np.zeros(8, np.int64))
    for _ in range(REPLAYS):
        hl.notify(lambda x: seen.append(int(x[0])), x, stream=stream)
        target.add_one(x)
    stream.synchronize()
    expect(seen == list(range(REPLAYS)), f"notify saw {seen}")


def no_spin(target: Target) -> None:
    """`spin=False` keeps the order, joined or not, and a skipped call lets the stream pass."""
    stream = target.stream

    def call(x: Any, **options: Any) -> hl.Task:
        return hl.call(double, x, out=x, stream=stream, spin=False, **options)

    _expect_order_both_ways(target, call)
    _expect_order_both_ways(target, lambda x: call(x, join=False).join())
    never = target.put(np.zeros(1, np.int32))
    _expect_order_both_ways(target, lambda x: (call(x), call(x, when=never)))


def native(target: Target) -> None:
    """A C function gets its tensors, and needs no GIL."""
    integer, tensors = ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)

    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, tensors, integer, tensors, integer)

    def double_in_c(count: int, args: Any, n_args: int, outs: Any, n_outs: int) -> int:
        # A DLTensor starts with the address of its data.
        vector = ctypes.c_int64 * count
        x, out = (np.ctypeslib.as_array(vector.from_address(t[0])) for t in (args, outs))
        out[:] = double(x)
        return int((n_args, n_outs) != (1, 1))

    function = hl.Native(signature(double_in_c), user_data=1024)
    _expect_order_both_ways(target, lambda x: hl.call(function, x, out=x, stream=target.stream))
    _expect_no_need_of_the_gil(target, lambda: None)


def doubler() -> Callable[[NDArray[Any]], NDArray[Any]]:
    return double


def isolated(target: Target) -> None:
    """A function in another process, which this one's GIL cannot hold up."""
    with hl.Isolated(doubler) as function:

        def step(x: Any) -> None:
            hl.call(function, x, out=x, stream=target.stream)

        _expect_order_both_ways(target, step)
        x = target.put(np.arange(8))
        _expect_no_need_of_the_gil(target, lambda: step(x))
        expect_equal(x, 2 * np.arange(8), "a call while the GIL was held")


def failures(target: Target) -> None:
    """A function that raises or never returns is reported, and its stream goes on."""
    never = threading.Event()
    cases: list[tuple[Callable[[], object], type[hl.CallbackError], float]] = [
        (lambda: 1 / 0, hl.CallbackError, 10),
        (never.wait, hl.CallbackTimeout, 0.1),
    ]
    for function, kind, max_stall in cases:
        out = target.put(np.zeros(8, np.int64))
        task = hl.call(function, out=out, stream=target.stream, on_error=7, max_stall=max_stall)
        target.add_one(out)
        try:
            task.result(10)
        except kind:
            target.stream.synchronize()
            expect_equal(out, 8, f"the output after a {kind.__name__}")
        else:
            raise AssertionError(f"there was no {kind.__name__}")
    never.set()
