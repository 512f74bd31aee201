"""NumPy's built-ins, with the signatures of the catalogue's ops."""

import numpy as np

from stablab.formats import Array
from stablab.ops.scans import scan


def exp(x: Array) -> Array:
    return np.exp(x)


def logsumexp(x: Array, axis: int = -1) -> Array:
    return np.logaddexp.reduce(x, axis)


def softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def cumsum(x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    return scan(np.cumsum, 0, x, axis, exclusive, reverse)


def cumprod(x: Array, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    return scan(np.cumprod, 1, x, axis, exclusive, reverse)


def clip(x: Array, lo: float = -40, hi: float = 40) -> Array:
    return np.clip(x, lo, hi)


def variance(x: Array, axis: int = -1) -> Array:
    return np.var(x, axis)


def orthogonal(a: Array, gain: float = 1) -> Array:
    if a.shape[-2] < a.shape[-1]:
        return orthogonal(a.mT, gain).mT
    q, r = np.linalg.qr(a)
    return gain * q * np.sign(np.diagonal(r, 0, -2, -1))[..., None, :]
