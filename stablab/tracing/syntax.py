"""What the user's source says at a line, where a trace cannot tell."""

import ast
import linecache
from collections.abc import Collection, Iterator
from functools import lru_cache


def in_while_loop(file: str, line: int) -> bool:
    return any(isinstance(node, ast.While) for node in _statements_at(file, line))


def mentions(file: str, line: int, words: Collection[str]) -> bool:
    """Whether the statement at a line has one of `words`, or a name that was set from one."""
    if not (statements := _statements_at(file, line)):
        return False
    known = set(words)
    for names, value in sorted(_assignments(_tree(file)), key=lambda entry: entry[1].lineno):
        if not _words(value).isdisjoint(known if isinstance(value, ast.Name) else words):
            known |= names
    return not _words(statements[-1]).isdisjoint(known)


def _tree(file: str) -> ast.Module:
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return ast.Module([], [])


def _statements_at(file: str, line: int) -> list[ast.stmt]:
    """The statements that span a line, the outermost first."""
    statements = _statements(_tree(file))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]


@lru_cache(maxsize=32)
def _statements(tree: ast.Module) -> list[ast.stmt]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _words(tree: ast.AST) -> set[str]:
    """The names, attributes and strings in an expression or statement, in lower case."""
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=word) | ast.Attribute(attr=word) | ast.Constant(value=str(word)):
                found.add(word.lower())
    return found


def _assignments(tree: ast.AST) -> Iterator[tuple[set[str], ast.expr]]:
    """Each value that is assigned or is a parameter's default, with the names that it gets."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign(targets=[target, *_], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                if isinstance(target, ast.Name | ast.Attribute):
                    yield _words(target) - {"self"}, value
            case ast.arguments():
                positional = reversed([*node.posonlyargs, *node.args])
                pairs = [
                    *zip(positional, reversed(node.defaults), strict=False),
                    *zip(node.kwonlyargs, node.kw_defaults, strict=True),
                ]
                yield from (({name.arg.lower()}, value) for name, value in pairs if value)
