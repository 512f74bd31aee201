"""A check of Triton's interpreter, whose bfloat16 is broken in some releases."""

from functools import cache

import torch
import triton
import triton.language as tl

_COUNT = 64


@triton.jit
def _doubled(source, target, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    places = tl.arange(0, COUNT)
    x = tl.load(source + places).to(target.dtype.element_ty)
    tl.store(target + places, x + x)


@cache
def computes_in(dtype: str) -> bool:
    """Whether it rounds to this format, and adds in it, as PyTorch does."""
    x = torch.linspace(0.1, 7, _COUNT, dtype=torch.float32, device="cpu")
    found = torch.empty_like(x, dtype=getattr(torch, dtype))
    _doubled[(1,)](x, found, _COUNT)
    return torch.equal(found, 2 * x.to(found.dtype))
