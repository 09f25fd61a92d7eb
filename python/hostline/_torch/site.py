"""One traced call at run time: staging its Python values, and queuing it.

In each step, the compiled frame first calls one of a site's `stage` methods. What follows depends
on how Inductor runs the graph:

- Without CUDA graphs, and while one is warmed up, the operator finds what was staged and queues an
  ordinary call.
- While a CUDA graph is recorded, the operator does the same, and the call is captured.
- When that graph is replayed, no operator runs. `stage` feeds the values to the captured call.
"""

import contextvars
import dataclasses
import functools
import inspect
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hostline._calls import name_of, on_running_loop
from hostline._core import (
    Stream,
    Task,
    _has_unhandled,
    _raise_unhandled,
    as_stream,
    current_stream,
    device,
)
from hostline._isolated import Remote
from hostline._native import Native
from hostline._selection import Selection
from hostline._torch import steps
from hostline._torch.plan import Parts, Plan, is_gpu
from hostline._torch.private import eager

# An operator names its site by a key, which means something only in this process. A graph from
# Inductor's cache on disk was looked up with the key in it, so it names the right site too.
_keys = itertools.count()

_NO_COROUTINE_IN_GRAPHS = (
    "Inductor waits for the GPU whenever it records a CUDA graph, so that graph cannot hold an "
    "async def function; run the compiled steps on a thread other than the event loop's, and "
    "pass a plain function that returns asyncio.run_coroutine_threadsafe(coroutine, loop)"
)


class Staged(NamedTuple):
    """What one step hands to one call."""

    plan: Plan
    values: Sequence[Any]
    context: contextvars.Context
    site: "Site | None" = None
    """None for an eager `pure_callback`."""


class _StagedOnThread(threading.local):
    def __init__(self) -> None:
        self.calls: dict[int, Staged] = {}


_on_thread = _StagedOnThread()
_fixed_sites: weakref.WeakValueDictionary[int, "Site"] = weakref.WeakValueDictionary()


def find(key: int, step: Any = None) -> Staged:
    """What was staged for the operator that has this key."""
    if step is not None:
        return steps.staged_in(step)[key]  # type: ignore[no-any-return]
    if key in _on_thread.calls:
        return _on_thread.calls.pop(key)
    if (site := _fixed_sites.get(key)) is not None:
        return Staged(site.plan, *site.latest, site)
    raise RuntimeError(
        "hostline: a compiled call ran twice in one step, as it does when a checkpoint recomputes "
        "it; move it out of the checkpoint, or use hostline.torch.pure_callback"
    )


def lend(tensors: Sequence[Any]) -> list[Any]:
    """Aliases of GPU tensors that a queued call can hold without keeping their memory allocated.

    Inductor's CUDA graphs count the references to a tensor, so a call must not add one. That is
    safe because torch reuses GPU memory in stream order.
    """
    return [eager.borrow(it) if it.is_cuda else it for it in tensors]


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


class _Replays:
    """A site's calls in Inductor's CUDA graphs, which need each step's values and context.

    Only Inductor knows which of its graphs a step will replay, so all of the calls are fed.
    """

    def __init__(self) -> None:
        self.stream: Stream | None = None
        """The stream that was current when the step began."""
        self.can_feed = False
        """False inside the user's own capture, whose replays never come through `stage`."""
        self._tasks: list[Task] = []
        self._last_fed: list[Any] = []

    def feed(self, staged: Staged) -> None:
        """Feeds the calls, unless they already have the very same objects."""
        if not self._tasks:
            return
        objects, last = _objects_of(staged), self._last_fed
        if len(objects) == len(last) and all(map(operator.is_, objects, last)):
            return
        for task in tuple(self._tasks):
            try:
                task.feed(stream=self.stream, values=staged.values, context=staged.context)
            except ValueError:  # Inductor has destroyed the task's graph.
                self._tasks.remove(task)
        self._last_fed = objects

    def add(self, task: Task, staged: Staged) -> None:
        """Adds a call that has just been captured with `staged`."""
        task._print_failures()
        self._tasks.append(task)
        self._last_fed = _objects_of(staged)


