"""Each has a guard that unguarded.py drops."""

import numpy as np


def entropy(x):
    p = np.maximum(x, 0)
    return p * np.log(np.where(p > 0, p, 1))


def acos(x):
    return np.arccos(np.clip(x, -1, 1))


def root(x):
    return np.sqrt(np.maximum(x, 0))


def sinc(x):
    return np.where(x == 0, 1, np.sin(x) / np.where(x == 0, 1, x))


def softplus(x):
    return np.logaddexp(x, 0)
