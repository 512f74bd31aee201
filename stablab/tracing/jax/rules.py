"""JAX's primitives as nodes.

A rule takes the operands, and those of the equation's parameters that it names. It may also name
`out`, the first result's type, and `types`, the operands'. Its results are then cast and broadcast
to the types that the jaxpr gives them.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from jax.lax import RoundingMethod, ge_p

from stablab.formats import FORMATS, format_of
from stablab.graph import build as b
from stablab.graph import formulas, rounding, sorting
from stablab.graph.gradients import EXACT, differentiate
from stablab.graph.indexing import pad, windows
from stablab.graph.node import BOOL, REAL, Node, along, apply, constant
from stablab.tracing import conventions
from stablab.tracing.jax import indexing, linalg, special
from stablab.tracing.refusal import Unsupported

Rule = Callable[..., Node | Sequence[Node]]

# Parameters that change no exact value. Any other is refused, unless the rule names it.
_PLACEMENT = """sharding out_sharding dst_sharding concrete_mesh context_mesh layout
unconstrained_dims devices srcs copy_semantics"""
_HINTS = "accuracy precision indices_are_sorted unique_indices name"
_SAID_BY_OUT = "dtype new_dtype index_dtype weak_type shape new_sizes slice_sizes"
_WITHOUT_EFFECT = {*_PLACEMENT.split(), *_HINTS.split(), *_SAID_BY_OUT.split()}


def build(
    primitive: str,
    operands: Sequence[Any],
    params: Mapping[str, Any],
    table: Mapping[str, Rule] | None = None,
    **context: Any,
) -> Sequence[Any]:
    """The results of one equation. A parameter that is None has not been given."""
    rule = (table or RULES)[primitive]
    named = _parameters(rule)
    for name, value in params.items():
        if value is not None and name not in named and name not in _WITHOUT_EFFECT:
            raise Unsupported(f"with {name}=")
    built = rule(*operands, **{k: v for k, v in {**params, **context}.items() if k in named})
    return built if isinstance(built, Sequence) else [built]


@cache
def _parameters(rule: Rule) -> frozenset[str]:
    return frozenset(inspect.signature(rule).parameters)


def plain(formula: str | Callable[..., Any]) -> Rule:
    function = partial(apply, formula) if isinstance(formula, str) else formula
    return lambda *args: function(*args)


def _boolean(x: Node) -> Node:
    if x.dtype != BOOL:
        raise Unsupported("on the bits of integers")
    return x


def _logic(formula: Callable[..., Node]) -> Rule:
    return lambda *args: formula(*map(_boolean, args))


def convert(x: Node, source: np.dtype[Any], target: Any) -> Node:
    if target.kind not in "iu":
        return rounding.cast(x, target)
    if x.is_float:
        return conventions.saturate(x, target)
    return b.cast(conventions.wrap_around(x, source, target), target)


def _reduce_precision(x: Node, *, exponent_bits: int, mantissa_bits: int) -> Node:
    """A cast to a narrower format and back."""
    own = format_of(x.dtype)
    assert own is not None
    kept = (
        min(mantissa_bits + 1, own.precision),
        min(2 ** (exponent_bits - 1) - 1, own.max_exponent),
    )
    for fmt in FORMATS.values():
        if (fmt.precision, fmt.max_exponent) == kept:
            return b.cast(x, fmt.dtype)
    raise Unsupported(f"to {exponent_bits} bits of exponent and {mantissa_bits} of mantissa")


def _mul(*args: Node, types: Sequence[Any], out: Any, out_dtype: Any = None) -> Node:
    if out_dtype is not None:
        args = tuple(convert(x, t.dtype, out.dtype) for x, t in zip(args, types, strict=True))
    return apply("mul", *args)


def _factors(x: Node, y: Node, preferred: Any) -> tuple[Node, Node]:
    """The operands of a product, in the type that it accumulates in."""
    if preferred is not None and (x.is_float or y.is_float) and not format_of(preferred):
        raise Unsupported(f"of floats with preferred_element_type={preferred}")
    if preferred is not None and preferred.itemsize > x.dtype.itemsize:
        return b.cast(x, preferred), b.cast(y, preferred)
    return x, y


def select(index: Node, *cases: Node) -> Node:
    if index.dtype == BOOL:
        return b.where(index, cases[-1], cases[0])
    chosen = cases[-1]
    for position in reversed(range(len(cases) - 1)):
        chosen = b.where(index <= position, cases[position], chosen)
    return chosen


def _integer_pow(x: Node, *, y: int) -> Node:
    if not x.is_float:
        return math.prod([x] * y, start=constant(1))
    return b.square(x) if y == 2 else x**y


def _round(x: Node, *, rounding_method: RoundingMethod) -> Node:
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return apply("round", x)
    return b.sign(x) * b.floor(abs(x) + 0.5)


def _broadcast_in_dim(x: Node, *, shape: Any, broadcast_dimensions: Any) -> Node:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return b.reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))])


def _transpose(x: Node, *, permutation: Any) -> Node:
    return b.rearrange(lambda a: a.transpose(permutation), x)


def _reshape(x: Node, *, out: Any, dimensions: Any = None) -> Node:
    return b.reshape(_transpose(x, permutation=dimensions) if dimensions else x, out.shape)


def _slice(x: Node, *, start_indices: Any, limit_indices: Any, strides: Any) -> Node:
    return b.index(x, tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim)))


def _split(x: Node, *, sizes: Any, axis: int) -> list[Node]:
    ends = itertools.accumulate(sizes, initial=0)
    return [b.part(x, slice(*piece), axis) for piece in itertools.pairwise(ends)]


def _unstack(x: Node, *, axis: int) -> list[Node]:
    return [b.index(x, (slice(None),) * axis + (i,)) for i in range(x.shape[axis])]


def _iota(*, dimension: int, out: Any) -> Node:
    return constant(np.indices(out.shape, sparse=True)[dimension])


def _reduction(formula: str | Callable[..., Node]) -> Rule:
    function = partial(b.reduce, formula) if isinstance(formula, str) else formula
    return lambda x, axes: function(x, axes) if axes else x


def _extreme(formula: Callable[..., Node]) -> Rule:
    def reduce(x: Node, axes: Sequence[int]) -> Node:
        if not x.size and not x.is_float:  # the result is the end of the type, not an infinity
            raise Unsupported("of no integers")
        return formula(x, axes)

    return _reduction(reduce)


def _all_or_any(formula: Callable[..., Node]) -> Rule:
    return _reduction(lambda x, axes: formula(_boolean(x), axes))


def _cumulative(scan: Callable[[Node, int], Node]) -> Rule:
    def rule(x: Node, *, axis: int, reverse: bool) -> Node:
        return b.flip(scan(b.flip(x, axis), axis), axis) if reverse else scan(x, axis)

    return rule


def _sort(*args: Node, dimension: int, num_keys: int, is_stable: bool) -> list[Node]:
    if len(args) == 1:
        return [conventions.sort(args[0], dimension)]
    arrays = list(args)
    for key in reversed(range(num_keys)):
        # Each later pass has to keep the order that the earlier ones made.
        _, order = sorting.sort(arrays[key], dimension, stable=is_stable or key < num_keys - 1)
        arrays = [b.gather(x, order, dimension) for x in arrays]
    return arrays


def _top_k(x: Node, *, k: int, axis: int = -1) -> list[Node]:
    order = along("argsort", -x, axis)
    return [b.part(lane, slice(k), axis) for lane in (-along("sort", -x, axis), order)]


def _dot_general(x: Node, y: Node, *, dimension_numbers: Any, preferred_element_type: Any) -> Node:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch), strict=True))
    left = list(range(x.ndim))
    right = [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    free = [label for label in (*left, *right) if label not in shared.values()]
    factors = _factors(x, y, preferred_element_type)
    return formulas.contract(factors, [left, right], [*x_batch, *free])


def _convolve(
    x: Node,
    kernel: Node,
    *,
    dimension_numbers: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any,
) -> Node:
    if batch_group_count != 1:
        raise Unsupported("with batch groups")
    x, kernel = _factors(x, kernel, preferred_element_type)
    x_axes, kernel_axes, out_axes = dimension_numbers
    x, kernel = _transpose(x, permutation=x_axes), _transpose(kernel, permutation=kernel_axes)
    groups, taps = feature_group_count, kernel.shape[2:]
    patches = windows(x, 0, taps, window_strides, padding, lhs_dilation, rhs_dilation)
    places = patches.shape[2 : x.ndim]
    patches = b.reshape(patches, (x.shape[0], groups, -1, math.prod(places), math.prod(taps)))
    filters = b.reshape(kernel, (groups, -1, kernel.shape[1], math.prod(taps)))
    result = formulas.einsum("ngcpt,goct->ngop", patches, filters)
    result = b.reshape(result, (x.shape[0], kernel.shape[0], *places))
    return _transpose(result, permutation=np.argsort(out_axes))


def _pooling(reduce: Callable[..., Node], fill: float) -> Rule:
    def rule(
        x: Node,
        *,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        base_dilation: Any,
        window_dilation: Any,
    ) -> Node:
        numbers = x if x.is_float else b.cast(x, REAL)  # which can hold an infinite fill
        geometry = window_dimensions, window_strides, padding, base_dilation, window_dilation
        patches = windows(numbers, fill, *geometry)
        return reduce(patches, range(x.ndim, 2 * x.ndim))

    return rule


def _selected(values: Node, x: Node, select_prim: Any, *geometry: Any) -> Node:
    """From each window of `values`, the element in whose place `x` has its largest, or smallest."""
    keys = x if select_prim is ge_p else -x
    patches = (windows(v, fill, *geometry) for v, fill in ((keys, -math.inf), (values, 0)))
    keys, values = (b.reshape(v, (*v.shape[: x.ndim], -1)) for v in patches)
    return b.index(b.gather(values, along("argmax", keys, -1), -1), (..., 0))


def _select_and_gather(
    tangents: Node,
    x: Node,
    *,
    select_prim: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> Node:
    """The forward derivative of max-pooling."""
    geometry = window_dimensions, window_strides, padding, base_dilation, window_dilation
    return _selected(tangents, x, select_prim, *geometry)


def _select_and_scatter(
    source: Node,
    x: Node,
    *,
    select_prim: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
) -> Node:
    """The gradient of max-pooling, which is the transpose of its forward derivative."""
    tangents, ones = constant(np.zeros(x.shape), x.dtype), [1] * x.ndim
    y = _selected(tangents, x, select_prim, window_dimensions, window_strides, padding, ones, ones)
    return differentiate([y], [source], [tangents], EXACT)[0]


_SAME_NAME = (
    "abs acos acosh add asin asinh atan atan2 atanh cbrt cos cosh div erf erfc exp exp2 expm1 "
    "floor le lgamma log log1p lt neg pow rsqrt sign sin sinh sqrt square sub tan tanh"
)
_UNCHANGED = "copy name real sharding_constraint reshard stage"

RULES: dict[str, Rule] = {
    **{name: plain(name) for name in _SAME_NAME.split()},
    **{name: plain(lambda x: x) for name in _UNCHANGED.split()},
    "convert_element_type": lambda x, types, out: convert(x, types[0].dtype, out.dtype),
    "reduce_precision": _reduce_precision,
    "mul": _mul,
    "device_put": lambda *args: args,
    "optimization_barrier": lambda *args: args,
    "means": lambda *args, formula, exact: formula(*args),
    "formula": lambda *args, formula: formula(*args),
    "stop_gradient": plain("detach"),
    "add_any": plain("add"),
    "max": plain("maximum"),
    "min": plain("minimum"),
    "clamp": plain(lambda low, x, high: apply("clip", x, low, high)),
    "ceil": plain(formulas.ceil),
    "rem": plain(conventions.fmod),
    "round": _round,
    "integer_pow": _integer_pow,
    "logistic": plain("sigmoid"),
    "erf_inv": plain("erfinv"),
    "bessel_i0e": plain("i0e"),
    "bessel_i1e": plain("i1e"),
    "digamma": plain(lambda x: apply("polygamma", x, order=0)),
    "polygamma": plain(special.polygamma),
    "zeta": plain(special.closed_or("zeta", special.zeta)),
    "igamma": plain(special.closed_or("gammainc", lambda a, x: 1 - special.upper_gamma(a, x))),
    "igammac": plain(special.closed_or("gammaincc", special.upper_gamma)),
    "igamma_grad_a": plain("gammainc_slope"),
    "regularized_incomplete_beta": plain(special.closed_or("betainc", special.incomplete_beta)),
    "eq": plain(conventions.equal),
    "ne": plain(conventions.unequal),
    "gt": plain(lambda x, y: x > y),
    "ge": plain(lambda x, y: x >= y),
    "eq_to": plain("eq"),  # these three give NaN and -0 a place in the order
    "lt_to": plain("lt"),
    "le_to": plain("le"),
    "is_finite": plain(formulas.isfinite),
    "and": _logic(lambda x, y: x & y),
    "or": _logic(lambda x, y: x | y),
    "xor": _logic(formulas.xor),
    "not": _logic(lambda x: ~x),
    "select_n": plain(select),
    "iota": _iota,
    "empty": lambda out: constant(0, out.dtype),
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions: b.rearrange(lambda a: a.squeeze(dimensions), x),
    "transpose": _transpose,
    "rev": lambda x, dimensions: b.rearrange(lambda a: np.flip(a, dimensions), x),
    "tile": lambda x, reps: b.rearrange(lambda a: np.tile(a, reps), x),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "stack": lambda *args, axis: b.stack(args, axis),
    "concatenate": lambda *args, dimension: b.concatenate(args, dimension),
    "pad": lambda x, fill, padding_config: pad(x, fill, padding_config),
    "gather": indexing.gather,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "scatter": indexing.scatter,
    "scatter-add": partial(indexing.scatter_reduce, "sum"),
    "scatter-sub": partial(indexing.scatter_reduce, "sum", negate=True),
    "scatter-mul": partial(indexing.scatter_reduce, "prod"),
    "scatter-max": partial(indexing.scatter_reduce, "max"),
    "scatter-min": partial(indexing.scatter_reduce, "min"),
    "reduce_sum": _reduction("sum"),
    "reduce_prod": _reduction("prod"),
    "reduce_max": _extreme(partial(b.reduce, "max")),
    "reduce_min": _extreme(formulas.smallest),
    "reduce_or": _all_or_any(formulas.any_of),
    "reduce_and": _all_or_any(formulas.all_of),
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
    "select_and_gather_add": _select_and_gather,
    "select_and_scatter_add": _select_and_scatter,
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolve,
    **linalg.RULES,
}
