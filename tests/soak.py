"""Mixes streams, threads, failures, timeouts, graphs, fed steps, killed workers and driver errors.

It checks every result, and that live objects and bytes return to where they began. The seed fixes
what each thread does, though not how they interleave.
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
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cuda_driver as cu
import hostline as hl
from call_tools import PATIENCE, eventually, put, take_failures

FAILED = -1
functions = weakref.WeakSet()


class Add:
    """Adds `k`, unless its fate is to raise, or to wait until it is told to go."""

    def __init__(self, k=1, fate="succeeds"):
        self.k, self.fate, self.go = k, fate, threading.Event()
        self.started = threading.Event()
        functions.add(self)

    def __call__(self, a, out=None):
        if self.fate == "raises":
            raise ValueError(self.k)
        if self.fate == "stalls":
            self.started.set()
            self.go.wait(PATIENCE)
        return np.add(a, self.k, out=out)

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
        return hl.call(fn, self.x, out=self.x, stream=self.stream, on_error=FAILED, **keywords)

    def eager(self):
        self.begin(self.random.choice(["cpu", "cuda"]))
        expected, seen, values = [], [], []
        for _ in range(self.random.randrange(1, 30)):
            form = self.random.choice(["call", "in_place", "deferred", "notify"])
            fate = self.random.choices(["succeeds", "raises", "stalls"], [90, 8, 2])[0]
            # So short a stall counts only once the function runs. If it ran out for want of the
            # GIL, the calls behind it would fail too.
            form = "deferred" if fate == "stalls" else form
            self.counts[form] += 1
            if form == "notify":
                task = hl.notify(lambda a: seen.append(a[-1]), self.x, stream=self.stream)
                values.append(self.value)
                expected.append((task, None, None))
                continue
            fn, max_stall = Add(self.random.randrange(9), fate), 0.02 if fate == "stalls" else 60
            join = form != "deferred"
            task = self.add(fn, in_place=form == "in_place", join=join, max_stall=max_stall)
            assert fate != "stalls" or fn.started.wait(PATIENCE)
            if not join:
                task.join()
            self.value = self.value + fn.k if fate == "succeeds" else FAILED
            error = {"raises": hl.CallbackError, "stalls": hl.CallbackTimeout}.get(fate)
            expected.append((task, error, fn))
        for task, error, fn in expected:
            self.expect(task, error)
            fn and fn.go.set()
        assert seen == values
        self.read()

    def expect(self, task, error):
        found = error_of(task)
        self.counts[found.__name__ if found else "successes"] += 1
        assert found is error, (task, found, error)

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
            kinds = [self.eager, self.graphs, self.steps, self.killed_worker]
            self.random.choices(kinds, [200, 60, 60, 1])[0]()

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
