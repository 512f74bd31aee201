"""Computing with complex arrays: operators, elementary functions, reductions and products."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph import formulas as f
from stablab.graph.build import Axes
from stablab.graph.complex import Complex
from stablab.graph.complex_functions import FUNCTIONS, angle, power
from stablab.graph.node import Node, apply
from stablab.tracing import conventions
from stablab.tracing.numpy import products, special
from stablab.tracing.numpy.complex_moves import common_part, on_each_part
from stablab.tracing.numpy.dispatch import COMPLEX, Function, by_rule, handles
from stablab.tracing.numpy.elementwise import Formula, elementwise_handler
from stablab.tracing.numpy.reductions import lanes_of
from stablab.tracing.numpy.values import concrete, known, lift, lift_complex, part_dtype, wrap
from stablab.tracing.refusal import Unsupported

_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")


def complex_rule(names: str, prefix: str = "np.") -> Callable[[Function], Function]:
    """As `rule`, for complex operands. The rule is given the dtype of the result's parts."""

    def register(build: Function) -> Function:
        handles(names, COMPLEX + prefix)(by_rule(build, part_dtype))
        return build

    return register


def _equal(z: Complex, w: Complex) -> Node:
    return conventions.equal(z.real, w.real) & conventions.equal(z.imag, w.imag)


def _is_finite(z: Complex) -> Node:
    return f.isfinite(z.real) & f.isfinite(z.imag)


_SHARED = "sign square reciprocal sqrt exp exp2 expm1 log log2 log10 log1p isnan isinf"
_UFUNCS: dict[str, Formula] = {
    **{name: FUNCTIONS[name] for name in (*_SHARED.split(), *_TRIGONOMETRIC)},
    **{f"arc{name}": FUNCTIONS[f"a{name}"] for name in _TRIGONOMETRIC},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": power,
    "float_power": power,
    "negative": operator.neg,
    "positive": lambda z: z,
    "absolute": abs,
    "conjugate": Complex.conj,
    "rint": lambda z: z.map(partial(apply, "round")),
    "equal": _equal,
    "not_equal": lambda z, w: ~_equal(z, w),
    "isfinite": _is_finite,
    "iscomplex": lambda z: ~b.eq(z.imag, 0),
    "isreal": lambda z: b.eq(z.imag, 0),
}


def _elementwise(formula: Formula) -> Function:
    def build(result: Any, *operands: Any, dtype: Any = None, subok: bool = True) -> Any:
        part = common_part(*operands) if dtype is None else result
        return formula(*(lift_complex(x, part) for x in operands))

    return elementwise_handler(build, part_dtype)


for _name, _formula in _UFUNCS.items():
    handles(_name, COMPLEX + "np.")(_elementwise(_formula))
for _name in ("expm1", "log1p"):
    handles(_name, COMPLEX + "scipy.special.")(_elementwise(FUNCTIONS[_name]))


@handles("where", COMPLEX + "np.")
@partial(elementwise_handler, read=part_dtype)
def _where(result: Any, condition: Any, x: Any, y: Any) -> Complex:
    return c.where(lift(condition), lift_complex(x, result), lift_complex(y, result))


@complex_rule("angle")
def _angle_of(result: Any, z: Any, deg: bool = False) -> Node:
    radians = angle(lift_complex(z, result))
    return radians * (180 / b.pi(radians)) if deg else radians


