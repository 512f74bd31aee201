"""Elements that are judged together, by their norm: a complex number's parts, or a matrix's."""

from dataclasses import dataclass, replace

import numpy as np

from stablab.formats import Array, Format
from stablab.graph.structure import by_group, largest_by_group
from stablab.truth.exact import BEYOND_RANGE, KNOWN, Exact


@dataclass(frozen=True)
class Grouping:
    """Flat labels, equal for the elements of an array that share a norm."""

    labels: Array
    of_matrices: bool

    @classmethod
    def of(cls, matrices: Array | None, is_complex: bool, size: int) -> "Grouping | None":
        if matrices is not None:
            return cls(matrices, True)
        return cls(np.arange(size) // 2, False) if is_complex else None

    def at(self, elements: Array) -> "Grouping":
        return replace(self, labels=self.labels[elements])

    def largest(self, sizes: Array) -> Array:
        return largest_by_group(sizes, self.labels, self.labels)

    def norms(self, truth: Exact) -> Array:
        """For each point and element, the 2-norm of its group; inf if part of that overflows."""
        flat = truth.map(lambda x: x.reshape(-1, len(self.labels)))
        sizes = np.where(flat.state == KNOWN, np.abs(flat.near), 0)
        largest = self.largest(sizes)
        shares = np.square(sizes / np.where(largest > 0, largest, 1))
        with np.errstate(over="ignore"):
            norms = largest * np.sqrt(by_group(np.add, shares, self.labels, self.labels))
        return np.where(self.largest(flat.state == BEYOND_RANGE), np.inf, norms)


def error_beside(norms: Array, exact: Exact, computed: Array, fmt: Format) -> Array:
    """The size of each error, in ulps of its group's norm."""
    with np.errstate(all="ignore"):
        error = np.abs((computed - exact.near) - exact.offset * fmt.ulp(exact.near))
        error = np.maximum(error - exact.radii, 0) / fmt.ulp(np.minimum(norms, fmt.max))
    return error if exact.unlisted is None else np.where(exact.unlisted, 0.0, error)
