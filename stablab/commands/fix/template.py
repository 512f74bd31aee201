"""The right-hand side of a rule: named temporaries, then a result, in the patterns' syntax.

cancel(x)    x expanded, if something in it cancels; otherwise the rule does not apply
kept(r)      the reduction r with its axis kept, so that it broadcasts
fit(x)       x without the kept axis, if the matched reduction dropped it
total(x)     the sum of x along its last axis, whatever axis was matched

A temporary such as `unit_a` is printed with the name of what `a` matched.
"""

import math
from functools import cache

from stablab.commands.fix.algebra import cancel
from stablab.commands.fix.dialects import LANES, REDUCTIONS
from stablab.commands.fix.terms import AxisArguments, Term, Terms
from stablab.graph.patterns import Bindings, Pattern, instantiate, parse

_ALONG = REDUCTIONS | LANES


class DoesNotApply(Exception):
    """A rewrite cannot be built or printed here."""


@cache
def _steps(template: str) -> list[tuple[str, Pattern]]:
    steps = (step.strip().rpartition(" = ") for step in template.split(";"))
    return [(name, parse(" ".join(source.split()))) for name, _, source in steps]


def build(template: str, bound: Bindings, make: Terms, names: dict[Term, str]) -> Term:
    """A template as a term. Its temporaries are added to `names`."""
    bound = {"pi": make.raw("pi", scalar=True), "k": make.raw("index", scalar=True), **bound}
    bound.setdefault("inf", make.raw("inf", key="in the array library", value=math.inf))
    axis = bound.get("axis", AxisArguments())

    def operation(op: str, *args: Term) -> Term:
        if op == "kept":
            return make(
                args[0].op, *args[0].args, axis=AxisArguments(axis.along, axis.along and "True")
            )
        if op == "cancel":
            if (short := cancel(args[0], make)) is None:
                raise DoesNotApply
            return short
        if op == "fit":
            if axis.keep not in (None, "True"):
                raise DoesNotApply
            dropped = axis.along is not None and axis.keep is None
            return make("squeeze", *args, axis=axis) if dropped else args[0]
        if op in ("xlogy", "xlog1py") and args[0].is_scalar:  # it has no zeros to guard
            raise DoesNotApply
        if op == "total":
            return make("sum", *args, axis=AxisArguments("-1"))
        return make(op, *args, axis=axis) if op in _ALONG else make(op, *args)

    for name, pattern in _steps(template):
        result = bound[name] = instantiate(pattern, bound, make.number, operation)
        if name:
            names.setdefault(result, _named_after(name, bound))
    return result


def _named_after(name: str, bound: Bindings) -> str:
    """`unit_a` as `unit_x`, if `a` is the user's `x`; and as `unit` if it has no name."""
    stem, _, letter = name.rpartition("_")
    if not stem or len(letter) > 1:
        return name
    own = bound[letter].name.rpartition(".")[2]
    return f"{stem}_{own}" if own else stem
