"""The versions of torch and JAX whose private parts the glue is known to find."""

import contextlib
import re
from collections.abc import Iterator
from types import ModuleType

_KNOWN = {"torch": ("2.11", "2.16"), "jax": ("0.10.1", "0.12")}


def is_tested(framework: ModuleType) -> bool:
    """Whether the framework's version is in the tested range. Patch releases count as tested."""
    oldest, newest, found = (
        tuple(map(int, re.findall(r"\d+", version)))
        for version in (*_KNOWN[framework.__name__], framework.__version__)
    )
    return oldest <= found and found[:2] <= newest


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
