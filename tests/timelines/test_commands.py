"""Command buffers and the debug sink."""

import gc
import weakref

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually_dead, explode, held, put
from support.samples import assert_same, noise, on


def execute(device, commands):
    done = device.create_semaphore()
    device.queue_execute(commands, signal=[(done, 1)])
    assert done.wait(1, PATIENCE)


@pytest.fixture
def traces(device):
    seen = []
    device.debug_sink = lambda key, arrays: seen.append((key, arrays))
    yield seen
    device.debug_sink = None


def test_commands_run_in_order_each_time(device):
    values = noise((4, 6), "float32")
    source, target = on(device, values), hl.zeros((6, 4), "float32", device)
    commands = device.create_command_buffer()
    commands.fill(source[1], 2.5)
    commands.copy(source.transpose(), target)
    commands.fill(source, 0)
    commands.end()
    assert not target.numpy().any()
    for expected in (values, np.zeros_like(values)):
        execute(device, commands)
        expected[1] = 2.5
        assert_same(target, expected.T)


def test_a_list_runs_one_after_another_and_counts_runs(device):
    x, runs = put([1], device), []
    double, add = device.create_command_buffer(), device.create_command_buffer()
    double.call(lambda x: x * 2, x, out=x)
    add.call(lambda x: runs.append(hl.current_run()) or x + 1, x, out=x)
    empty = device.create_command_buffer()
    for commands in (double, add, empty):
        commands.end()
    execute(device, [add, double, empty, add, double])
    execute(device, (empty,))
    execute(device, add)
    assert (x.numpy(), runs) == ([11], [0, 1, 2])


def test_a_failed_run_fails_its_own_signal_alone(device):
    out, after = put([0], device), put([0], device)
    commands = device.create_command_buffer()
    commands.call(lambda: explode() if hl.current_run() == 1 else [7], out=out, on_error=-1)
    commands.copy(out, after)
    commands.end()
    execute(device, commands)
    with pytest.raises(hl.SemaphoreError, match="boom"):
        execute(device, commands)
    assert after.numpy() == [-1]
    execute(device, commands)
    assert after.numpy() == [7]


def test_runs_at_the_same_time_each_get_their_own_failure(device):
    commands = device.create_command_buffer()
    commands.call(lambda: explode() if hl.current_run() % 2 else None)
    commands.end()
    signals = [device.create_semaphore() for _ in range(10)]
    for semaphore in signals:
        device.queue_execute(commands, signal=[(semaphore, 1)])
    device.synchronize()
    assert sum("failed" in repr(it) for it in signals) == 5
    with pytest.raises(hl.SemaphoreError):
        hl.Fence.join([(it, 1) for it in signals]).wait()


def test_queued_commands_keep_what_they_recorded(device):
    go, values, result = device.create_semaphore(), np.arange(4), np.zeros(4, np.int64)
    alive, staged = weakref.ref(values), hl.empty(4, "int64", device)
    commands = device.create_command_buffer()
    commands.copy(values, staged)
    commands.copy(staged, result)
    commands.end()
    device.queue_execute(commands, wait=[(go, 1)], signal=[(go, 2)])
    del commands, values, staged
    gc.collect(0)
    go.signal(1)
    assert go.wait(2, PATIENCE)
    assert result.tolist() == [0, 1, 2, 3]
    eventually_dead(alive)


