"""Library functions that several frameworks share, written in primitives.

Each is the function's mathematical definition, in the order of operations that kernels use.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from stablab.graph import build as b
from stablab.graph.build import Axes
from stablab.graph.node import LARGE, Node, Operand, apply, as_nodes, as_number, promote

BITS = 53  # integers travel as float64 in the truth
PLACE_VALUES = np.append(2 ** np.arange(BITS), -(2**BITS))


def count(x: Node, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in b.axes_of(x, axes))


def mean(x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    result = b.reduce("sum", b.widen(x), axes, keepdims) / count(x, axes)
    return b.cast(result, x.dtype) if x.is_float else result


def variance(x: Node, axes: Axes = None, keepdims: bool = False, ddof: float = 0) -> Node:
    squares = b.square(x - mean(x, axes, keepdims=True))
    return b.reduce("sum", squares, axes, keepdims) / max(count(x, axes) - ddof, 0)


def root(squares: Node) -> Node:
    """The root in a norm or a deviation, which PyTorch's autograd takes to be flat at zero."""
    return apply("sqrt", squares, flat_at_zero=True)


def running(op: str, x: Node, axis: int) -> Node:
    """The running results of an associative primitive, by doubling the reach of each element."""
    reach = 1
    while reach < x.shape[axis]:
        later = apply(op, b.part(x, slice(-reach), axis), b.part(x, slice(reach, None), axis))
        x, reach = b.concatenate([b.part(x, slice(reach), axis), later], axis), 2 * reach
    return x


