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

    It normally returns a `Task` at once, and any thread may call it. Without `stream`, it blocks in
    two cases: when no GPU is in use, and when one of its arrays is in host memory that is not
    pinned. The call is then *done on return*: `fn` has run, and a failure is raised directly. With
    `join=False`, it is `task.join()` that blocks in those cases.

    **Arguments.** `fn` gets each array as a read-only NumPy array, with the contents that it has at
    that point of the stream. Any other argument reaches `fn` unchanged. That includes a list or a
    tuple, so pass each array as an argument of its own.

    `fn` may keep its arguments. For a GPU array it gets a copy, which never changes. For a host
    array it gets a view of your memory, which shows your later writes, as in a direct call.

    **Results.** `out` is an array, and `fn` returns one of the same shape and dtype. It can also be
    a tuple of arrays and `None`s, and `fn` then returns such a tuple. Nothing is written unless all
    results fit. Python numbers and lists are converted, but arrays are never cast. Any strides will
    do, and `out` may also be an argument. Without `out`, `task.result()` gives what `fn` returned.

    With `in_place=True`, `fn` gets an `out=` keyword and writes into it. That array starts as
    zeros, not as the old values of `out`. `fn` need not return anything. If it returns an array
    other than `out` or a view of `out`, the call fails, since that result would be lost. `fn` must
    not use `out` after the call has ended. To keep the result, it can keep `out.copy()`.

    **Not waiting.** With `join=False` the call takes a snapshot of its arguments, and the stream
    goes on. The stream waits for `fn`, and `out` is filled, at `task.join()`. The functions of one
    stream still run one at a time and in order, except that none waits for one that has timed out.

    **Finishing later.** If the call has `out` and `fn` returns a `concurrent.futures.Future`, the
    call ends when that future does, with its result. No thread waits meanwhile, the arguments stay
    valid, and the stream's next function may start. An `async def` function works the same way,
    with or without `out`. It runs on the event loop that is running when you queue or capture it.

    **Failure.** A call fails if `fn` raises or gives a result that does not fit, or if the stream
    has waited `max_stall` seconds for it. The default is 30, unless `HOSTLINE_MAX_STALL` is set.
    The stream then goes on, and `on_error` decides the rest:

    - With no `on_error`, floating-point outputs get NaN and others get 0. Your next call on that
      stream raises the failure, unless you still hold the failed call's task. If the failure is
      never raised, the program's exit status becomes 1.
    - If `on_error` is a number, it is written to every element of `out`. If it is `"keep"`, `out`
      stays as it was. A list gives one of those for each output. Later calls go on as usual.

    Either way, `task.result()`, `synchronize()` and `check()` raise the failure. `name` replaces
    the function's name in errors, traces and NVTX ranges.

    **Selections.** An argument or an output may come from `select`. Then `fn` sees, or returns, a
    dense array of just those slices, and no other slice is moved or written. An index or a count
    that is out of range fails the call with an `IndexError`, and `fn` does not run. If an output's
    index has a bad entry, the slices that its other entries name get `on_error`.

    **Skipping.** `when` is an array of one bool or integer. If it is zero when the stream reaches
    the call, `fn` does not run, `out` is not written, and the result is `None`. A skipped replay
    still counts in `current_run`. If `when` is in a GPU's own memory or is pinned, the GPU skips
    without asking the host. With `join=False`, `when` and the indices and counts of selections are
    read at the call, not at the join.

    **How a GPU waits.** By default a small kernel spins until the answer comes, which is fastest.
    With `spin=False` the stream waits in a stream memory operation instead, and no kernel runs
    meanwhile. Use it for functions that take long, on laptops, and on GPUs that processes share.
    Only the host can end such a wait, so it outlasts `max_stall` if the process is suspended.
    If the driver has no such operations, the kernel spins after all. The CPU device ignores `spin`.

    **The thread.** `fn` runs on one of hostline's worker threads, and always starts with:

    - IEEE's default floating-point mode.
    - A fresh copy of the context (`contextvars`) of the line that queued or captured it, which
      holds NumPy's `errstate` and the `decimal` context. As in asyncio the copy is shallow, so use
      `decimal.localcontext()`, and do not change `getcontext()` in place.
    - torch as on a new thread: grad mode on, autocast off, the CPU as the default device, and the
      first GPU and its default stream current. This does not hold in `Isolated` or under XLA.
    - The main thread's CPU affinity, and no blocked signals but those that the main thread blocks.
      If `fn` changes either, hostline restores it when the worker is next idle.

    As in any thread pool, a `threading.local` keeps what an earlier function put there, and so does
    CuPy's current stream.

    **Lifetime.** Queued work keeps its arrays alive, and lets go of its arguments before `result()`
    or its stream's `synchronize()` returns. A CUDA graph keeps `fn` alive until the graph's last
    copy is destroyed. A graph does not keep other libraries' GPU arrays alive, so keep those for as
    long as you replay it, as you would for a captured kernel.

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
    inside a list or another container gets no snapshot. Like `call`, it blocks until `fn` has run
    if you pass no `stream`, and either no GPU is in use or an array is in unpinned host memory.

    If `fn` raises, a later call raises that failure, as for a `call` with no `on_error`. So catch
    inside `fn` any exception that should not stop the program.

    At most 65,536 notifications of a stream, or 256 MiB of snapshots, can wait for their functions
    to run. Those that are still in a GPU's launch queue do not count. Beyond that, the stream waits
    for room, and a graph waits at its next replay. If there is no room within the default
    `max_stall`, that notification fails with a `CallbackTimeout`.

    Selections, `when`, `name` and `async def` functions are as for `call`. Any thread may call it.
    Under `torch.compile` it returns `None`.
    """
    if is_traced():
        from hostline._torch import traced

        return traced.call(notify, fn, args, stream=stream, when=when, name=name)
    return _notify(fn, args, stream, when, name)
