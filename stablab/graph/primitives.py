"""The primitives, each with its form and the NumPy kernel that computes it in a format."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from stablab.formats import Array, convert
from stablab.graph.special_kernels import SPECIAL, from_scipy
from stablab.graph.symmetric import matrix_power


class Form(Enum):
    LEAF = auto()
    MAP = auto()  # elementwise, to numbers
    TEST = auto()  # elementwise, from numbers to booleans
    LOGIC = auto()  # elementwise, on booleans
    MOVE = auto()  # rearranges elements
    REDUCE = auto()  # one result for each lane along `axis`
    LANE = auto()  # a whole lane for each lane along `axis`
    MATRIX = auto()  # a matrix for each matrix on the last two axes


ELEMENTWISE = (Form.MAP, Form.TEST, Form.LOGIC)


@dataclass(frozen=True)
class Primitive:
    form: Form
    kernel: Callable[..., Any] | None = None  # leaves and moves need none
    arity: int = 1
    keeps_integers: bool = False
    gives_indices: bool = False


def _fused(kernel: Callable[..., Any]) -> Callable[..., Array]:
    """A library built-in: it works in float64 inside and rounds once."""

    def run(*arrays: Array, **params: Any) -> Array:
        wide = kernel(*(x.astype(np.float64) for x in arrays), **params)
        return convert(wide, arrays[0].dtype)

    return run


def _special(name: str) -> Callable[..., Array]:
    return _fused(from_scipy(name))


def _shifted(x: Array, axis: int) -> tuple[Array, Array]:
    """Each lane less its largest element, and the log of the sum of that's exponentials."""
    top = np.argmax(x, axis, keepdims=True)
    gaps = x - np.take_along_axis(x, top, axis)
    weights = np.exp(gaps)
    np.put_along_axis(weights, top, 0, axis)
    return gaps, np.log1p(np.sum(weights, axis, keepdims=True))


def _softmax(x: Array, axis: int) -> Array:
    gaps, log_total = _shifted(x, axis)
    return np.exp(gaps) * np.exp(-log_total)


def _logsumexp(x: Array, axis: int) -> Array:
    top = np.max(x, axis, keepdims=True)
    return np.where(np.isinf(top), top, top + _shifted(x, axis)[1])


def _map(kernel: Callable[..., Any], arity: int = 1, *, integers: bool = False) -> Primitive:
    return Primitive(Form.MAP, kernel, arity, keeps_integers=integers)


def _reduce(kernel: Callable[..., Any], *, indices: bool = False) -> Primitive:
    return Primitive(
        Form.REDUCE, lambda x, axis: kernel(x, axis, keepdims=True), gives_indices=indices
    )


