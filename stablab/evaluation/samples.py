"""Real samples that are not finite in a format.

NaN and +inf mean that something broke earlier, so they say nothing about the function: such
inputs are excluded. -inf is how logits are masked, so it stays.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from stablab.formats import Array, Format


def _in_any(masks: Iterator[Array], count: int) -> Array:
    found = np.zeros(count, bool)
    for mask in masks:
        found |= mask.reshape(count, -1).any(axis=1)
    return found


def without_broken(
    data: Mapping[str, Array], floats: Collection[str], fmt: Format
) -> dict[str, Array]:
    """A broken sample becomes all NaN, where there is no truth to judge by."""
    count = len(next(iter(data.values())))
    names = [name for name in data if name in floats]
    broken = _in_any((~(fmt.round(data[name]) < np.inf) for name in names), count)
    blanked = {name: np.where(broken, np.nan, data[name].T).T for name in names}
    return {**data, **blanked}


def notes(data: Mapping[str, Array], floats: Collection[str], formats: list[Format]) -> list[str]:
    if not (arrays := [x for name, x in data.items() if name in floats]):
        return []
    count = len(arrays[0])
    kinds = {
        "NaN or +inf, and such inputs are excluded": (~(x < np.inf) for x in arrays),
        "-inf, which is kept as a mask": (x == -np.inf for x in arrays),
    }
    found = {what: _in_any(masks, count).sum() for what, masks in kinds.items()}
    for fmt in formats:
        what = f"a number that overflows {fmt.name}: there, +inf is excluded and -inf is a mask"
        lost = (np.isfinite(x) & (np.abs(x) >= fmt.max + fmt.ulp(fmt.max) / 2) for x in arrays)
        with np.errstate(over="ignore"):
            found[what] = _in_any(lost, count).sum()
    return [
        f"{n:,} of {count:,} rows of the data {'has' if n == 1 else 'have'} {what}"
        for what, n in found.items()
        if n
    ]
