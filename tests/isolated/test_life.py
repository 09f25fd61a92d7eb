"""How an isolated process starts and ends, and what it is safe from."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import BLOCKERS, PATIENCE, eventually, held, put
from support.isolated_objects import Worker
from support.programs import source_of


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def shared_files():
    """The inodes of the files for children that this process maps or has open."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "hostline-isolated" in line}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "hostline-isolated" in os.readlink(link):
                inodes.add(link.stat().st_ino)
    return inodes


def test_blocking_with_the_gil_is_never_noticed(run_script):
    def child():
        sys.setswitchinterval(100)
        worker, stream, x, y = hl.Isolated(Worker, 3), cu.Stream(), cu.zeros(4), cu.zeros(4)
        cu.add(stream, x, 1)
        for block in BLOCKERS.values():
            unloaded = cu.UnloadedKernel()
            cu.spin(stream, 2e8)
            tasks = [hl.call(worker.times, x, out=y, stream=stream) for _ in range(50)]
            failing = hl.call(worker.fail_in_run, 0, stream=stream)
            block(stream, x, unloaded)
            [task.result() for task in tasks]
            with pytest.raises(hl.CallbackError) as raised:
                failing.result()
            assert type(raised.value.__cause__) is KeyError
        assert hl.asview(y).numpy().all()

    run_script(child)


def test_its_death_fails_its_calls(device):
    worker, streams = hl.Isolated(Worker), [device.create_stream() for _ in range(2)]
    out = put([1], device)
    running = hl.call(worker.block, "started", stream=streams[0], max_stall=1000)
    queued = hl.call(worker.times, out, out=out, on_error=7, stream=streams[0], max_stall=1000)
    assert worker.wait("started")
    if device.kind == "cpu":
        os.kill(worker.pid, signal.SIGKILL)
        fate = "has died, with signal: 9"
    else:
        fate = "has died, with exit status: 3"
        with pytest.raises(hl.Error, match=fate):
            worker.die()
    for task in running, queued, hl.call(worker.echo, stream=streams[1]):
        with pytest.raises(hl.CallbackError, match=f"process {worker.pid} {fate}"):
            task.result(PATIENCE)
    assert out.numpy() == 7 and fate in repr(worker)
    assert hl.call(int, stream=streams[0]).result(PATIENCE) == 0
    worker.close()


def test_a_large_call_is_queued_at_once_behind_a_parked_stream(device):
    stream, x = device.create_stream(), put(np.arange(100_000), device)
    queued = threading.Event()
    with hl.Isolated(Worker, 3) as worker:
        parked = hl.call(queued.wait, PATIENCE, stream=stream)
        tasks = [hl.call(worker.times, x, out=x, stream=stream) for _ in range(2)]
        queued.set()
        assert parked.result(PATIENCE), "queuing waited for the stream"
        tasks[1].result(PATIENCE)
    np.testing.assert_array_equal(x.numpy(), np.arange(100_000) * 9)


def test_a_factory_that_dies():
    with pytest.raises(hl.Error, match="has died, with exit status: 5"):
        hl.Isolated(os._exit, 5)


def test_close_drains_and_leaves_nothing(stream):
    before = shared_files()
    with hl.Isolated(Worker, 2) as worker:
        x = put([1], stream.device)
        hl.call(time.sleep, 0.1, stream=stream)
        tasks = [hl.call(worker.times, x, out=x, stream=stream) for _ in range(10)]
        assert shared_files() - before
    assert has_ended(worker.pid) and [task.result(PATIENCE) for task in tasks] == [None] * 10
    assert x.numpy() == 1024
    for use in worker.echo, partial(hl.call, worker.echo, stream=stream):
        with pytest.raises(hl.Error, match="was closed"):
            use()
    worker.close()
    del worker, use
    eventually(lambda: shared_files() <= before)


