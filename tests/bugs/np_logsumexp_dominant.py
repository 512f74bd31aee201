"""Logarithm of the sum of the exponentials of a vector."""

import numpy as np


def bad(x):
    top = np.max(x)
    weights = np.exp(x - top)
    total = np.sum(weights)
    return top + np.log(total)


def good(x):
    ordered = np.sort(x)
    top = ordered[-1]
    weights = np.exp(ordered[:-1] - top)
    rest = np.sum(weights)
    return top + np.log1p(rest)
