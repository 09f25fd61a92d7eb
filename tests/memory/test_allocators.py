"""Allocators: types and usages, the ways to allocate, statistics, and the two layers."""

import ctypes
import itertools
import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from hostline import BufferUsage, MemoryType
from support.call_tools import eventually, held
from support.samples import assert_same, noise, on

PINNED = MemoryType.HOST_LOCAL | MemoryType.DEVICE_VISIBLE


def fresh(device, *layers):
    return hl.driver(device.kind).create_default_device(layers)


def contents(buffer):
    return hl.asview(buffer).numpy().tobytes()


def marked(allocator, nbytes, mark, **flags):
    """A new buffer, full of `mark`. Its address is lent to nobody."""
    return allocator.allocate_buffer_copy(np.full(nbytes, mark, np.uint8), **flags).buffer


def test_default_memory_is_the_devices_own(device):
    assert device.allocator is device.allocator
    assert device.allocator.device is device
    for buffer in device.allocator.allocate_buffer(13), hl.Buffer(13, device):
        assert (buffer.nbytes, buffer.capacity, buffer.device) == (13, 13, device)
        assert MemoryType.DEVICE_LOCAL | MemoryType.DEVICE_VISIBLE in buffer.memory_type
        is_cpu = device.kind == "cpu"
        assert (MemoryType.HOST_VISIBLE in buffer.memory_type) == is_cpu
        assert buffer.usage == (BufferUsage.DEFAULT if is_cpu else BufferUsage.TRANSFER)
        assert buffer.view(13, "uint8").buffer is buffer
    buffer = device.allocator.allocate_buffer(0)
    assert hl.asview(buffer).buffer is buffer


@pytest.mark.parametrize("bits", range(1, 16))
def test_a_buffer_has_the_type_asked_for_or_is_refused(device, bits):
    wanted = MemoryType(bits)
    on_host = bool(wanted & (MemoryType.HOST_LOCAL | MemoryType.HOST_VISIBLE))
    if device.kind == "cuda" and on_host and MemoryType.DEVICE_LOCAL in wanted:
        with pytest.raises(ValueError, match="has no memory of type HOST_"):
            device.allocator.allocate_buffer(8, wanted)
        return
    buffer = marked(device.allocator, 8, 7, memory_type=wanted)
    assert wanted in buffer.memory_type
    assert (MemoryType.HOST_VISIBLE in buffer.memory_type) == (on_host or device.kind == "cpu")
    assert (buffer.device.kind == "cpu") == (BufferUsage.MAPPING in buffer.usage)
    assert contents(buffer) == b"\7" * 8


def test_host_memory_is_pinned_if_the_gpu_must_reach_it(cuda):
    assert "pinned" in repr(cuda.allocator.allocate_buffer(8, PINNED))
    assert "pinned" in repr(cuda.allocator.allocate_host_staging_buffer_copy(b"abc"))
    assert "pinned" not in repr(cuda.allocator.allocate_buffer(8, MemoryType.HOST_LOCAL))
    with pytest.raises(ValueError, match="the host cannot map the memory of cuda:0"):
        cuda.allocator.allocate_buffer(8, usage=BufferUsage.MAPPING)


@pytest.mark.parametrize(
    "transfer",
    [
        lambda view, _: hl.copy(view, np.empty(4, np.uint8)),
        lambda view, _: hl.copy(np.zeros(4, np.uint8), view),
        lambda view, stream: hl.copy(view, hl.empty(4, "uint8", stream.device), stream=stream),
        lambda view, _: hl.transpose(view),
        lambda view, _: view.buffer.fill_zero(),
        lambda view, stream: hl.call(print, view, stream=stream),
        lambda view, stream: hl.call(print, out=view, stream=stream),
        lambda view, stream: hl.notify(print, view, stream=stream),
        lambda view, stream: stream.device.allocator.allocate_buffer_copy(view),
    ],
)
def test_a_transfer_needs_its_usage(device, stream, transfer):
    view = device.allocator.allocate_buffer_copy(b"abcd", PINNED, BufferUsage.MAPPING)
    assert view.buffer.usage == BufferUsage.MAPPING
    with pytest.raises(ValueError, match="usage is MAPPING; allocate it with TRANSFER"):
        transfer(view, stream)
    stream.synchronize()
    assert bytes(view.map()) == b"abcd"


