"""The docs' programs run, and their links lead somewhere. A `py` block is only a fragment."""

import re
from pathlib import Path

import pytest

import hostline as hl

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda it: it.stem)
def test_snippets_run(page, run_script, tmp_path, monkeypatch):
    for framework in re.findall(r"^import (jax|torch)", program(page), re.M):
        pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(program(page))
    briefly = ["--axis", "Side[pow2]=4", "--timeout", "0.2"] if page.stem == "benchmarking" else []
    run_script(tmp_path / "page.py", *briefly, timeout=250)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "code", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/python.md").read_text()))
    assert set(hl.__all__) - listed == set()


def test_the_readme_shows_the_quickstart():
    assert (ROOT / "examples/quickstart.py").read_text() in (ROOT / "README.md").read_text()
