"""Operators, ufuncs and other elementwise work."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.node import BOOL, INT, REAL, Node, apply, constant
from stablab.tracing import conventions
from stablab.tracing.numpy.dispatch import Function, by_rule, handles, rule, takes_out
from stablab.tracing.numpy.masks import on_selections
from stablab.tracing.numpy.values import (
    PYTHON_NUMBERS,
    concrete,
    dtype_of,
    has_tracers,
    known,
    lift,
    pack,
    wrap,
)
from stablab.tracing.refusal import Unsupported

Formula = Callable[..., Any]


def primitives(same: str, **renamed: str) -> dict[str, Formula]:
    names = {**{name: name for name in same.split()}, **renamed}
    return {name: partial(apply, op) for name, op in names.items()}


def wide(formula: Formula) -> Formula:
    """A rule whose steps are taken in float64, for a built-in that loses nothing inside."""
    return lambda *xs: formula(*(b.cast(x, REAL) if x.is_float else x for x in xs))


def _bitwise(logic: Formula) -> Formula:
    def formula(x: Node, y: Node) -> Node:
        if x.dtype == BOOL:
            return logic(x, y)
        return b.reduce(
            "sum", b.where(logic(f.bits(x), f.bits(y)), constant(f.PLACE_VALUES), 0), -1
        )

    return formula


def _bitwise_and(x: Node, y: Node) -> Node:
    mask = int(y.number or 0) if y.dtype == INT else 0
    if mask > 0 and not mask & (mask + 1):
        return f.remainder(x, constant(mask + 1))
    return _bitwise(Node.__and__)(x, y)


def _power_of_two(n: Node) -> Node:
    fixed = n.number
    if fixed is not None and abs(fixed) < 1000:
        return constant(2.0**fixed)
    return apply("exp2", b.cast(n, REAL))


def _left_shift(x: Node, n: Node) -> Node:
    """NumPy reads a negative count as a huge one, which shifts every bit out."""
    return x * b.where(n < 0, 0, _power_of_two(n))


def _right_shift(x: Node, n: Node) -> Node:
    return b.where(n < 0, -b.cast(x < 0, INT), b.floor(x / _power_of_two(n)))


def _modf(x: Node) -> tuple[Node, Node]:
    return b.where(apply("isinf", x), 0, x - b.truncate(x)), b.truncate(x)


def _frexp(x: Node) -> tuple[Node, Node]:
    endless, (mantissa, exponent) = apply("isinf", x), f.frexp(x)
    return b.where(endless, x, mantissa), b.where(endless, 0, exponent)


def _power(x: Node, y: Node) -> Node:
    return b.square(x) if y.number == 2 and not y.ndim else x**y


NUMPY: dict[str, Formula] = {
    **primitives(
        "add sign square sqrt cbrt hypot floor maximum minimum exp exp2 expm1 log log2 log10 log1p "
        "logaddexp sin cos tan sinh cosh tanh isnan isinf",
        subtract="sub",
        multiply="mul",
        divide="div",
        negative="neg",
        absolute="abs",
        fabs="abs",
        rint="round",
        arctan2="atan2",
        less="lt",
        less_equal="le",
        logical_and="and",
        logical_or="or",
        logical_not="not",
        **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    ),
    "power": _power,
    "float_power": _power,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "reciprocal": lambda x: 1 / x if x.is_float else b.truncate(1 / x),
    "ceil": f.ceil,
    "trunc": b.truncate,
    "fix": b.truncate,
    "floor_divide": wide(lambda x, y: conventions.floor_divmod(x, y)[0]),
    "remainder": wide(lambda x, y: conventions.floor_divmod(x, y)[1]),
    "fmod": wide(conventions.fmod),
    "divmod": wide(conventions.floor_divmod),
    "modf": _modf,
    "frexp": _frexp,
    "copysign": f.copysign,
    "heaviside": lambda x, at_zero: b.where(b.eq(x, 0), at_zero, b.cast(x > 0, x.dtype)),
    "fmax": partial(f.ignoring_nan, "maximum"),
    "fmin": partial(f.ignoring_nan, "minimum"),
    "logaddexp2": wide(f.logaddexp2),
    **dict.fromkeys(["deg2rad", "radians"], wide(lambda x: x * (b.pi(x) / 180))),
    **dict.fromkeys(["rad2deg", "degrees"], wide(lambda x: x * (180 / b.pi(x)))),
    "sinc": f.sinc,
    "i0": lambda x: f.bessel(x, 0),
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "equal": conventions.equal,
    "not_equal": conventions.unequal,
    "signbit": lambda x: x < 0,
    "isfinite": f.isfinite,
    "isposinf": lambda x: apply("isinf", x) & (x > 0),
    "isneginf": lambda x: apply("isinf", x) & (x < 0),
    "logical_xor": f.xor,
    "bitwise_and": _bitwise_and,
    "bitwise_or": _bitwise(Node.__or__),
    "bitwise_xor": _bitwise(f.xor),
    "left_shift": _left_shift,
    "right_shift": _right_shift,
}


def _common_dtype(operands: Sequence[Any]) -> np.dtype[Any]:
    """What a comparison compares in. Python's numbers adapt to the arrays beside them."""
    values = [x if type(x) in PYTHON_NUMBERS else np.asarray(x) for x in concrete(operands)]
    if len(values) == 1:
        return dtype_of(values[0])
    ones = (type(x)(1) if type(x) in PYTHON_NUMBERS else x.dtype.type(1) for x in values)
    return dtype_of(np.multiply(*ones))