def test_close_fails_what_is_left_at_its_timeout(cuda):
    worker, stream, replayed = hl.Isolated(Worker), cuda.create_stream(), cu.Stream()
    with cu.capture(replayed) as graph:
        tasks = [hl.call(worker.echo, stream=replayed)]
    tasks += [hl.call(worker.block, "started", stream=stream, max_stall=1000) for _ in range(2)]
    assert worker.wait("started")
    worker.close(timeout=0.01)
    assert has_ended(worker.pid)
    graph.replay()
    replayed.synchronize()
    for task in tasks:
        with pytest.raises(hl.CallbackError, match="was closed"):
            task.result(PATIENCE)


def test_close_does_not_wait_for_a_recorded_call(device):
    worker, commands = hl.Isolated(Worker), device.create_command_buffer()
    commands.call(worker.echo)
    commands.end()
    worker.close(timeout=None)
    assert has_ended(worker.pid)


def test_calls_keep_it_alive_and_then_it_ends(stream):
    made = []
    thread = threading.Thread(target=lambda: made.append(hl.Isolated(Worker, 2)))
    thread.start()
    thread.join()
    pid = made[0].pid
    with held(stream):
        task = hl.call(made.pop().times, 4, stream=stream)
    assert task.result(PATIENCE) == 8
    eventually(lambda: has_ended(pid))


def test_it_uses_no_cpu_when_idle():
    def wakeups():
        return [path.read_text() for path in Path(f"/proc/{worker.pid}/task").glob("*/schedstat")]

    def is_quiet():
        before = wakeups()
        time.sleep(0.3)
        return before and wakeups() == before

    with hl.Isolated(Worker) as worker:
        eventually(is_quiet)


def test_it_dies_with_a_killed_parent_that_has_forked():
    def child():
        worker = hl.Isolated(Worker)
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        hl.call(worker.block, "started", stream=hl.device("cpu").stream)
        worker.wait("started")
        print(worker.pid, flush=True)
        time.sleep(1000)

    script = source_of(child)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        try:
            pid = int(parent.stdout.readline())
            assert "/dev/shm" not in Path(f"/proc/{pid}/maps").read_text()
        finally:
            parent.kill()
        eventually(lambda: has_ended(pid))


def test_a_forked_process_can_neither_use_it_nor_harm_it(run_script):
    def child():
        worker, _go, out = hl.Isolated(Worker, 2), threading.Event(), np.zeros(2)
        task = hl.call(worker.times, np.ones(2), out=out, join=False)
        task.result()
        if (child := os.fork()) == 0:
            for use in worker.echo, lambda: hl.call(worker.echo):
                try:
                    use()
                    os._exit(1)
                except hl.Error as error:
                    assert "fork" in str(error), error
            worker.close()
            del worker, task, use
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        task.join()
        assert out.tolist() == [2, 2] and worker.times(2) == 4

    run_script(child)


def test_ctrl_c_ends_the_wait_and_not_the_process(run_script):
    def child():
        os.setpgid(0, 0)
        worker = hl.Isolated(Worker, 2)
        threading.Thread(target=lambda: worker.wait("go") and os.killpg(0, signal.SIGINT)).start()
        try:
            worker.block("go")
            raise AssertionError
        except KeyboardInterrupt:
            assert worker.times(2) == 4

    run_script(child)


@pytest.mark.parametrize("wait", ["in a call", "in a direct call", "at the end"])
def test_ctrl_c_leaves_a_with_block_without_draining(run_script, wait):
    def child(wait):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with hl.Isolated(__import__, "time") as worker:
                task = hl.call(worker.sleep, 30, stream=hl.device("cpu").create_stream())
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                start = time.monotonic()
                if wait == "in a call":
                    hl.call(worker.sleep, 30)
                elif wait == "in a direct call":
                    worker.sleep(30)
            raise AssertionError
        except KeyboardInterrupt:
            # Draining would take ten seconds.
            assert time.monotonic() - start < 5
        eventually(lambda: task.done() and not os.path.exists(f"/proc/{worker.pid}"))

    # The calls that the block has cut off are never raised.
    run_script(child, wait, status=1)


