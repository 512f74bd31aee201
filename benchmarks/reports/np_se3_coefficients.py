"""Coefficients of the coupling block of SE(3)'s left Jacobian."""

import numpy as np

SMALL = 1e-14


def coefficients(theta):
    if theta < SMALL:
        return 1 / 6 + 0 * theta, -1 / 24 + 0 * theta
    sin, cos = np.sin(theta), np.cos(theta)
    first = (theta - sin) / theta**3
    second = (1 - theta**2 / 2 - cos) / theta**4
    return first, second
