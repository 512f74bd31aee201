"""The first rung for large graphs: balls mid ± (relative·|mid| + absolute) in float64.

The two bounds are mostly shared along each row, and are stored as broadcast arrays. So a step costs
about what it does in plain float64, and a matrix product is one call of BLAS. In return a small
element beside large ones has a wide enclosure, and no rounding is ever found to be exact.

A ball with a part that is not finite is unknown. Small arrays, and the rarer functions, go through
`float_intervals`.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial, wraps

import numpy as np

from stablab.formats import Array, Format, without_repeats
from stablab.truth import float_intervals
from stablab.truth.float_intervals import ELEMENTARY, MARGIN, FloatIntervals, summing_error
from stablab.truth.rung import Parts

_U = 2.0**-53  # the unit roundoff
_FLOOR = 2.0**-400  # covers underflow, and keeps products of bounds clear of slow subnormals
_NEGLIGIBLE = 2.0**-300
_NORM_FLOOR = 2.0**-500  # covers an element whose square underflows
_SMALL = 2**13  # elements
_RELATIVE = 2.0**-38  # a radius below this share of its midpoint is kept as a relative one
_INTERVALS = FloatIntervals()


def _ball(mid: Array, relative: Array | float, absolute: Array | float) -> Parts:
    return mid, *(np.broadcast_to(x * MARGIN, mid.shape) for x in (relative, absolute))


def _radius(a: Parts) -> Array:
    mid, relative, absolute = map(without_repeats, a)
    return relative * np.abs(mid) + absolute if relative.any() else absolute


def _with_radius(mid: Array, radius: Array) -> Parts:
    if not radius.any():
        return _ball(mid, 0.0, 0.0)
    size = np.abs(mid)
    is_narrow = radius < size * _RELATIVE
    relative = np.where(is_narrow & (radius > 0), np.maximum(radius / size, _U), 0)
    if relative.size > _SMALL:
        relative = _row_maximum(relative)
    return _ball(mid, relative, 0.0 if is_narrow.all() else np.where(is_narrow, 0, radius))


def _to_intervals(a: Parts) -> Parts:
    return float_intervals.around(without_repeats(a[0]), _radius(a) * MARGIN)


def _by_intervals(function: Callable[..., Parts], *operands: Parts, **params: int) -> Parts:
    shape = np.broadcast_shapes(*(x[0].shape for x in operands))
    ends = function(*map(_to_intervals, operands), **params)
    ball = _with_radius(*float_intervals.midpoint_and_radius(ends))
    return tuple(np.broadcast_to(part, shape) for part in ball)


def _elementwise(op: str) -> Callable[[Callable[..., Parts]], Callable[..., Parts]]:
    """Give a function its operands without their repeats, unless they are small."""

    def decorate(function: Callable[..., Parts]) -> Callable[..., Parts]:
        @wraps(function)
        def run(*operands: Parts) -> Parts:
            compact = [tuple(map(without_repeats, x)) for x in operands]
            own = np.broadcast_shapes(*(part.shape for x in compact for part in x))
            if math.prod(own) <= _SMALL:
                return _by_intervals(_INTERVALS.functions[op], *operands)
            shape = np.broadcast_shapes(*(x[0].shape for x in operands))
            return tuple(np.broadcast_to(part, shape) for part in function(*compact))

        return run

    return decorate


def _row_maximum(x: Array) -> Array:
    return x.max(axis=-2, keepdims=True) if x.ndim > 1 else x


def _times_size(factor: Array, mid: Array) -> Array | float:
    """A bound on factor·|mid| that is the same along each row of `mid`."""
    if not factor.any():
        return 0.0
    if mid.ndim < 2:
        return factor * np.abs(mid)
    return factor * np.maximum(_row_maximum(mid), -mid.min(axis=-2, keepdims=True))


def _sum_of_two(operation: np.ufunc, a: Parts, b: Parts) -> Parts:
    absolute = a[2] + b[2] + _times_size(a[1], a[0]) + _times_size(b[1], b[0])
    return operation(a[0], b[0]), np.array(_U * MARGIN), (absolute + _FLOOR) * MARGIN


@_elementwise("mul")
def mul(a: Parts, b: Parts) -> Parts:
    product = a[0] * b[0]
    relative = (a[1] + b[1] + a[1] * b[1] + _U) * MARGIN
    terms = [_FLOOR * (1 + relative), *[a[2] * b[2] * MARGIN] * bool(a[2].any() and b[2].any())]
    for x, y in ((a, b), (b, a)):
        if x[2].size > y[0].size:
            terms.append(x[2] * (np.abs(y[0]) * ((1 + y[1]) * MARGIN) + _FLOOR))
        elif (factor := x[2] * ((1 + y[1]) * MARGIN)).max() < _NEGLIGIBLE:
            terms.append(_times_size(factor, y[0]))
        else:  # element by element, or a softmax's gradient would lose three digits
            size = np.abs(np.broadcast_to(y[0], np.broadcast_shapes(y[0].shape, factor.shape)))
            terms.append(np.multiply(size, factor, out=size))
    *others, absolute = sorted(map(np.asarray, terms), key=np.size)
    rest = sum(others)
    in_place = np.broadcast_shapes(absolute.shape, np.shape(rest)) == absolute.shape
    return product, relative, np.add(absolute, rest, out=absolute if in_place else None)


def div(a: Parts, b: Parts) -> Parts:
    divide = _INTERVALS.functions["div"]
    if without_repeats(b[0]).size >= without_repeats(a[0]).size or a[0].size <= _SMALL:
        return _by_intervals(divide, a, b)
    return mul(a, _by_intervals(divide, _ball(np.ones(1), 0.0, 0.0), b))


def neg(a: Parts) -> Parts:
    return -a[0], a[1], a[2]


@_elementwise("exp")
def exp(a: Parts) -> Parts:
    # Below −1500 the floor covers the result, so a mask of −1e9 need not widen its whole row.
    shift = _times_size(a[1], a[0])
    capped = np.where((a[1] <= 0.25) & np.isfinite(shift), np.minimum(shift, 1500 * a[1]), shift)
    relative = (np.expm1((a[2] + capped) * MARGIN) + ELEMENTARY) * MARGIN
    values = a[0].clip(-300, np.inf)
    return np.exp(values, out=values), relative, _FLOOR * (1 + relative)


def where(mask: Array, a: Parts, b: Parts) -> Parts:
    """An exact branch takes the other's bounds, which keeps those small to store."""
    mid = np.where(mask, a[0], b[0])
    is_exact = (not any(without_repeats(bound).any() for bound in x[1:]) for x in (a, b))
    if mid.size <= _SMALL or not any(is_exact):
        return mid, *(np.where(mask, a[n], b[n]) for n in (1, 2))
    return _ball(mid, *(np.maximum(without_repeats(a[n]), without_repeats(b[n])) for n in (1, 2)))


