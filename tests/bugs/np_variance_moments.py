"""Population variance of a vector."""

import numpy as np


def bad(x):
    mean = np.mean(x)
    mean_square = np.mean(x * x)
    return mean_square - mean * mean


def good(x):
    shifted = x - x[0]
    centered = shifted - np.mean(shifted)
    return np.mean(centered * centered)
