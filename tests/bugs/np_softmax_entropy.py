"""Shannon entropy of the softmax of a vector of logits."""

import numpy as np


def bad(logits):
    shifted = logits - np.max(logits)
    weights = np.exp(shifted)
    probs = weights / np.sum(weights)
    log_probs = np.log(probs)
    return -np.sum(probs * log_probs)


def good(logits):
    ordered = np.sort(logits)
    gaps = ordered[-1] - ordered[:-1]
    weights = np.exp(-gaps)
    rest = np.sum(weights)
    mean_gap = np.sum(weights * gaps) / (1 + rest)
    return np.log1p(rest) + mean_gap
