"""The tanh form of the GELU activation."""

import math

import torch


def bad(x):
    cube = x.pow(3)
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * cube)
    gate = 1 + torch.tanh(inner)
    return 0.5 * x * gate


def good(x):
    capped = x.clamp(-30.0, 30.0)
    inner = math.sqrt(8 / math.pi) * (capped + 0.044715 * capped.pow(3))
    gate = torch.sigmoid(inner)
    return x * gate
