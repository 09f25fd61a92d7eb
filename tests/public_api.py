"""Lists the public API, one promise a line. Run as a script, it rewrites the snapshot."""

import ast
import enum
import importlib
import importlib.util
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import hostline

SNAPSHOT = Path(__file__).with_suffix(".txt")
OPTIONAL = {"hostline.jax": "jax", "hostline.torch": "torch"}
PROTOCOLS = re.compile(
    r"__(init|call|len|getitem|iter|await|enter|exit|array|dlpack|dlpack_device|cuda_\w+)__"
)


def unavailable_modules():
    return [name for name, needs in OPTIONAL.items() if importlib.util.find_spec(needs) is None]


def modules(package=hostline):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if "._" not in found.name and found.name not in unavailable_modules():
            yield from modules(importlib.import_module(found.name))


def members():
    """Every name in a public module's `__all__`, and the public members of each class."""
    for module in modules():
        for name in sorted(module.__all__):
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            own = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("hostline")]
            found = {key: member for c in reversed(own) for key, member in vars(c).items()}
            if isinstance(value, enum.EnumMeta):
                found = value.__members__
            for key, member in sorted(found.items()):
                if not key.startswith("_") or (PROTOCOLS.fullmatch(key) and _is_declared(member)):
                    yield f"{module.__name__}.{name}.{key}", getattr(member, "__func__", member)


def _is_declared(member):
    return inspect.isfunction(member) or isinstance(member, property) or native_signatures(member)


def native_signatures(value):
    """The overloads of a nanobind function, as syntax trees."""
    definitions = []
    for text, _, defaults in getattr(value, "__nb_signature__", ()):
        for index, default in enumerate(defaults or ()):
            text = re.sub(rf"\\=?{index}\b", lambda _, default=default: repr(default), text)
        definitions.append(ast.parse(f"{text}: ...").body[0])
    return definitions


def _signatures(value):
    if not inspect.isfunction(value):
        return native_signatures(value)
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(value))).body[:1]
    except OSError:  # A dataclass's constructor has no source; its fields say the same.
        return []


def parameters(function):
    """What callers rely on: each parameter's place, name and default, and which are required."""
    args = function.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    entries = [
        (f"{place}:{arg.arg}" if arg in args.args and arg.arg != "self" else str(place), default)
        for place, (arg, default) in enumerate(zip(positional, defaults, strict=True))
    ]
    entries += zip((arg.arg for arg in args.kwonlyargs), args.kw_defaults, strict=True)
    return [
        f"({', '.join(name for name, default in entries if default is None)})",
        *(f"({name}={ast.unparse(default)})" for name, default in entries if default),
        *(f"({stars})" for stars, arg in [("*", args.vararg), ("**", args.kwarg)] if arg),
    ]


def lacks_docstring(name, value):
    if name.endswith("__"):
        return False
    native = value.fget if isinstance(value, property) else value
    if hasattr(native, "__nb_signature__"):
        return not any(doc for _, doc, _ in native.__nb_signature__)
    return (callable(value) or isinstance(value, property)) and not value.__doc__


def describe():
    for name, value in members():
        yield name
        if isinstance(value, type) and issubclass(value, BaseException):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
        for signature in _signatures(value):
            yield from (name + promise for promise in parameters(signature))


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in describe()))
