"""The parent's `__main__` in the child. It is run only when a pickle names something in it.

As in `multiprocessing`, it runs as `__mp_main__`, so that its guarded part is skipped.
"""

import functools
import importlib.util
import os
import sys
import threading
import types
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

NAMES = ("__main__", "__mp_main__")


class Origin(NamedTuple):
    module: str | None
    path: str | None


_lock = threading.RLock()
_unloaded: Origin | None = None
_is_loading = False


def describe() -> Origin:
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", None)
    path = getattr(main, "__file__", None)
    return _unloaded or Origin(
        None if name in NAMES else name,
        os.path.abspath(path) if path and os.path.isfile(path) else None,
    )


@functools.cache
def _guarded_names(path: str) -> frozenset[str] | None:
    """What a script defines under `if __name__ == "__main__":`. `None` if it has no such line."""
    import ast

    try:
        with open(path, "rb") as source:
            statements = ast.parse(source.read()).body
    except (OSError, SyntaxError, ValueError):
        return None
    tests = {"__name__ == '__main__'", "'__main__' == __name__"}
    guards = [it for it in statements if isinstance(it, ast.If) and ast.unparse(it.test) in tests]
    pending: list[ast.AST] = [statement for guard in guards for statement in guard.body]
    names = set()
    for node in pending:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        else:
            pending.extend(ast.iter_child_nodes(node))
    return frozenset(names) if guards else None


def can_import_all() -> bool:
    """Whether a child that imports `__main__` gets all the classes and functions that it has."""
    module, path = describe()
    return not _guarded_names(path) if path else bool(module)


def shares(value: Any) -> bool:
    """Whether a child gets this class or function by importing a `__main__` that is safe to."""
    if value.__module__ != "__main__" or not (path := describe().path):
        return False
    names, guarded = value.__qualname__.split("."), _guarded_names(path)
    found: object = sys.modules[NAMES[0]]
    for name in names:
        found = getattr(found, name, None)
    return found is value and guarded is not None and names[0] not in guarded


def adopt(origin: Origin) -> None:
    global _unloaded
    _unloaded = origin


def refuse_while_loading() -> None:
    if _is_loading:
        raise RuntimeError(
            "Isolated: the new process imports the main script to find what it defines, and that "
            "script starts another Isolated; put the code that starts it under `if __name__ == "
            "'__main__':`"
        )


def load(wanted: str) -> None:
    """Makes `__main__` the parent's, if this is a child. `wanted` is for messages."""
    global _unloaded, _is_loading
    with _lock:
        if _unloaded is None or _is_loading:
            return
        name, path = _unloaded
        if name:
            spec = importlib.util.find_spec(name)
        elif path:
            loader = SourceFileLoader(NAMES[1], path)
            spec = importlib.util.spec_from_file_location(NAMES[1], path, loader=loader)
        else:
            spec = None
        if spec is None:
            raise TypeError(
                f"Isolated: {wanted} is pickled by its name in a `__main__` that another process "
                "cannot import; move it to a module"
            )
        source: Any = spec.loader
        main = sys.modules[NAMES[0]] = sys.modules[NAMES[1]] = types.ModuleType(NAMES[1])
        vars(main).update(__file__=spec.origin, __package__=spec.parent, __spec__=name and spec)
        _is_loading = True
        try:
            # Unlike `get_code`, this leaves no compiled file beside a script.
            exec(source.source_to_code(source.get_data(spec.origin), spec.origin), vars(main))
        finally:
            _is_loading = False
        _unloaded = None
