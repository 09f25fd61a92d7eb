"""The five queue operations, on every back end."""

import contextlib
import threading
import weakref

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually_dead, explode, held, put
from support.samples import assert_same, noise


@pytest.fixture
def line(device):
    return device.create_semaphore()


def step(semaphore, value):
    """Orders an operation between `value` and the next."""
    return {"wait": [(semaphore, value)], "signal": [(semaphore, value + 1)]}


def test_work_queued_backwards_runs_forwards(device, line):
    values = noise((3, 5, 7), "float32")
    staged, doubled = hl.empty((7, 3, 5), "float32", device), hl.empty((7, 3, 5), "uint32", device)
    result = np.zeros((7, 3, 5), np.uint32)
    device.queue_copy(doubled, result, **step(line, 3))
    device.queue_call(lambda x, k: x.view(np.uint32) * k, staged, 2, out=doubled, **step(line, 2))
    device.queue_copy(values.transpose(2, 0, 1), staged, **step(line, 1))
    device.synchronize()
    assert (line.query(), result.any()) == (0, False)
    line.signal(1)
    device.synchronize()
    assert line.query() == 4
    assert_same(result, values.transpose(2, 0, 1).view(np.uint32) * 2)


@pytest.mark.parametrize(
    "spell",
    [lambda s, v: (s, v), lambda s, v: [[s, v]], hl.Fence.create_at, lambda s, v: {s: v}.items()],
)
def test_timepoints_have_several_spellings(device, line, spell):
    device.queue_execute([], wait=spell(line, 1), signal=spell(line, 2))
    line.signal(1)
    assert line.wait(2, PATIENCE)


def test_a_fence_is_read_when_the_work_is_queued(device, line):
    fence = hl.Fence.create_at(line, 1)
    device.queue_execute([], wait=fence, signal=[(line, 2)])
    fence.insert(line, 9)
    line.signal(1)
    assert line.wait(2, PATIENCE)


def test_a_buffer_goes_to_the_start_of_a_larger_one(device, line):
    small, large = put(np.uint8([1, 2]), device).buffer, hl.Buffer(3, device)
    with pytest.raises(ValueError, match="3 bytes and the destination only 2"):
        device.queue_copy(large, small, signal=[(line, 1)])
    device.queue_copy(small, large, signal=[(line, 1)])
    assert line.wait(1, PATIENCE)
    assert large.view(3, "uint8").numpy().tolist() == [1, 2, 0]


def test_nothing_but_its_waits_holds_an_operation(device, line):
    x, y, never = put([1], device), put([0], device), device.create_semaphore()
    release, slow = threading.Event(), device.create_semaphore()
    # The first launch of the latch's kernel would wait for the parked call.
    with held(device.stream):
        pass
    for _ in range(40):
        device.queue_copy(y, x, wait=[(never, 1)])
    device.queue_call(release.wait, PATIENCE, signal=[(slow, 1)])
    with held(device.stream):
        device.queue_copy(x, y, **step(line, 0))
        device.queue_call(int, **step(line, 1))
        assert line.wait(2, PATIENCE)
    assert slow.query() == 0
    release.set()
    assert slow.wait(1, PATIENCE)
    assert y.numpy() == [1]
    never.fail("the test is over")


def test_failure_skips_the_work_and_carries_its_cause(device, line):
    out, after, untouched = put([5], device), device.create_semaphore(), put([0], device)
    device.queue_copy(out, untouched, wait=[(line, 2)], signal=[(after, 1)])
    device.queue_call(explode, out=out, on_error=-1, **step(line, 1))
    line.signal(1)
    with pytest.raises(hl.SemaphoreError, match="explode failed: ValueError: boom") as caught:
        after.wait(1, PATIENCE)
    assert isinstance(caught.value.__cause__, ValueError)
    device.synchronize()
    assert (out.numpy(), untouched.numpy()) == ([-1], [0])


def test_a_failure_with_no_signal_is_raised_by_synchronize(device):
    device.queue_call(explode)
    with pytest.raises(hl.CallbackError, match="boom"):
        device.synchronize()


def test_a_call_that_outstays_max_stall_fails_its_signal(device, line):
    release = threading.Event()
    device.queue_call(release.wait, PATIENCE, max_stall=0.02, signal=[(line, 1)])
    with pytest.raises(hl.SemaphoreError, match="max_stall"):
        line.wait(1, PATIENCE)
    release.set()


def test_failure_flows_down_a_long_chain(device):
    x, first = put([1], device), device.create_semaphore()
    last = first
    for _ in range(50_000):
        before, last = last, device.create_semaphore()
        device.queue_copy(x, x, wait=(before, 1), signal=(last, 1))
    first.fail("at the top")
    with pytest.raises(hl.SemaphoreError, match=r"failed: at the top$"):
        last.query()


