"""Sweeps for the ops that take logits."""

from collections.abc import Mapping
from typing import Any

from stablab.formats import Array, Format
from stablab.ops.op import Arguments, Request, Sweep
from stablab.ops.tools import marking


def logit_scale(name: str = "x") -> Sweep:
    def draw(request: Request) -> tuple[Arguments, Array]:
        scale = request.sizes(0.1, 1e4)
        unit = request.rng.uniform(-1, 1, request.shape(name))
        unit[..., 0] = 1
        return {name: request.rng.permuted(unit, axis=-1) * request.column(scale, name)}, scale

    return Sweep("largest logit", draw, marking("exp overflows"))


def logit_offset(name: str = "x") -> Sweep:
    def draw(request: Request) -> tuple[Arguments, Array]:
        offset = request.sizes(0.1, 1e4) * request.signs()
        spread = request.rng.uniform(-1, 1, request.shape(name))
        return {name: request.column(offset, name) + spread}, offset

    return Sweep("common offset", draw, marking("exp underflows", "exp overflows"))


def signed(name: str = "x", bounds: float | None = None) -> Sweep:
    """One argument of an elementwise function, across the range where exp changes character."""
    at_cliffs = marking("exp underflows", "1 + exp rounds to 1", "exp overflows")

    def draw(request: Request) -> tuple[Arguments, Array]:
        values = request.sizes(0.1, 1e4) * request.signs()
        return {name: request.column(values, name)}, values

    def marks(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
        clips = {"lower clip": -bounds, "upper clip": bounds} if bounds else {}
        return {**at_cliffs(fmt, settings), **clips}

    return Sweep(name, draw, marks)
