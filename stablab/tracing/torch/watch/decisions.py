"""Operations whose result jumps with their operands, and whether a different result is a near tie.

A comparison, an `argmax` or a cast to an integer can come out differently in float64 for two
reasons. The data may lie next to the boundary by chance. That is a near tie: it happens in every
format, and either side is right. Or the format may have lost what tells the outcomes apart, as
when bfloat16 counts beyond 256. That is a fault.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from stablab.tracing.torch.watch.shadows import FORMAT_OF, SHORTEST_ROW, is_float, sizes

_ROUNDINGS = ("ceil", "floor", "frac", "round", "trunc")
_DIVISIONS = ("floor_divide", "fmod", "remainder")
# Operations whose floating-point result jumps, each with the place of the deciding operand.
DECIDED_BY = {
    **dict.fromkeys([*_ROUNDINGS, *_DIVISIONS, "heaviside", "sgn", "sign"], 0),
    **dict.fromkeys(["hardshrink", "threshold"], 0),
    **dict.fromkeys(["hardshrink_backward", "hardsigmoid_backward", "hardswish_backward"], 1),
    **dict.fromkeys(["hardtanh_backward", "leaky_relu_backward", "softshrink_backward"], 1),
    **dict.fromkeys(["_prelu_kernel_backward", "elu_backward", "threshold_backward"], 1),
}
_ORDERINGS = ("argmax", "argmin", "kthvalue", "max", "median", "min", "sort", "topk")
_BY_CHANCE = 0.25  # the largest share of a step that an error may be, or of results that may differ
_FEW = 3  # so many results may differ, whatever their share


@dataclass(frozen=True)
class Decision:
    """One such operation of the low-precision run."""

    operands: list[torch.Tensor]  # those that decide
    masked: list[torch.Tensor | None]  # where each of them holds a mask constant
    results: list[torch.Tensor]  # the discrete ones
    from_data: bool  # whether an operand depends on an input, a parameter or a random draw


def deciding_operands(
    operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    given = [args[DECIDED_BY[operation]]] if operation in DECIDED_BY else (args, kwargs)
    return list(filter(is_float, tree_leaves(given)))


def discrete_results(returned: Any) -> list[torch.Tensor]:
    """Integers, booleans and 8-bit floats. A Python boolean is wrapped in a tensor."""
    found = [torch.tensor(x) if isinstance(x, bool) else x for x in tree_leaves(returned)]
    tensors = [x for x in found if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    return [x for x in tensors if not (x.dtype in FORMAT_OF or x.is_complex() or x.is_nested)]


def step_of(operation: str, args: Sequence[Any], results: Sequence[torch.Tensor]) -> float | None:
    """The distance between the jumps of an operation that rounds to a grid."""
    if operation in _DIVISIONS:
        return float(torch.as_tensor(args[1]).abs().min())
    is_cast = operation in ("_to_copy", "copy") and results[0].dtype != torch.bool
    return (
        1.0 if operation in _ROUNDINGS or (is_cast and not results[0].is_floating_point()) else None
    )


def typical_gap(operation: str, named: Mapping[str, Any], values: torch.Tensor) -> float | None:
    """The mean range within a row, for an operation that orders each of several rows."""
    dim = named.get("dim", -1 if operation in ("kthvalue", "sort", "topk") else None)
    if operation not in _ORDERINGS or dim is None or not values.ndim:
        return None
    low, high = torch.aminmax(values, dim=dim)
    return float((high - low).mean()) if low.numel() >= SHORTEST_ROW else None


def are_too_many(differing: int, total: int) -> bool:
    """Whether more comparisons differ than chance explains."""
    return differing > max(_FEW, _BY_CHANCE * total)


def is_near_tie(
    decision: Decision, operands: Sequence[torch.Tensor], step: float | None, tolerance: float
) -> bool:
    """Whether the real operands are close enough to the reference's `operands` for a near tie.

    Close is within `tolerance` of the operands' range, and within a quarter of `step`. Constants
    differ alike on every input, so they are excused only where the model holds them in float32.
    """
    narrow = any(FORMAT_OF[x.dtype].is_narrow for x in decision.operands)
    if narrow and not decision.from_data:
        return False
    error, values = 0.0, []
    for real, own, masked in zip(decision.operands, operands, decision.masked, strict=True):
        counted = own.isfinite() if masked is None else own.isfinite() & ~masked
        if not real[counted].isfinite().all():
            return False
        error = max(error, float(sizes(real.double() - own, ~counted).max()))
        values.append(own[counted].double().cpu())
    every = torch.cat(values)
    scale = float(every.max() - every.min()) if len(every) else 0.0
    if 0 < len(every) < SHORTEST_ROW:
        # A few numbers may be close together, or small, by chance. An underflow is not chance.
        underflowed = not any(x.any() for x in decision.operands)
        scale = max(scale, float(every.abs().max()), 0.0 if underflowed else 1.0)
    return error <= min(tolerance * scale, math.inf if step is None else _BY_CHANCE * step)
