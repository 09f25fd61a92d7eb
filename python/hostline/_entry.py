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
    """Queues `fn(*args)` after the stream's earlier work; later work waits for it.

    **Arguments.** An array reaches `fn` as a read-only NumPy array that holds what it holds at that
    point of the stream. A host array is not copied, and keeps its strides. Anything else passes as
    it is, so arrays inside a list are neither copied nor ordered. `fn` may keep an argument, but in
    a graph the next replay overwrites a GPU's, so keeping one warns, once.

    **Results.** `out` is an array, or a tuple of arrays and `None`s, and `fn` returns the same.
    Count, shapes and dtypes are checked before anything is written: arrays are never cast, and
    Python numbers and lists are converted. Strides are free, and `out` may also be an argument.
    Without `out`, `task.result()` gives the return value. With `in_place`, `fn` writes its `out=`
    keyword instead, whose contents start unspecified: they are not the array's old values.

    **Not waiting.** With `join=False` all arrays are snapshots and the stream goes on; it waits,
    and fills `out`, at `task.join()`. The functions of one stream run in order and never overlap,
    except with one that has timed out.

    **How a GPU waits.** By default a small kernel spins until the answer comes, which is fastest.
    With `spin=False` the stream waits in a stream memory operation instead, and no kernel runs
    meanwhile. Use it for functions that take long, on laptops, and on GPUs that processes share.
    Only the host can end such a wait, so the stream waits for as long as the process is stopped.
    If the driver has no such operations, the kernel spins after all. The CPU device ignores `spin`.

    **Selections.** An argument or an output may come from `select`: `fn` sees, and returns, a dense
    array of just those slices, and no other slice is moved or written. An index or a count that is
    out of range fails the call with an `IndexError`, and `fn` does not run. An output that is
    selected so may or may not have its valid slices filled with `on_error`.

    **Skipping.** `when` is an array of one bool or integer. If it is zero at the call's place in
    the stream, `fn` does not run, `out` is not written, and the result is `None`; the replay still
    counts. A GPU then does not wait for the host, if the flag is in its own or in pinned memory.
    With `join=False` the flag, indices and counts are read once, at the call.

    **Failure.** A call that fails, or that the stream has waited `max_stall` seconds for, fills
    `out` with `on_error` and lets the stream go on. `on_error` is a number, `"keep"` to leave an
    output as it was, or a list with one of those for each output. `name` stands for `fn` in errors,
    traces and NVTX ranges.

    **What `fn` finds** is the same on whichever thread it gets:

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
    or its stream's `synchronize()` returns. A CUDA graph borrows other libraries' GPU arrays, and
    keeps `fn` and the rest until its last copy is destroyed.

    With no `stream`, and an ordinary host array or no GPU in use, it is done on return and raises
    at once; so in `await call(fn)`, `fn` has run before `await` is reached. Any thread may call it.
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
    """Queues `fn` on snapshots of its arrays, and lets the stream go on without it.

    Functions run in order, and a later call of the stream starts only after them. An array inside a
    list or another container gets no snapshot.

    With 65,536 of them or 256 MiB of snapshots waiting, the stream waits for room (in a graph, at
    its next replay), and after 30 seconds that notification fails with a `CallbackTimeout`. Those
    that a GPU already has in its launch queue can add to the backlog.

    Selections, `when` and `name` are as for `call`. Any thread may call it. Under `torch.compile`
    it returns `None`.
    """
    if is_traced():
        from hostline._torch import traced

        return traced.call(notify, fn, args, stream=stream, when=when, name=name)
    return _notify(fn, args, stream, when, name)
