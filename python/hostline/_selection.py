"""Some slices of an array, chosen each time that the work on them runs."""

from dataclasses import dataclass
from typing import Any, final

from hostline._core import _describe_selection
from hostline._tracing import is_traced
from hostline._typing import Array


@final
@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Selection:
    """What `select` returns. It keeps its arrays alive, and can be used any number of times.

    `array`, `index`, `count` and `axis` are the objects that `select` was given.
    """

    array: Array
    index: Array | None
    count: Array | int | None
    axis: int

    def __post_init__(self) -> None:
        # A compiled call makes its selections again, and so checks them, each time that it runs.
        if not is_traced():
            _describe_selection(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's, with the selection's limit along `axis`."""
        return _describe_selection(self)[0]

    @property
    def dtype(self) -> Any:
        """The array's."""
        return _describe_selection(self)[1]

    def __repr__(self) -> str:
        return f"<hostline.Selection of {self.dtype}, shape {self.shape}, along axis {self.axis}>"


def select(
    array: Array, index: Array | None = None, *, count: Array | int | None = None, axis: int = 0
) -> Selection:
    """The slices of `array` along `axis` that `index` names; of those, the first `count`.

    `index` has one axis of int32 or int64, or is a list of integers; without it, the slices are
    taken in order. `count` is an integer array of one element, or an int. Nothing is read now:
    arrays are read each time that the work runs, at that point in the stream, wherever they are.

    A selection is either side of `copy` and `convert`, the destination of `fill`, or an argument
    or output of a call. Its shape has its limit along `axis`: an int `count`, else the index's
    length. Other slices are not moved and not written, and a slice that a destination names twice
    gets unspecified contents. In a copy, a side with no count follows the other, and unequal
    counts fail the work with a `ValueError`.

    An index below 0 or past the end, or a count past the limit, touches nothing out of bounds and
    fails the work with an `IndexError`, though the destination's slices may have been written.
    Work that is done on return raises it. Queued work reports it as a call's failure, whose
    `__cause__` it is.
    """
    return Selection(array, index, count, axis)