def test_a_long_backlog_drains_in_order(device, line):
    count = 20_000 if device.kind == "cpu" else 1500
    cells = put(np.eye(1, count + 1, dtype=np.int32)[0], device)
    for index in reversed(range(count)):
        device.queue_copy(cells[index], cells[index + 1], **step(line, index + 1))
    line.signal(1)
    assert line.wait(count + 1, PATIENCE)
    assert cells.numpy().all()


def test_held_work_keeps_its_arrays_until_nobody_can_signal_it(device, line):
    values, lost = np.ones(4), device.create_semaphore()
    alive = weakref.ref(values)
    device.queue_copy(values, hl.empty(4, "float64", device), wait=(lost, 1), signal=(line, 1))
    del values
    assert alive() is not None
    del lost
    with pytest.raises(hl.SemaphoreError, match="dropped before its signal"):
        line.query()
    eventually_dead(alive)


def test_work_with_no_signal_is_named_if_its_semaphore_is_dropped(device):
    lost = device.create_semaphore()
    device.queue_call(explode, wait=(lost, 1))
    del lost
    with pytest.raises(hl.SemaphoreError, match=r"explode failed.*dropped before its signal"):
        device.synchronize(PATIENCE)


def test_an_overtaken_signal_changes_nothing(device, line):
    go = device.create_semaphore()
    device.queue_execute([], wait=(go, 1), signal=(line, 1))
    line.signal(5)
    go.signal(1)
    device.synchronize()
    assert line.query() == 5


@pytest.mark.parametrize(
    ("order", "error", "words"),
    [
        (lambda s: {"wait": [(s, 2)], "signal": [(s, 2)]}, ValueError, "wait for itself"),
        (lambda s: {"wait": [(s, 3)], "signal": [(s, 1)]}, ValueError, "wait for itself"),
        (lambda s: {"signal": [(s, 0)]}, ValueError, "does not rise"),
        (lambda s: {"wait": s}, TypeError, "wait must be a Fence or a list"),
        (lambda s: {"signal": [(1, s)]}, TypeError, "signal must be a Fence or a list"),
    ],
)
def test_a_bad_order_queues_nothing(device, line, order, error, words):
    x, y, buffer, ran = put([1], device), put([0], device), device.queue_alloca(8), []
    for operation in (
        lambda **order: device.queue_copy(x, y, **order),
        lambda **order: device.queue_call(ran.append, 1, **order),
        lambda **order: device.queue_execute([], **order),
        lambda **order: device.queue_alloca(8, **order),
        lambda **order: device.queue_dealloca(buffer, **order),
    ):
        with pytest.raises(error, match=words):
            operation(**order(line))
    line.signal(3)
    device.queue_dealloca(buffer)
    device.synchronize()
    assert (y.numpy(), ran) == ([0], [])


def test_arrays_are_checked_at_the_call(device):
    x = put([1, 2], device)
    locked = device.allocator.allocate_buffer(16, usage=hl.BufferUsage.SHARING)
    for src, dst, words in [
        (x, x[:1], "shape"),
        (x, np.broadcast_to(1, 2), "read-only"),
        (x.buffer, locked, "TRANSFER"),
    ]:
        with pytest.raises(ValueError, match=words):
            device.queue_copy(src, dst)


def test_the_wrong_device_is_refused(cuda):
    cpu, x, buffer = hl.device("cpu"), put([1], cuda), cuda.queue_alloca(8)
    for operation in (
        lambda: cpu.queue_copy(x, np.zeros(1, np.int64)),
        lambda: cpu.queue_call(int, x),
        lambda: cpu.queue_call(int, out=x),
        lambda: cpu.queue_dealloca(buffer),
        lambda: cpu.create_command_buffer().fill(x, 0),
    ):
        with pytest.raises(ValueError, match="cuda:0"):
            operation()


def test_an_allocation_lives_between_its_signal_and_its_release(device, line):
    values, back = noise((16,), "int32"), np.zeros(16, np.int32)
    buffer = device.queue_alloca(64, **step(line, 1))
    view = buffer.view(16, "int32")
    device.queue_dealloca(buffer, **step(line, 5))
    device.queue_copy(view, back, **step(line, 3))
    device.queue_copy(values, view, **step(line, 2))
    with pytest.raises(BufferError, match="has not run yet"):
        view.numpy()
    with pytest.raises(BufferError, match="has not run yet"):
        view.__dlpack__()
    with pytest.raises(ValueError, match="deallocate it once"):
        device.queue_dealloca(buffer)
    line.signal(1)
    assert line.wait(4, PATIENCE)
    assert_same(back, values)
    assert_same(view, values)
    late = device.create_semaphore()
    device.queue_copy(view, back, wait=(line, 6), signal=(late, 1))
    line.signal(5)
    with pytest.raises(hl.SemaphoreError, match="has been released"):
        late.wait(1, PATIENCE)
    with pytest.raises(ValueError, match="has been released"):
        device.queue_copy(view, back)
    with pytest.raises(ValueError, match="does not come from queue_alloca"):
        device.queue_dealloca(hl.Buffer(8, device))


