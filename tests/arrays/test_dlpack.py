"""DLPack and `__cuda_array_interface__`: ownership, keywords and the order of streams."""

import ctypes as c
from types import SimpleNamespace

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.capsules import (
    Deleter,
    Handmade,
    Legacy,
    Versioned,
    capsule_pointer,
    longs,
    new_capsule,
)
from support.samples import assert_same, noise, on


@pytest.mark.parametrize("kind", [Legacy, Versioned])
def test_a_capsule_is_consumed_and_deleted_once(kind):
    made = Handmade(kind, byte_offset=20, shape=longs(3), strides=longs(-2))
    view = hl.asview(made.capsule)[:]
    assert view.numpy().tolist() == [5, 3, 1]
    with pytest.raises(ValueError, match="consumed already"):
        hl.asview(made.capsule)
    assert made.deleted == []
    del view
    assert made.deleted == [c.addressof(made.tensor)]


def test_a_tensor_needs_no_deleter():
    made = Handmade(Legacy, deleter=Deleter())
    assert_same(made.capsule, made.values)


def test_a_deleter_does_not_disturb_an_exception():
    made = Handmade(Legacy)
    with pytest.raises(ZeroDivisionError):
        [hl.asview(made.capsule), 1 / 0]
    assert len(made.deleted) == 1


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"major": 2}, BufferError, "DLPack 2.0"),
        ({"device_type": 10}, BufferError, r"device \(10, 0\)"),
        ({"lanes": 4}, TypeError, "4 lanes"),
        ({"ndim": -1}, ValueError, "rank -1"),
        ({"ndim": 65}, ValueError, "rank 65"),
        ({"shape": None}, ValueError, "needs a shape"),
        ({"shape": longs(-6)}, ValueError, "negative"),
        ({"strides": longs(2**62)}, ValueError, "overflow"),
    ],
)
def test_a_rejected_tensor_stays_in_its_capsule(fields, error, message):
    made = Handmade(Versioned, **fields)
    with pytest.raises(error, match=message):
        hl.asview(made.capsule)
    assert capsule_pointer(made.capsule, Versioned.name) == c.addressof(made.tensor)
    assert made.deleted == []


def test_a_negative_stride_that_was_divided_as_unsigned_is_understood():
    made = Handmade(Versioned, byte_offset=20, strides=longs((2**64 - 4) // 4))
    assert hl.asview(made.capsule).numpy().tolist() == [5, 4, 3, 2, 1, 0]


def test_a_tensor_without_memory_is_refused():
    made = Handmade(Legacy, data=None, byte_offset=64)
    with pytest.raises(ValueError, match="address 0x0"):
        hl.asview(made.capsule)
    assert len(made.deleted) == 1


def test_what_is_not_an_array_is_refused():
    for value in ([1, 2], 3, "text", np.ndarray, object()):
        with pytest.raises(TypeError, match="asview: array must be an array"):
            hl.asview(value)
    with pytest.raises(TypeError, match="dltensor"):
        hl.asview(new_capsule(8, b"other", None))


def test_an_exporters_own_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        hl.asview(SimpleNamespace(__dlpack__=lambda **_: 1 / 0))


def test_an_exporter_need_not_know_of_versions():
    values = np.arange(3)
    assert_same(SimpleNamespace(__dlpack__=lambda stream=None: values.__dlpack__()), values)


@pytest.mark.parametrize("max_version", [None, (0, 8), (1, 0), (2, 0)])
@pytest.mark.parametrize("consumed", [False, True])
def test_an_export_keeps_its_memory_until_the_last_holder_goes(max_version, consumed):
    made = Handmade(Legacy)
    holder = hl.asview(made.capsule).__dlpack__(max_version=max_version)
    assert ("versioned" in repr(holder)) == (max_version in [(1, 0), (2, 0)])
    if consumed:
        holder = hl.asview(holder)
    assert made.deleted == []
    del holder
    assert len(made.deleted) == 1


def test_an_export_has_strides_flags_and_no_offset(device):
    view = on(device, noise((4, 6), "int16"))[1:, ::-2]
    for copy, flags, strides in [(None, 0, [6, -2]), (False, 0, [6, -2]), (True, 2, [3, 1])]:
        capsule = view.__dlpack__(max_version=(1, 3), copy=copy)
        tensor = Versioned.from_address(capsule_pointer(capsule, Versioned.name))
        assert (tensor.major, tensor.flags, tensor.byte_offset) == (1, flags, 0)
        assert (tensor.device_type, tensor.device_id) == view.__dlpack_device__()
        assert (tensor.strides[:2], tensor.data == view.address) == (strides, not copy)
        assert_same(capsule, view.numpy())


def test_dl_device_moves_an_array(cuda):
    values = noise((3, 2), "float32")
    for view, target in [(on(cuda, values), (1, 0)), (hl.asview(values), (2, 0))]:
        moved = hl.asview(view.__dlpack__(dl_device=target))
        assert moved.__dlpack_device__() == target
        assert_same(moved, values)
        with pytest.raises(BufferError, match="without a copy"):
            view.__dlpack__(dl_device=target, copy=False)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"stream": 0}, ValueError),
        ({"stream": -2}, ValueError),
        ({"stream": 12345}, ValueError),
        ({"stream": "1"}, TypeError),
        ({"max_version": 1}, TypeError),
        ({"dl_device": (10, 0)}, BufferError),
        ({"dl_device": "cpu"}, TypeError),
    ],
)
def test_bad_keywords_are_refused(device, keywords, error):
    with pytest.raises(error, match="__dlpack__"):
        hl.zeros(2, "uint8", device).__dlpack__(**keywords)