def elementwise_handler(build: Function, read: Function = dtype_of) -> Function:
    """The handler of a function whose `where=` chooses the elements of `out=` that are written."""
    plain = on_selections(by_rule(build, read))

    @takes_out
    def handler(
        function: Function, /, *operands: Any, out: Any = None, where: Any = True, **options: Any
    ) -> Any:
        if where is not True:  # what is left out must not reach a gradient either
            operands = tuple(
                np.where(where, x, pack(x).kind.type(1)) if has_tracers(x) else x for x in operands
            )
        result = plain(function, *operands, **options)
        if out is None:
            return result if where is True else _partly_written(result, where)
        out[...] = result if where is True else np.where(where, result, out)
        return out

    return handler


def _partly_written(result: Any, where: Any) -> Any:
    """Without `out=`, the other elements hold whatever was in memory."""
    if isinstance(result, tuple) or not result.node.is_float:
        raise Unsupported("with where= and no out=")
    return wrap(conventions.only_where(lift(where, BOOL), result.node), result.value)


def ufunc_handler(formula: Formula) -> Function:
    def build(result: np.dtype[Any], *operands: Any, **options: Any) -> Any:
        if unknown := options.keys() - {"dtype", "casting", "order", "subok"}:
            raise Unsupported("with " + ", ".join(f"{key}=" for key in sorted(unknown)))
        dtype = _common_dtype(operands) if result == BOOL else result
        return formula(*(lift(x, dtype) for x in operands))

    return elementwise_handler(build)


def elementwise(names: str, prefix: str = "np.") -> Callable[[Function], Function]:
    def register(build: Function) -> Function:
        handles(names, prefix)(elementwise_handler(build))
        return build

    return register


for _name, _formula in NUMPY.items():
    handles(_name)(ufunc_handler(_formula))


@elementwise("angle")
def _angle(dtype: Any, z: Any, deg: bool = False) -> Node:
    x = lift(z, dtype)
    return b.where(x < 0, 180 if deg else b.pi(x), 0)


@elementwise("invert")
def _invert(dtype: Any, x: Any) -> Node:
    if dtype == BOOL:
        return ~lift(x)
    kind = np.asarray(concrete(x)).dtype
    return lift(int(np.iinfo(kind).max) if kind.kind == "u" else -1) - lift(x)


@elementwise("ldexp")
def _ldexp(dtype: Any, x: Any, n: Any) -> Node:
    half = b.floor(lift(n, REAL) / 2)  # in two steps, because 2**n alone may overflow
    return lift(x, REAL) * _power_of_two(half) * _power_of_two(lift(n, REAL) - half)


@elementwise("clip")
def _clip(
    dtype: Any, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if low is None and high is None:
        return lift(a, dtype)
    ends = (-math.inf if low is None else low, math.inf if high is None else high)
    if dtype == INT and (low is None or high is None):
        op, end = ("minimum", high) if low is None else ("maximum", low)
        return apply(op, lift(a), lift(end))
    return apply("clip", *(lift(x, dtype) for x in (a, *ends)))


@handles("where")
def _where(function: Function, condition: Any, *branches: Any) -> Any:
    if not branches:
        return np.nonzero(condition)
    return _choose(function, condition, *branches)


@on_selections
@by_rule
def _choose(dtype: Any, condition: Any, x: Any, y: Any) -> Node:
    return b.where(lift(condition), lift(x, dtype), lift(y, dtype))


@rule("select")
def _select(dtype: Any, condlist: Any, choicelist: Any, default: Any = 0) -> Node:
    result = lift(default, dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = b.where(lift(condition), lift(choice, dtype), result)
    return result


@elementwise("round around")
def _round(dtype: Any, a: Any, decimals: Any = 0) -> Node:
    x, digits = lift(a), known(decimals)
    if not digits:
        return apply("round", x)
    scale = lift(10 ** abs(digits), x.dtype)
    return apply("round", x * scale) / scale if digits > 0 else apply("round", x / scale) * scale


@handles("nan_to_num")
def _nan_to_num(
    function: Function,
    x: Any,
    copy: bool = True,
    nan: Any = 0.0,
    posinf: Any = None,
    neginf: Any = None,
) -> Any:
    def build(dtype: Any, x: Any, _copy: bool, *fills: Any) -> Node:
        node = lift(x)
        if not np.issubdtype(dtype, np.floating):  # NumPy leaves bfloat16 as it is, too
            return node
        largest = float(np.finfo(dtype).max)
        pairs = zip(fills, (0, largest, -largest), strict=True)
        return f.nan_to_num(node, *(lift(usual if v is None else v, dtype) for v, usual in pairs))

    result = by_rule(build)(function, x, True, nan, posinf, neginf)
    if copy or not isinstance(x, np.ndarray):
        return result
    x[...] = result
    return x


@elementwise("isclose")
def _isclose(
    dtype: Any, x: Any, y: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Node:
    common = _common_dtype((x, y))
    p, q, relative, absolute = (
        lift(v, REAL if common.kind in "bi" else common) for v in (x, y, rtol, atol)
    )
    close = f.isfinite(q) & (abs(p - q) <= absolute + relative * abs(q)) | b.eq(p, q)
    nan_p, nan_q = apply("isnan", p), apply("isnan", q)
    return b.where(nan_p | nan_q, nan_p & nan_q & bool(equal_nan), close)


@rule("allclose")
def _allclose(dtype: Any, *args: Any, **kwargs: Any) -> Node:
    return f.all_of(_isclose(dtype, *args, **kwargs))


@rule("array_equal")
def _array_equal(dtype: Any, a1: Any, a2: Any) -> Any:
    x, y = lift(a1), lift(a2)
    return x.shape == y.shape and f.all_of(b.eq(x, y))
