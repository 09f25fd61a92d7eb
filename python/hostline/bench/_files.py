"""Where outputs go: a file that is whole at every moment, or a stream."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
from pathlib import Path
from typing import TextIO

from ._text import emit


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _beside(path: Path, suffix: str) -> Path:
    """A hidden name of this process's, which is short enough wherever `path` is."""
    stem = hashlib.blake2s(os.fsencode(path.name), digest_size=4).hexdigest()
    return path.with_name(f".{path.name[:40]}.{stem}.{os.getpid()}.{suffix}")


def cannot_write(name: object, error: OSError) -> str:
    return f"cannot write {name}: {error.strerror or error}"


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if path.is_file() or not path.exists():
        GrowingFile(path).close()


def write_whole(path: Path, data: bytes) -> None:
    """Writes all of `data`, or leaves the file as it was and raises an error that names it."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        with contextlib.closing(GrowingFile(path)) as file:
            file.replace(file.path, data)
    except OSError as error:
        raise OSError(cannot_write(path, error)) from None


class GrowingFile:
    """A file made of a body that grows, and a closing that makes it well-formed.

    Each version is prepared under another name, then renamed into place. To copy the body each
    time would take quadratic time, so once it is large the version just replaced is kept, and
    becomes the next by catching up at its end.

    What the file and its companions held at first is kept until `close`, so `undo` needs no space.
    """

    _COPY_LIMIT = 1 << 16

    def __init__(self, path: Path) -> None:
        """Fails if `path` cannot be written, and leaves it as it is until the first `append`."""
        self.path = Path(os.path.realpath(path))
        self._draft, self._replaced = _beside(self.path, "next"), _beside(self.path, "last")
        # For each file that has been written: where its earlier contents are, if it had any.
        self._earlier: dict[Path, Path | None] = {}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            self.path.open("r+b").close()
        self._draft.touch()
        self.restart()

    def restart(self) -> None:
        """Empties the body."""
        self._size = 0
        self._draft_lacks: bytes | None = None
        self._draft.unlink(missing_ok=True)

    def append(self, text: str, closing: str = "") -> None:
        data, lacking = _encode(text), self._draft_lacks or b""
        if self._draft_lacks is None:
            if self._size:
                shutil.copyfile(self.path, self._draft)
            self._draft.touch()
            with contextlib.suppress(OSError):
                shutil.copymode(self.path, self._draft)
        with self._draft.open("r+b") as draft:
            draft.seek(self._size - len(lacking))
            draft.write(lacking + data + _encode(closing))
            draft.truncate()
        self._keep_earlier(self.path)
        self._draft_lacks = None
        if self._size > self._COPY_LIMIT:
            with contextlib.suppress(OSError):  # Not every file system has hard links.
                os.link(self.path, self._replaced)
                self._draft_lacks = data
        self._draft.replace(self.path)
        self._size += len(data)
        if self._draft_lacks is not None:
            self._replaced.replace(self._draft)

    def replace(self, path: Path, data: bytes) -> None:
        """Writes a whole file, which `undo` takes back along with this one."""
        draft = _beside(path, "whole")
        path.parent.mkdir(exist_ok=True)
        try:
            draft.write_bytes(data)
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            self._keep_earlier(path)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _keep_earlier(self, path: Path) -> None:
        if path in self._earlier:
            return
        kept = _beside(path, "earlier") if path.is_file() else None
        if kept is not None:
            try:
                os.link(path, kept)
            except OSError:
                path.replace(kept)
        self._earlier[path] = kept

    def undo(self) -> None:
        """After a failed write: if there was a file, puts it and its companions back."""
        if self._earlier.get(self.path, self.path.exists()):
            while self._earlier:
                path, kept = self._earlier.popitem()
                if kept is None:
                    path.unlink(missing_ok=True)
                else:
                    kept.replace(path)
                    kept.unlink(missing_ok=True)  # A rename between links of one file leaves both.
        self.close()

    def close(self) -> None:
        for path in (self._draft, self._replaced, *filter(None, self._earlier.values())):
            path.unlink(missing_ok=True)
        self._earlier.clear()


class Stream:
    """A terminal or a pipe, which cannot take text back. Unless `live`, it waits for `close`."""

    def __init__(self, file: TextIO, live: bool) -> None:
        self._file, self._live = file, live
        self._held: list[str] = []
        self._closing = ""

    def restart(self) -> None:
        self._held.clear()

    def append(self, text: str, closing: str = "") -> None:
        self._held.append(text)
        self._closing = closing
        if self._live:
            self._flush()

    def close(self) -> None:
        self._held.append(self._closing)
        self._flush()
        if self._file not in (sys.stdout, sys.stderr):
            self._file.close()

    def undo(self) -> None:
        if self._file not in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                self._file.close()

    def _flush(self) -> None:
        text, self._held = "".join(self._held), []
        emit(text, self._file)


Destination = GrowingFile | Stream


def open_destination(name: str, live: bool = False) -> Destination:
    if name in ("stdout", "stderr"):
        return Stream(getattr(sys, name), live)
    path = Path(name)
    if path.exists() and not path.is_file():
        return Stream(path.open("w", encoding="utf-8"), live)
    return GrowingFile(path)
