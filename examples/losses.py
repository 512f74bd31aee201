"""Functions as one first writes them, for the README and the tutorial."""

import numpy as np


def softplus(x):
    return np.log(1 + np.exp(x))


def variance(x):
    mean = np.mean(x)
    return np.mean(x * x) - mean * mean
