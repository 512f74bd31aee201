"""Preconditions from --assume, such as "b*b >= 4*a*c", decided in exact arithmetic."""

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from stablab.errors import StablabError, suggestion
from stablab.formats import Array, Format
from stablab.graph.node import toposort
from stablab.graph.primitives import ELEMENTWISE, Form
from stablab.inputs import trees
from stablab.inputs.argument import Argument
from stablab.tracing.calling import describe
from stablab.tracing.frameworks import adapter_for
from stablab.truth.exact import KNOWN
from stablab.truth.ladder import Batch, Goal, batch_size, enclose
from stablab.truth.program import Program

_MAX_BITS = 2560  # of precision, in deciding a comparison
_MAX_INTEGER_BITS = 2560
_MAX_CHARACTERS = _MAX_ITEMS = 10_000
_NUMPY_NAMES = """abs all any sum prod mean std var sqrt square exp expm1 log log1p log2 log10 sin
cos tan tanh floor ceil round sign hypot dot diff cumsum sort isfinite isinf isnan maximum minimum
count_nonzero real imag conj angle pi inf"""
_NAMES: dict[str, Any] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    "np": np,
    "len": len,
    "norm": np.linalg.norm,
    "max": lambda *x, **axis: reduce(np.maximum, x) if x[1:] else np.max(*x, **axis),
    "min": lambda *x, **axis: reduce(np.minimum, x) if x[1:] else np.min(*x, **axis),
}
_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.keyword),
    *(ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.Slice, ast.Tuple, ast.List),
    *(ast.Load, ast.boolop, ast.operator, ast.unaryop),
    *(ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq),
)


class Assumption:
    """One expression of a function's arguments and settings. Every element of it must hold."""

    def __init__(
        self, text: str, arguments: Mapping[str, Argument], settings: Collection[str]
    ) -> None:
        self.text = text
        tree = self._parse(text)
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for name in sorted(names - {*map(trees.root_of, arguments), *settings, *_NAMES}):
            raise self._error(
                f"{name} is no argument, setting or function."
                f"{suggestion(name, [*arguments, *settings, *_NAMES])} "
                f"The arguments are: {', '.join(arguments)}"
            )
        self.arguments = [name for name in arguments if trees.root_of(name) in names]
        self._complex = [name for name in self.arguments if arguments[name].is_complex]
        if not self.arguments:
            raise self._error(f"it names none of the arguments: {', '.join(arguments)}")
        self.constants = [
            float(node.value)
            for node in ast.walk(tree)
            if isinstance(node, ast.Constant) and isinstance(node.value, float | int)
            if abs(node.value) < 1e308
        ]
        try:
            tree = ast.fix_missing_locations(_ForArrays().visit(tree))
            self._code = compile(tree, "<assume>", "eval")
        except (RecursionError, SyntaxError) as error:
            raise self._error(f"Python cannot compile it: {describe(error)}") from error
        self._programs: dict[str, Program] = {}

    def _error(self, problem: str) -> StablabError:
        return StablabError(f"--assume {self.text[:200]!r}: {problem}")

    def _parse(self, text: str) -> ast.Expression:
        if len(text) > _MAX_CHARACTERS:
            raise self._error(f"it is over the limit of {_MAX_CHARACTERS:,} characters")
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self._error("it is not a Python expression, such as 'x > 0'") from error
        for node in ast.walk(tree):
            if isinstance(node, ast.BitXor):
                raise self._error("write a power as x**2")
            if not isinstance(node, _SYNTAX) or getattr(node, "attr", "").startswith("_"):
                raise self._error("it may hold only arithmetic, comparisons, indexing and calls")
        match tree.body:  # the outer `all` is implied, and without it the test may be elementwise
            case ast.Call(ast.Name("all") | ast.Attribute(ast.Name("np"), "all"), [inner], []):
                tree.body = inner
            case ast.Call(ast.Attribute(inner, "all"), [], []):
                tree.body = inner
        return tree

    def _program(self, batch: Batch, settings: Mapping[str, Any]) -> Program:
        """The expression's program, traced once for each set of shapes and settings."""
        key = repr(([batch[name].shape[1:] for name in self.arguments], settings))
        if key not in self._programs:
            ones = {k: np.ones(batch[k].shape[1:], batch[k].dtype) for k in self.arguments}
            try:
                trace = adapter_for("numpy").trace(self._function(settings), ones)
            except Exception as error:
                raise self._error(f"evaluating it raised {describe(error)}") from error
            if trace.conditions or [node.dtype for node in trace.outputs] != [bool]:
                raise self._error("it must be a comparison, such as 'x > 0'")
            self._programs[key] = Program(trace.outputs)
        return self._programs[key]

    def _function(self, settings: Mapping[str, Any]) -> Callable[..., Any]:
        def evaluate(*arrays: Any) -> Any:
            leaves = dict(zip(self.arguments, arrays, strict=True))
            leaves |= {k: adapter_for("numpy").to_complex(leaves[k]) for k in self._complex}
            given = trees.fill(trees.templates_of(leaves), leaves)
            own = {"__builtins__": {}, **{x.__name__: x for x in _BOUNDED.values()}}
            return eval(self._code, {**own, **_NAMES, **settings, **given})

        return evaluate

    def holds(self, batch: Batch, fmt: Format, settings: Mapping[str, Any]) -> Array:
        """For each point. Where it cannot be decided, it does not hold."""
        program = self._program(batch, settings)
        (answer,) = enclose(program, batch, Goal(fmt, max_bits=_MAX_BITS)).outputs
        true = (answer.state == KNOWN) & (answer.near > 0.5)
        return true.reshape(batch_size(batch), -1).all(axis=1)

    def is_elementwise(self, batch: Batch, settings: Mapping[str, Any]) -> bool:
        """Whether it says the same of each element, whatever the others are."""
        nodes = toposort(self._program(batch, settings).outputs)
        return all(
            node.form in ELEMENTWISE
            or node.op == "input"
            or (node.form is Form.LEAF and node.size == 1)
            for node in nodes
        )


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check_bits((abs(base) - 1).bit_length() * exponent)
    return base**exponent


