"""What the runtime assumes about the driver, tested without the runtime.

A stream is parked by a kernel that waits for the host. A driver call that waits for that stream
returns only when the kernel gives up, which is how it is found.
"""

import ctypes
import functools
import mmap
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import cuda as cu
from ..cuda.library import poll
from ..posix import PosixSemaphore, libc
from ..target import Target, expect, expect_equal

Action = Callable[[], object]

PATIENCE = 2.0
ROUNDS = 100
CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP = 1, 2
CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = CU_GRAPH_USER_OBJECT_MOVE = 1


def _finish(stream: cu.Stream) -> None:
    """Unlike a synchronize, this does not make the memory pool give memory back."""
    poll(stream.query, 5 * PATIENCE, "a stream never finished")


def _to_the_end(stream: cu.Stream, queue: Action) -> Action:
    """An action that also waits for the work that it queues."""

    def action() -> None:
        queue()
        _finish(stream)

    return action


def _expect_no_wait(parked: list[cu.Stream], actions: dict[str, Action]) -> None:
    """Each action must return while all of the streams are parked."""
    waited = []
    for name, action in actions.items():
        words = cu.pinned((len(parked), 2), np.uint64, parked[0].device)
        latches = [cu.Latch(s, PATIENCE, words=w) for s, w in zip(parked, words, strict=True)]
        for latch in latches:
            latch.wait_until_reached()
        action()
        if any(latch.expired for latch in latches):
            waited.append(name)
        for latch, stream in zip(latches, parked, strict=True):
            latch.release()
            _finish(stream)
    expect(not waited, f"these waited for a parked stream: {'; '.join(waited)}")


def timer(target: Target) -> None:
    """The GPU's timer, which limits every wait in a kernel, keeps time with the host's."""
    stream, readings = cu.Stream(target.index), cu.pinned(2, np.int64, target.index)

    def read() -> tuple[float, float, float]:
        before = time.perf_counter()
        cu.stamp(stream, readings)
        stream.synchronize()
        return before, readings[0] / 1e9, time.perf_counter()

    read()
    first = read()
    time.sleep(0.1)
    second = read()
    least, elapsed, most = second[0] - first[2], second[1] - first[1], second[2] - first[0]
    expect(
        0.9 * least <= elapsed <= 1.1 * most,
        f"the GPU counted {elapsed:.4f} s, and the host {least:.4f} to {most:.4f} s",
    )


def _expect_mutual_visibility(target: Target, memory: NDArray[Any]) -> None:
    """Kernel and host take turns to add to an array, each behind a flag that the other awaits."""
    stream, payload = cu.Stream(target.index), memory[2 * ROUNDS :].view(np.int64)
    latches = []
    for words in memory[: 2 * ROUNDS].reshape(ROUNDS, 2):
        cu.add(stream, payload, 1)
        latches.append(cu.Latch(stream, PATIENCE, words=words))
    try:
        for turn, latch in enumerate(latches):
            latch.wait_until_reached()
            expect(not latch.expired, "the host did not see a running kernel's store")
            expect_equal(payload, 2 * turn + 1, f"what was stored before turn {turn}")
            payload += 1
            latch.release()
        stream.synchronize()
        expect(not any(it.expired for it in latches), "a kernel did not see the host's store")
    finally:
        for latch in latches:
            latch.release()
        stream.synchronize()


def pinned_memory(target: Target) -> None:
    """A running kernel and the host see each other's stores in pinned memory, in order."""
    _expect_mutual_visibility(target, cu.pinned(1024, np.uint64, target.index))


def shared_memory(target: Target) -> None:
    """The same in shared memory that is registered, at the same address on both sides."""
    memory = np.frombuffer(mmap.mmap(-1, 8 * 1024, mmap.MAP_SHARED), np.uint64)
    address, flags = memory.ctypes.data, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
    with cu.context(target.index):
        cu.call("cuMemHostRegister_v2", address, memory.nbytes, flags)
        on_gpu = cu.create("cuMemHostGetDevicePointer_v2", address, 0)
        expect(on_gpu == address, f"the GPU sees the host's {address:#x} at {on_gpu:#x}")
        _expect_mutual_visibility(target, memory)
        cu.call("cuMemHostUnregister", address)


def loaded_kernels(target: Target) -> None:
    """A kernel that was loaded ahead needs no wait at its first launch."""
    parked, other = cu.Stream(target.index), cu.Stream(target.index)
    # Each type has its own kernel.
    x, y = (cu.zeros(8, dtype, target.index) for dtype in (np.int32, np.int64))
    actions: dict[str, Action] = {
        "a first launch on that stream": lambda: cu.add(parked, x, 1),
        "a first launch on another stream": _to_the_end(other, lambda: cu.add(other, y, 1)),
    }
    _expect_no_wait([parked], actions)
    expect_equal(x, 1, "the kernel behind the parked one")
    expect_equal(y, 1, "the kernel beside the parked one")


