"""Cosine table of a rotary position embedding."""

import math

import torch


def bad(positions, inv_freq):
    phase = torch.outer(positions, inv_freq)
    return torch.cos(phase)


def good(positions, inv_freq):
    bits = 1 - round(math.log2(torch.finfo(positions.dtype).eps))
    splitter = 2.0 ** ((bits + 1) // 2) + 1
    p_wide = positions * splitter
    p_high = p_wide - (p_wide - positions)
    p_low = positions - p_high
    f_wide = inv_freq * splitter
    f_high = f_wide - (f_wide - inv_freq)
    f_low = inv_freq - f_high
    phase = torch.outer(positions, inv_freq)
    rest = torch.outer(p_high, f_high) - phase
    rest = rest + torch.outer(p_high, f_low)
    rest = rest + torch.outer(p_low, f_high)
    rest = rest + torch.outer(p_low, f_low)
    return torch.cos(phase) * torch.cos(rest) - torch.sin(phase) * torch.sin(rest)
