"""Positive feature map: exp(x) up to zero and x + 1 above it."""

import torch


def bad(x):
    below = torch.exp(x)
    above = x + 1
    return torch.where(x > 0, above, below)


def good(x):
    capped = torch.where(x > 0, 0.0, x)
    below = torch.exp(capped)
    above = x + 1
    return torch.where(x > 0, above, below)
