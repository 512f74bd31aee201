"""Operations whose shapes depend on their values, written in simpler PyTorch operations.

The mask or the integer that decides a shape then becomes a condition of the trace.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _runs(row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal elements, the run of each element, and their lengths."""
    starts = torch.cat([torch.ones_like(row[:1], dtype=torch.bool), row[1:] != row[:-1]])
    values, places = row[starts], starts.cumsum(0) - 1
    return values, places, (places == torch.arange(len(values), device=row.device)[:, None]).sum(1)


def _unique(x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
    values, _places, counts = _runs(x.flatten().sort().values)
    return values, (x[..., None] > values).sum(-1), counts


def _consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: Any = None) -> Any:
    if dim is not None and x.ndim > 1:
        return NotImplemented
    values, places, lengths = _runs(x.flatten())
    return values, places.view(x.shape), lengths


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    length = minlength if not x.numel() or (x < minlength).all() else int(x.max()) + 1
    hits = x == torch.arange(length, device=x.device)[:, None]
    if weights is None:
        return hits.sum(1)
    return torch.where(hits, weights if weights.dtype == torch.float else weights.double(), 0).sum(
        1
    )


def _repeats(counts: Tensor, output_size: int | None = None) -> Tensor:
    places = torch.arange(int(counts.sum()), device=counts.device)
    return (places[:, None] >= counts.cumsum(0)).sum(1, dtype=counts.dtype)


# Each may return NotImplemented.
REWRITTEN: dict[str, Callable[..., Any]] = {
    "_unique2": _unique,
    "unique_consecutive": _consecutive,
    "bincount": _bincount,
    "repeat_interleave": _repeats,
}
