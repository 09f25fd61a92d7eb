"""Every failure is told and nothing hangs, also when threads, memory or a pipe run out."""

import ctypes
import functools
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually, explode
from support.isolated_objects import room_for
from support.programs import source_of


def test_with_no_thread_to_be_had_waits_fail_and_the_work_goes_on_later(run_script):
    def child():
        cpu, x = hl.device("cpu"), np.arange(4)
        stream, semaphore, out = cpu.create_stream(), cpu.create_semaphore(), np.zeros_like(x)
        with room_for(4 << 20):
            task = hl.call(lambda: 1, stream=stream)
            cpu.queue_call(np.negative, x, out=out, signal=[(semaphore, 1)])
            signalled = functools.partial(semaphore.wait, 1)
            for wait in (task.result, stream.synchronize, cpu.synchronize, signalled):
                with pytest.raises(hl.Error, match="cannot start a thread"):
                    wait()
            assert (hl.transpose(np.ones((512, 512), "f4")) == 1).all()
        assert task.result(60) == 1 and semaphore.wait(1, 60) and (out == -x).all()

    run_script(child)


def test_with_no_thread_to_be_had_an_await_fails(run_script):
    def child():
        import asyncio

        async def main():
            with room_for(4 << 20):
                task = hl.call(lambda: 1, stream=cpu.stream)
                for awaitable in (task, cpu.stream.synchronize_async()):
                    with pytest.raises(hl.Error, match="cannot start a thread"):
                        await asyncio.wait_for(awaitable, 20)
            assert await task == 1

        cpu = hl.device("cpu")
        asyncio.run(main())

    run_script(child)


@pytest.mark.standin
def test_with_no_thread_to_be_had_a_gpu_refuses_calls_and_trims(run_script):
    def child():
        gpu = hl.device("cuda")
        stream, x = gpu.create_stream(), hl.empty(4, "int8", gpu)
        with room_for(4 << 20):
            for attempt in (lambda: hl.call(len, x, stream=stream).result(), gpu.allocator.trim):
                with pytest.raises(hl.Error, match="cannot start a thread"):
                    attempt()
        assert hl.call(len, x, stream=stream).result(60) == 4
        gpu.allocator.trim()

    run_script(child)


def test_work_whose_temporary_cannot_be_had_says_so(run_script):
    def child():
        cpu, x = hl.device("cpu"), np.zeros((16_384, 16_384), np.uint8)
        stream, semaphore = cpu.create_stream(), cpu.create_semaphore()
        hl.notify(int, stream=stream).result()
        with room_for(100 << 20):
            with pytest.raises(MemoryError):
                hl.copy(x.T, x)
            for queue in (
                lambda: hl.copy(x.T, x, stream=stream),
                lambda: hl.notify(len, x, stream=stream),
                lambda: hl.call(len, x, stream=stream, join=False),
                lambda: hl.call(lambda: x.T, out=x, stream=stream),
                lambda: hl.call(dict, out=x, in_place=True, stream=stream, on_error="keep"),
            ):
                queue()
                with pytest.raises(hl.CallbackError) as caught:
                    stream.synchronize(60)
                assert isinstance(caught.value.__cause__, MemoryError), caught.value
            cpu.queue_copy(x.T, x, signal=[(semaphore, 1)])
            with pytest.raises(hl.SemaphoreError, match="allocate"):
                semaphore.wait(1, 60)

    run_script(child)


@pytest.mark.standin
def test_a_function_that_is_short_of_gpu_memory_does_not_wait_for_its_own_stream(cuda):
    stream, lent = cuda.create_stream(), [hl.empty(4, "int8", cuda)]
    assert lent[0].address

    def allocate():
        lent.clear()
        hl.empty(1 << 30, "int8", cuda)

    with cu.standin.limit_memory(1 << 29), pytest.raises(hl.CallbackError) as caught:
        hl.call(allocate, stream=stream, max_stall=10).result()
    assert isinstance(caught.value.__cause__, MemoryError)


