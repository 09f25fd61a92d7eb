"""Whether torch.compile is tracing, for the functions that it must see in another form."""

from sys import modules


def is_traced() -> bool:
    """Whether torch.compile is tracing the caller. Asking imports nothing."""
    return "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()
