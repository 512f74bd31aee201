"""PyTorch's built-ins, with the signatures of the catalogue's ops."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Categorical


def exp(x: Tensor) -> Tensor:
    return torch.exp(x)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return torch.softmax(x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return torch.log_softmax(x, axis)


def logsumexp(x: Tensor, axis: int = -1) -> Tensor:
    return torch.logsumexp(x, axis)


def cross_entropy(
    logits: Tensor, labels: Tensor, reduction: str = "mean", axis: int = -1
) -> Tensor:
    classes_second = logits.movedim(axis, min(logits.ndim - 1, 1))
    return F.cross_entropy(classes_second, labels, reduction=reduction or "none")


def categorical_from_logits(logits: Tensor, axis: int = -1) -> tuple[Tensor, Tensor]:
    distribution = Categorical(logits=logits.movedim(axis, -1), validate_args=False)
    return distribution.logits.movedim(-1, axis), distribution.probs.movedim(-1, axis)


def categorical_from_probs(probs: Tensor, axis: int = -1) -> tuple[Tensor, Tensor]:
    distribution = Categorical(probs=probs.movedim(axis, -1), validate_args=False)
    return distribution.logits.movedim(-1, axis), distribution.probs.movedim(-1, axis)


def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


def softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


def log_sigmoid(x: Tensor) -> Tensor:
    return F.logsigmoid(x)


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    logits, targets = torch.broadcast_tensors(logits, targets)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def mse(x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(x, y)


def _scan(
    accumulate: Callable[..., Tensor],
    start: int,
    x: Tensor,
    axis: int,
    exclusive: bool,
    reverse: bool,
) -> Tensor:
    lanes = (x.flip(axis) if reverse else x).movedim(axis, -1)
    if exclusive:
        lanes = F.pad(lanes[..., :-1], (1, 0), value=start)
    result = accumulate(lanes, -1).movedim(-1, axis)
    return result.flip(axis) if reverse else result


def cumsum(x: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(torch.cumsum, 0, x, axis, exclusive, reverse)


def cumprod(x: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(torch.cumprod, 1, x, axis, exclusive, reverse)


def clip(x: Tensor, lo: float = -40, hi: float = 40) -> Tensor:
    return torch.clamp(x, lo, hi)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


def l2_normalize(x: Tensor, eps: float = 1e-12, axis: int = -1) -> Tensor:
    return F.normalize(x, dim=axis, eps=math.sqrt(eps))  # PyTorch floors the norm, not its square


def variance(x: Tensor, axis: int = -1) -> Tensor:
    return torch.var(x, axis, correction=0)


def layer_norm(x: Tensor, eps: float = 1e-5, axis: int = -1) -> Tensor:
    return F.layer_norm(x.movedim(axis, -1), [x.shape[axis]], eps=eps).movedim(-1, axis)


def rms_norm(x: Tensor, eps: float = 1e-6, axis: int = -1) -> Tensor:
    return F.rms_norm(x.movedim(axis, -1), [x.shape[axis]], eps=eps).movedim(-1, axis)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # It picks the fused kernel that models get only for four axes and one width.
    width = max(q.shape[-1], v.shape[-1])
    q4, k4, v4 = (
        F.pad(x, (0, width - x.shape[-1])).reshape(1, -1, x.shape[-2], width) for x in (q, k, v)
    )
    attended = F.scaled_dot_product_attention(q4, k4, v4, scale=q.shape[-1] ** -0.5)
    return attended.reshape(*q.shape[:-1], width)[..., : v.shape[-1]]


def squared_distance(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y).square()


def orthogonal(a: Tensor, gain: float = 1) -> Tensor:
    if a.shape[-2] < a.shape[-1]:
        return orthogonal(a.mT, gain).mT
    q, r = torch.linalg.qr(a)
    return gain * q * r.diagonal(0, -2, -1).sign()[..., None, :]
