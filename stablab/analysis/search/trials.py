"""Judging a search's inputs, and remembering what came of them."""

from copy import copy
from dataclasses import dataclass, field

import numpy as np

from stablab.analysis.bench import Bench, Quantity
from stablab.analysis.judge import Judgement, judge
from stablab.analysis.tally import Finding, Key, tally
from stablab.analysis.verdict import HARMLESS_ULPS, STABLE, UNDECIDED, UNSTABLE
from stablab.formats import Array
from stablab.truth.ladder import Batch, joined, size_of, subset

EXCLUDED = -1  # a level: the point has no exact result in range


@dataclass
class Outcome:
    """One quantity at each point of a batch."""

    level: Array  # of verdict.py, or EXCLUDED
    confirmed: Array
    margins: Array  # the error over the thresholds of `inaccurate` and of `unstable`
    finite: Array  # whether the worst element is

    @classmethod
    def of(cls, j: Judgement) -> "Outcome":
        c, count = j.comparison, len(j.level)
        unjudged = np.where(c.judged.any(axis=1), STABLE, EXCLUDED)
        unjudged = np.where(c.unresolved.any(axis=1), UNDECIDED, unjudged)
        margins = np.zeros((count, 2))
        margins[:, 0] = np.fmax(c.ulps, 0).max(axis=1) / HARMLESS_ULPS / 100
        for column, margin in enumerate((j.grades.inaccurate_margin, j.grades.unstable_margin)):
            margins[j.suspects.points, column] = margin.max(axis=1, initial=0)
        finite = np.isfinite(c.computed[np.arange(count), j.element])
        return cls(np.where(j.level > STABLE, j.level, unjudged), j.confirmed, margins, finite)

    def margin(self, level: int) -> Array:
        return self.margins[:, int(level == UNSTABLE)]


@dataclass
class History:
    """Every input that was judged on one bench, and its outcome for each row."""

    batches: list[Batch] = field(default_factory=list)
    outcomes: dict[Key, list[Outcome]] = field(default_factory=dict)

    def add(self, batch: Batch, outcomes: dict[Key, Outcome]) -> None:
        self.batches.append(batch)
        for key, outcome in outcomes.items():
            self.outcomes.setdefault(key, []).append(outcome)

    def points(self) -> Batch:
        self.batches[:] = [joined(self.batches)]
        return self.batches[0]

    def outcome(self, key: Key) -> Outcome:
        parts = self.outcomes[key]
        parts[:] = [
            Outcome(*map(np.concatenate, zip(*(vars(x).values() for x in parts), strict=True)))
        ]
        return parts[0]


def narrowed(bench: Bench, key: Key) -> Bench:
    """The bench with one subject, and without gradients unless this row is of one."""
    subject, quantity = key
    _ = bench.layouts, bench.units  # worked out once, for every copy
    narrow = copy(bench)
    narrow.subjects = [bench.subjects[subject]]
    narrow.quantities = [q for q in bench.quantities if q == quantity or not q.is_gradient]
    return narrow


class Probe:
    """Judges one row alone, and counts nothing."""

    def __init__(self, bench: Bench, key: Key) -> None:
        self.bench = narrowed(bench, key)
        self.quantity: Quantity = key[1]

    def __call__(self, batch: Batch) -> Outcome:
        judgements = judge(self.bench, batch).judgements
        if found := [j for j in judgements if j.quantity == self.quantity]:
            return Outcome.of(found[0])
        count = size_of(batch)  # it raised at every point, so it has no gradient
        return Outcome(
            np.full(count, EXCLUDED),
            np.ones(count, bool),
            np.zeros((count, 2)),
            np.ones(count, bool),
        )

    def finding(self, batch: Batch, point: int = 0) -> Finding | None:
        """One point judged alone and afresh, with S in full."""
        alone = subset(batch, slice(point, point + 1))
        found = tally(self.bench, alone, judge(self.bench, alone), []).get((0, self.quantity))
        return max(found.findings.values(), key=lambda f: f.level) if found else None
