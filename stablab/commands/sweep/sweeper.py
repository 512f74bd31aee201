"""The chunks of a sweep, and their evaluation in this process."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from stablab.commands.sweep.plan import plan
from stablab.commands.sweep.points import KeptPoints, strides
from stablab.commands.sweep.totals import Totals
from stablab.evaluation.drawing import Chunk, draw
from stablab.evaluation.evaluator import Evaluation
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.notes import notes_on
from stablab.evaluation.stats import Axis, collect
from stablab.formats import Format
from stablab.tracing.frameworks import single_threaded

_CROSS_CHECKED_ELEMENTS, _CROSS_CHECKED_EVERY = 48, 128  # in one of every so many chunks
_MOST_KEPT = 2**25  # numbers of a large graph's inputs


class Sweeper:
    """Evaluates the chunks of some formats. The first `keeps` of each format stay in `kept`."""

    def __init__(
        self, evaluators: Evaluators, formats: Sequence[Format] = (), keeps: int = 0
    ) -> None:
        self.evaluators, self.study = evaluators, evaluators.problem.study
        self.formats, self._keeps = formats or evaluators.formats, keeps
        self.kept: dict[tuple[Format, int], Evaluation] = {}

    @cached_property
    def chunks(self) -> list[Chunk]:
        main, long_rows = self.evaluators.main, self.evaluators.long_rows
        return [chunk for fmt in self.formats for chunk in plan(main(fmt), long_rows)]

    @cached_property
    def _strides(self) -> dict[Format, int]:
        return strides(self.evaluators, self.chunks)

    def totals(self, start: int, stop: int) -> Totals:
        """What these chunks find, whatever the process and whatever it evaluated before."""
        totals = Totals()
        for chunk in self.chunks[start:stop]:
            self.evaluators.forget_branches()
            with single_threaded():
                totals += self.measure(chunk)
        return totals

    def measure(self, chunk: Chunk) -> Totals:
        evaluation, axes = self._evaluate(chunk)
        is_checked = chunk.number % _CROSS_CHECKED_EVERY == 0 and not self.study.budget.is_brief
        if is_checked and chunk.count > 1:
            count = _CROSS_CHECKED_ELEMENTS // sum(x[0].size for x in evaluation.batch.values())
            rng = np.random.default_rng(self.study.seed)
            evaluation.cross_check(rng.integers(chunk.count, size=max(count, 1)))
        # Long rows have an axis of their own, unless they are what the recorded calls had.
        is_usual = chunk.length == self.evaluators.length or self.evaluators.problem.samples
        is_kept = is_usual and not evaluation.evaluator.reference.is_large
        stride = self._strides.get(chunk.fmt) if is_kept else None
        points = (KeptPoints.of(evaluation, stride),) if stride else ()
        stats = {chunk.fmt.name: collect(evaluation, axes)}
        return Totals(1, stats, (*notes_on(evaluation),), points)

    def evaluation(self, chunk: Chunk) -> Evaluation:
        """A chunk's evaluation, made again unless it was kept."""
        return self.kept.get((chunk.fmt, chunk.number)) or self._evaluate(chunk)[0]

    def evaluations(self, fmt: Format) -> Iterator[Evaluation]:
        return (self.evaluation(chunk) for chunk in self.chunks if chunk.fmt == fmt)

    def _evaluate(self, chunk: Chunk) -> tuple[Evaluation, list[Axis]]:
        evaluator = self.evaluators.get(chunk.fmt, chunk.length, chunk.settings)
        batch, axes = draw(evaluator, chunk)
        evaluation = evaluator(batch, chunk.reach)
        is_slow = evaluator.reference.is_large  # and then a chunk is seldom many inputs
        numbers = chunk.number * chunk.count * evaluator.space.size
        if chunk.number < self._keeps or (self._keeps and is_slow and numbers < _MOST_KEPT):
            self.kept[chunk.fmt, chunk.number] = evaluation
        return evaluation, axes
