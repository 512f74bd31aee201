"""Products of vectors and matrices, and norms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.indexing import pick_or
from stablab.graph.linalg import singular_values
from stablab.graph.node import REAL, Node, apply, check_table
from stablab.tracing.numpy.dispatch import Function, by_rule, handles, rule
from stablab.tracing.numpy.ordering import rank_among
from stablab.tracing.numpy.shapes import move_one, require_finite
from stablab.tracing.numpy.values import concrete, lift
from stablab.tracing.refusal import Unsupported

# The norms of a matrix that are functions of its singular values.
SPECTRAL: dict[int | str, Callable[[Node], Node]] = {
    2: lambda values: b.index(values, (..., 0)),
    -2: lambda values: b.index(values, (..., -1)),
    "nuc": lambda values: b.total(values, -1),
}


@rule("matmul linalg.matmul")
def _matmul(result: Any, x: Any, y: Any, dtype: Any = None) -> Node:
    return f.matmul(lift(x, result), lift(y, result))


def _paired(x: Node, y: Node, left: list[int], right: list[int]) -> Node:
    """Sum over the axes `left` of x, each with its partner in `right` of y."""
    of_x, of_y = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for i, j in zip(left, right, strict=True):
        of_y[j] = of_x[i]
    kept = [name for name in of_x + of_y if (name in of_x) != (name in of_y)]
    return f.contract([x, y], [of_x, of_y], kept)


@rule("dot")
def _dot(result: Any, a: Any, b: Any) -> Node:
    x, y = lift(a, result), lift(b, result)
    return _paired(x, y, [-1], [-min(y.ndim, 2)]) if x.ndim and y.ndim else x * y


@rule("inner")
def _inner(result: Any, first: Any, second: Any) -> Node:
    x, y = lift(first, result), lift(second, result)
    return _paired(x, y, [-1], [-1]) if x.ndim and y.ndim else x * y


@rule("vdot")
def _vdot(result: Any, x: Any, y: Any) -> Node:
    return f.matmul(*(b.flatten(lift(v, result)) for v in (x, y)))


@rule("vecdot linalg.vecdot")
def _vecdot(result: Any, x: Any, y: Any, axis: int = -1) -> Node:
    return f.einsum("...i,...i->...", *(b.moveaxis(lift(v, result), axis, -1) for v in (x, y)))


@rule("outer linalg.outer")
def _outer(result: Any, x: Any, y: Any) -> Node:
    return b.reshape(lift(x, result), [-1, 1]) * b.reshape(lift(y, result), [1, -1])


@rule("tensordot linalg.tensordot")
def _tensordot(result: Any, x: Any, y: Any, axes: Any = 2) -> Node:
    if isinstance(axes, int):
        axes = (range(-axes, 0), range(axes))
    left, right = (np.atleast_1d(side).astype(int).tolist() for side in axes)
    return _paired(lift(x, result), lift(y, result), left, right)


@handles("einsum")
def _einsum(function: Function, subscripts: Any, *operands: Any, **options: Any) -> Any:
    if not isinstance(subscripts, str):
        raise Unsupported("with lists of axes")
    if len(operands) == 1:
        value = concrete(operands[0])
        if np.may_share_memory(function(subscripts, value, **options), value):
            return move_one(lambda a: function(subscripts, a), operands[0])

    def build(result: Any, _: str, *arrays: Any, **__: Any) -> Node:
        return f.einsum(subscripts, *(lift(x, result) for x in arrays))

    return by_rule(build)(function, subscripts, *operands, **options)


@rule("cross linalg.cross")
def _cross(result: Any, first: Any, second: Any, *, axis: Any = None) -> Node:
    axis = -1 if axis is None else axis
    x, y = (b.moveaxis(lift(v, result), axis, -1) for v in (first, second))
    if x.shape[-1] == y.shape[-1] == 2:
        x0, x1, y0, y1 = (b.index(v, (..., i)) for v in (x, y) for i in (0, 1))
        return x0 * y1 - x1 * y0
    return b.moveaxis(f.cross(x, y), -1, axis)


@rule("trace")
def _trace(
    result: Any, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Node:
    diagonal = b.rearrange(lambda x: np.diagonal(x, offset, axis1, axis2), lift(a, result))
    return b.reduce("sum", diagonal, -1)


def _norm_of_vectors(x: Node, order: float, axes: b.Axes, keepdims: bool) -> Node:
    if not x.size and order == math.inf:
        return b.total(x, axes, keepdims)
    if not -math.inf < order < 0:
        return f.norm(x, order, axes, keepdims)
    zero = b.eq(x, 0)  # its power is infinite, which makes the norm 0
    others = f.norm(b.where(zero, 1, x), order, axes, keepdims)
    return b.where(f.any_of(zero, axes, keepdims), 0, others)


@rule("linalg.norm")
def norm(result: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    node = lift(x, result)
    axes = tuple(range(node.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    if ord in (None, "fro") or (ord == 2 and len(axes) == 1):
        # With no axis NumPy takes a dot product, which squares half precision in float32.
        squares = b.square(b.widen(node) if axis is None else node)
        total = b.cast(b.reduce("sum", squares, axes, keepdims), result)
        return f.root(total)
    if len(axes) == 1:
        return _norm_of_vectors(node, ord, axes, keepdims)
    if ord in SPECTRAL:
        values = singular_values(b.moveaxis(node, axes, (-2, -1)))
        return b.reshape(SPECTRAL[ord](values), b.reduced_shape(node, axes, keepdims))
    sums = b.reduce("sum", abs(node), axes[abs(ord) == math.inf], keepdims=True)
    return _norm_of_vectors(sums, math.copysign(math.inf, ord), axes, keepdims)


@handles("norm", "scipy.linalg.")
def _checked_norm(function: Function, a: Any, *args: Any, **kwargs: Any) -> Any:
    """SciPy's norm of a vector is BLAS's, which loses nothing to the range of its squares."""

    def build(
        result: Any, a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False
    ) -> Node:
        x = lift(a)
        if (
            x.ndim == 1
            and ord in (None, 2)
            and axis is None
            and not keepdims
            and x.dtype != np.half
        ):
            return b.cast(f.norm(b.cast(x, REAL)), x.dtype if x.is_float else result)
        return norm(x.dtype if x.is_float else result, x, ord, axis, keepdims)

    if args[3] if len(args) > 3 else kwargs.pop("check_finite", True):
        require_finite(a)
    return by_rule(build)(partial(function, check_finite=False), a, *args[:3], **kwargs)


@rule("linalg.vector_norm")
def _vector_norm(
    result: Any, x: Any, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Node:
    return _norm_of_vectors(lift(x, result), ord, axis, keepdims)


@rule("convolve")
def _convolve(result: Any, a: Any, v: Any, mode: str = "full") -> Node:
    x, y = (b.flatten(lift(w, result)) for w in (a, v))
    x, y = (x, y) if x.size >= y.size else (y, x)
    length = len(np.convolve(np.ones(x.size), np.ones(y.size), mode))  # type: ignore[call-overload]
    check_table("this convolution", length, y.size)
    start = (x.size + y.size - 1 - length) // 2
    lags = np.arange(start, start + length)[:, None] - np.arange(y.size)
    places = np.where((lags >= 0) & (lags < x.size), lags, -1)
    taps = np.where(places < 0, -1, np.arange(y.size))  # or padding would meet an infinite tap
    zero = b.number(0, x)
    return f.einsum("ij,ij->i", pick_or(x, places, zero), pick_or(y, taps, zero))


@rule("correlate")
def _correlate(result: Any, a: Any, v: Any, mode: str = "valid") -> Node:
    x, y = lift(a), lift(v)
    if x.size < y.size:  # NumPy swaps them, which moves the window of mode="same"
        return b.flip(_convolve(result, y, b.flip(x, 0), mode), 0)
    return _convolve(result, x, b.flip(y, 0), mode)


@rule("interp")
def _interp(result: Any, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Node:
    at, knots, heights = (lift(v, result) for v in (x, xp, fp))
    flat = b.flatten(at)
    passed, inside = rank_among(knots, flat, "le"), b.index(heights, -1)
    if knots.size > 1:
        piece = apply("clip", passed - 1, 0, knots.size - 2)
        x0, x1, y0, y1 = (b.gather(v, piece + k, 0) for v in (knots, heights) for k in (0, 1))
        inside = b.where(passed < knots.size, (y1 - y0) / (x1 - x0) * (flat - x0) + y0, inside)
    low = b.index(heights, 0) if left is None else lift(left, result)
    high = b.index(heights, -1) if right is None else lift(right, result)
    above = b.where(flat > b.index(knots, -1), high, inside)
    return b.reshape(b.where(passed < 1, low, above), at.shape)


# The rules that are linear in each of two operands, with the one that is conjugated if complex.
BILINEAR: dict[str, tuple[Function, int | None]] = {
    "matmul linalg.matmul": (_matmul, None),
    "dot": (_dot, None),
    "inner": (_inner, None),
    "vdot": (_vdot, 0),
    "vecdot linalg.vecdot": (_vecdot, 0),
    "outer linalg.outer": (_outer, None),
    "tensordot linalg.tensordot": (_tensordot, None),
    "cross linalg.cross": (_cross, None),
    "convolve": (_convolve, None),
    "correlate": (_correlate, 1),
}
