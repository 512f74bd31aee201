"""Float64 sums of many terms that survive any ordinary cancellation."""

import numpy as np

from stablab.formats import Array
from stablab.truth.double_double.error_free import two_product, two_sum


def _distilled(terms: Array) -> Array:
    """Terms with the same exact sum: the rounding errors of a pairwise sum, then that sum."""
    errors = []
    while (half := terms.shape[-1] // 2) > 0:
        total, error = two_sum(terms[..., :half], terms[..., half : 2 * half])
        errors.append(error)
        terms = np.concatenate([total, terms[..., 2 * half :]], -1)
    return np.concatenate([*errors, terms], -1)


def sum_in_two(terms: Array) -> tuple[Array, Array]:
    """The sum along the last axis, and what its rounding left out."""
    terms = _distilled(_distilled(terms))
    return two_sum(terms[..., -1], np.sum(terms[..., :-1], -1))


def accurate_sum(terms: Array) -> Array:
    """Along the last axis, as if in three times the precision."""
    return sum_in_two(terms)[0]


def product_terms(x: Array, y: Array) -> Array:
    """Terms along the last axis whose exact sum is x·y. Factors must be below 1e300."""
    return np.concatenate(two_product(x, y), -1)
