"""Elementwise operations on enclosures: a rung's functions, with domains and infinities added."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from stablab.formats import Array
from stablab.graph.primitives import PRIMITIVES
from stablab.truth.enclosure import (
    ABSENT,
    DOUBTFUL,
    MINUS_INFINITY,
    PERHAPS_ABSENT,
    PLUS_INFINITY,
    POLE,
    REAL,
    UNDEFINED,
    Enclosure,
    choose,
    select,
    with_status,
)
from stablab.truth.rung import Parts, Rung


class Edge(NamedTuple):
    """One end of a function's domain."""

    at: float
    inward: int  # the side that the domain is on
    value: np.int8  # REAL if the end belongs to the domain


DOMAINS = {
    "sqrt": [Edge(0, 1, REAL)],
    **{op: [Edge(0, 1, MINUS_INFINITY)] for op in ("log", "log2", "log10")},
    "log1p": [Edge(-1, 1, MINUS_INFINITY)],
    "ndtri": [Edge(0, 1, MINUS_INFINITY), Edge(1, -1, PLUS_INFINITY)],
    "erfinv": [Edge(-1, 1, MINUS_INFINITY), Edge(1, -1, PLUS_INFINITY)],
    "lgamma": [Edge(0, 1, PLUS_INFINITY)],
    "polygamma": [Edge(0, 1, UNDEFINED)],
    **{op: [Edge(0, 1, MINUS_INFINITY)] for op in ("bessely", "expi", "ci")},
    **{op: [Edge(0, 1, PLUS_INFINITY)] for op in ("besselke", "exp1")},
    "spence": [Edge(0, 1, REAL)],
}
_INSIDE_EVERY_DOMAIN = 0.5
# Whether a result is absent, from whether its first and last operands are.
_ABSENT_IF: dict[str, Callable[[Any, Any], Any]] = {
    "mul": np.logical_or,
    **dict.fromkeys(["add", "sub"], np.logical_and),
    **dict.fromkeys(["div", "neg"], lambda first, last: first),
}


def is_infinite(status: Any) -> Any:
    return (status == PLUS_INFINITY) | (status == MINUS_INFINITY)


def _infinity(x: Enclosure, otherwise: Any = 0.0) -> Array:
    negative = np.where(x.statuses == MINUS_INFINITY, -np.inf, otherwise)
    return np.where(x.statuses == PLUS_INFINITY, np.inf, negative)


def _status_of(values: Array) -> Array:
    infinite = np.where(values > 0, PLUS_INFINITY, MINUS_INFINITY)
    return np.where(np.isfinite(values), REAL, np.where(np.isnan(values), UNDEFINED, infinite))


def trouble(*operands: Enclosure) -> Any:
    """DOUBTFUL or UNDEFINED where an operand is, else REAL."""
    worst = reduce(np.maximum, (x.statuses for x in operands))
    return np.where(worst >= DOUBTFUL, np.minimum(worst, UNDEFINED), REAL)


def may_be_absent(x: Enclosure) -> Any:
    return (x.statuses < REAL) | (x.statuses == DOUBTFUL)


def failing(result: Enclosure, status: Any, absent: Any, maybe_absent: Any) -> Enclosure:
    """Give `status` to a result where that is not REAL; but what is absent cannot fail."""
    status = np.where(maybe_absent, np.minimum(status, DOUBTFUL), status)
    return with_status(result.parts, np.where((status > REAL) & ~absent, status, result.statuses))