def test_forks_at_any_moment(run_script):
    def child():
        worker, stream, stop = hl.Isolated(Worker), hl.device("cpu").create_stream(), False

        def churn():
            while not stop:
                hl.call(worker.times, np.ones(9), stream=stream).result()
                worker.echo()

        threads = [threading.Thread(target=it) for it in (churn, lambda: hl.Isolated(Worker))]
        [thread.start() for thread in threads]
        for _ in range(40):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                try:
                    hl.restart(worker)
                except hl.Error as error:
                    worker.close()
                    os._exit("fork" not in str(error) or "parent's" not in repr(worker))
                os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
        stop = True
        [thread.join() for thread in threads]
        assert worker.times(2) == 2

    run_script(child)


def test_exit_drains_for_a_bounded_time(run_script):
    def child():
        stream = hl.device("cpu").stream
        printer, worker = hl.Isolated(eval, "print"), hl.Isolated(Worker)
        print(printer.pid, worker.pid, flush=True)
        hl.call(time.sleep, 0.1, stream=stream)
        hl.call(printer, "drained", stream=stream)
        hl.call(worker.block, "for ever", stream=stream, max_stall=1000)
        raise KeyError("an uncaught exception leaves the work two seconds")

    result = run_script(child, timeout=PATIENCE, status=1)
    *pids, drained = result.stdout.split()
    assert drained == "drained" and "the process is exiting" in result.stderr
    assert all(has_ended(pid) for pid in pids)


def main_script():
    print("imported as", __name__, flush=True)

    @dataclasses.dataclass
    class Point:
        x: int

        def moved(self, by):
            return Point(self.x + by.x)

        def fail(self):
            raise Lost

    class Lost(Exception):
        pass

    if __name__ == "__main__":
        assert hl.Isolated(Worker, 2).times(2) == 4
        point = hl.Isolated(Point, 1)
        assert point.moved(Point(2)) == hl.call(point.moved, Point(2)).result() == Point(3)
        try:
            point.fail()
        except Lost:
            print("caught")


@pytest.mark.parametrize("as_module", [False, True])
def test_the_main_script_is_imported_only_for_what_it_defines(tmp_path, as_module):
    (tmp_path / "script.py").write_text(source_of(main_script))
    command = [sys.executable, *(["-m", "script"] if as_module else ["script.py"])]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=PATIENCE)
    assert lines.splitlines() == ["imported as __main__", "imported as __mp_main__", "caught"]


def test_a_main_script_with_no_guard_is_refused(run_script, tmp_path):
    unguarded = source_of(main_script).replace("__name__ == '__main__'", "True")
    (tmp_path / "script.py").write_text(unguarded)
    assert (
        "that starts it under `if __name__" in run_script(tmp_path / "script.py", status=1).stderr
    )


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGHUP"])
def test_it_outlives_just_the_signals_that_its_parent_outlives(name):
    number = getattr(signal, name)
    with hl.Isolated(list, [7]) as worker:
        original = signal.getsignal(number)
        try:
            for handler in (lambda *_: None), signal.SIG_IGN:
                signal.signal(number, handler)
                os.kill(worker.pid, number)
                time.sleep(0.05)
                assert worker.copy() == [7]
            signal.signal(number, signal.SIG_DFL)
            os.kill(worker.pid, number)
            eventually(lambda: f"has died, with signal: {number}" in repr(worker))
        finally:
            signal.signal(number, original)


def test_a_breakpoint_is_refused_by_name():
    with (
        hl.Isolated(lambda: breakpoint) as worker,
        pytest.raises(RuntimeError, match="no terminal"),
    ):
        worker()


def test_the_shared_file_stays_as_short_as_what_is_in_use():
    """Where a part of a file cannot be freed, its length is its memory."""
    before = shared_files()
    with hl.Isolated(lambda: len) as worker:
        (inode,) = shared_files() - before
        links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
        file = next(link for link in links if link.stat().st_ino == inode)
        lengths = []
        for _ in range(4):
            for nbytes in 100 << 20, 170 << 20:
                assert hl.call(worker, np.zeros(nbytes, np.uint8)).result() == nbytes
            lengths.append(file.stat().st_size)
    assert lengths[-1] == lengths[1]
