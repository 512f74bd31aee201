"""Draws, marks and whole sweeps that several families use."""

from collections.abc import Callable, Mapping
from typing import Any

from stablab.formats import Array, Format
from stablab.inputs.families import cliffs
from stablab.ops.op import Arguments, Request, Sweep


def marking(
    *names: str, setting: str | None = None
) -> Callable[[Format, Mapping[str, Any]], dict[str, float]]:
    """Marks for a sweep's plot: these cliffs of the format, and the value of a setting."""

    def marks(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
        own = {setting: settings[setting]} if setting else {}
        return {name: cliffs(fmt)[name] for name in names} | own

    return marks


def up_to(request: Request, name: str, size: Array) -> Array:
    """Uniform between ±size, which has a number for each input."""
    return request.column(size, name) * request.rng.uniform(-1, 1, request.shape(name))


def one_among(request: Request, name: str, value: Array | float, low: float, high: float) -> Array:
    """Uniform rows, each with `value` at some place."""
    rows = request.rng.uniform(low, high, request.shape(name))
    rows[..., :1] = value
    return request.rng.permuted(rows, axis=-1)


def logit_scale(name: str = "x") -> Sweep:
    def draw(request: Request) -> tuple[Arguments, Array]:
        scale = request.sizes(0.1, 1e4)
        return {name: one_among(request, name, 1, -1, 1) * request.column(scale, name)}, scale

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
