"""Complex arrays, as pairs of real nodes: their arithmetic, and rules applied to both parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from stablab.formats import Array, Shape
from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.node import REAL, Node, Operand, apply, constant, promote

_COPIES = ("reshape", "take", "view", "cast", "detach")


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex array. Its parts have one shape and one dtype, which `join` sees to."""

    real: Node
    imag: Node

    __array_ufunc__ = None  # so that `array * z` reaches __rmul__

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    @property
    def size(self) -> int:
        return self.real.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of each part."""
        return self.real.dtype

    @property
    def parts(self) -> tuple[Node, Node]:
        return self.real, self.imag

    def map(self, rule: Callable[[Node], Node]) -> Complex:
        return join(rule(self.real), rule(self.imag))

    def cast(self, dtype: DTypeLike) -> Complex:
        """With parts of this real dtype."""
        return Complex(b.cast(self.real, dtype), b.cast(self.imag, dtype))

    def conj(self) -> Complex:
        return Complex(self.real, _negated(self.imag))

    def pairs(self) -> Node:
        """The real array with a last axis of 2 that stands for it."""
        return b.stack(self.parts, -1)

    def __neg__(self) -> Complex:
        return self.map(_negated)

    def __abs__(self) -> Node:
        if is_zero(self.imag):
            return abs(self.real)
        return apply("hypot", *self.parts, flat_at_zero=True)

    def __add__(self, other: Number) -> Complex:
        z, w = as_complex(self, other)
        return join(_plus(z.real, w.real), _plus(z.imag, w.imag))

    __radd__ = __add__

    def __sub__(self, other: Number) -> Complex:
        z, w = as_complex(self, other)
        return join(_minus(z.real, w.real), _minus(z.imag, w.imag))

    def __rsub__(self, other: Number) -> Complex:
        return as_complex(other, self)[0] - self

    def __mul__(self, other: Number) -> Complex:
        return multilinear(_times, self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Number) -> Complex:
        """No square is formed, since libraries scale theirs so that it cannot overflow."""
        z, w = as_complex(self, other)
        if is_zero(w.imag):
            return z.map(lambda x: x / w.real)
        size = apply("hypot", *w.parts)
        return (z * w.conj().map(lambda x: x / size)).map(lambda x: x / size)

    def __rtruediv__(self, other: Number) -> Complex:
        return as_complex(other, self)[0] / self

    def __matmul__(self, other: Number) -> Complex:
        return multilinear(f.matmul, self, other)


Number: TypeAlias = Complex | Operand


def join(real: Node, imag: Node) -> Complex:
    """The complex array with these parts, which broadcast and promote."""
    shape = np.broadcast_shapes(real.shape, imag.shape)
    dtype = promote([real.dtype, imag.dtype]) if real.is_float or imag.is_float else REAL
    return Complex(*(b.broadcast_to(b.cast(x, dtype), shape) for x in (real, imag)))


def as_complex(*operands: Number, dtype: DTypeLike | None = None) -> list[Complex]:
    """The operands with parts of one dtype: by default, the widest of the nodes among them."""
    if dtype is None:
        nodes = (x.real if isinstance(x, Complex) else x for x in operands)
        floats = [x.dtype for x in nodes if isinstance(x, Node) and x.is_float]
        dtype = promote(floats) if floats else REAL

    def converted(x: Number) -> Complex:
        if isinstance(x, Complex):
            return x.cast(dtype)
        if isinstance(x, Node):
            return join(b.cast(x, dtype), constant(0, dtype))
        values = np.asarray(x)
        return Complex(constant(values.real, dtype), constant(values.imag, dtype))

    return [converted(x) for x in operands]


def from_pairs(x: Node) -> Complex:
    """The complex array that a real one with a last axis of 2 stands for."""
    places = np.arange(x.size).reshape(x.shape)
    return Complex(_picked(x, places[..., 0]), _picked(x, places[..., 1]))


def _picked(x: Node, places: Array) -> Node:
    """Elements of the flattened `x`, from as far back as they were only moved.

    So parts that were joined and split again are the same nodes, and a zero part is seen to be.
    """
    while x.op in ("reshape", "take") and places.size:
        moved = x.params["index"].ravel()[places] if x.op == "take" else places
        starts = np.cumsum([0, *(arg.size for arg in x.args)])
        first, last = np.searchsorted(starts, [moved.min(), moved.max()], side="right") - 1
        if first != last or x.args[first].dtype != x.dtype:
            break
        x, places = x.args[first], np.asarray(moved - starts[first])
    if x.op == "const":
        return constant(x.params["value"].ravel()[places], x.dtype)
    return b.rearrange(lambda a: a.ravel()[places], x)


def uniform(x: Node) -> float | None:
    """The number in every element, if the node only spreads a constant. A zero keeps its sign."""
    while x.op in _COPIES and len(x.args) == 1:
        x = x.args[0]
    if x.op != "const" or not x.size:
        return None
    values = x.params["value"]
    return float(values.flat[0]) if (values == values.flat[0]).all() else None


def is_zero(x: Node) -> bool:
    return uniform(x) == 0


def _negated(x: Node) -> Node:
    zero = uniform(x)
    return b.broadcast_to(b.number(-zero, x), x.shape) if zero == 0 else -x


def _plus(x: Node, y: Node) -> Node:
    p, q = uniform(x), uniform(y)
    shape = np.broadcast_shapes(x.shape, y.shape)
    if p == 0 and q == 0:  # the sum's sign decides the side of a branch cut
        return b.broadcast_to(b.number(p + q, x), shape)
    return b.broadcast_to(x if q == 0 else y, shape) if 0 in (p, q) else x + y


def _minus(x: Node, y: Node) -> Node:
    return _plus(x, _negated(y)) if is_zero(x) or is_zero(y) else x - y


def _times(x: Node, y: Node) -> Node:
    shape = np.broadcast_shapes(x.shape, y.shape)
    if uniform(x) == 1 or uniform(y) == 1:
        return b.broadcast_to(y if uniform(x) == 1 else x, shape)
    return x * y


def multilinear(rule: Callable[..., Node], *operands: Number) -> Complex:
    """A real rule that is linear in each operand, such as a product, a convolution or an einsum."""
    factors = as_complex(*operands)
    terms: tuple[list[tuple[bool, list[Node]]], ...] = [], []
    for picks in product((0, 1), repeat=len(factors)):
        turns = sum(picks)  # the power of i
        parts = [z.parts[pick] for z, pick in zip(factors, picks, strict=True)]
        terms[turns % 2].append((turns % 4 > 1, parts))

    def total(own: list[tuple[bool, list[Node]]]) -> Node:
        # Products with a zero part are left out. One stays if all have, since 0·NaN is NaN.
        kept = [term for term in own if not any(map(is_zero, term[1]))]
        (negative, parts), *rest = kept or [min(own, key=lambda t: sum(map(is_zero, t[1])))]
        result = -rule(*parts) if negative else rule(*parts)
        for negative, parts in rest:
            result = result - rule(*parts) if negative else result + rule(*parts)
        return result

    return join(*map(total, terms))


def partwise(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A real rule that only moves or adds elements, run on the real and on the imaginary parts.

    Each `Complex` among the arguments, in lists too, gives its part. The others, such as indices
    and axes, go to both runs, so real data must be made complex first.
    """

    def part(x: Any, which: int) -> Any:
        if type(x) in (list, tuple):
            return type(x)(part(item, which) for item in x)
        return x.parts[which] if isinstance(x, Complex) else x

    def joined(real: Any, imag: Any) -> Any:
        if isinstance(real, list | tuple):
            return [joined(*pair) for pair in zip(real, imag, strict=True)]
        return join(real, imag)

    runs = (rule(*part(args, n), **{k: part(x, n) for k, x in kwargs.items()}) for n in (0, 1))
    return joined(*runs)


