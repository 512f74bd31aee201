"""The results that depend on what a factorisation leaves free: signs, and bases of subspaces.

The truth encloses one valid choice. Other choices are emulated in float64, in which a change of
sign is exact, to see which elements they move. Nothing that is enclosed rests on this: it only
widens what counts as right.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from stablab.formats import FLOAT32, FLOAT64, Array, Format, convert
from stablab.graph import linalg_kernels
from stablab.graph.emulate import compute, emulate
from stablab.graph.node import Node, toposort
from stablab.graph.primitives import Trait
from stablab.truth.exact import Exact
from stablab.truth.ladder import Batch, batch_size

# Each vector has its own pattern of signs over the trials, so any one or two are told apart.
_TRIALS = 10
_EQUAL = 16  # eps of the largest eigenvalue or singular value: LAPACK cannot tell closer ones apart
_NOISE = 64 * FLOAT64.eps  # the share of its array's largest by which rounding moves an element
_STEEPEST = 1024  # slope of a smooth function, which a mix of close values' vectors moves a little

_Factors: TypeAlias = tuple[Array, ...]


def mark_choices(
    outputs: Sequence[Node], batch: Batch, found: Sequence[Exact], fmt: Format
) -> None:
    """Let an element have either sign, or any finite value, where the choices make it so."""
    eps = min(fmt.eps, FLOAT32.eps)  # no library factorises in less
    trials = _Trials(outputs, batch, _EQUAL * eps)
    first, others = emulate(outputs, batch), [trials.run(n) for n in range(_TRIALS)]
    share = _NOISE + _STEEPEST * trials.spread
    for exact, y, *moved in zip(found, first, *others, strict=True):
        y, changed = y.astype(float), np.array(moved, float)
        axes = tuple(range(1, y.ndim))
        largest = np.max(np.abs(y), axes, keepdims=True, initial=0, where=np.isfinite(y))
        with np.errstate(all="ignore"):
            noise = (largest.T * share).T
            is_moved = (np.abs(changed - y) > noise).any(axis=0)
            is_free = (np.abs(np.abs(changed) - np.abs(y)) > noise).any(axis=0)
        if is_free.any():
            exact.unlisted = is_free | (False if exact.unlisted is None else exact.unlisted)
        if is_moved.any():
            exact.either_sign = is_moved


class _Trials:
    """Emulates a graph with other choices than LAPACK's."""

    def __init__(self, outputs: Sequence[Node], batch: Batch, gap: float) -> None:
        self._outputs, self._batch, self._gap = outputs, batch, gap
        self._factors: dict[tuple[str, bytes], _Factors] = {}
        self._starts: dict[tuple[str, Node], int] = {}  # the number of each one's first vector
        self.spread = np.zeros(batch_size(batch))  # the widest gap between values taken as equal

    def run(self, trial: int) -> list[Array]:
        values: dict[Node, Array] = {}
        with np.errstate(all="ignore"):
            for node in toposort(self._outputs):
                args = [values[arg] for arg in node.args]
                if node.op == "input":
                    values[node] = self._batch[node.params["name"]]
                elif Trait.FREE in node.traits:
                    values[node] = self._factor(node, args[0], trial)
                else:
                    values[node] = convert(compute(node, args), node.dtype)
        return [np.broadcast_to(values[y], (len(self.spread), *y.shape)) for y in self._outputs]

    def _factor(self, node: Node, a: Array, trial: int) -> Array:
        a = np.broadcast_to(a, (len(a), *node.args[0].shape))
        used = sum(2 * max(x.shape[-2:]) for _, x in self._starts)
        start = self._starts.setdefault((node.op, node.args[0]), used)
        options = {k: x for k, x in node.params.items() if k != "output"}
        if (key := (f"{node.op}{options}{a.shape}", a.tobytes())) not in self._factors:
            self._factors[key] = getattr(linalg_kernels, node.op)(a, **options)
            gaps = _gaps(node.op, self._factors[key])
            closed = np.where(gaps <= self._gap, gaps, 0).reshape(len(a), -1)
            self.spread = np.maximum(self.spread, closed.max(axis=1, initial=0))
        return _another(node.op, self._factors[key], self._gap, trial, start)[node.params["output"]]


def _gaps(op: str, factors: _Factors) -> Array:
    """Between neighbouring values, over the largest; but in QR, between each and zero."""
    if op == "qr":
        largest = np.abs(factors[1]).max(axis=(-2, -1))[..., None]
        return np.abs(np.diagonal(factors[1], 0, -2, -1)) / largest
    values = factors[0] if op == "eigh" else _padded(factors[1], factors[1].shape[-1] + 1)
    return np.abs(np.diff(values)) / np.abs(values).max(axis=-1, keepdims=True)


def _another(op: str, factors: _Factors, gap: float, trial: int, start: int) -> _Factors:
    """The same factorisation with other signs, and other bases where values are within `gap`."""
    if op == "eigh":
        values, vectors = factors
        return values, vectors @ _turn(_clusters(values, gap), trial, start)
    if op == "qr":
        q, r = factors
        sizes = _padded(np.abs(np.diagonal(r, 0, -2, -1))[..., None, :], q.shape[-1])
        is_dependent = sizes <= gap * np.abs(r).max(axis=(-2, -1), keepdims=True)
        labels = np.where(np.cumsum(is_dependent, axis=-1), -1, np.arange(q.shape[-1]))
        turn = _turn(labels, trial, start)
        return q @ turn, turn.mT @ r
    left, values, right = factors
    labels = _clusters(_padded(values, left.shape[-1] + 1), gap)
    is_null, labels = labels[..., :-1] == labels[..., -1:], labels[..., :-1]
    count = values.shape[-1]
    shared = _turn(labels[..., :count], trial, start)
    # The left vectors of a zero value are not tied to the right ones.
    own = _turn(labels, trial, start + count)
    paired = np.zeros(own.shape)
    paired[..., :count, :count] = shared
    return left @ np.where(is_null, own, paired), values, right @ shared


def _padded(row: Array, length: int) -> Array:
    return np.concatenate([row, np.zeros((*row.shape[:-1], length - row.shape[-1]))], axis=-1)


def _clusters(values: Array, gap: float) -> Array:
    """Labels for a sorted row, equal for values that may be."""
    gaps = np.abs(np.diff(values, prepend=values[..., :1]))
    return np.cumsum(gaps > gap * np.abs(values).max(axis=-1, keepdims=True), axis=-1)


def _turn(labels: Array, trial: int, start: int) -> Array:
    """Orthogonal matrices that mix only columns with equal labels. `start` numbers the first."""
    size = labels.shape[-1]
    patterns = (start + np.arange(size)) * 619 % (2**_TRIALS - 1) + 1
    signs = 1.0 - 2 * (patterns >> trial & 1)
    within = labels == labels.mT
    turn = np.broadcast_to(np.diag(signs), within.shape).copy()
    if (mixed := within.sum(axis=(-2, -1)) > size).any():
        random = np.random.default_rng([trial, start]).standard_normal((size, size))
        np.fill_diagonal(random, signs)
        q, r = np.linalg.qr(random * within[mixed])
        turn[mixed] = q * np.sign(np.diagonal(r, 0, -2, -1))[..., None, :]
    return turn
