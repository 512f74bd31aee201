"""The power of a positive definite matrix, as a primitive.

`matrix_power(a)` is a^exponent, on the last two axes. With further operands it is the derivative
at `a` along each of them in turn. Only each operand's symmetric part counts.
"""

import numpy as np

from stablab.formats import Array


def matrix_power(*operands: Array, exponent: float) -> Array:
    """A matrix's power in float64; NaN where it is not positive definite."""
    a, *directions = np.broadcast_arrays(*((x + x.swapaxes(-1, -2)) / 2 for x in operands))
    finite = np.all([np.isfinite(x) for x in (a, *directions)], axis=(0, -1, -2))
    values, vectors = np.linalg.eigh(np.where(finite[..., None, None], a, 0))
    values = np.where(values > 0, values, np.nan)[..., None, :]
    result = vectors * values**exponent @ vectors.swapaxes(-1, -2)
    if directions:
        for place in map(tuple, np.argwhere(np.isfinite(values).all(axis=(-1, -2)))):
            result[place] = _derivative(a[place], [x[place] for x in directions], exponent)
    return result


def _derivative(a: Array, directions: list[Array], exponent: float) -> Array:
    """The power of [[a, h], [0, a]] holds the derivative along h in its corner, and this nests."""
    import scipy.linalg

    size = len(a)
    for h in directions:
        a = np.block([[a, np.kron(np.eye(len(a) // size), h)], [np.zeros_like(a), a]])
    return scipy.linalg.fractional_matrix_power(a, exponent)[:size, -size:].real