def smallest(x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    return -b.reduce("max", -x, axes, keepdims)


def any_of(x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    return b.reduce("max", as_number(b.cast(x, bool)), axes, keepdims) > 0


def all_of(x: Node, axes: Axes = None, keepdims: bool = False) -> Node:
    return ~any_of(~b.cast(x, bool), axes, keepdims)


def norm(x: Node, order: float = 2, axes: Axes = None, keepdims: bool = False) -> Node:
    """The vector norm. Its autograd gradient at zero is 0, as PyTorch's is."""
    if order == math.inf:
        return b.reduce("max", abs(x), axes, keepdims)
    if order == -math.inf:
        return smallest(abs(x), axes, keepdims)
    if order == 0:
        return b.total(b.cast(~b.eq(x, 0), x.dtype), axes, keepdims)
    if order == 1:
        return b.total(abs(x), axes, keepdims)
    if order == 2:
        return root(b.total(b.square(x), axes, keepdims))
    powers = apply("pow", abs(x), order, flat_at_zero=True)
    return apply("pow", b.total(powers, axes, keepdims), 1 / b.number(order, x), flat_at_zero=True)


def contract(
    operands: Sequence[Node], labels: Sequence[Sequence[object]], result: Sequence[object]
) -> Node:
    """Einstein summation: each operand's axes carry `labels`; those not in `result` are summed."""
    dtype = promote(as_number(x).dtype for x in operands)
    summed = [name for name in dict.fromkeys(n for ns in labels for n in ns) if name not in result]
    order = [*result, *summed]
    sizes = dict.fromkeys(order, 1)
    for x, names in zip(operands, labels, strict=True):
        sizes |= {name: n for name, n in zip(names, x.shape, strict=True) if n != 1}
    if summed and len(operands) > 1 and math.prod(sizes.values()) > LARGE:
        wide = [b.widen(b.cast(x, dtype)) for x in operands]
        return b.cast(_by_matrix_products(wide, labels, result, sizes), dtype)

    def aligned(x: Node, names: Sequence[object]) -> Node:
        own = [order.index(name) for name in names]
        shape = [x.shape[own.index(axis)] if axis in own else 1 for axis in range(len(order))]
        moved = b.rearrange(lambda a: np.einsum(a, own, sorted(set(own))), b.widen(x))
        return b.reshape(moved, shape)

    product = aligned(operands[0], labels[0])
    for x, names in zip(operands[1:], labels[1:], strict=True):
        product = product * aligned(x, names)
    if summed:
        product = b.reduce("sum", product, range(len(result), len(order)))
    return b.cast(product, dtype)


def _by_matrix_products(
    operands: Sequence[Node],
    labels: Sequence[Sequence[object]],
    result: Sequence[object],
    sizes: Mapping[object, int],
) -> Node:
    """A contraction as one stacked product for each operand after the first."""

    def arranged(x: Node, names: Sequence[object], *groups: Sequence[object]) -> Node:
        """`x` with one axis for each group of labels, and summed over those in none."""
        moved = contract([x], [names], [name for group in groups for name in group])
        return b.reshape(moved, [math.prod(sizes[name] for name in group) for group in groups])

    # An axis of length 1 is broadcast, so it counts as absent.
    own = [
        [name for name, n in zip(names, x.shape, strict=True) if n > 1]
        for x, names in zip(operands, labels, strict=True)
    ]
    factors = [b.reshape(x, [n for n in x.shape if n > 1]) for x in operands]
    product, names = factors[0], own[0]
    for place in range(1, len(factors)):
        needed = dict.fromkeys([*result, *(name for later in own[place + 1 :] for name in later)])
        left, right = dict.fromkeys(names), dict.fromkeys(own[place])
        stack = [name for name in needed if name in left and name in right]
        rows = [name for name in left if name in needed and name not in right]
        columns = [name for name in right if name in needed and name not in left]
        inner = [name for name in left if name in right and name not in needed]
        product = b.stacked_product(
            arranged(product, names, stack, rows, inner),
            arranged(factors[place], own[place], stack, inner, columns),
        )
        names = [*stack, *rows, *columns]
        product = b.reshape(product, [sizes[name] for name in names])
    return arranged(product, names, *([name] if name in names else [] for name in result))


def einsum(subscripts: str, *operands: Node) -> Node:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")

    def names(term: str, ndim: int) -> list[object]:
        before, dots, after = term.partition("...")
        unnamed = ndim - len(before) - len(after) if dots else 0
        return [*before, *range(-unnamed, 0), *after]

    labels = [names(term, x.ndim) for term, x in zip(inputs.split(","), operands, strict=True)]
    unnamed = max(sum(isinstance(name, int) for name in names) for names in labels)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return contract(operands, labels, names(output, unnamed + len(output.replace("...", ""))))


def matmul(x: Node, y: Node) -> Node:
    left, rows = ("...ik", "i") if x.ndim > 1 else ("k", "")
    right, columns = ("...kj", "j") if y.ndim > 1 else ("k", "")
    return einsum(f"{left},{right}->...{rows}{columns}", x, y)


def cross(x: Node, y: Node, axis: int = -1) -> Node:
    def turned(v: Node, places: int) -> Node:
        return b.rearrange(lambda a: np.roll(a, -places, axis), v)

    return turned(x, 1) * turned(y, 2) - turned(x, 2) * turned(y, 1)


def ceil(x: Node) -> Node:
    return -b.floor(-x)


def remainder(x: Node, y: Node) -> Node:
    """The remainder with the sign of `y`, as Python's % has."""
    return x - b.cast(b.floor(x / y), x.dtype) * y


def fmod(x: Node, y: Node) -> Node:
    """The remainder with the sign of `x`, as C's has."""
    return x - b.cast(b.truncate(x / y), x.dtype) * y


def copysign(x: Node, y: Node) -> Node:
    return b.where(y < 0, -abs(x), abs(x))


def isfinite(x: Node) -> Node:
    return b.where(apply("isnan", x), False, ~apply("isinf", x))


def xor(p: Node, q: Node) -> Node:
    return (p | q) & ~(p & q)


def bits(x: Node) -> Node:
    """Two's complement along a new last axis, to be weighted with `PLACE_VALUES`."""
    halved = b.floor(b.expand_dims(b.cast(x, np.float64), -1) * 0.5 ** np.arange(BITS + 1))
    return halved > 2 * b.floor(halved * 0.5)


def ignoring_nan(op: str, x: Node, y: Node) -> Node:
    return b.where(apply("isnan", x), y, b.where(apply("isnan", y), x, apply(op, x, y)))


def nan_to_num(x: Node, nan: Node, high: Node, low: Node) -> Node:
    finite = b.where(apply("isinf", x), b.where(x > 0, high, low), x)
    return b.where(apply("isnan", x), nan, finite)


def frexp(x: Node) -> tuple[Node, Node]:
    wide = b.cast(x, np.float64)
    size = b.where(b.eq(wide, 0), 0.5, abs(wide))
    guess = b.floor(apply("log2", size)) + 1
    exponent = b.where(size < apply("exp2", guess - 1), guess - 1, guess)  # log2 may round up
    return wide / apply("exp2", exponent - 1) / 2, exponent


def logaddexp2(x: Node, y: Node) -> Node:
    unit = b.log(b.number(2, x))
    return apply("logaddexp", x * unit, y * unit) / unit


def celu(x: Node, alpha: Operand) -> Node:
    return b.where(x > 0, x, b.expm1(x / alpha) * alpha)


def sinc(x: Node) -> Node:
    zero = b.eq(x, 0)
    angle = b.pi(x) * b.where(zero, 1, x)
    return b.where(zero, 1, b.sin(angle) / angle)


def logit(p: Node) -> Node:
    return b.log(p / (1 - p))


def ndtr(x: Node) -> Node:
    return apply("erfc", -x / b.sqrt(b.number(2, x))) / 2


def xlogy(x: Operand, y: Operand, logarithm: str = "log") -> Node:
    """x·log(y), and 0 where x is 0. With "log1p" it is xlog1py."""
    weight, inside = as_nodes([x, y])
    outside = b.eq(weight, 0) & (inside <= (0 if logarithm == "log" else -1))
    return weight * apply(logarithm, b.where(outside, 1, inside))


def entr(x: Node) -> Node:
    return b.where(x < 0, -math.inf, -xlogy(x, x))


def gamma(x: Node) -> Node:
    negative = (x < 0) & b.eq(remainder(b.floor(x), b.number(2, x)), 1)
    size = b.exp(apply("lgamma", b.cast(x, np.float64)))
    return b.cast(b.where(negative, -size, size), x.dtype)


def betaln(x: Node, y: Node) -> Node:
    p, q = b.cast(x, np.float64), b.cast(y, np.float64)
    return b.cast(apply("lgamma", p) + apply("lgamma", q) - apply("lgamma", p + q), x.dtype)


def bessel(x: Node, order: int) -> Node:
    """The modified Bessel function I₀ or I₁."""
    wide = b.cast(x, np.float64)
    return b.cast(apply(f"i{order}e", wide) * b.exp(abs(wide)), x.dtype)
