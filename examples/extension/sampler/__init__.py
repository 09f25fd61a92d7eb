"""The Python half of an engine whose sampling is written in C++."""

# This loads the library that the extension links, wherever hostline is installed.
import hostline  # noqa: F401
from sampler._sampler import add_bias, pick_token

__all__ = ["add_bias", "pick_token"]
