"""Truncated power series on balls, and the constants that they need."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from stablab.truth.double_double.balls import ball, unscaled
from stablab.truth.double_double.error_free import FIXED, U, horner, two_product, two_sum
from stablab.truth.rung import Parts


def pair_of(value: Fraction) -> tuple[float, float]:
    head = float(value)
    return head, float(value - Fraction(head))


def constant(value: Fraction) -> Parts:
    """For a value that is right to far more than 106 bits."""
    hi, lo = (np.array([x]) for x in pair_of(value))
    return ball(hi, lo, np.abs(hi) * (2 * U * U))


def fixed_pi(bits: int = FIXED) -> int:
    """π·2^bits, to within 2, by Machin's formula."""

    def arccot(n: int) -> int:
        power, total, k = (1 << bits + 20) // n, 0, 1
        while power:
            total += power // k if k % 4 == 1 else -(power // k)
            power, k = power // (n * n), k + 2
        return total

    return 16 * arccot(5) - 4 * arccot(239) >> 20


PI = Fraction(fixed_pi(), 1 << FIXED)


class Series(NamedTuple):
    """Coefficients, constant term first. Only the first few have tails.

    With n coefficients, the terms left out come to at most `remainder`·|x|^n.
    """

    heads: Sequence[Any]
    tails: Sequence[Any]
    remainder: float

    @classmethod
    def enveloping(cls, coefficients: Iterable[Fraction], tails: int) -> "Series":
        """A series whose error is at most its first omitted term, which is the last given."""
        *kept, omitted = map(pair_of, coefficients)
        return cls([x[0] for x in kept], [x[1] for x in kept[:tails]], abs(omitted[0]))

    def at(self, x: Parts) -> Parts:
        """By Horner's rule, with a running bound on its error. For |x| up to about 1."""
        hi, lo, radius = unscaled(x)
        size, count, precise = np.abs(hi), len(self.heads), len(self.tails)
        sizes = [np.abs(head) for head in self.heads]
        # Each plain step rounds twice and leaves out `lo`; each coefficient was rounded once.
        head, tail = horner(self.heads[precise:], hi), 0.0 * hi
        error = horner(sizes[precise:], size) * (3 * (count - precise) * U)
        for n in reversed(range(precise)):
            product, small = two_product(head, hi)
            small += head * lo + tail * hi
            head, tail = two_sum(product, self.heads[n])
            head, tail = two_sum(head, tail + (small + self.tails[n]))
            # The product loses 8u², and the sum 7u² of it and 4u² of the coefficient.
            inexact = (size != 0) | (self.tails[n] != 0)
            error = error * size + (np.abs(product) + sizes[n] * inexact) * (16 * U * U)
        reach = size + radius
        slope = horner([n * c for n, c in enumerate(sizes)][1:], reach)
        # The floor keeps the power from underflowing; the factor covers this bound's roundings.
        truncation = self.remainder * np.maximum(reach, 2.0**-24) ** (count - 1) * reach
        return ball(head, tail, (error + slope * radius + truncation) * (1 + 2.0**-30))
