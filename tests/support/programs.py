"""Turns a function into a program for a new process, so that the linter checks that program.

    def test_exit(run_script, device):
        def program(uri):
            hl.call(print, "hello", stream=hl.device(uri).stream)

        assert run_script(program, device.uri).stdout == "hello\\n"

The function's body becomes the program's top level, so its names are globals of `__main__` and it
cannot `return`. It cannot see the test's local variables: pass those as arguments. The imports,
constants, functions and classes of the test's module that it names are copied in front of it.
"""

import ast
import dis
import functools
import inspect
from pathlib import Path


def source_of(function, *args):
    """The program's text. An argument that is not a literal, such as a path, becomes its `str`."""
    code = function.__code__
    assert not code.co_freevars, f"pass {code.co_freevars} to {function.__name__} as arguments"
    module = _parse(code.co_filename)
    definition = next(
        node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef) and node.lineno == code.co_firstlineno
    )
    bound = inspect.signature(function).bind(*args)
    bound.apply_defaults()
    arguments = [f"{name} = {_literal(value)}" for name, value in bound.arguments.items()]
    prelude = map(ast.unparse, _needed_by(code, module))
    return "\n".join([*prelude, *arguments, *map(ast.unparse, definition.body), ""])


@functools.cache
def _parse(path):
    return ast.parse(Path(path).read_text("utf-8"))


def _literal(value):
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return repr(str(value))
    return repr(value)


def _needed_by(code, module):
    """The module's statements that define the globals which `code` uses, directly or not."""
    wanted, needed = _globals_of(code), []
    while more := [it for it in module.body if it not in needed and wanted & _defined_by(it)]:
        needed += more
        wanted |= _globals_of(compile(ast.Module(more, []), code.co_filename, "exec"))
    return [statement for statement in module.body if statement in needed]


def _globals_of(code):
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = {step.argval for step in dis.get_instructions(code) if step.opname in loads}
    return names.union(*(_globals_of(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _defined_by(statement):
    match statement:
        case ast.Import() | ast.ImportFrom():
            return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {statement.name}
        case ast.Assign():
            targets = (node for target in statement.targets for node in ast.walk(target))
            return {node.id for node in targets if isinstance(node, ast.Name)}
    return set()
