"""What the runtime assumes about the driver, tested without the runtime.

A stream is parked by a kernel that waits for the host. A driver call that waits for that stream
returns only when the kernel gives up, which is how it is found.
"""

import ctypes
import functools
import mmap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
CU_MEM_ALLOCATION_TYPE_PINNED = CU_MEM_LOCATION_TYPE_DEVICE = 1
CU_MEMPOOL_ATTR_RESERVED = 5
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


def _new_pool(index: int) -> int:
    """A memory pool like the runtime's own. CUmemPoolProps has 22 words."""
    properties = [CU_MEM_ALLOCATION_TYPE_PINNED, 0, CU_MEM_LOCATION_TYPE_DEVICE, index, *[0] * 18]
    with cu.context(index):
        return cu.create("cuMemPoolCreate", np.array(properties, np.int32).tobytes())


def _allocate_and_free(pool: int, stream: cu.Stream, nbytes: int) -> None:
    address = cu.create("cuMemAllocFromPoolAsync", nbytes, pool, stream.handle)
    cu.call("cuMemFreeAsync", address, stream.handle)


def _trim(pool: int, stream: cu.Stream) -> None:
    stream.synchronize()
    cu.call("cuMemPoolTrimTo", pool, 0)
    reserved = ctypes.c_uint64()
    cu.call("cuMemPoolGetAttribute", pool, CU_MEMPOOL_ATTR_RESERVED, ctypes.byref(reserved))
    expect(reserved.value == 0, f"a trimmed pool has kept {reserved.value} bytes")


def parked_stream(target: Target) -> None:
    """Pools, events, new streams and graphs, launches and pinned copies pass a parked stream."""
    index = target.index
    parked, other = cu.Stream(index), cu.Stream(index)
    x, host = cu.zeros(1024, np.int32, index), cu.pinned(1024, np.int32, index)
    cu.add(other, x, 1)
    with cu.capture(other) as graph:
        cu.add(other, x, 1)

    pool = _new_pool(index)
    allocate_and_free = functools.partial(_allocate_and_free, pool)

    def use_events() -> None:
        behind = parked.record(cu.Event(index, timing=False))
        beside = other.record(cu.Event(index, timing=False))
        poll(beside.query, 5 * PATIENCE, "an event never ended")
        behind.query()
        behind.destroy()

    def new_graph() -> None:
        with cu.capture(other) as unused:
            cu.add(other, x, 1)
        unused.destroy()

    on_other = functools.partial(_to_the_end, other)
    download = (host.ctypes.data, x.address, host.nbytes, other.handle)
    actions = {
        "a pool's first allocation and free": on_other(lambda: allocate_and_free(other, 1 << 20)),
        "an allocation that grows the pool": on_other(lambda: allocate_and_free(other, 64 << 20)),
        "giving a pool's memory back": lambda: _trim(pool, other),
        "allocating pinned memory": lambda: cu.create("cuMemHostAlloc", 4 << 20, 0),
        "creating, recording, querying and destroying events": use_events,
        "creating and destroying streams": lambda: len([cu.Stream(index) for _ in range(40)]),
        "capturing, instantiating and destroying a graph": new_graph,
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


def free_waits(target: Target) -> None:
    """Freeing a small block waits for every stream, and spares a capture.

    That wait is how the runtime learns that other libraries are done with memory that it lent.
    """
    parked, captured = cu.Stream(target.index), cu.Stream(target.index)
    words = cu.pinned(2, np.uint64, target.index)
    cu.spin(parked, 0)
    with cu.context(target.index):
        # The neighbour keeps the driver from giving the block's whole page back.
        block, neighbour = (cu.create("cuMemAlloc_v2", 1) for _ in range(2))

    def free_as_the_runtime_does() -> None:
        with cu.context(target.index), cu.capture_mode("relaxed"):
            cu.call("cuMemFree_v2", block)

    latch = cu.Latch(parked, PATIENCE / 4, words=words)
    with ThreadPoolExecutor(1) as other_thread, cu.capture(captured):
        other_thread.submit(free_as_the_runtime_does).result()
        has_waited = latch.expired
        cu.spin(captured, 0)
    latch.release()
    _finish(parked)
    with cu.context(target.index):
        cu.call("cuMemFree_v2", neighbour)
    expect(
        has_waited,
        "cuMemFree returned while another stream was busy; with this driver, synchronize the GPU "
        "before you drop hostline's memory that another library has used",
    )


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
    """Asking for a stream's context, and the allocators' work in relaxed mode, spare a capture."""
    stream, x = cu.Stream(target.index), cu.zeros(8, np.int32, target.index)
    other = cu.Stream(target.index)
    cu.spin(stream, 0)

    def ask_for_the_context() -> None:
        found = ctypes.c_uint64()
        cu.call("cuStreamGetCtx", stream.handle, ctypes.byref(found))
        expect(found.value == cu.create("cuCtxGetCurrent"), "cuStreamGetCtx gave another context")

    def use_a_pool() -> None:
        pool = _new_pool(target.index)
        _allocate_and_free(pool, other, 1 << 20)
        _finish(other)
        _trim(pool, other)

    def mark_the_legacy_stream() -> None:
        event = cu.Stream(target.index, handle=1).record()
        poll(event.query, 5 * PATIENCE, "an event never ended")

    def relaxed(action: Action) -> None:
        with cu.capture_mode("relaxed"):
            action()

    in_relaxed_mode: dict[str, Action] = {
        "cuMemHostAlloc": lambda: cu.create("cuMemHostAlloc", 1 << 20, 0),
        "making, using and trimming a pool": use_a_pool,
        "an event on the legacy stream": mark_the_legacy_stream,
    }
    actions: dict[str, Action] = {"cuStreamGetCtx": ask_for_the_context}
    actions |= {name: functools.partial(relaxed, it) for name, it in in_relaxed_mode.items()}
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
