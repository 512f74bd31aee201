"""Distances between points, and the spline kernel that is built on them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, Format
from stablab.inputs.argument import LENGTH, Argument
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.sweeps import marking, up_to
from stablab.ops.tools import exactly, product, transposed, widened

GUARD = 1e-10


def _power(r: Array, order: int) -> Array:
    return np.sqrt(r) if order == 1 else np.power(r, exactly(order / 2, r))


def naive_polyharmonic(r: Array, order: int = 2) -> Array:
    return _power(r, order) if order % 2 else exactly(0.5, r) * _power(r, order) * np.log(r)


def polyharmonic(r: Array, order: int = 2) -> Array:
    if isinstance(order, bool) or not isinstance(order, int | np.integer) or order < 1:
        raise StablabError(f"order must be a whole number, 1 or more, but is {order!r}")
    return _power(r, order) if order % 2 else np.where(r == 0, 0, naive_polyharmonic(r, order))


def guarded_polyharmonic(r: Array, order: int = 2) -> Array:
    guarded = np.maximum(r, exactly(GUARD, r))
    if order in (2, 4):
        return exactly(0.5, r) * (r if order == 2 else np.square(r)) * np.log(guarded)
    return naive_polyharmonic(guarded, order)


def stable_polyharmonic(r: Array, order: int = 2) -> Array:
    wide = widened(r)
    if order % 2:
        return _power(wide, order).astype(r.dtype)
    root = wide ** (order / 4)  # one factor at a time, so that only the last can underflow
    return (np.log(np.where(wide == 0, 1, wide)) / 2 * root * root).astype(r.dtype)


def stable_polyharmonic_gradient(g: Array, r: Array, order: int = 2) -> Array:
    wide, half = widened(r), order / 2
    logs = np.log(wide if order == 2 else np.where(wide == 0, 1, wide))
    factor = half if order % 2 else (half * logs + 1) / 2
    return (widened(g) * factor * wide ** (half - 1)).astype(r.dtype)


def _any_distance(request: Request) -> tuple[Arguments, Array]:
    r = request.sizes(1e-45, 1e4) * (request.rng.random(request.count) > 0.02)
    return {"r": request.column(r, "r")}, r


def _guard(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
    return {"guard": GUARD, **marking("smallest normal")(fmt, settings)}


def _differences(x: Array, y: Array) -> Array:
    return x[..., :, None, :] - y[..., None, :, :]


def squared_distance(x: Array, y: Array) -> Array:
    return np.sum(np.square(_differences(x, y)), -1)


def expanded_distance(x: Array, y: Array) -> Array:
    products = product(x, transposed(y))
    of_x, of_y = np.sum(np.square(x), -1), np.sum(np.square(y), -1)
    return (of_x[..., :, None] - exactly(2, x) * products) + of_y[..., None, :]


def stable_distance(x: Array, y: Array) -> Array:
    return squared_distance(widened(x), widened(y)).astype(x.dtype)


def _cloud(request: Request, centre: Array, spread: Array) -> Arguments:
    return {name: request.column(centre, name) + up_to(request, name, spread) for name in "xy"}


def _far_from_origin(request: Request) -> tuple[Arguments, Array]:
    offset = request.sizes(0.1, 1e4)
    return _cloud(request, offset, np.ones(request.count)), offset


def _close_together(request: Request) -> tuple[Arguments, Array]:
    gap = request.sizes(request.fmt.eps, 1)
    return _cloud(request, np.ones(request.count), gap), gap


POINTS = Argument((2, LENGTH))

OPS = [
    Op(
        "polyharmonic",
        "r^(k/2) for an odd order k; ½ r^(k/2) log r for an even one, and 0 at 0",
        polyharmonic,
        {"r": Argument(range=(0, 1e4))},
        {
            "naive": Implementation(naive_polyharmonic, "as defined, with no case for 0"),
            "guarded": Implementation(guarded_polyharmonic, "raises r to at least 1e-10"),
            "stable": Implementation(
                stable_polyharmonic,
                "treats 0 apart, with no guard; widens to float64",
                stable_polyharmonic_gradient,
            ),
        },
        [
            Sweep("squared distance", _any_distance, _guard),
            Sweep("squared distance at order 1", _any_distance, _guard, {"order": 1}),
        ],
    ),
    Op(
        "squared_distance",
        "‖xᵢ − yⱼ‖², for each row of x and each row of y",
        squared_distance,
        {"x": POINTS, "y": POINTS},
        {
            "expanded": Implementation(expanded_distance, "(‖x‖² − 2x·y) + ‖y‖²"),
            "stable": Implementation(stable_distance, "subtracts first; widens to float64"),
        },
        [
            Sweep("common offset", _far_from_origin, marking("square overflows")),
            Sweep("gap between points", _close_together),
        ],
        long_rows=(64, 256, 1024),
    ),
]
