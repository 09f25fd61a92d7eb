"""A whole step in a command buffer, and `Stream.execute`."""

import contextvars
import gc
import threading
import time
import weakref

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import (
    PATIENCE,
    SHORT_STALL,
    eventually,
    eventually_dead,
    explode,
    held,
    put,
)


def test_runs_take_their_places_in_the_stream(device, stream):
    x, seen, commands = put([0], device), [], device.create_command_buffer()
    call = commands.call(lambda a: a * 10, x, out=x)
    note = commands.notify(lambda a: seen.append((hl.current_run(), a[0])), x)
    commands.end()
    with held(stream):
        for digit in 1, 2, 3:
            hl.call(np.add, x, digit, out=x, stream=stream)
            stream.execute(commands)
        assert not call.done()
    stream.synchronize()
    assert seen == [(0, 10), (1, 120), (2, 1230)]
    assert (call.runs, note.runs, call.done(), call.result()) == (3, 3, True, None)


def test_work_overlaps_an_unjoined_call(device, stream):
    x, out, commands = put([1], device), put([0], device), device.create_command_buffer()
    between = (
        hl.zeros(1, "int64", "cuda", pinned=True) if device.kind == "cuda" else put([0], "cpu")
    )

    def wait_for_the_copy(a):
        eventually(lambda: np.from_dlpack(between)[0] == 5)
        return a + 1

    task = commands.call(wait_for_the_copy, x, out=out, join=False)
    commands.fill(x, 5)
    commands.copy(x, between)
    commands.join(task)
    commands.copy(out, x)
    commands.end()
    stream.execute(commands)
    stream.synchronize()
    assert x.numpy()[0] == 2


def test_a_failure_is_raised_once_and_the_rest_runs(device, stream):
    x, y, commands = put([1], device), put([0], device), device.create_command_buffer()
    task = commands.call(explode, out=x, on_error=7, name="grammar")
    commands.copy(x, y)
    commands.end()
    stream.execute(commands), stream.execute(commands)
    with pytest.raises(hl.CallbackError, match="grammar failed in replay 0"):
        stream.synchronize()
    with pytest.raises(hl.CallbackError, match="replay 1") as caught:
        task.result()
    assert (caught.value.run, str(caught.value.__cause__), y.numpy()[0]) == (1, "boom", 7)


def test_a_queued_run_keeps_the_buffer_and_then_lets_go(device, stream):
    x, commands, seen = put([3], device), device.create_command_buffer(), []
    reference = weakref.ref(fn := lambda a: seen.append(a[0]))
    commands.call(fn, x)
    commands.end()
    with held(stream):
        stream.execute(commands)
        del commands, fn, x
        gc.collect()
    stream.synchronize()
    assert seen == [3]
    eventually_dead(reference)


def test_misuse_leaves_the_buffer_and_the_stream_usable(device, stream):
    x, commands, other = put([0], device), *(device.create_command_buffer() for _ in range(2))
    task = commands.call(lambda a: a + 1, x, out=x, join=False, name="late")
    refusals = [
        (lambda: stream.execute(commands), ValueError, r"call end\(\) first"),
        (lambda: stream.execute([commands]), TypeError, "must be a CommandBuffer"),
        (commands.end, ValueError, "late has join=False and no join"),
        (task.join, ValueError, r"commands\.join\(task\)"),
        (lambda: other.join(task), ValueError, "this command buffer has no unjoined call"),
        (lambda: commands.join(None), TypeError, "must be a Task"),
        (lambda: commands.launch(3), TypeError, "a function of a stream"),
    ]
    for misuse, error, message in refusals:
        with pytest.raises(error, match=message):
            misuse()
    commands.join(task)
    with pytest.raises(ValueError, match="join it once"):
        commands.join(task)
    commands.end()
    for record in commands.notify, commands.launch:
        with pytest.raises(ValueError, match="has ended"):
            record(print)
    with pytest.raises(ValueError, match="on its own device"):
        hl.device("cpu" if device.kind == "cuda" else "cuda").stream.execute(commands)
    if device.kind == "cuda":
        with cu.capture(raw := cu.Stream()), pytest.raises(ValueError, match="being captured"):
            hl.as_stream(raw).execute(commands)
    stream.execute(commands)
    stream.synchronize()
    assert x.numpy()[0] == 1


