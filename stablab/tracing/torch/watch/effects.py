"""How much of the outputs' error each layer causes, to first order.

A product's error d moves the outputs by J d. A backward pass from a normal direction v gives
g = Jᵀv at every product at once, and (g · d)² has the mean |J d|². Each row of d is taken as
independent of the others, which gives a sample for each row instead of one for each pass.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from stablab.tracing.calling import USER_EXCEPTIONS

_SAMPLES = 1024  # rows over all directions, for the product with the fewest
_FEWEST_DIRECTIONS, _MOST_DIRECTIONS = 2, 8


class ProductError(NamedTuple):
    layer: str
    error: Tensor
    axis: int  # of its channels


def squared_effects(
    outputs: Sequence[Tensor], errors: dict[int, ProductError], seed: int
) -> dict[str, float]:
    """The squared error that each layer causes in the outputs. Empty if gradients cannot tell.

    `errors` are keyed by the numbers of their products' autograd nodes. The graph is retained.
    """
    ends = [x for x in outputs if x.grad_fn is not None]
    nodes = [node for node in _nodes(ends) if node._sequence_nr() in errors]
    if not nodes:
        return {}
    products = [errors[node._sequence_nr()] for node in nodes]
    edges = [GradientEdge(node, 0) for node in nodes]
    rows = min(x.error.sum(x.axis).numel() for x in products)
    squares = dict.fromkeys((x.layer for x in errors.values()), 0.0)
    generator = torch.Generator().manual_seed(seed ^ 0xEFFEC7)
    count = min(max(_SAMPLES // rows, _FEWEST_DIRECTIONS), _MOST_DIRECTIONS)
    for _ in range(count):
        drawn = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in ends]
        try:
            gradients = torch.autograd.grad(
                ends, edges, drawn, retain_graph=True, allow_unused=True
            )
        except USER_EXCEPTIONS:
            return {}
        for (layer, error, axis), gradient in zip(products, gradients, strict=True):
            if gradient is None:
                continue
            if gradient.shape != error.shape:  # it was written into part of another tensor
                return {}
            squares[layer] += float((gradient * error).sum(axis).norm(dtype=torch.float64)) ** 2
    return {name: x / count for name, x in squares.items()}


def shares_of(effects: dict[str, float], layers: int, measured: float) -> dict[str, float]:
    """If some of the `layers` have no gradient, what the others leave of the error is theirs."""
    total = sum(effects.values())
    if not (0 < total < math.inf and measured < math.inf):
        return {}
    total = total if len(effects) == layers else max(total, measured)
    return {name: x / total for name, x in effects.items()}


def _nodes(ends: Sequence[Tensor]) -> Iterator[Any]:
    """The autograd nodes that lead to these tensors."""
    seen, waiting = set[Any](), [x.grad_fn for x in ends]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node
