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

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._label} is isolated, and only its parent process can call it")


@final
class Isolated(Remote):
    """Builds `factory(*args, **kwargs)` in a new Python process, and stands for it in this one.

    A method of it can be the function of any call, eager, captured or recorded. It is rung through
    shared memory, so this process's GIL can neither delay nor deadlock it. Pass the method itself,
    or the `Isolated` if its object is callable: a lambda or a `partial` around it needs this
    process's GIL. Called directly, a method is an ordinary remote call, in no stream, with all of
    its arguments pickled. Data attributes are out of reach. Any thread may use it.

    **What crosses.** A GPU writes arguments to the shared memory and reads results from there; host
    arrays are copied. The method gets dense arrays, may keep them even in a graph, and may use
    `current_run`. Other arguments are pickled once and unpickled for each replay, so give large or
    changing state to the factory. A value with no `out` is pickled. An exception becomes the
    `__cause__` of the `CallbackError` (a direct call raises it as it is), and its own `__cause__`
    holds the remote traceback; one that cannot be pickled arrives as an `Error` with its text.

    **The process** is a fresh interpreter with this one's `sys.path`, environment and working
    directory, and imports only hostline and what the pickles name. For a class at the top level of
    the main script it imports that script, so keep the rest under `if __name__ == "__main__":`.
    What it cannot import, such as a closure or a notebook's class, travels by value through
    cloudpickle, with copies of the globals that it uses; a class does so once, and an instance that
    comes back has your own class. What the factory raises is raised here.

    **Threads.** Calls that do not overlap run on its main thread, where the factory ran, which
    spins for `HOSTLINE_SPIN` seconds after each and then sleeps. Calls that overlap (of different
    streams, direct ones, and those after a timeout) run on further threads under its one GIL. So an
    object that several streams use must be thread-safe, and parallel work needs several processes.
    Each run starts in the default floating-point mode, and in a fresh copy of the process's own
    `contextvars`, which only the factory and direct calls change.

    **How it ends.** If it dies, its calls fail at once, with its exit status, until `restart`. It
    ends at `close()` or the end of a `with` block, when nothing refers to it any more (queued and
    captured calls do), and with this process, even one that is killed. Ctrl-C interrupts your wait
    alone, unless it ends the `with` block: then the process ends at once. After `fork` it stays
    with the parent, and the child's calls raise.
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

        Later replays of captured calls fail, so synchronize first. Closing twice does nothing.

        New calls raise. The process gets two seconds to exit, or is killed at once if a method
        still runs.
        """
        self._process.close(timeout)

    def __enter__(self) -> "Isolated":
        return self

    def __exit__(self, *exception: Any) -> None:
        kind = exception[0] if exception else None
        if kind is None or issubclass(kind, Exception | SystemExit | GeneratorExit):
            self.close()
        else:
            # Ctrl-C, or the cancellation that asyncio makes of it.
            self._process.abort()


def restart(isolated: Isolated) -> None:
    """Builds an isolated object again in a new process, after a death or a hang.

    It kills the old process if that still runs, and gives the factory its arguments as they were
    at first. Captured and recorded calls, and methods that you hold, go on working. Calls that are
    unfinished fail, as do calls and replays until this returns. What the factory raises is raised
    here, and you may try again. It blocks for as long as `Isolated` did. Any thread may call it.
    """
    if not isinstance(isolated, Isolated):
        raise TypeError(f"restart: pass an Isolated itself, not {isolated!r:.80}")
    isolated._start_process()


def _ask(process: _Process, label: str, *request: object) -> Any:
    """Calls the method of the child's `Host` that `request` starts with."""
    pickled, _shared = pickles.dump_arguments(request, label)
    return pickles.load(process.ask(pickled))
