"""The ways that Python in a stream has hung or crashed other libraries, each in its own process."""

import functools
import gc
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import BLOCKERS, NATIVE, eventually, take_failures
from support.programs import source_of


def blocked_with_the_gil(kind, blocker):
    sys.setswitchinterval(100)
    stream, x, unloaded = cu.Stream(), cu.zeros(4), cu.UnloadedKernel()
    queue = {
        "call": lambda: hl.call(np.sum, x, stream=stream, max_stall=0.5),
        "native": lambda: hl.call(NATIVE, x, stream=stream),
        "notify": lambda: hl.notify(np.sum, x, stream=stream),
    }[kind]
    hl.call(int, stream=stream).result()
    cu.add(stream, x, 1)
    with cu.Latch(stream):
        tasks = [queue() for _ in range(100)]
    # This thread keeps the GIL from the latch's release on, so no function can slip in.
    start = time.monotonic()
    BLOCKERS[blocker](stream, x, unloaded)
    assert time.monotonic() - start < 30, "each call waited for itself"
    if kind == "call":
        stream.synchronize()
        failures = take_failures()
        assert failures and all(type(failure) is hl.CallbackTimeout for failure in failures)
        assert all("never got the GIL" in str(f) and "hl.Isolated" in str(f) for f in failures)
    else:
        [task.result() for task in tasks]
    assert hl.call(lambda: 1, stream=stream).result() == 1


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="there is no GIL")
@pytest.mark.parametrize("blocker", BLOCKERS)
def test_blocking_with_the_gil_is_a_timeout_that_names_it(run_script, blocker):
    run_script(blocked_with_the_gil, "call", blocker)


@pytest.mark.parametrize("blocker", BLOCKERS)
@pytest.mark.parametrize("kind", ["native", "notify"])
def test_native_calls_and_notifications_never_notice(run_script, blocker, kind):
    run_script(blocked_with_the_gil, kind, blocker)


def test_freeing_memory_while_calls_are_pending(run_script):
    def child():
        go, device = threading.Event(), hl.device("cuda")
        memory = [hl.zeros(1 << 20, "uint8", device, pinned=pinned) for pinned in (False, True) * 4]
        streams = [device.create_stream() for _ in range(3)]
        tasks = [hl.call(lambda _: go.wait(60), memory[k], stream=s) for k, s in enumerate(streams)]
        del memory, streams
        time.sleep(0.05)
        assert hl.call(lambda: 2, stream=device.create_stream()).result(60) == 2
        go.set()
        assert all(task.result(60) for task in tasks)

    run_script(child)


@pytest.mark.parametrize("stuck", ["time.sleep(1000)", "while True: pass"])
def test_exit_with_pending_calls_and_live_graphs(run_script, stuck):
    def child(stuck):
        stream, x = cu.Stream(), cu.zeros(4)
        with cu.capture(stream) as graph:
            _kept = hl.call(np.negative, x, out=x, stream=stream)
        for queue in (stream, hl.device("cpu").stream):
            hl.call(print, "drained", stream=queue)
            hl.call(exec, stuck, {"time": time}, stream=queue, max_stall=1000)
            hl.notify(print, "never", stream=queue)
        graph.replay(times=50)
        raise KeyError("an uncaught exception leaves the work two seconds")

    result = run_script(child, stuck, timeout=60, status=1)
    assert result.stdout.count("drained") == 2
    assert "never" not in result.stdout
    assert "the process is exiting" in result.stderr


