"""Losses that are single kernels. PyTorch builds the others from simpler operations."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.node import Node, along, apply
from stablab.tracing.torch.memory import detached
from stablab.tracing.torch.rules.common import Rule, fixed, fused, scaled

_NONE, _MEAN, _SUM = range(3)
_logaddexp = partial(apply, "logaddexp")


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


def _alignments(log_probs: Node, labels: Sequence[int], blank: int) -> Node:
    """The log of the total probability of the paths that spell `labels`."""
    states = [blank, *(state for label in labels for state in (label, blank))]
    reached: dict[int, Node] = {}
    for time in range(log_probs.shape[0]):
        before, reached = reached, {}
        for s, state in enumerate(states):
            skips = s > 1 and state != states[s - 2]
            paths = [before[r] for r in range(s - 1 - skips, s + 1) if r in before]
            if paths:
                reached[s] = reduce(_logaddexp, paths) + b.index(log_probs, (time, state))
            elif time == 0 and s < 2:
                reached[s] = b.index(log_probs, (0, state))
    ends = [path for s, path in reached.items() if s >= len(states) - 2]
    return reduce(_logaddexp, ends) if ends else b.number(-math.inf, log_probs)


def _sequence_loss(log_probs: Node, labels: Sequence[int], blank: int) -> Node:
    """PyTorch's gradient has the probabilities added, which a log-softmax in front takes out."""
    mass = b.total(b.exp(log_probs))
    return (mass - detached(mass)) - _alignments(log_probs, labels, blank)


def _ctc_loss(
    log_probs: Node,
    targets: Node,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str | int = _NONE,  # torch.ctc_loss's default; F.ctc_loss always passes it
    zero_infinity: bool = False,
) -> Node:
    if log_probs.ndim == 2:
        log_probs = b.expand_dims(log_probs, 1)
    labels = fixed(targets, "the target").astype(int)
    times, lengths = (
        fixed(x, "a length").astype(int).ravel() for x in (input_lengths, target_lengths)
    )
    rows = labels if labels.ndim == 2 else np.split(labels, np.cumsum(lengths))
    losses = b.stack(
        [
            _sequence_loss(b.index(log_probs, (slice(time), n)), list(rows[n][:length]), blank)
            for n, (time, length) in enumerate(zip(times, lengths, strict=True))
        ]
    )
    if zero_infinity:
        losses = b.where(apply("isinf", losses), 0, losses)
    kind = ["none", "mean", "sum"].index(reduction) if isinstance(reduction, str) else reduction
    return _reduced(losses / np.maximum(lengths, 1) if kind == _MEAN else losses, kind)


def _multilabel_margin(x: Node, target: Node, reduction: int) -> Node:
    listed = b.eq(along("cumsum", target < 0), 0) if target.ndim else target >= 0
    x, target, listed = (b.reshape(v, (*x.shape[:-1], -1)) for v in (x, target, listed))
    classes = x.shape[-1]
    names = b.eq(b.expand_dims(target, -1), np.arange(classes)) & b.expand_dims(listed, -1)
    counted = b.expand_dims(listed, -1) & ~f.any_of(names, -2, keepdims=True)
    gaps = b.expand_dims(b.gather(x, b.where(listed, target, 0), -1), -1) - b.expand_dims(x, -2)
    margins = b.where(counted, b.maximum(1 - gaps, 0), 0)
    return _reduced(b.total(margins, (-2, -1)) / classes, reduction)


RULES: dict[str, Rule] = fused(
    {
        "mse_loss": lambda x, target, reduction=_MEAN: _reduced(b.square(x - target), reduction),
        "soft_margin_loss": lambda x, target, reduction=_MEAN: _reduced(
            b.softplus(-target * x), reduction
        ),
        "multilabel_margin_loss_forward": _multilabel_margin,
        "huber_loss": _huber,
        "smooth_l1_loss": _smooth_l1,
        "binary_cross_entropy": _binary_cross_entropy,
        "binary_cross_entropy_with_logits": _with_logits,
        **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll),
    }
)

DEFINITIONS: dict[object, Rule] = dict.fromkeys([F.ctc_loss, torch.ctc_loss], _ctc_loss)
