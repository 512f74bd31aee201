"""Enclosures of a symmetric matrix's eigenvalues and eigenvectors, by verification, on any rung.

An enclosed orthogonal Q gives Qᵀ A Q = D + E, with D diagonal and rising, and E small. Entries of D
that are not clearly apart form a cluster. Let W keep a matrix's entries within clusters. The
columns of I + X span the invariant subspaces if X is zero within clusters, and elsewhere

    Xⱼᵢ·(dᵢ − dⱼ) = (F − X·W(F))ⱼᵢ,  where F = E + E·X.

If the right side maps |X| ≤ B into itself, there is such an X (Brouwer). A cluster's eigenvalues
are then those of its block of D + W(F), which lie in Gershgorin's discs.

A cluster's columns are eigenvectors only if it is one repeated eigenvalue. Fingerprints tell that.
Then they are one basis among many, as any eigenvector's sign is one of two.
"""

from functools import partial

import numpy as np

from stablab.formats import Array
from stablab.truth import fingerprints
from stablab.truth.arithmetic import Arithmetic
from stablab.truth.enclosure import DOUBTFUL, REAL, Enclosure, with_status
from stablab.truth.fingerprints import Fingerprinted
from stablab.truth.jacobi import last_bits, nearly_diagonal
from stablab.truth.reals import Reals, inherited, on_matrices
from stablab.truth.rung import Rung

_APART = 16  # times the entry of E between two entries of D
_ATTEMPTS = 4
_GRADED = 2.0**-45  # columns further apart in size lose their own digits in LAPACK


def eigh(arithmetic: Arithmetic, matrix: Enclosure, gram: bool) -> Enclosure:
    """A row of eigenvalues above the eigenvectors: of the matrix A, or with `gram` of AᵀA."""
    found = on_matrices(partial(_enclosed, arithmetic.rung, gram), arithmetic, [matrix])
    _, may_be_zero, may_be_above = arithmetic.order(found.at(np.s_[..., 0, :, :]), arithmetic.zero)
    arithmetic.note_undecided(may_be_zero & may_be_above)
    return found


def _enclosed(rung: Rung, gram: bool, matrix: Enclosure) -> Enclosure:
    a, has_prints = Reals(rung, matrix.parts), False
    if isinstance(rung, Fingerprinted):  # no rotation keeps a fingerprint, so they are set aside
        a, has_prints = Reals(rung.inner, matrix.parts[:-1]), True
    s, q = _sorted(*_nearly_diagonal(a, gram))
    size = len(s)
    d, e = s[np.diag_indices(size)], abs(s).unless(_on_diagonal(size), 0)
    cluster = _clusters(d, e)
    within = cluster[:, None] == cluster
    bound, radii, verified = _subspaces(d, e, within)
    low, high = (
        end[:, None].unless(~within, end[None]).fold(op)
        for end, op in ((d - radii, "minimum"), (d + radii, "maximum"))
    )
    verified &= (low[1:].exceeds(high[:-1]) | (cluster[1:] == cluster[:-1])).all(axis=0)
    values = low.hull(high).apply("maximum", 0) if gram else low.hull(high)
    is_one_value = (within.sum(axis=0) == 1) | high.at_most(low)
    if has_prints:
        prints = fingerprints.gram(matrix.parts[-1]) if gram else matrix.parts[-1]
        nullity, distinct = fingerprints.spectrum(prints)
        is_zero = ~abs(values).exceeds(0) & (within.sum(axis=0) == nullity)
        is_one_value |= is_zero | (distinct == cluster[-1] + 1)
        values = values.unless(is_zero, 0)
    vectors = _vectors(q, bound, within)
    parts = [np.concatenate([x[None], y]) for x, y in zip(values.parts, vectors.parts, strict=True)]
    if has_prints:
        names = np.where(is_one_value, cluster, size + np.arange(size)[:, None])
        parts.append(fingerprints.of_eigenpairs(prints, names, abs(values).at_most(0)))
    known = verified & (is_one_value | (np.arange(size + 1) == 0)[:, None, None])
    return with_status(tuple(parts), inherited(np.where(known, REAL, DOUBTFUL), matrix))


def _on_diagonal(size: int) -> Array:
    return np.eye(size, dtype=bool)[..., None]