def test_use_after_release_with_no_signal_is_reported(device, line):
    buffer = device.queue_alloca(8)
    device.queue_copy(buffer, hl.Buffer(8, device), wait=(line, 1))
    device.queue_dealloca(buffer, signal=(line, 1))
    with pytest.raises(ValueError, match="queue_copy failed: .*has been released"):
        device.synchronize()


def test_queued_allocations_take_memory_in_turn(device):
    device = hl.driver(device.kind).create_default_device()
    line, size = device.create_semaphore(), 1 << 20
    for index in range(50):
        buffer = device.queue_alloca(size, **step(line, 2 * index + 1))
        device.queue_dealloca(buffer, **step(line, 2 * index + 2))
    line.signal(1)
    assert line.wait(101, PATIENCE)
    statistics = device.allocator.statistics
    assert statistics["host_bytes_peak"] + statistics["device_bytes_peak"] == size


def test_an_allocation_that_fails_fails_its_signal(device, line):
    device.queue_alloca(1 << 60, signal=(line, 1))
    with pytest.raises(hl.SemaphoreError, match="cannot allocate"):
        line.wait(1, PATIENCE)


def test_exit_does_not_wait_for_a_value_that_never_comes(device, run_script):
    def child(uri):
        device = hl.device(uri)
        line, x = device.create_semaphore(), hl.zeros(4, "int8", device)
        for value in range(1, 1000):
            device.queue_copy(x, x, wait=[(line, value)], signal=[(line, value + 1)])
        device.queue_call(print, "held", wait=[(line, 1000)])
        device.queue_call(print, "ready")

    result = run_script(child, device.uri)
    assert result.stdout == "ready\n"
    assert (
        "the host function print failed" in result.stderr
        and "queue_copy failed (9" in result.stderr
    )


def test_nothing_keeps_a_scripts_globals_alive_at_exit(device, run_script, tmp_path):
    def child(uri, path):
        log = open(path, "w")  # noqa: SIM115
        log.write("flushed")
        device = hl.device(uri)
        never, failed = device.create_semaphore(), device.create_semaphore()
        device.queue_call(lambda: None, wait=[(never, 1)])
        device.queue_call(lambda: 1 / 0, signal=[(failed, 1)])
        device.debug_sink = lambda key, arrays: None
        ended, recording = device.create_command_buffer(), device.create_command_buffer()
        for commands in (ended, recording):
            commands.call(lambda: None)
            commands.trace("key")
        ended.end()
        device.queue_execute(ended)
        device.synchronize()
        with contextlib.suppress(hl.SemaphoreError):
            failed.query()

    result = run_script(
        child,
        device.uri,
        tmp_path / "log",
    )
    assert (tmp_path / "log").read_text() == "flushed"
    assert "its wait never ended" in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.standin
def test_held_work_makes_no_driver_call_and_issued_work_needs_no_host(cuda):
    line, other, x, y = (
        cuda.create_semaphore(),
        cuda.create_semaphore(),
        *(put([1], cuda) for _ in "xy"),
    )
    stream = cuda.create_stream()
    count = {name: cu.standin.calls(name) for name in ("cuMemcpyAsync", "cuLaunchKernel")}

    def issued():
        return [cu.standin.calls(name) - before for name, before in count.items()]

    with cu.Latch(stream):
        for value in range(1, 6):
            cuda.queue_copy(x, y, **step(line, value))
        cuda.queue_copy(y, x, wait=(line, 3), signal=(other, 1))
        assert issued() == [0, 1]
        stream.signal(line, 1)
        for event in (line.export_timepoint(6), other.export_timepoint(1)):
            assert not event.query()
        assert issued() == [6, 2]  # The kernels are the latch, and the doorbell of the signal.
    assert hl.Fence.join([(line, 6), (other, 1)]).wait(PATIENCE)


