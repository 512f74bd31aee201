from __future__ import annotations

import torch
from torch import Tensor


@torch.no_grad()
def adam_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: int,
    *,
    lr: float = 3e-4,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> None:
    b1, b2 = betas
    exp_avg.mul_(b1).add_(grad, alpha=1 - b1)
    exp_avg_sq.mul_(b2).addcmul_(grad, grad, value=1 - b2)
    denom = (exp_avg_sq / (1 - b2**step)).sqrt().add_(eps)
    param.addcdiv_(exp_avg, denom, value=-lr / (1 - b1**step))


def ema_update(ema: Tensor, param: Tensor, decay: float = 0.9999) -> Tensor:
    return decay * ema + (1 - decay) * param
