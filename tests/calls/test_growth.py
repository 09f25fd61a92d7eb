"""Ten times the job costs about ten times as much, where a square would cost a hundred."""

import time

import numpy as np
import pytest

import hostline as hl
from support.call_tools import PATIENCE, explode, held


def rows(count, stream):
    table = hl.zeros((count, 4), "float32", stream.device)
    return tuple(table[index] for index in range(count))


def outputs(count, stream):
    outs, results = rows(count, stream), tuple(np.ones((count, 4), np.float32))
    hl.call(lambda: results, out=outs, stream=stream).result()
    assert outs[-1].numpy().tolist() == [1] * 4


def failed_outputs(count, stream):
    outs = rows(count, stream)
    with pytest.raises(hl.CallbackError, match="boom"):
        hl.call(explode, out=outs, on_error=2, stream=stream).result()
    assert outs[-1].numpy().tolist() == [2] * 4


def interleaved_arguments_as_outputs(count, stream):
    table = hl.zeros((2, count), "float32", stream.device)
    columns = tuple(table[:, index] for index in range(count))
    hl.fill(columns[0], 3, stream=stream)
    hl.call(lambda *args: args[::-1], *columns, out=columns, stream=stream).result()
    assert np.flatnonzero(table.numpy()[1]).tolist() == [count - 1]


def queued_calls(count, stream):
    seen = []
    with held(stream):
        for index in range(count):
            hl.call(seen.append, index, stream=stream)
    stream.synchronize(PATIENCE)
    assert seen == list(range(count))


def held_calls(count, stream):
    seen, semaphore = [], stream.device.create_semaphore()
    for index in reversed(range(count)):
        order = {"wait": [(semaphore, index + 1)], "signal": [(semaphore, index + 2)]}
        stream.device.queue_call(seen.append, index, **order)
    semaphore.signal(1)
    assert semaphore.wait(count + 1, PATIENCE)
    assert seen == list(range(count))


def check_growth(job, stream, count):
    def cost(count):
        start = time.process_time()
        job(count, stream)
        return time.process_time() - start

    assert cost(count) < 40 * max(cost(count // 10) for _ in range(2))


@pytest.mark.parametrize("job", [outputs, failed_outputs, interleaved_arguments_as_outputs])
def test_arrays(job, stream):
    check_growth(job, stream, 30_000 if stream.device.kind == "cpu" else 10_000)


@pytest.mark.parametrize("job", [queued_calls, held_calls])
def test_queued_work(job):
    check_growth(job, hl.device("cpu").create_stream(), 30_000)


def test_releasing_many_of_hostline_s_own_objects_needs_no_deep_stack(run_script):
    def program():
        device = hl.device("cpu")
        commands = device.create_command_buffer()
        for _ in range(30_000):
            commands.call(id, device.create_semaphore())
        del commands
        print("released")

    assert run_script(program).stdout == "released\n"
