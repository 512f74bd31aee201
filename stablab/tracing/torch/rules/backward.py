"""The kernels that autograd runs, when a function takes a gradient itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.gradients import AUTOGRAD, EXACT, differentiate
from stablab.graph.node import Node, apply, argument, constant, toposort
from stablab.tracing.torch.memory import detached
from stablab.tracing.torch.rules.common import Rule, fused, scaled
from stablab.tracing.torch.rules.indexing import RESAMPLINGS, adjoint


def _pulled_back(forward: Callable[..., Any], g: Node, *operands: Node | None) -> list[Any]:
    """The gradients of a forward rule's first result. An operand that is None has none."""
    stand_ins = [x and argument("", x.shape, x.dtype) for x in operands]
    result = forward(*stand_ins)
    result = result[0] if isinstance(result, tuple) else result
    real = {new: x for new, x in zip(stand_ins, operands, strict=True) if new and x}
    seed = argument("", result.shape, g.dtype)
    found = differentiate([result], [seed], [*real], EXACT)
    real[seed] = b.reshape(g, result.shape)
    for node in toposort(found, stop=real.__contains__):
        args = tuple(real[x] for x in node.args)
        real[node] = node if args == node.args else replace(node, args=args)
    gradients = (real[x] for x in found)
    return [x and next(gradients) for x in operands]


def _wanted(gradients: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [x for x, is_wanted in zip(gradients, mask, strict=True) if is_wanted]


def _only(taken: Node, g: Node) -> Node:
    return b.where(taken, g, b.nothing(g))


def _elu(g: Node, alpha: float, scale: float, inner: float, is_result: bool, x: Node) -> Node:
    below = x + b.number(alpha, x) * scale if is_result else b.exp(x * inner) * alpha * scale
    return b.where(x > 0, g * scale, g * inner * below)


def _embedding(rule: Rule, g: Node, index: Node, count: int, *options: Any) -> Any:
    table = constant(np.zeros((count, g.shape[-1])), g.dtype)
    return _pulled_back(lambda x: rule(x, index, *options), g, table)


def _standardised(x: Node, gain: Node, axes: b.Axes) -> Node:
    """(x − mean)·gain with its derivatives of every order, though the statistics came detached.

    The kernel is not told eps, which is what 1/gain² has beyond the variance.
    """
    variance = f.variance(x, axes, keepdims=True)
    change = variance - apply("detach", variance)
    return (x - f.mean(x, axes, keepdims=True)) * gain * apply("rsqrt", 1 + change * b.square(gain))


def _layer_norm(g: Node, x: Node, shape: Sequence[int], mean: Node, gain: Node, *rest: Any) -> Any:
    weight, bias, mask = rest

    def forward(x: Node, weight: Node | None, bias: Node | None) -> Node:
        unit = scaled(_standardised(x, detached(gain), range(-len(shape), 0)), weight)
        return unit + bias if bias else unit

    return _wanted(_pulled_back(forward, g, x, weight, bias), mask)


def _group_norm(g: Node, x: Node, mean: Node, gain: Node, weight: Node | None, *rest: Any) -> Any:
    batch, channels, _, groups, mask = rest
    held = detached(b.reshape(gain, (batch, groups, 1)))

    def forward(x: Node, weight: Node | None) -> Node:
        unit = _standardised(b.reshape(x, (batch, groups, -1)), held, -1)
        return scaled(b.reshape(unit, (batch, channels, -1)), weight and b.expand_dims(weight, 1))

    found = _pulled_back(forward, g, x, weight)
    return _wanted([*found, b.total(g, [0, *range(2, g.ndim)])], mask)


def rules_beside(forward: Mapping[str, Rule]) -> dict[str, Rule]:
    """The backward rules, given the forward ones."""

    def of(name: str, unused: int = 0) -> Rule:
        """For a kernel that takes the cotangent, the forward's arguments, and `unused` more."""

        def rule(g: Node, x: Node, *rest: Any) -> Any:
            return _pulled_back(lambda x: forward[name](x, *rest[: len(rest) - unused]), g, x)

        return rule

    def convolution(g: Node, x: Node, weight: Node, _: Any, *rest: Any) -> Any:
        *geometry, mask = rest
        found = _pulled_back(lambda *p: forward["convolution"](*p, None, *geometry), g, x, weight)
        return _wanted([*found, b.total(g, [0, *range(2, g.ndim)])], mask)

    def batch_norm(g: Node, x: Node, weight: Node | None, *rest: Any) -> Any:
        mean, variance, _, _, training, eps, mask = rest
        settings = None, mean, variance, training, None, eps
        found = _pulled_back(lambda *p: forward["native_batch_norm"](*p, *settings), g, x, weight)
        return _wanted([*found, b.total(g, [0, *range(2, g.ndim)])], mask)

    def resampled(name: str) -> Rule:
        move = getattr(torch.ops.aten, name)
        return lambda g, size, shape, *scales: adjoint(lambda a: move(a, size, *scales), g, shape)

    def padded(name: str) -> Rule:
        move = getattr(torch.ops.aten, name)
        return lambda g, x, widths: adjoint(lambda a: move(a, widths), g, x.shape)

    smooth = """silu mish softplus glu logit hardswish hardsigmoid softshrink hardshrink mse_loss
        smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy avg_pool2d avg_pool3d"""
    pads = [f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)]
    return {
        **{f"{name}_backward": padded(name) for name in pads},
        **{f"{name}_backward": resampled(name) for name in RESAMPLINGS},
        "threshold_backward": lambda g, x, threshold: _only(x > threshold, g),
        "hardtanh_backward": lambda g, x, low, high: _only((x > low) & (x < high), g),
        "leaky_relu_backward": lambda g, x, slope, _: b.where(x > 0, g, g * slope),
        "embedding_dense_backward": partial(_embedding, forward["embedding"]),
        **fused(
            {
                **{f"{name}_backward": of(name) for name in smooth.split()},
                **{f"{x}_backward": of(f"{x}_forward", 1) for x in ("log_sigmoid", "nll_loss")},
                "max_pool2d_with_indices_backward": of("max_pool2d_with_indices", 1),
                "gelu_backward": lambda g, x, approximate="none": of("gelu")(g, x, approximate),
                "tanh_backward": lambda g, y: AUTOGRAD["tanh"](g, y, None),
                "sigmoid_backward": lambda g, y: AUTOGRAD["sigmoid"](g, y, None),
                "elu_backward": _elu,
                "_prelu_kernel_backward": lambda g, x, weight: [
                    b.where(x > 0, g, g * weight),
                    _only(x <= 0, g * x),
                ],
                "_softmax_backward_data": lambda g, y, dim, _: y * (g - b.total(g * y, dim, True)),
                "_log_softmax_backward_data": lambda g, y, dim, _: (
                    g - b.exp(y) * b.total(g, dim, True)
                ),
                "native_layer_norm_backward": _layer_norm,
                "native_group_norm_backward": _group_norm,
                "native_batch_norm_backward": batch_norm,
                **{f"{x}_backward": of(f"{x}_forward", 1) for x in ("_cdist", "_pdist")},
                "convolution_backward": convolution,
            }
        ),
    }
