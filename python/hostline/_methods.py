"""Lets a method of one of the extension's classes be written in Python."""

from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


def method_of(owner: type, name: str | None = None) -> Callable[[Method], Method]:
    """Adds the decorated function to `owner`, under `name` or else its own name."""

    def add(function: Method) -> Method:
        function.__name__ = name or function.__name__
        function.__qualname__ = f"{owner.__name__}.{function.__name__}"
        setattr(owner, function.__name__, function)
        return function

    return add
