"""Finds the paths that Rust source names, with no need of a compiler."""

import re
from collections.abc import Iterator
from typing import NamedTuple

Segments = tuple[str, ...]

_TOKEN = re.compile(
    r"""(?P<skip> \s+ | //[^\n]* | /\*.*?\*/
        | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | [bc]?"(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])')
    | \w+ | :: | .""",
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    text: str
    line: int


class Mention(NamedTuple):
    """One path. Each member of a grouped `use` is a mention of its own."""

    line: int
    scope: Segments
    """The module in which it stands."""
    path: Segments
    alias: str | None
    """The name that a `use` gives it."""


def tokens(source: str) -> list[Token]:
    """Without comments and literals."""
    found, line = [], 1
    for match in _TOKEN.finditer(source):
        if not match["skip"]:
            found.append(Token(match[0], line))
        line += match[0].count("\n")
    return found


def mentions(source: str, module: Segments) -> Iterator[Mention]:
    """Every path of two or more segments, and every `use`, in the file of a module."""
    stream = [*tokens(source), Token("", 0), Token("", 0)]
    # For each open brace, the module that it lies in.
    scopes, at = [module], 0

    def tree(prefix: Segments, is_use: bool) -> Iterator[Mention]:
        nonlocal at
        path, line = prefix, stream[at].line
        while stream[at].text.isidentifier() or stream[at].text == "*":
            path, at = (*path, stream[at].text), at + 1
            if stream[at].text != "::":
                break
            at += 1
        else:
            if is_use and stream[at].text == "{":
                while stream[at].text in ("{", ","):
                    at += 1
                    if stream[at].text != "}":
                        yield from tree(path, is_use)
                at += 1
                return
        path = path[:-1] if len(path) > 1 and path[-1] == "self" else path
        alias = path[-1] if is_use and path else None
        if is_use and stream[at].text == "as":
            alias, at = stream[at + 1].text, at + 2
        if path:
            yield Mention(line, scopes[-1], path, alias)

    while text := stream[at].text:
        if text == "use":
            at += 1 + (stream[at + 1].text == "::")
            yield from tree((), is_use=True)
        elif text.isidentifier() and stream[at + 1].text == "::" and stream[at - 1].text != "in":
            yield from tree((), is_use=False)
        else:
            if text == "{":
                opens_module = stream[at - 2].text == "mod"
                scopes.append((*scopes[-1], stream[at - 1].text) if opens_module else scopes[-1])
            elif text == "}":
                scopes.pop()
            at += 1
