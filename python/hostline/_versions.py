"""The versions of torch and JAX whose private parts the glue is known to find."""

import contextlib
import re
from collections.abc import Iterator
from types import ModuleType

_KNOWN = {"torch": ("2.11", "2.16"), "jax": ("0.10.1", "0.12")}


def is_tested(framework: ModuleType, oldest: str | None = None) -> bool:
    """Whether the framework's version is in the tested range. Patch releases count as tested.

    `oldest` lowers the range's start, for a part that is tested with older versions than the rest.
    """
    first, last = _KNOWN[framework.__name__]
    start, end, found = (
        tuple(map(int, re.findall(r"\d+", version)))
        for version in (oldest or first, last, framework.__version__)
    )
    return start <= found and found[:2] <= end


@contextlib.contextmanager
def private_parts(framework: ModuleType) -> Iterator[None]:
    """Names the versions when code in the block misses a part of the framework."""
    try:
        yield
    except (ImportError, AttributeError) as missing:
        name = framework.__name__
        oldest, newest = _KNOWN[name]
        raise ImportError(
            f"hostline needs a private part that {name} {framework.__version__} lacks ({missing}); "
            f"install {name} {oldest} to {newest}"
        ) from missing
