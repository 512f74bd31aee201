"""`math`, the built-ins and the scalar types, on traced values."""

import math
from functools import reduce
from typing import Any

import numpy as np

from stablab.formats import FLOAT8, FORMATS, convert
from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph.node import REAL, Node, apply
from stablab.tracing.numpy import shapes
from stablab.tracing.numpy.dispatch import Function, handles, rule
from stablab.tracing.numpy.elementwise import NUMPY, Formula
from stablab.tracing.numpy.recording import recording
from stablab.tracing.numpy.special import gamma
from stablab.tracing.numpy.values import (
    PYTHON_NUMBERS,
    TYPE_MATTERS,
    NotReal,
    Traced,
    concrete,
    dtype_of,
    has_tracers,
    known,
    lift,
    wrap,
)
from stablab.tracing.refusal import Unsupported

_AS_IN_NUMPY = """sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh fabs floor
ceil trunc fmod modf frexp copysign degrees radians isnan isinf isfinite"""

_MATH: dict[str, Formula] = {
    **{name: NUMPY[name] for name in _AS_IN_NUMPY.split()},
    **{f"a{x}": NUMPY[f"arc{x}"] for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "pow": NUMPY["power"],
    "log": lambda x, base=None: b.log(x) if base is None else b.log(x) / b.log(base),
    "hypot": lambda first, *rest: reduce(NUMPY["hypot"], rest, abs(first)),
    "ldexp": lambda x, n: x * apply("exp2", n),
    "erf": lambda x: apply("erf", x),
    "erfc": lambda x: apply("erfc", x),
    "lgamma": lambda x: apply("lgamma", x),
    "gamma": gamma,
}


def _scalar(x: Any) -> Node:
    return b.reshape(lift(x, REAL), ())


def _math(formula: Formula) -> Function:
    def handler(function: Function, *operands: Any) -> Any:
        try:
            value = function(*concrete(operands))
        except OverflowError:  # the formula is the same where Python gives up
            value = math.inf
        except ValueError:
            value = math.nan
        return wrap(formula(*map(_scalar, operands)), value)

    return handler


for _name, _formula in _MATH.items():
    handles(_name, "math.")(_math(_formula))


@handles("fsum", "math.")
def _fsum(function: Function, terms: Any) -> Any:
    return wrap(b.reduce("sum", lift(terms, REAL)), function(concrete(terms)))


@rule("dist", "math.")
def _dist(result: Any, p: Any, q: Any) -> Node:
    gaps = lift(p, REAL) - lift(q, REAL)
    return _MATH["hypot"](*(b.index(gaps, i) for i in range(gaps.size)))


@rule("isclose", "math.")
def _isclose(result: Any, x: Any, y: Any, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Node:
    p, q = _scalar(x), _scalar(y)
    allowed = b.maximum(_scalar(rel_tol) * b.maximum(abs(p), abs(q)), _scalar(abs_tol))
    return b.where(f.isfinite(p) & f.isfinite(q), abs(p - q) <= allowed, b.eq(p, q))


@rule("round", "")
def _round(result: Any, x: Any, digits: Any = None) -> Node:
    if not digits:
        return apply("round", lift(x))
    scale = b.number(10, _scalar(x)) ** known(digits)
    return apply("round", _scalar(x) * scale) / scale


@handles("max min", "")
def _extreme(function: Function, *args: Any, **options: Any) -> Any:
    """One node and no conditions, unless the result's type depends on which argument wins."""
    items = list(args[0] if len(args) == 1 else args)
    values = concrete(items)
    strong = {np.asarray(x).dtype for x in values if type(x) not in PYTHON_NUMBERS}
    scalars = all(np.ndim(x) == 0 for x in values) if not (options or TYPE_MATTERS.get()) else False
    if scalars and len(strong) <= 1 and any(isinstance(x, Traced) for x in items):
        dtype = next(iter(strong), np.result_type(*values))
        weak = [x for x in items if type(concrete(x)) in PYTHON_NUMBERS]
        if not strong or dtype == REAL or all(_fits(x, dtype) for x in weak):
            join = b.maximum if function is max else b.minimum
            value = dtype.type(function(values))
            node = reduce(join, (lift(x, dtype) for x in items))
            return wrap(node, value if strong else value.item())
    return function(items, **options)


def _fits(x: Any, dtype: np.dtype[Any]) -> bool:
    return not isinstance(x, Traced) and float(convert(x, dtype)) == x


@handles("float int", "")
@handles([*FORMATS, "int64", "int32", "int16", "int8", "uint8", "longdouble"])
@handles("complex64 complex128")
@handles(["bfloat16", *FLOAT8], "ml_dtypes.")
def _cast(function: Function, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or isinstance(args[0], str):
        raise Unsupported
    x = args[0]
    if function is int and recording().questions.diverged and not np.isfinite(concrete(x)):
        return wrap(b.reshape(lift(x, int), ()), 0)  # the test for this has been overruled
    if has_tracers(x):
        return shapes.convert(function, x)
    value = function(x)
    if function in (float, int) or dtype_of(value) == REAL or not lift(value).is_float:
        return value
    return wrap(lift(x, dtype_of(value)), value)  # np.float16(1e-12) still counts in full


@handles("complex", "")
def _complex(function: Function, *args: Any, **kwargs: Any) -> Any:
    raise NotReal