def test_strides_between_elements_need_a_copy():
    view = on("cpu", np.arange(8, dtype=np.uint8)).buffer.view(2, "uint16", strides=3)
    with pytest.raises(BufferError, match="strides in elements"):
        view.__dlpack__()
    assert hl.asview(view.__dlpack__(copy=True)).numpy().tolist() == [0x100, 0x403]


def test_exit_with_imports_exports_and_deleters_in_flight(run_script):
    def child():
        import sys
        import threading
        import time
        import weakref

        from support.capsules import take

        def taken(view):
            tensor = take(view.__dlpack__(), Legacy)
            return tensor.deleter, c.c_void_p(c.addressof(tensor))

        libc, values, thread = c.CDLL(None), np.ones(3), c.c_ulong()
        alive = weakref.ref(values)
        libc.pthread_create(c.byref(thread), None, *taken(hl.asview(values)))
        del values
        libc.pthread_join(thread, None)
        while alive() is not None:
            time.sleep(0.005)

        # This deleter runs after the interpreter has gone.
        getattr(libc, "__cxa_atexit")(*taken(hl.asview(np.ones(3))), None)
        imported, gpu = hl.asview(np.ones(3)), hl.zeros(3, "int8", "cuda")
        _exported, _capsules = np.from_dlpack(imported), [imported.__dlpack__(), gpu.__dlpack__()]

        def busy():
            big = np.ones((512, 512))
            while True:
                hl.transpose(big)

        class Sleepy:
            def __dlpack__(self, **keywords):
                while True:
                    time.sleep(0.001)

            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        threading.Thread(target=busy, daemon=True).start()
        threading.Thread(target=hl.asview, args=(Sleepy(),), daemon=True).start()
        # The threads above wake while this module is being torn down.
        sys.modules["late"] = Sleepy()
        time.sleep(0.02)

    run_script(child)


@pytest.fixture
def pending(cuda):
    """A GPU's view, whose ones a held stream has still to write; and the latch that holds it."""
    view, ones = hl.zeros(4, "int32", cuda), on(cuda, np.ones(4, np.int32))
    stream = cuda.create_stream()
    with cu.Latch(stream) as latch:
        hl.copy(ones, view, stream=stream)
        yield SimpleNamespace(view=view, stream=stream, latch=latch)
    cuda.synchronize()


def assert_reads_after(pending, source, reader):
    result = hl.zeros(4, "int32", pinned=True)
    hl.copy(source, result, stream=reader)
    with pytest.raises(TimeoutError):
        hl.as_stream(reader).synchronize(timeout=0.05)
    pending.latch.release()
    hl.as_stream(reader).synchronize()
    assert result.numpy().tolist() == [1] * 4


def test_an_export_orders_its_consumer_after_queued_writes(pending):
    reader = cu.Stream()
    assert_reads_after(pending, pending.view[:].__dlpack__(stream=reader.handle), reader)


def test_minus_one_orders_nothing(pending, cuda):
    assert hl.asview(pending.view.__dlpack__(stream=-1)).numpy().tolist() == [0] * 4


def test_the_cuda_interface_names_a_stream_that_follows_queued_writes(pending):
    exporter = SimpleNamespace(__cuda_array_interface__=pending.view.__cuda_array_interface__)
    assert_reads_after(pending, exporter, cu.Stream())


def test_an_import_waits_for_the_stream_in_the_cuda_interface(pending):
    interface = {"shape": (4,), "typestr": "<i4", "data": (pending.view.address, False)}
    interface |= {"version": 3, "stream": pending.stream.__cuda_stream__()[1]}
    assert_reads_after(pending, SimpleNamespace(__cuda_array_interface__=interface), cu.Stream())


def test_an_import_tells_a_dlpack_exporter_its_stream(pending):
    view = pending.view
    exporter = SimpleNamespace(__dlpack__=view.__dlpack__, __dlpack_device__=view.__dlpack_device__)
    assert_reads_after(pending, exporter, cu.Stream())


def test_a_producer_outside_a_capture_does_not_break_it(cuda):
    source, result = cu.upload(np.arange(4)), hl.zeros(4, "int64", cuda)
    producer, stream = cu.Stream(), cu.Stream()
    for source.stream in (cu.Stream(handle=1), producer):
        with cu.capture(stream) as graph:
            hl.copy(source, result, stream=stream)
        graph.replay()
    stream.synchronize()
    assert_same(result, np.arange(4))


def test_the_cuda_interface_in_both_directions(cuda):
    values = noise((4, 6), "float16")
    foreign = cu.upload(values).view(lambda array: array.T[::-2])
    foreign.readonly = True
    view = hl.asview(foreign)
    assert (view.device, view.readonly) == (cuda, True)
    assert_same(view, values.T[::-2])
    for key in ("shape", "strides", "typestr", "data"):
        assert view.__cuda_array_interface__[key] == foreign.__cuda_array_interface__[key]
    assert hl.empty(2, "bfloat16", cuda).__cuda_array_interface__["typestr"] == "<V2"
    assert not hasattr(hl.asview(values), "__cuda_array_interface__")


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        ({"stream": 0}, ValueError, "ambiguous"),
        ({"mask": object()}, BufferError, "mask"),
        ({"typestr": ">f4"}, TypeError, "byte order"),
        ({"data": (4096, False)}, ValueError, "0x1000 is not CUDA memory"),
        ({"data": None}, TypeError, "address, read_only"),
        ({"strides": (4, 4)}, ValueError, "differ in length"),
    ],
)
def test_a_bad_cuda_interface_is_refused(entries, error, message):
    array = cu.zeros(4)
    with pytest.raises(error, match=message):
        hl.asview(
            SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | entries)
        )
