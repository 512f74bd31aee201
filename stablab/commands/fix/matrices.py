"""Rewrites of matrix products that are not one pattern."""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import combinations

from stablab.commands.fix.editing import Edit
from stablab.commands.fix.reading import Reading, Site
from stablab.commands.fix.template import build
from stablab.commands.fix.terms import AxisArguments, Term, Terms
from stablab.graph.node import toposort
from stablab.graph.rules import JOSEPH, PAIRWISE

_LONGEST_CHAIN = 6


def _factors(term: Term) -> list[Term]:
    return [x for arg in term.args for x in _factors(arg)] if term.op == "matmul" else [term]


def _product(factors: list[Term], make: Terms) -> Term:
    return reduce(partial(make, "matmul"), factors)


def runs(term: Term, make: Terms) -> Iterator[tuple[Term, "partial[Term]"]]:
    """Each run of a matrix product's factors, and the whole with that run replaced."""

    def whole(start: int, end: int, new: Term) -> Term:
        return _product([*factors[:start], new, *factors[end:]], make)

    if len(factors := _factors(term)) <= _LONGEST_CHAIN:
        for start, last in combinations(range(len(factors)), 2):
            yield _product(factors[start : last + 1], make), partial(whole, start, last + 1)


def joseph_form(reading: Reading, site: Site) -> Iterator[Edit]:
    """`P - K H P` or `(I - K H) P` as a sum of two positive semidefinite terms.

    The two are equal if K is the gain `P Hᵀ (H P Hᵀ + R)⁻¹`. Verification tells whether it is.
    """
    term = site.term
    if term.op == "sub":
        prior, update = term.args[0], _factors(term.args[1])
    elif term.op == "matmul" and term.args[0].op == "sub":
        prior = term.args[1]
        update = [*_factors(term.args[0].args[1]), *_factors(prior)]
    else:
        return
    own = len(_factors(prior))
    if len(update) < own + 2 or update[-own:] != _factors(prior):
        return
    *first, sensor = update[:-own]
    gain = next((x for x in toposort([term]) if _factors(x) == first), None)
    for noise in _noises(gain, prior, sensor) if gain else ():
        names: dict[Term, str] = {}
        bound = {"p": prior, "gain": gain, "h": sensor, "r": noise}
        yield Edit({site: build(JOSEPH, bound, reading.make, names)}, names)


def _noises(gain: Term, prior: Term, sensor: Term) -> list[Term]:
    """What the gain adds to `H P Hᵀ`, or passes to a helper beside P and H."""
    found = []
    for step in toposort([gain], stop=lambda x: x is prior):
        others = [x for x in step.args if {prior, sensor}.isdisjoint(toposort([x]))]
        if step.op in ("add", "opaque") and {prior, sensor} <= {*toposort([step])}:
            found += [x for x in others if not x.is_scalar]
    return found


def pairwise_differences(reading: Reading, site: Site) -> Iterator[Edit]:
    """`|x|² + |y|² - 2 x yᵀ`, however it is broadcast, as a sum of squared differences."""
    make, is_root = reading.make, site.term.op == "sqrt"
    term = site.term.args[0] if is_root else site.term
    if term.op == "maximum" and term.args[1].number == 0:  # against its rounding
        term = term.args[0]
    if term.op not in ("add", "sub"):
        return
    within = {x for arg in term.args for x in _point_sets(arg, make)}
    for first, second in (x for x in _point_sets(term, make) if x not in within):
        names: dict[Term, str] = {}
        bound = {"a": first, "b": second, "axis": AxisArguments("-1")}
        result = "norm(differences)" if is_root else "sum(square(differences))"
        yield Edit({site: build(f"{PAIRWISE}; {result}", bound, make, names)}, names)


def _point_sets(term: Term, make: Terms) -> list[tuple[Term, Term]]:
    """The pairs of matrices of which it has the product, and two sums of squares."""
    steps = toposort([term])
    squared = {x.args[0].args[0] for x in steps if x.op == "sum" and x.args[0].op == "square"}
    found = []
    for left, right in (x.args for x in steps if x.op == "matmul"):
        if left.op == "mul":  # the factor 2
            left = max(left.args, key=lambda x: not x.is_scalar)
        rows = make("transpose", right)
        if left in squared and {right, rows} & squared:
            found.append((left, rows))
    return found
