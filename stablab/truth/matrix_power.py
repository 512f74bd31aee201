"""Enclosures of a positive definite matrix's power, and of its derivative, on any rung.

Jacobi's rotations give Vᵀ A V = D + E, with D diagonal and E small.

For f(x) = x^α, entry (i, j) of f(D + E) sums, over paths from i to j, a divided difference of f at
the path's entries of D, times its entries of E. For k steps that difference is at most P·ρᵏ, where
P is the largest f(dᵢ) and ρ = max(1, |α|) / min dᵢ. Let rᵢ be the sum of |E| along row i, F the
first divided differences, and q = ρ·Σrᵢ ≤ 1/2. Summing the rest of each series, entry by entry:

    f(D + E)               = f(D) + F∘E  ±  2·P·ρ²·rᵢ·rⱼ
    its derivative along H =        F∘H  ±  (Tᵢⱼ + Tⱼᵢ + 8·P·ρ·q²·Σ|H|)

Tᵢⱼ = Σₖ (mᵢ + mₖ + mⱼ)·|Eᵢₖ|·|Hₖⱼ| bounds the paths of two steps, where mᵢ ≥ |f″(dᵢ)|/2.
No gap between eigenvalues divides these bounds, so repeated ones are no special case.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from stablab.formats import Array
from stablab.truth.arithmetic import Arithmetic, failing, may_be_absent
from stablab.truth.enclosure import ABSENT, DOUBTFUL, REAL, UNDEFINED, Enclosure
from stablab.truth.jacobi import last_bits, nearly_diagonal
from stablab.truth.reals import Reals, inherited, on_matrices
from stablab.truth.rung import Rung


def matrix_power(
    arithmetic: Arithmetic, matrix: Enclosure, *directions: Enclosure, exponent: float
) -> Enclosure:
    """Operands are (…, rows, columns, points). Derivatives beyond the first are left open."""
    function = partial(_enclosed, arithmetic.rung, exponent)
    return on_matrices(function, arithmetic, [matrix, *directions])


def _enclosed(rung: Rung, exponent: float, *flat: Enclosure) -> Enclosure:
    operands = [Reals(rung, x.parts) for x in flat]
    a, *along = ((x + x.transposed()) * 0.5 for x in operands)
    value, status = _power(a, along[:1], exponent)
    if len(along) > 1:
        status = np.maximum(status, DOUBTFUL)
    absent = maybe = np.zeros(1, bool)
    for x in flat[1:]:
        if x.status is not None:
            absent = absent | (x.status == ABSENT).all(axis=(0, 1))
            maybe = maybe | may_be_absent(x).all(axis=(0, 1))
    return failing(
        Enclosure(value.unless(absent, 0).parts), inherited(status, *flat), absent, maybe
    )


def _power(a: Reals, along: Sequence[Reals], exponent: float) -> tuple[Reals, Array]:
    size = len(a)
    diagonal, on_diagonal = np.diag_indices(size), np.eye(size, dtype=bool)[..., None]
    # A part that the whole diagonal has would cancel in every other entry, so it is set aside.
    least, most = (a[diagonal].fold(op) for op in ("minimum", "maximum"))
    common = (least * 2).exceeds(most) & least.centre().exceeds(0)
    shift = least.centre().unless(~common, 0)
    # A value keeps its first-order term. Leaving tiny entries to it keeps their own digits.
    negligible = last_bits(a, 1 if along else 2 / 3)

    def matters(x: Reals, points: Array) -> Array:
        return abs(x).exceeds(abs(x[diagonal] + shift[points]).fold("minimum") * negligible)

    a, v = nearly_diagonal(a.unless(on_diagonal, a - shift), a.like(on_diagonal), matters)
    d, e = a[diagonal] + shift, a.unless(on_diagonal, 0)
    positive, indefinite = d.exceeds(0).all(axis=0), ~d.rung.order(d.parts, d.like(0).parts)[2]
    d = d.unless(np.asarray(~positive), 1)
    powers, steepness = _of(d, exponent), d.like(max(1, abs(exponent))) / d
    slopes = _divided_differences(d, powers, exponent)
    largest, rho = powers.fold("maximum"), steepness.fold("maximum")
    reach = abs(e).fold("add") * rho
    q = reach.fold("add")
    if along:
        h, m = v.transposed() @ along[0] @ v, powers * steepness * steepness
        two_steps = (m[:, None] + m) * (abs(e) @ abs(h)) + (abs(e) * m) @ abs(h)
        longer = largest * rho * q * q * abs(h).fold("add").fold("add") * 8
        inner, rest, aside = slopes * h, two_steps + two_steps.transposed() + longer, d.like(0)
    else:
        base = shift.unless(~common, 1)
        growth, aside = a[diagonal] / base, _of(base, exponent)
        common = common & growth.exceeds(-1).all(axis=0)
        excess = (growth.unless(~common, 0).apply("log1p") * exponent).apply("expm1") * aside
        inner = (slopes * e).unless(on_diagonal, powers.unless(common, excess)[None])
        rest, aside = (largest * reach * 2)[:, None] * reach, aside.unless(~common, 0)
    bounded = positive & q.like(0.5).exceeds(q)
    status = np.where(indefinite.any(axis=0), UNDEFINED, np.where(bounded, REAL, DOUBTFUL))
    result = v @ inner.give_or_take(rest) @ v.transposed()
    return result.unless(on_diagonal, result + aside), status


def _of(x: Reals, exponent: float) -> Reals:
    return (x.apply("log") * exponent).apply("exp")


def _divided_differences(d: Reals, powers: Reals, exponent: float) -> Reals:
    """A quotient of enclosures would cancel where two entries are close, so it is taken at a ratio
    near theirs. It is monotonic in each entry and homogeneous in both, which bounds the change."""
    slopes = powers / d * exponent
    result = slopes[:, None].hull(slopes).copy()  # by the mean value theorem
    i, j = np.triu_indices(len(d), 1)
    if not len(i):
        return result
    least = d[i].apply("minimum", d[j])
    ratio = d[i].apply("maximum", d[j]) / least
    growth = (ratio - 1).centre()
    tied = ~growth.exceeds(0)
    growth = growth.unless(tied, 1)
    logs = growth.apply("log1p")
    drift = (ratio.apply("log") - logs).hull(d.like(0))
    scale = ((least.apply("log") + drift) * (d.like(exponent) - 1)).apply("exp")
    pairs = (logs * exponent).apply("expm1") / growth * scale
    result[i, j] = result[j, i] = pairs.unless(tied, result[i, j])
    return result
