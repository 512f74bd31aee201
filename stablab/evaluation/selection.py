"""Which elements of a large array are graded: those that could be its worst."""

from collections.abc import Iterator, Sequence

import numpy as np

from stablab.formats import Array, Format, spread
from stablab.truth.exact import KNOWN, UNRESOLVED, Exact

_ALL_GRADED = 1024  # elements
_BY_EACH_MEASURE, _ANYWHERE = 16, 16
_STRETCH = 512


def graded_elements(truth: Exact, results: Sequence[Array], fmt: Format) -> Array | None:
    """Flat places, the same for every point and target; None where all elements are graded."""
    size = truth.near[0].size
    if truth.radius is None or size <= _ALL_GRADED:
        return None
    chosen = [spread(size, _ANYWHERE)]
    for point in range(len(truth.near)):
        for result in results:
            for measure in _measures(truth[point], result[point], fmt):
                flat = measure.ravel()
                if flat.dtype == bool:
                    chosen.append(np.flatnonzero(flat)[:_BY_EACH_MEASURE])
                else:
                    chosen.append(_largest(flat, _BY_EACH_MEASURE))
    return np.unique(np.concatenate(chosen))


def _largest(values: Array, count: int) -> Array:
    """The places of the largest values. Only the stretches with the largest peaks hold them."""
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), _STRETCH))
    places = (np.argsort(peaks)[-count:, None] * _STRETCH + np.arange(_STRETCH)).ravel()
    places = places[places < len(values)]
    return places[np.argsort(values[places])[-count:]]


def _measures(exact: Exact, result: Array, fmt: Format) -> Iterator[Array]:
    """The ways in which an element can be the worst."""
    computed = result.astype(np.float64).reshape(exact.near.shape)
    known, finite = exact.state == KNOWN, np.isfinite(computed)
    with np.errstate(all="ignore"):
        error, size = np.abs(computed - exact.near), np.abs(exact.near)
        if not (known.all() and finite.all()):
            yield known & np.isnan(computed)
            yield known & np.isinf(computed)
            yield exact.state == UNRESOLVED
            for state in np.unique(exact.state[~finite & ~known]):
                yield (exact.state == state) & ~finite
            error, size = (np.where(known & finite, x, 0) for x in (error, size))
        yield (error - exact.radii) / fmt.ulp(size + exact.radii)
        yield (error := error + exact.radii)
        # As the verdict has it: beside the element or 1, and beside its row if that is smaller.
        yield (error := error / np.maximum(size, 1))
        yield error / size.max(axis=-1, keepdims=True).clip(fmt.smallest_normal, 1)
