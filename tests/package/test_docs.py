"""Every code block of the docs runs. `make docs` checks their links.

A page's `python` blocks are one program, and its `sh` blocks run after that. A comment on the line
before a block changes this: `<!-- from PATH -->` marks lines of a tested example, and
`<!-- save as NAME -->` a file for the page's commands. tests/cpp runs the blocks of docs/cpp.md.
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

import pytest

import public_api

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (from|save as) (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
HOSTLINE = "import runpy; runpy.run_module('hostline')"


class Block(NamedTuple):
    mark: str
    path: str
    language: str
    text: str


def blocks(page):
    return [Block(*match) for match in BLOCK.findall(page.read_text())]


def code(page, language):
    return "\n".join(it.text for it in blocks(page) if it.language == language and not it.mark)


def pages_with(wanted):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda it: it.stem)


@pages_with(lambda page: code(page, "python") or code(page, "sh"))
def test_programs_and_commands_run(page, run_script, tmp_path, monkeypatch, request):
    if "hostline bench" in code(page, "sh"):
        request.applymarker(pytest.mark.times_gpu)
    monkeypatch.chdir(tmp_path)
    for block in blocks(page):
        if block.mark == "save as":
            Path(block.path).write_text(block.text)
    if program := code(page, "python"):
        for framework in re.findall(r"^import (jax|torch)", program, re.M):
            pytest.importorskip(framework)
        Path("page.py").write_text(program)
        run_script(tmp_path / "page.py", timeout=250)
    for line in code(page, "sh").splitlines():
        match shlex.split(line, comments=True):
            case ["hostline", *words]:
                if words[0] == "plot":
                    pytest.importorskip("matplotlib")
                run_script(HOSTLINE, *words)
            case ["make", *targets]:
                # They are what runs this test, so they are only planned.
                if not shutil.which("make"):
                    pytest.skip("needs make")
                subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True)
            case words:
                # `make test-installs` runs the one, and the others are blank.
                assert words in (["pip", "install", "."], []), f"no test runs {line!r}"


@pages_with(blocks)
def test_other_blocks_are_from_an_example(page):
    for block in blocks(page):
        if block.mark == "from":
            assert block.path.startswith("examples/")
            lines, count = (ROOT / block.path).read_text().splitlines(True), block.text.count("\n")
            stretches = (dedent("".join(lines[at : at + count])) for at in range(len(lines)))
            assert block.text in stretches, f"{block.path} no longer has:\n{block.text}"
        else:
            is_compiled = (page.name, block.language) == ("cpp.md", "cpp")
            is_picture = block.language in ("mermaid", "text")
            is_signature = (page.parent.name, block.language) == ("reference", "py")
            is_run = block.language in ("python", "sh") or is_compiled
            assert is_run or is_picture or is_signature, block.text


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r'^<a id="(\S+)">', text, re.M))
    public = {f"{it.__name__}.{name}" for it in public_api.modules() for name in it.__all__}
    assert public - listed == set()
