"""Runs random programs on the CPU device and on a GPU, and compares all that they can see.

    PYTHONPATH=tests tests/standin/run python -m support.random_programs --seconds 600

A program is some rounds over one set of arrays. A round is a few random steps, which are queued in
one of the ways that there are. Every choice comes from the seed, and none from the device.
"""

import argparse
import functools
import itertools
import random
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

import cuda_driver as cu
import hostline as hl

PATIENCE = 60
ROWS = 6
MEMORIES = ["device", "device", "pinned", "pageable"]
BAD_INDICES = [ROWS, -1, 2**31 - 1]
FATES = {
    "succeeds": 12,
    "succeeds later": 4,
    "raises": 1,
    "wrong shape": 1,
    "fails later": 1,
    "cancelled": 1,
}
pool = ThreadPoolExecutor(2)


def describe(error):
    """The messages differ in detail, since a kernel knows less than the host."""
    return type(error).__name__, type(error.__cause__).__name__


def outcome(action):
    try:
        return action()
    except (hl.Error, IndexError) as error:
        return describe(error)


class OnStream:
    """Takes steps as a command buffer does, and queues them on a stream."""

    def __init__(self, stream):
        for name in ("copy", "convert", "fill", "call", "notify"):
            setattr(self, name, functools.partial(getattr(hl, name), stream=stream))
        self.join = lambda task: task.join(stream)
        self.launch = lambda fn: fn(stream)


class InQueue:
    """Takes steps as a command buffer does, and submits each as one queue operation."""

    def __init__(self, device, order):
        for name in ("copy", "convert", "call"):
            setattr(self, name, functools.partial(getattr(device, f"queue_{name}"), **order))


