"""The kinds of domain that an argument may have, such as `probability` or `rotation`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from stablab.formats import FLOAT32, Array, Format, Shape

_Draw: TypeAlias = Callable[[np.random.Generator, Shape], Array]


def _normal(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.standard_normal(shape)


def _log_normal(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.lognormal(0, 0.5, shape)


def _probabilities(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.uniform(0.02, 0.98, shape)


def _covariances(rng: np.random.Generator, shape: Shape) -> Array:
    samples = rng.standard_normal((*shape[:-1], 4 * shape[-1]))
    return samples @ samples.mT / samples.shape[-1]


@dataclass(frozen=True)
class Kind:
    """A set of arrays: bounds on each element, and perhaps a condition on the last `axes` axes.

    `project` moves a batch of finite arrays into the set, and leaves alone what is in it already.
    """

    bounds: tuple[float, float] = (-math.inf, math.inf)
    typical: _Draw = _normal  # before it is projected
    project: Callable[[Array, Format], Array] | None = None
    axes: int = 0
    integer: bool = False

    def fits(self, shape: Shape) -> bool:
        return len(shape) >= self.axes and (self.axes < 2 or shape[-1] == shape[-2])


def _scaled_to_one(x: Array, axes: int) -> tuple[Array, Array]:
    """Each row or matrix over its largest size, so that squares stay in range; and that size."""
    peak = np.abs(x).max(axis=tuple(range(-axes, 0)), keepdims=True)
    return x / np.where(peak > 0, peak, 1), peak


def _normalised(x: Array, order: int, instead_of_zero: Array, fmt: Format) -> Array:
    scaled, peak = _scaled_to_one(x, 1)
    scaled = np.where(peak > 0, scaled, instead_of_zero)
    norm = np.linalg.norm(scaled, order, axis=-1, keepdims=True)
    return np.where(np.abs(norm * np.minimum(peak, 2) - 1) <= fmt.eps / 2, x, scaled / norm)


def _simplex(x: Array, fmt: Format) -> Array:
    return _normalised(np.abs(x), 1, np.ones(x.shape[-1]), fmt)


def _unit(x: Array, fmt: Format) -> Array:
    return _normalised(x, 2, np.eye(1, x.shape[-1])[0], fmt)


def _one_hot(x: Array, fmt: Format) -> Array:
    return 1.0 * (np.abs(x).argmax(axis=-1, keepdims=True) == np.arange(x.shape[-1]))


def _sorted(x: Array, fmt: Format) -> Array:
    return np.sort(x, axis=-1)


def _symmetric(x: Array, fmt: Format) -> Array:
    larger = np.where(np.abs(x) >= np.abs(x.mT), x, x.mT)
    return np.triu(larger) + np.triu(larger, 1).mT


def _positive_definite(x: Array, fmt: Format) -> Array:
    """The eigenvalues made positive, and large enough to stay so when the elements are rounded."""
    symmetric, size = _symmetric(x, fmt), x.shape[-1]
    scaled, peak = _scaled_to_one(symmetric, 2)
    values, vectors = np.linalg.eigh(scaled)
    least = min(4 * size * max(fmt.eps, FLOAT32.eps), 0.25)  # which float64 code may cast to
    sizes = np.abs(values) / np.abs(values).max(axis=-1, keepdims=True).clip(1)
    moved = (vectors * np.maximum(sizes, 2 * least)[..., None, :]) @ vectors.mT
    scale = np.where(peak > 0, np.maximum(peak, fmt.smallest_normal / least), 1)
    is_inside = (values[..., :1, None] >= least) | (_least_correlation(symmetric, fmt) >= least)
    return np.where(is_inside & (peak == scale), symmetric, _symmetric(moved, fmt) * scale)


def _least_correlation(x: Array, fmt: Format) -> Array:
    """The least eigenvalue of each covariance's correlations, which no choice of units changes."""
    variances = np.diagonal(x, 0, -2, -1)[..., None]
    roots = np.sqrt(np.where(variances >= fmt.smallest_normal, variances, np.inf))
    with np.errstate(over="ignore", invalid="ignore"):  # inf / inf, beside a variance of zero
        correlations = np.nan_to_num(x / roots / roots.mT, nan=2).clip(-2, 2)
    return np.linalg.eigvalsh(correlations)[..., :1, None]


def _rotation(x: Array, fmt: Format) -> Array:
    """The nearest rotation; but a small matrix is taken as a step away from the identity."""
    identity, (scaled, peak) = np.eye(x.shape[-1]), _scaled_to_one(x, 2)
    left, _, right = np.linalg.svd(np.where(peak < 0.25, identity + x, scaled))
    left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
    nearest = (left @ right).clip(-1, 1)
    is_inside = np.abs(nearest - x).max(axis=(-2, -1), keepdims=True) <= fmt.eps / 2
    return np.where(is_inside, x, nearest)


KINDS = {
    "real": Kind(),
    "positive": Kind((0, math.inf), _log_normal),  # with zero, where many faults lie
    "probability": Kind((0, 1), _probabilities),
    "log-probability": Kind((-math.inf, 0), lambda rng, shape: np.log(_probabilities(rng, shape))),
    "simplex": Kind((0, 1), _probabilities, _simplex, axes=1),
    "one-hot": Kind((0, 1), _probabilities, _one_hot, axes=1),
    "sorted": Kind(project=_sorted, axes=1),
    "unit": Kind((-1, 1), project=_unit, axes=1),
    "rotation": Kind((-1, 1), project=_rotation, axes=2),
    "symmetric": Kind(project=_symmetric, axes=2),
    "spd": Kind(typical=_covariances, project=_positive_definite, axes=2),
    "complex": Kind(),  # its bounds, and any range, are those of each part
    "mask": Kind((0, 1), integer=True),
    "padding": Kind((0, 1), project=_sorted, axes=1, integer=True),  # zeros, and then ones
    "label": Kind((0, math.inf), integer=True),
    "integer": Kind(integer=True),
}
