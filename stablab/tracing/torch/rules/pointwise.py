"""Elementwise operations and activations, and operations that make tensors."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch.distributions import von_mises

from stablab.formats import format_of
from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import special
from stablab.graph.build import number, where
from stablab.graph.node import BOOL, Node, Operand, apply, as_boolean, as_nodes, constant
from stablab.tracing import conventions
from stablab.tracing.refusal import Unsupported
from stablab.tracing.torch.memory import detached
from stablab.tracing.torch.rules.common import Rule, fixed, fused, is_number, scaled

_SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh cos cosh erf erfc erfinv exp exp2 expm1
    floor hypot isinf isnan le lgamma log log10 log1p log2 logaddexp lt maximum minimum neg
    rsqrt sigmoid sign sin sinh sqrt tan tanh where"""
_SPECIAL = ("erfcx", "i0e", "i1e", "log_ndtr", "ndtri")


def _on_nodes(rule: Rule) -> Rule:
    return lambda *operands: rule(*as_nodes(operands))


def _with_scalar(op: str, x: Operand, y: Operand) -> Node:
    """Half-precision kernels multiply and divide by a Python number in float32."""
    fmt = format_of(x.dtype) if isinstance(x, Node) else None
    if fmt and isinstance(x, Node) and isinstance(y, int | float) and y != 0:
        x = x if fmt.smallest_normal <= abs(y) <= fmt.max else b.widen(x)
    return apply(op, x, y)


def _add(op: str, x: Operand, y: Operand, alpha: float = 1) -> Node:
    first, second = as_nodes([x, y])
    if alpha == 1:
        return apply(op, first, second)
    return apply(op, b.widen(first), b.widen(second) * alpha)


def _divide(x: Operand, y: Operand, rounding_mode: str | None = None) -> Node:
    quotient = _with_scalar("div", x, y)
    if rounding_mode != "floor":
        return b.truncate(quotient) if rounding_mode else quotient
    top, bottom = as_nodes([x, y])
    if not bottom.is_float or conventions.is_finite_constant(bottom):
        return b.floor(quotient)
    return conventions.floor_divmod(top, bottom)[0]


def _power(x: Operand, y: Operand) -> Node:
    if isinstance(x, Node) and is_number(y, 2):
        return b.square(x)
    return apply("pow", x, y)


def _clamp(x: Node, min: Any = None, max: Any = None) -> Node:
    # `x` comes second so that it gets the gradient at a tie, as it does in PyTorch.
    if max is None:
        return b.maximum(min, x)
    return b.minimum(max, x) if min is None else apply("clip", x, min, max)


def _round(x: Node, decimals: int = 0) -> Node:
    if not decimals:
        return apply("round", x)
    scale = number(10, b.widen(x)) ** decimals
    return apply("round", x * scale) / scale


def _logic(op: Callable[[Node, Node], Node], bitwise: bool = False) -> Rule:
    def rule(x: Operand, y: Operand) -> Node:
        if bitwise and any(node.dtype != BOOL for node in as_nodes([x, y])):
            raise Unsupported("on the bits of integers")
        return op(as_boolean(x), as_boolean(y))

    return rule


_LOGIC: dict[str, Callable[[Node, Node], Node]] = {
    "and": lambda p, q: p & q,
    "or": lambda p, q: p | q,
    "xor": f.xor,
}


def _nan_to_num(
    x: Node, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Node:
    if not (fmt := format_of(x.dtype)):
        return x
    high, low = fmt.max if posinf is None else posinf, -fmt.max if neginf is None else neginf
    return f.nan_to_num(x, *(number(value, x) for value in (nan or 0, high, low)))


def _logit(p: Node, eps: float | None = None) -> Node:
    if eps is None or eps < 0:
        return conventions.logit(p)
    high = 1 - number(eps, p)
    # Above 0.5 the bounds cross, and the lower one is tested first.
    clamped = apply("clip", p, eps, high) if eps <= 0.5 else where(p < eps, eps, high)
    return f.logit(clamped) if eps else conventions.logit(clamped)


def _mvlgamma(x: Node, p: int) -> Node:
    terms = [apply("lgamma", x - j / 2 if j else x) for j in range(p)]
    return reduce(add, terms) + p * (p - 1) / 4 * b.log(b.pi(x))


def _polynomial(first: Rule, step: Rule, shifted: bool = False) -> Rule:
    """P₀ = 1, P₁ = first(x), and Pₖ₊₁ = step(x, k, Pₖ, Pₖ₋₁)."""

    def rule(x: Operand, n: Operand) -> Node:
        degrees = np.trunc(fixed(n, "the degree"))
        at = b.widen(as_nodes([x, n])[0])
        at = 2 * at - 1 if shifted else at
        terms = [number(1, at), first(at)]
        for k in range(1, int(degrees.max(initial=0))):
            terms.append(step(at, k, terms[-1], terms[-2]))
        result = number(0, at)
        for degree in np.unique(degrees[degrees >= 0]):
            result = where(degrees == degree, terms[int(degree)], result)
        return result

    return rule


_CHEBYSHEV: dict[str, Rule] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}

