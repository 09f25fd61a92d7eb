"""A call that the other process makes while it unpickles."""

from typing import Any


class PickledCall:
    """Is unpickled as `function(*args)`. The arguments are pickled in order."""

    def __init__(self, function: object, *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call
