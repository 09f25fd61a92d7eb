"""The other ways to run Python in a GPU's stream, for calls_gpu.py.

Each one passes 4 KiB of GPU memory through `add_one` and back, checks the answer, and returns its
stalls in seconds. It is captured in a graph if it can be.
"""

import contextlib
import ctypes
import importlib
import itertools
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gpu_stalls import (
    LINKS,
    REAL,
    STREAM,
    Recorder,
    Step,
    Unavailable,
    add_one,
    cu,
    eagerly,
    expect_count,
    in_a_graph,
    stalls,
)

import hostline as hl

# The values of cuda.h's CU_HOST_TASK_SPINWAIT, CU_STREAM_MEM_OP_WAIT_VALUE_32 and WRITE_VALUE_32.
SPINWAIT, WAIT_VALUE, WRITE_VALUE = 1, 1, 2
PATIENCE = 10


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"{module} cannot be imported: {error}") from None


def drive(function: str, *arguments: object) -> None:
    with cu.context():
        cu.call(function, *arguments)


class Staged:
    """An array on the GPU, and the pinned copy of it that a peer's Python works on."""

    def __init__(self) -> None:
        self.array, self.host = cu.zeros(1024), cu.pinned(1024)

    def download(self, address: int, stream: int) -> None:
        drive("cuMemcpyAsync", self.host.ctypes.data, address, self.host.nbytes, stream)

    def upload(self, address: int, stream: int) -> None:
        drive("cuMemcpyAsync", address, self.host.ctypes.data, self.host.nbytes, stream)

    def compute(self) -> None:
        self.host[...] = add_one(self.host)

    def stalls(self, reach_host: Step, record: Recorder = in_a_graph) -> Any:
        """`reach_host` queues whatever makes `compute` run between the two copies."""

        def step() -> None:
            self.download(self.array.address, STREAM.handle)
            reach_host()
            self.upload(self.array.address, STREAM.handle)

        (seconds,) = stalls(step, record=record)
        expect_count(self.array)
        return seconds


def host_node() -> Any:
    staged = Staged()
    return staged.stalls(lambda: STREAM.launch_host_func(staged.compute))


def spinning_host_node() -> Any:
    version = cu.create("cuDriverGetVersion")
    if version < 13020:
        raise Unavailable(f"it needs CUDA 13.2, and the driver's version is {version}")
    staged = Staged()
    function = cu.HostFunction(lambda _: staged.compute())
    return staged.stalls(
        lambda: drive("cuLaunchHostFunc_v2", STREAM.handle, function, None, SPINWAIT)
    )


def handshake() -> Any:
    """Link n writes n to one pinned word, and waits until this thread has written n to another."""
    staged, numbers = Staged(), itertools.count(1)
    request, reply = (cu.pinned(1, np.uint32) for _ in range(2))

    def write_and_wait(number: int) -> None:
        # Each is a CUstreamBatchMemOpParams. As one batch, the two make a single node.
        operations = b"".join(
            struct.pack("IQQ24x", kind, word.ctypes.data, number)
            for kind, word in ((WRITE_VALUE, request), (WAIT_VALUE, reply))
        )
        drive("cuStreamBatchMemOp_v2", STREAM.handle, 2, ctypes.c_buffer(operations), 0)

    def serve(replay: Step) -> None:
        requested, replied = request.data, reply.data  # These are read faster than NumPy's arrays.
        requested[0] = replied[0] = 0
        deadline = time.monotonic() + PATIENCE
        replay()
        try:
            for number in range(1, LINKS + 1):
                while requested[0] < number:
                    if time.monotonic() > deadline:
                        raise TimeoutError("the stream never wrote its request")
                staged.compute()
                replied[0] = number
        finally:
            replied[0] = LINKS  # Whatever has gone wrong, the stream does not wait for ever.

    def record(queue: Step) -> Step:
        replay = in_a_graph(queue)
        return lambda: serve(replay)

    try:
        write_and_wait(0)
    except cu.CudaError as error:
        raise Unavailable(f"the driver has no stream memory operations: {error}") from None
    STREAM.synchronize()
    return staged.stalls(lambda: write_and_wait(next(numbers)), record)


