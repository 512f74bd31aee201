"""Enclosures of a positive definite matrix's power, and of its derivative, on any rung.

Jacobi's rotations give Vᵀ A V = D + E, with D diagonal and E small. Their angles are approximate,
and nothing rests on them: any tangent gives an orthogonal rotation, which is what is enclosed.

For f(x) = x^α, entry (i, j) of f(D + E) sums, over paths from i to j, a divided difference of f at
the path's entries of D, times its entries of E. For k steps that difference is at most P·ρᵏ, where
P is the largest f(dᵢ) and ρ = max(1, |α|) / min dᵢ. Let rᵢ be the sum of |E| along row i, F the
first divided differences, and q = ρ·Σrᵢ ≤ 1/2. Summing the rest of each series, entry by entry:

    f(D + E)               = f(D) + F∘E  ±  2·P·ρ²·rᵢ·rⱼ
    its derivative along H =        F∘H  ±  (Tᵢⱼ + Tⱼᵢ + 8·P·ρ·q²·Σ|H|)

Tᵢⱼ = Σₖ (mᵢ + mₖ + mⱼ)·|Eᵢₖ|·|Hₖⱼ| bounds the paths of two steps, where mᵢ ≥ |f″(dᵢ)|/2.
No gap between eigenvalues divides these bounds, so repeated ones are no special case.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from stablab.formats import Array
from stablab.truth.arithmetic import Arithmetic, failing, is_infinite, may_be_absent, trouble
from stablab.truth.enclosure import ABSENT, DOUBTFUL, REAL, UNDEFINED, Enclosure, choose
from stablab.truth.lanes import fold
from stablab.truth.rung import Parts, Rung


class _Reals:
    """Enclosed finite reals, with operators. A matrix is (rows, columns, points)."""

    def __init__(self, rung: Rung, parts: Parts) -> None:
        self.rung, self.parts = rung, parts

    def like(self, x: Any) -> "_Reals":
        if isinstance(x, _Reals):
            return x
        return _Reals(self.rung, self.rung.exact(np.atleast_1d(np.asarray(x, float))))

    def apply(self, op: str, *others: Any) -> "_Reals":
        operands = (self.like(x).parts for x in others)
        return _Reals(self.rung, self.rung.functions[op](self.parts, *operands))

    def __add__(self, other: Any) -> "_Reals":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "_Reals":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "_Reals":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "_Reals":
        return self.apply("div", other)

    def __abs__(self) -> "_Reals":
        return self.apply("abs")

    def __matmul__(self, other: "_Reals") -> "_Reals":
        return (self.transposed()[:, :, None] * other[:, None]).fold("add")

    def __getitem__(self, key: Any) -> "_Reals":
        return _Reals(self.rung, tuple(part[key] for part in self.parts))

    def __setitem__(self, key: Any, value: "_Reals") -> None:
        for part, new in zip(self.parts, value.parts, strict=True):
            part[key] = new

    def copy(self) -> "_Reals":
        return _Reals(self.rung, tuple(part.copy() for part in self.parts))

    def transposed(self) -> "_Reals":
        return _Reals(self.rung, tuple(part.swapaxes(0, 1) for part in self.parts))

    def fold(self, op: str) -> "_Reals":
        """Along the first axis, which goes."""
        function = self.rung.functions[op]
        folded = fold(lambda x, y: Enclosure(function(x.parts, y.parts)), Enclosure(self.parts))
        return _Reals(self.rung, folded.parts)[0]

    def exceeds(self, other: Any) -> Array:
        """Where that is certain."""
        below, equal, _ = self.rung.order(self.parts, self.like(other).parts)
        return ~(below | equal)

    def unless(self, mask: Array, other: Any) -> "_Reals":
        return _Reals(self.rung, choose(mask, self.like(other).parts, self.parts))

    def hull(self, other: "_Reals") -> "_Reals":
        return _Reals(self.rung, self.rung.hull(self.parts, other.parts))

    def centre(self) -> "_Reals":
        return _Reals(self.rung, self.rung.centre(self.parts))


def matrix_power(
    arithmetic: Arithmetic, matrix: Enclosure, *directions: Enclosure, exponent: float
) -> Enclosure:
    """Operands are (…, rows, columns, points). Derivatives beyond the first are left open."""
    shape = np.broadcast_shapes(*(x.shape for x in (matrix, *directions)))
    flat = [
        x.spread(shape[:-1], shape[-1]).map(
            lambda part: np.moveaxis(part, (-3, -2), (0, 1)).reshape(*shape[-3:-1], -1)
        )
        for x in (matrix, *directions)
    ]
    operands = [_Reals(arithmetic.rung, x.parts) for x in flat]
    a, *along = ((x + x.transposed()) * 0.5 for x in operands)
    value, status = _power(a, along[:1], exponent)
    if len(along) > 1:
        status = np.maximum(status, DOUBTFUL)
    for x in flat:
        if x.status is not None:
            own = np.where(is_infinite(x.status), UNDEFINED, trouble(x)).max(axis=(0, 1))
            status = np.where(own == DOUBTFUL, DOUBTFUL, np.maximum(status, own))
    absent = maybe = np.zeros(1, bool)
    for x in flat[1:]:
        if x.status is not None:
            absent = absent | (x.status == ABSENT).all(axis=(0, 1))
            maybe = maybe | may_be_absent(x).all(axis=(0, 1))
    result = failing(Enclosure(value.unless(absent, 0).parts), status, absent, maybe)
    return result.spread(flat[0].shape[:-1], flat[0].shape[-1]).map(
        lambda part: np.moveaxis(part.reshape(*shape[-3:-1], *shape[:-3], -1), (0, 1), (-3, -2))
    )


def _power(a: _Reals, along: Sequence[_Reals], exponent: float) -> tuple[_Reals, Array]:
    size = len(a.parts[0])
    diagonal, on_diagonal = np.diag_indices(size), np.eye(size, dtype=bool)[..., None]
    # A part that the whole diagonal has would cancel in every other entry, so it is set aside.
    least, most = (a[diagonal].fold(op) for op in ("minimum", "maximum"))
    common = (least * 2).exceeds(most) & least.centre().exceeds(0)
    shift = least.centre().unless(~common, 0)
    # A value keeps its first-order term. Leaving tiny entries to it keeps their own digits.
    a, v = _nearly_diagonal(a.unless(on_diagonal, a - shift), shift, 1 if along else 2 / 3)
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
    result = v @ (inner + rest.hull(rest.apply("neg"))) @ v.transposed()
    return result.unless(on_diagonal, result + aside), status


def _of(x: _Reals, exponent: float) -> _Reals:
    return (x.apply("log") * exponent).apply("exp")


def _divided_differences(d: _Reals, powers: _Reals, exponent: float) -> _Reals:
    """A quotient of enclosures would cancel where two entries are close, so it is taken at a ratio
    near theirs. It is monotonic in each entry and homogeneous in both, which bounds the change."""
    slopes = powers / d * exponent
    result = slopes[:, None].hull(slopes).copy()  # by the mean value theorem
    i, j = np.triu_indices(len(d.parts[0]), 1)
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


def _nearly_diagonal(a: _Reals, shift: _Reals, share: float) -> tuple[_Reals, _Reals]:
    """Vᵀ A V and V. Entries that are `share` of the bits below diagonal + shift are left."""
    size, _, count = a.parts[0].shape
    a, v = a.copy(), a.like(np.eye(size)[..., None].repeat(count, -1)).copy()
    fraction = a.like(-share * a.rung.bits * math.log(2)).apply("exp")
    for _ in range(8 + a.rung.bits.bit_length()):
        negligible, settled = abs(a[np.diag_indices(size)] + shift).fold("minimum") * fraction, True
        for p, q in combinations(range(size), 2):
            points = np.flatnonzero(abs(a[p, q]).exceeds(negligible))
            if not len(points):
                continue
            settled = False
            cos, sin = _rotation(a[q, q, points] - a[p, p, points], a[p, q, points])
            for x in (a, a.transposed(), v):
                first, second = x[:, p, points], x[:, q, points]
                x[:, p, points] = cos * first - sin * second
                x[:, q, points] = sin * first + cos * second
        if settled:
            break
    return a, v


def _rotation(gap: _Reals, entry: _Reals) -> tuple[_Reals, _Reals]:
    """The cosine and sine of an angle that nearly clears a nonzero entry."""
    cotangent = (gap / (entry + entry)).centre()
    size = gap.like(1) / (abs(cotangent) + (cotangent.apply("square") + 1).apply("sqrt"))
    tangent = size.unless(gap.like(0).exceeds(cotangent), size.apply("neg")).centre()
    cos = gap.like(1) / (tangent.apply("square") + 1).apply("sqrt")
    return cos, tangent * cos
