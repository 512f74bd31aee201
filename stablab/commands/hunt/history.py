"""The inputs that a search has evaluated, and evaluating one row on its own."""

from dataclasses import dataclass, field

import numpy as np

from stablab.evaluation.evaluator import Evaluator, Key
from stablab.evaluation.grading import EXCLUDED, Outcomes
from stablab.evaluation.reach import EXTREME
from stablab.evaluation.stats import WorstCase, collect
from stablab.truth.ladder import Batch, batch_size, concatenate, subset


@dataclass
class History:
    """Every input that was judged by one evaluator, and its outcome for each row."""

    batches: list[Batch] = field(default_factory=list)
    outcomes: dict[Key, list[Outcomes]] = field(default_factory=dict)

    def add(self, batch: Batch, outcomes: dict[Key, Outcomes]) -> None:
        self.batches.append(batch)
        for key, outcome in outcomes.items():
            self.outcomes.setdefault(key, []).append(outcome)

    def points(self) -> Batch:
        self.batches[:] = [concatenate(self.batches)]
        return self.batches[0]

    def outcome(self, key: Key) -> Outcomes:
        parts = self.outcomes[key]
        parts[:] = [
            Outcomes(*map(np.concatenate, zip(*(vars(x).values() for x in parts), strict=True)))
        ]
        return parts[0]


class Probe:
    """Evaluates one row alone, and counts nothing."""

    def __init__(self, evaluator: Evaluator, key: Key) -> None:
        self._evaluator, self._key = evaluator.only(key), (0, key[1])

    def __call__(self, batch: Batch) -> Outcomes:
        if row := self._evaluator(batch).verdicts.get(self._key):
            return row.outcomes()
        true = np.ones(batch_size(batch), bool)  # it raised at every point, so it has no gradient
        return Outcomes(true * EXCLUDED, true, np.zeros((len(true), 2)), true, true * EXTREME)

    def case(self, batch: Batch, point: int = 0, reach: int = EXTREME) -> WorstCase | None:
        """One point evaluated on its own, and so with its sensitivity in full."""
        found = collect(self._evaluator(subset(batch, slice(point, point + 1)), reach)).get(
            self._key
        )
        return max(found.cases.values(), key=lambda case: case.level) if found else None