class _ReplaysOnThread(_Replays, threading.local):
    """Inductor keeps separate CUDA graphs for each thread."""


def _objects_of(staged: Staged) -> list[Any]:
    return [*staged.values, *staged.context.keys(), *staged.context.values()]


class Site:
    """One call in one graph. The compiled code owns it."""

    def __init__(self, plan: Plan, entry: Callable[..., Task], is_pure: bool = False) -> None:
        """`entry` is `hostline.call` or `hostline.notify`."""
        self.key = next(_keys)
        self.plan = plan
        self.entry = entry
        self.latest: tuple[Sequence[Any], contextvars.Context]
        self._gpu = None if plan.gpu is None else device(plan.gpu)
        # The backward pass of a pure callback runs on another thread than the one that staged it.
        self._replays = _Replays() if is_pure else _ReplaysOnThread()

    @eager.never_trace
    def stage(self, *values: Any) -> None:
        """Stages the values for an operator that runs once, on this thread."""
        _on_thread.calls[self.key] = self._begin_step(values, not self.plan.is_fixed)

    @eager.never_trace
    def stage_in_step(self, step: Any, *values: Any) -> None:
        """Stages the values for an operator that may run in the backward pass."""
        context = contextvars.copy_context()
        steps.staged_in(step)[self.key] = Staged(self.plan, values, context, self)

    @eager.never_trace
    def stage_fixed(self, *values: Any) -> None:
        """Stages values that guards keep the same, for an operator that may run at any time."""
        self.latest = values, self._begin_step(values, True).context
        _fixed_sites[self.key] = self

    def _begin_step(self, values: Sequence[Any], can_feed: bool) -> Staged:
        staged = Staged(self.plan, values, contextvars.copy_context(), self)
        if self._gpu is not None:
            replays = self._replays
            replays.stream = current_stream(self._gpu)
            # A replay runs no operator, so nothing later in the step would raise an old failure.
            if _has_unhandled():
                _raise_unhandled(replays.stream)
            replays.can_feed = can_feed and not is_capturing()
            if replays.can_feed:
                replays.feed(staged)
        return staged

    def is_recorded(self) -> bool:
        """Whether Inductor is now capturing the call, so that later steps must feed it."""
        return self._replays.can_feed and is_capturing()

    def queue(
        self,
        staged: Staged,
        fn: Any,
        args: Sequence[Any],
        keywords: dict[str, Any],
        rebuild: Callable[[Sequence[Any]], Any] | None,
    ) -> Task:
        """Queues the call. If it `is_recorded`, `rebuild` makes `fn` from each step's values."""
        keywords["stream"] = self._stream() or keywords.get("stream")
        if rebuild is not None:
            fn = _fed_function(fn, staged, rebuild)
        task = staged.context.copy().run(self.entry, fn, *args, **keywords)
        if rebuild is not None:
            self._replays.add(task, staged)
        return task

    def _stream(self) -> Stream | None:
        """The stream to name while Inductor warms up or records on a private stream.

        The user cannot wait for that stream, so the call counts as work of the user's own.
        """
        users = self._replays.stream
        if users is None or (current := current_stream(self._gpu)) == users:
            return None
        return current._on_behalf_of(users)


def _fed_function(fn: Any, first: Staged, rebuild: Callable[[Sequence[Any]], Any]) -> Any:
    """The function to capture in place of `fn`. Its keywords are what `_Replays` feeds."""

    def replay(
        *arrays: Any, values: Any = first.values, context: Any = first.context, **out: Any
    ) -> Any:
        result = context.copy().run(rebuild(values), *arrays, **out)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(_NO_COROUTINE_IN_GRAPHS)
        return result

    replay.__qualname__ = name_of(fn)
    return replay


