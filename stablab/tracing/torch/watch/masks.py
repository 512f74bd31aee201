"""Telling deliberate mask constants (-inf, finfo.min, -1e9) from values that grew too large."""

import math
from collections.abc import Iterable

import torch

from stablab.formats import FORMATS

_MILDEST = -1e4  # BERT's
_LARGEST = {fmt.max for fmt in FORMATS.values()}
_SHRINKS_BY = 64  # a mask is still one after a division by √d
_FILLS = {
    "constant_pad_nd",
    "fill",
    "full",
    "full_like",
    "index_fill",
    "masked_fill",
    "new_full",
    "scalar_tensor",
    "scatter",
    "where",
}


def _is_mask_constant(value: float) -> bool:
    return value <= _MILDEST or value == math.inf or value in _LARGEST


def filled_by(operation: str, scalars: Iterable[float]) -> list[float]:
    return [x for x in scalars if _is_mask_constant(x)] if operation in _FILLS else []


def constant_of(values: torch.Tensor, given: bool = False) -> list[float]:
    """The constant of a tensor that is nothing but a mask: zeros and that one value.

    One that was `given` to the model, not computed by it, may be any bias beside its constant.
    """
    least = float(values.min()) if values.numel() else 0.0
    if not least <= _MILDEST:
        return []
    rest = values[values != least]
    if given:
        alone = not rest.numel() or float(rest.abs().max()) < -_MILDEST / _SHRINKS_BY
        return [least] if alone and (values.numel() > 1 or not values.ndim) else []
    return [least] if rest.numel() and not rest.any() else []


def anywhere(values: torch.Tensor) -> torch.Tensor:
    """The elements that are large enough to hold a mask, whatever its constant."""
    return positions(values, (_MILDEST, -_MILDEST))


def positions(values: torch.Tensor, constants: Iterable[float]) -> torch.Tensor:
    """The elements that one of these constants has swamped."""
    found = torch.zeros_like(values, dtype=torch.bool)
    for constant in constants:
        size = max(abs(constant) / _SHRINKS_BY, -_MILDEST / 2)
        found |= values * math.copysign(1, constant) >= size
    return found
