"""Looking for failures with one evaluator: guided by the graph, then by the error itself."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from stablab.commands.hunt.guide import hot_spots
from stablab.commands.hunt.history import History
from stablab.commands.hunt.space import SearchSpace
from stablab.evaluation.evaluator import Key
from stablab.evaluation.verdict import INACCURATE, UNSTABLE
from stablab.graph.node import Node
from stablab.truth.ladder import Batch, batch_size, concatenate, subset

Examine: TypeAlias = Callable[[Batch], object]  # judges a batch, and adds it to the history

_PATHS = 4  # ways through a function's Python conditions that are followed
_NEAR_SPOTS = 1536  # inputs judged round all the hot spots together, where calls are cheap
_NUMBERS = 2**16  # in one judged batch, at most
_CLIMBERS, _OFFSPRING = 6, 16
_CLIMBS, _PATIENCE = 16, 3


class Explorer:
    """A search for failures within one space."""

    def __init__(
        self,
        space: SearchSpace,
        history: History,
        examine: Examine,
        rng: np.random.Generator,
        in_time: Callable[[], bool],
        effort: float = 1,
    ) -> None:
        self.space, self.history, self.examine = space, history, examine
        self.rng, self.in_time, self.effort = rng, in_time, effort
        self._most = max(_NUMBERS // space.size, 16)

    def follow_the_graph(self) -> None:
        """Judge each hot spot, and its neighbours at every distance."""
        if not (self.in_time() and self.space.evaluator.reference.formula):
            return
        space, rng, seeds = self.space, self.rng, self.history.points()
        spots = hot_spots(space, self._outputs(seeds), seeds, rng, self.in_time)
        if not batch_size(spots):
            return
        spots = subset(spots, np.unique(space.numbers(spots), axis=0, return_index=True)[1])
        each = int(np.clip(min(_NEAR_SPOTS, self._most) * self.effort // batch_size(spots), 2, 48))
        parents = subset(spots, np.tile(np.arange(batch_size(spots)), each))
        count = batch_size(parents)
        share = (np.arange(count) // batch_size(spots) + rng.random(count)) / each
        moved = space.mutate(rng, space.numbers(parents), share * (space.fmt.precision + 2))
        near = subset(space.placed(parents, moved), rng.permutation(count))
        batch = concatenate([spots, near])
        for start in range(0, batch_size(batch), 512):
            if self.in_time():
                self.examine(subset(batch, slice(start, start + 512)))

    def _outputs(self, seeds: Batch) -> list[Node]:
        evaluator, outputs = self.space.evaluator, []
        with_gradients = evaluator.with_gradients
        some = subset(seeds, slice(None, None, max(batch_size(seeds) // 64, 1)))
        for function in evaluator.functions:
            formula = function.optional_formula or evaluator.reference.formula
            assert formula is not None
            taken = sorted(formula.paths_as_computed(some), key=lambda entry: -len(entry[1]))
            for path, _ in taken[:_PATHS]:
                outputs += [*path.trace.outputs, *path.tests]
                outputs += (
                    path.autograd
                    if with_gradients and formula.shapes == evaluator.reference.shapes
                    else []
                )
        return outputs

    def follow_the_error(self) -> None:
        """Climb from the inputs nearest to a worse verdict, until none gets much nearer."""
        records: dict[Key, list[float]] = {key: [] for key in self.history.outcomes}
        for _ in range(_CLIMBS):
            picks = [n for key, record in records.items() for n in self._climbers(key, record)]
            if not picks or not self.in_time():
                return
            chosen = self.rng.permutation(np.repeat(np.unique(picks), _OFFSPRING))[: self._most]
            parents = subset(self.history.points(), chosen)
            precision = self.space.fmt.precision
            bits = np.where(
                self.rng.random(len(chosen)) < 0.6,
                precision + self.rng.uniform(-5, 4, len(chosen)),
                self.rng.uniform(0, self.space.bits, len(chosen)),
            )
            moved = self.space.mutate(self.rng, self.space.numbers(parents), bits)
            self.examine(self.space.placed(parents, moved))

    def _climbers(self, key: Key, record: list[float]) -> list[int]:
        """The points to climb from next. `record` holds the best score of each round."""
        outcome = self.history.outcome(key)
        reached = outcome.level[outcome.confirmed]
        if (reached == UNSTABLE).any():
            return []
        score = outcome.margin(UNSTABLE if (reached == INACCURATE).any() else INACCURATE)
        score = np.where(score > 1, 0, score)  # not confirmed, so only a bound
        record.append(float(score.max()))
        if len(record) > _PATIENCE and 0 <= record[-1] - record[-1 - _PATIENCE] <= record[-1] / 10:
            return []
        order = np.unique(-score, return_index=True)[1][:_CLIMBERS]
        return [int(n) for n in order if score[n] > 0]
