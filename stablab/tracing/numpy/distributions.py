"""The distribution functions of `scipy.special`, by the incomplete gamma and beta functions."""

import math
from functools import partial

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.node import Node, apply
from stablab.tracing import conventions
from stablab.tracing.numpy.dispatch import handles
from stablab.tracing.numpy.elementwise import Formula, ufunc_handler, wide

_lower, _upper = partial(apply, "gammainc"), partial(apply, "gammaincc")
_betainc = partial(apply, "betainc")


def _share(part: Node, rest: Node) -> Node:
    """part / (part + rest), in a form whose enclosure stays within 0 to 1."""
    none = b.eq(part, 0)
    return b.where(none, 0, 1 / (1 + rest / b.where(none, 1, part)))


def _student(df: Node, t: Node) -> Node:
    tail = _betainc(df / 2, 0.5, 1 / (1 + b.square(t) / df)) / 2
    return b.where(b.eq(df, math.inf), f.ndtr(t), b.where(t < 0, tail, 1 - tail))


def _fisher(top: Node, bottom: Node, x: Node) -> Node:
    return conventions.only_where(x >= 0, _betainc(top / 2, bottom / 2, _share(top * x, bottom)))


def _fisher_tail(top: Node, bottom: Node, x: Node) -> Node:
    return conventions.only_where(x >= 0, _betainc(bottom / 2, top / 2, _share(bottom, top * x)))


def _counted(formula: Formula) -> Formula:
    """A function of a count, which may not be negative."""
    return lambda k, *others: conventions.only_where(k >= 0, formula(k, *others))


def _binomial(k: Node, n: Node, p: Node, tail: bool = False) -> Node:
    left = b.where(k < n, n - k, 1)
    inside = _betainc(k + 1, left, p) if tail else _betainc(left, k + 1, 1 - p)
    is_valid = (k >= 0) & (k <= n) & (p >= 0) & (p <= 1)
    return conventions.only_where(is_valid, b.where(k < n, inside, float(not tail)))


def _beta_density(x: Node, p: Node, q: Node) -> Node:
    return b.exp(f.xlogy(p - 1, x) + f.xlogy(q - 1, -x, "log1p") - f.betaln(p, q))


def _binomial_mass(k: Node, n: Node, p: Node) -> Node:
    return conventions.only_where((k >= 0) & (k <= n), _beta_density(p, k + 1, n - k + 1) / (n + 1))


_PUBLIC: dict[str, Formula] = {
    "betaincc": lambda p, q, x: _betainc(q, p, 1 - x),
    "stdtr": _student,
    "chdtr": lambda df, x: _lower(df / 2, x / 2),
    "chdtrc": lambda df, x: _upper(df / 2, x / 2),
    "gdtr": lambda rate, shape, x: _lower(shape, rate * x),
    "gdtrc": lambda rate, shape, x: _upper(shape, rate * x),
    "fdtr": _fisher,
    "fdtrc": _fisher_tail,
    "pdtr": _counted(lambda k, mean: _upper(b.floor(k) + 1, mean)),
    "pdtrc": _counted(lambda k, mean: _lower(b.floor(k) + 1, mean)),
    "bdtr": lambda k, n, p: _binomial(b.floor(k), b.floor(n), p),
    "bdtrc": lambda k, n, p: _binomial(b.floor(k), b.floor(n), p, tail=True),
}
# `scipy.stats` calls these, which belong to no public module.
_PRIVATE: dict[str, Formula] = {
    "_beta_pdf": _beta_density,
    "_binom_pmf": _binomial_mass,
    "_binom_cdf": _binomial,
    "_binom_sf": partial(_binomial, tail=True),
    "_nbinom_pmf": _counted(lambda k, n, p: _beta_density(p, n, k + 1) * p / (n + k)),
    "_nbinom_cdf": _counted(lambda k, n, p: _betainc(n, k + 1, p)),
    "_nbinom_sf": _counted(lambda k, n, p: _betainc(k + 1, n, 1 - p)),
}

for _prefix, _formulas in (("scipy.special.", _PUBLIC), ("", _PRIVATE)):
    for _name, _formula in _formulas.items():
        handles(_name, _prefix)(ufunc_handler(wide(_formula)))
