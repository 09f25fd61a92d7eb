"""NVBench's other names for methods and arguments."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_camel_case(cls: _Class) -> _Class:
    """Gives every public method of a class a second name: `get_int64` is also `getInt64`."""
    for name, method in list(vars(cls).items()):
        if callable(method) and not name.startswith("_"):
            first, *rest = name.split("_")
            words = (word.upper() if word == "cupti" else word.capitalize() for word in rest)
            setattr(cls, first + "".join(words), method)
    return cls


def with_keywords(**aliases: str) -> Callable[[_Function], _Function]:
    """Lets a function take each keyword of `aliases` for the parameter that it names."""

    def decorate(fn: _Function) -> _Function:
        @functools.wraps(fn)
        def renaming(*args: Any, **kwargs: Any) -> Any:
            renamed = {
                name: kwargs.pop(alias) for alias, name in aliases.items() if alias in kwargs
            }
            return fn(*args, **kwargs, **renamed)

        return cast(_Function, renaming)

    return decorate
