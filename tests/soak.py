"""Mixes streams, threads, failures, timeouts, futures, signals, graphs, fed steps, killed workers
and driver errors.

It checks every result, that no signal succeeds over data that was not written, and that live
objects and bytes return to where they began. The seed fixes what each thread does, though not how
they interleave.
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import gc
import os
import random
import signal
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, eventually, put, take_failures

FAILED = -1
functions = weakref.WeakSet()
pool = ThreadPoolExecutor(2)

# What can become of a function, each with its weight and the error that its call must raise.
FATES = {
    "succeeds": (70, None),
    "succeeds later": (18, None),
    "raises": (4, hl.CallbackError),
    "raises later": (2, hl.CallbackError),
    "is cancelled": (1, hl.CallbackError),
    "has the wrong shape later": (1, hl.CallbackError),
    "stalls": (2, hl.CallbackTimeout),
    "is never completed": (1, hl.CallbackTimeout),
    "is completed too late": (1, hl.CallbackTimeout),
}


class Add:
    """Adds `k`, unless it has another fate. `go` lets one that has timed out finish."""

    def __init__(self, k=1, fate="succeeds"):
        self.k, self.fate, self.released = k, fate, threading.Event()
        self.started, self.finish_late = threading.Event(), None
        functions.add(self)

    def __call__(self, a, out=None):
        future = Future()
        if self.fate.endswith("later"):
            return pool.submit(self.compute, a, out)
        if self.fate == "is cancelled":
            future.cancel()
        elif self.fate == "is completed too late":
            self.finish_late = lambda: future.set_result(self.compute(a, out))
        elif self.fate != "is never completed":
            return self.compute(a, out)
        self.started.set()
        return future

    def compute(self, a, out):
        if self.fate.startswith("raises"):
            raise ValueError(self.k)
        if self.fate.startswith("has the wrong shape"):
            return np.zeros((2, 2, 2), a.dtype)
        if self.fate == "stalls":
            self.started.set()
            self.released.wait(PATIENCE)
        return np.add(a, self.k, out=out)

    async def in_a_loop(self, a):
        await asyncio.sleep(0)
        return self.compute(a, None)

    def go(self):
        self.released.set()
        finish, self.finish_late = self.finish_late, None
        if finish:
            finish()

    def add(self, a, times=1):
        return a + self.k * times

    def relay(self, line, count):
        for value in range(1, 2 * count, 2):
            line.device.queue_execute([], wait=(line, value), signal=(line, value + 1))


def error_of(task):
    try:
        task.result(PATIENCE)
    except hl.CallbackError as error:
        return type(error)
    return None


def is_signalled(semaphore):
    """Waits for the value 1, and returns False if the semaphore fails instead."""
    try:
        assert semaphore.wait(1, PATIENCE)
    except hl.SemaphoreError:
        return False
    return True


def take_failures_of(stream):
    while True:
        with contextlib.suppress(hl.CallbackError, hl.SemaphoreError):
            return stream.synchronize(PATIENCE)


class User:
    """One thread's work. `value` is what every element of `x` should hold."""

    def __init__(self, seed):
        self.random, self.counts = random.Random(seed), collections.Counter()
        self.is_alone = False

    def begin(self, kind):
        self.stream = hl.device(kind).create_stream()
        self.value, size = 0, self.random.choice([1, 37, 1024, 9000])
        self.x = put(np.zeros(2 * size, np.int64), kind)[:: self.random.choice([1, 1, -2])]

    def read(self):
        array = hl.call(np.copy, self.x, stream=self.stream).result(PATIENCE)
        assert (array == self.value).all(), (array, self.value)

    def add(self, fn, **keywords):
        keywords |= {"on_error": FAILED, "spin": self.random.random() < 0.7}
        return hl.call(fn, self.x, out=self.x, stream=self.stream, **keywords)

    def draw_fate(self, may_time_out=True):
        fates = [it for it in FATES if may_time_out or FATES[it][1] is not hl.CallbackTimeout]
        fate = self.random.choices(fates, [FATES[it][0] for it in fates])[0]
        self.counts[fate] += 1
        return fate, FATES[fate][1]

    def eager(self):
        self.begin(self.random.choice(["cpu", "cuda"]))
        expected, seen, values = [], [], []
        for _ in range(self.random.randrange(1, 30)):
            form = self.random.choice(["call", "in_place", "deferred", "notify"])
            fate, error = self.draw_fate()
            # So short a stall counts only once the function runs. If it ran out for want of the
            # GIL, the calls behind it would fail too.
            times_out = error is hl.CallbackTimeout
            in_place = form == "in_place"
            form = "deferred" if times_out else form
            self.counts[form] += 1
            if form == "notify":
                task = hl.notify(lambda a: seen.append(a[-1]), self.x, stream=self.stream)
                values.append(self.value)
                expected.append((task, None, None))
                continue
            fn, max_stall = Add(self.random.randrange(9), fate), 0.02 if times_out else PATIENCE
            join = form != "deferred"
            task = self.add(fn, in_place=in_place, join=join, max_stall=max_stall)
            assert not times_out or fn.started.wait(PATIENCE)
            if not join:
                task.join()
            self.value = FAILED if error else self.value + fn.k
            expected.append((task, error, fn))
        for task, error, fn in expected:
            self.expect(task, error)
            fn and fn.go()
        assert seen == values
        self.read()

    def expect(self, task, error):
        found = error_of(task)
        self.counts[found.__name__ if found else "successes"] += 1
        assert found is error, (task, found, error)

    def coroutines(self):
        async def main():
            expected = []
            for _ in range(self.random.randrange(1, 8)):
                fn = Add(
                    self.random.randrange(9), self.random.choice(["succeeds"] * 4 + ["raises"])
                )
                self.value = self.value + fn.k if fn.fate == "succeeds" else FAILED
                expected.append((self.add(fn.in_a_loop), FATES[fn.fate][1]))
            await asyncio.gather(*(task for task, _ in expected), return_exceptions=True)
            return expected

        self.begin(self.random.choice(["cpu", "cuda"]))
        for task, error in asyncio.run(main()):
            self.expect(task, error)
        self.read()
        self.counts["event loops"] += 1

    def frames(self):
        """A producer with no plan for failure signals each frame, and two consumers copy it."""
        draw, kind = self.random, self.random.choice(["cpu", "cuda"])
        self.begin(kind)
        device, producer, count = self.stream.device, self.stream, draw.randrange(1, 8)
        consumer, shape = device.create_stream(), (count, draw.choice([1, 9000]))
        ones, frames, by_stream, by_queue = (
            put(np.full(shape, it), kind) for it in (1.0, 0.0, 0.0, 0.0)
        )
        indices, shareable = put([0, count], kind), draw.random() < 0.1
        made, streamed, queued = (
            [device.create_semaphore(shareable=shareable) for _ in range(count)] for _ in range(3)
        )
        tasks, good = [], count
        for i in range(count):
            device.queue_copy(frames[i], by_queue[i], wait=(made[i], 1), signal=(queued[i], 1))
            how = draw.choices(["call", "copy", "bad index", "silent wait"], [30, 10, 1, 1])[0]
            fails = how in ("bad index", "silent wait")
            if how == "call":
                fate, fails = self.draw_fate(may_time_out=False)
                join, spin = draw.random() < 0.7, draw.random() < 0.7
                keywords = {"out": frames[i], "stream": producer, "join": join, "spin": spin}
                tasks.append(hl.call(Add(0, fate), ones[i], **keywords))
                join or tasks[-1].join()
            elif how == "silent wait":
                producer.wait(device.create_semaphore(), 1, max_stall=0.001)
            else:
                index = indices[1:] if fails else indices[:1]
                hl.copy(hl.select(ones, index), frames[i : i + 1], stream=producer)
            producer.signal(made[i], 1)
            good = min(good, i) if fails else good
        # A wait for a semaphore that has already failed raises at once.
        consumed = 0
        with contextlib.suppress(hl.SemaphoreError):
            for i in range(count):
                consumer.wait(made[i], 1, max_stall=PATIENCE)
                hl.copy(frames[i], by_stream[i], stream=consumer)
                consumer.signal(streamed[i], 1)
                consumed += 1
        assert consumed >= good
        for signals, data in [(made, frames), (streamed[:consumed], by_stream), (queued, by_queue)]:
            for i, semaphore in enumerate(signals):
                assert is_signalled(semaphore) == (i < good), (semaphore, i, good)
                assert i >= good or (data[i].numpy() == 1).all(), "a signal came before its data"
        take_failures_of(producer), take_failures_of(consumer)
        assert not by_queue[good:].numpy().any(), "work behind a failed signal was not skipped"
        self.counts.update({"good signals": good, "failed signals": count - good})

    def unhandled(self):
        """A failure with no plan and no task leaves NaN, and the next call raises it once."""
        kind = self.random.choice(["cpu", "cuda"])
        self.begin(kind)
        out, passed = put([1.0], kind), self.stream.device.create_semaphore()
        hl.call(Add(fate="raises"), out, out=out, stream=self.stream)
        self.stream.signal(passed, 1)
        eventually(self.stream.query)
        try:
            self.add(Add())
        except hl.CallbackError:
            self.counts["unhandled failures"] += 1
        else:
            raise AssertionError("a call was queued behind an unhandled failure")
        assert np.isnan(out.numpy()).all() and not is_signalled(passed)
        self.read()

    def graphs(self):
        self.begin("cuda")
        raw, seen = cu.Stream(handle=self.stream.__cuda_stream__()[1]), []
        join, replays = self.random.random() < 0.5, self.random.randrange(20)
        with cu.capture(raw, "relaxed") as graph:
            task = self.add(Add(), join=join)
            note = hl.notify(lambda a: seen.append(a[0]), self.x, stream=self.stream)
            if not join:
                task.join()
        graph.replay(times=replays)
        graph.destroy()
        self.value = replays
        self.read()
        eventually(lambda: note.runs == replays)
        assert (task.runs, task.result(), note.result()) == (replays, None, None)
        assert seen == [run + join for run in range(replays)]
        self.counts.update(graphs=1, replays=replays)

    def steps(self):
        """A step that is recorded once, with another flag, rows and values in each replay."""
        kind, draw = self.random.choice(["cpu", "cuda"]), self.random
        self.begin(kind)
        expected, seen, sums = np.zeros((4, draw.choice([3, 700, 9000])), np.int64), [], []
        x, plan = put(expected, kind), put(np.zeros(6, np.int64), kind)
        live, on_error = hl.select(x, plan[:4], count=plan[4:5]), draw.choice(["keep", FAILED])
        keywords = {"out": live, "when": plan[5:], "on_error": on_error, "max_stall": PATIENCE}
        keywords |= {"join": draw.random() < 0.5, "in_place": draw.random() < 0.5, "name": "step"}

        def record(call, join, notify):
            with hl.span("soak"):
                task = call(lambda a, fn, **out: fn(a, **out), live, **keywords)
            keywords["join"] or join(task)
            return task, notify(lambda a, run: seen.append((run, a.sum())), x)

        if kind == "cuda" and draw.random() < 0.5:
            raw = cu.Stream(handle=self.stream.__cuda_stream__()[1])
            on_stream = [functools.partial(it, stream=self.stream) for it in (hl.call, hl.notify)]
            with cu.capture(raw, "relaxed") as graph:
                task, note = record(on_stream[0], hl.Task.join, on_stream[1])
            replay = graph.replay
        else:
            commands = self.stream.device.create_command_buffer()
            commands.launch(lambda on: hl.convert(x, x, bias=0, stream=on))
            task, note = record(commands.call, commands.join, commands.notify)
            commands.end()
            replay = functools.partial(self.stream.execute, commands)
        for run in range(draw.randrange(12)):
            # Another thread's `synchronize` would take a replay's failure.
            weights = [4, 2, 2 * self.is_alone, self.is_alone]
            fate = draw.choices(["succeeds", "skipped", "raises", "bad index"], weights)[0]
            rows, count, fn = draw.sample(range(4), 4), draw.randrange(5), Add(run, fate)
            if fate == "bad index":
                rows[0], count = 4, 1
            hl.copy(put([*rows, count, fate != "skipped"], kind), plan, stream=self.stream)
            with contextlib.suppress(TypeError):
                task.feed(stream=self.stream, a=Add())
            task.feed(stream=self.stream, fn=Add(99))
            task.feed(stream=self.stream, fn=fn), note.feed(stream=self.stream, run=run)
            replay()
            if fate == "succeeds":
                expected[rows[:count]] += fn.k
            elif fate == "raises" and on_error != "keep":
                expected[rows[:count]] = FAILED
            if fate in ("raises", "bad index"):
                eventually(lambda run=run: task.runs > run)
                self.expect(task, hl.CallbackError)
            sums.append((run, expected.sum()))
            self.counts[f"steps: {fate}"] += 1
        asyncio.run(self.stream.synchronize_async(PATIENCE))
        assert (seen, task.runs, task.result()) == (sums, len(sums), None)
        assert (x.numpy() == expected).all()

    def killed_worker(self):
        self.begin(self.random.choice(["cpu", "cuda"]))
        with hl.Isolated(Add) as worker:
            self.expect(self.add(worker.add), None)
            self.value = 1
            self.read()
            line = self.stream.device.create_semaphore(shareable=True)
            count = self.random.randrange(1, 50)
            worker.relay(line, count + 1)
            for value in range(1, 2 * count, 2):
                self.stream.signal(line, value)
                self.stream.wait(line, value + 1)
            assert line.wait(2 * count, PATIENCE)
            self.stream.synchronize(PATIENCE)
            os.kill(worker.pid, signal.SIGKILL)
            with contextlib.suppress(hl.SemaphoreError):
                line.wait(2 * count + 1, PATIENCE)
            assert f"process {worker.pid} " in repr(line)
            self.expect(self.add(worker.add), hl.CallbackError)
            commands = self.stream.device.create_command_buffer()
            task = commands.call(worker.add, self.x, out=self.x)
            commands.end()
            task.feed(stream=self.stream, times=count)
            hl.restart(worker)
            self.stream.execute(commands)
            self.value = FAILED + count
            self.read()
        self.counts["killed workers"] += 1

    def driver_error(self):
        """Runs alone, since any thread's call could meet the error."""
        self.begin("cuda")
        names = ["cuLaunchKernel", "cuMemcpyAsync", "cuEventRecord", "cuStreamGetCaptureInfo"]
        injected = cu.standin.fail(self.random.choice(names), self.random.randint(1, 2))
        with injected, contextlib.suppress(hl.DeviceError):
            self.add(Add())
        hl.call(lambda a: a * 0 + 5, self.x, out=self.x, stream=self.stream)
        self.value = 5
        self.read()
        self.counts["driver errors"] += 1

    def work(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            kinds = {self.eager: 200, self.frames: 100, self.graphs: 60, self.steps: 60}
            kinds |= {self.coroutines: 20, self.unhandled: 10, self.killed_worker: 1}
            self.random.choices(list(kinds), list(kinds.values()))[0]()

    def work_alone(self):
        self.is_alone = True
        for _ in range(8):
            self.steps()
            cu.standin.active and self.driver_error()
        self.is_alone = False

    def end(self):
        self.stream = self.x = None


def open_streams_for_launches(count):
    """They are reused and never destroyed, so there are as many as were ever needed at once."""
    buffers = [hl.device("cuda").create_command_buffer() for _ in range(count)]
    for commands in buffers:
        commands.launch(id)
        commands.end()


def open_streams_for_queues():
    """A GPU's queue keeps the streams that it has needed, which are at most its hardware's."""
    cuda = hl.device("cuda")
    stream, x, parked = cuda.create_stream(), put([0] * 16, cuda), cuda.create_semaphore()
    with cu.Latch(stream):
        stream.signal(parked, 1)
        for index in range(8):
            cuda.queue_copy(x[index], x[index + 8], wait=(parked, 1))
    cuda.synchronize(PATIENCE)


def live():
    gc.collect()
    counts = {"functions": len(functions), "files": len(os.listdir("/proc/self/fd"))}
    for kind in ("cpu", "cuda"):
        hl.device(kind).synchronize(PATIENCE)
        hl.device(kind).allocator.trim()
    if cu.standin.active:
        cu.standin.settle()
        # Spare events are pooled, up to a limit.
        counts |= {name: count for name, count in cu.standin.live().items() if name != "events"}
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--standin", action="store_true", help="load the stand-in driver")
    options = parser.parse_args()
    if options.standin:
        cu.use_standin()
    users = [User(options.seed * 1000 + index) for index in range(options.threads)]
    # The first of each starts what lasts for the whole process.
    users[0].killed_worker()
    users[0].graphs()
    open_streams_for_queues()
    open_streams_for_launches(16 * len(users))
    users[0].work_alone()
    users[0].end()
    time.sleep(0.2)
    before, end = live(), time.monotonic() + options.seconds
    with ThreadPoolExecutor(len(users)) as threads:
        while time.monotonic() < end:
            list(threads.map(lambda user: user.work(1.0), users))
            users[0].work_alone()
    for user in users:
        user.end()
    assert take_failures() == []
    try:
        eventually(lambda: all(count <= before[name] for name, count in live().items()))
    finally:
        print("live before:", before, "\nlive after: ", live())
    assert not cu.standin.active or cu.standin.violations() == []
    print(dict(sum((user.counts for user in users), collections.Counter())))


if __name__ == "__main__":
    main()
