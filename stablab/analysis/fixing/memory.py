"""The truth at inputs that were judged before. A search hears the same few again and again."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from stablab.analysis.bench import Bench
from stablab.truth.exact import Exact
from stablab.truth.ladder import Batch, Goal, size_of, subset

_MOST_BYTES = 2**18  # of a batch that is remembered

_Place: TypeAlias = tuple[int, int]  # a batch that was worked out, and a point of it


class Memory:
    """Stands in for a bench's `truth`."""

    def __init__(self, bench: Bench) -> None:
        self._truth = bench.truth
        self._batches: list[list[Exact]] = []
        self._places: dict[tuple[object, ...], dict[bytes, _Place]] = defaultdict(dict)

    def __call__(self, of_gradients: bool) -> Callable[[Batch, Goal], list[Exact]]:
        return partial(self._recalled, of_gradients)

    def _recalled(self, of_gradients: bool, batch: Batch, goal: Goal) -> list[Exact]:
        count, names = size_of(batch), sorted(batch)
        if not count or goal.certify or sum(x.nbytes for x in batch.values()) > _MOST_BYTES:
            return self._truth(of_gradients)(batch, goal)
        places = self._places[of_gradients, goal, *names]
        keys = [b"".join(batch[name][n].tobytes() for name in names) for n in range(count)]
        if new := {key: n for n, key in enumerate(keys) if key not in places}:
            found = self._truth(of_gradients)(subset(batch, np.array([*new.values()])), goal)
            places.update({key: (len(self._batches), n) for n, key in enumerate(new)})
            self._batches.append(found)
        numbers, points = np.array([places[key] for key in keys]).T
        whole = [Exact.unresolved((count, *x.near.shape[1:])) for x in self._batches[numbers[0]]]
        for number in np.unique(numbers):
            for mine, part in zip(whole, self._batches[number], strict=True):
                mine[numbers == number] = part[points[numbers == number]]
        return whole