def test_each_run_raises_the_version_of_the_tensors_that_it_writes(device, stream):
    torch = pytest.importorskip("torch")
    x, commands = torch.zeros(1, device=device.kind), device.create_command_buffer()
    commands.call(lambda: [1.0], out=x)
    commands.end()
    version = x._version
    stream.execute(commands)
    stream.synchronize()
    assert x._version > version


def test_what_a_launch_queues_is_done_before_the_next_command(device, stream):
    x, seen, launches, commands = put([0], device), [], [], device.create_command_buffer()
    step = contextvars.ContextVar("step")

    def launch(on):
        launches.append(on.device)
        hl.call(np.add, x, step.get(), out=x, stream=on)
        hl.convert(x, x, scale=2, stream=on)

    step.set(1)
    commands.launch(launch)
    step.set(100)
    commands.notify(lambda a: seen.append(a[0]), x)
    assert launches == []
    commands.end()
    for _ in range(3):
        stream.execute(commands)
    stream.synchronize()
    assert seen == [2, 6, 14]
    assert launches == [device] * (1 if device.kind == "cuda" else 3)


def test_on_a_gpu_end_raises_what_a_launch_raises_and_can_be_tried_again(cuda):
    x, commands, problems = put([0], cuda), cuda.create_command_buffer(), [KeyError("first")]

    def launch(_):
        if problems:
            raise problems.pop()

    task = commands.call(lambda a: a + 1, x, out=x)
    commands.launch(launch)
    with pytest.raises(KeyError, match="first"):
        commands.end()
    commands.end()
    cuda.stream.execute(commands)
    cuda.stream.synchronize()
    assert (x.numpy()[0], task.runs) == (1, 1)


def test_the_streams_that_launches_see_are_reused_and_outlive_their_buffers(cuda):
    handles = []

    def record():
        commands = cuda.create_command_buffer()
        commands.launch(lambda on: handles.append(on.__cuda_stream__()[1]))
        commands.end()
        return commands

    _first = record()
    for _ in range(20):
        record()
    assert len(set(handles)) == 2 and cu.Stream(handle=handles[-1]).query()


async def awaited(_):
    pass


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (explode, "boom"),
        (awaited, "coroutine"),
        (lambda on: on.synchronize(), "deadlock"),
        (lambda on: hl.call(explode, stream=on), "boom"),
    ],
)
def test_on_the_cpu_a_launch_fails_as_a_call_does(launch, message):
    cpu, x = hl.device("cpu"), np.zeros(1)
    commands, stream = cpu.create_command_buffer(), cpu.create_stream()
    commands.launch(launch)
    commands.fill(x, 1)
    commands.end()
    stream.execute(commands)
    with pytest.raises(hl.CallbackError, match=message):
        stream.synchronize()
    assert x[0] == 1


def test_a_wait_in_a_launch_on_a_gpu_is_refused(cuda):
    commands = cuda.create_command_buffer()
    commands.launch(lambda on: on.synchronize())
    with pytest.raises((ValueError, hl.Error), match="captur"):
        commands.end()


def test_torchs_kernels_are_recorded_and_their_memory_is_private(device, stream):
    torch = pytest.importorskip("torch")
    x, commands = torch.ones(1000, device=device.kind), device.create_command_buffer()
    between, addresses = {}, []

    def first(_):
        between["x"] = x * 2
        addresses.append(between["x"].data_ptr())

    commands.launch(first)
    commands.call(lambda a: a + 1, x, out=x)
    commands.launch(lambda _: x.add_(between.pop("x")))
    before = torch.cuda.current_stream()
    commands.end()
    assert torch.cuda.current_stream() == before and x[0].item() == 1
    others = [torch.zeros(1000, device=device.kind) for _ in range(20)]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    stream.execute(commands), stream.execute(commands)
    stream.synchronize()
    assert x.tolist() == [13] * 1000 and not any(other.any() for other in others)
    if device.kind == "cuda":

        def is_reserved():
            torch.cuda.empty_cache()
            segments = torch.cuda.memory_snapshot()
            return any(0 <= addresses[0] - it["address"] < it["total_size"] for it in segments)

        assert is_reserved()
        del commands
        eventually(lambda: not is_reserved())


