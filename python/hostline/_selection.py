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
        """The array's shape, except that along `axis` it is the most slices that can be taken."""
        return _describe_selection(self)[0]

    @property
    def dtype(self) -> Any:
        """The array's dtype."""
        return _describe_selection(self)[1]

    def __repr__(self) -> str:
        return f"<hostline.Selection of {self.dtype}, shape {self.shape}, along axis {self.axis}>"


def select(
    array: Array, index: Array | None = None, *, count: Array | int | None = None, axis: int = 0
) -> Selection:
    """Chooses some slices of `array` along `axis`, without copying them.

    `index` names the slices. It is a one-dimensional array of int32 or int64, or a list of
    integers. Without it, the slices are taken in order. `count` says how many of them to take. It
    is an int, or an integer array of one element.

    Nothing is read now. The arrays are read each time that the work runs, at that point in the
    stream, so a graph can take other slices in each replay.

    A selection can be either side of `copy` and `convert`, the destination of `fill`, or an
    argument or output of a call. Its extent along `axis` is its *limit*, the most slices that it
    can take. The limit is `count` if that is an int, and otherwise the length of `index`.

    - Other slices are neither read nor written.
    - A slice that a destination names twice gets unspecified contents.
    - In a copy, a side with no count uses the count of the other side. Unequal counts fail the work
      with a `ValueError`.

    An index below 0 or past the end fails the work with an `IndexError`, and so does a count past
    the limit. Nothing out of bounds is touched. With a bad index, a copy still moves the other
    slices, and a slice whose source is missing has unspecified contents. A function that blocks
    until its work is done raises the error itself. Queued work fails as a call does, with the error
    as its `__cause__`.
    """
    return Selection(array, index, count, axis)
