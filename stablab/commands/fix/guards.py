"""Rewrites that are not one pattern: a series near zero, the double `where`, and the like."""

import ast
import math
from collections.abc import Callable, Iterator

from stablab.commands.fix import masks, matrices, series
from stablab.commands.fix.editing import Edit
from stablab.commands.fix.reading import Reading, Site
from stablab.commands.fix.template import DoesNotApply, build
from stablab.commands.fix.terms import AxisArguments, Term, Terms, sole_variables, value_of
from stablab.graph.node import toposort
from stablab.graph.patterns import matches, parse

_RADII = (0.125, 0.25, 0.5, 1.0)
_MOST_COEFFICIENTS = 24
_PICKS = {"gather", "take", "take_along_axis", "take_along_dim", "diag", "diagonal"}
_SAFE = (1, 0, -1)
_HARMLESS = {"add", "sub", "neg", "abs", "where"}
# From these sizes on, the function is its limit and its slope is 0, to the last bit of float64.
_SATURATED = {"tanh": 400, "sigmoid": 800, "erf": 30}


def near_zero(reading: Reading, site: Site) -> Iterator[Edit]:
    """Where a formula cancels or is 0/0 as its variable nears zero, use its series there."""
    make = reading.make
    if site.term.op not in ("add", "sub", "mul", "div", "where"):
        return
    formula = _away_from_zero(site.term, make)
    for variable in reversed(sole_variables(formula)):
        if variable.op == "where" and variable.args[1].number in _RADII:
            return  # it is what a series has left
        try:
            found = series.expand(formula, {variable: series.variable()})
        except DoesNotApply:
            continue
        if found.lossy and found.lowest >= 0:
            for radius in _RADII:
                yield from _piecewise(site, formula, variable, found, radius, make)
            return


def _away_from_zero(term: Term, make: Terms) -> Term:
    """The term without the branches that are taken only at exactly zero."""
    if term.op == "where" and term.args[0].op in ("eq", "ne"):
        test, if_true, if_false = term.args
        if 0 in (x.number for x in test.args):
            return _away_from_zero(if_false if test.op == "eq" else if_true, make)
    if term.op in ("opaque", "count"):
        return term
    return make.rebuilt(term, tuple(_away_from_zero(x, make) for x in term.args))


def _piecewise(
    site: Site, formula: Term, variable: Term, found: series.PowerSeries, radius: float, make: Terms
) -> Iterator[Edit]:
    weights = series.truncated(found, radius)
    step = 1 if weights is None or any(weights[1::2]) else 2
    if weights is None or not 1 < len(weights[::step]) <= _MOST_COEFFICIENTS:
        return
    names: dict[Term, str] = {}
    bound = {"a": variable, "r": make.number(radius)}
    bound["small"] = build("small = abs(a) < r", bound, make, names)
    near = build("near = where(small, a, 0)", bound, make, names)
    far = build("far = where(small, r, a)", bound, make, names)
    power = near if step == 1 else build("squared = square(a)", {"a": near}, make, names)
    polynomial = make("horner", power, *map(make.number, weights[::step]))
    if found.lowest:
        lead = near if found.lowest == 1 else make("pow", near, make.number(found.lowest))
        polynomial = make("mul", lead, polynomial)
    direct = make.substitute(formula, {variable: far})
    yield Edit({site: make("where", bound["small"], polynomial, direct)}, names)


def double_where(reading: Reading, site: Site) -> Iterator[Edit]:
    """Feed a branch a harmless number where it is not taken, or its NaN reaches the gradient."""
    if site.term.op != "where":
        return
    make, (test, *branches) = reading.make, site.term.args
    tested = toposort([test])
    for taken, branch in zip((True, False), branches, strict=True):
        own = set(toposort([branch])) - set(tested) - set(toposort([branches[taken]]))
        variables: dict[Term, tuple[int, ...]]
        variables = {x: _SAFE for x in reversed(tested) if not x.is_scalar}
        for step in (x for x in toposort([branch]) if x in own and x.op in masks.HAZARDS):
            place, value = masks.HAZARDS[step.op]
            if not (operand := step.args[place]).is_scalar and operand.op != "where":
                variables.setdefault(_origin(operand), (value,))
        for variable, values in variables.items():
            uses = [
                x for x in reading.sites if x.term is variable and x.parent and x.parent.term in own
            ]
            if not uses or all(x.op in _HARMLESS or x.is_scalar for x in own):
                continue
            name = next((k for k, x in uses[0].names.items() if x is variable), None)
            finite = [x for x in values if math.isfinite(value_of(branch, {variable: x}))]
            for harmless in map(make.number, finite[:1] or values):
                safe = make("where", test, *((variable, harmless)[:: 1 if taken else -1]))
                yield Edit(dict.fromkeys(uses, safe), {safe: f"safe_{name}" if name else "safe"})


