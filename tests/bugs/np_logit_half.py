"""Log-odds of a probability."""

import numpy as np


def bad(p):
    complement = 1 - p
    odds = p / complement
    return np.log(odds)


def good(p):
    low = np.log(p) - np.log1p(-p)
    centered = 2 * np.maximum(p, 0.25) - 1
    high = 2 * np.arctanh(centered)
    return np.where(p < 0.25, low, high)
