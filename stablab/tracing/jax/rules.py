"""JAX's primitives as nodes.

A rule takes the operands, the equation's parameters and `out`, the first result's type. Its
results are then cast and broadcast to the types that the jaxpr gives them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import RoundingMethod

from stablab.graph import build as b
from stablab.graph import formulas, linalg
from stablab.graph.indexing import pad, windows
from stablab.graph.node import BOOL, Node, along, apply, constant
from stablab.tracing.jax import indexing, special
from stablab.tracing.refusal import Unsupported

Rule = Callable[..., Node | Sequence[Node]]


def _plain(formula: str | Rule) -> Rule:
    function = partial(apply, formula) if isinstance(formula, str) else formula
    return lambda *args, **_: function(*args)


def _logic(formula: Callable[..., Node]) -> Rule:
    def rule(*args: Node, **_: Any) -> Node:
        if args[0].dtype != BOOL:
            raise Unsupported("on the bits of integers")
        return formula(*args)

    return rule


def _equal(x: Node, y: Node) -> Node:
    return ~apply("isnan", x) if x is y else b.eq(x, y)


def _unequal(x: Node, y: Node) -> Node:
    return apply("isnan", x) if x is y else ~b.eq(x, y)


def select(index: Node, *cases: Node) -> Node:
    if index.dtype == BOOL:
        return b.where(index, cases[-1], cases[0])
    chosen = cases[-1]
    for position in reversed(range(len(cases) - 1)):
        chosen = b.where(index <= position, cases[position], chosen)
    return chosen


def _integer_pow(x: Node, *, y: int, **_: Any) -> Node:
    if not x.is_float:
        return math.prod([x] * y, start=constant(1))
    return b.square(x) if y == 2 else x**y


def _round(x: Node, *, rounding_method: RoundingMethod, **_: Any) -> Node:
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return apply("round", x)
    return b.sign(x) * b.floor(abs(x) + 0.5)


def _broadcast_in_dim(x: Node, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Node:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return b.reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))])


def _transpose(x: Node, *, permutation: Any, **_: Any) -> Node:
    return b.rearrange(lambda a: a.transpose(permutation), x)


def _reshape(x: Node, *, out: Any, dimensions: Any = None, **_: Any) -> Node:
    return b.reshape(_transpose(x, permutation=dimensions) if dimensions else x, out.shape)


def _slice(x: Node, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Node:
    return b.index(x, tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim)))


def _split(x: Node, *, sizes: Any, axis: int, **_: Any) -> list[Node]:
    ends = itertools.accumulate(sizes, initial=0)
    return [b.part(x, slice(*piece), axis) for piece in itertools.pairwise(ends)]


def _unstack(x: Node, *, axis: int, **_: Any) -> list[Node]:
    return [b.index(x, (slice(None),) * axis + (i,)) for i in range(x.shape[axis])]


def _iota(*, dimension: int, out: Any, **_: Any) -> Node:
    return constant(np.indices(out.shape, sparse=True)[dimension])


def _reduction(formula: str | Callable[..., Node]) -> Rule:
    function = partial(b.reduce, formula) if isinstance(formula, str) else formula
    return lambda x, axes, **_: function(x, axes) if axes else x


def _cumulative(scan: Callable[[Node, int], Node]) -> Rule:
    def rule(x: Node, *, axis: int, reverse: bool, **_: Any) -> Node:
        return b.flip(scan(b.flip(x, axis), axis), axis) if reverse else scan(x, axis)

    return rule


def _sort(*args: Node, dimension: int, num_keys: int, **_: Any) -> list[Node]:
    if len(args) == 1:
        return [along("sort", args[0], dimension)]
    arrays = list(args)
    for key in reversed(range(num_keys)):
        order = along("argsort", arrays[key], dimension)
        arrays = [b.gather(x, order, dimension) for x in arrays]
    return arrays


def _top_k(x: Node, *, k: int, axis: int = -1, **_: Any) -> list[Node]:
    order = along("argsort", -x, axis)
    return [b.part(lane, slice(k), axis) for lane in (-along("sort", -x, axis), order)]


def _dot_general(x: Node, y: Node, *, dimension_numbers: Any, out: Any, **_: Any) -> Node:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch), strict=True))
    left = list(range(x.ndim))
    right = [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    free = [label for label in (*left, *right) if label not in shared.values()]
    if out.dtype.itemsize > x.dtype.itemsize:
        x, y = b.cast(x, out.dtype), b.cast(y, out.dtype)
    return formulas.contract([x, y], [left, right], [*x_batch, *free])


def _convolve(x: Node, kernel: Node, *, dimension_numbers: Any, **params: Any) -> Node:
    if params["batch_group_count"] != 1:
        raise Unsupported("with batch groups")
    x_axes, kernel_axes, out_axes = dimension_numbers
    x, kernel = _transpose(x, permutation=x_axes), _transpose(kernel, permutation=kernel_axes)
    groups, taps = params["feature_group_count"], kernel.shape[2:]
    geometry = (params[k] for k in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    patches = windows(x, 0, taps, *geometry)
    places = patches.shape[2 : x.ndim]
    patches = b.reshape(patches, (x.shape[0], groups, -1, math.prod(places), math.prod(taps)))
    filters = b.reshape(kernel, (groups, -1, kernel.shape[1], math.prod(taps)))
    result = formulas.einsum("ngcpt,goct->ngop", patches, filters)
    result = b.reshape(result, (x.shape[0], kernel.shape[0], *places))
    return _transpose(result, permutation=np.argsort(out_axes))


def _pooling(reduce: Callable[..., Node], fill: float) -> Rule:
    def rule(x: Node, **params: Any) -> Node:
        names = "window_dimensions window_strides padding base_dilation window_dilation"
        patches = windows(x, fill, *(params[name] for name in names.split()))
        return reduce(patches, range(x.ndim, 2 * x.ndim))

    return rule


def _triangular_solve(a: Node, y: Node, *, lower: bool, transpose_a: bool, **params: Any) -> Node:
    return linalg.solve_triangular(
        linalg.transposed(a) if transpose_a else a,
        y,
        lower=lower != transpose_a,
        unit_diagonal=params["unit_diagonal"],
        left=params["left_side"],
    )


_SAME_NAME = (
    "abs acos acosh add asin asinh atan atan2 atanh cbrt cos cosh div erf erfc exp exp2 expm1 "
    "floor le lgamma log log1p lt mul neg pow rsqrt sign sin sinh sqrt square sub tan tanh"
)
_UNCHANGED = (
    "convert_element_type copy copy_p name real reduce_precision sharding_constraint reshard stage"
)

RULES: dict[str, Rule] = {
    **{name: _plain(name) for name in _SAME_NAME.split()},
    **{name: _plain(lambda x: x) for name in _UNCHANGED.split()},
    "device_put": lambda *args, **_: args,
    "optimization_barrier": lambda *args, **_: args,
    "means": lambda *args, formula, **_: formula(*args),
    "stop_gradient": _plain("detach"),
    "add_any": _plain("add"),
    "max": _plain("maximum"),
    "min": _plain("minimum"),
    "clamp": _plain(lambda low, x, high: apply("clip", x, low, high)),
    "ceil": _plain(formulas.ceil),
    "rem": _plain(formulas.fmod),
    "round": _round,
    "integer_pow": _integer_pow,
    "logistic": _plain("sigmoid"),
    "erf_inv": _plain("erfinv"),
    "bessel_i0e": _plain("i0e"),
    "bessel_i1e": _plain("i1e"),
    "digamma": _plain(lambda x: apply("polygamma", x, order=0)),
    "polygamma": _plain(special.polygamma),
    "zeta": _plain(special.closed_or("zeta", special.zeta)),
    "igamma": _plain(special.closed_or("gammainc", lambda a, x: 1 - special.upper_gamma(a, x))),
    "igammac": _plain(special.closed_or("gammaincc", special.upper_gamma)),
    "igamma_grad_a": _plain("gammainc_slope"),
    "regularized_incomplete_beta": _plain(special.closed_or("betainc", special.incomplete_beta)),
    "eq": _plain(_equal),
    "ne": _plain(_unequal),
    "gt": _plain(lambda x, y: x > y),
    "ge": _plain(lambda x, y: x >= y),
    "eq_to": _plain("eq"),  # these three give NaN and -0 a place in the order
    "lt_to": _plain("lt"),
    "le_to": _plain("le"),
    "is_finite": _plain(formulas.isfinite),
    "and": _logic(lambda x, y: x & y),
    "or": _logic(lambda x, y: x | y),
    "xor": _logic(formulas.xor),
    "not": _logic(lambda x: ~x),
    "select_n": _plain(select),
    "iota": _iota,
    "empty": lambda out, **_: constant(0, out.dtype),
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": lambda x, out, **_: b.reshape(x, out.shape),
    "transpose": _transpose,
    "rev": lambda x, dimensions, **_: b.rearrange(lambda a: np.flip(a, dimensions), x),
    "tile": lambda x, reps, **_: b.rearrange(lambda a: np.tile(a, reps), x),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "stack": lambda *args, axis, **_: b.stack(args, axis),
    "concatenate": lambda *args, dimension, **_: b.concatenate(args, dimension),
    "pad": lambda x, fill, padding_config, **_: pad(x, fill, padding_config),
    "gather": indexing.gather,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "scatter": partial(indexing.scatter, "set"),
    "scatter-add": partial(indexing.scatter, "sum"),
    "scatter-sub": lambda x, at, y, **params: indexing.scatter("sum", x, at, -y, **params),
    "scatter-mul": partial(indexing.scatter, "prod"),
    "scatter-max": partial(indexing.scatter, "max"),
    "scatter-min": partial(indexing.scatter, "min"),
    "reduce_sum": _reduction("sum"),
    "reduce_prod": _reduction("prod"),
    "reduce_max": _reduction("max"),
    "reduce_min": _reduction(formulas.smallest),
    "reduce_or": _reduction(formulas.any_of),
    "reduce_and": _reduction(formulas.all_of),
    "argmax": _reduction("argmax"),
    "argmin": _reduction(lambda x, axes: b.reduce("argmax", -x, axes)),
    "cumsum": _cumulative(partial(along, "cumsum")),
    "cumprod": _cumulative(partial(along, "cumprod")),
    "cummax": _cumulative(partial(formulas.running, "maximum")),
    "cummin": _cumulative(partial(formulas.running, "minimum")),
    "cumlogsumexp": _cumulative(partial(formulas.running, "logaddexp")),
    "reduce_window_sum": _pooling(partial(b.reduce, "sum"), 0),
    "reduce_window_max": _pooling(partial(b.reduce, "max"), -math.inf),
    "reduce_window_min": _pooling(formulas.smallest, math.inf),
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolve,
    "cholesky": _plain(linalg.cholesky),
    "lu": _plain(linalg.lu),
    "triangular_solve": _triangular_solve,
}
