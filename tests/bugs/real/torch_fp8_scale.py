"""Per-tensor float8 round trip with a scale taken from the largest magnitude."""

import torch

TOP = torch.finfo(torch.float8_e4m3fn).max


def _round_trip(x, scale):
    stored = (x * scale).clamp(-TOP, TOP).to(torch.float8_e4m3fn)
    return stored.to(x.dtype) / scale


def bad(x):
    peak = x.detach().abs().max().float()
    scale = TOP / peak.clamp(min=1e-12)
    return _round_trip(x, scale.to(x.dtype))


def good(x):
    peak = x.detach().abs().max().float()
    scale = (TOP / peak.clamp(min=1e-12)).clamp(max=torch.finfo(x.dtype).max)
    return _round_trip(x, scale.to(x.dtype))
