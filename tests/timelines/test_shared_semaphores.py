"""Shareable semaphores, between real processes."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually, explode, put
from support.programs import source_of

TOP = 2**64 - 1


@pytest.fixture
def line():
    return hl.device("cpu").create_semaphore(shareable=True)


def holder(peers, semaphore):
    """A process that has the semaphore as `s`."""
    peer = peers()
    assert peer(f"(s := hl.Semaphore.open({semaphore.export()})).query()") == semaphore.query()
    return peer


def test_one_value_rises_in_all_processes(device, peers):
    line = device.create_semaphore(3, shareable=True)
    peer = holder(peers, line)
    assert peer("s.device.uri, 'shareable' in repr(s), s.export()") == ("cpu", True, line.export())
    assert peer("s.wait(4, 0.01), s.signal(5)") == (False, None)
    with pytest.raises(ValueError, match="does not rise above the semaphore's current value, 5"):
        line.signal(5)
    peer.tell(f"all(s.wait(n) and not s.signal(n + 1) for n in range(6, 2000, 2)), s.wait({TOP})")
    for value in range(6, 2000, 2):
        line.signal(value)
        assert line.wait(value + 1, PATIENCE)
    line.signal(TOP)
    assert peer.answer() == (True, True)


def test_opening_again_gives_the_same_semaphore(line, cuda):
    again = [hl.Semaphore.open(bytearray(line.export())), pickle.loads(pickle.dumps(line))]
    assert hl.Fence.join([(semaphore, 1) for semaphore in (line, *again)]).timepoint_count == 1
    on_gpu = hl.Semaphore.open(line.export(), cuda)
    cuda.queue_execute([], wait=(on_gpu, 1), signal=(on_gpu, 2))
    line.signal(1)
    assert on_gpu.device is cuda and line.wait(2, PATIENCE)


@pytest.mark.parametrize("message", ["", "no data: é\0", "é" * 50_000], ids=len)
def test_the_first_failure_reaches_every_process(line, peers, message):
    waiter, failer = holder(peers, line), holder(peers, line)
    waiter.tell("s.wait(1)")
    failer(f"s.fail({message!a})")
    line.fail("second")
    told = f"the semaphore has failed: {message[: 32 << 10]}"
    assert waiter.answer().endswith(told)
    for use in line.query, lambda: line.signal(1), lambda: line.wait(0):
        with pytest.raises(hl.SemaphoreError) as raised:
            use()
        assert str(raised.value).endswith(told)


def test_queues_hand_a_buffer_back_and_forth(device, line, peers):
    buffer, peer = hl.Buffer(8, device, shareable=True), holder(peers, line)
    peer(f"x = hl.Buffer.open({buffer.export()}).view(1, 'int64') then None")
    call = "x.device.queue_call(np.add, x, x, out=x, wait=(s, n), signal=(s, n + 1))"
    # Its queued work keeps the semaphore.
    peer(f"[{call} for n in (1, 3)]; del s then None")
    x, seen = buffer.view(1, "int64"), put([0, 0], device)
    device.queue_copy(x, seen[:1], wait=(line, 2), signal=(line, 3))
    device.queue_copy(x, seen[1:], wait=(line, 4), signal=(line, 5))
    device.queue_copy(put([5], device), x, signal=(line, 1))
    assert line.wait(5, PATIENCE) and seen.numpy().tolist() == [10, 20]


def test_streams_signal_and_wait_across_processes(stream, line, peers):
    peer, x = holder(peers, line), put([0], stream.device)
    peer(f"t = hl.device('{stream.device}').create_stream() then t.wait(s, 1), t.signal(s, 2)")
    with cu.Latch(gate := hl.device("cuda").create_stream()):
        gate.signal(line, 1)
        stream.wait(line, 2)
        hl.copy(put([7], stream.device), x, stream=stream)
        stream.signal(line, 3)
        assert peer("s.wait(1, 0.02)") is False and not stream.query()
    assert peer("s.wait(3)") is True and x.numpy().tolist() == [7]


def test_a_functions_failure_flows_through_another_process(device, line, peers):
    after, peer = device.create_semaphore(shareable=True), holder(peers, line)
    signal = f"(hl.Semaphore.open({after.export()}), 1)"
    peer(f"s.device.queue_execute([], wait=(s, 1), signal={signal})")
    device.queue_call(explode, signal=(line, 1))
    with pytest.raises(hl.SemaphoreError, match="explode"):
        after.wait(1, PATIENCE)
    # What came back from the other process is only text, so the failure itself is still unseen.
    with pytest.raises(hl.SemaphoreError, match="explode"):
        line.query()


def test_fences_and_event_loops_wait_for_other_processes(line, peers):
    other = hl.device("cpu").create_semaphore(shareable=True)
    first, second = holder(peers, line), holder(peers, other)
    first.tell("s.wait(1), s.signal(2)")
    second.tell(f"hl.Semaphore.open({line.export()}).wait(2), s.signal(1)")
    threading.Timer(0.02, line.signal, [1]).start()
    assert hl.Fence.join([(line, 2), (other, 1)]).wait(PATIENCE)

    async def main():
        waits = [asyncio.create_task(line.wait_async(value)) for value in (4, 3, 5)]
        await asyncio.sleep(0)
        for value, wait in zip((3, 4), waits[1::-1], strict=True):
            first.tell(f"s.signal({value})")
            assert await wait and not waits[2].done()
        first.tell("s.fail('over')")
        with pytest.raises(hl.SemaphoreError, match="over"):
            await waits[2]

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def wait_in_a_queue(line):
    after = line.device.create_semaphore()
    line.device.queue_execute([], wait=(line, 1), signal=(after, 1))
    after.wait(1, PATIENCE)


def wait_in_a_stream(line):
    stream = hl.device("cuda").create_stream()
    stream.wait(line, 1)
    stream.synchronize(PATIENCE)


@pytest.mark.parametrize(
    "wait",
    [
        lambda line: line.wait(1, PATIENCE),
        lambda line: asyncio.run(line.wait_async(1, PATIENCE)),
        lambda line: eventually(line.query),
        wait_in_a_queue,
        wait_in_a_stream,
    ],
)
def test_a_killed_holder_fails_every_kind_of_wait(line, peers, wait):
    process = holder(peers, line).process
    threading.Timer(0.05, process.kill).start()
    with pytest.raises(hl.SemaphoreError, match=f"process {process.pid} that held it was killed"):
        wait(line)


@pytest.mark.parametrize(
    ("ending", "failure"),
    [
        ("pass", None),
        ("sys.exit(3)", None),
        ("ctypes.pythonapi.Py_IncRef(ctypes.py_object(s))", None),
        ("s.device.queue_call(print, wait=(s, 9))", None),
        ("del s; os.kill(os.getpid(), 9)", None),
        ("os.fork() or os.kill(os.getpid(), 9); os.wait()", None),
        ("os.fork() or (s.query(), os._exit(0)); os.wait()", None),
        ("os.fork() or (hl.Semaphore.open(s.export()), sys.exit()); os.wait()", None),
        ("os._exit(0)", "ended abruptly"),
        ("os.execv('/bin/true', ['true'])", "ended abruptly"),
        ("os.fork() and os._exit(0)", "ended abruptly"),
        ("1 / 0", "ended with ZeroDivisionError"),
    ],
)
def test_only_an_abnormal_end_fails_it(line, run_script, ending, failure):
    opening = f"import ctypes, os, sys, hostline as hl; s = hl.Semaphore.open({line.export()})"
    run_script(f"{opening}; s.signal(1); {ending}", status=None)
    if failure:
        with pytest.raises(hl.SemaphoreError, match=failure):
            line.query()
    else:
        assert line.query() == 1


def three_workers(method):
    def signal_late(line):
        threading.Timer(
            0.05, line.device.queue_call, [time.sleep, 0.05], {"signal": (line, 1)}
        ).start()

    def leave(line):
        line.signal(1)
        sys.exit(2)

    def die(line):
        line.signal(1)
        os.kill(os.getpid(), 9)

    if __name__ == "__main__":
        for work in signal_late, leave, die:
            line = hl.device("cpu").create_semaphore(shareable=True)
            worker = multiprocessing.get_context(method).Process(target=work, args=(line,))
            worker.start()
            worker.join()
            try:
                print(line.query())
            except hl.SemaphoreError as error:
                print(f"process {worker.pid} " in str(error))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_of_multiprocessing_end_normally(run_script, tmp_path, method):
    (script := tmp_path / "workers.py").write_text(source_of(three_workers, method), "utf-8")
    result = run_script(script)
    assert (result.stdout.split(), result.stderr) == (["1", "1", "True"], "")


def test_multiprocessing_keeps_a_semaphore_that_is_on_its_way():
    sender, receiver = multiprocessing.Pipe()
    sender.send(hl.device("cpu").create_semaphore(7, shareable=True))
    assert receiver.recv().query() == 7


def test_it_outlasts_its_creator_and_leaves_nothing(line, peers):
    def traces():
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("memfd:")

    creator = peers()
    handle = creator("(s := hl.device('cpu').create_semaphore(2, shareable=True)).export()")
    line.export()
    files, mappings = traces()
    opened = hl.Semaphore.open(handle)
    creator.tell("sys.exit()")
    assert creator.process.wait(PATIENCE) == 0 and opened.query() == 2
    assert not asyncio.run(opened.wait_async(3, 0.001))
    del opened
    eventually(lambda: traces()[0] <= files and traces()[1] <= mappings)
    with pytest.raises(ValueError, match=r"stale.*holds its semaphore"):
        hl.Semaphore.open(handle)


def test_a_holders_end_fails_all_that_it_still_holds(peers):
    lines = [hl.device("cpu").create_semaphore(shareable=True) for _ in range(6)]
    peer = peers()
    peer(f"all = [hl.Semaphore.open(it) for it in {[it.export() for it in lines]}] then None")
    peer("del all[5], all[2], all[0] then None")
    peer.process.kill()
    peer.process.wait(PATIENCE)
    assert ["failed" in repr(it) for it in lines] == [False, True, False, True, True, False]


def test_no_thread_wakes_while_nothing_waits(line, peers):
    peer = holder(peers, line)
    peer("import asyncio then asyncio.run(s.wait_async(1, 0.001))")

    def is_asleep():
        tasks = Path(f"/proc/{peer.process.pid}/task")
        before = [path.read_text() for path in tasks.glob("*/schedstat")]
        time.sleep(0.15)
        return before and before == [path.read_text() for path in tasks.glob("*/schedstat")]

    eventually(is_asleep)


def test_a_wait_yields_to_ctrl_c(line):
    threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        line.wait(1, PATIENCE)


def test_a_bad_handle_is_refused(line):
    handle, buffer = line.export(), hl.Buffer(8, "cpu", shareable=True)
    for bad, error, message in [
        (handle[:-1], ValueError, "truncated or padded"),
        (handle[:8] + bytes([handle[8] ^ 1]) + handle[9:], ValueError, "stale or damaged"),
        (buffer.export(), ValueError, "not a semaphore's handle"),
        (handle[:8] + buffer.export()[8:], ValueError, "names no semaphore"),
        (np.zeros(5), ValueError, "not a semaphore's handle"),
        (handle.hex(), TypeError, "handle must be the bytes"),
    ]:
        with pytest.raises(error, match=message):
            hl.Semaphore.open(bad)
    with pytest.raises(ValueError, match="not a buffer's handle"):
        hl.Buffer.open(handle)
    private = line.device.create_semaphore()
    with pytest.raises(ValueError, match="create it with shareable=True"):
        private.export()
    with pytest.raises(TypeError, match="is not shareable"):
        pickle.dumps(private)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused(line, peers):
    peer = holder(peers, line)
    other = line.device.create_semaphore(shareable=True)
    peer("os.seteuid(65534)")
    assert "belongs to another user" in peer(f"hl.Semaphore.open({other.export()})")
