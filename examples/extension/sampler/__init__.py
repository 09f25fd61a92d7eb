"""The Python half of an engine whose sampling is written in C++."""

from sampler._sampler import add_bias, pick_token

__all__ = ["add_bias", "pick_token"]