def _shifted(number: Any, places: Any) -> Any:
    if isinstance(places, int):
        _check_bits(places)
    return number << places


def _product(left: Any, right: Any) -> Any:
    for items, times in ((left, right), (right, left)):
        is_repeat = isinstance(items, Sequence) and isinstance(times, int | np.integer)
        if is_repeat and len(items) * int(times) > _MAX_ITEMS:
            raise OverflowError(f"a list is over the limit of {_MAX_ITEMS:,} items")
    return left * right


def _check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise OverflowError(f"an integer is over the limit of {_MAX_INTEGER_BITS:,} bits")


# With these operators, a few characters can ask Python for a value of any size.
_BOUNDED: dict[type, Callable[[Any, Any], Any]] = {
    ast.Pow: _power,
    ast.LShift: _shifted,
    ast.Mult: _product,
}


class _ForArrays(ast.NodeTransformer):
    """Rewrites `and`, `or`, `not` and `a < x < b`, which Python cannot apply to arrays."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        left, right = self.visit(node.left), self.visit(node.right)
        if bounded := _BOUNDED.get(type(node.op)):
            return ast.Call(ast.Name(bounded.__name__, ast.Load()), [left, right], [])
        return ast.BinOp(left, node.op, right)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operator = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda x, y: ast.BinOp(x, operator, y), map(self.visit, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        operator = ast.Invert() if isinstance(node.op, ast.Not) else node.op
        return ast.UnaryOp(operator, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        sides = [self.visit(side) for side in (node.left, *node.comparators)]
        pairs: list[ast.expr] = [
            ast.Compare(left, [operator], [right])
            for left, operator, right in zip(sides, node.ops, sides[1:], strict=False)
        ]
        return reduce(lambda x, y: ast.BinOp(x, ast.BitAnd(), y), pairs)
