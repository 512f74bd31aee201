"""SciPy's built-ins, with the signatures of the catalogue's ops."""

import numpy as np
import scipy

from stablab.formats import Array


def softmax(x: Array, axis: int = -1) -> Array:
    return scipy.special.softmax(x, axis)


def log_softmax(x: Array, axis: int = -1) -> Array:
    return scipy.special.log_softmax(x, axis)


def logsumexp(x: Array, axis: int = -1) -> Array:
    return scipy.special.logsumexp(x, axis)


def sigmoid(x: Array) -> Array:
    return scipy.special.expit(x)


def softplus(x: Array) -> Array:
    return scipy.special.softplus(x)


def log_sigmoid(x: Array) -> Array:
    return scipy.special.log_expit(x)


def squared_distance(x: Array, y: Array) -> Array:
    return scipy.spatial.distance.cdist(x, y, "sqeuclidean")


def orthogonal(a: Array, gain: float = 1) -> Array:
    if a.shape[-2] < a.shape[-1]:
        return orthogonal(a.mT, gain).mT
    q, r = scipy.linalg.qr(a, mode="economic")
    return gain * q * np.sign(np.diagonal(r, 0, -2, -1))[..., None, :]


def matrix_power(g: Array, alpha: float = -0.25, eps: float = 1e-4) -> Array:
    shifted = (g + g.mT) / 2 + eps * np.eye(g.shape[-1], dtype=g.dtype)
    # It turns complex where rounding makes an eigenvalue negative.
    return np.real(scipy.linalg.fractional_matrix_power(shifted, alpha))
