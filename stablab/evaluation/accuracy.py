"""How accurate whole arrays are on typical inputs, in the figures that kernel authors use.

relative error  ‖e‖₂ / ‖y‖₂, for the errors e and the exact values y of all typical inputs
bias            the mean of e, over the root mean square of y
atol            the least with which |e| ≤ atol + rtol·|y| throughout, for rtol = 2·eps
"""

import math
from dataclasses import dataclass

import numpy as np

from stablab.evaluation.evaluator import Evaluation, Key
from stablab.evaluation.patches import mapped_axes
from stablab.evaluation.verdict import Comparison
from stablab.formats import Array, Format, Shape
from stablab.truth.exact import KNOWN

_MAP_CELLS = 64, 64  # the most, down and across
_FEWEST_MAPPED = 256  # elements


def rtol_of(fmt: Format) -> float:
    """Enough for two results that are each rounded to the format, twice over."""
    return 2 * fmt.eps


@dataclass(frozen=True)
class ErrorGrid:
    """The errors in each cell of a grid over an array's two longest axes."""

    shape: Shape
    cell: tuple[int, int]
    norms: Array
    counts: Array

    def __add__(self, other: "ErrorGrid") -> "ErrorGrid":
        norms = np.hypot(self.norms, other.norms)
        return ErrorGrid(self.shape, self.cell, norms, self.counts + other.counts)


@dataclass(frozen=True)
class Accuracy:
    """The errors of some typical inputs. Those of several batches can be added."""

    points: int = 0
    count: int = 0  # of the elements that were judged
    error: float = 0.0  # these two are 2-norms; NaN and inf count as infinite errors
    truth: float = 0.0
    total: float = 0.0  # of the errors, with their signs
    atol: float = 0.0  # against the truth, and against the first target too
    map: ErrorGrid | None = None

    def __add__(self, other: "Accuracy") -> "Accuracy":
        return Accuracy(
            self.points + other.points,
            self.count + other.count,
            math.hypot(self.error, other.error),
            math.hypot(self.truth, other.truth),
            self.total + other.total,
            max(self.atol, other.atol),
            self.map + other.map if self.map and other.map else self.map or other.map,
        )

    @property
    def size(self) -> float:
        """The root mean square of the exact values."""
        return self.truth / math.sqrt(max(self.count, 1))

    @property
    def relative_error(self) -> float | None:
        return self.error / self.truth if 0 < self.truth < math.inf else None

    @property
    def bias(self) -> float | None:
        if self.relative_error is None or not math.isfinite(self.error + self.total):
            return None
        return self.total / self.count / self.size


def norms(x: Array) -> Array:
    """The 2-norm of each row, whatever its squares would do."""
    if x.shape[1] == 1:
        return np.abs(x[:, 0])
    with np.errstate(all="ignore"):
        found = np.sqrt(np.vecdot(x, x))
        if len(odd := np.flatnonzero(~((found > 1e-140) & (found < np.inf)))):
            found[odd] = np.hypot.reduce(x[odd], axis=1)
    return found


def errors(c: Comparison) -> tuple[Array, Array, Array]:
    """The signed errors and the exact values, both 0 where an element does not count; and where."""
    counts = c.judged & (c.exact.state == KNOWN)
    if c.exact.unlisted is not None:
        counts &= ~c.exact.unlisted
    with np.errstate(all="ignore"):
        error, exact = c.computed - c.exact.near, c.exact.near
        if c.fmt.precision > 24:
            error -= c.exact.offset * c.fmt.ulp(exact)
    if not counts.all():
        error, exact = np.where(counts, error, 0), np.where(counts, exact, 0)
    error[np.isnan(error)] = np.inf
    return error, exact, counts


def measure(evaluation: Evaluation, key: Key) -> Accuracy:
    """The accuracy of one row, at the evaluation's typical points."""
    if (c := evaluation.typical(key)) is None:
        return Accuracy()
    (place, quantity), (error, exact, counts) = key, errors(c)
    with np.errstate(all="ignore"):
        excess = np.abs(error) - rtol_of(c.fmt) * np.abs(exact)
        if place and (0, quantity) in evaluation.verdicts:
            result = evaluation.computed[0].of(quantity.place, quantity.wrt)
            first = result[evaluation.typical_points].reshape(error.shape).astype(np.float64)
            gap = np.abs(c.computed - first) - rtol_of(c.fmt) * np.abs(first)
            np.maximum(excess, gap, out=excess, where=counts & np.isfinite(first))
        total = float(error.sum())
    shape = mapped_shape(evaluation, key)
    return Accuracy(
        len(error),
        int(np.count_nonzero(counts)),
        float(norms(error.reshape(1, -1))[0]),
        float(norms(exact.reshape(1, -1))[0]),
        total,
        float(excess.max(initial=0)),
        mapped(error, shape) if shape else None,
    )


def mapped_shape(evaluation: Evaluation, key: Key) -> Shape | None:
    """The shape of a row's array, if it gets a map."""
    reference = evaluation.evaluator.reference
    shape = reference.shape_of(key[1])
    is_mapped = math.prod(shape) >= _FEWEST_MAPPED and not reference.space.problem.shapes_are_free
    return shape if is_mapped else None


def mapped(error: Array, shape: Shape) -> ErrorGrid:
    """Cells are powers of two long, as tiles are. Shorter axes are laid on top of each other."""
    axes = mapped_axes(shape)
    sides = (1, 1, *(shape[n] for n in axes))[-2:]
    cell = tuple(
        2 ** math.ceil(math.log2(max(n / most, 1)))
        for n, most in zip(sides, _MAP_CELLS, strict=True)
    )
    last = range(-len(axes), 0)
    layers = np.moveaxis(error.reshape(-1, *shape), [n + 1 for n in axes], last).reshape(-1, *sides)
    with np.errstate(over="ignore"):
        squares = np.einsum("nij,nij->ij", layers, layers)
    counts = np.array(len(layers))
    for axis, (length, step) in enumerate(zip(sides, cell, strict=True)):
        starts = np.arange(0, length, step)
        squares = np.add.reduceat(squares, starts, axis)
        counts = np.multiply.outer(counts, np.diff(starts, append=length))
    return ErrorGrid(shape, (cell[0], cell[1]), np.sqrt(squares), counts)
