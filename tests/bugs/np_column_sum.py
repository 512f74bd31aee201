"""Total of each column of a table."""

import numpy as np


def bad(x):
    return np.sum(x, axis=0)


def good(x):
    while len(x) > 1:
        half = len(x) // 2
        pairs = x[:half] + x[half : 2 * half]
        x = np.concatenate([pairs, x[2 * half :]])
    return x[0]