@pytest.mark.parametrize(
    "mapping",
    [
        lambda view: view.map(),
        lambda view: view.buffer.map(),
        lambda view: view.numpy(),
        lambda view: view.buffer.to_dlpack("uint8"),
        memoryview,
        np.asarray,
        np.from_dlpack,
    ],
)
def test_a_mapping_needs_its_usage(device, mapping):
    view = device.allocator.allocate_buffer_copy(b"abcd", PINNED, BufferUsage.TRANSFER)
    with pytest.raises(BufferError, match="usage is TRANSFER; allocate it with MAPPING"):
        mapping(view)
    copied = bytearray(4)
    hl.copy(view, copied)
    assert copied == b"abcd"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((-1,), ValueError, "nbytes is -1"),
        ((1.5,), TypeError, "nbytes must be an integer"),
        ((2**63,), ValueError, "overflows"),
        ((2**60,), MemoryError, "cannot allocate"),
        ((2**60, None, BufferUsage.SHARING), MemoryError, "cannot allocate"),
        ((8, BufferUsage.TRANSFER), TypeError, "memory_type must be a hostline.MemoryType"),
        ((8, None, "TRANSFER"), TypeError, "usage must be a hostline.BufferUsage"),
        ((8, 64), ValueError, "combine members of MemoryType"),
        ((8, MemoryType(0)), ValueError, "memory_type has no flag"),
        ((8, None, BufferUsage(0)), ValueError, "usage has no flag"),
    ],
)
def test_a_bad_request_is_refused_and_not_counted(device, arguments, error, message):
    allocator = fresh(device, "caching", "debug").allocator
    with pytest.raises(error, match=message):
        allocator.allocate_buffer(*arguments)
    assert set(allocator.statistics.values()) == {0}


@pytest.mark.parametrize("memory_type", [None, MemoryType.HOST_LOCAL, PINNED])
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_a_copy_is_dense_and_done_on_return(device, source, memory_type):
    values = noise((3, 5, 4), "bfloat16")
    strided = on(source, values)[::-1, :, ::2].transpose()
    view = device.allocator.allocate_buffer_copy(strided, memory_type)
    hl.copy(np.zeros(strided.shape, values.dtype), strided)
    assert view.strides == (30, 6, 2)
    assert_same(view, values[::-1, :, ::2].T)


def test_the_dtype_of_a_copy_reinterprets(device):
    values, copy = noise((3, 4), "uint16"), device.allocator.allocate_buffer_copy
    for name in "float16", "uint8", "int64":
        assert_same(copy(values, dtype=name), values.view(name))
    with pytest.raises(ValueError, match=r"the 6 bytes along the last axis of shape \(4, 3\)"):
        copy(values.T, dtype="float32")


@pytest.mark.parametrize("data", [b"", b"abc", np.arange(6.0).reshape(2, 3).T])
def test_a_staging_copy_is_host_memory_that_the_device_reaches(device, data):
    buffer = device.allocator.allocate_host_staging_buffer_copy(data)
    assert PINNED in buffer.memory_type
    assert bytes(buffer.map()) == memoryview(data).tobytes()


@pytest.mark.parametrize("layers", [(), ("caching",), ("debug", "caching")])
def test_statistics_count_every_way_to_allocate(device, layers):
    device = fresh(device, *layers)
    allocator = device.allocator
    live = [
        hl.empty(1, "uint8", device),
        hl.zeros(5, "float16", device),
        hl.Buffer(100, device),
        hl.Buffer(1000, device, shareable=True),
        allocator.allocate_buffer(10_000),
        hl.empty(20, "uint8", device, pinned=True),
        allocator.allocate_host_staging_buffer_copy(bytes(200)),
    ]
    del live[2]
    eventually(lambda: allocator.statistics["device_bytes_freed"] == 100)
    live.append(hl.Buffer(50, device))
    assert allocator.statistics == {
        "host_bytes_peak": 220,
        "host_bytes_allocated": 220,
        "host_bytes_freed": 0,
        "device_bytes_peak": 11_111,
        "device_bytes_allocated": 11_161,
        "device_bytes_freed": 100,
    }
    rows = [row.split() for row in allocator.formatted_statistics.splitlines()]
    assert rows[1:] == [
        ["HOST_LOCAL", "220", "220", "0", "220"],
        ["DEVICE_LOCAL", "11111", "11161", "100", "11061"],
    ]


def test_the_cache_reuses_a_block_for_a_similar_size(device):
    device = fresh(device, "caching")
    assert repr(device.allocator) == f"<hostline.Allocator of {device}, caching>"
    assert marked(device.allocator, 1000, 7).capacity == 1024
    device.synchronize()
    again = device.allocator.allocate_buffer(900)
    assert (again.nbytes, contents(again)) == (900, b"\7" * 900)
    with pytest.raises(ValueError, match="keep it inside the buffer"):
        again.view(901, "uint8")
    del again
    device.synchronize()
    assert contents(hl.Buffer(1024, device)) == bytes(1024)


@pytest.mark.standin
def test_the_cache_is_capped_and_trimmed(cuda):
    allocator = fresh(cuda, "caching:3000000").allocator
    allocator.trim()
    before, other = cu.standin.live()["device_bytes"], cuda.allocator

    def kept():
        other.trim()
        return cu.standin.live()["device_bytes"] - before

    buffers = [allocator.allocate_buffer(1 << 20) for _ in range(5)]
    del buffers
    assert kept() == 2 << 20
    calls = cu.standin.calls()
    allocator.allocate_buffer(1 << 20)
    assert cu.standin.calls() == calls
    assert allocator.allocate_buffer(3_000_001).capacity == 3_000_001
    assert kept() == 2 << 20
    allocator.allocate_buffer(2 << 20)
    assert kept() == 2 << 20
    calls = cu.standin.calls("cuMemAlloc")
    allocator.allocate_buffer(2 << 20)
    assert cu.standin.calls("cuMemAlloc") == calls
    allocator.trim()
    assert cu.standin.live()["device_bytes"] == before


