from __future__ import annotations

import math

import torch
from torch import Tensor

from .utils import l2_normalize, masked_mean


def dpo_loss(
    policy_chosen_logps: Tensor,
    policy_rejected_logps: Tensor,
    ref_chosen_logps: Tensor,
    ref_rejected_logps: Tensor,
    *,
    beta: float = 0.1,
) -> Tensor:
    logits = (policy_chosen_logps - policy_rejected_logps) - (ref_chosen_logps - ref_rejected_logps)
    return -torch.log(torch.sigmoid(beta * logits)).mean()


def info_nce(q: Tensor, k: Tensor, *, temperature: float = 0.07) -> Tensor:
    q, k = l2_normalize(q), l2_normalize(k)
    sim = torch.exp(q @ k.T / temperature)
    return -torch.log(sim.diagonal() / sim.sum(dim=1)).mean()


def label_smoothing_ce(
    logits: Tensor, labels: Tensor, smoothing: float = 0.1, ignore_index: int = -100
) -> Tensor:
    """logits: [B, V] float, labels: [B] int64"""
    logp = torch.log(torch.softmax(logits, dim=-1))
    mask = labels != ignore_index
    nll = -logp.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    smooth = -logp.mean(dim=-1)
    return masked_mean((1 - smoothing) * nll + smoothing * smooth, mask)


def z_loss(logits: Tensor, coef: float = 1e-4) -> Tensor:
    return coef * torch.logsumexp(logits, dim=-1).pow(2).mean()


def grpo_kl(logp: Tensor, ref_logp: Tensor, mask: Tensor) -> Tensor:
    d = ref_logp - logp
    return masked_mean(torch.exp(d) - d - 1, mask)


def gaussian_nll(x: Tensor, mean: Tensor, cov: Tensor) -> Tensor:
    L = torch.linalg.cholesky(cov.float())
    z = torch.linalg.solve_triangular(L, (x - mean).float().unsqueeze(-1), upper=False)
    logdet = 2 * torch.log(torch.diagonal(L).prod())
    return (0.5 * (z.pow(2).sum() + logdet + x.shape[-1] * math.log(2 * math.pi))).to(x.dtype)
