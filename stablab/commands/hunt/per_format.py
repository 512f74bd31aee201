"""The search for failures in one format, and everything that it has judged."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stablab.commands.hunt.explore import Explorer
from stablab.commands.hunt.history import History
from stablab.commands.hunt.space import SearchSpace
from stablab.commands.sweep.plan import plan
from stablab.evaluation.drawing import draw
from stablab.evaluation.evaluator import Evaluator, Key
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.grading import Outcomes
from stablab.evaluation.notes import Note, first_few, notes_on
from stablab.evaluation.reach import EXTREME
from stablab.evaluation.replay import Inputs
from stablab.evaluation.stats import Stats, WorstCase, collect, merge_into
from stablab.evaluation.verdict import INACCURATE, UNSTABLE
from stablab.formats import Array, Format
from stablab.truth.ladder import Batch, batch_size, subset

_MOST_VALUES = 2**16  # a range of no more values than this is tried in full
_BLOCK = 4096


class FormatSearch:
    """One format's search: its history, and the statistics of each row."""

    def __init__(self, evaluators: Evaluators, fmt: Format) -> None:
        self.evaluators, self.fmt = evaluators, fmt
        self.evaluator = evaluators.main(fmt)
        self.space, self.history = SearchSpace(self.evaluator), History()
        self.stats: dict[Key, Stats] = {}
        self.rng = np.random.default_rng([evaluators.problem.study.seed, fmt.seed])
        others = [name for name in self.evaluator.space.domains if name not in self.space.names]
        self.of_one_number = self.space.size == 1 and all(
            k in evaluators.problem.fixed for k in others
        )
        self.tried_every_value = False
        self.notes: tuple[Note, ...] = ()
        self.worst_elsewhere: dict[Key, int] = {}  # on long rows, or with other settings

    def evaluator_of(self, case: WorstCase) -> Evaluator:
        return self.evaluators.of_case(self.fmt, case)

    def examine(
        self, batch: Batch, evaluator: Evaluator | None = None, reach: Array | int = EXTREME
    ) -> dict[Key, Outcomes]:
        """Evaluate a batch and count it. Those of the main evaluator enter the history."""
        evaluator = evaluator or self.evaluator
        evaluation = evaluator(batch, reach)
        self.notes = first_few([*self.notes, *notes_on(evaluation)])
        if not self.stats and batch_size(batch) > 1:
            step = max(batch_size(batch) * max(self.space.size, 1) // 16, 1)
            evaluation.cross_check(slice(None, None, step))
        merge_into(self.stats, found := collect(evaluation))
        outcomes = {key: row.outcomes() for key, row in evaluation.verdicts.items()}
        if evaluator is self.evaluator:
            self.history.add(batch, outcomes)
        else:
            for key in (key for key in found if found[key].level in (INACCURATE, UNSTABLE)):
                self.worst_elsewhere[key] = max(found[key].level, self.worst_elsewhere.get(key, 0))
        return outcomes

    def include(self, batch: Batch, length: int | None, settings: Mapping[str, Any]) -> None:
        """Add inputs from outside this search, which the safe range must allow for."""
        evaluator = self.evaluators.get(self.fmt, length, settings)
        if batch_size(batch) and not (self.tried_every_value and evaluator is self.evaluator):
            self.examine(batch, evaluator)

    def examine_numbers(self, numbers: Array) -> None:
        """Examine these values of a function of one number."""
        self.examine(self.space.placed(subset(self.history.batches[0], slice(1)), numbers[:, None]))

    def search(self, in_time: Callable[[], bool]) -> None:
        """A short sweep, whose first chunk runs whatever the time; then every value, or a hunt."""
        every = self._every_value()
        for chunk in plan(self.evaluator, self.evaluators.long_rows):
            if self.history.batches and not in_time():
                return
            evaluator = self.evaluators.get(self.fmt, chunk.length, chunk.settings)
            inputs = Inputs(evaluator, draw(evaluator, chunk)[0], chunk.reach)
            if every is not None and evaluator is self.evaluator:  # so that each value counts once
                numbers = self.space.numbers(inputs.batch)
                inputs = inputs.some(np.unique(numbers, return_index=True)[1])
            self.examine(inputs.batch, evaluator, inputs.reach)
        if not (self.space.size and self.history.batches):
            return
        if every is not None:
            self._try_all(every, in_time)
            return
        explorer = Explorer(self.space, self.history, self.examine, self.rng, in_time)
        explorer.follow_the_graph()
        explorer.follow_the_error()

    def _every_value(self) -> Array | None:
        if not self.of_one_number or self.evaluators.problem.study.reach == "plausible":
            return None
        first, last = map(int, self.fmt.ordinal(self.space.ends[0]))
        if last - first >= _MOST_VALUES:
            return None
        values = self.fmt.at_ordinal(np.arange(first, last + 1))
        return np.append(values, -0.0) if first < 0 <= last else values

    def _try_all(self, values: Array, in_time: Callable[[], bool]) -> None:
        def untried() -> Array:
            tried = self.space.numbers(self.history.points()).ravel()
            return values[~np.isin(values.view(np.int64), tried.view(np.int64))]

        waiting = untried()
        blocks = -(-len(waiting) // _BLOCK)
        for block in range(blocks):  # each spans the whole range, in case time runs out
            if in_time():
                self.examine_numbers(waiting[block::blocks])
        self.tried_every_value = not len(untried())
