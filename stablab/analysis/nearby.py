"""Telling a real difference between two functions from last-bit noise and luck."""

import numpy as np

from stablab.analysis.bench import Bench
from stablab.formats import Array
from stablab.truth.ladder import Batch, size_of, subset

CLEARLY = 2.0  # an error this many times its threshold is not last-bit noise

# Scaling all inputs alike changes every rounding, but keeps zeros, ties and constant rows.
NEARBY = 1 + np.array([-29.3, -19.1, -11.7, -4.3, 5.9, 13.1, 21.7, 30.7]) / 1024
# Down to a half, and up to twice. Any first few of each are evenly spread.
ABOVE = 2 ** (np.arange(1, 97) * 0.6180339887 % 1)
BELOW = 1 / ABOVE


def neighbours(bench: Bench, batch: Batch, factors: Array = NEARBY) -> dict[str, Array]:
    """As many for each point, in its order. Amid cancellation a point may be right by luck."""
    count = size_of(batch)
    copies = subset(batch, np.repeat(np.arange(count), len(factors)))
    return scaled(bench, copies, np.tile(factors, count))


def spread(count: int, most: int) -> Array:
    """Up to `most` places among `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def scaled(bench: Bench, batch: Batch, factors: Array) -> dict[str, Array]:
    """Each point times its factor, within the study's ranges. The user's own values stay."""
    study, fmt, moved = bench.setup.study, bench.fmt, dict(batch)
    for name in bench.wrt:
        if not bench.setup.is_given(name):
            x = batch[name]
            low, high = fmt.inside(*study.range.get(name, (-np.inf, np.inf))) or (0, 0)
            with np.errstate(all="ignore"):
                inside = np.clip(x * factors.reshape(-1, *(1,) * (x.ndim - 1)), low, high)
            moved[name] = np.where(np.isfinite(x), fmt.round(inside), x)
    return moved
