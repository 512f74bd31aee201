"""Enclosures of the matrix exponential, on any rung: a Taylor series of A/2ˢ, squared s times.

With θ = Σ|A|/2ˢ ≤ 1, the terms after the m-th add up to at most 2·θᵐ⁺¹/(m + 1)! in any entry.
"""

import math
from functools import partial
from itertools import count

import numpy as np

from stablab.graph.linalg import LARGEST_EXPONENT
from stablab.truth.arithmetic import Arithmetic
from stablab.truth.enclosure import DOUBTFUL, REAL, Enclosure, with_status
from stablab.truth.reals import Reals, inherited, on_matrices
from stablab.truth.rung import Rung


def expm(arithmetic: Arithmetic, matrix: Enclosure) -> Enclosure:
    return on_matrices(partial(_enclosed, arithmetic.rung), arithmetic, [matrix])


def _enclosed(rung: Rung, matrix: Enclosure) -> Enclosure:
    a = Reals(rung, matrix.parts)
    size, identity = len(a), np.eye(len(a))[..., None]
    norm = abs(a).fold("add").fold("add")
    feasible = norm.at_most(4 * size**2 * LARGEST_EXPONENT)
    a, norm = a.unless(~feasible, 0), norm.unless(~feasible, 0)
    spare = math.isqrt(rung.bits) // 2  # more squarings, for fewer terms
    squarings = np.maximum(np.frexp(norm.roughly())[1] + spare, 0)
    a, norm = a * 0.5**squarings, norm * 0.5**squarings
    terms = next(m for m in count(1) if m * spare + math.lgamma(m + 1) / math.log(2) > rung.bits)
    total, rest = a.like(identity), norm * 2
    for n in range(terms, 0, -1):
        total, rest = a @ total / n + identity, rest * norm / (n + 1)
    # An entry that no path leads to stays exactly zero.
    paths = np.moveaxis(~abs(a).at_most(0), -1, 0)
    for _ in range(size.bit_length()):
        paths = paths | paths @ paths
    total = total.give_or_take(rest[None, None].unless(~np.moveaxis(paths, 0, -1), 0)).copy()
    for done in range(squarings.max(initial=0)):
        some = total[:, :, points := np.flatnonzero(squarings > done)]
        total[:, :, points] = some @ some
    status = np.where(feasible & norm.at_most(1), REAL, DOUBTFUL)
    return with_status(total.parts, inherited(status, matrix))
