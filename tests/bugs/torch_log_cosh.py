"""Elementwise log-cosh regression loss."""

import math

import torch


def bad(pred, target):
    residual = pred - target
    stretched = torch.cosh(residual)
    return torch.log(stretched)


def good(pred, target):
    size = (pred - target).abs()
    half_sinh = torch.sinh(size.clamp_max(4.0) / 2)
    near = torch.log1p(2 * half_sinh * half_sinh)
    far = size - math.log(2) + torch.log1p(torch.exp(-2 * size))
    return torch.where(size < 2, near, far)
