"""A call with no `on_error` has no plan for failure, so its failure stops the program."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, explode, held, take_failures
from support.programs import source_of


def fail_unseen(stream, count=1, **options):
    """Lets `count` calls fail whose tasks nobody holds, and raises none of their failures."""
    with held(stream):
        for _ in range(count):
            hl.call(explode, stream=stream, **options)
        last = hl.call(int, stream=stream)
    last.result(PATIENCE)


@pytest.mark.parametrize("queue", [hl.call, hl.notify])
def test_the_next_call_raises_it_and_queues_nothing(stream, queue):
    ran = []
    fail_unseen(stream)
    with pytest.raises(hl.CallbackError, match="boom"):
        queue(ran.append, "refused", stream=stream)
    queue(ran.append, "queued", stream=stream)
    stream.synchronize()
    assert ran == ["queued"]


def test_a_notification_has_no_plan_either(stream):
    with held(stream):
        hl.notify(explode, stream=stream)
        last = hl.call(int, stream=stream)
    last.result(PATIENCE)
    with pytest.raises(hl.CallbackError, match="boom"):
        hl.call(int, stream=stream)


@pytest.mark.parametrize("raise_it", ["check", "synchronize", "call"])
def test_one_exception_stands_for_all_of_its_stream(device, stream, raise_it):
    other = device.create_stream()
    fail_unseen(stream, 3)
    fail_unseen(other)
    routes = {
        "check": hl.check,
        "synchronize": stream.synchronize,
        "call": lambda: hl.call(int, stream=stream),
    }
    with pytest.raises(hl.CallbackError, match=r"boom \(2 other calls on this stream have failed"):
        routes[raise_it]()
    stream.synchronize()
    with pytest.raises(hl.CallbackError, match=r"boom$"):
        other.synchronize()


def test_a_held_task_stops_no_call_and_still_raises_its_own(stream):
    tasks = [hl.call(explode, stream=stream) for _ in range(2)]
    hl.call(int, stream=stream).result(PATIENCE)
    hl.call(int, stream=stream).result(PATIENCE)
    assert len(take_failures()) == 1
    with pytest.raises(hl.CallbackError, match="boom"):
        tasks[1].result()


def test_dropping_its_task_makes_it_stop_the_next_call(stream):
    task = hl.call(explode, stream=stream)
    hl.call(int, stream=stream).result(PATIENCE)
    del task
    with pytest.raises(hl.CallbackError, match="boom"):
        hl.call(int, stream=stream)


def test_a_call_with_a_plan_stops_nothing(stream):
    fail_unseen(stream, 2, on_error=0)
    hl.call(int, stream=stream).result(PATIENCE)
    assert len(take_failures()) == 2


def test_other_threads_other_streams_and_host_functions_go_on(device, stream):
    fail_unseen(stream)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: hl.call(int, "7", stream=stream).result()).result() == 7
    inner = hl.call(lambda: hl.call(int, "8", stream=stream), stream=device.create_stream())
    assert inner.result(PATIENCE).result(PATIENCE) == 8
    assert len(take_failures()) == 1


def test_a_capture_goes_on(cuda):
    stream = cu.Stream()
    fail_unseen(hl.as_stream(stream))
    with cu.capture(stream):
        hl.call(int, stream=stream)
    assert len(take_failures()) == 1


def test_a_replays_failure_stops_any_stream_on_any_thread(device, stream):
    ran = threading.Event()
    commands = device.create_command_buffer()
    commands.call(explode)
    commands.call(ran.set)
    commands.end()
    stream.execute(commands)
    assert ran.wait(PATIENCE)
    with ThreadPoolExecutor(1) as pool, pytest.raises(hl.CallbackError, match="replay 0"):
        pool.submit(hl.call, int, stream=device.create_stream()).result()
    stream.synchronize()


def test_a_held_task_of_replays_still_raises_its_own(device, stream):
    commands = device.create_command_buffer()
    _first, second = commands.call(explode), commands.call(lambda: 1 // 0)
    commands.end()
    stream.execute(commands)
    with pytest.raises(hl.CallbackError, match=r"boom \(1 other call"):
        stream.synchronize()
    hl.check()
    with pytest.raises(hl.CallbackError, match="ZeroDivisionError"):
        second.result()
    second.result()


def test_it_is_printed_soon_even_if_its_task_or_semaphore_is_held(device):
    def program(uri):
        device = hl.device(uri)
        semaphore = device.create_semaphore()
        _task = hl.call(explode, stream=device.stream, on_error=0, name="held")
        device.queue_call(explode, signal=(semaphore, 1), on_error=0, name="queued")
        time.sleep(PATIENCE)
        os._exit(0)

    command = [sys.executable, "-c", source_of(program, device.uri)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        headings = (line for line in job.stderr if line.startswith("hostline:"))
        printed = next(headings) + next(headings)
        job.kill()
    assert "held failed" in printed and "queued failed" in printed


def test_time_spent_stopped_does_not_count_as_a_stall():
    def program():
        def work():
            print("running", flush=True)
            sys.stdin.readline()

        hl.call(work, stream=hl.device("cpu").stream, max_stall=1).result(timeout=1)

    command, pipe = [sys.executable, "-c", source_of(program)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as job:
        job.stdout.readline()
        time.sleep(0.1)
        job.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        job.send_signal(signal.SIGCONT)
        time.sleep(0.1)
        job.communicate(b"\n", PATIENCE)
    assert job.returncode == 0
