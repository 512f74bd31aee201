"""Losses that are single kernels. PyTorch builds the others from simpler operations."""

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.node import Node
from stablab.tracing.torch.rules.common import Rule, fused, scaled

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Node, reduction: int) -> Node:
    if reduction == _NONE:
        return losses
    return f.mean(losses) if reduction == _MEAN else b.total(losses)


def _huber(x: Node, target: Node, reduction: int = _MEAN, delta: float = 1) -> Node:
    gap = x - target
    linear = delta * (abs(gap) - b.number(delta, gap) / 2)
    return _reduced(b.where(abs(gap) < delta, b.square(gap) / 2, linear), reduction)


def _smooth_l1(x: Node, target: Node, reduction: int = _MEAN, beta: float = 1) -> Node:
    return (
        _huber(x, target, reduction, beta) / beta if beta else _reduced(abs(x - target), reduction)
    )


def _binary_cross_entropy(
    p: Node, target: Node, weight: Node | None = None, reduction: int = _MEAN
) -> Node:
    """PyTorch documents that each logarithm stops at −100."""
    floor = b.exp(b.number(-100, p))
    hit = b.where((p >= 0) & (p <= floor), -100, b.log(p))
    miss = b.where((p <= 1) & (1 - p <= floor), -100, b.log1p(-p))
    return _reduced(scaled((target - 1) * miss - target * hit, weight), reduction)


def _with_logits(
    x: Node,
    target: Node,
    weight: Node | None = None,
    pos_weight: Node | None = None,
    reduction: int = _MEAN,
) -> Node:
    losses = (1 - target) * b.softplus(x) + scaled(target, pos_weight) * b.softplus(-x)
    return _reduced(scaled(losses, weight), reduction)


def _nll(
    x: Node, target: Node, weight: Node | None, reduction: int, ignore_index: int
) -> tuple[Node, Node]:
    axis = min(1, x.ndim - 1)
    target = b.expand_dims(target, axis) if x.ndim > 1 else b.reshape(target, (1,))
    ignored = b.eq(target, ignore_index)
    labels = b.where(ignored, 0, target)
    losses, weights = -b.gather(x, labels, axis), b.number(1, x)
    if weight is not None:
        weights = b.reshape(b.gather(weight, b.reshape(labels, (-1,)), 0), labels.shape)
        losses = losses * weights
    losses, count = b.where(ignored, 0, losses), b.total(b.where(ignored, 0, weights))
    return b.total(losses) / count if reduction == _MEAN else _reduced(losses, reduction), count


RULES: dict[str, Rule] = fused(
    {
        "mse_loss": lambda x, target, reduction=_MEAN: _reduced(b.square(x - target), reduction),
        "soft_margin_loss": lambda x, target, reduction=_MEAN: _reduced(
            b.softplus(-target * x), reduction
        ),
        "huber_loss": _huber,
        "smooth_l1_loss": _smooth_l1,
        "binary_cross_entropy": _binary_cross_entropy,
        "binary_cross_entropy_with_logits": _with_logits,
        **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll),
    }
)
