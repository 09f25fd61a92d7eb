"""A traced call at run time."""

import contextvars
import dataclasses
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hostline._calls import name_of
from hostline._core import Stream, Task, as_stream, current_stream, device
from hostline._isolated import Remote
from hostline._native import Native
from hostline._selection import Selection
from hostline._torch import internals, steps
from hostline._torch.plan import Parts, Plan, is_gpu

# A key means something only where it was staged. A graph from a cache on disk has the key of the
# trace that looked it up, and nothing in it depends on what the key stands for.
_keys = itertools.count()


class _Staged(threading.local):
    def __init__(self) -> None:
        self.calls: dict[int, tuple[Site, Sequence[Any]]] = {}


_staged = _Staged()
_fixed: weakref.WeakValueDictionary[int, "Site"] = weakref.WeakValueDictionary()


def find(key: int, step: Any = None) -> tuple["Site", Sequence[Any]]:
    """The site that an operator stands for, and this run's Python values."""
    if step is not None:
        return steps.calls_of(step)[key]  # type: ignore[no-any-return]
    if key in _staged.calls:
        return _staged.calls.pop(key)
    if (site := _fixed.get(key)) is not None:
        return site, site.fixed_values
    raise RuntimeError(
        "hostline: a compiled call ran without its Python values; it runs once for each entry to "
        "its compiled function, so move it out of the checkpoint that recomputes it, or use "
        "hostline.torch.pure_callback"
    )


def lend(tensors: Sequence[Any]) -> list[Any]:
    """Inductor's CUDA graphs count references, and torch reuses GPU memory in stream order."""
    return [internals.borrow(it) if it.is_cuda else it for it in tensors]


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


class Feeder:
    """Feeds each step's Python values to a call's tasks in Inductor's CUDA graphs.

    Only Inductor knows which of the graphs a step will replay, so all of them are fed.
    """

    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._fed: Sequence[Any] = ()

    def feed(self, values: Sequence[Any], stream: Stream) -> None:
        if self._tasks and not all(map(operator.is_, values, self._fed)):
            for task in tuple(self._tasks):
                try:
                    task.feed(stream=stream, values=values)
                except ValueError:  # Its graph is gone.
                    self._tasks.remove(task)
            self._fed = values

    def add(self, task: Task, values: Sequence[Any]) -> None:
        """`values` are those that the task was captured with, and the others have been fed."""
        task._print_failures()
        self._tasks.append(task)
        self._fed = values


def _fed_function(plan: Plan, captured: Sequence[Any], sizes: Sequence[int]) -> Any:
    """What to capture. It takes the arguments that are arrays, and builds the rest."""

    def replay(*arrays: Any, values: Sequence[Any] = captured, **out: Any) -> Any:
        parts, given = Parts(values, integers=sizes), iter(arrays)
        slots = zip(plan.args, plan.is_array, strict=True)
        args = [next(given) if is_array else recipe(parts) for recipe, is_array in slots]
        return plan.fn(parts)(*args, **out)

    replay.__qualname__ = name_of(plan.fn(Parts(captured, integers=sizes)))
    return replay


class _OnThread(threading.local):
    """Inductor keeps CUDA graphs for each thread."""

    def __init__(self) -> None:
        self.feeder = Feeder()
        self.is_fed = False
        self.entered_on: Stream | None = None


class Site:
    """One call in one graph. The compiled code owns it."""

    def __init__(self, plan: Plan, is_compiled: bool = True) -> None:
        self.key = next(_keys) if is_compiled else 0
        self.plan = plan
        self.context = contextvars.copy_context()
        self.fixed_values: Sequence[Any] = ()
        self._gpu = None if plan.gpu is None else device(plan.gpu)
        self._entered_on: Stream | None = None
        self._thread = _OnThread()

    @internals.never_trace
    def stage(self, *values: Any) -> None:
        """Runs before the graph, and so also where a replay stands in for the operator."""
        thread = self._thread
        if self._gpu is not None:
            thread.entered_on = current_stream(self._gpu)
            # The user's own capture is replayed without this step, so it keeps these values.
            thread.is_fed = not self.plan.is_fixed and not is_capturing()
            if thread.is_fed:
                thread.feeder.feed(values, thread.entered_on)
        _staged.calls[self.key] = (self, values)

    @internals.never_trace
    def stage_in_step(self, step: Any, *values: Any) -> None:
        """For an operator that may run in the backward pass."""
        steps.calls_of(step)[self.key] = (self, values)

    @internals.never_trace
    def stage_for_good(self, *values: Any) -> None:
        """The same, where guards keep the values as they are."""
        self.fixed_values = values
        self._entered_on = current_stream(self._gpu)
        _fixed[self.key] = self

    def stream(self) -> Stream | None:
        """Inductor warms up and records on a stream of its own, which the user cannot wait for."""
        entered_on = self._thread.entered_on or self._entered_on
        if entered_on is None or (current := current_stream(self._gpu)) == entered_on:
            return None
        return current._on_behalf_of(entered_on)

    def queue(self, entry: Callable[..., Task], parts: Parts) -> None:
        """Makes a traced `call` or `notify`."""
        plan = self.plan
        fn, keywords = plan.fn(parts), plan.keywords(parts)
        stream, is_joined = keywords["stream"], "out" in keywords
        on_host = not torch.cuda.is_initialized() or any(
            not is_gpu(tensor.device) for tensor in (*parts.tensors, *parts.outs)
        )
        if stream is not None:
            _refuse_side_stream(stream)
            on_host |= as_stream(stream).device.kind == "cpu"
        # Compiled code on the host goes on at once, and reuses the memory of its tensors. So the
        # function gets copies where it may keep them or run later, and the rest is waited for.
        is_later = on_host and not is_joined and stream is not None
        if is_later:
            parts = parts._replace(tensors=[snapshot(tensor) for tensor in parts.tensors])
            keywords = plan.keywords(parts)
        args = [recipe(parts) for recipe in plan.args]
        if on_host and is_joined and is_python(fn):
            args = [snapshot(arg) for arg in args]
        if is_fed := self._thread.is_fed and is_capturing():
            fn = _fed_function(plan, parts.values, parts.integers)
            args = list(itertools.compress(args, plan.is_array))
        keywords["stream"] = self.stream() or stream
        task = self.context.copy().run(entry, fn, *args, **keywords)
        if is_fed:
            self._thread.feeder.add(task, parts.values)
        elif on_host and stream is None:
            task.result()
        elif on_host and not is_later:
            wait(task)


def is_python(fn: object) -> bool:
    """Whether the function runs in this interpreter."""
    return not isinstance(fn, (Native, Remote))


def snapshot(value: Any) -> Any:
    """A GPU may have yet to write a pinned tensor, which the call must read in stream order."""
    if isinstance(value, Selection) and value.index is None:
        # Slices that an index names are gathered into new memory.
        return dataclasses.replace(value, index=np.arange(value.shape[value.axis]))
    if not isinstance(value, torch.Tensor) or value.is_cuda:
        return value
    return value if torch.cuda.is_initialized() and value.is_pinned() else value.clone()


def wait(task: Task) -> None:
    """Leaves a failure for `check`, as a call on a named stream does."""
    ready = threading.Event()
    _subscription = task._when_ready(ready.set)
    ready.wait()


def _refuse_side_stream(given: Any) -> None:
    stream = as_stream(given)
    if stream.device.kind == "cuda" and stream != current_stream(stream.device):
        raise ValueError(
            f"hostline: stream={given!r} is not the stream that runs the compiled function, whose "
            "kernels would not wait for the call; leave stream= out, and make that stream current"
        )
