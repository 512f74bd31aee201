"""What the array libraries give at the edges: NaN, infinities and the ends of an integer type.

Traces follow these conventions, here and in each framework's rules:

    a float cast to an integer  is truncated. JAX holds it at the type's ends and makes NaN 0;
                                NumPy has no result beyond the ends, so that counts as an error
    a narrowing integer cast    wraps round, which integer arithmetic does not
    NaN as a mask               `isnan`, `x != x`, `fmax`, `sort` and the `nan…` reductions take it
                                as the libraries do; other comparisons and `argmax` are undefined
    `searchsorted`, `interp`    are undefined where the knots around the point are out of order
    `partition`                 puts each `kth` element in its place, and the others in any order
    `vectorize`                 casts every result to the type of the first, as does
                                `apply_along_axis`
    `cholesky`, `eigh`          read the library's triangle, and have a symmetric matrix's gradient
    `pinv`, `lstsq`             use the library's cutoff for small singular values
    a window of NumPy's         is its float64 values
    `lax.reduce_precision`      is a cast to that format and back; other widths are refused
"""

import math
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.node import INT, REAL, Node, along, apply, constant, toposort
from stablab.graph.primitives import Form


def only_where(defined: Node, x: Node) -> Node:
    """`x`, which has no value where `defined` is false."""
    kind = x.dtype if x.is_float else REAL
    return apply("given", x, b.where(defined, constant(0, kind), math.inf))


def equal(x: Node, y: Node) -> Node:
    """Equality, where `x == x` is the usual way to ask whether `x` is a number."""
    return ~apply("isnan", x) if x is y else b.eq(x, y)


def unequal(x: Node, y: Node) -> Node:
    return apply("isnan", x) if x is y else ~b.eq(x, y)


def _is_argument(x: Node) -> bool:
    """Whether `x` only rearranges arguments. A sample that is NaN is never judged."""
    moves = toposort([x], stop=lambda node: node.form is not Form.MOVE)
    reached = [x, *(arg for node in moves for arg in node.args)]
    return all(node.op == "input" or node.form is Form.MOVE for node in reached)


def sort(x: Node, axis: int) -> Node:
    """Sorted lanes with their NaNs last. The primitive would leave such a lane undefined."""
    if not x.is_float or _is_argument(x):
        return along("sort", x, axis)
    missing = apply("isnan", x)
    numbers = along("sort", b.where(missing, math.inf, x), axis)
    nan = along("sum", x, axis)  # unlike a constant, it leads back to its cause
    return b.where(b.positions(x, axis) < along("sum", ~missing, axis), numbers, nan)


def is_finite_constant(x: Node) -> bool:
    return x.op == "const" and bool(np.isfinite(x.params["value"]).all())


def fmod(x: Node, y: Node) -> Node:
    """C's remainder, which an infinite divisor leaves as `x`."""
    if not y.is_float or is_finite_constant(y):
        return f.fmod(x, y)
    endless = apply("isinf", y)
    return b.where(endless, apply("given", x, x), f.fmod(x, b.where(endless, 1, y)))


def floor_divmod(x: Node, y: Node) -> tuple[Node, Node]:
    """An infinite `x` has neither result. Over an infinite `y` the quotient is 0 or -1."""
    quotient = apply("given", b.floor(x / y), x)
    if not y.is_float or is_finite_constant(y):
        return quotient, f.remainder(x, y)
    endless = apply("isinf", y)
    below = endless & (x * b.sign(y) < 0)
    rest = f.remainder(x, b.where(endless, 1, y))
    rest = b.where(endless, apply("given", b.where(below, y, x), x), rest)
    return quotient - b.cast(below, x.dtype), rest


def logit(p: Node) -> Node:
    """The logit, which is +inf at 1 though the quotient in its formula has no sign there."""
    return b.where(b.eq(p, 1), -b.log1p(-p), f.logit(p))


def xlogy(x: Node, y: Node, logarithm: str = "log") -> Node:
    """x·log(y), which is 0 where `x` is, even if `y` is infinite."""
    return f.xlogy(x, b.where(b.eq(x, 0) & b.eq(y, math.inf), 1, y), logarithm)


def saturate(x: Node, dtype: np.dtype[Any]) -> Node:
    """A float as an integer of `dtype`: truncated, held at the type's ends, and 0 for NaN."""
    limits, wide = np.iinfo(dtype), b.cast(x, REAL)
    half = constant((limits.max + 1) // 2, INT)
    largest = half + (half - 1)  # a constant holds a float64, which int64's largest is not
    inside = b.where(wide <= float(limits.min), constant(limits.min, INT), b.cast(wide, INT))
    return b.where(apply("isnan", x), 0, b.where(wide >= limits.max + 1.0, largest, inside))


def wrap_around(x: Node, source: np.dtype[Any], target: np.dtype[Any]) -> Node:
    """An integer converted to another integer type, which keeps its low bits."""
    if np.can_cast(source, target) or target.itemsize == INT.itemsize:
        return x
    limits = np.iinfo(target)
    return f.remainder(x - limits.min, constant(2**limits.bits)) + limits.min


def tie_in(node: Node) -> Node | None:
    """Where a step that compares numbers finds them equal."""
    equal, (x, *others) = partial(b.eq, at_point=True), node.args
    if not x.is_float or node.params.get("at_point"):
        return None
    if node.op in ("lt", "le", "eq", "maximum", "minimum", "clip", "abs", "sign"):
        return reduce(or_, (equal(x, other) for other in others or [b.number(0, x)]))
    if node.op not in ("max", "argmax", "sort", "argsort"):
        return None
    axis = node.params["axis"]
    if node.op in ("max", "argmax"):
        return along("sum", equal(x, along("max", x, axis)), axis) > 1
    ranked = along("sort", x, axis)
    return equal(b.part(ranked, slice(-1), axis), b.part(ranked, slice(1, None), axis))
