"""The primitives, each with its form, its traits and a NumPy kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import partial
from typing import Any

import numpy as np

from stablab.formats import Array, convert
from stablab.graph import linalg_kernels as lapack
from stablab.graph.special_kernels import from_scipy, slope, tail_slope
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


class Trait(Flag):
    """How a primitive behaves in floating point, which guides the search and the blame."""

    NONE = 0
    # Where it goes wrong.
    OVERFLOWS = auto()  # from finite operands
    UNDERFLOWS = auto()
    HAS_ZEROS = auto()  # away from 0, where its relative error is large
    SINGULAR_AT_0 = auto()  # its value or its slope is; a quotient's, in its divisor
    SINGULAR_AT_1 = auto()  # at ±1, near which only its operand's last digits count
    COMPARES = auto()  # so that it changes abruptly at a tie
    EXPONENTIATES = auto()  # it meets the limit of exp; among several operands, the largest counts
    MULTIPLIES = auto()  # it meets the limit of a square
    # How it treats its operands' errors.
    ADDS = auto()  # their absolute errors add, so it can cancel and absorb
    SCALES = auto()  # it passes on their relative errors
    PRODUCT = auto()  # of a lane, whose partial products may leave the range
    COPIES = auto()  # it rounds nothing
    SELECTS = auto()  # it copies one of several
    LOGARITHM = auto()
    CANCELS_INSIDE = auto()  # at its zeros
    SATURATES = auto()  # it tends to ±1, which absorbs what is left of its tail
    PERIODIC = auto()  # whole periods use up its operand's digits
    # Linear algebra.
    NORMWISE = auto()  # libraries promise its accuracy only beside the norm of the matrix
    INVERTS = auto()  # it has no finite result for a singular matrix
    FREE = auto()  # some of its outputs have a free sign or basis
    # Other facts.
    COMMUTES = auto()
    TRANSPARENT = auto()  # every library computes it, and its derivative, as the graph does


@dataclass(frozen=True)
class Primitive:
    """An operation of the graph, with the facts that do not depend on an interpreter."""

    form: Form
    traits: Trait
    kernel: Callable[..., Any] | None = None  # leaves and moves need none
    arity: int = 1
    keeps_integers: bool = False
    gives_indices: bool = False
    symbol: str | None = None  # if it is written between its operands
    outputs: int = 1  # with more, the kernel returns a tuple, and each output is a node of its own
    cost: int = 1  # of its enclosure, for each of a node's operations


def _fused(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A library built-in: it works in float64 inside and rounds once."""

    def run(*arrays: Array, **params: Any) -> Any:
        wide = kernel(*(x.astype(np.float64) for x in arrays), **params)
        if isinstance(wide, tuple):
            return tuple(convert(x, arrays[0].dtype) for x in wide)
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


def _argsort(x: Array, axis: int) -> Array:
    return np.argsort(x, axis, kind="stable")


def _map(
    traits: Trait,
    kernel: Callable[..., Any],
    arity: int = 1,
    integers: bool = False,
    symbol: str | None = None,
) -> Primitive:
    return Primitive(Form.MAP, traits, kernel, arity, keeps_integers=integers, symbol=symbol)


def _reduce(traits: Trait, kernel: Callable[..., Any], indices: bool = False) -> Primitive:
    return Primitive(Form.REDUCE, traits, partial(kernel, keepdims=True), gives_indices=indices)


def _linalg(
    kernel: Callable[..., Any], traits: Trait, cost: int, arity: int = 1, outputs: int = 1
) -> Primitive:
    traits |= Trait.NORMWISE
    return Primitive(Form.MATRIX, traits, _fused(kernel), arity, outputs=outputs, cost=cost)


