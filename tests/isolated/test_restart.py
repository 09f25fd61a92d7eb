"""Building an isolated object again."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually, held, put
from support.isolated_objects import Worker


def kill(worker):
    os.kill(worker.pid, signal.SIGKILL)
    eventually(lambda: "has died" in repr(worker))


def test_recorded_calls_go_on_after_a_death(device):
    with hl.Isolated(Worker, 2) as worker:
        times, x = worker.times, put(np.ones(20_000, "int32"), device)
        commands = device.create_command_buffer()
        commands.call(times, x, out=x, on_error=1)
        commands.end()

        def replay():
            done = device.create_semaphore()
            device.queue_execute([commands, commands], signal=[(done, 1)])
            assert done.wait(1, PATIENCE)
            return set(x.numpy())

        assert replay() == {4}
        first = worker.pid
        kill(worker)
        with pytest.raises(hl.SemaphoreError, match="has died.*hl.restart"):
            replay()
        hl.restart(worker)
        assert worker.pid != first and replay() == {4} and times(3) == 6


def test_a_graph_goes_on_after_a_hang(cuda):
    stream, x = cu.Stream(), put([1], cuda)
    with hl.Isolated(Worker, 3) as worker:
        with cu.capture(stream) as graph:
            task = hl.call(worker.times_unless_hung, x, out=x, stream=stream, max_stall=2)
        worker.open("hang")
        graph.replay()
        assert worker.wait("hung")
        hl.restart(worker)
        stream.synchronize()
        with pytest.raises(hl.CallbackError):
            task.result()
        hl.copy(np.array([1]), x)
        graph.replay(times=3)
        hl.as_stream(stream).synchronize(PATIENCE)
        assert (task.runs, x.numpy().item()) == (4, 27)


def test_unfinished_calls_fail_and_the_object_starts_afresh():
    streams, scale = [hl.device("cpu").create_stream() for _ in "ab"], [1]
    with hl.Isolated(Worker, scale) as worker, ThreadPoolExecutor(2) as threads:
        scale.append(2)
        worker.keep("state")
        running = hl.call(worker.block, "started", stream=streams[0])
        assert worker.wait("started")
        with held(streams[1]):
            queued = hl.call(worker.keep, "meant for the old object", stream=streams[1])
            list(threads.map(hl.restart, [worker] * 2))
        for task in running, queued:
            with pytest.raises(hl.CallbackError, match="killed by a restart"):
                task.result(PATIENCE)
        assert worker.take_kept() == [] and worker.times(2) == [1, 1]


def test_a_restart_that_fails_can_be_tried_again(tmp_path):
    path = tmp_path / "grammar"
    path.write_text("old")
    memory = hl.Buffer(4, "cpu", shareable=True)
    with hl.Isolated(lambda memory: path.read_text() * memory.nbytes, memory) as text:
        del memory
        path.unlink()
        with pytest.raises(FileNotFoundError):
            hl.restart(text)
        with pytest.raises(hl.Error, match="hl.restart"):
            text.upper()
        path.write_text("n")
        hl.restart(text)
        assert text.upper() == "NNNN"
        with pytest.raises(TypeError, match="an Isolated itself"):
            hl.restart(text.upper)
    with pytest.raises(hl.Error, match="was closed"):
        hl.restart(text)
