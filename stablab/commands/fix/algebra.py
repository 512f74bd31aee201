"""The little algebra that rules need: expanding until something cancels, and regrouping."""

from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import reduce
from itertools import permutations
from typing import TypeAlias

from stablab.commands.fix.terms import Term, Terms
from stablab.graph.node import toposort

Monomial: TypeAlias = tuple[Term, ...]
Polynomial: TypeAlias = dict[Monomial, Fraction]
Signed: TypeAlias = tuple[int, Term]  # a term of a sum with its sign, or a factor with its power
View: TypeAlias = tuple[Term, Callable[[Term], Term]]  # a part, and the whole with that replaced

_DEEPEST, _MOST_MONOMIALS, _MOST_PARTS = 7, 32, 6


class _Expansion:
    def __init__(self, term: Term) -> None:
        self.rank = {x: (not x.is_scalar, n) for n, x in enumerate(toposort([term]))}
        self.cancelled = False

    def total(self, parts: list[tuple[Monomial, Fraction]]) -> Polynomial:
        result: Polynomial = {}
        for monomial, weight in parts:
            result[monomial] = result.get(monomial, Fraction(0)) + weight
        self.cancelled |= not all(result.values())
        return {monomial: weight for monomial, weight in result.items() if weight}

    def product(self, a: Polynomial, b: Polynomial) -> Polynomial:
        return self.total(
            [
                (tuple(sorted(m + n, key=self.rank.__getitem__)), v * w)
                for m, v in a.items()
                for n, w in b.items()
            ]
        )

    def of(self, term: Term, depth: int) -> Polynomial:
        """A term as a polynomial. Sums deeper than `depth` stay as they are written."""
        op, args = term.op, term.args
        if op == "const":
            return {(): term.exact} if term.exact else {}
        if op == "neg":
            return {m: -w for m, w in self.of(args[0], depth).items()}
        if op == "square" and args[0].op == "sqrt":
            return self.of(args[0].args[0], depth)
        if op == "div" and args[1].number:
            return {m: w / args[1].exact for m, w in self.of(args[0], depth).items()}
        if op in ("add", "sub") and depth:
            a, b = (self.of(x, depth - 1) for x in args)
            return self.total([*a.items(), *((m, w if op == "add" else -w) for m, w in b.items())])
        factors = {"mul": args, "square": args * 2}.get(op)
        if op == "pow" and args[1].number in (3, 4):
            factors = args[:1] * int(args[1].exact)
        if factors:
            result = reduce(self.product, (self.of(x, depth) for x in factors))
            if len(result) <= _MOST_MONOMIALS:
                return result
        return {(term,): Fraction(1)}


def cancel(term: Term, make: Terms) -> Term | None:
    """The shortest expansion in which something cancels, such as 1 for `(x + 1) - x`."""
    found = []
    for depth in range(1, _DEEPEST):
        expansion = _Expansion(term)
        polynomial = expansion.of(term, depth)
        if expansion.cancelled:
            found.append(polynomial)
    if not found:
        return None
    parts: list[Signed] = []
    for monomial, weight in min(found, key=len).items():
        powers = [
            x if n == 1 else make("pow", x, make.number(n)) for x, n in Counter(monomial).items()
        ]
        sign = -1 if weight < 0 and parts else 1
        size = reduce(lambda a, b: make("mul", a, b), powers, make.number(sign * weight))
        parts.append((sign, size))
    return _sum(parts, make)


def _sum(parts: list[Signed], make: Terms) -> Term:
    signed = [x if sign > 0 else make("neg", x) for sign, x in parts[:1]]
    if not signed:
        return make.number(0)
    return reduce(lambda a, b: make("add" if b[0] > 0 else "sub", a, b[1]), parts[1:], signed[0])


def _product(parts: list[Signed], make: Terms) -> Term:
    above = [x for power, x in parts if power > 0] or [make.number(1)]
    top = reduce(lambda a, b: make("mul", a, b), above)
    return reduce(lambda a, b: make("div", a, b), [x for power, x in parts if power < 0], top)


def _terms(term: Term, sign: int, depth: int) -> list[Signed]:
    if term.op == "neg":
        return _terms(term.args[0], -sign, depth)
    if term.op not in ("add", "sub") or not depth:
        return [(sign, term)]
    second = sign if term.op == "add" else -sign
    return _terms(term.args[0], sign, depth - 1) + _terms(term.args[1], second, depth - 1)


def _factors(term: Term, power: int, make: Terms) -> list[Signed]:
    if term.op == "neg":
        return [(1, make.number(-1)), *_factors(term.args[0], power, make)]
    if term.op not in ("mul", "div"):
        return [] if term.number == 1 else [(power, term)]
    second = power if term.op == "mul" else -power
    return _factors(term.args[0], power, make) + _factors(term.args[1], second, make)


def regroupings(term: Term, make: Terms) -> Iterator[View]:
    """Each pair of a sum's terms or of a product's factors, so that rules need only one order."""
    if term.op in ("add", "sub"):
        for parts in dict.fromkeys(tuple(_terms(term, 1, depth)) for depth in (1, _MOST_PARTS)):
            for (sign, a), (other, b), rest in _pairs(list(parts)):

                def in_sum(new: Term, sign: int = sign, rest: list[Signed] = rest) -> Term:
                    return _sum([(sign, new), *rest], make)

                yield make.raw("sub", a, make("neg", b) if sign == other else b), in_sum
                if sign == other:
                    yield make.raw("add", a, b), in_sum
    elif term.op in ("mul", "div"):
        for (power, a), (other, b), rest in _pairs(_factors(term, 1, make)):

            def in_product(new: Term, power: int = power, rest: list[Signed] = rest) -> Term:
                return _product([*rest, (power, new)], make)

            if power > 0 or other < 0:
                yield make("mul" if power == other else "div", a, b), in_product


def _pairs(parts: list[Signed]) -> Iterator[tuple[Signed, Signed, list[Signed]]]:
    if len(parts) <= _MOST_PARTS:
        for i, j in permutations(range(len(parts)), 2):
            yield parts[i], parts[j], [x for n, x in enumerate(parts) if n not in (i, j)]