def test_cupys_work_is_recorded_and_its_memory_is_private(cuda):
    cupy = pytest.importorskip("cupy")
    x, y = cupy.asarray(np.arange(100)), cupy.asarray(np.zeros(100, int))
    commands, pool, stream = cuda.create_command_buffer(), cupy.get_default_memory_pool(), None

    def launch(on):
        nonlocal stream
        stream = (cupy.cuda.get_current_stream().ptr, on.__cuda_stream__()[1])
        between = cupy.empty_like(x)
        between.data.copy_from_device_async(x.data, x.nbytes, cupy.cuda.get_current_stream())
        hl.copy(between, y)

    commands.launch(launch)
    before = pool.total_bytes()
    pool.free_all_blocks()
    commands.end()
    assert stream[0] == stream[1] != cupy.cuda.get_current_stream().ptr
    assert pool.total_bytes() <= before and pool.n_free_blocks() == 0 and not y.get().any()
    cuda.stream.execute(commands)
    cuda.stream.synchronize()
    assert y.get().tolist() == list(range(100))


@pytest.mark.parametrize("on_queue", [False, True])
def test_a_run_fails_at_once_while_a_function_that_timed_out_still_runs(device, stream, on_queue):
    x, commands = put([0], device), device.create_command_buffer()
    entered, go = [], threading.Event()

    def slow():
        entered.append(hl.current_run())
        go.wait(PATIENCE)
        return [hl.current_run()]

    def run():
        if not on_queue:
            return stream.execute(commands), stream.synchronize()
        device.queue_execute(commands, signal=(done := device.create_semaphore(), 1))
        return done.wait(1, PATIENCE)

    task = commands.call(slow, out=x, on_error=-1, max_stall=SHORT_STALL)
    commands.end()
    for message in "max_stall", "still run":
        with pytest.raises(hl.Error, match=message):
            run()
    assert (entered, x.numpy()[0]) == ([0], -1)
    go.set()

    def succeeds():
        try:
            return run()
        except hl.Error:
            return False

    eventually(succeeds)
    assert x.numpy()[0] == task.runs - 1 == entered[1]


def test_work_that_names_no_stream_inside_a_launch_goes_to_its_stream(device, stream):
    x, commands = put([0], device), device.create_command_buffer()

    def launch(on):
        assert hl.current_stream(device) == on
        hl.call(lambda a: time.sleep(0.01) or a + 1, x, out=x, stream=on)
        hl.convert(x, x, scale=2)
        hl.call(np.add, x, 1, out=x)

    commands.launch(launch)
    commands.end()
    for _ in range(2):
        stream.execute(commands)
    stream.synchronize()
    assert x.numpy()[0] == 9 and hl.current_stream(device) == device.stream


def test_a_launch_without_a_framework_has_a_current_stream(cuda, run_script):
    def child():
        gpu = hl.device("cuda")
        commands, x = gpu.create_command_buffer(), put([0], gpu)
        commands.launch(lambda _: hl.call(np.add, x, 1, out=x))
        commands.end()
        gpu.stream.execute(commands), gpu.stream.execute(commands)
        assert x.numpy()[0] == 2

    run_script(child)


@pytest.mark.parametrize("work", ["call", "copy"])
def test_a_failure_inside_a_launch_fails_the_signals_of_its_run(device, work):
    x, y, index = put([1, 2], device), put([0], device), put([0], device)
    commands, done = device.create_command_buffer(), device.create_semaphore()
    queue = {
        "call": lambda on: hl.call(lambda i: [0][i[0]], index, stream=on),
        "copy": lambda on: hl.copy(hl.select(x, index), y, stream=on),
    }
    commands.launch(queue[work])
    commands.end()
    device.queue_execute(commands, signal=(done, 1))
    assert done.wait(1, PATIENCE)
    hl.fill(index, 7)
    device.synchronize()
    device.queue_execute(commands, signal=(done, 2))
    with pytest.raises(hl.SemaphoreError, match="out of range"):
        done.wait(2, PATIENCE)


def test_a_call_inside_a_launch_keeps_its_plan_for_failure(device, stream):
    x, commands, done = put([1], device), device.create_command_buffer(), device.create_semaphore()
    commands.launch(lambda on: hl.call(explode, out=x, on_error=-1, stream=on))
    commands.end()
    stream.execute(commands)
    stream.signal(done, 1)
    assert done.wait(1, PATIENCE)
    with pytest.raises(hl.CallbackError, match="explode failed") as caught:
        stream.synchronize(PATIENCE)
    assert isinstance(caught.value.__cause__, ValueError) and x.numpy() == [-1]