def test_misuse_leaves_the_recording_as_it_was(device):
    x, commands = put(np.int8([1, 2]), device), device.create_command_buffer()
    commands.fill(x[0], 9)
    for misuse, error, words in [
        (lambda: device.queue_execute(commands), ValueError, r"call end\(\) first"),
        (lambda: device.queue_execute([x]), TypeError, "CommandBuffer"),
        (lambda: commands.copy(x, x[:1]), ValueError, "shape"),
        (lambda: commands.fill(x, 300), ValueError, "300"),
        (lambda: commands.fill(x, [1, 2]), ValueError, "give a number"),
        (lambda: commands.call(3), TypeError, "callable"),
        (lambda: commands.trace(3, x), TypeError, "key"),
        (lambda: commands.trace("key", "text"), TypeError, "an array"),
    ]:
        with pytest.raises(error, match=words):
            misuse()
    commands.end()
    for late in (
        lambda: commands.copy(x, x),
        lambda: commands.fill(x, 0),
        lambda: commands.call(int),
        lambda: commands.trace("key", x),
        commands.end,
    ):
        with pytest.raises(ValueError, match="ended"):
            late()
    execute(device, commands)
    assert x.numpy().tolist() == [9, 2]


def test_commands_do_not_run_on_other_hardware(cuda):
    commands = cuda.create_command_buffer()
    commands.end()
    with pytest.raises(ValueError, match="is for cuda:0 and cannot run on cpu"):
        hl.device("cpu").queue_execute(commands)


def test_commands_can_use_a_queued_allocation_until_its_release(device):
    line, result = device.create_semaphore(), hl.Buffer(5, device)
    buffer = device.queue_alloca(4, wait=(line, 1), signal=(line, 2))
    commands = device.create_command_buffer()
    commands.fill(buffer, 3)
    commands.copy(buffer, result)
    commands.end()
    device.queue_execute(commands, wait=(line, 2), signal=(line, 3))
    device.queue_dealloca(buffer, wait=(line, 3), signal=(line, 4))
    line.signal(1)
    assert line.wait(4, PATIENCE)
    assert result.view(5, "uint8").numpy().tolist() == [3, 3, 3, 3, 0]
    with pytest.raises(ValueError, match="has been released"):
        device.queue_execute(commands)


@pytest.mark.standin
def test_a_run_on_a_gpu_is_one_graph_launch(cuda):
    x, commands = put(np.arange(8), cuda), cuda.create_command_buffer()
    for index in range(7):
        commands.copy(x[index], x[index + 1])
    commands.end()
    before = [cu.standin.calls(name) for name in ("cuGraphLaunch", "cuMemcpyAsync")]
    execute(cuda, commands)
    assert [cu.standin.calls("cuGraphLaunch") - 1, cu.standin.calls("cuMemcpyAsync")] == before
    assert not x.numpy().any()


def test_recorded_traces_are_snapshots_delivered_before_the_signal(device, traces):
    x, commands = put([1, 2], device), device.create_command_buffer()
    commands.trace("before", x, x[0])
    commands.fill(x, 7)
    commands.trace("after", x)
    commands.end()
    execute(device, [commands, commands])
    assert [(key, [array.tolist() for array in arrays]) for key, arrays in traces] == [
        ("before", [[1, 2], 1]),
        ("after", [[7, 7]]),
        ("before", [[7, 7], 7]),
        ("after", [[7, 7]]),
    ]


def test_an_eager_trace_follows_its_stream(stream, traces):
    x, y = put([1], stream.device), put([2], stream.device)
    with held(stream):
        hl.copy(y, x, stream=stream)
        stream.device.trace("x", x, stream=stream)
        assert traces == []
    stream.synchronize()
    assert [(key, arrays[0].item()) for key, arrays in traces] == [("x", 2)]


def test_the_default_sink_prints_and_a_sink_can_fail(device, capsys):
    assert device.debug_sink is None
    device.trace("logits", put(np.float16([1.5, 2]), device))
    device.synchronize()
    assert capsys.readouterr().err == "=== logits ===\nfloat16 (2,)\n[1.5 2. ]\n"
    with pytest.raises(TypeError, match="debug_sink must be a function"):
        device.debug_sink = 3
    own = hl.driver(device.kind).create_default_device()
    own.debug_sink = explode
    commands = own.create_command_buffer()
    commands.trace("key")
    commands.end()
    with pytest.raises(hl.SemaphoreError, match=r"debug_sink failed.*ValueError: boom"):
        execute(own, commands)
