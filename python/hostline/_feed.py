"""The Python side of `Task.feed`: which names a function takes."""

import inspect
from typing import Any

ANYTHING = "*args, **values"


def parameters_of(function: Any) -> str:
    """As they stand in a `def`, without defaults and annotations, for any process to read."""
    try:
        # A decorator may take names that the function inside it does not.
        found = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return ANYTHING
    return str(inspect.Signature([inspect.Parameter(it.name, it.kind) for it in found]))[1:-1]


class Names:
    """Checks the names that are fed to one call, which passes `count` arguments by position."""

    def __init__(self, function: str, parameters: str, count: int, in_place: bool) -> None:
        words = parameters.split(", ") if parameters else []
        first = words.index("/") + 1 if "/" in words else 0
        star = next((at for at, word in enumerate(words) if word.startswith("*")), len(words))
        by_position = [word for word in words[:star] if word != "/"]
        named = [word for word in words[first:] if not word.startswith("*")]
        self.function = function
        self.taken = {*by_position[:count]} & {*named} | ({"out"} if in_place else set())
        self.free = {*named} - self.taken
        self.takes_any = "**" in parameters

    def __call__(self, values: dict[str, Any]) -> None:
        if self.free.issuperset(values):
            return
        for name in values:
            if name in self.taken:
                problem = f"already gets {name!r} from its call"
            elif not self.takes_any and name not in self.free:
                problem = f"has no keyword {name!r}"
            else:
                continue
            free = ", ".join(sorted(self.free))
            remedy = f"feed one of: {free}" if free else "give it a parameter for the value"
            raise TypeError(f"feed: {self.function} {problem}; {remedy}")
