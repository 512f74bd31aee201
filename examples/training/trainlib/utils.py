from __future__ import annotations

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    return (values * mask).sum(dim) / mask.sum(dim)


def l2_normalize(x: Tensor, *, eps: float = 1e-12) -> Tensor:
    return x / (x.pow(2).sum(-1, keepdim=True).sqrt() + eps)


def global_grad_norm(grads: list[Tensor]) -> Tensor:
    return torch.sqrt(sum((g * g).sum() for g in grads))
