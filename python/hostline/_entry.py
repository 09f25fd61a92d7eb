"""`call` and `notify`: in Python, so that torch.compile can trace into them."""

from typing import Any

from hostline._core import Task, _call, _notify
from hostline._tracing import is_traced
from hostline._typing import Array, Function, StreamLike


def call(
    fn: Function,
    *args: Any,
    out: Array | None = None,
    stream: StreamLike | None = None,
    in_place: bool = False,
    join: bool = True,
    on_error: Any = None,
    max_stall: float | None = None,
    spin: bool = True,
    when: Array | None = None,
    name: str | None = None,
) -> Task:
    """Queues `fn(*args)` after the stream's earlier work. Later work waits for it.

    The call returns a `Task` at once. But if you name no `stream`, and either pass an ordinary host
    array or use no GPU, it is *done on return*: `fn` has run by then, and a failure is raised
    directly. Any thread may call it.

    **Arguments.** `fn` gets each array as a read-only NumPy array, with the contents that it has at
    that point of the stream. Any other argument passes as it is, so arrays inside a list are
    neither copied nor ordered.

    An argument is a view, so copy what `fn` keeps. A host array is not copied, and shows your later
    writes. In a graph, the next replay overwrites a GPU's argument, and keeping one warns.

    **Results.** `out` is an array, and `fn` returns one of the same shape and dtype. It can also be
    a tuple of arrays and `None`s, and `fn` then returns such a tuple. Nothing is written unless all
    results fit. Python numbers and lists are converted, but arrays are never cast. Any strides will
    do, and `out` may also be an argument. Without `out`, `task.result()` gives what `fn` returned.

    With `in_place=True`, `fn` gets an `out=` keyword and writes into it. That array starts as
    zeros, not as the old values of `out`. If `fn` returns an array that is not part of it, the call
    fails.

    **Not waiting.** With `join=False` the call takes a snapshot of its arguments, and the stream
    goes on. It waits, and fills `out`, at `task.join()`. The functions of one stream still run in
    order, and overlap only with one that has timed out.

    **Finishing later.** If the call has `out` and `fn` returns a `concurrent.futures.Future`, the
    call ends when that future does, with its result. No thread waits meanwhile, the arguments stay
    valid, and the stream's next function may start. An `async def` function works the same way,
    with or without `out`. It runs on the event loop that is running when you queue or capture it.

    **Failure.** A call fails if `fn` raises or gives a result that does not fit, or if the stream
    has waited `max_stall` seconds for it. That is `HOSTLINE_MAX_STALL` by default, or else 30. The
    stream then goes on, and `on_error` decides the rest:

    - With no `on_error`, floating-point outputs get NaN and others get 0, and the failure stops the
      program. Unless you hold the task, your next call on that stream raises it.
    - A number is written to every element of `out`, and `"keep"` leaves `out` as it was. A list has
      one of those for each output. Later calls go on as usual.

    Either way, `task.result()`, `synchronize()` and `check()` raise it. `name` stands for `fn` in
    errors, traces and NVTX ranges.

    **Selections.** An argument or an output may come from `select`. Then `fn` sees, or returns, a
    dense array of just those slices, and no other slice is moved or written. An index or a count
    that is out of range fails the call with an `IndexError`, and `fn` does not run. An output with
    a bad index gets `on_error` in its valid slices.

    **Skipping.** `when` is an array of one bool or integer. If it is zero when the stream reaches
    the call, `fn` does not run, `out` is not written, and the result is `None`. The replay still
    counts. If the flag is in a GPU's own memory or is pinned, the GPU skips without asking the
    host. With `join=False`, the flag, the indices and the counts are read at the call, not at the
    join.

    **How a GPU waits.** By default a small kernel spins until the answer comes, which is fastest.
    With `spin=False` the stream waits in a stream memory operation instead, and no kernel runs
    meanwhile. Use it for functions that take long, on laptops, and on GPUs that processes share.
    Only the host can end such a wait, so the stream waits for as long as the process is stopped.
    If the driver has no such operations, the kernel spins after all. The CPU device ignores `spin`.

    **The thread.** `fn` runs on one of hostline's workers, and finds the same on each:

    - IEEE's default floating-point mode.
    - A fresh copy of the context (`contextvars`) of the line that queued or captured it, which
      holds NumPy's `errstate` and the `decimal` context. As in asyncio the copy is shallow, so use
      `decimal.localcontext()`, and do not change `getcontext()` in place.
    - torch as on a new thread: grad mode on, autocast off, the CPU as the default device, and the
      first GPU and its default stream current. This does not hold in `Isolated` or under XLA.
    - The main thread's CPUs, and no signal blocked that the main thread takes. If `fn` changes
      these two, they are put back when its thread next falls idle.

    As in any thread pool, a `threading.local` keeps what an earlier function put there, and so does
    CuPy's current stream.

    **Lifetime.** Queued work keeps its arrays alive, and lets go of its arguments before `result()`
    or its stream's `synchronize()` returns. A CUDA graph keeps `fn` alive until the graph's last
    copy is destroyed. It only borrows other libraries' GPU arrays, as a captured kernel does.

    Under `torch.compile` it returns `None`, or with `join=False` a task that can only be joined.
    """
    if is_traced():
        from hostline._torch import traced

        return traced.call(
            call,
            fn,
            args,
            out=out,
            stream=stream,
            in_place=in_place,
            join=join,
            on_error=on_error,
            max_stall=max_stall,
            spin=spin,
            when=when,
            name=name,
        )
    return _call(fn, args, out, stream, in_place, join, on_error, max_stall, spin, when, name)


def notify(
    fn: Function,
    *args: Any,
    stream: StreamLike | None = None,
    when: Array | None = None,
    name: str | None = None,
) -> Task:
    """Queues `fn` on snapshots of its arrays, and lets the stream go on without waiting for it.

    A stream's notifications run in order, and its later calls start only after them. An array
    inside a list or another container gets no snapshot. A failure stops the program, as that of a
    `call` with no `on_error` does, so catch inside `fn` whatever should not.

    A stream can be at most 65,536 notifications, or 256 MiB of snapshots, ahead of its functions,
    besides those that a GPU already has in its launch queue. It then waits for room, and a graph
    does so at its next replay. If no room comes within the default `max_stall`, that notification
    fails with a `CallbackTimeout`.

    Selections, `when`, `name` and `async def` functions are as for `call`. Any thread may call it.
    Under `torch.compile` it returns `None`.
    """
    if is_traced():
        from hostline._torch import traced

        return traced.call(notify, fn, args, stream=stream, when=when, name=name)
    return _notify(fn, args, stream, when, name)
