"""Shorthand for building graphs: elementwise primitives, shape operations and reductions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from stablab.formats import Array, Shape, is_narrow
from stablab.graph.node import (
    BOOL,
    INT,
    LARGE,
    Node,
    Operand,
    along,
    apply,
    as_boolean,
    as_nodes,
    as_number,
    constant,
    of_matrices,
    promote,
)

Axes: TypeAlias = int | Sequence[int] | None

where = partial(apply, "where")
eq = partial(apply, "eq")
maximum = partial(apply, "maximum")
minimum = partial(apply, "minimum")
sign = partial(apply, "sign")
floor = partial(apply, "floor")
square = partial(apply, "square")
sqrt = partial(apply, "sqrt")
exp = partial(apply, "exp")
expm1 = partial(apply, "expm1")
log = partial(apply, "log")
log1p = partial(apply, "log1p")
sin = partial(apply, "sin")
cos = partial(apply, "cos")
sigmoid = partial(apply, "sigmoid")
softplus = partial(apply, "softplus")


def pi(like: Node) -> Node:
    return Node("pi", (), (), like.dtype)


def nothing(like: Node) -> Node:
    return Node("nothing", (), (), like.dtype)


def number(value: float, like: Node) -> Node:
    """A constant node, so that `sqrt(number(2, x))` is exact where `math.sqrt(2)` is not."""
    return constant(value, like.dtype)


def truncate(x: Node) -> Node:
    return where(x < 0, -floor(-x), floor(x))


def cast(x: Node, dtype: DTypeLike) -> Node:
    """Between floats this is exactly the identity. To integers it truncates."""
    kind = np.dtype(dtype)
    if kind.kind in "iu":
        kind = INT
    if kind == x.dtype:
        return x
    if kind == BOOL:
        return as_boolean(x)
    if x.dtype == BOOL:
        return as_number(x, kind)
    return Node("cast", (truncate(x) if kind == INT and x.is_float else x,), x.shape, kind)


def widen(x: Node) -> Node:
    """Half precision as float32, which is how most kernels accumulate."""
    return cast(x, np.float32) if is_narrow(x.dtype) else x


def reshape(x: Node, shape: Sequence[int]) -> Node:
    target = tuple(shape)
    if -1 in target:
        target = np.broadcast_to(0, x.shape).reshape(target).shape
    if math.prod(target) != x.size:
        raise ValueError(f"cannot reshape {x.shape} to {target}")
    if x.op == "reshape":
        x = x.args[0]
    return x if target == x.shape else Node("reshape", (x,), target, x.dtype)


def flatten(x: Node) -> Node:
    return reshape(x, [x.size])


def rearrange(move: Callable[..., Any], *operands: Operand) -> Node:
    """Any operation that only moves elements, given as the NumPy function that does it.

    `move` is run on arrays of positions: `rearrange(lambda a: a[::2].T, x)`.
    """
    args = as_nodes(operands)
    dtype = promote(x.dtype for x in args)
    if dtype != BOOL:
        args = [as_number(x, dtype) for x in args]
    if len(args) == 1 and args[0].size > LARGE and (moved := _as_strided(move, args[0])):
        return moved
    starts = np.cumsum([0, *(x.size for x in args)])
    positions = [
        np.arange(start, start + x.size).reshape(x.shape)
        for start, x in zip(starts, args, strict=False)
    ]
    index = np.array(move(*positions), np.int64, order="C")
    if len(args) == 1 and np.array_equal(index.ravel(), positions[0].ravel()):
        return reshape(args[0], index.shape)
    return Node("take", tuple(args), index.shape, dtype, {"index": index})


def _as_strided(move: Callable[[Array], Any], x: Node) -> Node | None:
    """The result of `move`, if NumPy makes that a view. No array of positions is needed then."""
    memory = np.empty(x.shape, np.int8)
    memory.flags.writeable = False
    try:
        moved = move(memory)
    except ValueError:  # it writes, or is at fault in a way that the caller will see again
        return None
    if not (isinstance(moved, np.ndarray) and np.may_share_memory(moved, memory)):
        return None
    return strided(x, moved.shape, moved.strides, moved.ctypes.data - memory.ctypes.data)


def strided_places(shape: Shape, strides: Sequence[int], start: int = 0) -> Array:
    places = np.array(start, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        places = places[..., None] + np.arange(length) * stride
    return places


def strided(x: Node, shape: Shape, strides: Sequence[int], start: int = 0) -> Node:
    """The elements of `x`, flattened, that lie these strides apart from `start` on."""
    moving = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]
    order = sorted(moving, key=lambda axis: -strides[axis])
    lengths = [shape[axis] for axis in order]
    dense = all(strides[axis] == math.prod(lengths[n + 1 :]) for n, axis in enumerate(order))
    if start or not dense or math.prod(lengths) != x.size or 0 in shape:
        places = strided_places(shape, strides, start)
        return Node("take", (x,), tuple(shape), x.dtype, {"index": places})
    if order == moving and math.prod(shape) == x.size:
        return reshape(x, shape)
    axes = tuple(order.index(axis) if axis in order else None for axis in range(len(shape)))
    return Node("view", (reshape(x, lengths),), tuple(shape), x.dtype, {"axes": axes})


def viewed(values: Array, node: Node, batch_axis: int) -> Array:
    """What a `view` node makes of an array whose first or last axis counts the points."""
    axes, last = node.params["axes"], np.moveaxis(values, batch_axis, -1)
    moved = last.transpose(*(axis for axis in axes if axis is not None), -1)
    spaced = moved[tuple(None if axis is None else slice(None) for axis in axes)]
    return np.moveaxis(np.broadcast_to(spaced, (*node.shape, last.shape[-1])), -1, batch_axis)


def broadcast_to(x: Node, shape: Shape) -> Node:
    if x.shape == tuple(shape):
        return x
    if math.prod(shape) > LARGE:
        return strided(x, shape, np.broadcast_to(np.empty(x.shape, np.int8), shape).strides)
    return rearrange(lambda a: np.broadcast_to(a, shape), x)


def index(x: Node, key: Any) -> Node:
    """`x[key]` for a key that is known now."""
    return rearrange(lambda a: a[key], x)


def assign(x: Node, key: Any, value: Operand) -> Node:
    """A copy of `x` after `x[key] = value`."""

    def move(old: Array, new: Array) -> Array:
        old[key] = new
        return old

    return rearrange(move, x, value)


def concatenate(parts: Sequence[Operand], axis: int = 0) -> Node:
    return rearrange(lambda *arrays: np.concatenate(arrays, axis), *parts)


def stack(parts: Sequence[Operand], axis: int = 0) -> Node:
    return rearrange(lambda *arrays: np.stack(arrays, axis), *parts)


def flip(x: Node, axis: int) -> Node:
    return rearrange(lambda a: np.flip(a, axis), x)


def moveaxis(x: Node, source: int | Sequence[int], destination: int | Sequence[int]) -> Node:
    return rearrange(lambda a: np.moveaxis(a, source, destination), x)


def expand_dims(x: Node, axis: int) -> Node:
    return reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)


def part(x: Node, piece: slice, axis: int) -> Node:
    return index(x, (slice(None),) * (axis % x.ndim) + (piece,))


def shift(x: Node, fill: Operand, axis: int) -> Node:
    """Each lane moved one place on, with `fill` in front."""

    def move(old: Array, new: Array) -> Array:
        moved = np.roll(old, 1, axis)
        np.moveaxis(moved, axis, 0)[0] = new
        return moved

    return rearrange(move, x, fill)


def positions(x: Node, axis: int) -> Node:
    """0, 1, 2, … along `axis`, shaped to broadcast against `x`."""
    trailing = x.ndim - 1 - axis % x.ndim
    return constant(np.arange(x.shape[axis]).reshape((-1,) + (1,) * trailing))


def gather(x: Node, indices: Node, axis: int) -> Node:
    """`np.take_along_axis`, for indices that depend on the inputs. Negative ones wrap."""
    axis = axis % x.ndim - x.ndim
    lanes = list(x.shape)
    lanes[axis] = 1
    shape = np.broadcast_shapes(tuple(lanes), indices.shape)
    return Node("gather", (x, broadcast_to(indices, shape)), shape, x.dtype, {"axis": axis})


def axes_of(x: Node, axes: Axes) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(x.ndim))
    listed = [axes] if isinstance(axes, int | np.integer) else axes
    return tuple(sorted({int(axis) % x.ndim for axis in listed})) if x.ndim else ()


def reduced_shape(x: Node, axes: Axes, keepdims: bool = False) -> Shape:
    chosen = axes_of(x, axes)
    return tuple(
        1 if i in chosen else n for i, n in enumerate(x.shape) if keepdims or i not in chosen
    )


def as_lanes(x: Node, axes: Axes) -> Node:
    """`axes` moved to the end, and joined into one."""
    chosen = axes_of(x, axes)
    length = math.prod(x.shape[axis] for axis in chosen)
    return reshape(moveaxis(x, chosen, range(-len(chosen), 0)), (*reduced_shape(x, chosen), length))


_OF_NO_ELEMENTS = {"sum": 0, "prod": 1, "max": -math.inf, "logsumexp": -math.inf}


def reduce(op: str, x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    """A reduction over any axes: sum, prod, max, argmax or logsumexp."""
    chosen = axes_of(x, axes)
    shape = reduced_shape(x, chosen, keepdims)
    if x.size == 0:
        return constant(np.full(shape, _OF_NO_ELEMENTS[op]), as_number(x).dtype)
    if len(chosen) == 1:
        return reshape(along(op, x, chosen[0]), shape)
    return reshape(along(op, as_lanes(x, chosen)), shape)


def total(x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    """A sum that accumulates half precision in float32."""
    x = as_number(x)
    return cast(reduce("sum", widen(x), axes, keepdims), x.dtype)


def stacked_product(x: Node, y: Node) -> Node:
    """The products of two stacks of matrices, of shapes (n, i, k) and (n, k, j)."""
    return Node("matmul", (x, y), (*x.shape[:2], y.shape[2]), x.dtype)


def matrix_power(a: Node, *directions: Node, exponent: float) -> Node:
    """A positive definite matrix's power, or its derivative along directions of the same shape."""
    return of_matrices("matrix_power", (a, *directions), a.shape, exponent=float(exponent))[0]


def recurrence(factors: Node, terms: Node, axis: int = -1) -> Node:
    """r[i] = factors[i]·r[i−1] + terms[i], from r[0] = terms[0], in 2·log₂(n) steps."""
    length = terms.shape[axis]
    if length == 1:
        return terms
    evens, odds = slice(0, length - 1, 2), slice(1, None, 2)
    odd_factors = part(factors, odds, axis)
    at_odds = recurrence(
        odd_factors * part(factors, evens, axis),
        part(terms, evens, axis) * odd_factors + part(terms, odds, axis),
        axis,
    )
    later = slice(2, None, 2)
    before = part(at_odds, slice((length - 1) // 2), axis)
    at_evens = before * part(factors, later, axis) + part(terms, later, axis)

    def weave(first: Array, odd: Array, even: Array) -> Array:
        lanes = np.moveaxis(first, axis, 0)
        lanes[odds], lanes[later] = np.moveaxis(odd, axis, 0), np.moveaxis(even, axis, 0)
        return first

    return rearrange(weave, terms, at_odds, at_evens)