def rearrange(move: Callable[..., Any], *operands: Number) -> Complex:
    """As `build.rearrange`."""
    return partwise(b.rearrange, move, *as_complex(*operands))


def where(test: Operand, first: Number, second: Number) -> Complex:
    return partwise(b.where, test, *as_complex(first, second))


def equal(first: Number, second: Number) -> Node:
    z, w = as_complex(first, second)
    return b.eq(z.real, w.real) & b.eq(z.imag, w.imag)


def polar(size: Node, angle: Node) -> Complex:
    return join(size * b.cos(angle), size * b.sin(angle))


def squared_size(z: Complex) -> Node:
    return b.square(z.real) + b.square(z.imag)


def cumprod(z: Complex, axis: int) -> Complex:
    """The running products, by doubling the reach of each element."""
    reach = 1
    while reach < z.shape[axis]:
        head, before, later = (
            partwise(b.part, z, piece, axis)
            for piece in (slice(reach), slice(-reach), slice(reach, None))
        )
        z, reach = partwise(b.concatenate, [head, before * later], axis), 2 * reach
    return z


def prod(z: Complex, axes: b.Axes = None, keepdims: bool = False) -> Complex:
    lanes = partwise(b.as_lanes, z, axes)
    if not lanes.shape[-1]:
        lanes = as_complex(np.ones((*lanes.shape[:-1], 1)), dtype=z.dtype)[0]
    while half := lanes.shape[-1] // 2:
        first, second, rest = (
            partwise(b.part, lanes, piece, -1)
            for piece in (slice(half), slice(half, 2 * half), slice(2 * half, None))
        )
        lanes = partwise(b.concatenate, [first * second, rest], -1)
    return partwise(b.reshape, lanes, b.reduced_shape(z.real, axes, keepdims))


def variance(z: Complex, axes: b.Axes = None, keepdims: bool = False, ddof: float = 0) -> Node:
    return f.variance(z.real, axes, keepdims, ddof) + f.variance(z.imag, axes, keepdims, ddof)


def norm(z: Complex, order: float = 2, axes: b.Axes = None, keepdims: bool = False) -> Node:
    if order == 2:  # without the kink that each element's modulus has at zero
        return f.root(b.total(squared_size(z), axes, keepdims))
    return f.norm(abs(z), order, axes, keepdims)


def as_real_matrix(z: Complex) -> Node:
    """[[A, −B], [B, A]] for A + iB, which multiplies, inverts and exponentiates as that does."""
    rows = [b.concatenate(row, -1) for row in ([z.real, -z.imag], [z.imag, z.real])]
    return b.concatenate(rows, -2)


def from_real_matrix(x: Node) -> Complex:
    rows, columns = (n // 2 for n in x.shape[-2:])
    return Complex(*(b.index(x, np.s_[..., n : n + rows, :columns]) for n in (0, rows)))
