"""An object in a process of its own, whose methods this process's GIL cannot hold up."""

import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn, final

from hostline._core import _Process
from hostline._isolated import main_module, pickles

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from hostline._isolated import child; child.main()"
)


class Remote:
    """A method in a child process. `call` and `notify` read its attributes."""

    def __init__(self, process: _Process, name: str, label: str, parameters: str = "") -> None:
        self._process = process
        self._name = name
        self._label = label
        self._parameters = parameters

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls it now, outside any stream, with pickled arguments, and returns its value."""
        return _ask(self._process, self._label, "call", self._name, args, kwargs)

    def __repr__(self) -> str:
        process = self._process
        return f"<hostline.Isolated {self._label}: process {process.pid} {process.state}>"

    def __copy__(self) -> "Remote":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self._label} is in a hostline.Isolated, which cannot be pickled or deep-copied: "
            "only its parent process can call it; leave it out in __getstate__, and start another"
        )


@final
class Isolated(Remote):
    """Builds `factory(*args, **kwargs)` in a new Python process, and stands for it in this one.

    Pass one of its methods as the function of any call, eager, captured or recorded. The call goes
    through shared memory and never takes this process's GIL, so nothing here can delay or deadlock
    it. Pass the method itself, or the `Isolated` if its object is callable. A lambda or a `partial`
    around it would need this process's GIL again.

    You can also call a method directly, as in `worker.state()`. That is an ordinary remote call: it
    is in no stream, and all its arguments are pickled. Data attributes cannot be read, so add a
    method that returns them. Any thread may use an `Isolated`.

    **Arguments and results**

    - The method gets dense NumPy arrays. It may keep them, even in a graph, and may use
      `current_run`. A GPU reads and writes the shared memory directly, and host arrays are copied.
    - Other arguments are pickled once, and unpickled for each replay. So give large or changing
      state to the factory.
    - With no `out`, the return value is pickled.
    - If the method raises, its exception becomes the `__cause__` of the `CallbackError`. A direct
      call raises the exception itself. That exception's own `__cause__` has the traceback from the
      other process. An exception that cannot be pickled arrives as an `Error` with its text.

    **The process** is a fresh interpreter with this one's `sys.path`, environment and working
    directory. It imports only hostline and what the pickles name. An exception from the factory is
    raised here.

    - For a class at the top level of the main script, it imports that script. So keep the rest of
      the script under `if __name__ == "__main__":`.
    - Anything that the process cannot import, such as a closure or a class from a notebook, is sent
      through cloudpickle, with copies of the globals that it uses. A class is sent only once. If an
      instance of it comes back, that is an instance of your original class.
    - It has no terminal, so `breakpoint()` raises there, unless `PYTHONBREAKPOINT` is set.

    **Threads.** Calls that do not overlap run on the process's main thread, where the factory ran.
    That thread spins for `HOSTLINE_SPIN` seconds after each call, and then sleeps. Calls can
    overlap if they come from different streams, are direct, or follow a timeout. They then run on
    further threads, under the process's one GIL. So an object that several streams use must be
    thread-safe, and parallel work needs several processes. Each run starts in the default
    floating-point mode, with a fresh copy of the process's `contextvars`. So a change to a context
    variable lasts only if the factory or a direct call makes it.

    **The process ends**

    - at `close()`, or at the end of a `with` block;
    - when nothing refers to it any more (queued and captured calls do refer to it);
    - when this process ends, even if it is killed.

    The child process survives any signal that your process handles or ignores. So when a scheduler
    sends SIGTERM to the whole job, your handler can still ask it for its state. Ctrl-C only
    interrupts your wait. But if the `KeyboardInterrupt` leaves the `with` block, the child ends at
    once.

    If the child dies, its calls fail at once with its exit status, until you call `restart`. If
    your process forks, the child still serves only the original process, and calls from the fork
    raise.
    """

    __module__ = "hostline"

    def __init__(self, factory: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        if not callable(factory):
            raise TypeError(
                f"Isolated: factory must be a class or a function, not {factory!r:.80}; "
                "pass what builds the object, and its arguments"
            )
        import subprocess

        main_module.refuse_while_loading()
        label = getattr(factory, "__qualname__", type(factory).__name__)
        recipe, self.__shared = pickles.dump_with_shared(
            (factory, args, kwargs), "Isolated: the factory or an argument"
        )
        self.__recipe, _ = pickles.dump_arguments(
            ("build", recipe, sys.argv, main_module.describe()), label
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        paths = [path for path in sys.path if isinstance(path, str)]
        command = [os.fsencode(word) for word in (*flags, "-c", _START, *paths)]
        super().__init__(_Process.create(os.fsencode(sys.executable), command), "__call__", label)
        self._start_process()

    def _start_process(self) -> None:
        self._parameters, methods = pickles.load(self._process.start(self.__recipe))
        for name, parameters in methods.items():
            if not hasattr(Isolated, name) and name not in vars(self):
                self._add_method(name, parameters)

    def _add_method(self, name: str, parameters: str) -> Remote:
        method = vars(self)[name] = Remote(self._process, name, f"{self._label}.{name}", parameters)
        return method

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'Isolated' object has no attribute {name!r}")
        return self._add_method(name, _ask(self._process, self._label, "check_method", name))

    @property
    def pid(self) -> int:
        """The process's id, which `restart` changes."""
        return self._process.pid

    def close(self, timeout: float | None = 10.0) -> None:
        """Gives queued calls `timeout` seconds, fails those that are left, and ends the process.

        After `close`, new calls raise and replays of captured calls fail, so synchronize first. The
        process gets two seconds to exit, or is killed at once if a method is still running. Closing
        twice does nothing.
        """
        self._process.close(timeout)

    def __enter__(self) -> "Isolated":
        return self

    def __exit__(self, *exception: Any) -> None:
        kind = exception[0] if exception else None
        if kind is None or issubclass(kind, Exception | SystemExit | GeneratorExit):
            self.close()
        else:
            # This is Ctrl-C, or the cancellation that asyncio turns it into, so do not wait.
            self._process.abort()


def restart(isolated: Isolated) -> None:
    """Builds an isolated object again in a new process, after a death or a hang.

    It kills the old process if that still runs, and gives the factory its arguments as they were at
    first. Captured and recorded calls, and methods that you hold, go on working. Calls that have
    not finished fail, and so does any call or replay that runs before `restart` returns.

    If the factory raises, `restart` raises that exception, and you may try again. It blocks until
    the object is built, as `Isolated(...)` does. Any thread may call it.
    """
    if not isinstance(isolated, Isolated):
        raise TypeError(f"restart: pass an Isolated itself, not {isolated!r:.80}")
    isolated._start_process()


def _ask(process: _Process, label: str, *request: object) -> Any:
    """Calls the method of the child's `Host` that `request` starts with."""
    pickled, _shared = pickles.dump_arguments(request, label)
    return pickles.load(process.ask(pickled))
