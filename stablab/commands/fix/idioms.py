"""Spellings that are not one call on plain operands, such as `x.T` and `masked_fill`."""

import ast
import math
import re
from collections.abc import Callable

from stablab.commands.fix.terms import Term, Terms

_LAST_TWO_AXES = ({"-1", "-2"}, {"0", "1"})
_INFINITY = re.compile(r"(\w+\.inf|float\('\+?inf'\))|float\('-inf'\)")


def meaning(tree: ast.expr, read: Callable[[ast.expr], Term], make: Terms) -> Term | None:
    """The term that an idiom stands for; None if the expression is not one."""
    match tree:
        case ast.Attribute(_, "inf") | ast.Call(ast.Name("float"), [ast.Constant()]) if (
            found := _INFINITY.fullmatch(ast.unparse(tree))
        ):
            infinity = make.raw("inf", value=math.inf, scalar=True)
            return infinity if found[1] else make("neg", infinity)
        case ast.UnaryOp(ast.Invert(), test):
            return make("not", read(test))
        case ast.Attribute(ast.Name("self"), "T"):  # a temperature
            return None
        case ast.Attribute(array, "T" | "mT") | ast.Call(ast.Attribute(array, "t"), [], []):
            return make("transpose", read(array))
        case ast.Call(ast.Attribute(array, "transpose" | "swapaxes"), [first, second], []) if {
            ast.unparse(first),
            ast.unparse(second),
        } in _LAST_TWO_AXES:
            return make("transpose", read(array))
        case ast.Call(ast.Attribute(array, "masked_fill"), [test, filling], []):
            kept = read(array)
            return make("where", read(test), read(filling), kept)
        case ast.Call(ast.Attribute(ast.Name("norm") | ast.Attribute(_, "norm"), name), [x], []):
            if name in ("cdf", "sf"):  # of scipy.stats
                return make("ndtr", read(x) if name == "cdf" else make("neg", read(x)))
    return None
