"""Rows divided by the larger of their length and eps."""

import torch


def bad(x, eps=1e-12):
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    floored = length.clamp_min(eps)
    return x / floored


def good(x, eps=1e-12):
    peak = x.abs().amax(-1, keepdim=True)
    peak = torch.where(peak > 0, peak, 1.0)
    unit = x / peak
    length = torch.linalg.vector_norm(unit, dim=-1, keepdim=True).clamp_min(1.0)
    floor = torch.full_like(peak, eps) / peak
    return unit / torch.maximum(length, floor)
