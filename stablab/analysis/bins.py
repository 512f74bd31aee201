"""Statistics in bounded memory: points merged into narrow bins along a signed logarithmic axis."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stablab.formats import Array

# How each column merges. NaN in a column that takes a least or a greatest means "none".
_MERGE = {"count": np.add, "least": np.fmin, "greatest": np.fmax}


@dataclass(frozen=True)
class Bins:
    """A column is named by its merge and what it holds, as in "greatest ulp"."""

    keys: Array  # ascending
    columns: Mapping[str, Array]

    @classmethod
    def of(cls, axis: Array, bits: int, columns: Mapping[str, Array]) -> "Bins":
        """2^bits bins to an octave, and one for zero alone."""
        values = np.asarray(axis, np.float64)
        size = (np.abs(values).view(np.int64) >> (52 - bits)) + 1
        return cls.grouped(size * np.sign(values).astype(np.int64), columns)

    @classmethod
    def grouped(cls, keys: Array, columns: Mapping[str, Array]) -> "Bins":
        if len(keys) > 2**13:  # counting beats sorting
            shifted = keys - keys.min()
            present = np.bincount(shifted) > 0
            distinct, place = (
                np.flatnonzero(present) + keys.min(),
                (np.cumsum(present) - 1)[shifted],
            )
        else:
            distinct, place = np.unique(keys, return_inverse=True)
        merged = {}
        for name, values in columns.items():
            merge = _MERGE[name.split()[0]]
            merged[name] = np.full(len(distinct), 0.0 if merge is np.add else np.nan)
            merge.at(merged[name], place, np.asarray(values, np.float64))
        return cls(distinct, merged)

    def __add__(self, other: "Bins") -> "Bins":
        columns = {k: np.concatenate([x, other.columns[k]]) for k, x in self.columns.items()}
        return self.grouped(np.concatenate([self.keys, other.keys]), columns)

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def at_most(self, count: int) -> "Bins":
        """Neighbours merged, about equally many each. Zero and the two signs stay apart."""
        if len(self.keys) <= count:
            return self
        rank = np.arange(len(self.keys)) * (count - 2) // len(self.keys)
        return self.grouped(rank + np.sign(self.keys), self.columns)
