"""Normalisation, attention, convolution and pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.build import Axes
from stablab.graph.indexing import windows
from stablab.graph.linalg import transposed
from stablab.graph.node import BOOL, Node, along, apply, constant
from stablab.tracing.refusal import Unsupported
from stablab.tracing.torch.memory import detached
from stablab.tracing.torch.rules.common import Rule, fused, scaled


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    return scaled(x, weight) if bias is None else scaled(x, weight) + bias


def _standardised(x: Node, axes: Axes, eps: float) -> tuple[Node, Node, Node]:
    mean = f.mean(x, axes, keepdims=True)
    centred = x - mean
    gain = apply("rsqrt", f.mean(b.square(centred), axes, keepdims=True) + eps)
    return centred * gain, mean, gain


def _by_channel(x: Node, *values: Node | None) -> list[Any]:
    return [v and b.reshape(v, (v.size,) + (1,) * (x.ndim - 2)) for v in values]


def _layer_norm(
    x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, ...]:
    unit, *statistics = _standardised(x, range(-len(shape), 0), eps)
    return _affine(unit, weight, bias), *map(detached, statistics)


def _group_norm(x: Node, weight: Node | None, bias: Node | None, *sizes: Any) -> tuple[Node, ...]:
    batch, _, _, groups, eps = sizes
    unit, *statistics = _standardised(b.reshape(x, (batch, groups, -1)), -1, eps)
    return _affine(b.reshape(unit, x.shape), *_by_channel(x, weight, bias)), *statistics


def _batch_norm(x: Node, *arguments: Any) -> Node:
    weight, bias, mean, variance = _by_channel(x, *arguments[:4])
    training, _, eps = arguments[4:]
    if training:
        return _affine(_standardised(x, [0, *range(2, x.ndim)], eps)[0], weight, bias)
    return _affine((x - mean) * apply("rsqrt", variance + eps), weight, bias)


def _cosine_similarity(x1: Node, x2: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    shape = np.broadcast_shapes(x1.shape, x2.shape)
    p, q = (b.broadcast_to(b.widen(x), shape) for x in (x1, x2))
    p, q = (x / b.maximum(eps, f.norm(x, 2, dim, keepdims=True)) for x in (p, q))
    return b.total(p * q, dim)


def _softmax_of_allowed(scores: Node, allowed: Node, dim: int = -1) -> Node:
    """A lane that is masked throughout gives zeros."""
    some = f.any_of(b.broadcast_to(allowed, scores.shape), dim, keepdims=True)
    return b.where(some, along("softmax", b.where(some, scores, 0), dim), 0)


def _attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    if dropout_p:
        raise Unsupported("because its dropout is random")
    query, key, value = map(b.widen, (query, key, value))
    if enable_gqa:
        key, value = (
            b.rearrange(partial(np.repeat, repeats=query.shape[-3] // x.shape[-3], axis=-3), x)
            for x in (key, value)
        )
    scores = f.matmul(query, transposed(key))
    scores = scores / b.sqrt(b.number(query.shape[-1], query)) if scale is None else scores * scale
    if is_causal:
        scores = b.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -math.inf)
    if attn_mask is None:
        weights = along("softmax", scores)
    elif attn_mask.dtype == BOOL:
        weights = _softmax_of_allowed(b.where(attn_mask, scores, -math.inf), attn_mask)
    else:
        weights = _softmax_of_allowed(scores + attn_mask, attn_mask > -math.inf)
    return f.matmul(weights, value)


def _flash_attention(
    query: Node,
    key: Node,
    value: Node,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> Node:
    return _attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa=True)


def _windows(x: Node, fill: float, rank: int, *geometry: Sequence[int] | int) -> Node:
    """The last `rank` axes as windows: their positions, then one axis of their elements."""
    kernel, stride, padding, dilation = (np.broadcast_to(n, rank).tolist() for n in geometry)
    found = windows(x, fill, kernel, stride, [(n, n) for n in padding], [1] * rank, dilation)
    return b.as_lanes(found, range(-rank, 0))


def _convolution(x: Node, weight: Node, bias: Node | None, *geometry: Any) -> Node:
    stride, padding, dilation, is_transposed, _, groups = geometry
    if is_transposed:
        raise Unsupported("because there is no formula for a transposed convolution")
    patches = _windows(x, 0, x.ndim - 2, weight.shape[2:], stride, padding, dilation)
    per_group = weight.shape[1]
    result = f.einsum(
        "ngcpk,gock->ngop",
        b.reshape(patches, (x.shape[0], groups, per_group, -1, patches.shape[-1])),
        b.reshape(weight, (groups, -1, per_group, patches.shape[-1])),
    )
    return result if bias is None else result + b.reshape(bias, (groups, -1, 1))


def _pool_windows(
    x: Node, fill: float, rank: int, kernel: Any, stride: Any, *rest: Any, ceil_mode: bool
) -> Node:
    if ceil_mode:
        raise Unsupported("with ceil_mode")
    return _windows(x, fill, rank, kernel, stride or kernel, *rest)


def _avg_pool(
    rank: int,
    x: Node,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Node:
    def sums(of: Node, fill: float) -> Node:
        patches = _pool_windows(of, fill, rank, kernel, stride, padding, 1, ceil_mode=ceil_mode)
        return b.total(patches, -1)

    ones = constant(np.ones(x.shape[-rank:]), x.dtype)
    return sums(x, 0) / (divisor or sums(ones, count_include_pad))


def _max_pool(
    rank: int,
    x: Node,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Node:
    geometry = (kernel, stride, padding, dilation)
    return b.reduce("max", _pool_windows(x, -math.inf, rank, *geometry, ceil_mode=ceil_mode), -1)


RULES: dict[str, Rule] = fused(
    {
        "native_layer_norm": _layer_norm,
        "native_group_norm": _group_norm,
        **dict.fromkeys(["native_batch_norm", "cudnn_batch_norm"], _batch_norm),
        "_safe_softmax": lambda x, dim: _softmax_of_allowed(x, x > -math.inf, dim),
        "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
        "convolution": _convolution,
        **{f"avg_pool{n}d": partial(_avg_pool, n) for n in (2, 3)},
        **{f"max_pool{n}d_with_indices": partial(_max_pool, n) for n in (2, 3)},
    }
)

DEFINITIONS: dict[object, Rule] = {
    torch.cosine_similarity: _cosine_similarity,
    F.scaled_dot_product_attention: _attention,
}