_POLYNOMIALS = {
    **{
        f"special_{prefix}chebyshev_polynomial_{kind}": _polynomial(
            first, lambda x, k, p, q: 2 * x * p - q, shifted=bool(prefix)
        )
        for kind, first in _CHEBYSHEV.items()
        for prefix in ("", "shifted_")
    },
    "special_hermite_polynomial_h": _polynomial(
        lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q
    ),
    "special_hermite_polynomial_he": _polynomial(lambda x: x, lambda x, k, p, q: x * p - k * q),
    "special_laguerre_polynomial_l": _polynomial(
        lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
    ),
    "special_legendre_polynomial_p": _polynomial(
        lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
    ),
}


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return x * f.ndtr(x)
    # (1 + tanh u)/2 is sigmoid(2u), which does not cancel.
    return x * b.sigmoid(b.sqrt(8 / b.pi(x)) * (x + 0.044715 * x**3))


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    smooth = b.softplus(scaled(x, beta))
    return where(scaled(x, beta) > threshold, x, smooth if beta == 1 else smooth / beta)


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return scaled(where(x > 0, x, scaled(b.expm1(scaled(x, input_scale)), alpha)), scale)


def _leaky_relu(x: Node, slope: Operand = 0.01) -> Node:
    return where(x > 0, x, x * slope)


def _rrelu(
    x: Node,
    noise: Node,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
) -> Node:
    if training:
        raise Unsupported("because it is random")
    return _leaky_relu(x, (number(lower, x) + upper) / 2)


def _glu(x: Node, dim: int = -1) -> Node:
    half = x.shape[dim] // 2
    return b.part(x, slice(half), dim) * b.sigmoid(b.part(x, slice(half, None), dim))


def _hardsigmoid(x: Node) -> Node:
    return apply("clip", x + 3, 0, 6) / 6


def _spherical_j0(x: Node) -> Node:
    safe = where(b.eq(x, 0), 1, x)
    return where(b.eq(x, 0), 1, b.sin(safe) / safe)


def _arange(*bounds: float) -> Operand:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    counts = np.arange(max(math.ceil((end - start) / step), 0), dtype=np.float64)
    if float(start).is_integer() and float(step).is_integer():
        return start + counts * step
    return start + constant(counts) * step


def _linspace(start: Operand, end: Operand, steps: int) -> Node:
    first, last = map(detached, as_nodes([start, end]))  # the kernel reads them as numbers
    counts = constant(np.arange(steps, dtype=np.float64))
    return first if steps == 1 else (first * (steps - 1 - counts) + last * counts) / (steps - 1)


_AS_IN_SCIPY = {
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "special_zeta": "zeta",
    **{f"special_bessel_{name}": name for name in ("j0", "j1", "y0", "y1")},
    **{f"special_modified_bessel_{name}": name for name in ("k0", "k1")},
    **{f"special_scaled_modified_bessel_{name}": f"{name}e" for name in ("k0", "k1")},
}