def cuda_core_callback() -> Any:
    device = optional("cuda.core").Device(0)
    device.set_current()
    staged, stream = Staged(), device.create_stream(STREAM)
    builder = stream.create_graph_builder()
    if not hasattr(builder, "callback"):
        raise Unavailable("this version of cuda.core has no GraphBuilder.callback")

    def record(queue: Step) -> Step:
        builder.begin_building()
        try:
            queue()
        finally:
            builder.end_building()
        graph = builder.complete()
        return lambda: graph.launch(stream)

    return staged.stalls(lambda: builder.callback(staged.compute), record)


def split_graph() -> Any:
    """Each call ends one graph. This thread waits for it, computes, and launches the next."""
    staged, graphs, capturing = Staged(), [], contextlib.ExitStack()

    def begin_next_graph() -> None:
        capturing.close()
        graphs.append(capturing.enter_context(cu.capture(STREAM)))

    def replay() -> None:
        # The context is entered once for all, as a framework keeps it current.
        with cu.context():
            for graph in graphs[:-1]:
                cu.call("cuGraphLaunch", graph.handle, STREAM.handle)
                cu.call("cuStreamSynchronize", STREAM.handle)
                staged.compute()
            cu.call("cuGraphLaunch", graphs[-1].handle, STREAM.handle)

    def record(queue: Step) -> Step:
        with capturing:
            begin_next_graph()
            queue()
        return replay

    return staged.stalls(begin_next_graph, record)


def cupy_host_function() -> Any:
    """CuPy frees the function after its first run, so it cannot be replayed."""
    stream = optional("cupy").cuda.Stream.from_external(hl.as_stream(STREAM))
    staged = Staged()
    return staged.stalls(lambda: stream.launch_host_func(Staged.compute, staged), eagerly)


def jax_chain(
    callback: Callable[[Any], Any], fn: Any = add_one, side: int = 32, links: int = LINKS
) -> Any:
    """Returns the wall times of one link of a compiled chain, in which `callback` applies `fn`.

    A stall cannot be read here, since only XLA queues kernels on its stream.
    """
    jax = optional("jax")
    if REAL and jax.default_backend() != "gpu":
        raise Unavailable("JAX is installed without its CUDA plugin")

    @jax.jit
    def chain(array: Any) -> Any:
        for _ in range(links):
            array = callback(array)
        return array

    expected = np.arange(side * side, dtype=np.float32).reshape(side, side)
    x, seconds = jax.numpy.asarray(expected), []
    for _ in range(links):
        expected = fn(expected)
    np.testing.assert_array_equal(chain(x), expected)
    for _ in range(10 if REAL else 1):
        start = time.perf_counter()
        chain(x).block_until_ready()
        seconds.append((time.perf_counter() - start) / links)
    return seconds


def jax_pure_callback() -> Any:
    jax = optional("jax")
    return jax_chain(lambda x: jax.pure_callback(lambda a: add_one(np.asarray(a)), x, x))


def jax_buffer_callback() -> Any:
    """Its function gets GPU memory while XLA is queuing, so it must copy and wait by itself."""
    buffer_callback = optional("jax.experimental.buffer_callback").buffer_callback
    staged = Staged()

    def on_gpu(context: Any, out: Any, x: Any) -> None:
        staged.download(x.__cuda_array_interface__["data"][0], context.stream)
        drive("cuStreamSynchronize", context.stream)
        staged.compute()
        staged.upload(out.__cuda_array_interface__["data"][0], context.stream)

    def on_cpu(_: Any, out: Any, x: Any) -> None:
        np.asarray(out)[...] = add_one(np.asarray(x))

    # JAX cannot use the stand-in driver.
    return jax_chain(lambda x: buffer_callback(on_gpu if REAL else on_cpu, x)(x))


PEERS = {
    "a host node (cuLaunchHostFunc)": host_node,
    "a spin-wait host node (cuLaunchHostFunc_v2)": spinning_host_node,
    "a handshake by stream memory operations": handshake,
    "a graph split in two round the Python": split_graph,
    "cuda.core's graph callback": cuda_core_callback,
    "CuPy's host function, outside a graph": cupy_host_function,
    "JAX's buffer_callback, outside a graph (wall time)": jax_buffer_callback,
    "jax.pure_callback, outside a graph (wall time)": jax_pure_callback,
}
