"""`spin=False`: a GPU's stream waits in a stream memory operation, and no kernel spins."""

import threading
import time

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually, explode, put, take_failures

# The kernel carries the first, and the second goes by copies.
SIZES = [256, 20_000]


def call_and_join(stream, fn, *args, join, **keywords):
    task = hl.call(fn, *args, stream=stream, join=join, spin=False, **keywords)
    if not join:
        task.join()
    return task


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("join", [True, False])
def test_eager_calls_keep_their_order(device, size, join):
    stream, x = device.create_stream(), hl.zeros(size, "int32", device)
    for step in range(1, 5):
        call_and_join(stream, lambda a, n: 2 * a + n, x, step, out=x, join=join)
    stream.synchronize(PATIENCE)
    np.testing.assert_array_equal(x.numpy(), 26)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("join", [True, False])
def test_replays_run_or_are_skipped_between_kernels(size, join):
    stream, x, flag = cu.Stream(), cu.zeros(size), cu.zeros(1, np.int32)
    with cu.capture(stream) as graph:
        cu.add(stream, x, 1)
        task = call_and_join(stream, lambda a: 2 * a, x, out=x, when=flag, join=join)
    for runs in 0, 1, 1, 0, 0, 1:
        flag.set(runs, stream)
        graph.replay()
    hl.as_stream(stream).synchronize(PATIENCE)
    assert task.runs == 6
    np.testing.assert_array_equal(x.numpy(), 26)


def test_a_host_output_is_written_at_the_join():
    stream, x, out = cu.Stream(), cu.zeros(4), cu.pinned(4)
    with cu.capture(stream) as graph:
        call_and_join(stream, lambda a: a + 1, x, out=out, join=False)
        cu.add(stream, out, 1, out=x)
    graph.replay(times=3)
    hl.as_stream(stream).synchronize(PATIENCE)
    assert (out.tolist(), x.numpy().tolist()) == ([5] * 4, [6] * 4)


def test_recorded_and_queued_calls(device):
    x, commands = hl.zeros(8, "int32", device), device.create_command_buffer()
    commands.call(lambda a: a + 1, x, out=x, spin=False)
    commands.end()
    line = device.create_semaphore()
    device.queue_execute([commands, commands], signal=[(line, 1)])
    device.queue_call(lambda a: a * 5, x, out=x, spin=False, wait=[(line, 1)], signal=[(line, 2)])
    line.wait(2, PATIENCE)
    np.testing.assert_array_equal(x.numpy(), 10)


@pytest.mark.parametrize("join", [True, False])
def test_a_failure_and_a_timeout_let_the_stream_go_on(device, join):
    stream, never = device.create_stream(), threading.Event()
    cases = (explode, PATIENCE, hl.CallbackError), (never.wait, 0.05, hl.CallbackTimeout)
    for fn, max_stall, error in cases:
        out = put([0, 0], device)
        task = call_and_join(stream, fn, out=out, on_error=7, max_stall=max_stall, join=join)
        with pytest.raises(error):
            task.result(PATIENCE)
        stream.synchronize(PATIENCE)
        assert hl.asview(out).numpy().tolist() == [7, 7]
    never.set()
    assert take_failures() == []


@pytest.mark.parametrize(("join", "nodes"), [(True, 3), (False, 4)])
def test_the_wait_is_one_node_between_short_kernels(join, nodes):
    stream, x = cu.Stream(), cu.zeros(256)
    with cu.capture(stream) as graph:
        call_and_join(stream, np.negative, x, out=x, join=join)
    assert graph.node_count == nodes


@pytest.mark.standin
def test_without_memory_operations_a_kernel_waits(run_script):
    def program():
        stream, x = cu.Stream(), cu.zeros(4)
        with cu.capture(stream) as graph:
            hl.call(lambda a: a + 1, x, out=x, stream=stream, spin=False)
        graph.replay(times=2)
        assert (graph.node_count, x.numpy().tolist()) == (1, [2] * 4)

    run_script(program, env={"STANDIN_MEMORY_OPERATIONS": "0"})


@pytest.mark.standin
def test_the_limit_of_a_display_s_watchdog_is_only_for_kernels(run_script):
    def program():
        cu.standin.set_attribute(17, 1)  # CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
        stream, x = hl.device("cuda").create_stream(), cu.zeros(1)
        hl.call(lambda: time.sleep(2) or [1], out=x, stream=stream, spin=False).result(PATIENCE)
        assert x.numpy().tolist() == [1]

    run_script(program)


@pytest.mark.standin
@pytest.mark.parametrize("spin", [True, False])
def test_a_stopped_process_is_named_or_else_waited_for(run_script, spin):
    def program(spin):
        def stop():
            # The stand-in stops with the process, so only the GPU's clock can tell of the pause.
            with cu.standin.virtual_time():
                cu.spin(other, 100e9)
                other.synchronize()
            time.sleep(0.5)
            return [1]

        stream, other, x = hl.device("cuda").create_stream(), cu.Stream(), cu.zeros(1)
        cu.spin(other, 0)
        try:
            hl.call(stop, out=x, stream=stream, spin=spin, on_error=7).result(PATIENCE)
        except hl.CallbackTimeout as error:
            print(error)
        print(x.numpy())

    printed = run_script(program, spin).stdout
    assert (
        ("the process was stopped" in printed and "[7.]" in printed)
        if spin
        else printed == "[1.]\n"
    )


@pytest.mark.standin
def test_a_stopped_process_is_waited_for_if_only_the_host_can_write_an_output(run_script):
    def program():
        def stop():
            with cu.standin.virtual_time():
                cu.spin(other, 100e9)
                other.synchronize()
            time.sleep(0.5)
            return [1]

        stream, other = hl.device("cuda").create_stream(), cu.Stream()
        on_host, seen = hl.zeros(1, "float32", "cpu", pinned=True), cu.zeros(1)
        cu.spin(other, 0)
        hl.call(stop, out=on_host, stream=stream, on_error=7)
        hl.copy(on_host, seen, stream=stream)
        stream.synchronize(PATIENCE)
        assert seen.numpy().tolist() == [1]

    run_script(program)


@pytest.mark.standin
@pytest.mark.parametrize("join", [True, False])
def test_max_stall_covers_the_wait_for_a_worker(run_script, join):
    def program(join):
        cpu, stream, go = hl.device("cpu"), cu.Stream(), threading.Event()
        # The poller leaves the gathering of this many bytes to a worker.
        rows = hl.select(np.ones((2, 1 << 20), "f4"), [1, 0])
        out = np.zeros(1, "f4")
        with cu.capture(stream) as graph:
            options = {"spin": False, "max_stall": 0.2, "on_error": 7, "join": join}
            task = hl.call(lambda _: [1], rows, out=out, stream=stream, **options)
            if not join:
                task.join()
        for _ in range(1024):
            hl.call(go.wait, stream=cpu.create_stream(), max_stall=2 * PATIENCE)
        try:
            graph.replay()
            eventually(lambda: out[0] == 7)
            stream.synchronize()
        finally:
            go.set()
        with pytest.raises(hl.CallbackTimeout, match="no thread was free"):
            task.result()

    run_script(program, join)
