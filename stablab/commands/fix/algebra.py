"""The algebra of sums and products: cancelling, regrouping, factoring and distributing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from itertools import combinations, permutations
from typing import TypeAlias

from stablab.commands.fix.terms import Term, Terms
from stablab.graph.node import toposort

Monomial: TypeAlias = tuple[Term, ...]
Polynomial: TypeAlias = dict[Monomial, Fraction]
Signed: TypeAlias = tuple[int, Term]  # a term of a sum with its sign, or a factor with its power
View: TypeAlias = tuple[Term, Callable[[Term], Term]]  # a part, and the whole with that replaced

_DEEPEST, _MOST_MONOMIALS, _MOST_PARTS = 7, 32, 6
_MOST_ORDERED = 5  # factors, which have 105 orders
_SHORT_NUMBER = 2**20  # constants with longer numerators or denominators are not combined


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
    signed = [x if sign > 0 else _negated(x, make) for sign, x in parts[:1]]
    if not signed:
        return make.number(0)
    return reduce(lambda a, b: make("add" if b[0] > 0 else "sub", a, b[1]), parts[1:], signed[0])


def _negated(term: Term, make: Terms) -> Term:
    """The term's negative, by turning a difference round where it has one."""
    if term.op == "sub":
        return make("sub", *term.args[::-1])
    if term.op in ("mul", "div") and term.args[0].op in ("sub", "neg"):
        return make(term.op, _negated(term.args[0], make), term.args[1])
    if term.op == "where":
        branches = [_negated(x, make) for x in term.args[1:]]
        if all(x.op != "neg" for x in branches):
            return make("where", term.args[0], *branches)
    return make("neg", term)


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


@dataclass(frozen=True)
class _Product:
    """A number times whole powers of factors, in which equal factors have cancelled."""

    weight: Fraction
    powers: dict[Term, int]

    @staticmethod
    def of(term: Term, power: int = 1) -> "_Product":
        op, args = term.op, term.args
        if op in ("mul", "div"):
            return _Product.of(args[0], power) * _Product.of(args[1], power * (op == "mul" or -1))
        if op == "neg":
            return _Product(Fraction(-1), {}) * _Product.of(args[0], power)
        if op == "square" or (op == "pow" and args[1].number in (3, 4)):
            return _Product.of(args[0], power * (2 if op == "square" else int(args[1].exact)))
        if term.number and max(map(abs, term.exact.as_integer_ratio())) < _SHORT_NUMBER:
            return _Product(term.exact**power, {})
        return _Product(Fraction(1), {term: power})

    def __mul__(self, other: "_Product") -> "_Product":
        powers = Counter(self.powers)
        powers.update(other.powers)
        return _Product(self.weight * other.weight, {x: n for x, n in powers.items() if n})

    def factors(self, make: Terms) -> list[Signed]:
        """Each factor, as often as it occurs; but not the sign."""
        size = abs(self.weight)
        is_divisor = size.numerator == 1 and any(n > 0 for n in self.powers.values())
        number = (-1, make.number(1 / size)) if is_divisor else (1, make.number(size))
        own = [(1 if n > 0 else -1, x) for x, n in self.powers.items() for _ in range(abs(n))]
        return sorted([number] * (size != 1) + own, key=lambda x: -x[0])

    def signed(self, make: Terms) -> Signed:
        return 1 if self.weight > 0 else -1, _product(self.factors(make), make)


def _summands(term: Term) -> list[Signed]:
    return _terms(term, 1, _MOST_PARTS)


def _joined(parts: Sequence[Signed], make: Terms) -> Term:
    """A sum in which like terms are combined, and the others stay as they are written."""
    alike: dict[frozenset[tuple[Term, int]], list[Signed]] = {}
    for sign, x in ((sign * own, x) for sign, part in parts for own, x in _summands(part)):
        alike.setdefault(frozenset(_Product.of(x).powers.items()), []).append((sign, x))
    kept: list[Signed] = []
    for group in alike.values():
        products = [_Product.of(x) for _, x in group]
        weight = sum(sign * x.weight for (sign, _), x in zip(group, products, strict=True))
        if len(group) == 1:
            kept += group
        elif weight:
            kept.append(_Product(Fraction(weight), products[0].powers).signed(make))
    first = next((n for n, (sign, _) in enumerate(kept) if sign > 0), 0)
    return _sum([*kept[first : first + 1], *kept[:first], *kept[first + 1 :]], make)


def reorderings(term: Term, make: Terms) -> Iterator[Term]:
    """A product in every order, or a sum with each pair first, without the parts that cancel."""
    if term.op in ("add", "sub"):
        yield _joined([(1, term)], make)
        for one, other, rest in _pairs(_summands(term)):
            if rest and one[0] > 0:
                yield _sum([(1, pair := _sum([one, other], make)), *rest], make)
                yield _sum([*rest, (1, pair)], make)
    elif term.op in ("mul", "div"):
        product = _Product.of(term)
        factors = product.factors(make)
        orders = [_product(factors, make)]
        if len(factors) > _MOST_ORDERED:
            yield from (whole(pair) for pair, whole in regroupings(term, make))
        elif factors:
            orders = [_product([x], make) for x in _trees(factors, make)]
        yield from (make("neg", x) if product.weight < 0 else x for x in orders)


