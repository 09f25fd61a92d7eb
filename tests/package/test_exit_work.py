"""At the exit, queued work runs to its end, and a failure that was never raised sets the status."""

import contextlib
import os
import signal
import sys
import threading
import time

import pytest

import hostline as hl
from support.call_tools import PATIENCE, explode, held
from support.programs import source_of


def mark(text):
    os.write(1, text.encode())


def test_work_runs_to_its_end_before_executors_shut_down(run_script, device):
    def program(uri):
        from concurrent.futures import ThreadPoolExecutor

        device, pool = hl.device(uri), ThreadPoolExecutor(1)
        stream, line = device.create_stream(), device.create_semaphore()
        # This takes longer than the exit waits while nothing runs.
        hl.call(time.sleep, 2.2, stream=stream)
        hl.call(lambda: pool.submit(mark, "call ").result(), stream=stream)
        last = hl.notify(mark, "notify ", stream=stream)
        last.add_done_callback(lambda _: (time.sleep(0.1), mark("done "), line.signal(1)))
        for step in range(1, 4):
            device.queue_call(mark, f"queue{step} ", wait=(line, step), signal=(line, step + 1))

    result = run_script(program, device.uri)
    assert (result.stdout, result.stderr) == ("call notify done queue1 queue2 queue3 ", "")


def test_work_that_nobody_releases_is_dropped_named_and_fails_its_semaphore(run_script, device):
    def program(uri):
        device = hl.device(uri)
        stream, never, written = device.create_stream(), *map(device.create_semaphore, (0, 0))
        stream.wait(never, 1, max_stall=1000)
        hl.call(print, "ran", stream=stream, name="save", on_error=0)
        stream.signal(written, 1)
        device.queue_call(print, "ran", wait=(never, 1), name="upload")
        hl._core._finish_work(is_abrupt=False)
        hl._core._shut_down()
        print(written)

    result = run_script(program, device.uri)
    assert "ran" not in result.stdout and "has failed" in result.stdout
    assert "save failed" in result.stderr and "upload failed" in result.stderr


def test_a_thread_that_outlives_the_main_one_can_still_release_work(run_script):
    def program():
        device = hl.device("cpu")
        go = device.create_semaphore()
        device.queue_call(lambda: (time.sleep(0.3), mark("ran")), wait=(go, 1))
        # The main thread counts as ended only once the first wait has given up.
        threading.Thread(target=lambda: (threading.main_thread().join(), go.signal(1))).start()

    result = run_script(program)
    assert (result.stdout, result.stderr) == ("ran", "")


def test_a_daemon_thread_s_calls_do_not_keep_the_exit_waiting_for_stuck_work(run_script):
    def program():
        device = hl.device("cpu")
        never = device.create_semaphore()
        device.queue_call(mark, "ran", wait=(never, 1), name="upload")

        def keep_calling():
            with contextlib.suppress(hl.Error):
                while True:
                    hl.call(time.sleep, 0.02, stream=device.stream, on_error=0).result()

        threading.Thread(target=keep_calling, daemon=True).start()

    result = run_script(program, env={"HOSTLINE_MAX_STALL": "1"}, timeout=60)
    assert result.stdout == "" and "upload failed" in result.stderr


def test_a_stuck_notification_gets_the_default_max_stall(run_script):
    def program():
        stream = hl.device("cpu").stream
        hl.notify(threading.Event().wait, stream=stream, name="stuck")
        hl.notify(mark, "next", stream=stream)

    result = run_script(program, status=1, env={"HOSTLINE_MAX_STALL": "0.3"})
    assert result.stdout == "next" and "stuck failed" in result.stderr
    assert "leaked" not in result.stderr


@pytest.mark.parametrize("ending", ["exception", "Ctrl-C at the exit"])
def test_an_abrupt_end_does_not_wait_for_long_work(run_script, ending):
    def program(ending):
        def block():
            if ending != "exception":
                while sys._current_frames()[main].f_code.co_name != "_shut_down_threads":
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1000)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        main = threading.get_ident()
        hl.call(block, stream=hl.device("cpu").stream, max_stall=1000, name="long")
        assert ending != "exception"

    printed = run_script(program, ending, status=1, timeout=PATIENCE).stderr
    assert "long failed" in printed and "leaked" not in printed


@pytest.mark.parametrize(
    ("ending", "status"),
    [("return", 1), ("exit 0", 1), ("exit 3", 3), ("check", 0), ("semaphore", 0), ("planned", 0)],
)
def test_a_failure_that_was_never_raised_turns_status_0_into_1(run_script, ending, status):
    def program(ending):
        stream, done = hl.device("cpu").stream, hl.device("cpu").create_semaphore()
        with held(stream):
            _task = hl.call(explode, stream=stream, on_error=0 if ending == "planned" else None)
            stream.signal(done, 1)
        try:
            if ending == "check":
                stream.synchronize()
            elif ending == "semaphore":
                done.wait(1)
        except hl.Error:
            pass
        if ending.startswith("exit"):
            sys.exit(int(ending[-1]))

    run_script(program, ending, status=status)


@pytest.mark.parametrize("waits", [False, True])
def test_one_raised_failure_stands_for_all_of_a_queue(run_script, waits):
    def program(waits):
        device = hl.device("cpu")
        done = device.create_semaphore()
        for value in (1, 2):
            device.queue_call(explode, signal=(done, value))
        device.synchronize()
        if waits:
            with contextlib.suppress(hl.SemaphoreError):
                done.wait(2)

    run_script(program, waits, status=0 if waits else 1)


def produce(results, fails, status):
    stream = hl.device("cpu").stream
    results.put("first")
    hl.call(time.sleep, 0.2, stream=stream)
    hl.call(explode if fails else results.put, "last", stream=stream)
    sys.exit(status)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_multiprocessing_worker_finishes_its_work_too(run_script, tmp_path, method):
    def program(method):
        import multiprocessing

        if __name__ == "__main__":
            context = multiprocessing.get_context(method)
            results = context.Queue()
            for fails, status in [(False, 0), (True, 0), (True, 3)]:
                worker = context.Process(target=produce, args=(results, fails, status))
                worker.start()
                worker.join()
                print(worker.exitcode, end=" ")
            print(*(results.get(timeout=PATIENCE) for _ in range(2)))

    script = tmp_path / "program.py"
    script.write_text(source_of(program, method))
    assert run_script(script).stdout == "0 1 3 first last\n"
