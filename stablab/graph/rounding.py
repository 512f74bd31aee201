"""Casts to float8, whose rounding is part of the formula: it is what a quantiser is for."""

import numpy as np
from numpy.typing import DTypeLike

from stablab.formats import Array, Format, format_of
from stablab.graph import build as b
from stablab.graph.indexing import pick
from stablab.graph.node import INT, REAL, Node, apply, constant

# No enclosure decides `floor` at a whole number. This moves its steps to where either side will do.
_OFFSET = 0.0123456789


def cast(x: Node, dtype: DTypeLike) -> Node:
    """As `build.cast`; but to float8 it rounds, and the gradient passes straight through.

    Beyond the format's range the exact value goes on, so that an overflow counts as an error.
    """
    fmt = format_of(dtype)
    if fmt is None or fmt.bits > 8 or x.dtype == fmt.dtype:
        return b.cast(x, dtype)
    wide = b.cast(x, REAL)
    inside = apply("lt", abs(wide), fmt.max + float(fmt.ulp(fmt.max)), at_point=True)
    kept = b.where(inside, wide, 0)
    size = _rounded(abs(kept), fmt)
    rounded = b.where(apply("lt", kept, 0, at_point=True), -size, size)
    return b.cast(b.where(inside, rounded + (kept - apply("detach", kept)), wide), dtype)


def _rounded(size: Node, fmt: Format) -> Node:
    """The nearest multiple of the format's spacing at `size`, with ties to even."""
    normal = apply("clip", size, fmt.smallest_normal, fmt.max) / fmt.smallest_normal
    binades = np.arange(fmt.max_exponent - fmt.min_exponent + 1)
    spacing = _looked_up(fmt.smallest_subnormal * 2.0**binades, apply("log2", normal))
    steps, counts = size / spacing, np.arange(2.0**fmt.precision + 1)
    low, is_odd = _looked_up(counts, steps), _looked_up(counts % 2, steps) > 0
    above, tied = (apply(op, low + 0.5, steps, at_point=True) for op in ("lt", "eq"))
    return b.where(above | tied & is_odd, low + 1, low) * spacing


def _looked_up(table: Array, place: Node) -> Node:
    """An entry is a plain number, unlike the result of `floor`, so the truth can see a tie."""
    return pick(constant(table), b.cast(b.floor(place + _OFFSET), INT))
