"""Textbook forms, which a gate must pass."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class WideRMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-6):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        h = x.float()
        return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)).to(
            x.dtype
        )


def info_nce(q: Tensor, k: Tensor, *, temperature: float = 0.07) -> Tensor:
    q, k = F.normalize(q.float(), dim=-1), F.normalize(k.float(), dim=-1)
    return F.cross_entropy(q @ k.T / temperature, torch.arange(len(q)))


def preference_loss(chosen_logps: Tensor, rejected_logps: Tensor, *, beta: float = 0.1) -> Tensor:
    return -F.logsigmoid(beta * (chosen_logps.float() - rejected_logps.float())).mean()


def token_loss(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    return torch.where(mask.bool(), losses, 0).sum() / mask.sum().clamp(min=1)
