"""Log-determinant of a covariance matrix from its Cholesky diagonal."""

import numpy as np


def bad(diag):
    volume = np.prod(diag)
    return 2 * np.log(volume)


def good(diag):
    logs = np.log(diag)
    return 2 * np.sum(logs)