T = Trait
# The rarer special functions. A `_slope` is the derivative for the first operand, and `unknown` is
# a real number that has no formula.
SPECIAL = {
    "besselj": _map(T.NONE, _special("jv")),
    "bessely": _map(T.OVERFLOWS, _special("yv")),
    "besselke": _map(T.OVERFLOWS, _special("kve")),  # eˣK(x)
    "airy": _map(
        T.UNDERFLOWS, _fused(lambda x, order: from_scipy("airy", order)(x))
    ),  # Ai; with `order` 1, Ai′
    "exp1": _map(T.UNDERFLOWS, _special("exp1")),
    "expi": _map(T.OVERFLOWS, _fused(from_scipy("expi", positive=True))),
    "si": _map(T.NONE, _fused(from_scipy("sici", 0))),
    "ci": _map(T.NONE, _fused(from_scipy("sici", 1, positive=True))),
    "fresnels": _map(T.UNDERFLOWS, _fused(from_scipy("fresnel", 0))),
    "fresnelc": _map(T.NONE, _fused(from_scipy("fresnel", 1))),
    "dawsn": _map(T.NONE, _special("dawsn")),
    "spence": _map(T.NONE, _special("spence")),
    "gammainc": _map(T.UNDERFLOWS, _special("gammainc"), 2),
    "gammaincc": _map(T.UNDERFLOWS, _special("gammaincc"), 2),
    "betainc": _map(T.UNDERFLOWS, _special("betainc"), 3),
    "zeta": _map(T.OVERFLOWS | T.UNDERFLOWS, _special("zeta"), 2),
    "gammainc_slope": _map(T.UNDERFLOWS, _fused(tail_slope("gammainc")), 2),
    "betainc_slope": _map(T.OVERFLOWS | T.UNDERFLOWS, _fused(tail_slope("betainc")), 3),
    "zeta_slope": _map(T.OVERFLOWS | T.UNDERFLOWS, _fused(slope(from_scipy("zeta"), edge=1)), 2),
    "unknown": _map(T.NONE, _fused(lambda x: x * np.nan)),
}
PRIMITIVES: dict[str, Primitive] = {
    "input": Primitive(Form.LEAF, T.NONE, arity=0),
    "const": Primitive(Form.LEAF, T.NONE, arity=0),
    "pi": Primitive(Form.LEAF, T.NONE, arity=0),
    # The cotangent of an untaken branch: a zero that stays zero whatever multiplies it.
    "nothing": Primitive(Form.LEAF, T.NONE, arity=0),
    "add": _map(
        T.ADDS | T.COMMUTES | T.OVERFLOWS | T.TRANSPARENT, np.add, 2, integers=True, symbol="+"
    ),
    "sub": _map(T.ADDS | T.OVERFLOWS | T.TRANSPARENT, np.subtract, 2, integers=True, symbol="-"),
    "mul": _map(
        T.SCALES | T.MULTIPLIES | T.COMMUTES | T.OVERFLOWS | T.UNDERFLOWS | T.TRANSPARENT,
        np.multiply,
        2,
        integers=True,
        symbol="*",
    ),
    "div": _map(T.SCALES | T.OVERFLOWS | T.UNDERFLOWS | T.SINGULAR_AT_0, np.divide, 2, symbol="/"),
    "pow": _map(
        T.MULTIPLIES | T.OVERFLOWS | T.UNDERFLOWS | T.SINGULAR_AT_0 | T.SATURATES,
        np.power,
        2,
        symbol="**",
    ),
    "neg": _map(T.COPIES | T.TRANSPARENT, np.negative, integers=True),
    "abs": _map(T.COPIES | T.SINGULAR_AT_0, np.abs, integers=True),
    "sign": _map(T.SINGULAR_AT_0, np.sign, integers=True),
    "square": _map(
        T.MULTIPLIES | T.OVERFLOWS | T.UNDERFLOWS | T.TRANSPARENT, np.square, integers=True
    ),
    "sqrt": _map(T.SINGULAR_AT_0, np.sqrt),
    "rsqrt": _map(T.OVERFLOWS | T.SINGULAR_AT_0, _fused(lambda x: 1 / np.sqrt(x))),
    "cbrt": _map(T.SINGULAR_AT_0, np.cbrt),
    "hypot": _map(T.COMMUTES | T.OVERFLOWS | T.MULTIPLIES, np.hypot, 2),
    "floor": _map(T.PERIODIC, np.floor, integers=True),
    "round": _map(T.PERIODIC, np.rint),  # ties to even
    "maximum": _map(T.COMPARES | T.SELECTS | T.COMMUTES, np.maximum, 2, integers=True),
    "minimum": _map(T.COMPARES | T.SELECTS | T.COMMUTES, np.minimum, 2, integers=True),
    "clip": _map(
        T.COMPARES | T.SELECTS,
        lambda x, low, high: np.minimum(np.maximum(x, low), high),
        3,
        integers=True,
    ),
    "exp": _map(T.OVERFLOWS | T.UNDERFLOWS | T.EXPONENTIATES | T.SATURATES, np.exp),
    "exp2": _map(T.OVERFLOWS | T.UNDERFLOWS | T.SATURATES, np.exp2),
    "expm1": _map(T.OVERFLOWS | T.EXPONENTIATES, np.expm1),
    "log": _map(T.HAS_ZEROS | T.SINGULAR_AT_0 | T.LOGARITHM, np.log),
    "log2": _map(T.HAS_ZEROS | T.SINGULAR_AT_0 | T.LOGARITHM, np.log2),
    "log10": _map(T.HAS_ZEROS | T.SINGULAR_AT_0 | T.LOGARITHM, np.log10),
    "log1p": _map(T.SINGULAR_AT_1, np.log1p),
    "logaddexp": _map(T.COMMUTES | T.EXPONENTIATES | T.HAS_ZEROS, np.logaddexp, 2),
    "sigmoid": _map(T.UNDERFLOWS | T.EXPONENTIATES | T.SATURATES, _special("expit")),
    "softplus": _map(T.UNDERFLOWS | T.EXPONENTIATES, _fused(lambda x: np.logaddexp(0, x))),
    "sin": _map(T.HAS_ZEROS | T.PERIODIC, np.sin),
    "cos": _map(T.HAS_ZEROS | T.SATURATES | T.PERIODIC, np.cos),
    "tan": _map(T.OVERFLOWS | T.HAS_ZEROS | T.PERIODIC, np.tan),
    "asin": _map(T.SINGULAR_AT_1, np.arcsin),
    "acos": _map(T.HAS_ZEROS | T.SINGULAR_AT_1, np.arccos),
    "atan": _map(T.NONE, np.arctan),
    "atan2": _map(T.UNDERFLOWS, np.arctan2, 2),
    "sinh": _map(T.OVERFLOWS | T.EXPONENTIATES, np.sinh),
    "cosh": _map(T.OVERFLOWS | T.EXPONENTIATES | T.SATURATES, np.cosh),
    "tanh": _map(T.SATURATES, np.tanh),
    "asinh": _map(T.NONE, np.arcsinh),
    "acosh": _map(T.HAS_ZEROS | T.SINGULAR_AT_1, np.arccosh),
    "atanh": _map(T.SINGULAR_AT_1, np.arctanh),
    "erf": _map(T.SATURATES, _special("erf")),
    "erfc": _map(T.UNDERFLOWS | T.SATURATES, _special("erfc")),
    "erfcx": _map(T.OVERFLOWS, _special("erfcx")),
    "erfinv": _map(T.SINGULAR_AT_1, _special("erfinv")),
    "ndtri": _map(T.SINGULAR_AT_1, _special("ndtri")),
    "log_ndtr": _map(T.OVERFLOWS | T.UNDERFLOWS, _special("log_ndtr")),
    "lgamma": _map(T.OVERFLOWS | T.HAS_ZEROS | T.CANCELS_INSIDE, _special("gammaln")),
    "polygamma": _map(T.OVERFLOWS | T.HAS_ZEROS, _special("polygamma")),  # `order` 0 is digamma
    "i0e": _map(T.NONE, _special("i0e")),
    "i1e": _map(T.NONE, _special("i1e")),
    **SPECIAL,
    "where": _map(T.TRANSPARENT, np.where, 3),
    "cast": _map(T.SCALES | T.OVERFLOWS | T.UNDERFLOWS | T.TRANSPARENT, lambda x: x),
    "detach": _map(T.COPIES | T.TRANSPARENT, lambda x: x, integers=True),
    # The first operand, wherever the second is a real number. Lets a rewrite keep its domain.
    "given": _map(
        T.COPIES, lambda x, other: np.where(np.isfinite(other), x, np.nan), 2, integers=True
    ),
    "lt": Primitive(Form.TEST, T.COMPARES, np.less, 2, symbol="<"),
    "le": Primitive(Form.TEST, T.COMPARES, np.less_equal, 2, symbol="<="),
    "eq": Primitive(Form.TEST, T.COMPARES | T.COMMUTES, np.equal, 2, symbol="=="),
    "isnan": Primitive(Form.TEST, T.NONE, np.isnan),  # exactly: is undefined, but for a direct 1/0
    "isinf": Primitive(Form.TEST, T.NONE, np.isinf),
    "and": Primitive(Form.LOGIC, T.NONE, np.logical_and, 2),
    "or": Primitive(Form.LOGIC, T.NONE, np.logical_or, 2),
    "not": Primitive(Form.LOGIC, T.NONE, np.logical_not),
    "reshape": Primitive(Form.MOVE, T.NONE),
    # Elements of all operands, flattened and joined, picked by the fixed array `index`.
    "take": Primitive(Form.MOVE, T.NONE),
    # A transpose and a broadcast: `axes` has the operand's axis for each axis, or None to repeat.
    "view": Primitive(Form.MOVE, T.NONE),
    # Elements along `axis`, picked by a second operand of the same rank.
    "gather": Primitive(Form.MOVE, T.NONE, arity=2),
    "sum": _reduce(T.ADDS | T.OVERFLOWS | T.TRANSPARENT, np.sum),
    "prod": _reduce(T.OVERFLOWS | T.UNDERFLOWS | T.PRODUCT, np.prod),
    "max": _reduce(T.SELECTS, np.max),
    "argmax": _reduce(T.NONE, np.argmax, indices=True),
    # The index of a roughly largest element, for formulas that are right whichever it is.
    "pivot": _reduce(T.NONE, np.argmax, indices=True),
    "logsumexp": Primitive(Form.REDUCE, T.EXPONENTIATES | T.HAS_ZEROS, _fused(_logsumexp)),
    "cumsum": Primitive(Form.LANE, T.ADDS | T.OVERFLOWS, np.cumsum),
    "cumprod": Primitive(Form.LANE, T.OVERFLOWS | T.UNDERFLOWS | T.PRODUCT, np.cumprod),
    "sort": Primitive(Form.LANE, T.SELECTS, np.sort),
    "argsort": Primitive(Form.LANE, T.NONE, _argsort, gives_indices=True),
    "softmax": Primitive(Form.LANE, T.UNDERFLOWS | T.EXPONENTIATES | T.SATURATES, _fused(_softmax)),
    "log_softmax": Primitive(
        Form.LANE,
        T.EXPONENTIATES | T.HAS_ZEROS,
        _fused(lambda x, axis: np.subtract(*_shifted(x, axis))),
    ),
    # Of two stacks of as many matrices. A small product is written as products and a sum instead.
    "matmul": Primitive(Form.MATRIX, T.MULTIPLIES | T.OVERFLOWS | T.UNDERFLOWS, np.matmul, 2),
    "matrix_power": Primitive(Form.MATRIX, T.NONE, _fused(matrix_power)),
    # `linalg.py` has the shapes and parameters of these.
    "solve": _linalg(lapack.solve, T.INVERTS | T.OVERFLOWS | T.UNDERFLOWS, 4, arity=2),
    "det": _linalg(lapack.det, T.OVERFLOWS | T.UNDERFLOWS, 128),
    "slogdet": _linalg(lapack.slogdet, T.INVERTS, 4, outputs=2),
    "cholesky": _linalg(lapack.cholesky, T.INVERTS, 4),
    "qr": _linalg(lapack.qr, T.FREE, 512, outputs=2),
    "eigh": _linalg(lapack.eigh, T.FREE, 256, outputs=2),
    "svd": _linalg(lapack.svd, T.FREE, 512, outputs=3),
    "pinv": _linalg(lapack.pinv, T.OVERFLOWS | T.UNDERFLOWS, 1024),
    "expm": _linalg(lapack.expm, T.OVERFLOWS | T.UNDERFLOWS | T.EXPONENTIATES, 512),
}
