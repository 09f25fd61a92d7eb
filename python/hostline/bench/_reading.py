"""Reads result files, and names the cause when one cannot be read."""

from __future__ import annotations

import json
import os
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

Node = dict[str, Any]
_T = TypeVar("_T")

# NVBench's major version of the layout, and hostline's version of what it adds to that.
NVBENCH_FORMAT = 1
HOSTLINE_FORMAT = 1

MAX_FILE_BYTES = 2 << 30
_CHUNK = 8 << 20

_JSON_TYPES: dict[type, str] = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
}
_PARSERS: dict[str, Callable[[Any], int | float | str]] = {
    "int64": int,
    "float64": float,
    "string": str,
}


def checked(value: Any, kind: type[_T], what: str) -> _T:
    # Tools that rewrite JSON may turn 1 into 1.0 or "1".
    if kind is int and isinstance(value, float | str) and re.fullmatch(r"-?\d+(\.0)?", str(value)):
        value = int(str(value).removesuffix(".0"))
    if not isinstance(value, kind):
        raise ValueError(f"{what} is {value!r:.40}, and should be {_JSON_TYPES[kind]}")
    return value


def required(node: Node, key: str, kind: type[_T]) -> _T:
    return checked(node[key], kind, repr(key))


def optional(node: Node, key: str, kind: type[_T]) -> _T | None:
    return None if node.get(key) is None else required(node, key, kind)


def items(node: Node, key: str, kind: type[_T]) -> list[_T]:
    """A list, which NVBench writes as null when it is empty."""
    entries = node.get(key)
    if entries is None:
        return []
    what = f"an entry of {key!r}"
    return [checked(entry, kind, what) for entry in required(node, key, list)]


def typed_value(triple: Node, owner: str) -> int | float | str | None:
    """The value of a name, type and value, as that type."""
    kind, text = triple.get("type"), triple["value"]
    if text is None:
        return None
    if not isinstance(kind, str) or kind not in _PARSERS:
        raise ValueError(f"{owner} has the unsupported value type {kind!r:.40}")
    try:
        return _PARSERS[kind](checked(text, str, owner) if kind == "string" else text)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{owner} has the value {text!r:.40}, which is not a {kind}") from None


@contextmanager
def blamed_on_file(path: Path) -> Iterator[None]:
    """Reports whatever is wrong with a document as a `ValueError` that names its file."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is not a whole result file: {error} is missing") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as a result file: {error}") from None
    except MemoryError:
        raise _too_large_for_memory(path) from None


def _too_large_for_memory(path: Path) -> ValueError:
    return ValueError(f"{path} does not fit in memory; reading takes several times its size")


def read_document(path: Path) -> Node:
    remedy = "Results are written by --json or --jsonbin."
    try:
        data = _read_bytes(path)
        try:
            # A hook in Python lets Ctrl-C through while a large file is parsed.
            root = json.loads(data, object_hook=lambda node: node)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} {_why_not_json(data, error)}. {remedy}") from None
    except MemoryError:
        raise _too_large_for_memory(path) from None
    if not isinstance(root, dict) or "benchmarks" not in root:
        raise ValueError(f"{path} is JSON, but has no list of benchmarks. {remedy}")
    return root


def _read_bytes(path: Path) -> bytearray:
    data = bytearray()
    with path.open("rb") as file:
        stated = os.fstat(file.fileno()).st_size  # A pipe states none.
        while max(stated, len(data)) <= MAX_FILE_BYTES:
            if not (chunk := file.read(_CHUNK)):
                return data
            data += chunk
    raise ValueError(
        f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit for a result file; "
        "split the run with -b or -a"
    )


def _why_not_json(data: bytearray, error: Exception) -> str:
    text = getattr(error, "doc", "").strip()
    if not data.strip():
        return "is empty"
    if text.startswith("{") and text.count("{") > text.count("}"):
        return f"is cut short after {len(data):,} bytes"
    return f"is not JSON ({error})"


def check_version(root: Node) -> None:
    version = optional(optional(root, "meta", dict) or {}, "version", dict) or {}
    for key, field, known, whose in (
        ("json", "major", NVBENCH_FORMAT, "NVBench"),
        ("hostline", "format", HOSTLINE_FORMAT, "hostline"),
    ):
        found = str((optional(version, key, dict) or {}).get(field, known))
        if float(found) > known:
            raise ValueError(
                f"it has {whose} format {found}, and {known} is the latest known; upgrade hostline"
            )


def read_samples(data: Node, folder: Path) -> array[float] | None:
    """Those in the file that a summary's `data` names, if it is there."""
    name = required(data, "filename", str)
    # NVBench used to record these paths as they were typed, not relative to the JSON file.
    paths = (base / name for base in (folder, folder.parent, Path()))
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        return None
    _check_size(path, data)
    return array("f", path.read_bytes())


def check_own_samples(data: Node, document: Path) -> None:
    """A document that was copied or renamed still names the samples of the original, which the
    next run replaces. So only those in the folders named after it are held against it."""
    name = Path(required(data, "filename", str))
    path = document.parent / name.parent.name / name.name
    is_own = name.parent.name in (f"{document.name}-bin", f"{document.name}-freqs-bin")
    if is_own and os.path.isfile(path):
        _check_size(path, data)


def _check_size(path: Path, data: Node) -> None:
    count, size = required(data, "size", int), path.stat().st_size
    if size != 4 * count:
        raise ValueError(
            f"{path} should hold {count} samples of 4 bytes, and has {size} bytes; it is damaged, "
            "or a later run has replaced it"
        )