def _origin(term: Term) -> Term:
    """The innermost array of which it is an elementwise function."""
    chain = [*sole_variables(term), term]
    return next((x for x in reversed(chain) if x.axis or x.op in ("opaque", "matmul")), chain[0])


def saturate(reading: Reading, site: Site) -> Iterator[Edit]:
    """Clip what goes into a polynomial inside tanh, far beyond where the tanh stops changing."""
    if site.term.op not in _SATURATED:
        return
    make, inner = reading.make, site.term.args[0]
    own = set(toposort([inner]))
    for variable in sole_variables(inner)[:1]:
        for limit in (10, 20, 30, 40):
            ends = (value_of(inner, {variable: side * limit}) for side in (-1, 1))
            if all(_SATURATED[site.term.op] < abs(end) < math.inf for end in ends):
                capped = make("clip", variable, make.number(-limit), make.number(limit))
                uses = [
                    x
                    for x in reading.sites
                    if x.term is variable and x.parent and x.parent.term in own
                ]
                yield Edit(dict.fromkeys(uses, capped), {capped: "capped"})
                break


def log_first(reading: Reading, site: Site) -> Iterator[Edit]:
    """`log(p[labels])` as `log(p)[labels]`, which lets other rules reach what made `p`."""
    if site.term.op == "log" and (array := _indexed(reading, site.term.args[0])):
        yield _with_index_of(site, site.term.args[0], array, reading.make("log", array.term))


def picked_logit(reading: Reading, site: Site) -> Iterator[Edit]:
    """`log(exp(s)[labels] / sum(exp(s)))` as `log_softmax(s)[labels]`, or by `logsumexp`."""
    for bound in matches(parse("log(p / sum(exp(a)))"), site.term, {}):
        if (array := _indexed(reading, bound["p"])) and array.term.op == "exp":
            logs = build("kept(log_softmax(a))", bound, reading.make, {})
            yield _with_index_of(site, bound["p"], array, logs)
            new = build("p - logsumexp(a)", bound, reading.make, {})
            edit = _with_index_of(site, new, array, logits := array.term.args[0])
            edit.names[logits] = "logits"
            yield edit


def norm_of_list(reading: Reading, site: Site) -> Iterator[Edit]:
    """The root of a sum of squares over a list of arrays, as a norm of their norms or of all."""
    make, whole = reading.make, AxisArguments()
    total = site.term.args[0]
    if (site.term.op, total.op) != ("sqrt", "sum"):
        return
    items = reading.first_site.get(total.args[0])
    if items and isinstance(items.tree, ast.GeneratorExp | ast.ListComp):
        body = reading.at[items.tree.elt]
        for bound in matches(parse("sum(square(a))"), body.term, {"axis": whole}):
            # The second keeps the gradient of an array whose own norm underflows.
            for name, join, each in [
                ("norms", "stack", make("norm", bound["a"], axis=whole)),
                ("flat", "concatenate", make("flatten", bound["a"])),
            ]:
                new = make("norm", joined := make(join, items.term), axis=whole)
                yield Edit({site: new}, {joined: name}, within={body: each})


def _indexed(reading: Reading, term: Term) -> Site | None:
    """The array from which a term picks elements."""
    picked = reading.first_site.get(term)
    if picked is None or term.op != "opaque" or not term.args:
        return None
    call = picked.tree.func if isinstance(picked.tree, ast.Call) else None
    if isinstance(picked.tree, ast.Subscript) or getattr(call, "attr", None) in _PICKS:
        return next((x for x in reading.sites if x.parent is picked), None)
    return None


def _with_index_of(site: Site, new: Term, array: Site, other: Term) -> Edit:
    """`new` at the site, with its elements picked from `other` in place of the array."""
    if array.statement is site.statement:
        return Edit({site: new}, within={array: other})
    return Edit({site: new, array: other})


PROCEDURES: dict[str, Callable[[Reading, Site], Iterator[Edit]]] = {
    "series near zero": near_zero,
    "double where": double_where,
    "saturate": saturate,
    "log before indexing": log_first,
    "log-softmax": picked_logit,
    "norm of a list": norm_of_list,
    "mask first": masks.mask_first,
    "finite shift": masks.finite_shift,
    "filling that fits": masks.filling_that_fits,
    "saturating cast": masks.saturating_cast,
    "Joseph's form": matrices.joseph_form,
    "distance by differences": matrices.pairwise_differences,
}