def _nearly_diagonal(a: Reals, gram: bool) -> tuple[Reals, Reals]:
    """Qᵀ A Q, or (A Q)ᵀ A Q, and Q."""
    size = a.parts[0].shape[1]
    q = a.like(_on_diagonal(size).repeat(a.parts[0].shape[-1], -1))
    if a.rung.bits < 128:  # with more, the rotations take as long after LAPACK's as without
        q = _orthogonal(a.like(_rough_vectors(a, gram)))
    product = a @ q
    s = (product if gram else q).transposed() @ product
    if a.rung.bits <= 53:
        return s, q
    negligible = last_bits(a, 0.9)

    def matters(x: Reals, _: Array) -> Array:
        d = x[np.diag_indices(size)]
        roots = abs(d).apply("sqrt")
        beside = (roots[:, None] * roots).apply("minimum", abs(d[:, None] - d))
        return abs(x).exceeds(beside * negligible)

    return nearly_diagonal(s, q, matters)


def _rough_vectors(a: Reals, gram: bool) -> Array:
    """LAPACK's eigenvectors; or the identity, where rotations alone do better."""
    x = np.nan_to_num(np.moveaxis(a.roughly(), -1, 0))
    x = x / np.abs(x).max(axis=(1, 2), keepdims=True).clip(1e-300)
    vectors = np.linalg.svd(x)[2].mT if gram else np.linalg.eigh(x)[1]
    peaks = np.abs(x).max(axis=1)
    is_graded = ((peaks > 0) & (peaks < _GRADED)).any(axis=1) & (a.rung.bits > 53)
    return np.moveaxis(np.where(is_graded[:, None, None], np.eye(x.shape[-1]), vectors), 0, -1)


def _orthogonal(v: Reals) -> Reals:
    """V·(I + Δ)^(−1/2), where VᵀV = I + Δ. For ‖Δ‖ ≤ 1/2 that is V·(I − Δ/2) within 2·‖Δ‖²."""
    excess = v.transposed() @ v - _on_diagonal(len(v))
    rest = excess.apply("square").fold("add").fold("add") * 2
    q = (v - v @ excess * 0.5).give_or_take(rest)
    return q.unless(~rest.at_most(0.5), _on_diagonal(len(v)))


def _sorted(s: Reals, q: Reals) -> tuple[Reals, Reals]:
    """With a rising diagonal, and with signs that seldom change between nearby matrices."""
    size, _, count = s.parts[0].shape
    order, points = np.argsort(s.rung.keys(s[np.diag_indices(size)].parts), 0), np.arange(count)
    q = q[:, order, points]
    generic = np.random.default_rng(0).uniform(1, 2, (size, 1, 1))
    is_flipped = (q.roughly() * generic).sum(axis=0) < 0  # only |E| is used, which stays
    return s[order[:, None], order, points], q.unless(is_flipped, -q)


def _clusters(d: Reals, e: Reals) -> Array:
    """Each entry's cluster, numbered from 0 upwards."""
    size = len(d)
    linked = ~(d - d[:, None]).exceeds(e * _APART)
    splits = [~linked[:k, k:].any(axis=(0, 1)) for k in range(1, size)]
    return np.cumsum([np.zeros(linked.shape[-1], bool), *splits], axis=0)


def _subspaces(d: Reals, e: Reals, within: Array) -> tuple[Reals, Reals, Array]:
    """B, the radii of the discs, and whether B is verified."""
    gaps = abs(d[:, None] - d).unless(within, 1)
    image = (e / gaps).unless(within, 0)
    for _ in range(_ATTEMPTS):
        bound = (image * 8).centre()
        f = e + e @ bound
        inside = f.unless(~within, 0)
        image = ((f + bound @ inside) / gaps).unless(within, 0)
        if (verified := image.at_most(bound).all(axis=(0, 1))).all():
            break
    return bound, inside.transposed().fold("add"), np.asarray(verified)


def _vectors(q: Reals, bound: Reals, within: Array) -> Reals:
    """Q·(I + X)·(I + N), where N makes each cluster's columns orthonormal, and ‖N‖ ≤ ‖X‖²/2."""
    second = bound.apply("square").fold("add").fold("add")
    rows = bound.transposed().fold("add")[:, None]
    change = bound + (rows + within) * second
    return q.give_or_take(abs(q) @ change)
