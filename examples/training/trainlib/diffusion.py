from __future__ import annotations

import torch
from torch import Tensor


def log_snr(betas: Tensor) -> Tensor:
    alphas_cumprod = torch.cumprod(1 - betas, dim=0)
    return torch.log(alphas_cumprod / (1 - alphas_cumprod))
