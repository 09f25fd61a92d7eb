"""Shareable buffers, between real processes."""

import copy
import gc
import multiprocessing
import os
import pickle
import struct
import time
from pathlib import Path

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import eventually
from support.samples import ALL_TYPES, assert_same, noise

MULTICAST_SUPPORTED = 132

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def shared(data, device, **options):
    buffer = hl.Buffer(len(data), device, shareable=True, **options)
    hl.copy(data, buffer)
    return buffer


def read(buffer):
    return hl.asview(buffer).numpy().tobytes()


def assert_stale(handle):
    with pytest.raises(ValueError, match="the handle is stale"):
        hl.Buffer.open(handle)


def has_socket(handle):
    return f"hostline-buffer-{handle[8:24][::-1].hex()}" in Path("/proc/net/unix").read_text()


def traces():
    """This process's descriptors and mappings of shared memory."""
    gc.collect()
    hl.device("cuda").allocator.trim()
    return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("memfd:")


@pytest.mark.parametrize("nbytes", [0, 1, 5000])
def test_a_shareable_buffer_is_zeroed_and_rounded(device, nbytes):
    buffer = hl.Buffer(nbytes, device, shareable=True)
    unit = os.sysconf("SC_PAGESIZE") if device.kind == "cpu" else 2 << 20
    assert buffer.capacity == max(-(-nbytes // unit), 1) * unit
    assert (buffer.nbytes, buffer.address % unit, read(buffer)) == (nbytes, 0, bytes(nbytes))
    assert hl.BufferUsage.SHARING in buffer.usage
    assert repr(buffer).endswith(", shareable>")
    assert hl.Buffer.open(bytearray(buffer.export())) is buffer


@pytest.mark.parametrize("pinned", [False, True])
def test_writes_show_in_both_processes(device, peers, pinned):
    buffer, peer = shared(b"abcde", device, pinned=pinned), peers()
    peer(f"b = hl.Buffer.open({buffer.export()}) then None")
    described = peer("b.nbytes, b.capacity, b.device.uri, int(b.usage), read(b)")
    assert described == (5, buffer.capacity, buffer.device.uri, buffer.usage, b"abcde")
    peer("hl.copy(b'12345', b)")
    assert read(buffer) == b"12345"
    hl.copy(b"vwxyz", buffer)
    assert peer("read(b)") == b"vwxyz"
    assert peer("b.export()") == buffer.export()


@pytest.mark.parametrize("ending", ["drops it", "exits", "is killed"])
def test_the_memory_and_its_handle_last_until_the_last_holder_goes(device, peers, ending):
    exporter, holder = peers(), peers()
    exporter(f"hl.copy(b'abc', b := hl.Buffer(3, '{device}', shareable=True))")
    handle = exporter("b.export()")
    assert holder(f"read(b := hl.Buffer.open({handle}))") == b"abc"
    if ending == "drops it":
        exporter("b.device.synchronize(); del b then None")
    elif ending == "exits":
        print("sys.exit(0)", file=exporter.process.stdin, flush=True)
        assert exporter.process.wait(60) == 0
    else:
        exporter.process.kill()
        exporter.process.wait(60)
    last = hl.Buffer.open(handle)
    holder.process.kill()
    holder.process.wait(60)
    assert read(last) == b"abc"
    device.synchronize()
    del last
    assert_stale(handle)


def test_a_crash_leaves_nothing(device, peers):
    exporter = peers()
    handle = exporter(f"(b := hl.Buffer(1 << 20, '{device}', shareable=True)).export()")
    assert has_socket(handle)
    exporter.process.kill()
    exporter.process.wait(60)
    assert not has_socket(handle)
    assert_stale(handle)


def test_dropped_buffers_leave_no_descriptors_or_mappings(device, peers):
    peer = peers()
    theirs = peer(f"(b := hl.Buffer(8, '{device}', shareable=True)).export()")
    hl.Buffer.open(theirs)
    before = traces()
    for pinned in False, True:
        buffer = shared(b"abc", device, pinned=pinned)
        assert peer(f"read(hl.Buffer.open({buffer.export()}))") == b"abc"
        hl.Buffer.open(theirs, "cuda")
    del buffer
    assert traces() == before


def test_pickling_shares_buffers_and_views(device, peers):
    values, peer = noise((4, 6), "bfloat16"), peers()
    buffer = shared(values.tobytes(), device)
    view = buffer.view((4, 6), "bfloat16")[::-1, 1::2]
    peer(f"pair = pickle.loads(bytes.fromhex('{pickle.dumps((buffer, view)).hex()}')) then None")
    assert peer("pair[1].buffer is pair[0], read(pair[1])") == (True, values[::-1, 1::2].tobytes())
    peer("hl.copy(np.zeros((4, 3), pair[1].dtype), pair[1])")
    values[:, 1::2] = 0
    assert_same(buffer.view((4, 6), "bfloat16"), values)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_torch_takes_a_shareable_buffer_with_every_type(where):
    torch = pytest.importorskip("torch")
    bits = noise((32,), "uint8") & 1
    buffer = shared(bits, where)
    for name in [*ALL_TYPES, "complex32", "float4_e2m1fn_x2"]:
        if dtype := getattr(torch, name, None):
            tensor = torch.from_dlpack(buffer.to_dlpack(f"torch.{name}"))
            assert (tensor.dtype, tensor.data_ptr()) == (dtype, buffer.address)
            assert tensor.view(torch.uint8).tolist() == bits.tolist()


def test_multiprocessing_keeps_a_buffer_that_is_on_its_way(device):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        buffer = pool.apply_async(hl.Buffer, (3, device.uri, False, True)).get(60)
        hl.copy(b"abc", buffer)
        view = buffer.view(2, "uint8", offset=1)
        pool.apply_async(assert_same, (view, np.frombuffer(b"bc", np.uint8))).get(60)
    del view
    sender, receiver = multiprocessing.Pipe()
    handle = buffer.export()
    sender.send(buffer)
    device.synchronize()
    del buffer
    assert read(receiver.recv()) == b"abc"
    device.synchronize()
    eventually(lambda: not has_socket(handle))


def test_after_a_fork(run_script):
    def child():

        def work(pipe):
            kept.map()[0] = 1
            pinned.map()[0] = 2
            hl.Buffer.open(kept_handle).map()[1] = 3
            with pytest.raises(hl.DeviceError, match="forked child"):
                on_gpu.export()
            hl.empty(8, "uint8", caching).map()[0] = 0
            pipe.send((dropped.export(), hl.Buffer(7, shareable=True)))
            pipe.recv()

        caching = hl.driver("cpu").create_default_device(["caching"])
        hl.empty(8, "uint8", caching)
        kept, dropped = hl.Buffer(2, "cpu", shareable=True), hl.Buffer(5, "cpu", shareable=True)
        pinned = hl.Buffer(1, "cuda", pinned=True, shareable=True)
        on_gpu = hl.Buffer(1, "cuda", shareable=True)
        kept_handle, dropped_handle, _ = kept.export(), dropped.export(), on_gpu.export()
        here, there = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=work, args=(there,), daemon=True)
        child.start()
        there.close()
        renamed, made = here.recv()
        assert (bytes(kept), bytes(pinned), made.nbytes) == (b"\1\3", b"\2", 7)
        dropped = None
        with pytest.raises(ValueError, match="stale"):
            hl.Buffer.open(dropped_handle)
        assert hl.Buffer.open(renamed).nbytes == 5
        here.send(None)
        child.join()
        assert child.exitcode == 0

    run_script(child)


@needs_root
def test_another_user_is_refused(peers):
    buffer, peer = shared(b"abc", "cpu"), peers()
    peer("hl.Buffer(1, 'cpu', shareable=True) then os.seteuid(65534)")
    assert "belongs to another user" in peer(f"hl.Buffer.open({buffer.export()})")
    with pytest.raises(ValueError, match="belongs to another user"):
        hl.Buffer.open(peer("(b := hl.Buffer(1, 'cpu', shareable=True)).export()"))


@needs_root
def test_a_holder_checks_the_user_too(peers):
    peer = peers()
    handle = peer("(b := hl.Buffer(1, 'cpu', shareable=True)).export()")
    peer("os.seteuid(65534)")
    with pytest.raises(ValueError, match="hold the handle refuse this one"):
        hl.Buffer.open(handle)


def test_a_bad_handle_is_refused(device):
    buffer = shared(b"abc", device)
    handle = buffer.export()
    for length in range(len(handle)):
        with pytest.raises(ValueError, match=f"has {length} bytes instead of 40"):
            hl.Buffer.open(handle[:length])
    assert_stale(handle[:8] + bytes([handle[8] ^ 1]) + handle[9:])
    for bad, error, message in [
        (handle + b"\n", ValueError, "truncated or padded"),
        (bytes(40), ValueError, "not a buffer's handle"),
        (handle[:7] + b"\x09" + handle[8:], ValueError, "has format 9"),
        (handle.hex(), TypeError, "handle must be the bytes"),
        (40, TypeError, "handle must be the bytes"),
    ]:
        with pytest.raises(error, match=message):
            hl.Buffer.open(bad)
    assert read(hl.Buffer.open(handle)) == b"abc"


def test_only_a_shareable_buffer_leaves_its_process(device):
    private = hl.Buffer(8, device)
    with pytest.raises(BufferError, match="allocate it with shareable=True"):
        private.export()
    for array in private, hl.asview(private):
        with pytest.raises(TypeError, match="is not shareable"):
            pickle.dumps(array)
    with pytest.raises(TypeError, match="cannot be deep-copied"):
        copy.deepcopy(shared(b"abc", device))


def test_usage_travels_with_a_buffer(device, peers):
    buffer = device.allocator.allocate_buffer(8, usage=hl.BufferUsage.SHARING)
    answer = peers()(f"hl.Buffer.open({buffer.export()}).fill_zero()")
    assert "usage is SHARING; allocate it with TRANSFER" in answer


def test_the_device_of_an_opened_buffer(cuda):
    on_host, on_gpu = shared(b"abc", "cpu"), shared(b"abc", cuda)
    pinned = hl.Buffer.open(on_host.export(), cuda)
    assert (pinned.device.kind, read(pinned), "pinned" in repr(pinned)) == ("cpu", b"abc", True)
    with pytest.raises(ValueError, match="a GPU's memory, which cpu cannot map"):
        hl.Buffer.open(on_gpu.export(), "cpu")


def test_running_out_of_descriptors_is_an_error_that_passes(peers):
    buffer, peer = shared(b"abc", "cpu"), peers()
    peer("hl.Buffer(1, 'cpu', shareable=True); kept = [] then None")
    peer("resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))")
    answer = peer("[kept.append(hl.Buffer(1, 'cpu', shareable=True)) for _ in range(40)]")
    assert answer.startswith("MemoryError") and "ulimit -n" in answer
    answers = []
    for _ in range(8):
        answers.append(peer(f"read(hl.Buffer.open({buffer.export()}))"))
        peer("kept.pop().nbytes")
    assert "ulimit -n" in answers[0] and answers[-1] == b"abc"
    assert all(answer == b"abc" or "ulimit -n" in answer for answer in answers)


def test_unmapping_waits_for_another_librarys_work(cuda):
    stream, buffer = cu.Stream(), hl.Buffer(64, cuda, shareable=True)
    with cu.Latch(stream):
        with cu.context():
            cu.call("cuMemsetD8Async", buffer.address, 7, 64, stream.handle)
        del buffer
        time.sleep(0.1)  # Time for a release that is too early.
    stream.synchronize()


@pytest.fixture
def multicast(cuda):
    if not cu.standin.active:
        yield hl.is_nvls_supported() or pytest.skip("needs a GPU with multicast")
        return
    assert hl.is_nvls_supported() is False
    with cu.standin.set_attribute(MULTICAST_SUPPORTED, 1):
        yield


@pytest.mark.parametrize("nbytes", [1, (4 << 20) + 1])
def test_a_shareable_buffer_can_be_bound_to_a_multicast_object(cuda, multicast, nbytes):
    """cuMulticastBindMem wants a multiple of the minimum granularity."""
    if not cu.has_call("cuMulticastGetGranularity"):
        pytest.skip("needs CUDA 12.1")
    assert hl.is_nvls_supported() is True
    buffer = hl.Buffer(nbytes, cuda, shareable=True)
    team = struct.pack("IQQQ", 2, buffer.capacity, 1, 0)
    granularity = cu.create("cuMulticastGetGranularity", team, 0)
    assert buffer.capacity == nbytes + -nbytes % max(granularity, 2 << 20)


@pytest.mark.standin
@pytest.mark.parametrize(
    "function",
    [
        "cuMemCreate",
        "cuMemExportToShareableHandle",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
    ],
)
def test_a_failed_allocation_leaves_nothing(cuda, function):
    before = traces(), cu.standin.live()
    with cu.standin.fail(function), pytest.raises(hl.DeviceError, match=function):
        hl.Buffer(8, cuda, shareable=True)
    assert (traces(), cu.standin.live()) == before