def _trees(factors: Sequence[Signed], make: Terms) -> list[Signed]:
    """Each way to multiply and divide these in pairs."""
    if len(factors) == 1:
        return list(factors)
    found: list[Signed] = []
    for count in range(1, len(factors)):
        for places in combinations(range(1, len(factors)), count):
            rights = _trees([factors[n] for n in places], make)
            for p, a in _trees([x for n, x in enumerate(factors) if n not in places], make):
                for q, b in rights:
                    top, bottom = (a, b) if p > 0 else (b, a)
                    found.append(
                        (p, make("mul", a, b)) if p == q else (1, make("div", top, bottom))
                    )
    return list(dict.fromkeys(found))


def factorings(term: Term, make: Terms) -> Iterator[Term]:
    """A sum, with a factor or a divisor taken out of all the terms that have it."""
    if term.op not in ("add", "sub"):
        return
    parts = [(sign, x, _Product.of(x)) for sign, x in _summands(term)]
    shared = Counter((x, 1 if n > 0 else -1) for *_, y in parts for x, n in y.powers.items())
    for factor, power in (key for key, count in shared.items() if count > 1):
        inside, outside = [], []
        for sign, x, product in parts:
            if product.powers.get(factor, 0) * power > 0:
                inside.append((product * _Product(Fraction(sign), {factor: -power})).signed(make))
            else:
                outside.append((sign, x))
        total = _joined(inside, make)
        whole = make("mul", factor, total) if power > 0 else make("div", total, factor)
        yield _joined([*outside, (1, whole)], make)


def distributions(term: Term, make: Terms) -> Iterator[Term]:
    """A product, with one of its factors or all of them taken into a sum that it has."""
    if term.op not in ("mul", "div", "square"):
        return
    product = _Product.of(term)
    for total in (x for x, n in product.powers.items() if n > 0 and x.op in ("add", "sub")):
        others = product * _Product(Fraction(1), {total: -1})
        singles = [_Product.of(x, power) for power, x in others.factors(make)]
        for taken in (others, *singles):
            parts = [
                (_Product.of(x) * taken * _Product(Fraction(sign), {})).signed(make)
                for sign, x in _summands(total)
            ]
            left = others * _Product(1 / taken.weight, {x: -n for x, n in taken.powers.items()})
            sign, new = (left * _Product.of(_joined(parts, make))).signed(make)
            yield _joined(parts, make) if taken is others else _sum([(sign, new)], make)


def over_one_divisor(term: Term, make: Terms) -> Iterator[Term]:
    """A sum of quotients as one quotient."""
    if term.op not in ("add", "sub"):
        return
    parts = [_Product.of(x) * _Product(Fraction(sign), {}) for sign, x in _summands(term)]
    powers = sorted(
        ((x, -n) for y in parts for x, n in y.powers.items() if n < 0), key=lambda x: x[1]
    )
    if powers:
        divisor = _Product(Fraction(1), dict(powers))
        above = _joined([(x * divisor).signed(make) for x in parts], make)
        yield make("div", cancel(above, make) or above, divisor.signed(make)[1])


def divided_through(term: Term, make: Terms) -> Iterator[Term]:
    """A quotient by a sum, with both sides divided by a factor of one of that sum's terms.

    The sum's other factors then appear as ratios to that one, as in Smith's complex division.
    """
    if term.op != "div" or term.args[1].op not in ("add", "sub"):
        return
    above, below = _Product.of(term.args[0]), term.args[1]
    powers = [x for _, part in _summands(below) for x in _Product.of(part).powers.items()]
    scales = dict.fromkeys(x for x, n in powers if n > 0 and not x.is_scalar)

    def over(total: Term, scale: Term, times: int) -> Term:
        parts = []
        for sign, part in _summands(total):
            product = _Product.of(part) * _Product(Fraction(sign), {})
            for _ in range(times):
                own = [x for x in (scale, *scales) if product.powers.get(x, 0) > 0] or [scale]
                ratio = {} if own[0] is scale else {make("div", own[0], scale): 1}
                product *= _Product(Fraction(1), {own[0]: -1, **ratio})
            parts.append(product.signed(make))
        return _joined(parts, make)

    for scale, times in dict.fromkeys(
        (x, k) for x, n in powers if x in scales and n > 0 for k in (1, n)
    ):
        sums = [x for n, x in above.factors(make) if n > 0 and x.op in ("add", "sub")]
        top = over(term.args[0], scale, times)
        if len(sums) >= times:  # each of the numerator's sums takes one division
            product = above
            for x in sums[:times]:
                product *= _Product(Fraction(1), {x: -1}) * _Product.of(over(x, scale, 1))
            top = _sum([product.signed(make)], make)
        yield make("div", top, over(below, scale, times))
