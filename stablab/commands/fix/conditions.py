"""A rule's conditions: proved, assumed of a setting, or tested by the printed code."""

import math
from collections.abc import Collection, Sequence
from functools import reduce

from stablab.commands.fix.reading import Site
from stablab.commands.fix.template import DoesNotApply, build
from stablab.commands.fix.terms import Term, Terms, is_positive, value_of
from stablab.graph.node import toposort
from stablab.graph.patterns import Bindings

_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "square"}
_GUARD = "applies"
_SAFE = (1, 0, -1, 2)
_MODEST = 100  # steps up to this size overflow no format


def unproved(condition: str, bound: Bindings, make: Terms) -> list[Term]:
    """The tests of a condition that depend on arguments or settings.

    Raises DoesNotApply if one fails with the settings as they are.
    """
    tests = [build(part, bound, make, {}) for part in condition.split(" and ") if part]
    if any(test.is_scalar and value_of(test) == 0 for test in tests):
        raise DoesNotApply
    return [test for test in tests if not _always_holds(test)]


def _always_holds(test: Term) -> bool:
    if test.op == "lt" and test.args[0].number == 0 and is_positive(test.args[1]):
        return True
    return all(x.op == "const" or x.args for x in toposort([test]))


def variables(new: Term, old: Term) -> list[Term]:
    """The arrays that `new` takes from `old`, seen through arithmetic so that rules still match."""
    known = set(toposort([old]))

    def is_variable(term: Term) -> bool:
        return not term.is_scalar and term in known and term.op not in _ARITHMETIC

    inner = toposort([new], stop=lambda x: is_variable(x) or x.is_scalar)
    return [x for x in dict.fromkeys([new, *(x for y in inner for x in y.args)]) if is_variable(x)]


def guarded(
    tests: Sequence[Term], new: Term, old: Term, make: Terms, names: dict[Term, str]
) -> Term:
    """`new` where all the tests hold, and `old` elsewhere. Adds the temporaries to `names`.

    Where it is not taken, `new` gets harmless numbers, so that it neither warns nor puts a NaN in
    the gradient.
    """
    if not tests:
        return new
    test = reduce(lambda a, b: make("both", a, b), tests)
    safe = harmless_inputs(new, variables(new, old), test, True, make, names)
    names[test] = _GUARD
    return make("where", test, safe, old)


def harmless_inputs(
    branch: Term,
    inputs: Sequence[Term],
    test: Term,
    taken: bool,
    make: Terms,
    names: dict[Term, str],
    kept: Collection[Term] = (),
) -> Term:
    """A branch that gets harmless numbers wherever the test is not as it is when `taken`.

    Nothing changes inside the terms that are `kept`.
    """
    harmless = make.number(_harmless(branch, inputs))
    safe = {x: make("where", test, *(x, harmless)[:: 1 if taken else -1]) for x in inputs}
    changes = {**{x: x for x in kept}, **safe}
    names |= {make.substitute(term, changes): name for term, name in names.items()}
    prefix = "safe" if taken else "other"
    names |= {y: f"{prefix}_{x.name}" if x.op == "name" else prefix for x, y in safe.items()}
    return make.substitute(branch, changes)


def is_guarded(text: str) -> bool:
    """Whether a function's text tests the condition of a rule."""
    return f" {_GUARD} = " in text


def is_fallback(site: Site) -> bool:
    """Whether it is part of the original code that a guard has kept."""
    if (outer := site.parent) is None:
        return False
    if outer.term.op == "where" and site.term is outer.term.args[2]:
        return any(k.startswith(_GUARD) and x is outer.term.args[0] for k, x in site.names.items())
    return is_fallback(outer)


def _harmless(term: Term, inputs: Sequence[Term]) -> int:
    def size(value: int) -> float:
        given = dict.fromkeys(inputs, value)
        steps = [abs(value_of(x, given)) for x in toposort([term], stop=given.__contains__)]
        return max([*steps, _MODEST]) if all(map(math.isfinite, steps)) else math.inf

    return min(_SAFE, key=size)
