"""Traces, read as the Trace Event Format describes them, and captures by Nsight."""

import threading

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, explode, held, put
from support.traces import Trace


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace é.json"


@pytest.mark.parametrize("mode", ["device", "queue"])
def test_each_stream_has_a_track(device, path, mode):
    streams = [device.create_stream() for _ in "ab"]
    x, y = put(np.ones(100, np.int32), device), put(np.zeros(100, np.int32), device)
    with device.profile(path, mode):
        for stream, count in zip(streams, (100, 10), strict=True):
            hl.copy(x[:count], y[:count], stream=stream)
            hl.copy(x[:count], y[:count], stream=stream)
    hl.copy(x, y)
    trace = Trace(path)
    tracks = {(span["track"], span["args"]["bytes"]) for span in trace.of("copy")}
    assert len(trace.spans) == 4
    assert len(tracks) == len(dict(tracks)) == 2
    assert (trace.about["mode"], trace.about["device"]) == (mode, device.uri)


def test_ctrl_c_ends_a_profile_without_waiting_for_its_work(device, stream, path):
    x, released = put([1, 2], device), threading.Event()
    with pytest.raises(KeyboardInterrupt), device.profile(path):
        hl.call(len, x, stream=stream, name="finished").result()
        slow = hl.call(released.wait, PATIENCE, stream=stream, max_stall=PATIENCE)
        raise KeyboardInterrupt
    assert not slow.done()
    released.set()
    assert "finished" in {span["name"] for span in Trace(path).spans}
    device.begin_profiling(path)
    device.end_profiling()


def test_arrows_follow_dependencies(stream, path):
    device = stream.device
    line, x, y = device.create_semaphore(), put([1], device), put([0], device)
    with device.profile(str(path)):
        device.queue_copy(x, y, wait=(line, 1), signal=(line, 2))
        device.queue_call(int, wait=(line, 2), signal=(line, 3))
        line.signal(1)
        assert line.wait(3, PATIENCE)
        stream.wait(line, 3)
    trace = Trace(path)
    assert trace.arrows == [
        ("signal", "queue_copy"),
        ("queue_copy", "queue_call"),
        ("queue_call", "wait"),
    ]
    assert all(span["args"]["held_us"] > 0 for span in trace.of("queue"))


def test_a_call_shows_its_stall_and_its_wait_for_the_gil(stream, path):
    def nap():
        threading.Event().wait(0.02)

    nap.__qualname__ = nap.__name__ = 'a "nap"\n'
    with stream.device.profile(path):
        hl.call(nap, stream=stream)
        hl.notify(nap, stream=stream)
        task = hl.call(explode, stream=stream)
    with pytest.raises(hl.CallbackError):
        task.result()
    stream.synchronize()
    trace = Trace(path)
    calls = {(span["name"], span["args"]["stall_us"] > 0): span for span in trace.of("call")}
    blocking, notified = calls[nap.__name__, True], calls[nap.__name__, False]
    assert blocking["args"]["stall_us"] >= 20_000 + blocking["args"]["gil_wait_us"] > 20_000
    assert notified["dur"] >= 20_000
    assert "boom" in calls["explode", True]["args"]["error"]
    if stream.device.kind == "cuda":
        assert trace.of("doorbell")[0]["dur"] >= 20_000


def test_replays_are_traced_and_a_capture_gains_no_node(cuda, path):
    stream = cu.Stream()
    with cu.capture(stream) as plain:
        hl.call(int, stream=stream)
    with cuda.profile(path):
        with cu.capture(stream) as graph:
            hl.call(int, stream=stream)
        graph.replay(times=3)
        stream.synchronize()
    assert graph.node_count == plain.node_count
    assert [span["args"]["run"] for span in Trace(path).spans] == [0, 1, 2]


@pytest.mark.standin
def test_the_queue_mode_adds_nothing_to_a_stream(cuda, path):
    stream, x, y = cuda.create_stream(), put([1], cuda), put([0], cuda)

    def records():
        before = cu.standin.calls("cuEventRecord")
        hl.copy(x, y, stream=stream)
        return cu.standin.calls("cuEventRecord") - before

    plain = records()
    with cuda.profile(path, mode="queue"):
        assert records() == plain
    with cuda.profile(path):
        assert records() > plain


def test_the_file_is_complete_after_every_flush(stream, path):
    device, x = stream.device, put([1, 2], stream.device)
    device.begin_profiling(path)
    assert Trace(path).spans == []
    hl.copy(x[0], x[1], stream=stream)
    stream.synchronize()
    with held(stream):
        hl.copy(x[0], x[1], stream=stream)
        with pytest.raises(TimeoutError):
            device.end_profiling(timeout=0.01)
        while not Trace(path).spans:
            device.flush_profiling()
        assert len(Trace(path).of("copy")) == 1
    device.end_profiling()
    assert len(Trace(path).of("copy")) == 2


def test_misuse_is_refused_and_loses_nothing(device, path, tmp_path):
    for unwritable in (tmp_path / "missing" / "trace.json", tmp_path, ""):
        with pytest.raises(ValueError, match="cannot write a trace to"):
            device.begin_profiling(unwritable)
    for end in (device.flush_profiling, device.end_profiling):
        with pytest.raises(ValueError, match="not being profiled"):
            end()
    path.write_text("precious")
    with pytest.raises(ValueError, match='"gpu" is unknown'):
        device.begin_profiling(path, "gpu")
    with device.profile(tmp_path / "other.json"), pytest.raises(ValueError, match="already"):
        device.begin_profiling(path)
    assert path.read_text() == "precious"


def test_a_failed_write_is_made_up_for_and_exit_flushes(path, run_script):
    def child(path):
        import resource

        cpu = hl.device("cpu")
        line = cpu.create_semaphore()
        cpu.begin_profiling(path)
        for value in range(1, 101):
            line.signal(value)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(hl.Error, match="make room"):
            cpu.end_profiling()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        line.signal(101)

    run_script(
        child,
        path,
    )
    assert len(Trace(path).spans) == 101


def test_an_external_capture_has_one_beginning_and_one_end(device, path):
    with pytest.raises(ValueError, match='use "nsight"'):
        device.begin_external_capture("renderdoc")
    with pytest.raises(ValueError, match="cannot write a trace"):
        device.begin_external_capture("nsight", path / "below")
    with pytest.raises(ValueError, match="not being captured"):
        device.end_external_capture()
    device.begin_external_capture("nsight", file_path=path, label="100% {step}")
    with pytest.raises(ValueError, match="already being captured"):
        device.begin_external_capture("nsight")
    device.create_semaphore().signal(1)
    device.end_external_capture()
    assert [span["name"] for span in Trace(path).spans] == ["signal"]


@pytest.mark.standin
def test_an_external_capture_starts_and_stops_the_profiler(cuda):
    def counts():
        return np.array([cu.standin.calls(f"cuProfiler{it}") for it in ("Start", "Stop")])

    before = counts()
    cuda.begin_external_capture("nsight")
    assert (counts() - before).tolist() == [1, 0]
    cuda.end_external_capture()
    assert (counts() - before).tolist() == [1, 1]
