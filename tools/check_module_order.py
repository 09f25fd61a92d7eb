"""Checks that a crate's modules point one way, and that CUDA stays in its back end.

    python tools/check_module_order.py [rust/runtime/src]

The order is that of the lines with arrows in the module docs of lib.rs, as in
`//! threads ← memory ← backend`. Each top-level module may use only those to its left.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rust_paths import Mention, Segments, mentions, tokens

CUDA = ("backend", "cuda")


class Crate:
    def __init__(self, folder: Path) -> None:
        self.files: dict[Segments, Path] = {}
        for path in sorted(folder.rglob("*.rs")):
            module = path.relative_to(folder).with_suffix("").parts
            self.files[module[:-1] if module == ("lib",) or module[-1] == "mod" else module] = path
        self.sources = {module: path.read_text("utf-8") for module, path in self.files.items()}
        self.mentions = [
            (module, mention)
            for module, source in self.sources.items()
            for mention in mentions(source, module)
        ]
        self.imports = {(it.scope, it.alias): it for _, it in self.mentions if it.alias}
        self.exported_macros = {
            name: module
            for module, source in self.sources.items()
            for name in re.findall(r"#\[macro_export\]\s*macro_rules! (\w+)", source)
        }

    def resolve(self, mention: Mention) -> Segments | None:
        """The path from the crate's root, through lib.rs's exports. None is another crate's."""
        path, base = mention.path, mention.scope
        if path[0] == "crate":
            path, base = path[1:], ()
        elif path[0] not in ("self", "super") and (*base, path[0]) not in self.files:
            imported = self.imports.get((base, path[0]))
            if imported is None or imported.path[0] == path[0]:
                return None
            start = self.resolve(imported)
            if start is None:
                return None
            path, base = path[1:], start
        while path and path[0] in ("self", "super"):
            path, base = path[1:], base[:-1] if path[0] == "super" else base
        whole = (*base, *path)
        if not whole or whole[:1] in self.files or whole == ("*",):
            return whole
        if export := self.imports.get(((), whole[0])):
            return self.resolve(export._replace(path=(*export.path, *whole[1:])))
        return (*self.exported_macros.get(whole[0], ()), *whole)

    def place(self, module: Segments, line: int) -> str:
        return f"{self.files[module]}:{line}"


def order_faults(crate: Crate) -> Iterator[str]:
    arrows = re.findall(r"^ *//!.*←.*", crate.sources[()], re.MULTILINE)
    order = re.findall(r"\w+", " ".join(arrows))
    modules = {module[0] for module in crate.files if module}
    if sorted(order) != sorted(modules):
        yield (
            f"{crate.place((), 1)}: the docs must order each module once, as in `//! a ← b`; "
            f"they have {order}, and the modules are {sorted(modules)}"
        )
        return
    for module, mention in crate.mentions:
        path, place = crate.resolve(mention), crate.place(module, mention.line)
        if not path or (not mention.alias and (mention.scope, mention.path[0]) in crate.imports):
            continue  # The `use` stands for the mentions of what it imports.
        if path == ("*",) or (not mention.scope and path[-1] == "*"):
            yield f"{place}: a glob at the crate's root hides what is used; name the items"
        elif module and path[0] in order[order.index(module[0]) + 1 :]:
            yield f"{place}: {module[0]} uses {'::'.join(path)}, which comes after it"


def cuda_faults(crate: Crate) -> Iterator[str]:
    naming: dict[str, None] = {}
    for module, mention in crate.mentions:
        if module[:2] == CUDA:
            continue
        place = crate.place(module, mention.line)
        if mention.path[0] == "cudarc":
            yield f"{place}: only backend/cuda may name cudarc; add to the driver trait"
        elif (crate.resolve(mention) or ())[:2] == CUDA:
            if mention.alias:
                yield f"{place}: only backend/cuda may import backend::cuda; use the traits"
            else:
                naming[place] = None
    if len(naming) > 1:
        for place in naming:
            yield f"{place}: only the one line that lists drivers may name backend::cuda"


def downcast_faults(crate: Crate) -> Iterator[str]:
    backend = "".join(text for module, text in crate.sources.items() if module[:1] == CUDA[:1])
    types = set(re.findall(r"\b(?:struct|enum|type) (\w+)", backend))
    for module, source in crate.sources.items():
        stream = tokens(source)
        for at, (text, line) in enumerate(stream):
            if not (text == "trait" or text.startswith("downcast")):
                continue
            rest = " ".join(token.text for token in stream[at + 1 : at + 40])
            if text == "trait":
                is_fault = module[:1] == CUDA[:1] and "Any" in rest.partition("{")[0].split()
            else:
                named = rest.partition("(")[0].split()
                is_fault = not named or not types.isdisjoint(named)
            if is_fault:
                yield (
                    f"{crate.place(module, line)}: this may downcast a back end; add a method to "
                    "its trait, or name the type with `::<>` if it is something else"
                )


def package_faults(crate: Crate) -> Iterator[str]:
    for module, source in crate.sources.items():
        for found in re.finditer(r'c"hostline[."]', source):
            place = crate.place(module, source.count("\n", 0, found.start()) + 1)
            yield f"{place}: Rust may not import the Python package above it; declare a hook"


def main(folder: str = "rust/runtime/src") -> int:
    crate = Crate(Path(folder))
    faults = [*order_faults(crate), *package_faults(crate)]
    if CUDA[:1] in crate.files:
        faults += [*cuda_faults(crate), *downcast_faults(crate)]
    for fault in dict.fromkeys(faults):
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
