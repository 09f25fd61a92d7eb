"""The ways that Python in a stream has hung or crashed other libraries, each in its own process."""

import signal
import subprocess
import sys
import sysconfig

import pytest

import cuda_driver as cu
import hostline as hl
from call_tools import BLOCKERS, program


def blocked_with_the_gil(queue, blocker, check):
    # Between launches the GIL is free, so there each call has a timeout of its own.
    count = 3 if blocker == "full launch queue" else 100
    return program(f"""
        sys.setswitchinterval(100)
        stream, x, unloaded = cu.Stream(), cu.zeros(4), cu.UnloadedKernel()
        hl.call(int, stream=stream).result()
        cu.add(stream, x, 1)
        cu.spin(stream, 3e8)
        tasks = [{queue} for _ in range({count})]
        start = time.monotonic()
        {BLOCKERS[blocker]}
        assert time.monotonic() - start < 30, "each call waited for itself"
        {check}
        assert hl.call(lambda: 1, stream=stream).result() == 1
    """)


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="there is no GIL")
@pytest.mark.parametrize("blocker", BLOCKERS)
def test_blocking_with_the_gil_is_a_timeout_that_names_it(run_script, blocker):
    check = """stream.synchronize()
        failures = take_failures()
        assert failures and all(type(failure) is hl.CallbackTimeout for failure in failures)
        assert all("never got the GIL" in str(f) and "hl.Isolated" in str(f) for f in failures)"""
    queue = "hl.call(np.sum, x, stream=stream, max_stall=0.5)"
    run_script(blocked_with_the_gil(queue, blocker, check))


@pytest.mark.parametrize("blocker", BLOCKERS)
@pytest.mark.parametrize(
    "queue", ["hl.call(NATIVE, x, stream=stream)", "hl.notify(np.sum, x, stream=stream)"]
)
def test_native_calls_and_notifications_never_notice(run_script, blocker, queue):
    run_script(blocked_with_the_gil(queue, blocker, "[task.result() for task in tasks]"))


def test_freeing_memory_while_calls_are_pending(run_script):
    run_script(
        program("""
        go, device = threading.Event(), hl.device("cuda")
        memory = [hl.zeros(1 << 20, "uint8", device, pinned=pinned) for pinned in (False, True) * 4]
        streams = [device.create_stream() for _ in range(3)]
        tasks = [hl.call(lambda _: go.wait(60), memory[k], stream=s) for k, s in enumerate(streams)]
        del memory, streams
        time.sleep(0.05)
        assert hl.call(lambda: 2, stream=device.create_stream()).result(60) == 2
        go.set()
        assert all(task.result(60) for task in tasks)
    """)
    )


@pytest.mark.parametrize("stuck", ["time.sleep, 1000", "exec, 'while True: pass', {}"])
def test_exit_with_pending_calls_and_live_graphs(run_script, stuck):
    script = program(f"""
        stream, x = cu.Stream(), cu.zeros(4)
        with cu.capture(stream) as graph:
            kept = hl.call(np.negative, x, out=x, stream=stream)
        for queue in (stream, hl.device("cpu").stream):
            hl.call(print, "drained", stream=queue)
            hl.call({stuck}, stream=queue, max_stall=1000)
            hl.notify(print, "never", stream=queue)
        graph.replay(times=50)
    """)
    result = run_script(script, timeout=60)
    assert result.stdout.count("drained") == 2
    assert "never" not in result.stdout
    assert "the process is exiting" in result.stderr


def test_a_forked_child_has_working_cpu_streams(run_script):
    run_script(
        program("""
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
    """)
    )


def test_ctrl_c_ends_every_wait(device):
    script = program(f"""
        go, device = threading.Event(), hl.device("{device}")
        x = hl.zeros(1, "int8", device)
        task = hl.call(go.wait, 100, stream=device.stream, max_stall=100)
        on_return = lambda: hl.call(lambda *_: None, x, np.zeros(1))
        for wait in (task.result, device.stream.synchronize, device.synchronize, on_return):
            try:
                threading.Timer(0.05, print, ["waiting"], dict(flush=True)).start()
                wait()
                raise AssertionError(wait)
            except KeyboardInterrupt:
                pass
        go.set()
        assert task.result() is True
    """)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        interruptions = sum(process.send_signal(signal.SIGINT) is None for _ in process.stdout)
    assert (process.returncode, interruptions) == (0, 4)


@pytest.mark.standin
def test_a_dead_context_fails_pending_tasks(run_script):
    run_script(
        program("""
        stream = hl.device("cuda").create_stream()
        latch = cu.Latch(stream)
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
    """)
    )