RULES: dict[str, Rule] = {
    **{name: partial(apply, name) for name in _SAME_NAME.split()},
    **{f"special_{name}": partial(apply, name) for name in _SPECIAL},
    **{f"logical_{name}": _logic(op) for name, op in _LOGIC.items()},
    **{f"bitwise_{name}": _logic(op, bitwise=True) for name, op in _LOGIC.items()},
    **_POLYNOMIALS,
    "add": partial(_add, "add"),
    "sub": partial(_add, "sub"),
    "rsub": lambda x, y, alpha=1: _add("sub", y, x, alpha),
    "mul": partial(_with_scalar, "mul"),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "sgn": b.sign,
    "signbit": lambda x: x < 0,
    "ceil": f.ceil,
    "trunc": b.truncate,
    "frac": lambda x: x - b.truncate(x),
    "round": _round,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "fmax": partial(f.ignoring_nan, "maximum"),
    "fmin": partial(f.ignoring_nan, "minimum"),
    "copysign": _on_nodes(f.copysign),
    "gt": lambda x, y: apply("lt", y, x),
    "ge": lambda x, y: apply("le", y, x),
    "ne": conventions.unequal,
    "eq": conventions.equal,
    "logical_not": lambda x: ~x,
    "bitwise_not": lambda x: ~x if x.dtype == BOOL else -x - 1,
    "isposinf": lambda x: apply("isinf", x) & (x > 0),
    "isneginf": lambda x: apply("isinf", x) & (x < 0),
    "nan_to_num": _nan_to_num,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "heaviside": lambda x, at_zero: where(b.eq(x, 0), at_zero, x > 0),
    "frexp": f.frexp,
    "angle": lambda x: where(x < 0, b.pi(x), 0),
    "digamma": partial(apply, "polygamma", order=0),
    "polygamma": lambda n, x: apply("polygamma", x, order=n),
    "relu": lambda x: b.maximum(x, 0),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardshrink": lambda x, size=0.5: where(abs(x) <= size, 0, x),
    "log_sigmoid_forward": lambda x: -b.softplus(-x),
    **dict.fromkeys(["clone", "_to_copy", "lift_fresh_copy", "_conj_physical"], lambda x: x),
    "copy": lambda x, source: source,
    "fill": lambda x, value: value,
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], lambda like=None: 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda like=None: 1),
    **dict.fromkeys(["full", "full_like", "new_full", "scalar_tensor"], lambda *args: args[-1]),
    "_new_zeros_with_same_feature_meta": lambda x, other, self_num_batch_dims=0: 0,
    "eye": lambda rows, columns=None: np.eye(rows, columns),
    "arange": _arange,
    "linspace": _linspace,
    "logspace": lambda start, end, steps, base=10: apply("pow", base, _linspace(start, end, steps)),
    **fused(
        {
            "remainder": _on_nodes(lambda x, y: conventions.floor_divmod(x, y)[1]),
            "fmod": _on_nodes(conventions.fmod),
            "addcmul": lambda x, p, q, value=1: x + scaled(p, value) * q,
            "addcdiv": lambda x, p, q, value=1: x + scaled(p, value) / q,
            "lerp": lambda start, end, weight: start + weight * (end - start),
            "ldexp": lambda x, n: x * apply("exp2", b.cast(n, np.float64)),
            "deg2rad": lambda x: x * (b.pi(x) / 180),
            "rad2deg": lambda x: x * (180 / b.pi(x)),
            "logaddexp2": f.logaddexp2,
            "logit": _logit,
            "sinc": f.sinc,
            "xlogy": _on_nodes(conventions.xlogy),
            "special_xlog1py": _on_nodes(partial(conventions.xlogy, logarithm="log1p")),
            "special_entr": f.entr,
            "special_spherical_bessel_j0": _spherical_j0,
            "mvlgamma": _mvlgamma,
            **{name: _on_nodes(special.FORMULAS[scipy]) for name, scipy in _AS_IN_SCIPY.items()},
            "special_airy_ai": partial(apply, "airy", order=0),
            **dict.fromkeys(["i0", "special_modified_bessel_i0"], partial(f.bessel, order=0)),
            **dict.fromkeys(
                ["special_i1", "special_modified_bessel_i1"], partial(f.bessel, order=1)
            ),
            "gelu": _gelu,
            "silu": lambda x: x * b.sigmoid(x),
            "mish": lambda x: x * apply("tanh", b.softplus(x)),
            "softplus": _softplus,
            "elu": _elu,
            "celu": lambda x, alpha=1: f.celu(x, alpha),
            "leaky_relu": _leaky_relu,
            "_prelu_kernel": _leaky_relu,
            "rrelu_with_noise": _rrelu,
            "glu": _glu,
            "hardsigmoid": _hardsigmoid,
            "hardswish": lambda x: x * _hardsigmoid(x),
            "softshrink": lambda x, size=0.5: where(abs(x) <= size, 0, x - b.sign(x) * size),
        }
    ),
}

DEFINITIONS: dict[object, Rule] = {
    torch.special.ndtr: lambda input: f.ndtr(b.widen(input)),
    von_mises._log_modified_bessel_fn: lambda x, order: b.log(apply(f"i{order}e", x)) + abs(x),
}
