"""A positive definite matrix's power by Jacobi's rotations, in pairs of float64."""

from itertools import combinations

import numpy as np

from stablab.formats import Array
from stablab.ops.doubled import Doubled

_MAX_SWEEPS = 16
# Entries this small beside the diagonal are left. A value keeps two terms of a series in them.
_LEFT_IN_VALUE, _LEFT_IN_GRADIENT = 2.0**-53, 2.0**-80
# Relative gaps between eigenvalues below which a divided difference is not taken as a quotient.
_CLOSE_FOR_SERIES, _CLOSE_FOR_AVERAGE = 2.0**-20, 2.0**-28


def _symmetric(x: Array) -> Doubled:
    return (Doubled(x) + np.swapaxes(x, -1, -2)).scaled(-1)


def _nearly_diagonal(a: Doubled, shift: Doubled, negligible: float) -> tuple[Doubled, Doubled]:
    """Vᵀ a V and V, where the matrix that counts is a + shift·I."""
    size = a.high.shape[-1]
    v = Doubled(np.broadcast_to(np.eye(size), a.high.shape).copy())
    for _ in range(_MAX_SWEEPS):
        floor = negligible * np.abs((_diagonal(a) + shift).high).min(axis=(-1, -2))
        settled = True
        for p, q in combinations(range(size), 2):
            if not (active := np.abs(a.high[..., p, q]) > floor).any():
                continue
            settled = False
            entry, gap = a.high[..., p, q], (a[..., q, q] - a[..., p, p]).high / 2
            reach = np.where(active, gap + np.copysign(np.hypot(gap, entry), gap), np.inf)
            tangent = Doubled((entry / reach)[..., None])
            cos = 1 / (tangent * tangent + 1).sqrt()
            for x in (a, a.transposed(), v):
                first, second = x[..., p], x[..., q]
                x[..., p], x[..., q] = (
                    cos * (first - tangent * second),
                    cos * (second + tangent * first),
                )
            # Rounding leaves the two sides slightly apart, and no rotation would clear that.
            a = (a + a.transposed()).scaled(-1)
        if settled:
            break
    return a, v


class _Spectrum:
    """The eigenvalues and their powers as columns, and the divided differences between them.

    The least diagonal entry is set aside first, so that rounding is small beside the gaps too.
    """

    def __init__(self, g: Array, alpha: float, eps: float, negligible: float) -> None:
        self.identity = np.eye(g.shape[-1])
        least = np.diagonal(g, 0, -2, -1).min(axis=-1)[..., None, None]
        shift = Doubled(least) + eps
        self.rotated, self.basis = _nearly_diagonal(
            _symmetric(g) - least * self.identity, shift, negligible
        )
        above = _diagonal(self.rotated)
        self.values, self.gaps = above + shift, above - above.transposed()
        self.powers = (self.values.log() * alpha).exp()
        growth, series = -self.gaps / self.values, Doubled(1)
        for n in (3, 2, 1):
            series = series * growth * (Doubled(alpha) - n) / (n + 1) + 1
        close = np.abs(growth.high) <= _CLOSE_FOR_SERIES
        quotients = (self.powers - self.powers.transposed()) / Doubled.where(close, 1, self.gaps)
        self.differences = Doubled.where(
            close, self.powers / self.values * alpha * series, quotients
        )


def _diagonal(a: Doubled) -> Doubled:
    places = np.arange(a.high.shape[-1])
    return a[..., places, places][..., None]


def _second_order(spectrum: _Spectrum, alpha: float) -> Array:
    """What reaches entry (i, j) through a third index k. It may be all that a tiny entry gets."""
    values, differences = spectrum.values.high, spectrum.differences
    rest = spectrum.rotated.high * (1 - spectrum.identity)
    apart = np.abs(spectrum.gaps.high) > _CLOSE_FOR_AVERAGE * values
    gaps = np.where(apart, spectrum.gaps.high, 1)
    bends = spectrum.powers.high / values**2 * alpha * (alpha - 1) / 2
    ik, kj, ij = np.s_[..., None], np.s_[..., None, :, :], np.s_[..., None, :]
    second = np.select(
        [apart[ij], apart[ik]],
        [
            (differences[ik] - differences[kj]).high / gaps[ij],
            (differences[ij] - differences[kj]).high / gaps[ik],
        ],
        (bends[ik] + bends[kj] + bends.swapaxes(-1, -2)[ij]) / 3,
    )
    return np.sum(second * rest[ik] * rest[kj], -2)


def jacobi_power(g: Array, alpha: float, eps: float) -> Array:
    """The least power is kept out of the rotation, where it would only leave rounding behind."""
    spectrum = _Spectrum(g, alpha, eps, _LEFT_IN_VALUE)
    v, differences = spectrum.basis, spectrum.differences
    least = np.argmin(spectrum.powers.high, -2, keepdims=True)
    pick = Doubled(np.arange(g.shape[-1])[:, None] == least)
    excess = (differences * spectrum.gaps) @ pick
    inner = Doubled.where(spectrum.identity == 1, excess, differences * spectrum.rotated)
    common = (spectrum.powers.transposed() @ pick) * spectrum.identity
    return (v @ (inner + _second_order(spectrum, alpha)) @ v.transposed() + common).high


def jacobi_power_gradient(cotangent: Array, g: Array, alpha: float, eps: float) -> Array:
    """Daleckii and Krein's formula, which has no gap to divide by where eigenvalues meet."""
    spectrum = _Spectrum(g, alpha, eps, _LEFT_IN_GRADIENT)
    v = spectrum.basis
    weights = v.transposed() @ _symmetric(cotangent) @ v
    return (v @ (spectrum.differences * weights) @ v.transposed()).high
