"""What the tests of `Isolated` build in another process."""

import contextlib
import os
import resource
import sys
import threading
import time
from pathlib import Path

import numpy as np

import hostline as hl


class Stubborn(Exception):
    """It is pickled, and then cannot be unpickled."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Worker:
    def __init__(self, scale=1):
        self.scale, self.kept, self.gates = scale, [], {}

    def __call__(self, x):
        return x + 1

    def times(self, x):
        return x * self.scale

    def times_in_place(self, x, out):
        np.multiply(x, self.scale, out=out)

    def append_digits(self, x, digits=(), semaphore=None, out=None):
        for digit in [*digits, *([semaphore.query()] if semaphore else [])]:
            x = x * 10 + digit
        return np.positive(x, out=out)

    def pair(self, x, token, shift):
        assert token is None and not x.flags.writeable
        return x.T, None, x.sum(dtype=x.dtype) + shift

    def echo(self, *args, **kwargs):
        return (args, kwargs) if kwargs else args

    def run(self):
        return hl.current_run()

    def keep(self, x):
        self.kept.append(x)

    def keep_out(self, out):
        for earlier in self.kept:
            earlier[...] = -1
        out[...] = 1
        self.kept.append(out)

    def take_kept(self):
        kept, self.kept = self.kept, []
        return kept

    def gate(self, name):
        return self.gates.setdefault(name, threading.Event())

    def open(self, name):
        self.gate(name).set()

    def wait(self, name):
        return self.gate(name).wait(60)

    def write_late(self, name, out):
        self.open(f"{name} started")
        self.wait(name)
        out[...] = 666
        self.open(f"{name} ended")

    def block(self, name):
        self.open(name)
        time.sleep(1000)

    def times_unless_hung(self, x):
        if self.gate("hang").is_set():
            self.block("hung")
        return self.times(x)

    def fail_in_run(self, run):
        if hl.current_run() == run:
            raise KeyError("boom")
        return hl.current_run()

    def throw(self, kind):
        unpicklable = ValueError("locked", threading.Lock())
        raise {"stubborn": Stubborn(1, 2), "exit": SystemExit(3), "unpicklable": unpicklable}[kind]

    def apply(self, function, *args):
        return function(*args)

    def enter(self, manager, *args):
        self.entered = contextlib.ExitStack()
        self.entered.enter_context(manager(*args))

    def leave(self):
        self.entered.close()

    def lock(self):
        return threading.Lock()

    def die(self):
        os._exit(3)

    def modules(self):
        return set(sys.modules)

    def is_on_main_thread(self):
        return threading.current_thread() is threading.main_thread()


def refuse():
    raise LookupError("no such grammar")


@contextlib.contextmanager
def room_for(nbytes):
    """Lets the process's address space grow by only that much."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