PRIMITIVES: dict[str, Primitive] = {
    "input": Primitive(Form.LEAF, arity=0),
    "const": Primitive(Form.LEAF, arity=0),
    "pi": Primitive(Form.LEAF, arity=0),
    # The cotangent of an untaken branch: a zero that stays zero whatever multiplies it.
    "nothing": Primitive(Form.LEAF, arity=0),
    "add": _map(np.add, 2, integers=True),
    "sub": _map(np.subtract, 2, integers=True),
    "mul": _map(np.multiply, 2, integers=True),
    "div": _map(np.divide, 2),
    "pow": _map(np.power, 2),
    "neg": _map(np.negative, integers=True),
    "abs": _map(np.abs, integers=True),
    "sign": _map(np.sign, integers=True),
    "square": _map(np.square, integers=True),
    "sqrt": _map(np.sqrt),
    "rsqrt": _map(_fused(lambda x: 1 / np.sqrt(x))),
    "cbrt": _map(np.cbrt),
    "hypot": _map(np.hypot, 2),
    "floor": _map(np.floor, integers=True),
    "round": _map(np.rint),  # ties to even
    "maximum": _map(np.maximum, 2, integers=True),
    "minimum": _map(np.minimum, 2, integers=True),
    "clip": _map(lambda x, low, high: np.minimum(np.maximum(x, low), high), 3, integers=True),
    "exp": _map(np.exp),
    "exp2": _map(np.exp2),
    "expm1": _map(np.expm1),
    "log": _map(np.log),
    "log2": _map(np.log2),
    "log10": _map(np.log10),
    "log1p": _map(np.log1p),
    "logaddexp": _map(np.logaddexp, 2),
    "sigmoid": _map(_special("expit")),
    "softplus": _map(_fused(lambda x: np.logaddexp(0, x))),
    "sin": _map(np.sin),
    "cos": _map(np.cos),
    "tan": _map(np.tan),
    "asin": _map(np.arcsin),
    "acos": _map(np.arccos),
    "atan": _map(np.arctan),
    "atan2": _map(np.arctan2, 2),
    "sinh": _map(np.sinh),
    "cosh": _map(np.cosh),
    "tanh": _map(np.tanh),
    "asinh": _map(np.arcsinh),
    "acosh": _map(np.arccosh),
    "atanh": _map(np.arctanh),
    "erf": _map(_special("erf")),
    "erfc": _map(_special("erfc")),
    "erfcx": _map(_special("erfcx")),
    "erfinv": _map(_special("erfinv")),
    "ndtri": _map(_special("ndtri")),
    "log_ndtr": _map(_special("log_ndtr")),
    "lgamma": _map(_special("gammaln")),
    "polygamma": _map(_special("polygamma")),  # `order` 0 is digamma
    "i0e": _map(_special("i0e")),
    "i1e": _map(_special("i1e")),
    **{op: _map(_fused(kernel), arity) for op, (kernel, arity) in SPECIAL.items()},
    "where": _map(np.where, 3),
    "cast": _map(lambda x: x),
    "detach": _map(lambda x: x, integers=True),
    # The first operand, wherever the second is a real number. Lets a rewrite keep its domain.
    "given": _map(lambda x, other: np.where(np.isfinite(other), x, np.nan), 2, integers=True),
    "lt": Primitive(Form.TEST, np.less, 2),
    "le": Primitive(Form.TEST, np.less_equal, 2),
    "eq": Primitive(Form.TEST, np.equal, 2),
    "isnan": Primitive(Form.TEST, np.isnan),  # exactly: is undefined, but for a direct 1/0
    "isinf": Primitive(Form.TEST, np.isinf),
    "and": Primitive(Form.LOGIC, np.logical_and, 2),
    "or": Primitive(Form.LOGIC, np.logical_or, 2),
    "not": Primitive(Form.LOGIC, np.logical_not),
    "reshape": Primitive(Form.MOVE),
    # Elements of all operands, flattened and joined, picked by the fixed array `index`.
    "take": Primitive(Form.MOVE),
    # Elements along `axis`, picked by a second operand of the same rank.
    "gather": Primitive(Form.MOVE, arity=2),
    "sum": _reduce(np.sum),
    "prod": _reduce(np.prod),
    "max": _reduce(np.max),
    "argmax": _reduce(np.argmax, indices=True),
    # The index of a roughly largest element, for formulas that are right whichever it is.
    "pivot": _reduce(np.argmax, indices=True),
    "logsumexp": Primitive(Form.REDUCE, _fused(_logsumexp)),
    "cumsum": Primitive(Form.LANE, np.cumsum),
    "cumprod": Primitive(Form.LANE, np.cumprod),
    "sort": Primitive(Form.LANE, np.sort),
    "argsort": Primitive(
        Form.LANE, lambda x, axis: np.argsort(x, axis, kind="stable"), gives_indices=True
    ),
    "softmax": Primitive(Form.LANE, _fused(_softmax)),
    "log_softmax": Primitive(Form.LANE, _fused(lambda x, axis: np.subtract(*_shifted(x, axis)))),
    "matrix_power": Primitive(Form.MATRIX, _fused(matrix_power)),
}