def test_a_forked_child_has_working_cpu_streams(run_script):
    def child():
        go, stream, gpu = threading.Event(), hl.device("cpu").create_stream(), hl.device("cuda")
        on_gpu, gpu_stream = hl.zeros(4, "int8", gpu), gpu.create_stream()
        unjoined = hl.call(len, on_gpu, stream=gpu_stream, join=False)
        pending = hl.call(go.wait, 60, stream=stream)
        if (child := os.fork()) == 0:
            out = np.zeros(2)
            hl.call(lambda: [1, 2], out=out, stream=stream)
            stream.synchronize(60)
            assert out.tolist() == [1, 2] and hl.call(lambda: 3).result() == 3
            for inherited in (pending.result, unjoined.join, lambda: hl.call(len, on_gpu)):
                try:
                    inherited()
                except hl.Error as error:
                    assert "fork" in str(error), error
                else:
                    raise AssertionError(inherited)
            del pending, unjoined, on_gpu, gpu_stream, inherited
            gc.collect()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        go.set()
        assert pending.result() and unjoined.result() == 4

    run_script(child)


def test_ctrl_c_ends_every_wait(device):
    def child(uri):
        go, device = threading.Event(), hl.device(uri)
        x = hl.zeros(1, "int8", device)
        task = hl.call(go.wait, 100, stream=device.stream, max_stall=100)
        on_return = functools.partial(hl.call, lambda *_: None, x, np.zeros(1))
        for wait in (task.result, device.stream.synchronize, device.synchronize, on_return):
            try:
                threading.Timer(0.05, print, ["waiting"], {"flush": True}).start()
                wait()
                raise AssertionError(wait)
            except KeyboardInterrupt:
                pass
        go.set()
        assert task.result() is True

    script = source_of(child, device.uri)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        interruptions = sum(process.send_signal(signal.SIGINT) is None for _ in process.stdout)
    assert (process.returncode, interruptions) == (0, 4)


@pytest.mark.standin
def test_a_dead_context_fails_pending_tasks(run_script):
    def child():
        stream = hl.device("cuda").create_stream()
        _latch = cu.Latch(stream)
        tasks = [hl.call(int, stream=stream), hl.notify(int, stream=stream)]
        tasks.append(hl.call(int, stream=stream, join=False))
        cu.standin.kill_context()
        for task in tasks:
            try:
                task.result(60)
                raise AssertionError(task)
            except hl.CallbackError as error:
                assert error.__cause__.code == 700, error
        assert hl.call(lambda: 1, stream=hl.device("cpu").stream).result() == 1

    run_script(child)


@pytest.mark.standin
@pytest.mark.parametrize("function", ["cuLaunchKernel", "cuMemcpyAsync", "cuEventRecord"])
def test_a_driver_error_while_queuing_leaves_the_stream_usable(run_script, function):
    def child(function):
        stream, x = hl.device("cuda").create_stream(), hl.zeros(20_000, "int32", "cuda")
        refused = 0
        for nth in (1, 2, 3):
            with cu.standin.fail(function, nth):
                try:
                    hl.call(np.ones_like, x, out=x, stream=stream)
                except hl.DeviceError:
                    refused += 1
            hl.call(np.full_like, x, nth, out=x, stream=stream)
            stream.synchronize(60)
            assert (x.numpy() == nth).all()
        assert refused or function == "cuEventRecord"
        assert cu.standin.violations() == []

    run_script(child, function)


@pytest.mark.standin
def test_a_display_watchdog_caps_the_stall(run_script):
    def child():
        cu.standin.set_attribute(17, 1)
        stream, go = hl.device("cuda").create_stream(), threading.Event()
        try:
            hl.call(go.wait, 60, stream=stream, max_stall=1000).result(30)
            raise AssertionError
        except hl.CallbackTimeout as error:
            assert "1.4s" in str(error) or "was stopped" in str(error), error
        go.set()

    run_script(child)


def test_polling_a_busy_gpu_does_not_use_up_the_workers(run_script):
    def child():
        import contextlib

        gpu = hl.device("cuda")
        with cu.Latch(gpu.create_stream()):
            before = len(os.listdir("/proc/self/task"))
            for _ in range(100):
                with contextlib.suppress(TimeoutError):
                    gpu.synchronize(0.001)
            assert len(os.listdir("/proc/self/task")) < before + 10
        gpu.synchronize()

    run_script(child)


