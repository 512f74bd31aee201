"""Recovering constants as they were written, from a float64 trace of the same function.

In a float16 jaxpr `1e-12` is 0. The two jaxprs differ in casts, so constants are matched by the
user's line that uses them, and only where the wide one rounds to the narrow one: a `finfo` value
does not, and stays the format's own.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stablab.formats import FLOAT32, Array, convert
from stablab.graph.node import Node, Origin
from stablab.tracing.jax.origins import Site
from stablab.tracing.refusal import untraceable


@dataclass(frozen=True)
class ConstantUse:
    """A float constant, as an operand of one equation."""

    site: Site
    role: tuple[str | int, ...]  # the primitive, which operand, and which part of a complex one
    node: Node
    origin: Origin | None

    @property
    def value(self) -> Array:
        return self.node.params["value"]


def recover(narrow: Sequence[ConstantUse], wide: Sequence[ConstantUse]) -> dict[int, Array]:
    """The written value for each use that has one, by its position in `narrow`."""
    at_site: dict[Site, list[ConstantUse]] = defaultdict(list)
    twins: dict[object, list[ConstantUse]] = defaultdict(list)
    for use in wide:
        at_site[use.site].append(use)
        twins[use.site, use.role].append(use)
    groups: dict[object, list[int]] = defaultdict(list)
    for position, use in enumerate(narrow):
        groups[use.site, use.role].append(position)

    recovered = {}
    for key, positions in groups.items():
        for turn, position in enumerate(positions):
            use = narrow[position]
            paired = len(twins[key]) == len(positions)
            candidates = [twins[key][turn]] if paired else twins[key] or at_site[use.site]
            values = {x.value.tobytes(): x.value for x in candidates if _rounds_to(x.value, use)}
            if len(values) > 1:
                raise untraceable(f"constants that round alike in {use.node.dtype}", use.origin)
            if values:
                recovered[position] = values.popitem()[1]
    return recovered


def _rounds_to(value: Array, use: ConstantUse) -> bool:
    if value.shape != use.value.shape:
        return False
    dtype = use.node.dtype
    held = convert(use.value, dtype)
    directly, through_float32 = (convert(x, dtype) for x in (value, FLOAT32.round(value)))
    with np.errstate(invalid="ignore"):
        return bool(np.all((directly == held) | (through_float32 == held) | (held != held)))
