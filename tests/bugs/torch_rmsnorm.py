"""Root-mean-square normalisation over the last axis."""

import torch


def bad(x, eps=1e-6):
    squares = x.pow(2)
    power = squares.mean(-1, keepdim=True)
    gain = torch.rsqrt(power + eps)
    return x * gain


def good(x, eps=1e-6):
    peak = x.abs().amax(-1, keepdim=True).clamp_min(eps**0.5)
    unit = x / peak
    power = unit.pow(2).mean(-1, keepdim=True)
    floor = (eps**0.5 / peak).pow(2)
    return unit * torch.rsqrt(power + floor)
