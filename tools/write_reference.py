"""Writes the pages of docs/reference from the docstrings, so that they can be read in a checkout.

docs/reference/contents.yml says which names each page has. The stub stands for the compiled module,
so nothing needs to be built first. With --check, the pages are only compared, and one that is out
of date is an error.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import yaml

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- `make api` writes this page from the docstrings and contents.yml. -->"
LINE_LENGTH = 100
# Users get these objects from hostline, so the reference leaves out their constructors.
MADE_BY_HOSTLINE = {
    "Benchmark",
    "Comparison",
    "CudaStream",
    "Launch",
    "State",
    "Submitted",
    "Timer",
}
STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def parameters_of(function: Any) -> Iterator[str]:
    """Each parameter as it is written in a signature, with the markers `/` and `*` between."""
    parameters = [it for it in function.parameters if it.name not in ("self", "cls")]
    kinds = griffe.ParameterKind
    previous = None
    for parameter in parameters:
        if previous is kinds.positional_only and parameter.kind is not previous:
            yield "/"
        if parameter.kind is kinds.keyword_only and previous not in (
            kinds.keyword_only,
            kinds.var_positional,
        ):
            yield "*"
        previous = parameter.kind
        text = STARS.get(parameter.kind, "") + parameter.name
        if parameter.annotation:
            text += f": {parameter.annotation}"
        if parameter.default and parameter.kind not in STARS:
            text += f" = {parameter.default}"
        yield text
    if previous is kinds.positional_only:
        yield "/"


def signature(name: str, function: Any, *, with_result: bool) -> str:
    parameters = list(parameters_of(function))
    result = f" -> {function.returns}" if with_result and function.returns else ""
    start = f"async {name}" if "async" in function.labels else name
    line = f"{start}({', '.join(parameters)}){result}"
    if len(line) <= LINE_LENGTH:
        return line
    return f"{start}(\n" + "".join(f"    {it},\n" for it in parameters) + f"){result}"


def forms_of(owner: Any, name: str) -> list[Any]:
    """The overloads of a function, or else the function itself. A stub has only overloads."""
    member = owner.all_members.get(name)
    if member is None:
        return list(owner.overloads.get(name, []))
    return list(member.overloads or [member])


def declaration(name: str, member: Any, forms: list[Any]) -> str:
    if member.is_function:
        return "\n".join(signature(name, form, with_result=True) for form in forms)
    if member.is_class:
        constructors = [] if name in MADE_BY_HOSTLINE else forms_of(member, "__init__")
        bases = ", ".join(map(str, member.bases))
        lines = [f"class {name}({bases})"] if bases else []
        return "\n".join(lines + [signature(name, it, with_result=False) for it in constructors])
    if member.is_module:
        return ""
    is_constant = member.value is not None and member.labels != {"instance-attribute"}
    if is_constant and str(member.annotation) in ("None", "TypeAlias"):
        return f"{name} = {member.value}"
    return f"{name}: {member.annotation}" if member.annotation else ""


def public_members(owner: Any) -> list[str]:
    if owner.is_module and owner.exports:
        return [str(name) for name in owner.exports]
    members = owner.members if owner.is_module else owner.all_members
    own = [name for name, it in members.items() if not (owner.is_module and it.is_alias)]
    return [name for name in dict.fromkeys([*own, *owner.overloads]) if not name.startswith("_")]


def section(path: str, owner: Any, level: int) -> Iterator[str]:
    """The paragraphs about one name of `owner`, and about all that it contains."""
    name = path.rpartition(".")[2]
    member = owner.all_members.get(name)
    forms = forms_of(owner, name) if member is None or member.is_function else []
    member = member or forms[0]
    title = f"{owner.name}.{name}" if owner.is_class else path.removeprefix("hostline._typing.")
    yield f'<a id="{path}"></a>'
    yield f"{'#' * level} `{title}`"
    if text := declaration(name, member, forms):
        yield f"```py\n{text}\n```"
    documented = [member, *forms, *(forms_of(member, "__init__") if member.is_class else [])]
    yield from dict.fromkeys(it.docstring.value for it in documented if it.docstring)
    if member.is_class or member.is_module:
        target = member.final_target if member.is_alias else member
        for inner in public_members(target):
            yield from section(f"{path}.{inner}", target, level + 1)


def page(loader: Any, contents: dict[str, Any]) -> str:
    paragraphs = [NOTICE, f"# {contents['title']}"]
    if introduction := contents.get("introduction"):
        paragraphs.append(introduction.strip())
    if len(names := contents["names"]) > 1:
        links = (f"[`{name.removeprefix('hostline.')}`](#{name})" for name in names)
        paragraphs.append(", ".join(links))
    for name in names:
        paragraphs += section(name, loader.modules_collection[name.rpartition(".")[0]], 2)
    return re.sub(r" +\n", "\n", "\n\n".join(paragraphs)) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    loader = griffe.GriffeLoader(search_paths=[ROOT / "python"], allow_inspection=False)
    for package in ("hostline", "pytest_hostline"):
        loader.load(package)
    loader.resolve_aliases(external=False)
    for name, contents in yaml.safe_load((FOLDER / "contents.yml").read_bytes()).items():
        path, text = FOLDER / f"{name}.md", page(loader, contents)
        if not check:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            raise SystemExit(f"{path.relative_to(ROOT)} is out of date: run 'make api'")


if __name__ == "__main__":
    main()
