"""The rare steps of a call, which are simpler in Python than through the C API."""

import contextvars
import traceback
import warnings

run_in_context = contextvars.Context.run


def name_of(function: object) -> str:
    """As errors and traces call it."""
    return getattr(function, "__qualname__", f"a {type(function).__name__}")


def format_traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    return text.encode(errors="backslashreplace").decode()


def warn_of_kept_argument(name: str) -> None:
    warnings.warn(
        f"{name} kept a GPU argument of a captured call, which the next replay overwrites; "
        "keep a copy instead",
        RuntimeWarning,
        stacklevel=1,
    )
