"""Every threshold, floor and allowance of the verdict, each with its reason.

`verdict.py` puts them together, and docs/how-it-works.md works an example by hand. In the comments,
y is an exact value, e its error, and slack what rounding the inputs and the result explains.
"""

from collections.abc import Sequence

import numpy as np

from stablab.formats import Array, Format

# A sound algorithm rounds a few times, so it may be this many slacks off and still be stable.
HARMLESS = 10

# A result is wrong only if it is this many times its noise off, which a longer sound one is not.
UNSTABLE_FACTOR = 20

# An error above this share of its scale leaves no digit right, so it is worth a warning even where
# the conditioning explains it.
NO_DIGIT_SHARE = 1 / 4

# A few inputs beyond the truth's reach say nothing of the function. More leave the row undecided.
UNRESOLVED_SHARE = 0.01

# To count as worse than something else, an error must be this many times its threshold. A smaller
# one may be due to another machine's last bits.
CLEARLY = 2.0

# An error of up to this many flush sizes may be no more than flushed steps. Which steps are flushed
# changes with any reordering, so such an error is never clearly worse.
FLUSHED_STEPS = 1024


def flush_size(fmt: Format) -> float:
    """The error of flushing one step to zero, as XLA does with subnormals outside float16.

    It counts as noise. Otherwise `log1p(x) + log1p(x/2)` would be unstable where `x/2` is flushed.
    """
    return fmt.smallest_normal if fmt.may_flush else 0.0


def flushed_result(fmt: Format, size: Array) -> Array:
    """The part of an error that is not counted, because the result itself may be flushed."""
    return flush_size(fmt) * (size < fmt.smallest_normal)


def may_be_flushed(fmt: Format, inputs: Array) -> Array:
    """The inputs that a kernel may take for zero. Trouble at one is inaccurate at worst."""
    return (inputs != 0) & (np.abs(inputs) < flush_size(fmt))


def row_size(size: Array, largest_linked: Array) -> Array:
    """The size of an element's row, beside which a sum's cancellation is no fault of the code.

    It is capped at max(1, |y|), so that a masked logit of -1e9 cannot excuse its neighbours.
    """
    return np.minimum(largest_linked, np.maximum(size, 1))


def grown_unit(unit: float, factors: Sequence[Array]) -> Array | float:
    """A gradient's usual size, where the function is proportional to arguments of these sizes.

    Larger weights scale a gradient and its rounding errors alike, which makes no code worse.
    """
    with np.errstate(over="ignore"):
        return unit * np.prod([np.clip(x, 1, 1e100) for x in factors], axis=0)


def usual_size(row: Array, unit: Array | float, largest_input: Array | float, degree: int) -> Array:
    """The size of the function's usual results. An error that is rounding beside it is not wrong.

    Without this floor, a GELU would be unstable in its tail for giving 0 instead of -1e-11. It
    shrinks with small inputs, so that a norm which underflows at 1e-30 is still unstable. But the
    results of a function of directions alone do not shrink, and its gradients grow.
    """
    size = np.fmin(largest_input, 1)
    if degree < 0:  # at zero there is no direction, and so no usual size
        size = 1 / np.where(size > 0, np.maximum(size, 1e-300), 1)
    return np.maximum(row, unit * size ** abs(degree))


def half_the_digits(fmt: Format, row: Array) -> Array:
    """The error that costs half of the format's digits. A result that keeps more is not wrong."""
    return fmt.eps**0.5 * row


def is_near_overflow(fmt: Format, exact: Array, slack: Array) -> Array:
    """Where a harmless error leaves the range, so that an infinity is excluded."""
    return fmt.max - np.abs(exact) <= HARMLESS * slack


def may_be_near_tie(gradient_is_finite: Array, values_are_stable: Array) -> Array:
    """Where a gradient is inaccurate at worst, if rounding decided a `max`, a clip or a sort.

    With the values right, the other side's gradient is as good a subgradient as the exact one.
    """
    return gradient_is_finite & values_are_stable


def is_true_pole(computed: Array, exact: Array, is_infinite: Array) -> Array:
    """Where a gradient is infinite because the slope truly is. That is inaccurate, not wrong."""
    return is_infinite & (computed == exact)


# A change between two enclosures is taken less both their radii, which may hide this many of them.
HIDDEN_RADII = 4


def may_decide(fmt: Format, radius: Array, usual: Array) -> Array:
    """Where a large graph's enclosure is wide enough to matter beside the verdict's own floor."""
    return radius > fmt.eps * usual / 100


def slight(fmt: Format, median: Array) -> Array:
    """The error that is not inaccurate in a large array, whose elements have this median size.

    Among so many, some always cancel, and to show that this explains their errors would take most
    of the time. The relative error tells of such errors instead.
    """
    return min(fmt.eps**0.5, 256 * fmt.eps) * median


def is_singular(values: Array, eps: float) -> Array:
    """Whether matrices with these singular values, falling, are singular to working precision.

    No algorithm can invert such a matrix, so one that was only drawn is outside the domain.
    """
    return values[..., -1] <= values.shape[-1] * eps * values[..., 0]


def may_be_cut_off(values: Array, cutoff: Array, eps: float) -> Array:
    """The singular values that rounding may put on either side of a pseudoinverse's cutoff."""
    return np.abs(values - cutoff) < 2 * eps * values[..., :1] + cutoff / 2


def is_lost(progress: Array, movement: Array, error: Array, size: Array) -> Array:
    """Where repeated updates make under half of the exact movement, and that matters to the state.

    An average that stalls once it has converged has made most of it.
    """
    return (progress < movement / 2) & (error > size / 20)
