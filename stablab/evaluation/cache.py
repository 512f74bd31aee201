"""A cache of exact values, for witnesses and for the few inputs that a search comes back to."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from stablab.truth.exact import Exact
from stablab.truth.ladder import Batch, Goal, batch_size, subset
from stablab.truth.program import cotangent_name

Truth: TypeAlias = Callable[[Batch, Goal, bool], list[Exact]]  # True asks for the gradients
_Place: TypeAlias = tuple[int, int]  # a batch that was computed, and a point of it
_MOST_BYTES = 2**18  # of a batch of several points that is kept


class TruthCache:
    """A `Truth` that computes each point only once."""

    def __init__(self, truth: Truth) -> None:
        self._truth = truth
        self._batches: list[list[Exact]] = []
        self._places: dict[tuple[object, ...], dict[bytes, _Place]] = defaultdict(dict)

    def __call__(self, batch: Batch, goal: Goal, of_gradients: bool) -> list[Exact]:
        count = batch_size(batch)
        if not count or (count > 1 and sum(x.nbytes for x in batch.values()) > _MOST_BYTES):
            return self._truth(batch, goal, of_gradients)
        names = sorted(k for k in batch if of_gradients or not k.startswith(cotangent_name("")))
        places = self._places[of_gradients, goal, bool(goal.groups), *names]
        keys = [b"".join(batch[name][n].tobytes() for name in names) for n in range(count)]
        if new := {key: n for n, key in enumerate(keys) if key not in places}:
            found = self._truth(subset(batch, np.array([*new.values()])), goal, of_gradients)
            places.update({key: (len(self._batches), n) for n, key in enumerate(new)})
            self._batches.append(found)
        numbers, points = np.array([places[key] for key in keys]).T
        shapes = [(count, *x.near.shape[1:]) for x in self._batches[numbers[0]]]
        whole = [Exact.unresolved(shape, goal.certify) for shape in shapes]
        for number in np.unique(numbers):
            for mine, part in zip(whole, self._batches[number], strict=True):
                mine[numbers == number] = part[points[numbers == number]]
        return whole
