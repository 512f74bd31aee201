"""The rules for operations that take or give a complex tensor."""

import operator
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import complex as c
from stablab.graph import formulas as f
from stablab.graph import linalg as la
from stablab.graph.complex import Complex, Number
from stablab.graph.complex_functions import FUNCTIONS, power
from stablab.graph.node import Node
from stablab.tracing.refusal import Unsupported
from stablab.tracing.torch.rules import fourier
from stablab.tracing.torch.rules.common import Rule, is_number

# These only pass numbers on, or make real ones, so the real rule serves.
_AS_IF_REAL = """clone _to_copy lift_fresh_copy copy fill zero zeros zeros_like new_zeros ones
    ones_like new_ones full full_like new_full scalar_tensor eye"""
# These are linear in their data: the floats, and a number that stands in the given place.
_LINEAR = {
    **dict.fromkeys(["sum", "mean", "cumsum", "trace", "index", "index_select", "take"]),
    **dict.fromkeys(["gather", "masked_select", "masked_scatter", "index_put", "index_copy"]),
    **dict.fromkeys(["scatter_add", "index_add", "unfold_backward", "col2im", "avg_pool2d"]),
    "masked_fill": 2,
    "constant_pad_nd": 2,
    "index_fill": 3,
}


def _linear(rule: Rule, number_at: int | None) -> Rule:
    @wraps(rule)
    def run(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, complex) for x in kwargs.values()):
            raise Unsupported("with a complex factor")
        data = [
            n
            for n, x in enumerate(args)
            if n in (0, number_at) or isinstance(x, Complex) or (isinstance(x, Node) and x.is_float)
        ]
        converted = dict(zip(data, c.as_complex(*(args[n] for n in data)), strict=True))
        return c.partwise(rule, *(converted.get(n, x) for n, x in enumerate(args)), **kwargs)

    return run


def _scaled(z: Number, factor: Number) -> Any:
    return z if is_number(factor, 1) else operator.mul(*c.as_complex(z, factor))


def _binary(op: Callable[[Complex, Complex], Any]) -> Rule:
    return lambda x, y: op(*c.as_complex(x, y))


def _add(op: Callable[[Complex, Complex], Complex]) -> Rule:
    return lambda x, y, alpha=1: op(*c.as_complex(x, _scaled(y, alpha)))


def _add_product(x: Complex, p: Complex, q: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    return _scaled(p @ q, alpha) if beta == 0 else _scaled(x, beta) + _scaled(p @ q, alpha)


def _variance(x: Complex, dim: b.Axes = None, correction: float | None = None) -> Node:
    return c.variance(x, dim or None, ddof=1 if correction is None else correction)


def _norm(x: Complex, order: float | None = 2, dim: b.Axes = None) -> Node:
    return c.norm(x, 2 if order is None else order, dim or None)


def _solve(a: Complex, rhs: Complex, left: bool = True) -> Complex:
    if not left:
        return _solve(a.map(la.transposed), rhs.map(la.transposed)).map(la.transposed)
    if rhs.ndim == 1 or rhs.shape == a.shape[:-1]:
        rhs = c.partwise(b.expand_dims, rhs, -1)
    x = la.solve(c.as_real_matrix(a), b.concatenate(rhs.parts, -2))
    return Complex(*(b.part(x, half, -2) for half in np.s_[: a.shape[-1], a.shape[-1] :]))


def _of_matrix(function: Callable[[Node], Node]) -> Rule:
    return lambda a: c.from_real_matrix(function(c.as_real_matrix(a)))


def _unary(function: Rule) -> Rule:
    return lambda x: function(c.as_complex(x)[0].map(b.widen))


def rules_beside(real: Mapping[str, Rule]) -> dict[str, Rule]:
    """The rules for complex tensors, given those for real ones."""
    return {
        **{name: real[name] for name in _AS_IF_REAL.split()},
        **{name: _linear(real[name], place) for name, place in _LINEAR.items()},
        **{name: _unary(function) for name, function in FUNCTIONS.items()},
        **fourier.TRANSFORMS,
        "sgn": _unary(FUNCTIONS["sign"]),
        **dict.fromkeys(["_conj_physical", "conj_physical"], lambda x: x.conj()),
        "complex": c.join,
        "polar": c.polar,
        "add": _add(operator.add),
        "sub": _add(operator.sub),
        "rsub": lambda x, y, alpha=1: _add(operator.sub)(y, x, alpha),
        "mul": _binary(operator.mul),
        "div": _binary(operator.truediv),
        "pow": power,
        "eq": c.equal,
        "ne": lambda x, y: ~c.equal(x, y),
        "where": c.where,
        "lerp": lambda start, end, weight: start + (end - start) * weight,
        "addcmul": lambda x, p, q, value=1: _scaled(operator.mul(*c.as_complex(p, q)), value) + x,
        "addcdiv": lambda x, p, q, value=1: c.as_complex(_scaled(p, value), q)[0] / q + x,
        "nan_to_num": _linear(real["nan_to_num"], None),
        "prod": lambda x, dim=None: c.prod(c.as_complex(x)[0], dim),
        "cumprod": lambda x, dim: c.cumprod(c.as_complex(x)[0], dim),
        "var": _variance,
        "std": lambda x, dim=None, correction=None: f.root(_variance(x, dim, correction)),
        **dict.fromkeys(["norm", "linalg_vector_norm"], _norm),
        **dict.fromkeys(["mm", "bmm", "mv", "dot"], _binary(operator.matmul)),
        "vdot": lambda x, y: x.conj() @ y,
        **dict.fromkeys(["addmm", "addmv", "baddbmm"], _add_product),
        "_linalg_solve_ex": _solve,
        "linalg_inv_ex": _of_matrix(la.inv),
        "linalg_matrix_exp": _of_matrix(la.expm),
        "linalg_cross": lambda x, y, dim=-1: c.multilinear(partial(f.cross, axis=dim), x, y),
    }