@pytest.mark.standin
@pytest.mark.parametrize("function", ["cuLaunchKernel", "cuMemcpyAsync", "cuEventRecord"])
def test_a_driver_error_while_queuing_leaves_the_stream_usable(run_script, function):
    run_script(
        program(f"""
        stream, x = hl.device("cuda").create_stream(), hl.zeros(20_000, "int32", "cuda")
        refused = 0
        for nth in (1, 2, 3):
            with cu.standin.fail("{function}", nth):
                try:
                    hl.call(np.ones_like, x, out=x, stream=stream)
                except hl.DeviceError:
                    refused += 1
            hl.call(lambda a: a * 0 + nth, x, out=x, stream=stream)
            stream.synchronize(60)
            assert (x.numpy() == nth).all()
        assert refused or "{function}" == "cuEventRecord"
        assert cu.standin.violations() == []
    """)
    )


@pytest.mark.standin
def test_a_display_watchdog_caps_the_stall(run_script):
    run_script(
        program("""
        cu.standin.set_attribute(17, 1)
        stream, go = hl.device("cuda").create_stream(), threading.Event()
        try:
            hl.call(go.wait, 60, stream=stream, max_stall=1000).result(30)
            raise AssertionError
        except hl.CallbackTimeout as error:
            assert "1.4s" in str(error) or "was stopped" in str(error), error
        go.set()
    """)
    )


def test_polling_a_busy_gpu_does_not_use_up_the_workers(run_script):
    run_script(
        program("""
        import contextlib

        gpu = hl.device("cuda")
        with cu.Latch(gpu.create_stream()):
            before = len(os.listdir("/proc/self/task"))
            for _ in range(100):
                with contextlib.suppress(TimeoutError):
                    gpu.synchronize(0.001)
            assert len(os.listdir("/proc/self/task")) < before + 10
        gpu.synchronize()
    """)
    )


@pytest.mark.standin
def test_shared_memory_that_kernels_cannot_reach_is_refused(cuda):
    can_use_host_pointer_for_registered_mem = 91
    with (
        cu.standin.set_attribute(can_use_host_pointer_for_registered_mem, 0),
        pytest.raises(hl.DeviceError, match="at its host address"),
    ):
        hl.Buffer(64, cuda, pinned=True, shareable=True)


def test_idle_hostline_uses_no_cpu(device, run_script):
    run_script(
        program(f"""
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

        stream = hl.device("{device}").create_stream()
        hl.call(len, hl.zeros(1, "int8", stream.device), stream=stream).result()
        eventually(is_quiet)
    """)
    )


def test_a_scripts_globals_are_finalised_at_exit(run_script, tmp_path):
    script = program("""
        unflushed = open(sys.argv[1], "w")
        unflushed.write("kept")
        stream, x = cu.Stream(), hl.zeros(4, "float32", "cuda")
        with cu.capture(stream) as graph:
            hl.call(lambda a: a + 1, x, out=x, stream=stream)
        unseen = hl.call(lambda: 1 // 0, stream=stream)
        value = hl.call(lambda: globals(), stream=stream)
    """)
    printed = run_script(script, tmp_path / "log").stderr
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
    run_script(
        program(f"""
        from concurrent.futures import ThreadPoolExecutor

        stream, x, host = cu.Stream(), hl.zeros(4, "float32", "cuda"), np.ones(4, "float32")
        foreign = cu.zeros(4)
        {work}

        def free():
            with cu.context():
                cu.call("cuMemFreeHost", cu.create("cuMemAllocHost_v2", 16))

        task = hl.call(time.sleep, 0.6, stream=stream, max_stall=5)
        freeing = ThreadPoolExecutor().submit(free)
        time.sleep(0.2)
        {work}
        task.result()
        freeing.result()
        """)
    )


@pytest.mark.parametrize("relay", ["queue", "thread"])
def test_a_streams_signals_arrive_while_another_thread_frees(cuda, run_script, relay):
    """The free waits for the stream and holds up the driver, which so cannot tell of an event."""
    run_script(
        program(f"""
        from concurrent.futures import ThreadPoolExecutor

        cpu, threads = hl.device("cpu"), ThreadPoolExecutor()
        stream, line = hl.device("cuda").create_stream(), cpu.create_semaphore()

        def free():
            with cu.context():
                cu.call("cuMemFreeHost", cu.create("cuMemAllocHost_v2", 16))

        def answer():
            time.sleep(0.2)
            for value in (1, 3):
                if {relay!r} == "queue":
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
        """)
    )