def _norms(x: Array, axis: int) -> Array:
    """An upper bound on the 2-norm of each lane."""
    compact = without_repeats(x)
    labels = list(range(x.ndim))
    squares = np.einsum(compact, labels, compact, labels, labels[:axis] + labels[axis + 1 :])
    squares = np.expand_dims(squares, axis) * (x.shape[axis] / compact.shape[axis])
    return (np.sqrt(squares) + math.sqrt(x.shape[axis]) * _NORM_FLOOR) * MARGIN


def _lane_bounds(a: Parts, axis: int) -> tuple[Array, Array]:
    """For each lane, the 2-norms of its midpoints and of its radii."""
    norms = _norms(a[0], axis)
    return norms, without_repeats(a[1]).max(axis, keepdims=True) * norms + _norms(a[2], axis)


def total(a: Parts) -> Parts:
    """In two stages, so that no term passes through more than about 2√n additions."""
    terms, width = len(a[0]), math.isqrt(len(a[0]))
    whole = terms - terms % width
    partial_sums = a[0][:whole].reshape(-1, width, *a[0].shape[1:]).sum(axis=0)
    mid = partial_sums.sum(axis=0, keepdims=True) + a[0][whole:].sum(axis=0, keepdims=True)
    sizes, (relative, absolute) = np.abs(a[0]).sum(axis=0), map(without_repeats, a[1:])
    share = summing_error(terms // width + width + 1) + relative.max(axis=0)
    radius = (share * sizes + absolute.sum(axis=0) * (terms / len(absolute)) + _FLOOR) * MARGIN
    return _with_radius(*np.broadcast_arrays(mid, radius))


def matmul(a: Parts, b: Parts) -> Parts:
    """Rump's bound, with each |row|·|column| bounded by the product of their 2-norms."""
    rows, row_errors = _lane_bounds(a, 2)
    columns, column_errors = _lane_bounds(b, 1)
    # The columns share one bound if that loses little, or saves an array larger than the operands.
    is_even = columns.max() <= 2 * columns.min()
    grows = rows.size * b[0].shape[2] > max(a[0].size, b[0].size)
    if (is_even or grows) and _is_narrow(columns, column_errors):
        columns, column_errors = (x.max(axis=2, keepdims=True) for x in (columns, column_errors))
    rounding = summing_error(a[0].shape[2]) * rows
    # The norms bound every partial sum, so an overflow leaves the radius unknown too.
    rest = _FLOOR + 0 * (4 * rows * columns.max(axis=2, keepdims=True))
    radius = (rounding + row_errors) * MARGIN * columns + rest
    if column_errors.max() < _NEGLIGIBLE:  # as an input's are
        column_errors = column_errors.max(axis=2, keepdims=True)
    radius = radius + (rows + row_errors) * MARGIN * column_errors
    product = np.moveaxis(np.moveaxis(a[0], -1, 0) @ np.moveaxis(b[0], -1, 0), 0, -1)
    return product, *(np.broadcast_to(x, product.shape) for x in (0.0, radius))


def _is_narrow(norms: Array, errors: Array) -> bool:
    """Whether no lane's error would spoil the others, as that of a tie's hull would."""
    return bool(errors.max() <= norms.max() * _RELATIVE * 2**8)


class NormwiseBalls:
    bits = 53
    functions: Mapping[str, Callable[..., Parts]] = {
        **{op: partial(_by_intervals, own) for op, own in _INTERVALS.functions.items()},
        "add": _elementwise("add")(partial(_sum_of_two, np.add)),
        "sub": _elementwise("sub")(partial(_sum_of_two, np.subtract)),
        "mul": mul,
        "div": div,
        "neg": neg,
        "abs": lambda a: (np.abs(a[0]), a[1], a[2]),
        "square": lambda a: mul(a, a),
        "exp": exp,
        "where": where,
        "sum": total,
        "matmul": matmul,
    }

    def exact(self, values: Array) -> Parts:
        return _ball(values, 0.0, 0.0)

    def pi(self) -> Parts:
        return _ball(np.array([np.pi]), _U, 0.0)

    def anything(self, like: Parts) -> Parts:
        return _ball(np.zeros(like[0].shape), 0.0, np.inf)

    def hull(self, a: Parts, b: Parts) -> Parts:
        return _by_intervals(_INTERVALS.hull, a, b)

    def order(self, a: Parts, b: Parts) -> tuple[Array, Array, Array]:
        shape = np.broadcast_shapes(a[0].shape, b[0].shape)
        below, equal, above = _INTERVALS.order(_to_intervals(a), _to_intervals(b))
        return tuple(np.broadcast_to(x, shape) for x in (below, equal, above))  # type: ignore[return-value]

    def centre(self, a: Parts) -> Parts:
        return self.exact(np.nan_to_num(a[0]))

    def keys(self, a: Parts) -> Array:
        return a[0]

    def measure(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        measures = _INTERVALS.measure(_to_intervals(a), fmt)
        return tuple(np.broadcast_to(x, a[0].shape) for x in measures)  # type: ignore[return-value]

    def centred(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        shape = a[0].shape
        return a[0], np.broadcast_to(0.0, shape), np.broadcast_to(_radius(a) * MARGIN, shape)
