"""Figures and users' text, made fit to read."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from .results import SubBenchmarkState

# For each hint: the smallest unit, the step to the next, and their names.
_UNITS = {
    "duration": (1e-9, 1000, (" ns", " us", " ms", " s")),
    "item_rate": (1, 1000, ("", "K", "M", "G", "T", "P")),
    "frequency": (1, 1000, (" Hz", " KHz", " MHz", " GHz")),
    "bytes": (1, 1024, (" B", " KiB", " MiB", " GiB")),
    "byte_rate": (1, 1000, (" B/s", " KB/s", " MB/s", " GB/s", " TB/s", " PB/s")),
}

_COLORS = {"red": 31, "green": 32, "yellow": 33, "blue": 34}


def figure(value: Any, hint: str | None = None) -> str:
    """A value as NVBench prints it: `12.345 us`, `0.50%`, `1104x`."""
    if isinstance(value, str) or value is None or not math.isfinite(value):
        return str(value)
    if hint in _UNITS:
        unit, step, names = _UNITS[hint]
        rank = sum(abs(value) / unit >= step**power for power in range(1, len(names)))
        return f"{value / unit / step**rank:.3f}{names[rank]}"
    if hint == "percentage":
        return f"{value:.2%}"
    if hint == "sample_size":
        return f"{value}x"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def markdown(text: str) -> str:
    """`text`, such that Markdown shows it and does not act on it."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def emit(text: str, file: TextIO) -> None:
    """Writes `text` now, with escapes for what the file's encoding lacks."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))
    file.flush()


def colored(text: str, color: str) -> str:
    return f"\033[1;{_COLORS[color]}m{text}\033[0m"


Row = Mapping[tuple[str, str], str]
"""Cells by (key, heading). Columns with the same heading are told apart by their keys."""


def axis_cells(state: SubBenchmarkState) -> dict[tuple[str, str], str]:
    cells = {}
    for name, value in state.parameters.items():
        exponent = state.point.get(f"{name}[pow2]")
        plain = state.point.get(name, "") if isinstance(value, float) else figure(value)
        cells["axis", name] = plain if exponent is None else f"2^{exponent} = {value}"
    return cells


def table(rows: Sequence[Row]) -> str:
    """A Markdown table of every column that any row has."""
    return lay_out([escaped(row) for row in rows])


def escaped(row: Row) -> Row:
    return {column: markdown(cell) for column, cell in row.items()}


def lay_out(rows: Sequence[Row]) -> str:
    """`table`, for rows that are already `escaped`."""
    columns = dict.fromkeys(column for row in rows for column in row)
    headings = [markdown(heading) for _, heading in columns]
    body = [[row.get(column, "") for column in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(headings, *body, strict=True)]

    def form(align: str) -> str:
        return "| " + " | ".join(f"{{:{align}{width}}}" for width in widths) + " |\n"

    rule, line = "".join("|" + "-" * (width + 2) for width in widths) + "|\n", form(">")
    return form("^").format(*headings) + rule + "".join(line.format(*cells) for cells in body)