@pytest.mark.standin
def test_shared_memory_that_kernels_cannot_reach_is_refused(cuda):
    can_use_host_pointer_for_registered_mem = 91
    with (
        cu.standin.set_attribute(can_use_host_pointer_for_registered_mem, 0),
        pytest.raises(hl.DeviceError, match="at its host address"),
    ):
        hl.Buffer(64, cuda, pinned=True, shareable=True)


def test_idle_hostline_uses_no_cpu(device, run_script):
    def child(device):
        from pathlib import Path

        def wakeups():
            threads = Path("/proc/self/task").iterdir()
            own = [t for t in threads if "hostline" in (t / "comm").read_text()]
            assert own
            return [(t / "schedstat").read_text() for t in own]

        def is_quiet():
            before = wakeups()
            time.sleep(0.3)
            return wakeups() == before

        stream = hl.device(device).create_stream()
        hl.call(len, hl.zeros(1, "int8", stream.device), stream=stream).result()
        eventually(is_quiet)

    run_script(child, device)


def test_a_scripts_globals_are_finalised_at_exit(run_script, tmp_path):
    def child(path):
        unflushed = open(path, "w")  # noqa: SIM115
        unflushed.write("kept")
        stream, x = cu.Stream(), hl.zeros(4, "float32", "cuda")
        with cu.capture(stream) as _graph:
            hl.call(lambda a: a + 1, x, out=x, stream=stream)
        _unseen = hl.call(lambda: 1 // 0, stream=stream)
        _value = hl.call(lambda: globals(), stream=stream)

    printed = run_script(child, tmp_path / "log", status=1).stderr
    assert (tmp_path / "log").read_text() == "kept"
    assert "ZeroDivisionError" in printed
    assert "leaked" not in printed


@pytest.mark.parametrize(
    "work",
    [
        "hl.copy(host, x)",
        "hl.copy(host, host.copy())",
        "hl.call(np.negative, host, out=host)",
        "hl.asview(foreign)",
        "x.__cuda_array_interface__",
        "hl.as_stream(stream)",
    ],
)
def test_work_while_another_thread_frees(cuda, run_script, work):
    """The free waits for the call and holds up the driver, so asking it must not take the GIL."""

    def child(work):
        from concurrent.futures import ThreadPoolExecutor

        stream, x, host = cu.Stream(), hl.zeros(4, "float32", "cuda"), np.ones(4, "float32")
        names = {"hl": hl, "np": np, "stream": stream, "x": x, "host": host, "foreign": cu.zeros(4)}
        exec(work, names)

        def free():
            with cu.context():
                cu.call("cuMemFreeHost", cu.create("cuMemAllocHost_v2", 16))

        task = hl.call(time.sleep, 0.6, stream=stream, max_stall=5)
        freeing = ThreadPoolExecutor().submit(free)
        time.sleep(0.2)
        exec(work, names)
        task.result()
        freeing.result()

    run_script(child, work)


@pytest.mark.parametrize("relay", ["queue", "thread"])
def test_a_streams_signals_arrive_while_another_thread_frees(cuda, run_script, relay):
    """The free waits for the stream and holds up the driver, which so cannot tell of an event."""

    def child(relay):
        from concurrent.futures import ThreadPoolExecutor

        cpu, threads = hl.device("cpu"), ThreadPoolExecutor()
        stream, line = hl.device("cuda").create_stream(), cpu.create_semaphore()

        def free():
            with cu.context():
                cu.call("cuMemFreeHost", cu.create("cuMemAllocHost_v2", 16))

        def answer():
            time.sleep(0.2)
            for value in (1, 3):
                if relay == "queue":
                    cpu.queue_execute([], wait=(line, value), signal=(line, value + 1))
                elif line.wait(value, 60):
                    line.signal(value + 1)

        hl.call(time.sleep, 0.6, stream=stream)
        for value in (1, 3):
            stream.signal(line, value)
            stream.wait(line, value + 1, max_stall=5)
        for future in [threads.submit(free), threads.submit(answer)]:
            future.result()
        stream.synchronize()

    run_script(child, relay)