@complex_rule("isclose")
def _isclose(result: Any, x: Any, y: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Node:
    z, w = (lift_complex(v, common_part(x, y)) for v in (x, y))
    close = abs(z - w) <= lift(atol, z.dtype) + lift(rtol, z.dtype) * abs(w)
    return b.where(_is_finite(z) & _is_finite(w), close, c.equal(z, w))


complex_rule("allclose")(lambda *args, **kwargs: f.all_of(_isclose(*args, **kwargs)))

for _name in ("sum", "mean", "cumsum", "trace", "round", "around"):
    handles(_name, COMPLEX + "np.")(on_each_part(f"np.{_name}"))


@handles("any all count_nonzero nonzero flatnonzero", COMPLEX + "np.")
def _of_truth_values(function: Function, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(a != 0, *args, **kwargs)


@handles("reduce", COMPLEX + "ufunc.")
def _reduce(function: Any, array: Any, axis: Axes = 0, **options: Any) -> Any:
    if not (same := {np.add: np.sum, np.multiply: np.prod}.get(function.__self__)):
        raise Unsupported("with complex numbers")
    return same(array, axis, **{k: x for k, x in options.items() if x is not None})  # type: ignore[operator]


@complex_rule("prod")
def _prod(result: Any, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Complex:
    return c.prod(lift_complex(a, result), known(axis), keepdims)


@complex_rule("cumprod")
def _cumprod(result: Any, a: Any, axis: int | None = None) -> Complex:
    z = lift_complex(a, result)
    return c.cumprod(z.map(lambda x: lanes_of(x, axis)[0]), lanes_of(z.real, axis)[1])


@complex_rule("var")
def _var(
    result: Any, a: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False
) -> Node:
    return c.variance(lift_complex(a, result), axis, keepdims, ddof)


complex_rule("std")(lambda *args, **kwargs: f.root(_var(*args, **kwargs)))


@handles("logsumexp", COMPLEX + "scipy.special.")
@special.on_listed_selections
@partial(by_rule, read=part_dtype)
def _logsumexp(result: Any, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    z = lift_complex(a, result)
    top = apply("detach", b.reduce("max", z.real, axis, keepdims=True))
    top = b.where(abs(top) < math.inf, top, 0)
    total = c.partwise(b.reduce, "sum", FUNCTIONS["exp"](z - top), axis, keepdims)
    return FUNCTIONS["log"](total) + b.reshape(top, total.shape)


def _bilinear(rule: Function, conjugated: int | None = None) -> Function:
    def build(result: Any, x: Any, y: Any, *args: Any, **kwargs: Any) -> Complex:
        factors = [lift_complex(v, result) for v in (x, y)]
        factors = [z.conj() if n == conjugated else z for n, z in enumerate(factors)]
        return c.multilinear(lambda p, q: rule(result, p, q, *args, **kwargs), *factors)

    return build


for _names, (_rule, _conjugated) in products.BILINEAR.items():
    complex_rule(_names)(_bilinear(_rule, _conjugated))


@complex_rule("einsum")
def _einsum(result: Any, subscripts: Any, *operands: Any, optimize: Any = False) -> Complex:
    if not isinstance(subscripts, str):
        raise Unsupported("with lists of axes")
    factors = (lift_complex(x, result) for x in operands)
    return c.multilinear(partial(f.einsum, subscripts), *factors)


_CMATH: dict[str, Formula] = {
    **{name: FUNCTIONS[name] for name in ("exp", "sqrt", "log10", "isnan", "isinf")},
    **{f"{a}{name}": FUNCTIONS[f"{a}{name}"] for name in _TRIGONOMETRIC for a in ("", "a")},
    "log": lambda z, *base: reduce(operator.truediv, map(FUNCTIONS["log"], (z, *base))),
    "isfinite": _is_finite,
    "phase": angle,
    "polar": lambda z: (abs(z), angle(z)),
    "rect": lambda size, turn: c.polar(size.real, turn.real),
}


def _cmath(formula: Formula) -> Function:
    def handler(function: Function, *operands: Any) -> Any:
        scalars = (c.partwise(b.reshape, lift_complex(x, float), ()) for x in operands)
        try:
            value = function(*concrete(operands))
        except (OverflowError, ValueError):  # the formula is the same where Python gives up
            value = function(*[0.5] * len(operands))
        return wrap(formula(*scalars), value)

    return handler


for _name, _formula in _CMATH.items():
    handles(_name, "cmath.")(_cmath(_formula))
