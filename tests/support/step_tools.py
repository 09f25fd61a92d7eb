"""One call that is made again and again, in each of the ways that there are."""

import itertools

import numpy as np
import pytest

import cuda_driver as cu
import hostline as hl
from support.call_tools import PATIENCE, take_failures

REPLAYED = ["recorded", "captured"]
WAYS = ["eager", "queue", "queued_commands", *REPLAYED]
FORMS = ["call", "in_place", "unjoined", "notify"]
# Elements in a row of int32. The doorbell carries a few small rows, and large ones go by copies.
SIZES = {"small": 5, "large": 9000}


def cases(ways=WAYS, forms=FORMS):
    """Parametrises `where`, `way` and `form` over all that exist."""
    exist = [
        (where, way, form)
        for where, way, form in itertools.product(["cpu", "cuda"], ways, forms)
        if (where, way) != ("cpu", "captured")
        and not (way == "queue" and form in ("unjoined", "notify"))
    ]
    return pytest.mark.parametrize(("where", "way", "form"), exist)


def memories(where):
    return ["gpu", "pinned", "pageable"] if where == "cuda" else ["pageable"]


class Step:
    """`fn` returns its results in every form, unless it is `writes_out`. A notify drops `out`."""

    def __init__(self, where, way, form, fn, *args, writes_out=False, **keywords):
        self.way, self.device, self.task, self.signals = way, hl.device(where), None, []
        self.raw = cu.Stream() if where == "cuda" else None
        self.stream = hl.as_stream(self.raw) if self.raw else self.device.create_stream()
        if form == "in_place":
            fn, keywords["in_place"] = (fn if writes_out else in_place(fn)), True
        if form == "unjoined":
            keywords["join"] = False
        if form == "notify":
            keywords = {key: keywords[key] for key in ("when", "name") if key in keywords}
        self.form, self.args, self.keywords = form, (fn, *args), keywords
        if way == "captured":
            with cu.capture(self.raw) as self.graph:
                self.queue()
        elif way in ("recorded", "queued_commands"):
            self.commands = self.device.create_command_buffer()
            record = self.commands.notify if form == "notify" else self.commands.call
            self.task = record(*self.args, **keywords)
            if form == "unjoined":
                self.commands.join(self.task)
            self.commands.end()

    def queue(self):
        queue = hl.notify if self.form == "notify" else hl.call
        self.task = queue(*self.args, **self.keywords, stream=self.stream)
        if self.form == "unjoined":
            self.task.join()

    def start(self):
        """Queues one run."""
        if self.way == "eager":
            self.queue()
        elif self.way == "captured":
            self.graph.replay()
        elif self.way == "recorded":
            self.stream.execute(self.commands)
        else:
            self.signals.append(done := self.device.create_semaphore())
            if self.way == "queue":
                self.device.queue_call(*self.args, **self.keywords, signal=(done, 1))
            else:
                self.device.queue_execute(self.commands, signal=(done, 1))

    def wait(self):
        """Returns the failures since the last wait."""
        failures = []
        while self.signals:
            try:
                assert self.signals.pop(0).wait(1, PATIENCE)
            except hl.SemaphoreError as error:
                failures.append(error)
        try:
            self.stream.synchronize(PATIENCE)
        except hl.CallbackError as error:
            failures.append(error)
        return failures + take_failures()

    def run(self):
        self.start()
        return self.wait()

    def feed(self, **values):
        self.task.feed(stream=self.stream, **values)


def in_place(fn):
    def write(*args, out, **values):
        several = isinstance(out, tuple)
        for array in out if several else [out]:
            # If the function fails, none of this may show.
            array[...] = 77
        results = fn(*args, **values)
        for array, result in zip(*((out, results) if several else ([out], [results])), strict=True):
            array[...] = result

    return write


def rows(count, size, start=0):
    return np.arange(start, start + count * size, dtype=np.int32).reshape(count, size)
