"""An axis for numbers of any size and sign, which gives its room to where something happens.

Decades near 1 are evenly spaced and distant ones are squeezed, so that 1e-300 and 11 can share a
plot. Zero has a place of its own. The surroundings of each focus are then stretched.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from stablab.formats import Array

_EVEN_DECADES = 6
_FOCUSED_SHARE, _FOCUS_WIDTH = 0.65, 0.09  # of the axis; and half a decade, near 1
_QUIET_RATIO = 0.2  # the most room that quiet sizes get, beside that of all the others
_GRID = np.linspace(0, 1, 4097)
# Decades in order of preference: a later one gets a tick only where there is room.
_DECADES = sorted(
    range(-323, 309), key=lambda n: (n != 0, abs(n) > 4, n % 10 > 0, n % 2, n % 100 > 0, abs(n))
)


def _squeezed(size: ArrayLike) -> Array:
    return np.arcsinh(np.log10(size) / _EVEN_DECADES)


class Scale:
    """Maps `values`, and whatever lies between them, onto 0 to 1.

    Each focus is a value and a weight, by which they share most of the axis. Nothing happens at
    sizes below `quiet`, so they get less of the rest.
    """

    def __init__(
        self, values: Iterable[float], foci: Iterable[tuple[float, float]] = (), quiet: float = 0
    ) -> None:
        self.values = np.array([*values] or [1.0], float)
        sizes = np.abs(self.values[self.values != 0])
        self.smallest = sizes.min() if sizes.size else 1.0
        span = float(_squeezed(sizes.max()) - _squeezed(self.smallest)) if sizes.size else 0
        self._gap = max(span, 0.05) * 0.12
        low, high = self._raw(self.values.min()), self._raw(self.values.max())
        self._low = float(low if high > low else low - 0.5)
        self._span = float(high - low) or 1.0
        focused, width = np.zeros(len(_GRID)), max(_FOCUS_WIDTH / self._span, 2 * _GRID[1])
        for value, weight in foci:
            bump = np.exp(-(((_GRID - self._even(value).clip(0, 1)) / width) ** 2) / 2)
            focused += weight * bump / bump.sum()
        is_quiet = (self._even(-quiet) < _GRID) & (self._even(quiet) > _GRID)
        thinned = _QUIET_RATIO * max((~is_quiet).sum(), 1) / max(is_quiet.sum(), 1)
        rest = np.where(is_quiet, min(thinned, 1), 1)
        density = (1 - _FOCUSED_SHARE) * rest / rest.sum()
        density += _FOCUSED_SHARE * focused / (focused.sum() or 1)
        self._places = np.append(0, np.cumsum(density[1:])) / density[1:].sum()

    def _raw(self, x: ArrayLike) -> Array:
        distance = _squeezed(np.maximum(np.abs(x), self.smallest)) - _squeezed(self.smallest)
        return np.sign(x) * (distance + self._gap)

    def _even(self, x: ArrayLike) -> Array:
        return np.asarray((self._raw(x) - self._low) / self._span)

    def __call__(self, x: ArrayLike) -> Array:
        even = self._even(x)
        return np.interp(even, _GRID, self._places) + even - even.clip(0, 1)

    def covers(self, x: ArrayLike) -> Array:
        has_zero = self.values.min() <= 0 <= self.values.max()
        is_inside = (np.abs(x) >= self.smallest * 0.8) & (np.abs(self(x) - 0.5) <= 0.52)
        return np.where(np.equal(x, 0), has_zero, is_inside)

    def ticks(self, spacing: float, letter: float = 0) -> tuple[list[float], list[str]]:
        """Places and their labels, at least `spacing` apart if each letter is this wide."""
        wanted = distinct = np.unique(self.values)
        if len(distinct) > 5:
            decades = np.outer(10.0 ** np.array(_DECADES), [1, -1]).ravel()
            between = [factor * decades[np.abs(decades) < 1e307] for factor in (5, 2) if letter]
            wanted = np.concatenate([[0], decades, *between])
            wanted = wanted[self.covers(wanted)]
        if len(wanted) < 3:
            ends = distinct[0], distinct[-1], distinct[len(distinct) // 2]
            wanted = np.append(wanted, [float(f"{x:.2g}") if abs(x) < 1e308 else x for x in ends])
        chosen: list[tuple[float, str]] = []
        for x, place in zip(wanted.tolist(), self(wanted).tolist(), strict=True):
            if all(abs(place - other) >= spacing for other, _ in chosen):
                words = label(x)
                gaps = (abs(place - at) - letter * len(words + other) / 2 for at, other in chosen)
                if all(gap >= spacing for gap in gaps):
                    chosen.append((place, words))
        return [place for place, _ in chosen], [words for _, words in chosen]


def label(x: float) -> str:
    """A number as a tick shows it."""
    if x == 0 or 0.01 <= abs(x) < 1e4:
        return f"{x:.4g}".replace("-", "−")
    mantissa, _, exponent = f"{x:.1e}".partition("e")
    return f"{float(mantissa):g}e{int(exponent)}".replace("-", "−")