class Program:
    def __init__(self, seed, kind):
        self.draw, self.device = random.Random(seed), hl.device(kind)
        self.streams = [self.device.create_stream() for _ in range(2)]
        # The doorbell carries small arrays itself, and large ones go by copies.
        self.width = self.draw.choice([1, 5, 5, 300, 2100])
        self.arrays = {"int32": [], "float32": []}
        for (dtype, arrays), _ in itertools.product(self.arrays.items(), range(3)):
            start = self.draw.randrange(100)
            values = np.arange(start, start + ROWS * 2 * self.width).reshape(ROWS, -1)
            arrays.append(self.place(values.astype(dtype)))

    def place(self, values):
        memory = self.draw.choice(MEMORIES)
        if memory == "pageable":
            return values
        array = hl.empty(values.shape, values.dtype, self.device, pinned=memory == "pinned")
        hl.copy(values, array)
        return array

    def columns(self, array):
        return array[:, self.draw.choice([slice(self.width), slice(None, None, -2)])]

    def select(self, view, length, count, may_be_bad=True):
        """`length` different rows of `view`, or sometimes one that does not exist."""
        index = self.draw.sample(range(ROWS), length)
        if self.draw.random() < self.trouble and may_be_bad:
            index[self.draw.randrange(length)] = self.draw.choice(BAD_INDICES)
        index = self.place(np.array(index, self.draw.choice(["int32", "int64"])))
        return hl.select(view, index, count=count)

    def operands(self, source, target):
        """Two views of one shape, each of which may be a selection."""
        src, dst = self.columns(source), self.columns(target)
        if self.draw.random() < 0.4:
            return src, dst
        length, count = self.draw.randint(1, ROWS), None
        if self.draw.random() < 0.4:
            is_bad = self.draw.random() < self.trouble
            count = self.place(np.array([length + 1 if is_bad else self.draw.randint(0, length)]))
        # Through a temporary, the slice of a bad source index gets unspecified contents.
        is_direct = source is not target and not any(
            isinstance(it, np.ndarray) for it in (source, target)
        )
        sides = self.draw.choice(["src", "dst", "both"])
        if count is not None:
            sides = "both"
        return (
            src[:length] if sides == "dst" else self.select(src, length, count, is_direct),
            dst[:length] if sides == "src" else self.select(dst, length, count),
        )

    def pick(self, dtype=None):
        return self.draw.choice(self.arrays[dtype or self.draw.choice(list(self.arrays))])

    def copy(self):
        dtype = self.draw.choice(list(self.arrays))
        src, dst = self.operands(self.pick(dtype), self.pick(dtype))
        return lambda target: target.copy(src, dst)

    def copy_list(self):
        pairs = [self.operands(*self.draw.sample(arrays, 2)) for arrays in self.arrays.values()]
        return lambda target: target.copy(*map(list, zip(*pairs, strict=True)))

    def convert(self):
        src, dst = self.operands(self.pick(), self.pick())
        by_row = self.place(np.arange(src.shape[0], dtype="float32")[:, None])
        scale, bias = self.draw.choice([None, 0.5, by_row]), self.draw.choice([None, -3])
        return lambda target: target.convert(src, dst, scale=scale, bias=bias)

    def fill(self):
        dst, value = self.operands(*[self.pick()] * 2)[1], self.draw.randrange(100)
        return lambda target: target.fill(dst, value)

    def function(self, fate):
        """Logs what it is given, and adds a value that a feed can change."""
        seen, number = [], self.draw.randrange(9)
        self.calls.append(seen)

        def compute(a, k, out):
            if fate in ("raises", "fails later"):
                raise ValueError(k)
            if fate == "wrong shape":
                return np.zeros((ROWS + 1, 1), a.dtype)
            return np.add(a, k, out=out, dtype=a.dtype)

        def fn(a, k=number, out=None):
            seen.append((k, a.shape, a.tobytes()))
            if fate == "cancelled":
                (future := Future()).cancel()
                return future
            return pool.submit(compute, a, k, out) if "later" in fate else compute(a, k, out)

        fn.__name__ = fn.__qualname__ = f"fn{len(self.calls)}"
        return fn

    def condition(self):
        flag = self.draw.choice([None, None, None, 0, 1])
        return None if flag is None else self.place(np.array([flag], "int32"))

    def call(self, may_join_later=True):
        draw, dtype = self.draw, self.draw.choice(list(self.arrays))
        src, dst = self.operands(self.pick(dtype), self.pick(dtype))
        fates = FATES if self.trouble else {"succeeds": 3, "succeeds later": 1}
        fn = self.function(draw.choices(list(fates), list(fates.values()))[0])
        keywords = {"out": dst, "when": self.condition(), "spin": draw.random() < 0.7}
        keywords |= {"in_place": draw.random() < 0.3, "on_error": draw.choice([None, -1, "keep"])}
        if may_join_later and draw.random() < 0.3:
            keywords["join"] = False

        def step(target):
            task = target.call(fn, src, **keywords)
            self.tasks += [task] if task else []
            self.unjoined += [task] if "join" in keywords else []

        return step

    def notify(self):
        src, when = self.operands(*[self.pick()] * 2)[0], self.condition()
        fn = self.function("raises" if self.draw.random() < self.trouble else "succeeds")
        return lambda target: self.tasks.append(target.notify(fn, src, when=when))

    def launch(self):
        steps = self.steps([self.copy, self.convert, self.fill])
        return lambda target: target.launch(lambda on: [step(OnStream(on)) for step in steps])

    def steps(self, kinds=None):
        transfers = [self.copy, self.copy_list, self.convert, self.fill]
        kinds = kinds or [*transfers, self.launch, self.notify, self.call, self.call, self.call]
        return [self.draw.choice(kinds)() for _ in range(self.draw.randint(1, 5))]

    def take(self, target, steps):
        for step in steps:
            step(target)
        while self.unjoined:
            target.join(self.unjoined.pop(0))

    def semaphore(self):
        self.semaphores.append(self.device.create_semaphore())
        return self.semaphores[-1]

    def record(self):
        commands = self.device.create_command_buffer()
        self.take(commands, self.steps())
        commands.end()
        return commands

    def on_a_stream(self):
        stream, parts = self.streams[0], [self.steps() for _ in range(self.draw.randint(1, 2))]
        for steps in parts:
            self.take(OnStream(stream), steps)
            stream.signal(self.semaphore(), 1)

    def on_two_streams(self):
        """Nothing runs until all is queued, since a wait for a failed semaphore raises at once."""
        parts, gate, link = [self.steps() for _ in self.streams], self.semaphore(), self.semaphore()
        # A notification that fails late fails its signal late, after the other stream has gone on.
        parts[0] = self.steps([self.copy, self.convert, self.call])
        halves = list(zip(self.streams, parts, (gate, link), (link, self.semaphore()), strict=True))
        for stream, steps, before, after in self.draw.sample(halves, 2):
            stream.wait(before, 1)
            self.take(OnStream(stream), steps)
            stream.signal(after, 1)
        gate.signal(1)

    def replayed(self):
        """The CPU device has no capture, so there a command buffer stands for the graph."""
        stream, is_captured = self.streams[0], self.draw.random() < 0.5
        if is_captured and self.device.kind == "cuda":
            steps = self.steps()
            with cu.capture(cu.Stream(handle=stream.__cuda_stream__()[1]), "relaxed") as graph:
                self.take(OnStream(stream), steps)
            replay, self.kept = graph.replay, (graph, steps)
        else:
            self.kept = self.record()
            replay = functools.partial(stream.execute, self.kept)
        for _ in range(self.draw.randint(0, 3)):
            for task in self.tasks:
                if self.draw.random() < 0.4:
                    task.feed(stream=stream, k=self.draw.randrange(9))
            replay()
        stream.signal(self.semaphore(), 1)

    def in_a_queue(self):
        """A chain of operations that a stream starts, submitted in any order."""
        stream, device, operations = self.streams[0], self.device, []
        blocking_call = functools.partial(self.call, may_join_later=False)
        kinds = [self.copy, self.copy_list, self.convert, blocking_call]
        first, start = self.steps(kinds), self.semaphore()
        for step in self.steps(kinds):
            order = {"wait": (self.semaphores[-1], 1), "signal": (self.semaphore(), 1)}
            if self.draw.random() < 0.3:
                buffers = [self.record() for _ in range(self.draw.randint(0, 2))]
                operations.append(functools.partial(device.queue_execute, buffers, **order))
            else:
                operations.append(functools.partial(step, InQueue(device, order)))
        self.take(OnStream(stream), first)
        operations.append(lambda: stream.signal(start, 1))
        for operation in self.draw.sample(operations, len(operations)):
            operation()

    def failures(self):
        """Returns which kinds were raised, and the first failure of each replayed function.

        How many are raised varies, as one exception can stand for several.
        """
        kinds, of_replays = set(), {}
        while True:
            try:
                self.device.synchronize(PATIENCE)
            except (hl.Error, IndexError) as error:
                kinds.add(type(error).__name__)
                if named := re.search(r"function (fn\d+) failed in replay", str(error)):
                    of_replays.setdefault(named[1], describe(error))
            else:
                return kinds, of_replays

    def run_round(self):
        self.calls, self.tasks, self.unjoined, self.semaphores = [], [], [], []
        self.trouble = self.draw.choice([0, 0.15])
        way = self.draw.choice(
            [self.on_a_stream, self.on_two_streams, self.replayed, self.in_a_queue]
        )
        way()
        kinds, of_replays = self.failures()
        seen = {"way": way.__name__, "failures": kinds, "calls": self.calls, "tasks": []}
        for task in self.tasks:
            result = outcome(lambda task=task: task.result(0) is None)
            # Of replayed functions that fail at once, `synchronize` raises whichever came first,
            # and the tasks raise the others.
            name = re.search(r"fn\d+", repr(task))[0]
            seen["tasks"].append((task.runs, of_replays.get(name, result)))
        # Which of several failures came first can depend on timing.
        seen["semaphores"] = [
            isinstance(outcome(it.query), tuple) or it.query() - 1 for it in self.semaphores
        ]
        for dtype, arrays in self.arrays.items():
            for position, array in enumerate(arrays):
                seen[f"{dtype} array {position}"] = np.array(hl.asview(array).numpy())
        self.kept = None
        return seen


def compare(seed, rounds=4):
    """Returns what the program saw, which was the same on both devices."""
    programs, history = [Program(seed, kind) for kind in ("cpu", "cuda")], []
    for index in range(rounds):
        on_cpu, on_gpu = (program.run_round() for program in programs)
        for what in on_cpu:
            where = f"seed {seed}, round {index} ({on_cpu['way']}): {what}"
            np.testing.assert_equal(on_gpu[what], on_cpu[what], err_msg=where)
        history.append(on_cpu)
    return history


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    options = parser.parse_args()
    end, seed = time.monotonic() + options.seconds, options.seed
    while time.monotonic() < end:
        compare(seed)
        seed += 1
    print(f"{seed - options.seed} programs gave the same results on both devices")


if __name__ == "__main__":
    main()