def parked_stream(target: Target) -> None:
    """Pools, events, launches and pinned copies work while a stream is parked."""
    index = target.index
    parked, other = cu.Stream(index), cu.Stream(index)
    x, host = cu.zeros(1024, np.int32, index), cu.pinned(1024, np.int32, index)
    cu.add(other, x, 1)
    with cu.capture(other) as graph:
        cu.add(other, x, 1)

    def allocate_and_free(stream: cu.Stream, nbytes: int) -> None:
        address = cu.create("cuMemAllocAsync", nbytes, stream.handle)
        cu.call("cuMemFreeAsync", address, stream.handle)

    def use_events() -> None:
        behind = parked.record(cu.Event(index, timing=False))
        beside = other.record(cu.Event(index, timing=False))
        poll(beside.query, 5 * PATIENCE, "an event never ended")
        behind.query()
        behind.destroy()

    on_other = functools.partial(_to_the_end, other)
    download = (host.ctypes.data, x.address, host.nbytes, other.handle)
    actions = {
        "a pool's first allocation and free": on_other(lambda: allocate_and_free(other, 1 << 20)),
        "an allocation that grows the pool": on_other(lambda: allocate_and_free(other, 64 << 20)),
        "an allocation and a free on that stream": lambda: allocate_and_free(parked, 1 << 20),
        "creating, recording, querying and destroying events": use_events,
        "a launch on another stream": on_other(lambda: cu.add(other, x, 1)),
        "a graph's first launch on another stream": on_other(graph.replay),
        "a pinned copy on another stream": on_other(lambda: cu.call("cuMemcpyAsync", *download)),
    }
    with cu.context(index):
        _expect_no_wait([parked], actions)
    expect_equal(host, 3, "the work beside the parked stream")


def four_parked(target: Target) -> None:
    """Four parked streams hold up none of four others."""
    parked, others = ([cu.Stream(target.index) for _ in range(4)] for _ in range(2))

    actions: dict[str, Action] = {
        f"a kernel on other stream {number}": _to_the_end(
            stream, functools.partial(cu.spin, stream, 0)
        )
        for number, stream in enumerate(others)
    }
    _expect_no_wait(parked, actions)


def user_objects(target: Target) -> None:
    """A graph's user object outlives its launches, and then goes."""
    stream, destroyed = cu.Stream(target.index), PosixSemaphore()
    words, captured = cu.pinned(2, np.uint64, target.index), ctypes.c_void_p()
    cu.spin(stream, 0)
    with cu.capture(stream) as graph, cu.context(target.index):
        status = ctypes.byref(ctypes.c_int())
        outputs = (status, None, ctypes.byref(captured), None, None)
        cu.call("cuStreamGetCaptureInfo_v2", stream.handle, *outputs)
        destructor = (destroyed.address, libc.sem_post)
        owned = cu.create("cuUserObjectCreate", *destructor, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        cu.call("cuGraphRetainUserObject", captured, owned, 1, CU_GRAPH_USER_OBJECT_MOVE)
        latch = cu.Latch(stream, PATIENCE, words=words)
    expect(not destroyed.wait_holding_the_gil(0.05), "it went before the executable graph")
    graph.replay()
    latch.wait_until_reached()
    graph.destroy()
    went = destroyed.wait_holding_the_gil(0.1)
    expect(latch.expired or not went, "it went while a launch was running")
    latch.release()
    stream.synchronize()
    expect(went or destroyed.wait_holding_the_gil(5 * PATIENCE), "it outlived its last launch")


def capture(target: Target) -> None:
    """Asking for a stream's context, and allocating in relaxed mode, leave a capture valid."""
    stream, x = cu.Stream(target.index), cu.zeros(8, np.int32, target.index)
    other = cu.Stream(target.index)
    cu.spin(stream, 0)

    def ask_for_the_context() -> None:
        found = ctypes.c_uint64()
        cu.call("cuStreamGetCtx", stream.handle, ctypes.byref(found))
        expect(found.value == cu.create("cuCtxGetCurrent"), "cuStreamGetCtx gave another context")

    def allocate(function: str, *arguments: int) -> None:
        with cu.capture_mode("relaxed"):
            cu.create(function, 1 << 20, *arguments)

    actions: dict[str, Action] = {
        "cuStreamGetCtx": ask_for_the_context,
        "cuMemAlloc": lambda: allocate("cuMemAlloc_v2"),
        "cuMemHostAlloc": lambda: allocate("cuMemHostAlloc", 0),
        "cuMemAllocAsync on another stream": lambda: allocate("cuMemAllocAsync", other.handle),
    }
    for name, action in actions.items():
        try:
            with cu.capture(stream) as graph, cu.context(target.index):
                action()
                cu.add(stream, x, 1)
        except cu.CudaError as error:
            raise AssertionError(f"{name} broke a capture: {error}") from error
        graph.replay()
    stream.synchronize()
    expect_equal(x, len(actions), "the replays")
