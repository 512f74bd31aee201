"""An axis for numbers of any size and sign.

Decades near 1 are evenly spaced and distant ones are squeezed, so that 1e-300 and 11 can share a
plot. Zero has a place of its own.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from stablab.formats import Array

_EVEN_DECADES = 6
# Ticks in order of preference: a later one is used only where there is room.
_DECADES: tuple[int, ...] = (0, 2, 4, 1, -2, -4, 3, -1, -3, 8, -8, 16, -16, 6, -6, 40, -40)
_DECADES += (12, -12, 24, -24, 100, -100, 300, -300, 5, -5, 7, -7)


def _squeezed(size: ArrayLike) -> Array:
    return np.arcsinh(np.log10(size) / _EVEN_DECADES)


class Scale:
    """Maps `values`, and whatever lies between them, onto 0 to 1."""

    def __init__(self, values: Iterable[float]) -> None:
        self.values = np.array([*values] or [1.0], float)
        sizes = np.abs(self.values[self.values != 0])
        self.smallest = sizes.min() if sizes.size else 1.0
        span = float(_squeezed(sizes.max()) - _squeezed(self.smallest)) if sizes.size else 0
        self._gap = max(span, 0.05) * 0.12
        low, high = self._raw(self.values.min()), self._raw(self.values.max())
        self._low = float(low if high > low else low - 0.5)
        self._span = float(high - low) or 1.0

    def _raw(self, x: ArrayLike) -> Array:
        distance = _squeezed(np.maximum(np.abs(x), self.smallest)) - _squeezed(self.smallest)
        return np.sign(x) * (distance + self._gap)

    def __call__(self, x: ArrayLike) -> Array:
        return (self._raw(x) - self._low) / self._span

    def covers(self, x: float) -> bool:
        if x == 0:
            return bool(self.values.min() <= 0 <= self.values.max())
        return abs(x) >= self.smallest * 0.8 and -0.02 <= float(self(x)) <= 1.02

    def ticks(self, spacing: float, letter: float = 0) -> tuple[list[float], list[str]]:
        """Places and their labels, at least `spacing` apart if each letter is this wide."""
        distinct = np.unique(self.values)
        decades = [0.0, *(sign * 10.0**n for n in _DECADES for sign in (1, -1))]
        inside = [x for x in decades if self.covers(x)]
        wanted = list(distinct) if len(distinct) <= 5 else inside
        if len(wanted) < 3:
            wanted += [float(f"{x:.2g}") for x in (distinct[0], distinct[-1], np.median(distinct))]
        chosen: list[float] = []
        for x in wanted:
            gaps = (
                abs(self(x) - self(other)) - letter * len(_label(x) + _label(other)) / 2
                for other in chosen
            )
            if all(gap >= spacing for gap in gaps):
                chosen.append(x)
        return [float(self(x)) for x in chosen], [_label(x) for x in chosen]


def _label(x: float) -> str:
    if x == 0 or 0.01 <= abs(x) < 1e4:
        return f"{x:.4g}".replace("-", "−")
    mantissa, _, exponent = f"{x:.1e}".partition("e")
    return f"{float(mantissa):g}e{int(exponent)}".replace("-", "−")
