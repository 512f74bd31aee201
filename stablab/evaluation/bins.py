"""Statistics in bounded memory: points merged into narrow bins along a signed logarithmic axis."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stablab.formats import Array

# How each column merges. NaN in a column that takes a least or a greatest means "none".
_MERGE = {"count": np.add, "least": np.fmin, "greatest": np.fmax}


def _merge(name: str) -> np.ufunc:
    return _MERGE[name.partition(" ")[0]]


def _empty(name: str, size: int) -> Array:
    return np.full(size, 0.0 if _merge(name) is np.add else np.nan)


@dataclass(frozen=True)
class Bins:
    """Columns of statistics by bin, each named by its merge and content, as in "greatest ulp"."""

    keys: Array  # ascending
    columns: Mapping[str, Array]

    @classmethod
    def of(cls, axis: Array, bits: int, columns: Mapping[str, Array | None]) -> "Bins":
        """Bin points, 2^bits bins to an octave and one for zero. A column of None counts them."""
        values = np.asarray(axis, np.float64)
        keys = np.abs(values).view(np.int64)
        keys >>= 52 - bits
        keys += 1
        if not values.min(initial=1) > 0:
            keys *= np.sign(values).astype(np.int64)
        return cls.grouped(keys, columns)

    @classmethod
    def grouped(cls, keys: Array, columns: Mapping[str, Array | None]) -> "Bins":
        if not len(keys):
            return cls(keys, dict.fromkeys(columns, np.zeros(0)))
        if (keys[1:] >= keys[:-1]).all():
            return cls._of_runs(keys, columns)
        if len(keys) > 2**13:  # counting beats sorting
            least = keys.min()
            place, size = keys - least, keys.max() - least + 1
            counts = np.bincount(place)
            present: Array | slice = np.flatnonzero(counts > 0)
            distinct = present + least
        else:
            distinct, place, counts = np.unique(keys, return_inverse=True, return_counts=True)
            present, size = slice(None), len(distinct)
        merged = {}
        for name, values in columns.items():
            if values is None:
                merged[name] = counts[present].astype(np.float64)
            else:
                column = _empty(name, size)
                _merge(name).at(column, place, np.asarray(values, np.float64))
                merged[name] = column[present]
        return cls(distinct, merged)

    @classmethod
    def _of_runs(cls, keys: Array, columns: Mapping[str, Array | None]) -> "Bins":
        """Group keys that already ascend, which is several times faster."""
        starts = np.append(0, np.flatnonzero(keys[1:] != keys[:-1]) + 1)
        merged = {
            name: np.diff(starts, append=len(keys)).astype(np.float64)
            if values is None
            else _merge(name).reduceat(values, starts, dtype=np.float64)
            for name, values in columns.items()
        }
        return cls(keys[starts], merged)

    def __add__(self, other: "Bins") -> "Bins":
        """The merged bins. Either side may lack some of the other's columns."""
        keys = np.sort(np.concatenate([self.keys, other.keys]))
        keys = keys[np.diff(keys, prepend=keys[:1] - 1) > 0]
        columns: dict[str, Array] = {}
        for part in (self, other):
            places = np.searchsorted(keys, part.keys)
            for name, values in part.columns.items():
                if len(values) < len(keys):
                    spread = _empty(name, len(keys))
                    spread[places], values = values, spread
                columns[name] = _merge(name)(columns[name], values) if name in columns else values
        return Bins(keys, columns)

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def ranks(self, count: int, weights: Array | None = None) -> Array:
        """Keys that merge neighbours into at most `count` bins, of about equal weight.

        Zero and the two signs stay apart.
        """
        if len(self.keys) <= count:
            return np.arange(len(self.keys))
        weights = np.ones(len(self.keys)) if weights is None else weights
        before = (np.cumsum(weights) - weights) * (count - 2) // weights.sum()
        return before.astype(np.int64) + np.sign(self.keys) + 1
