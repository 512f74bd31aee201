"""The verdict: is an error more than rounding the inputs could explain?

For an element with truth y, error e and the format's eps:

    S      the sum over inputs of the change in y when that input moves by one ulp
    slack  ulp(y) + S
    row    the largest |y| among elements that share inputs with it, capped at max(1, |y|)
    unit   the quantity's largest |y| on fixed inputs of order 1, capped at 1; for a gradient,
           times max(1, max|w|) for each other argument w to which the function is proportional
    usual  row; but at least unit·min(1, max|x|)^degree
    degree 1 for a value and 0 for a gradient; one less if the function ignores its inputs' scale
    scale  usual; but row for a value in a row of several numbers
    flush  the smallest normal, in a format whose subnormals kernels may flush; else 0

    unstable     NaN or inf; or e > 20·(slack + eps·usual + flush) and e > √eps·row
    inaccurate   e > 10·slack; or e > scale/4 and e > 10·ulp(y)

A complex number, and a result of linear algebra, is judged by its norm. Each of its elements has
that norm in place of |y|, and the largest S among them. For linear algebra, an error that S
explains is stable however large it is, as LAPACK's are.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from stablab.evaluation import allowances
from stablab.evaluation.norms import Grouping, error_beside
from stablab.evaluation.reference import Layout, Unit
from stablab.formats import Array, Format, spread
from stablab.graph.structure import largest_by_group
from stablab.truth.exact import BEYOND_RANGE, INFINITE, KNOWN, UNRESOLVED, Exact

STABLE, INACCURATE, UNDECIDED, UNSTABLE = range(4)  # places in result.VERDICTS
_FOR_THE_MEDIAN = 4001  # elements


def in_ulps_of(fmt: Format, truth: Exact, own: Format) -> Exact:
    """A truth that was enclosed for the format `own`, as if it had been for a narrower one."""
    if fmt == own:
        return truth
    beyond = (truth.state == KNOWN) & np.isinf(fmt.round(truth.near))
    return replace(
        truth,
        offset=truth.offset * (own.ulp(truth.near) / fmt.ulp(truth.near)),
        state=np.where(beyond, BEYOND_RANGE, truth.state),
    )


class Comparison:
    """Computed against exact values, as (points, elements). No sensitivity is needed yet.

    For a gradient, `values` holds the state of the values that each element's gradient is of.
    At the points in `crashed`, a programming error was raised, which fails whatever the truth is.
    `precision` is the format that judges it, if that is narrower than the inputs' own.
    Elements that are judged by a norm have it in `norms`, and their errors are in its ulps.
    """

    def __init__(
        self,
        computed: Array,
        truth: Exact,
        fmt: Format,
        values: Array | None = None,
        crashed: Sequence[int] = (),
        precision: Format | None = None,
        norms: Array | None = None,
    ) -> None:
        self.norms = norms
        self.fmt, self.is_gradient = precision or fmt, values is not None
        self.computed = computed.reshape(len(computed), -1).astype(np.float64, copy=False)
        exact = truth.map(lambda x: x.reshape(self.computed.shape)).closest(self.computed, fmt)
        self.exact = in_ulps_of(self.fmt, exact, fmt)
        state, finite = self.exact.state, np.isfinite(self.computed)
        self.judged, self.unresolved = state == KNOWN, state == UNRESOLVED
        self.singular = np.zeros(state.shape, bool)  # infinite, as the slope truly is
        if values is not None:
            has_value = values == KNOWN
            self.singular = has_value & allowances.is_true_pole(
                self.computed, self.exact.near, state == INFINITE
            )
            # A NaN poisons training even where no derivative exists.
            poisoned = ~finite & ~self.unresolved & (state != BEYOND_RANGE)
            self.judged = has_value & (self.judged | poisoned)
            self.unresolved = has_value & self.unresolved | (values == UNRESOLVED)
        if norms is not None:  # an overflow spoils all that shares its norm
            in_range = norms <= self.fmt.max
            self.judged, self.unresolved = self.judged & in_range, self.unresolved & in_range
        self.crashed = np.array(crashed, np.intp)
        self.judged[self.crashed], self.unresolved[self.crashed] = True, False
        if norms is None:
            self.ulps = np.abs(self.exact.error(self.computed, self.fmt))
        else:
            self.ulps = error_beside(norms, self.exact, self.computed, self.fmt)
        if not (finite.all() and self.judged.all()):
            self.ulps = np.where(self.judged, np.where(finite, self.ulps, np.inf), np.nan)

    def at(self, points: Array | slice) -> "Comparison":
        """The comparison of some points, without its `crashed`."""
        some = copy(self)
        for name in ("computed", "exact", "judged", "unresolved", "singular", "ulps"):
            setattr(some, name, getattr(self, name)[points])
        some.norms = None if self.norms is None else self.norms[points]
        return some

    def exclude(self, points: Array, elements: Array) -> None:
        self.judged[points] &= ~elements
        self.ulps[points] = np.where(elements, np.nan, self.ulps[points])


@dataclass
class Grades:
    """Each element's margins: its error over the threshold of each verdict."""

    unstable_margin: Array
    inaccurate_margin: Array
    ratio: Array  # error over slack
    ill_conditioned: Array
    near_overflow: Array  # an inf that the slack explains, which is excluded
    too_wide: Array  # a large graph's enclosure leaves it open whether this is unstable

    @property
    def levels(self) -> Array:
        milder = np.where(self.inaccurate_margin > 1, INACCURATE, STABLE)
        return np.where(self.unstable_margin > 1, UNSTABLE, milder)


