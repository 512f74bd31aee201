"""Reach: how far an input lies from those of a real run.

typical    recorded calls and the user's own values; else ordinary draws of order 1
plausible  where a real run drifts: each argument's `Plausible` sizes, and an op's own sweeps
extreme    the rest of the range, and a row that is wholly masked

Only its source shows that an input is typical. The other two can be told from its values.
"""

import numpy as np

from stablab.evaluation.space import InputSpace
from stablab.formats import Array, Format
from stablab.hints.names import IMAGE
from stablab.inputs.cropping import constant_rows, partly_masked
from stablab.inputs.families import Domain
from stablab.truth.ladder import Batch, batch_size

TYPICAL, PLAUSIBLE, EXTREME = range(3)  # places in rows.REACHES


def reach_of(space: InputSpace, batch: Batch) -> Array:
    """Each point's reach, as far as its values show it."""
    count = batch_size(batch)
    reach = np.full(count, TYPICAL)
    for name, domain in space.drawn.items() if count else ():
        rows = batch[name].reshape(count, -1, domain.shape[-1] if domain.shape else 1)
        is_extreme = _extreme_rows(rows, domain, space.fmt).any(axis=1)
        reach = np.maximum(reach, np.where(is_extreme, EXTREME, PLAUSIBLE))
    return reach


def _extreme_rows(rows: Array, domain: Domain, fmt: Format) -> Array:
    if domain.integer:
        return constant_rows(rows) & (domain.kind == "mask")
    box, sizes = domain.plausible, np.abs(rows)
    low, high, smallest, smallest_row = (
        sorted([x, float(fmt.round(x))])
        for x in (box.low, box.high, box.smallest, box.smallest_row)
    )
    outside = (rows < low[0]) | (rows > high[1]) | (sizes < smallest[0]) & (sizes > 0)
    peaks = sizes.max(axis=-1)
    return outside.any(axis=-1) | (peaks < smallest_row[0]) & (peaks > 0)


def made_plausible(x: Array, domain: Domain) -> Array:
    """A batch of one argument, with each value moved to the nearest plausible one."""
    if domain.integer:
        return partly_masked(x) if domain.kind == "mask" and domain.shape else x
    box = domain.plausible
    peaks = np.abs(x).max(axis=-1, keepdims=True) if domain.shape else np.abs(x)
    with np.errstate(all="ignore"):
        x = np.where((peaks > 0) & (peaks < box.smallest_row), x / peaks * box.smallest_row, x)
    x = np.where(np.abs(x) < box.smallest, np.sign(x) * box.smallest, x)
    return x.clip(box.low, box.high)


def least_sizes(space: InputSpace, reach: Array) -> Array | None:
    """For each point, the size that its inputs are measured against even if they are smaller.

    An image's is its range, so rounding beside that is no more wrong in a dark one.
    """
    problem, names = space.problem, [k for k in space.wrt if k not in space.problem.weights]
    is_image = [problem.arguments[k].plausible == IMAGE.plausible for k in names]
    if names and all(is_image) and not {*names} & {*problem.study.range}:
        return np.full(reach.shape, IMAGE.plausible.high, float)
    size = _recorded_size(space)
    return np.where(reach == TYPICAL, size, 0) if size else None


def _recorded_size(space: InputSpace) -> float:
    """How large the arrays were whose elements are now evaluated one by one; else 0."""
    arrays = [x for s in space.samples for k, x in s.arrays.items() if k in space.wrt]
    sizes = [float(np.abs(x[np.isfinite(x)]).max(initial=0)) for x in arrays if not space.length]
    return min(filter(None, sizes), default=0)


def beside_recorded(space: InputSpace, point: Batch) -> str:
    """How a plausible input differs from the recorded calls, such as "3× your largest logits"."""
    differences = []  # each with how unusual it is
    for name in (k for k in space.drawn if k in space.wrt):
        own, x = [s.arrays[name] for s in space.samples if name in s.arrays], point[name][0]
        *recorded, size = (np.abs(y[np.isfinite(y)]).max(initial=0) for y in (*own, x))
        if not any(recorded):
            continue
        ratio = float(size / max(recorded))
        if ratio > 1.05:
            differences.append((ratio**3, f"{ratio:.2g}× your largest {name}"))
        elif not size:
            differences.append((1000, f"{name} = 0"))
        elif ratio < 0.1 and x.size == 1:  # one element, where recorded ones differ in size anyway
            least = min(np.abs(y[y != 0]).min(initial=np.inf) for y in own)
            if (share := float(least / size)) > 2:
                differences.append((share, f"1/{share:,.0f} of your smallest {name}"))
        elif ratio < 0.1:
            differences.append((1 / ratio, f"1/{1 / ratio:,.0f} of your largest {name}"))
        if size and x.ndim > 1 and not x.any(axis=-1).all():
            differences.append((1000, f"a zero row of {name}"))
    phrases = [words for _, words in sorted(differences, key=lambda pair: -pair[0])]
    return " and ".join(phrases[:2]) or "your recorded sizes"