def test_a_trace_stays_whole_on_a_full_disk(run_script, tmp_path):
    def child(path_name):
        import pathlib
        import resource

        sys.dont_write_bytecode = True  # It would be cut short too.
        import pytest

        def limit(nbytes):
            resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))

        def trace(count):
            for _ in range(count):
                hl.copy(np.ones(4), np.empty(4))

        cpu, path = hl.device("cpu"), pathlib.Path(path_name)
        cpu.begin_profiling(path)
        trace(3)
        cpu.flush_profiling()
        earlier = path.read_bytes()
        trace(100)
        for nbytes in (0, len(earlier) - 20, len(earlier), len(earlier) + 500):
            limit(nbytes)
            with pytest.raises(hl.Error, match=path.name):
                cpu.flush_profiling()
            assert path.read_bytes() == earlier
        limit(resource.RLIM_INFINITY)
        cpu.end_profiling()
        earlier = path.read_bytes()
        limit(50)
        with pytest.raises(ValueError, match=path.name):
            cpu.begin_profiling(path)
        assert path.read_bytes() == earlier

    path = tmp_path / "trace.json"
    run_script(child, path)
    assert sum(event["ph"] == "X" for event in json.loads(path.read_text())["traceEvents"]) == 103
    with hl.device("cpu").profile(path):
        pass
    assert len(json.loads(path.read_text())["traceEvents"]) == 1


