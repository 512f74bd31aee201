from __future__ import annotations

import math

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch import Tensor


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-6):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim))

    def _norm(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x: Tensor) -> Tensor:
        return self._norm(x) * self.weight


class SoftCap(nn.Module):
    def __init__(self, cap: float = 30.0):
        super().__init__()
        self.cap = cap

    def forward(self, x: Tensor) -> Tensor:
        e = torch.exp(2 * x / self.cap)
        return self.cap * (e - 1) / (e + 1)


def apply_rope(x: Tensor, positions: Tensor, base: float = 10000.0) -> Tensor:
    """x: [T, D], positions: [T] int64"""
    d = x.shape[-1]
    inv_freq = 1.0 / base ** (torch.arange(0, d, 2, dtype=x.dtype) / d)
    ang = positions.to(x.dtype)[:, None] * inv_freq[None, :]
    cos, sin = ang.cos(), ang.sin()
    x1, x2 = x[..., : d // 2], x[..., d // 2 :]
    return torch.cat([x1 * cos - x2 * sin, x1 * sin + x2 * cos], dim=-1)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    if mask is not None:
        scores = scores.masked_fill(~mask, -1e9)
    return torch.softmax(scores, dim=-1) @ v


def flash_attention(q: Tensor, k: Tensor, v: Tensor, *, block: int = 4) -> Tensor:
    scale = 1 / math.sqrt(q.shape[-1])
    m = q.new_full((q.shape[0], 1), float("-inf"))
    total = q.new_zeros((q.shape[0], 1))
    acc = torch.zeros_like(q)
    for j in range(0, k.shape[0], block):
        s = (q * scale) @ k[j : j + block].T
        m_new = torch.maximum(m, s.amax(-1, keepdim=True))
        p = torch.exp(s - m_new)
        alpha = torch.exp(m - m_new)
        total = total * alpha + p.sum(-1, keepdim=True)
        acc = acc * alpha + p @ v[j : j + block]
        m = m_new
    return acc / total


def ssm_scan(u: Tensor, dt: Tensor, A_log: Tensor) -> Tensor:
    """Parallel form of h_t = exp(dt_t A) h_{t-1} + dt_t u_t."""
    dt = F.softplus(dt)
    decay = torch.cumsum(-torch.exp(A_log) * dt, dim=-1)
    return torch.exp(decay) * torch.cumsum(dt * u * torch.exp(-decay), dim=-1)
