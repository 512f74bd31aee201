"""Jacobi's rotations of a symmetric matrix, in enclosures.

Their angles are approximate, and nothing rests on them: any tangent gives an orthogonal rotation,
which is what is enclosed.
"""

import math
from collections.abc import Callable

import numpy as np

from stablab.formats import Array
from stablab.truth.reals import Reals


def last_bits(like: Reals, share: float) -> Reals:
    """The fraction of a number that lies beyond this share of the rung's bits."""
    return like.like(-share * like.rung.bits * math.log(2)).apply("exp")


def nearly_diagonal(
    a: Reals, v: Reals, matters: Callable[[Reals, Array], Array]
) -> tuple[Reals, Reals]:
    """Jᵀ A J and V J, for an orthogonal J.

    Given the matrices at some points, and those points, `matters` says which entries to clear.
    """
    size, _, count = a.parts[0].shape
    a, v = a.copy(), Reals(v.rung, tuple(np.broadcast_to(x, a.parts[0].shape) for x in v.parts))
    v, points = v.copy(), np.arange(count)
    above = ~np.tri(size, dtype=bool)[..., None]
    for _ in range(8 + a.rung.bits.bit_length()):
        wanted = matters(a[:, :, points], points) & above
        if not len(points := points[unsettled := wanted.any(axis=(0, 1))]):
            break
        wanted = wanted[:, :, unsettled]
        for first, second in _rounds(size):
            pair, own = np.nonzero(wanted[first, second])
            if not len(own):
                continue
            p, q, at = first[pair], second[pair], points[own]
            cos, sin = _rotation(a[q, q, at] - a[p, p, at], a[p, q, at])
            for x in (a, a.transposed(), v):
                left, right = x[:, p, at], x[:, q, at]
                x[:, p, at], x[:, q, at] = cos * left - sin * right, sin * left + cos * right
    return a, v


def _rounds(size: int) -> list[tuple[Array, Array]]:
    """Every pair once, in rounds of pairs that share no index and so can be rotated at once."""
    first, second = np.triu_indices(size, 1)
    rounds = (first + second) % size
    return [(first[rounds == n], second[rounds == n]) for n in range(size)]


def _rotation(gap: Reals, entry: Reals) -> tuple[Reals, Reals]:
    """The cosine and sine of an angle that nearly clears an entry; of no angle if it may be 0."""
    is_clear = ~abs(entry).exceeds(0)
    cotangent = (gap / (entry + entry).unless(is_clear, 1)).centre()
    size = gap.like(1) / (abs(cotangent) + (cotangent.apply("square") + 1).apply("sqrt"))
    tangent = size.unless(gap.like(0).exceeds(cotangent), -size).centre().unless(is_clear, 0)
    cos = gap.like(1) / (tangent.apply("square") + 1).apply("sqrt")
    return cos, tangent * cos
