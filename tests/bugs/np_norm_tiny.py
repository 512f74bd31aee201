"""Euclidean length of a vector."""

import numpy as np


def bad(x):
    squares = x * x
    total = np.sum(squares)
    return np.sqrt(total)


def good(x):
    peak = np.max(np.abs(x))
    unit = x / np.where(peak > 0, peak, 1)
    total = np.sum(unit * unit)
    return peak * np.sqrt(total)
