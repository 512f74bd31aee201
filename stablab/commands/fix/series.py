"""Exact power series of a term, to replace it where it cancels: near zero, or towards infinity."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from math import comb, factorial, isqrt

from stablab.commands.fix.template import DoesNotApply, build
from stablab.commands.fix.terms import Term, Terms

ORDER = 40
_RADII, _MOST_COEFFICIENTS = [Fraction(1, n) for n in (10**9, 8, 4, 2)], 24
_ZERO, _ONE = Fraction(0), Fraction(1)


@dataclass(frozen=True)
class PowerSeries:
    """`x**lowest` times the `weights`, of which the first is not zero. Later ones are unknown."""

    lowest: int
    weights: tuple[Fraction, ...]
    lossy: bool = False  # whether computing it as written cancels, or divides zero by zero

    @staticmethod
    def of(lowest: int, weights: list[Fraction], lossy: bool) -> "PowerSeries":
        zeros = next((n for n, w in enumerate(weights) if w), None)
        if zeros is None:
            raise DoesNotApply
        return PowerSeries(lowest + zeros, tuple(weights[zeros:]), lossy)

    def at(self, power: int) -> Fraction:
        return self.weights[power - self.lowest] if power >= self.lowest else _ZERO

    def __add__(self, other: "PowerSeries") -> "PowerSeries":
        low = min(self.lowest, other.lowest)
        end = min(x.lowest + len(x.weights) for x in (self, other))
        weights = [self.at(n) + other.at(n) for n in range(low, end)]
        return PowerSeries.of(low, weights, self.lossy or other.lossy or not weights[0])

    def __neg__(self) -> "PowerSeries":
        return PowerSeries(self.lowest, tuple(-w for w in self.weights), self.lossy)

    def __mul__(self, other: "PowerSeries") -> "PowerSeries":
        weights = [_ZERO] * min(len(self.weights), len(other.weights))
        for i, v in enumerate(self.weights[: len(weights)]):
            for j, w in enumerate(other.weights[: len(weights) - i] if v else ()):
                if w:
                    weights[i + j] += v * w
        lossy = self.lossy or other.lossy or self.lowest * other.lowest < 0
        return PowerSeries(self.lowest + other.lowest, tuple(weights), lossy)

    def inverse(self) -> "PowerSeries":
        own, weights = self.weights, [1 / self.weights[0]]
        for n in range(1, len(own)):
            total = sum((own[k] * weights[n - k] for k in range(1, n + 1) if own[k]), _ZERO)
            weights.append(-total / own[0])
        return PowerSeries(-self.lowest, tuple(weights), self.lossy)

    def into(self, weight: Callable[[int], Fraction]) -> "PowerSeries":
        """The function with these Taylor coefficients, of this series, which must vanish at 0."""
        if self.lowest < 1:
            raise DoesNotApply
        end = min(ORDER, self.lowest + len(self.weights))
        weights, power = [weight(0)] + [_ZERO] * (end - 1), self
        for k in range(1, (end - 1) // self.lowest + 1):
            for n in range(power.lowest, end) if weight(k) else ():
                weights[n] += weight(k) * power.at(n)
            power = PowerSeries(power.lowest, power.weights[: end - power.lowest]) * self
        return PowerSeries.of(0, weights, self.lossy)


def _constant(value: Fraction) -> PowerSeries:
    return PowerSeries.of(0, [value] + [_ZERO] * ORDER, False)


def _odd(weight: Callable[[int], Fraction], sign: int) -> Callable[[int], Fraction]:
    return lambda n: sign ** (n // 2) * weight(n) if n % 2 else _ZERO


def _even(weight: Callable[[int], Fraction], sign: int) -> Callable[[int], Fraction]:
    return lambda n: _ZERO if n % 2 else sign ** (n // 2) * weight(n)


def _exp(n: int) -> Fraction:
    return Fraction(1, factorial(n))


def _asin(n: int) -> Fraction:
    return Fraction(comb(n - 1, n // 2), 2 ** (n - 1) * n)


@cache
def _binomial(power: Fraction, n: int) -> Fraction:
    return _binomial(power, n - 1) * (power - n + 1) / n if n else _ONE


_TAYLOR: dict[str, Callable[[int], Fraction]] = {
    "exp": _exp,
    "expm1": lambda n: _exp(n) if n else _ZERO,
    "log1p": lambda n: Fraction(-((-1) ** n), n) if n else _ZERO,
    "sin": _odd(_exp, -1),
    "cos": _even(_exp, -1),
    "sinh": _odd(_exp, 1),
    "cosh": _even(_exp, 1),
    "atan": _odd(lambda n: Fraction(1, n), -1),
    "atanh": _odd(lambda n: Fraction(1, n), 1),
    "asin": _odd(_asin, 1),
    "asinh": _odd(_asin, -1),
}
_QUOTIENTS = {"tan": ("sin", "cos"), "tanh": ("sinh", "cosh")}


def expand(term: Term, known: dict[Term, PowerSeries], one_sided: bool = False) -> PowerSeries:
    """A term's series, from those `known`. Raises DoesNotApply if it has none.

    A series that is `one_sided` holds only where its variable is positive.
    """
    if term not in known:
        known[term] = _expand(term, lambda x: expand(x, known, one_sided), one_sided)
    return known[term]


def variable() -> PowerSeries:
    return PowerSeries(1, (_ONE, *[_ZERO] * ORDER))


def _expand(term: Term, of: Callable[[Term], PowerSeries], one_sided: bool) -> PowerSeries:
    op, args = term.op, term.args
    if op in _TAYLOR:
        return of(args[0]).into(_TAYLOR[op])
    if op in _QUOTIENTS:
        above, below = (of(args[0]).into(_TAYLOR[name]) for name in _QUOTIENTS[op])
        return above * below.inverse()
    match op:
        case "const":
            return _constant(term.exact)
        case "neg":
            return -of(args[0])
        case "add" | "sub":
            return of(args[0]) + (of(args[1]) if op == "add" else -of(args[1]))
        case "mul" | "square":
            return of(args[0]) * of(args[-1])
        case "div":
            return of(args[0]) * of(args[1]).inverse()
        case "log":
            return (of(args[0]) + _constant(-_ONE)).into(_TAYLOR["log1p"])
        case "sqrt":
            return _power(of(args[0]), Fraction(1, 2), one_sided)
        case "pow" if args[1].number is not None:
            return _power(of(args[0]), args[1].exact, one_sided)
    raise DoesNotApply


def _power(base: PowerSeries, power: Fraction, one_sided: bool) -> PowerSeries:
    first = base.weights[0]
    has_root = base.lowest == 0 or (one_sided and (base.lowest * power).denominator == 1)
    if power.denominator == 1 and abs(power) <= ORDER:
        lead = first**power.numerator
    elif has_root and first > 0 and (first == 1 or power == 0.5):
        lead = Fraction(isqrt(first.numerator), isqrt(first.denominator))
        if lead * lead != first:
            raise DoesNotApply
    else:
        raise DoesNotApply
    unit = PowerSeries(0, tuple(w / first for w in base.weights))
    if any(unit.weights[1:]):
        unit = (unit + _constant(-_ONE)).into(lambda n: _binomial(power, n))
    return PowerSeries(int(base.lowest * power), tuple(lead * w for w in unit.weights), base.lossy)


def truncated(series: PowerSeries, radius: float) -> list[Fraction] | None:
    """The weights that give value and slope to float64's precision within the radius."""
    sizes = [abs(float(w)) * radius**n * (n + 1) for n, w in enumerate(series.weights)]
    leading = [size for size in sizes if size][: 2 if series.lowest == 0 else 1]
    needed = max(n for n, size in enumerate(sizes) if size > min(leading) * 2.0**-53) + 1
    return list(series.weights[:needed]) if needed + 4 <= len(sizes) else None


