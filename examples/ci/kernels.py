"""A team's kernels. `log_cosh` has a fault, which the baseline knows."""

import numpy as np


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def logsumexp(x):
    top = np.max(x)
    return top + np.log(np.sum(np.exp(x - top)))


def log_cosh(x):
    return np.log1p(2 * np.sinh(x / 2) ** 2)
