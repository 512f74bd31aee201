"""The patch of an array in which the errors stand out, such as a bad tile or edge."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stablab.formats import Array, Shape

# A patch's evidence is the sum, over its elements, of log(error / limit). Noise has less than this.
_LEAST_EVIDENCE = 16
_MOST_PER_ELEMENT = 4  # so that no one element decides


def mapped_axes(shape: Sequence[int]) -> list[int]:
    """The axes that an error map shows, in order: the two longest, or the later of equals."""
    longest = sorted((n for n, length in enumerate(shape) if length > 1), key=shape.__getitem__)
    return sorted(longest[-2:])


@dataclass(frozen=True)
class Patch:
    """A rectangle of an error grid's cells."""

    down: slice
    across: slice

    def of(self, grids: Array) -> Array:
        """Its part of a grid, or of each of several."""
        return grids[..., self.down, self.across]

    def indices(self, shape: Shape, cell: tuple[int, int]) -> str:
        """Such as "index 128 to 191 on axis 2". It is empty for the whole array."""
        axes = mapped_axes(shape)[::-1]
        parts: list[str] = []
        for axis, cells, size in zip(axes, (self.across, self.down), cell[::-1], strict=False):
            first, last = cells.start * size, min(cells.stop * size, shape[axis]) - 1
            if last - first + 1 < shape[axis]:
                parts.insert(0, f"{first}{f' to {last}' * (last > first)} on axis {axis}")
        return f"index {' and '.join(parts)}" if parts else ""


def find_patch(errors: Array, limits: Array | float, counts: Array | float) -> Patch | None:
    """The rectangle with the most evidence of errors over their limits, if it has enough.

    The grids have each cell's root mean square, of `counts` elements.
    """
    with np.errstate(all="ignore"):
        excess = np.nan_to_num(np.log(errors / limits), nan=-np.inf)
    evidence = excess.clip(-_MOST_PER_ELEMENT, _MOST_PER_ELEMENT) * counts
    sums = np.pad(evidence.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
    tops, bottoms = np.triu_indices(len(sums), 1)
    bands = sums[bottoms] - sums[tops]
    gains = bands - np.minimum.accumulate(bands, axis=1)  # Kadane's maximum subarray, in each band
    band, right = np.unravel_index(gains.argmax(), gains.shape)
    if gains[band, right] < _LEAST_EVIDENCE:
        return None
    left = bands[band, :right].argmin()
    return Patch(slice(int(tops[band]), int(bottoms[band])), slice(int(left), int(right)))
