"""The right-hand side of a rule: named temporaries, then a result, in the patterns' syntax.

cancel(x)    x expanded, if something in it cancels; otherwise the rule does not apply
kept(r)      the reduction r with its axis kept, so that it broadcasts
fit(x)       x without the kept axis, if the matched reduction dropped it
"""

from functools import cache

from stablab.analysis.fixing.algebra import cancel
from stablab.analysis.fixing.spellings import LANES, REDUCTIONS
from stablab.analysis.fixing.terms import Axis, Term, Terms
from stablab.graph.patterns import Bindings, Pattern, parse

_ALONG = REDUCTIONS | LANES


class DoesNotApply(Exception):
    """A rewrite cannot be built or printed here."""


@cache
def _steps(template: str) -> list[tuple[str, Pattern]]:
    steps = (step.strip().rpartition(" = ") for step in template.split(";"))
    return [(name, parse(" ".join(source.split()))) for name, _, source in steps]


def build(template: str, bound: Bindings, make: Terms, names: dict[Term, str]) -> Term:
    """Adds the temporaries to `names`."""
    bound = {"pi": make.raw("pi", scalar=True), "k": make.raw("index", scalar=True), **bound}
    axis = bound.get("axis", Axis())

    def term(pattern: Pattern, along: Axis = axis) -> Term:
        if isinstance(pattern, str):
            return bound[pattern]
        if isinstance(pattern, float):
            return make.number(pattern)
        op, *operands = pattern
        if op == "kept":
            return term(operands[0], Axis(axis.along, "True" if axis.along else None))
        args = [term(operand) for operand in operands]
        if op == "cancel":
            if (short := cancel(args[0], make)) is None:
                raise DoesNotApply
            return short
        if op == "fit":
            if axis.keep not in (None, "True"):
                raise DoesNotApply
            dropped = axis.along is not None and axis.keep is None
            return make("squeeze", *args, axis=axis) if dropped else args[0]
        return make(op, *args, axis=along) if op in _ALONG else make(op, *args)

    for name, pattern in _steps(template):
        result = bound[name] = term(pattern)
        if name:
            names.setdefault(result, name)
    return result