def _least_size(exact: Exact) -> Array:
    """The least |y| of each element, and 0 where it has no value."""
    size = np.where(exact.state == KNOWN, np.abs(exact.near), 0)
    return size if exact.radius is None else np.maximum(size - exact.radius, 0)


class Suspects:
    """The points of a comparison with an error of over 10 ulps, which alone can fail.

    `least_size` has, for each point, the size of the recorded array that it is an element of.
    Of the columns of `inputs`, `own` marks a gradient's argument, and `factors` each of the unit's.
    If only some elements of an array are compared, `whole` has the truth of them all, and the
    places of those.
    """

    def __init__(
        self,
        comparison: Comparison,
        layout: Layout,
        inputs: Array,
        unit: Unit,
        own: Array,
        factors: Sequence[Array],
        least_size: Array | None,
        whole: tuple[Exact, Array] | None = None,
        grouping: Grouping | None = None,
    ) -> None:
        self.grouping = grouping
        self.of_matrices = bool(grouping and grouping.of_matrices)
        self.fmt = fmt = comparison.fmt
        is_suspect, radius = comparison.ulps > allowances.HARMLESS, comparison.exact.radius
        if radius is not None:
            is_suspect |= comparison.judged & (radius > fmt.ulp(comparison.exact.near))
        self.points = points = np.flatnonzero(is_suspect.any(axis=1))
        self.radius = None if radius is None else (radius * comparison.judged)[points]
        self.computed, self.singular = comparison.computed[points], comparison.singular[points]
        known = comparison.exact.state[points] == KNOWN
        self.exact = np.where(known, comparison.exact.near[points], 0)
        norms = None if comparison.norms is None else comparison.norms[points].clip(0, fmt.max)
        self.ulp = fmt.ulp(self.exact if norms is None else norms)
        size, inputs = _least_size(comparison.exact[points]), np.abs(inputs[points])
        with np.errstate(over="ignore"):
            self.error = np.fmax(comparison.ulps[points], 0) * self.ulp
            # Beside a float64 zero, a small error is more ulps than a float can count.
            uncounted = np.isinf(self.error) & np.isfinite(self.computed)
            self.error = np.where(uncounted, np.abs(self.computed - self.exact), self.error)
        self.nonfinite = comparison.judged[points] & ~np.isfinite(self.computed)
        self.overflowed = (
            self.nonfinite & known & (self.computed == np.copysign(np.inf, self.exact))
        )
        self.error = np.maximum(self.error - allowances.flushed_result(fmt, size), 0)
        subnormal = allowances.may_be_flushed(fmt, inputs)
        labels = layout.elements[whole[1]] if whole else layout.elements
        self.excused = largest_by_group(subnormal, layout.inputs, labels) > 0
        self.excused = self.excused & ~np.isin(points, comparison.crashed)[:, None]

        sizes = _least_size(whole[0][points]) if whole else size
        self.row = allowances.row_size(size, largest_by_group(sizes, layout.elements, labels))
        if norms is not None:
            self.row = np.maximum(self.row, norms)
        self.size = np.abs(self.exact) if norms is None else norms
        self.is_slight: Array | None = None
        if whole:
            median = np.median(sizes[:, spread(sizes.shape[1], _FOR_THE_MEDIAN)], axis=1)
            self.is_slight = ~self.nonfinite & (
                self.error <= allowances.slight(fmt, median[:, None])
            )

        def largest_input(columns: Array | bool) -> Array:
            return largest_by_group(np.where(columns, inputs, 0), layout.inputs, labels)

        size_of_inputs: Array | float = 1.0
        if unit.degree:
            size_of_inputs = largest_input(own if unit.degree < 0 else True)
        if least_size is not None:
            size_of_inputs = np.maximum(size_of_inputs, least_size[points, None])
        grown = allowances.grown_unit(unit.size, [*map(largest_input, factors)])
        self.usual = allowances.usual_size(self.row, grown, size_of_inputs, unit.degree)
        if comparison.is_gradient:
            self.scale = self.usual
        else:
            members = np.bincount(layout.elements + 1)[labels + 1]
            self.scale = np.where(members == 1, self.usual, self.row)

    def beside_largest(self, sensitivity: Array) -> Array:
        """Each error over its noise, if it had the largest sensitivity of its point's elements."""
        largest = sensitivity[self.points].max(axis=1, keepdims=True, initial=0)
        with np.errstate(all="ignore"):
            share = self.error / (self.ulp + self.fmt.eps * self.usual + largest)
        return np.where(self.nonfinite, np.inf, np.nan_to_num(share))

    def excuse(self, points: Array) -> None:
        """Make these points of the batch inaccurate at worst."""
        self.excused = self.excused | np.isin(self.points, points)[:, None]

    def grade(self, sensitivity: Array) -> Grades:
        """Grade each element. On a lower bound of the sensitivity, only a pass is final."""
        fmt, error = self.fmt, self.error
        with np.errstate(all="ignore"):
            own = sensitivity[self.points]
            slack = self.ulp + (self.grouping.largest(own) if self.grouping else own)
            too_wide = np.zeros(error.shape, bool)
            if self.radius is not None:
                most = np.abs(self.computed - self.exact) + self.radius
                too_wide = self._unstable_margin(most, slack) > 1
                too_wide &= allowances.may_decide(fmt, self.radius, self.usual) & ~self.nonfinite
                slack = slack + allowances.HIDDEN_RADII * self.radius
            ratio = error / slack
            unstable = self._unstable_margin(error, slack)
            none_right = np.fmin(
                error / self.scale / allowances.NO_DIGIT_SHARE,
                error / (allowances.HARMLESS * self.ulp),
            )
            inaccurate = np.fmax(ratio / allowances.HARMLESS, 0 if self.of_matrices else none_right)
            near_overflow = self.overflowed & allowances.is_near_overflow(fmt, self.exact, slack)
            large = (error > 100 * self.ulp) | (
                error > np.maximum(self.size / 10, allowances.HARMLESS * self.ulp)
            )
        lost = np.where(near_overflow, 0, np.inf)
        unstable, inaccurate, ratio = (
            np.where(self.nonfinite, lost, np.fmax(x, 0).clip(0, 1e308))
            for x in (unstable, inaccurate, ratio)
        )
        ill_conditioned = large & ~self.nonfinite & (ratio <= allowances.HARMLESS)
        unstable = np.where(self.excused | self.singular, 0, unstable)
        if self.is_slight is not None:
            passes = self.is_slight & (unstable <= 1)
            inaccurate, ratio = np.where(passes, 0, inaccurate), np.where(passes, 0, ratio)
            ill_conditioned &= ~passes
        too_wide &= (unstable <= 1) & ~self.excused
        return Grades(unstable, inaccurate, ratio, ill_conditioned, near_overflow, too_wide)

    def _unstable_margin(self, error: Array, slack: Array) -> Array:
        noise = slack + self.fmt.eps * self.usual + allowances.flush_size(self.fmt)
        return np.fmin(
            error / allowances.UNSTABLE_FACTOR / noise,
            error / allowances.half_the_digits(self.fmt, self.row),
        )

    def could_be_ruled_out(self, grades: Grades) -> Array:
        """The elements whose failure a larger sensitivity might explain."""
        return (grades.ratio > allowances.HARMLESS) & (~self.nonfinite | self.overflowed)