def test_a_full_stderr_stalls_neither_the_stream_nor_the_exit(device):
    def child(uri):
        import contextlib

        os.set_blocking(2, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(2, bytes(4096))
        os.set_blocking(2, True)
        stream = hl.device(uri).create_stream()
        for _ in range(20):
            hl.call(explode, stream=stream, on_error=0)
        assert hl.call(lambda: 1, stream=stream).result(30) == 1
        hl.notify(explode, stream=stream)

    script = source_of(child, device.uri)
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(PATIENCE) == 1
        finally:
            process.kill()


def test_a_dropped_devices_failure_is_not_the_next_ones():
    for _ in range(20):
        device = hl.driver("cpu").create_default_device()
        device.synchronize()
        device.stream.synchronize()
        task = hl.call(explode, stream=device.stream)
        eventually(task.done)
        del task, device
        gc.collect(0)
    for _ in range(20):
        with pytest.raises(hl.CallbackError, match="boom"):
            hl.check()


def test_idle_threads_end_and_free_their_python_state(run_script):
    def child():
        import weakref

        class State:
            pass

        def slow():
            local.state = State()
            states.add(local.state)
            together.wait(60)

        def threads():
            return len(os.listdir("/proc/self/task"))

        before, cpu = threads(), hl.device("cpu")
        local, states, together = threading.local(), weakref.WeakSet(), threading.Barrier(200)
        for _ in range(200):
            hl.call(slow, stream=cpu.create_stream(), max_stall=100)
        cpu.synchronize()
        assert threads() >= 200 and len(states) == 200
        eventually(lambda: threads() <= before + 5 and len(states) <= 2)
        assert hl.call(lambda: 1).result() == 1

    run_script(child)


@pytest.mark.parametrize("busy", ["allocating", "misusing", "raising", "queuing", "executing"])
def test_a_child_that_is_forked_at_any_moment_works(run_script, busy):
    def child(busy):
        steps = {
            "allocating": lambda: hl.empty(4, "f4"),
            "misusing": lambda: hl.empty(4, "no type"),
            "raising": lambda: (hl.call(explode, stream=stream, on_error=0), stream.synchronize()),
            "queuing": lambda: (cpu.queue_call(len, x), cpu.queue_copy(x, x), cpu.synchronize()),
            "executing": lambda: (
                [cpu.queue_execute(commands) for _ in range(20)],
                cpu.synchronize(),
            ),
        }

        def work():
            try:
                steps[busy]()
            except (hl.Error, TypeError, ValueError) as error:
                assert any(word in str(error) for word in ("boom", "no type", "was forked")), error

        def work_for_ever():
            while True:
                work()

        cpu, x = hl.device("cpu"), np.ones(4)
        stream, commands = cpu.create_stream(), cpu.create_command_buffer()
        for _ in range(5):
            commands.call(lambda *_: None, *[x] * 50)
        commands.end()
        warnings.simplefilter("ignore")
        threading.Thread(target=work_for_ever, daemon=True).start()
        for _ in range(50):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                work()
                os._exit(hl.call(lambda: 7).result())
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    without_gpus = {"LD_LIBRARY_PATH": None, "HOSTLINE_STANDIN": None, "CUDA_VISIBLE_DEVICES": ""}
    run_script(child, busy, env={"RUST_BACKTRACE": "1"} | without_gpus)


def test_a_child_works_if_the_first_use_came_during_the_fork(run_script):
    """The C library skips a fork handler that is registered while the fork is under way."""

    def program():
        x, out, kept = np.ones((1024, 1024)), np.zeros((1024, 1024)), []

        def thread_names():
            return [it.read_text() for it in Path("/proc/self/task").glob("*/comm")]

        def use():
            hl.copy(x.T, out)
            assert hl.call(int, stream=hl.device("cpu").create_stream()).result(20) == 0
            handle = (buffer := hl.Buffer(64, "cpu", shareable=True)).export()
            kept.extend([buffer, hl.Buffer.open(handle)])
            # A new thread gets its name only once it runs.
            eventually(lambda: "hostline-share\n" in thread_names())
            return thread_names()

        before_fork = ctypes.CFUNCTYPE(None)(lambda: kept.append(use()))
        ctypes.CDLL(None)["__register_atfork"](before_fork, None, None, None)
        if (child := os.fork()) == 0:
            signal.alarm(40)
            os._exit(0 if "hostline-share\n" in use() else 1)
        assert "hostline-share\n" in kept[-1]
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0

    run_script(program)


def test_a_fork_waits_for_a_workers_first_import(run_script):
    def child():
        import importlib.machinery
        import signal

        class SlowFinder:
            def find_spec(self, name, *_):
                spec = importlib.machinery.PathFinder.find_spec(name, *_)
                if name == "ml_dtypes" and not importing.is_set():
                    run = spec.loader.exec_module
                    spec.loader.exec_module = lambda it: (importing.set(), time.sleep(0.3), run(it))
                    return spec

        importing, out = threading.Event(), hl.zeros(2, "bfloat16", "cpu")
        sys.meta_path.insert(0, SlowFinder())
        hl.call(lambda: [1, 2], out=out, stream=hl.device("cpu").stream)
        assert importing.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            hl.call(lambda: [3, 4], out=out)
            os._exit(int(out.numpy().sum()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    run_script(child)


def test_a_child_that_a_function_forks_is_inside_no_callback(run_script):
    def child():
        import multiprocessing

        def child():
            assert hl.call(np.sum, np.ones(7)).result() == 7
            hl.device("cpu").synchronize()

        def fork():
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            return process.exitcode

        assert hl.call(fork).result() == 0

    run_script(child)


def test_ctrl_c_ends_a_wait_for_streams_that_end_one_by_one(run_script):
    def child():
        import signal

        def step(number):
            turns[number].wait(60)
            time.sleep(0.005 if number else 0.02)
            if number == 5:
                os.kill(os.getpid(), signal.SIGINT)
            turns[number + 1].set()

        cpu, turns = hl.device("cpu"), [threading.Event() for _ in range(101)]
        for number in range(100):
            hl.call(step, number, stream=cpu.create_stream(), max_stall=100)
        with pytest.raises(KeyboardInterrupt):
            turns[0].set()
            cpu.synchronize()
        assert not turns[-1].is_set()
        cpu.synchronize()

    run_script(child)
