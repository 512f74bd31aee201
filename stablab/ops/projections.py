"""Projections onto a set: an interval, or the simplex."""

from collections.abc import Callable

import numpy as np

from stablab.formats import Array
from stablab.ops.op import Argument, Arguments, Implementation, Op, Request, Sweep
from stablab.ops.tools import clamp, widened

# Probability bounds that half precision cannot hold: they round to 0 and 1.
UNREPRESENTABLE = {"lo": 1e-10, "hi": 1 - 1e-7}


def clip(x: Array, lo: float = -40, hi: float = 40) -> Array:
    return clamp(x, lo, hi)


def stable_clip_gradient(g: Array, x: Array, lo: float = -40, hi: float = 40) -> Array:
    return np.where((widened(x) >= lo) & (widened(x) <= hi), g, np.zeros_like(g))


def _past(bound: str) -> Callable[[Request], tuple[Arguments, Array]]:
    def draw(request: Request) -> tuple[Arguments, Array]:
        edge = float(np.clip(request.settings[bound], -request.fmt.max, request.fmt.max))
        gaps = request.sizes(float(request.fmt.ulp(edge)) / 4, max(abs(edge), 1)) * request.signs()
        x = request.fmt.round(np.clip(edge + gaps, -request.fmt.max, request.fmt.max))
        return {"x": request.column(x, "x")}, x - edge

    return draw


OPS = [
    Op(
        "clip",
        "max(min(x, hi), lo)",
        clip,
        {"x": Argument()},
        {
            "min_max": Implementation(clip, "as defined, with the bounds rounded to the format"),
            "stable": Implementation(
                clip, "its gradient compares with the unrounded bounds", stable_clip_gradient
            ),
        },
        [
            Sweep("x − hi", _past("hi"), lambda fmt, settings: {"clip bound": 0}),
            Sweep("x − lo", _past("lo"), lambda fmt, settings: {"clip bound": 0}),
            Sweep(
                "x − hi, hi = 1 − 1e-7",
                _past("hi"),
                lambda fmt, settings: {"clip bound": 0},
                UNREPRESENTABLE,
            ),
            Sweep(
                "x − lo, lo = 1e-10",
                _past("lo"),
                lambda fmt, settings: {"clip bound": 0},
                UNREPRESENTABLE,
            ),
        ],
    ),
]
