"""Lets the pages link to any file of the repository, as plain Markdown does, also on the site.

The README becomes the home page, and each other file outside docs/ that is linked gets a page under
source/. A link to a file that does not exist is left for MkDocs to report.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# Code comes first, so that what looks like a link inside it is passed over.
LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?!\w+:)([^)#\s]+)", re.DOTALL)


def address(path: Path) -> str:
    """Where a file of the repository lies on the site."""
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return f"source/{path.relative_to(ROOT)}".removesuffix(".md") + ".md"


def markdown(path: Path) -> str:
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        names = sorted(it.name for it in path.iterdir() if it.is_file())
        return title + "".join(f"- [{name}]({name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"---\nsearch:\n  exclude: true\n---\n{title}````{path.suffix[1:]}\n{text}````\n"


def relink(path: Path, linked: list[Path]) -> str:
    """A file's page, with links for the site. What they lead to is added to `linked`."""

    def replace(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        target = ((path if path.is_dir() else path.parent) / match[1]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            return match[0]
        if not target.is_relative_to(DOCS):
            linked.append(target)
        return "](" + os.path.relpath(address(target), Path(address(path)).parent)

    is_source = path.is_file() and path.suffix != ".md"
    return markdown(path) if is_source else LINK.sub(replace, markdown(path))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting, seen = [ROOT / "README.md", *DOCS.rglob("*.md")], set()
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        if plain := files.get_file_from_path(address(path)):
            files.remove(plain)
        files.append(File.generated(config, address(path), content=relink(path, waiting)))
    return files
