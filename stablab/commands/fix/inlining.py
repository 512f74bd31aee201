"""Copying a helper's body into the function, so that a fault inside it can be fixed there."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from stablab.commands.fix.editing import Text, put, substituted
from stablab.commands.fix.reading import Reading, Site
from stablab.commands.fix.template import DoesNotApply


def inlined(reading: Reading) -> Iterator[str]:
    """The text with one call replaced, for each call of a helper that is a plain formula."""
    for site in reading.sites:
        if isinstance(call := site.tree, ast.Call) and isinstance(call.func, ast.Name):
            helper = reading.scope.helpers.get(call.func.id)
            if helper and helper.name != reading.function.name and helper.name not in site.names:
                with suppress(DoesNotApply):
                    yield _inline(reading, site, call, helper)


def _arguments(call: ast.Call, helper: ast.FunctionDef) -> dict[str, ast.expr]:
    own = helper.args
    names = [p.arg for p in (*own.posonlyargs, *own.args)]
    given = dict(zip(reversed(names), reversed(own.defaults), strict=False))
    given |= {p.arg: x for p, x in zip(own.kwonlyargs, own.kw_defaults, strict=True) if x}
    given |= dict(zip(names, call.args, strict=False))
    given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
    starred = any(isinstance(x, ast.Starred) for x in call.args)
    if own.vararg or own.kwarg or starred or "" in given or helper.decorator_list:
        raise DoesNotApply
    return given


def _inline(reading: Reading, site: Site, call: ast.Call, helper: ast.FunctionDef) -> str:
    *steps, last = helper.body[ast.get_docstring(helper) is not None :] or [ast.Pass()]
    if not isinstance(last, ast.Return) or last.value is None:
        raise DoesNotApply
    taken = {*re.findall(r"\w+", reading.text), *reading.scope.taken}
    meanings: dict[str, ast.expr] = {}
    lines = []

    def written(tree: ast.expr) -> str:
        new = substituted(tree, lambda x: meanings.get(x.id) if isinstance(x, ast.Name) else None)
        return ast.unparse(new)

    def assign(name: str, source: str) -> None:
        own = name
        while own in taken:
            own = f"{helper.name.strip('_')}_{name}" if own == name else f"{own}_"
        taken.add(own)
        lines.append(f"{own} = {source}")
        meanings[name] = ast.Name(own)

    for name, value in _arguments(call, helper).items():
        simple = value.operand if isinstance(value, ast.UnaryOp) else value
        if isinstance(simple, ast.Name | ast.Constant):
            meanings[name] = value
        else:
            assign(name, ast.unparse(value))
    for step in steps:
        match step:
            case ast.Assign([ast.Name(name)], value):
                assign(name, written(value))
            case _:
                raise DoesNotApply
    text = Text(reading.text)
    result = put(reading.text, *text.span(call), written(last.value))
    start, _, new = text.insertion(site.statement, lines)
    return result[:start] + new + result[start:]