@pytest.mark.standin
@pytest.mark.parametrize("lent", [False, True])
def test_the_cache_gives_way_when_memory_is_short(cuda, lent):
    allocator = fresh(cuda, "caching").allocator
    allocator.trim()
    with cu.standin.limit_memory(cu.standin.live()["device_bytes"] + (4 << 20)):
        buffer = allocator.allocate_buffer(4 << 20)
        assert not lent or buffer.address
        del buffer
        assert allocator.allocate_buffer(3 << 20).nbytes == 3 << 20


def test_the_cache_keeps_what_queued_work_uses(device):
    device = fresh(device, "caching")
    stream, result = device.create_stream(), hl.zeros(512, "uint8", device)
    source = marked(device.allocator, 512, 7)
    with held(stream):
        hl.copy(source, result, stream=stream)
        del source
        others = [hl.Buffer(512, device) for _ in range(3)]
    stream.synchronize()
    assert contents(result) == b"\7" * 512
    assert all(contents(other) == bytes(512) for other in others)


@pytest.mark.parametrize(
    ("pinned", "lend"),
    [
        (False, lambda view: view.address),
        (False, lambda view: view.buffer.address),
        (False, lambda view: view.__cuda_array_interface__["data"][0]),
        (False, lambda view: hl.asview(view.__dlpack__()).address),
        (False, lambda view: hl.asview(view.buffer.to_dlpack("int32")).address),
        (True, lambda view: view.numpy().ctypes.data),
        (True, lambda view: np.frombuffer(view).ctypes.data),
    ],
)
def test_the_cache_keeps_what_another_librarys_work_uses(cuda, pinned, lend):
    device, stream = fresh(cuda, "caching"), cu.Stream()
    address = lend(view := hl.zeros(64, "int32", device, pinned))
    with cu.Latch(stream):
        with cu.context():
            cu.call("cuMemsetD8Async", address, 7, 256, stream.handle)
        del view
        time.sleep(0.05)  # Time for a release that is too early.
        others = [hl.zeros(64, "int32", device, pinned) for _ in range(3)]
    stream.synchronize()
    assert not any(other.numpy().any() for other in others)
    cuda.allocator.trim()
    assert hl.empty(64, "int32", device, pinned).address == address


def test_a_capture_survives_allocations_and_releases(cuda):
    device, stream, total = fresh(cuda, "caching", "debug"), cu.Stream(), cu.zeros(1)
    with cu.capture(stream) as graph:
        assert hl.Buffer(64, device).address and hl.Buffer(64, device, shareable=True).address
        device.allocator.trim()
        cu.add(stream, total, 1)
    graph.replay()
    assert total.numpy() == [1]


def test_threads_never_share_a_cached_block():
    allocator, wrong = fresh(hl.device("cpu"), "caching:8192").allocator, []

    def work(mark):
        for nbytes in itertools.islice(itertools.cycle([100, 1000, 3000]), 300):
            if contents(marked(allocator, nbytes, mark)) != bytes([mark]) * nbytes:
                wrong.append(mark)

    threads = [threading.Thread(target=work, args=(mark,)) for mark in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    statistics = allocator.statistics
    assert not wrong
    assert statistics["device_bytes_freed"] == statistics["device_bytes_allocated"] == 1_640_000


@pytest.mark.parametrize("layers", [("debug",), ("caching", "debug")])
@pytest.mark.parametrize("pinned", [False, True])
def test_the_debug_layer_poisons_what_is_not_zeroed(device, layers, pinned):
    device = fresh(device, *layers)
    for _ in range(2):
        view = hl.empty(37, "uint8", device, pinned)
        assert (contents(view), view.address % 64) == (b"\xcd" * 37, 0)
        assert contents(hl.zeros(37, "uint8", device, pinned)) == bytes(37)
        hl.copy(bytes(37), view)
    del view
    device.allocator.trim()


def test_the_debug_layer_poisons_freed_memory():
    allocator = fresh(hl.device("cpu"), "caching", "debug").allocator
    address = marked(allocator, 16, 7).address
    assert ctypes.string_at(address, 16) == b"\xdd" * 16


@pytest.mark.parametrize("offset", [-256, -1, 37, 292])
def test_the_debug_layer_reports_an_overrun(device, offset, capfd):
    allocator = fresh(device, "debug").allocator
    buffer = allocator.allocate_buffer(37)
    if device.kind == "cpu":
        ctypes.memset(buffer.address + offset, 0, 1)
    else:
        with cu.context():
            cu.call("cuMemsetD8Async", buffer.address + offset, 0, 1, None)
    del buffer
    message = f"was overwritten at offset {offset};"
    with pytest.raises(hl.Error, match=f"the guard of the buffer of 37 bytes at .* {message}"):
        allocator.trim()
    assert message in capfd.readouterr().err
    allocator.trim()


def test_a_callback_cannot_wait_for_a_trim(cuda):
    with pytest.raises(hl.CallbackError, match="trim"):
        hl.call(cuda.allocator.trim, stream=cuda.create_stream()).result()
