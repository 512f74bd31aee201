"""A digest of what a target computes, which tells changed code from other inputs."""

import ast
import hashlib
import inspect
import textwrap
from types import FunctionType
from typing import Any

from stablab.analysis.bench import Bench
from stablab.analysis.dispatch.parcel import pack, spelled
from stablab.analysis.lab import Lab
from stablab.tracing.source import content_of, names_in


def of_sources(lab: Lab) -> list[bytes]:
    """The user's functions that a study reaches. A trace shows only the branches that it took."""
    functions = pack(lab).functions if lab.setup.has_users_code else []
    return sorted({spelled((_outline(f), _numbers(f))) for f in functions})


def fingerprint(bench: Bench, subject: int, sources: list[bytes]) -> str:
    """Of a target and its reference. Comments, layout and local names do not count."""
    facts: list[Any] = [sources]
    for function in (bench.subjects[subject], bench.reference):
        formula = function.optional_formula
        facts.append(formula.outline() if formula else function.on_examples.values)
    return hashlib.sha256(spelled(facts)).hexdigest()[:12]


def _outline(function: FunctionType) -> Any:
    """Its source with numbered local names, which unlike bytecode is the same in every Python."""
    code = function.__code__
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return code
    local = {name: f"_{n}" for n, name in enumerate((*code.co_varnames, *code.co_cellvars))}
    for node in ast.walk(tree):
        match node:
            case ast.Name():
                node.id = local.get(node.id, node.id)
            case ast.arg():
                node.arg, node.annotation = local.get(node.arg, node.arg), None
            case ast.FunctionDef():
                node.returns, node.body = None, node.body[bool(ast.get_docstring(node)) :]
    return ast.unparse(tree)


def _numbers(function: FunctionType) -> list[Any]:
    """Those that it takes from its module or its closure."""
    values = [function.__globals__.get(name) for name in sorted(names_in(function.__code__))]
    values += map(content_of, function.__closure__ or ())
    return [value for value in values if isinstance(value, int | float)]
