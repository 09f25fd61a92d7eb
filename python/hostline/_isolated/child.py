"""The program of an isolated process."""

import contextvars
import functools
import inspect
import io
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from hostline._core import _serve_parent
from hostline._feed import ANYTHING, parameters_of
from hostline._isolated import main_module, pickles

PLAIN = (types.FunctionType, staticmethod)


class Host:
    """Holds the object, and answers the parent's direct requests."""

    def __init__(self) -> None:
        self.target: object = None
        # The context variables, as the factory and direct calls have left them.
        self.context = contextvars.copy_context()

    def answer(self, request: bytes) -> bytes:
        operation, *args = pickles.load(request)
        # Requests may overlap, and only one thread at a time can be in a context.
        context = self.context.copy()
        try:
            return pickles.dump_result(context.run(getattr(self, operation), *args), "the method")
        finally:
            self.context = context

    def in_fresh_context(self, name: str) -> Callable[..., object]:
        """Wraps a method so that the context variables which it sets are forgotten after it."""
        return functools.partial(self.context.copy().run, getattr(self.target, name))

    def build(
        self, recipe: bytes, argv: list[str], main: main_module.Origin
    ) -> tuple[str, dict[str, str]]:
        """Builds the object, and returns its parameters and those of its methods."""
        sys.argv[:] = argv
        main_module.adopt(main)
        factory, args, kwargs = pickles.load(recipe)
        self.target = target = factory(*args, **kwargs)
        names = (name for name in dir(target) if not name.startswith("__"))
        found = {name: inspect.getattr_static(target, name, None) for name in names}
        # Only a plain function is sure to run no code when it is bound or inspected.
        return parameters_of(target), {
            name: parameters_of(getattr(target, name)) if isinstance(it, PLAIN) else ANYTHING
            for name, it in found.items()
            if callable(it)
        }

    def check_method(self, name: str) -> str:
        """Returns the parameters of a method, or raises if the object has no such method."""
        if not callable(method := getattr(self.target, name)):
            raise AttributeError(
                f"Isolated: {name!r} of the {type(self.target).__name__} is not a method; "
                "add a method that returns it"
            )
        return parameters_of(method)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return getattr(self.target, name)(*args, **kwargs)


def _refuse_debugger(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        "breakpoint() cannot stop in an Isolated process, which has no terminal; debug the object "
        "without Isolated, or name a remote debugger in PYTHONBREAKPOINT"
    )


def main() -> None:
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse_debugger
    shared_file = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The process may be killed at any time, and buffered output would be lost.
        sys.stdout.reconfigure(line_buffering=True)
    host = Host()
    _serve_parent(shared_file, host)
    host.target = None