def _with_python_arguments(plan: Plan, sizes: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """Makes, from a step's values, a function that takes only the call's arrays."""

    def run(parts: Parts, *arrays: Any, **out: Any) -> Any:
        given, slots = iter(arrays), zip(plan.args, plan.is_array, strict=True)
        args = [next(given) if is_array else recipe(parts) for recipe, is_array in slots]
        return plan.fn(parts)(*args, **out)

    return lambda values: functools.partial(run, Parts(values, integers=sizes))


class Queued(NamedTuple):
    """A compiled call that has been queued."""

    task: Task
    on_host: bool
    """Whether it uses host memory, which compiled code reads and reuses without any stream."""
    names_stream: bool

    def wait_if_on_host(self) -> None:
        """Holds the compiled code back until the call has written its host memory."""
        if not self.on_host:
            return
        if not self.names_stream:
            self.task.result()
            return
        # As in eager code, the failure of a call on a named stream is left for `check`.
        ready = threading.Event()
        _subscription = self.task._when_ready(ready.set)
        ready.wait()


def queue_call(staged: Staged, parts: Parts) -> Queued:
    """Queues a traced `call` or `notify`, and waits for it if the graph needs that."""
    plan, site = staged.plan, staged.site
    assert site is not None
    fn, keywords = plan.fn(parts), plan.options(parts)
    stream, is_joined = keywords["stream"], keywords.get("join", False)
    on_host = not torch.cuda.is_initialized() or any(
        not is_gpu(tensor.device) for tensor in (*parts.tensors, *parts.outs)
    )
    if stream is not None:
        refuse_side_stream(stream)
        on_host |= as_stream(stream).device.kind == "cpu"
        if on_host and "join" in keywords:
            _refuse_coroutine(
                fn,
                "call it outside torch.compile, since compiled code on the host always waits for "
                "its calls",
            )
    if plan.uses_cuda_graphs and not on_host:
        _refuse_coroutine(fn, _NO_COROUTINE_IN_GRAPHS)
    # Compiled code reuses the memory of a host tensor as soon as the operator returns. So the call
    # gets copies if it reads its arrays after that, or if its function could keep them.
    reads_later = on_host and not is_joined and stream is not None
    if reads_later:
        parts = parts._replace(tensors=[_snapshot(tensor) for tensor in parts.tensors])
        keywords = plan.options(parts)
    args, rebuild = [recipe(parts) for recipe in plan.args], None
    if on_host and is_joined and is_python(fn):
        args = [_snapshot(arg) for arg in args]
    if site.is_recorded():
        rebuild = _with_python_arguments(plan, parts.integers)
        args = list(itertools.compress(args, plan.is_array))
    queued = Queued(site.queue(staged, fn, args, keywords, rebuild), on_host, stream is not None)
    if is_joined or not (reads_later or "join" in keywords):
        queued.wait_if_on_host()
    return queued


def _refuse_coroutine(fn: Any, remedy: str) -> None:
    """Raises for an `async def` function, whose event loop this thread is about to block."""
    if callable(fn) and (on_loop := on_running_loop(fn)) is not fn:
        on_loop.refuse_to_block(remedy)  # type: ignore[attr-defined]


def is_python(fn: object) -> bool:
    """Whether the function runs in this interpreter."""
    return not isinstance(fn, (Native, Remote))


def _snapshot(value: Any) -> Any:
    """A copy of a host array, or else the value itself."""
    if isinstance(value, Selection) and value.index is None:
        # Slices that an index names are gathered into new memory.
        return dataclasses.replace(value, index=np.arange(value.shape[value.axis]))
    if not isinstance(value, torch.Tensor) or value.is_cuda:
        return value
    # A GPU may have yet to write a pinned tensor, so the call must read that in stream order.
    return value if torch.cuda.is_initialized() and value.is_pinned() else value.clone()


def refuse_side_stream(given: Any) -> None:
    stream = as_stream(given)
    if stream.device.kind == "cuda" and stream != current_stream(stream.device):
        raise ValueError(
            f"hostline: stream={given!r} is not the stream that runs the compiled function, whose "
            "kernels would not wait for the call; leave stream= out, and make that stream current"
        )