@dataclass(frozen=True)
class _Limit:
    """Where a series is taken: there `a` is `sign * t**power`, for a small `t`."""

    name: str
    sign: int
    power: int
    t: str
    test: str  # that `t` is below `r`, whose power is `b`
    one_sided: bool = True


# Of each list, the first that gives a series is used.
_LIMITS = [
    [_Limit("series near zero", 1, 1, "a", "abs(a) < b", one_sided=False)],
    [
        _Limit("series at infinity", 1, -1, "1 / a", "b < abs(a)", one_sided=False),
        _Limit("series at infinity", 1, -1, "1 / a", "b < a"),
        _Limit("series at infinity", 1, -2, "1 / sqrt(a)", "b < a"),
    ],
    [_Limit("series at infinity", -1, -1, "-1 / a", "a < -b")],
]


def expansions(term: Term, inner: Term, make: Terms) -> Iterator[tuple[str, Term, Term]]:
    """Polynomials for a function of `inner` that cancels, each with the test of where it holds."""
    for limits in _LIMITS:
        for limit in limits:
            with suppress(DoesNotApply):
                own = PowerSeries(limit.power, (Fraction(limit.sign), *[_ZERO] * ORDER))
                if (found := expand(term, {inner: own}, limit.one_sided)).lossy:
                    yield from _polynomials(found, inner, limit, make)
                break


def _polynomials(
    found: PowerSeries, inner: Term, limit: _Limit, make: Terms
) -> Iterator[tuple[str, Term, Term]]:
    t = build(limit.t, {"a": inner}, make, {})
    for radius in _RADII:
        weights = truncated(found, float(radius)) or []
        step = 1 if any(weights[1::2]) else 2
        if not 0 < len(numbers := [*map(make.number, weights[::step])]) <= _MOST_COEFFICIENTS:
            continue
        x = t if step == 1 else make("square", t)
        if len(numbers) > 2:
            polynomial = make("horner", x, *numbers)
        else:
            polynomial = reduce(lambda a, b: make("add", a, make("mul", b, x)), numbers)
        for _ in range(abs(found.lowest)):  # one at a time, since a power may leave the range
            polynomial = make("mul" if found.lowest > 0 else "div", polynomial, t)
        bound = {"a": inner, "b": make.number(radius**limit.power)}
        yield limit.name, polynomial, build(limit.test, bound, make, {})