class Arithmetic:
    def __init__(self, rung: Rung) -> None:
        self.rung = rung
        self.zero = self.exact(np.zeros(1))
        self.undecided = np.zeros(1, bool)  # points at which some comparison was left open

    def note_undecided(self, mask: Array) -> None:
        if mask.any():
            self.undecided = self.undecided | mask.reshape(-1, mask.shape[-1]).any(axis=0)

    def exact(self, values: Array) -> Enclosure:
        if values.dtype == bool:
            return Enclosure((values, values))
        if values.dtype.kind in "iu" and (np.abs(values, dtype=float) >= 2**53).any():
            low = values % 2**32  # float64 holds each half of a long integer
            halves = (self.exact(x.astype(np.float64)) for x in (values - low, low))
            return self.apply("add", *halves)
        values = values.astype(np.float64, order="C", copy=False)
        finite = np.isfinite(values)
        if finite.all():
            return Enclosure(self.rung.exact(values))
        return Enclosure(self.rung.exact(np.where(finite, values, 0.0)), _status_of(values))

    def apply(self, op: str, *operands: Enclosure, **params: int) -> Enclosure:
        inside, own = self._restrict(op, operands[-1].parts)
        if op == "div" and own is not None:
            nonzero = ~self.rung.order(operands[0].parts, self.zero.parts)[1]
            own = np.where((own == UNDEFINED) & nonzero, POLE, own)
        function = self.rung.functions.get(op)
        leading = [x.parts for x in operands[:-1]]
        parts = function(*leading, inside, **params) if function else self.rung.anything(inside)
        if all(x.status is None for x in operands):
            return Enclosure(parts, own)
        result = Enclosure(parts, own)
        infinite = reduce(np.logical_or, (is_infinite(x.statuses) for x in operands))
        if infinite.any():
            result = select(infinite, self._limit(op, operands, own, params), result)
        inherited = trouble(*operands)
        result = with_status(result.parts, np.where(inherited, inherited, result.statuses))
        if op not in _ABSENT_IF:
            return result
        first, last = operands[0], operands[-1]
        maybe = _ABSENT_IF[op](may_be_absent(first), may_be_absent(last))
        if not maybe.any():
            return result
        absent = _ABSENT_IF[op](first.statuses == ABSENT, last.statuses == ABSENT)
        unsure = np.where(result.statuses == REAL, PERHAPS_ABSENT, DOUBTFUL)
        status = np.where(absent, ABSENT, np.where(maybe, unsure, result.statuses))
        return with_status(choose(absent, self.zero.parts, result.parts), status)

    def _restrict(self, op: str, x: Parts) -> tuple[Parts, Array | None]:
        """Replace what may lie outside the domain, and say what the result is there."""
        status: Any = REAL
        if op == "div":
            below, equal, above = self.rung.order(x, self.zero.parts)
            if equal.any():
                status = np.where(equal, np.where(below | above, DOUBTFUL, UNDEFINED), REAL)
        for edge in DOMAINS.get(op, ()):
            order = self.rung.order(x, self.rung.exact(np.array([float(edge.at)])))
            outside, on, inside = order[:: edge.inward]
            if edge.value == REAL:
                on, inside = np.zeros(1, bool), inside | on
            if outside.any() or on.any():
                certain = np.where(on, edge.value, np.where(outside, UNDEFINED, REAL))
                unsure = (outside & on) | (inside & (outside | on))
                status = np.maximum(status, np.where(unsure, DOUBTFUL, certain))
        if not np.any(status):
            return x, None
        self.note_undecided(status == DOUBTFUL)
        return choose(status != REAL, self.rung.exact(np.array([_INSIDE_EVERY_DOMAIN])), x), status

    def _limit(
        self, op: str, operands: tuple[Enclosure, ...], own: Array | None, params: dict[str, int]
    ) -> Enclosure:
        """The result where an operand is infinite: NumPy's, on the operands' signs."""
        if op in ("maximum", "minimum"):
            first, second = (_infinity(x) for x in operands)
            return select(
                first > second if op == "maximum" else first < second, operands[0], operands[1]
            )
        if op in ("atan", "si"):  # the finite limits that are not floats
            return self.apply(
                "mul", Enclosure(self.rung.pi()), self.exact(np.sign(_infinity(*operands)) / 2)
            )
        signs: list[Any] = [0.0] * len(operands)
        unsure: Any = False
        if op in ("mul", "div"):
            for place, x in enumerate(operands):
                below, equal, above = self.rung.order(x.parts, self.zero.parts)
                signs[place] = above.astype(float) - below
                if op == "mul" or place == 1:
                    unsure = unsure | equal & (below | above) & ~is_infinite(x.statuses)
        kernel = PRIMITIVES[op].kernel
        assert kernel is not None
        value = kernel(
            *(np.atleast_1d(_infinity(*pair)) for pair in zip(operands, signs, strict=True)),
            **params,
        )
        limit = self.exact(value)
        status = limit.statuses
        if op == "div" and own is not None:
            status = np.where(is_infinite(operands[1].statuses), status, np.maximum(status, own))
        return with_status(limit.parts, np.where(unsure, DOUBTFUL, status))

    def order(self, a: Enclosure, b: Enclosure) -> tuple[Array, Array, Array]:
        below, equal, above = self.rung.order(a.parts, b.parts)
        infinite = is_infinite(a.statuses) | is_infinite(b.statuses)
        if not infinite.any():
            return below, equal, above
        x, y = _infinity(a), _infinity(b)
        return (
            np.where(infinite, x < y, below),
            np.where(infinite, x == y, equal),
            np.where(infinite, x > y, above),
        )

    def compare(self, op: str, a: Enclosure, b: Enclosure) -> tuple[Enclosure, Array]:
        """The answer, and where the two may be tied."""
        below, equal, above = self.order(a, b)
        yes, no = {
            "lt": (below, equal | above),
            "le": (below | equal, above),
            "eq": (equal, below | above),
        }[op]
        self.note_undecided(yes & no)
        status = trouble(a, b)
        return with_status((~no, yes), status), equal & (status == REAL)

    def classify(self, op: str, x: Enclosure) -> Enclosure:
        status = np.atleast_1d(x.statuses)
        found = status == UNDEFINED if op == "isnan" else is_infinite(status) | (status == POLE)
        return with_status((found, found), np.where(status == DOUBTFUL, DOUBTFUL, REAL))

    def logic(self, op: str, a: Enclosure, b: Enclosure | None = None) -> Enclosure:
        if b is None:
            return Enclosure((~a.parts[1], ~a.parts[0]), a.status)
        if op == "or":
            return self.logic("not", self.logic("and", self.logic("not", a), self.logic("not", b)))
        # A false operand decides it, even if the other is undefined.
        false = ~a.parts[1] & (a.statuses == REAL) | ~b.parts[1] & (b.statuses == REAL)
        parts = a.parts[0] & b.parts[0], a.parts[1] & b.parts[1]
        return with_status(parts, np.where(false, REAL, trouble(a, b)))

    def hull(self, a: Enclosure, b: Enclosure) -> Enclosure:
        if a.parts[0].dtype == bool:
            parts: Parts = a.parts[0] & b.parts[0], a.parts[1] | b.parts[1]
        else:
            parts = self.rung.hull(a.parts, b.parts)
        mixed = np.where(np.maximum(a.statuses, b.statuses) > REAL, DOUBTFUL, PERHAPS_ABSENT)
        return with_status(parts, np.where(a.statuses == b.statuses, a.statuses, mixed))

    def where(self, test: Enclosure, a: Enclosure, b: Enclosure) -> Enclosure:
        certainly, possibly = test.parts
        way = choose if a.parts[0].dtype == bool else self.rung.functions.get("where", choose)
        result = select(certainly, a, b, way)
        if (undecided := possibly & ~certainly).any():
            result = select(undecided, self.hull(a, b), result)
        if test.status is None:
            return result
        # Either branch may be a cotangent that never arrived; then the test does not matter.
        unused = (a.statuses == ABSENT) & (b.statuses == ABSENT)
        return failing(result, test.status, unused, may_be_absent(a) & may_be_absent(b))

    def given(self, x: Enclosure, other: Enclosure) -> Enclosure:
        if other.status is None:
            return x
        failed = np.where(is_infinite(other.status), UNDEFINED, trouble(other))
        return with_status(x.parts, np.where(failed > REAL, failed, x.statuses))

    def keys(self, x: Enclosure) -> Array:
        keys = self.rung.keys(x.parts)
        return keys if x.status is None else _infinity(x, keys)
