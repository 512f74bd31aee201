"""Approximate triangular inverses that bring a matrix near the identity.

Elimination widens enclosures by a factor at each step, but hardly at all near the identity. These
matrices are plain floats, and nothing rests on them but their shape and their nonzero diagonals.
"""

from functools import partial

import numpy as np

from stablab.formats import Array
from stablab.graph import linalg_kernels
from stablab.truth.arithmetic import Arithmetic
from stablab.truth.enclosure import Enclosure
from stablab.truth.reals import Reals, on_matrices
from stablab.truth.rung import Rung


def preconditioners(arithmetic: Arithmetic, matrix: Enclosure, symmetric: bool) -> Enclosure:
    """X above Y, where X·A·Y is near the identity and Y is upper triangular.

    If `symmetric`, Y is Xᵀ and has a positive diagonal. Otherwise X has a determinant of 1.
    """
    return on_matrices(partial(_of_stack, arithmetic.rung, symmetric), arithmetic, [matrix])


def _of_stack(rung: Rung, symmetric: bool, matrix: Enclosure) -> Enclosure:
    a = np.nan_to_num(np.moveaxis(Reals(rung, matrix.parts).roughly(), -1, 0), posinf=0, neginf=0)
    left, right = (_by_cholesky if symmetric else _by_lu)(a)
    both, identity = np.concatenate([left, right], axis=1), np.eye(a.shape[-1])
    usable = np.isfinite(both).all(axis=(1, 2)) & np.diagonal(right, 0, 1, 2).all(axis=1)
    both = np.where(usable[:, None, None], both, np.concatenate([identity, identity]))
    return Enclosure(rung.exact(np.moveaxis(both, 0, -1)))


def _inverse_of_lower(x: Array) -> Array:
    return np.tril(linalg_kernels.solve(x, np.broadcast_to(np.eye(x.shape[-1]), x.shape), "lower"))


def _by_cholesky(a: Array) -> tuple[Array, Array]:
    left = _inverse_of_lower(linalg_kernels.cholesky(a))
    return left, left.mT


def _by_lu(a: Array) -> tuple[Array, Array]:
    import scipy.linalg

    order, lower, upper = scipy.linalg.lu(a, check_finite=False)
    identity = np.eye(a.shape[-1])
    left = (np.tril(_inverse_of_lower(lower), -1) + identity) @ order.mT
    right = _inverse_of_lower((upper + identity * (upper == 0)).mT).mT
    signs = np.linalg.det(order)[:, None]  # exactly ±1
    left[:, 0] *= signs
    right[..., 0] *= signs
    return left, right
