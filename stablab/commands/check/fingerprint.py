"""A digest of what a target computes, which tells changed code from other inputs."""

import ast
import hashlib
import inspect
import textwrap
from types import FunctionType
from typing import Any

from stablab.commands.sweep.payload import pack
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.evaluators import Evaluators
from stablab.parallel.serialize import stable_bytes
from stablab.tracing.source import content_of, names_in


def of_sources(evaluators: Evaluators) -> list[bytes]:
    """The user's functions that a study reaches. A trace shows only the branches that it took."""
    functions = pack(evaluators).functions if evaluators.problem.has_users_code else []
    return sorted({stable_bytes((_outline(f), _numbers(f))) for f in functions})


def fingerprint(evaluator: Evaluator, place: int, sources: list[bytes]) -> str:
    """A hash of a target and its reference. Comments, layout and local names do not count."""
    facts: list[Any] = [sources]
    for function in (evaluator.functions[place], evaluator.reference.function):
        formula = function.optional_formula
        facts.append(formula.outline() if formula else function.on_examples.values)
    return hashlib.sha256(stable_bytes(facts)).hexdigest()[:12]


def _outline(function: FunctionType) -> Any:
    """A function's source with numbered local names. Unlike bytecode, every Python agrees on it."""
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
    """The numbers that a function takes from its module or its closure."""
    values = [function.__globals__.get(name) for name in sorted(names_in(function.__code__))]
    values += map(content_of, function.__closure__ or ())
    return [value for value in values if isinstance(value, int | float)]