def test_work_behind_a_parked_stream_holds_up_nothing_else(cuda):
    stream, x = cuda.create_stream(), put([1], cuda)
    parked, done, free = (cuda.create_semaphore() for _ in range(3))
    y = [put([0], cuda) for _ in range(3)]
    fan = [cuda.create_semaphore() for _ in range(40)]
    with cu.Latch(stream):
        stream.signal(parked, 1)
        # More than a stream's launch queue holds, and more chains than there are streams.
        for value in range(1100):
            cuda.queue_copy(x, y[0], wait=[(parked, 1), (done, value)], signal=(done, value + 1))
        for semaphore in fan:
            cuda.queue_copy(x, y[1], wait=(parked, 1), signal=(semaphore, 1))
        cuda.queue_copy(x, y[2], signal=(free, 1))
        assert free.wait(1, PATIENCE)
    assert hl.Fence.join([(done, 1100), *((semaphore, 1) for semaphore in fan)]).wait(PATIENCE)


def test_a_failure_reaches_work_that_is_already_issued(cuda):
    stream, x = cuda.create_stream(), put([1], cuda)
    cause, effect = cuda.create_semaphore(), cuda.create_semaphore()
    with cu.Latch(stream):
        stream.signal(cause, 1)
        cuda.queue_copy(x, x, wait=(cause, 1), signal=(effect, 1))
        effect.export_timepoint(1)
        cause.fail("too late")
    with pytest.raises(hl.SemaphoreError, match="too late"):
        effect.wait(1, PATIENCE)


@pytest.mark.standin
@pytest.mark.parametrize("function", ["cuMemcpyAsync", "cuEventRecord"])
def test_a_driver_error_fails_the_signal_and_spares_later_work(cuda, function):
    broken, sound, x, y = (
        cuda.create_semaphore(),
        cuda.create_semaphore(),
        *(put([v], cuda) for v in (1, 0)),
    )
    cuda.synchronize()
    with cu.standin.fail(function):
        cuda.queue_copy(x, y, signal=(broken, 1))
        with pytest.raises(hl.SemaphoreError, match=function):
            broken.wait(1, PATIENCE)
    cuda.queue_copy(x, y, signal=(sound, 1))
    assert sound.wait(1, PATIENCE)
    assert y.numpy() == [1]


@pytest.mark.standin
def test_a_dead_context_fails_what_was_issued(run_script):
    def child():
        cuda = hl.device("cuda")
        stream, line, x = cuda.create_stream(), cuda.create_semaphore(), hl.zeros(2, "int8", cuda)
        _latch = cu.Latch(stream)
        stream.signal(line, 1)
        cuda.queue_copy(x[0], x[1], wait=(line, 1), signal=(line, 2))
        cu.standin.kill_context()
        with pytest.raises(hl.SemaphoreError, match="ILLEGAL_ADDRESS"):
            line.wait(2)
        print("raised")

    # The signal and the copy race to fail the semaphore. If the copy loses, its own failure is
    # never raised, and the status is 1.
    result = run_script(child, status=None)
    assert result.stdout == "raised\n" and result.returncode in (0, 1)


@pytest.mark.standin
@pytest.mark.parametrize("queues", [None, "1", "32"])
def test_copies_and_imported_events_keep_to_the_hardware_queues(run_script, queues):
    def child(queues):
        cuda = hl.device("cuda")
        stream, x = cuda.create_stream(), hl.zeros(1 << 16, "uint8", cuda)
        parked, *lines = (cuda.create_semaphore() for _ in range(151))
        copies = [hl.empty(x.shape, "uint8", cuda) for _ in lines]
        with cu.Latch(stream):
            stream.signal(parked, 1)
            before = cu.standin.live()["streams"]
            for line in lines[:50]:
                line.import_timepoint(1, parked.export_timepoint(1))
                assert not line.export_timepoint(1).query()
            for index in range(50, 150):
                cuda.queue_copy(x, copies[index], (parked, index % 2), (lines[index], 1))
        assert hl.Fence.join([(line, 1) for line in lines]).wait(60)
        assert 1 <= cu.standin.live()["streams"] - before <= max(int(queues or 8), 2)

    run_script(child, queues, env={"CUDA_DEVICE_MAX_CONNECTIONS": queues})


def test_synchronize_ends_while_the_queue_is_kept_busy(device, line):
    def queue_the_next():
        if not stop.is_set():
            device.queue_call(queue_the_next)

    stop, never, ran = threading.Event(), device.create_semaphore(), []
    queue_the_next()
    device.queue_call(int, **step(never, 1))
    for link in reversed(range(20)):
        device.queue_call(ran.append, link, **step(line, link))
    try:
        device.synchronize(PATIENCE)
        assert ran == list(range(20))
    finally:
        stop.set()
        never.signal(1)
        assert never.wait(2, PATIENCE)
        device.synchronize(PATIENCE)
