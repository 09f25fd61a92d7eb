"""The cycle collector sees through whatever holds a Python object, and frees nothing in use."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually, held


class Engine:
    def __init__(self):
        self.seen = []

    def log(self, *args):
        self.seen.append(args)

    def fail(self):
        raise KeyError("boom")


class Values(np.ndarray):
    pass


class Bytes(bytearray):
    pass


def fresh(device):
    return hl.driver(device.kind).create_default_device()


def with_sink(engine, device):
    own = engine.device = fresh(device)
    own.debug_sink = engine.log
    engine.parts = [own.stream, own.allocator, own.create_semaphore(), own.create_command_buffer()]
    engine.parts += [hl.Buffer(4, own), hl.empty(4, "uint8", own)[1:]]
    own.trace("key", engine.parts[-1], stream=own.stream)
    own.synchronize()


def with_own_method(engine, device):
    own = fresh(device)
    own.debug_sink = own.trace
    return own


def with_views(kind):
    def tie(engine, _):
        array = kind()
        array.engine, view = engine, hl.asview(array)
        engine.views = [view, view[1:], view.buffer, view.map()]

    return tie


def with_result(engine, device):
    engine.task = hl.call(lambda: engine, stream=device.stream)
    engine.task.result()


def with_failed_semaphores(engine, device):
    first, second, downstream = engine.lines = [device.create_semaphore() for _ in range(3)]
    device.queue_execute([], wait=(first, 1), signal=(downstream, 1))
    device.queue_call(engine.fail, signal=[(first, 1), (second, 1)])
    with contextlib.suppress(hl.SemaphoreError):
        downstream.wait(1, PATIENCE)


def with_failed_fences(engine, device):
    with_failed_semaphores(engine, device)
    engine.fences = [hl.Fence.join([(line, 1) for line in engine.lines]) for _ in range(2)]
    del engine.lines[1:]


def with_failed_task(engine, device):
    stream, engine.line = device.create_stream(), device.create_semaphore()
    engine.task = hl.call(engine.fail, stream=stream)
    stream.signal(engine.line, 1)
    for wait in lambda: engine.line.wait(1, PATIENCE), engine.task.result, stream.synchronize:
        with contextlib.suppress(hl.Error):
            wait()


def recorded(engine, device):
    commands = device.create_command_buffer()
    commands.call(engine.log, "step", engine)
    commands.trace("key")
    commands.end()
    return commands


def with_commands(engine, device):
    own = fresh(device)
    own.debug_sink = engine.log
    engine.commands, engine.recording = recorded(engine, own), own.create_command_buffer()
    engine.task = engine.recording.call(engine.log)
    engine.recording.launch(engine.log)
    own.queue_execute(engine.commands)
    own.synchronize()


def with_fed_values(engine, device):
    engine.commands, stream = device.create_command_buffer(), device.create_stream()
    engine.task = engine.commands.call(lambda owner: None)
    engine.commands.end()
    engine.task.feed(stream=stream, owner=engine)
    stream.execute(engine.commands)
    stream.synchronize()
    engine.task.feed(owner=[engine])


CYCLES = {
    "commands": with_commands,
    "sink": with_sink,
    "own method": with_own_method,
    "array": with_views(lambda: np.zeros(3).view(Values)),
    "buffer": with_views(lambda: Bytes(3)),
    "tensor": with_views(lambda: pytest.importorskip("torch").zeros(3)),
    "result": with_result,
    "failed semaphores": with_failed_semaphores,
    "failed fences": with_failed_fences,
    "failed task": with_failed_task,
    "fed values": with_fed_values,
}


@pytest.mark.parametrize("cycle", CYCLES)
def test_a_cycle_is_collected(device, cycle):
    engine = Engine()
    watched = CYCLES[cycle](engine, device) or engine
    reference = weakref.ref(watched)
    gc.collect(0)
    assert reference() is watched and isinstance(engine.seen, list)
    del engine, watched
    eventually(lambda: gc.collect() is None or reference() is None)


@pytest.mark.parametrize("holder", [lambda line: line, lambda line: hl.Fence.join([(line, 1)])])
def test_an_exception_stays_whole_while_anything_can_raise_it(device, holder):
    engine = Engine()
    with_failed_task(engine, device)
    kept = holder(engine.line)
    del engine
    gc.collect()
    with pytest.raises(hl.SemaphoreError) as raised:
        kept.wait(1)
    cause = raised.value.__cause__
    assert cause.args == ("boom",) and cause.__traceback__.tb_frame.f_locals["self"].seen == []


def test_a_cycle_through_the_event_of_a_failed_semaphore_is_collected(cuda):
    engine, stream, line = Engine(), cuda.create_stream(), cuda.create_semaphore()
    with held(stream):
        hl.call(engine.fail, stream=stream)
        stream.signal(line, 1)
        engine.event = line.export_timepoint(1)
    with pytest.raises(hl.SemaphoreError, match="boom"):
        engine.event.synchronize(PATIENCE)
    stream.synchronize(PATIENCE)
    reference = weakref.ref(engine)
    del engine, line
    eventually(lambda: gc.collect() is None or reference() is None)


def test_a_stream_that_holds_its_wrapper_is_collected_once_no_task_has_it(cuda):
    foreign = cu.Stream()
    foreign.wrapper, reference = hl.as_stream(foreign), weakref.ref(foreign)
    task = hl.call(int, stream=foreign.wrapper)
    task.result()
    del foreign
    gc.collect()
    assert reference() is not None
    del task
    eventually(lambda: gc.collect() is None or reference() is None)


def test_a_sink_lives_while_anything_leads_to_its_device(device):
    engine, own = Engine(), fresh(device)
    own.debug_sink = engine.log
    stream, seen = own.create_stream(), engine.seen
    del engine, own
    gc.collect()
    stream.device.trace("key", stream=stream)
    stream.synchronize()
    assert seen == [("key", [])]


def test_a_command_buffers_functions_live_while_a_run_is_queued(device):
    engine, gate = Engine(), device.create_semaphore()
    engine.commands, seen = recorded(engine, device), engine.seen
    device.queue_execute(engine.commands, wait=(gate, 1), signal=(gate, 2))
    reference = weakref.ref(engine)
    del engine
    gc.collect()
    assert reference() is not None
    gate.signal(1)
    assert gate.wait(2, PATIENCE) and seen.pop() == ("step", reference())
    eventually(lambda: gc.collect() is None or reference() is None)


def test_an_ended_buffer_with_a_launch_is_collected(device):
    engine = Engine()
    commands = engine.commands = device.create_command_buffer()
    commands.launch(engine.log)
    engine.task = commands.call(engine.log)
    commands.end()
    device.stream.execute(commands)
    device.synchronize()
    reference = weakref.ref(engine)
    del engine, commands
    eventually(lambda: gc.collect() is None or reference() is None)


def test_a_cached_devices_sink_outlives_its_users():
    hl.device("cpu://?threads=3").debug_sink = print
    gc.collect()
    assert hl.device("cpu://?threads=3").debug_sink is print
    hl.device("cpu://?threads=3").debug_sink = None


def test_an_array_is_not_collected_under_a_slice_or_queued_work():
    stream, out, array = hl.device("cpu").create_stream(), np.zeros(2, np.uint8), Bytes(b"abc")
    array.view = hl.asview(array)
    part, reference = array.view[1:], weakref.ref(array)
    del array
    gc.collect()
    with held(stream):
        hl.copy(part, out, stream=stream)
        del part
        gc.collect()
        assert reference() is not None
    stream.synchronize()
    assert out.tobytes() == b"bc"
