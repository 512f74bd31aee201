"""Fresh inputs for a fix: within the study, and beyond it."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from stablab.commands.fix.comparison import ORIGINAL, beside, results, sound_points
from stablab.commands.fix.unbounded import UnboundedEvaluator, numeric_settings, with_array_setting
from stablab.commands.sweep.plan import plan
from stablab.errors import StablabError
from stablab.evaluation.drawing import draw
from stablab.evaluation.evaluator import Evaluation, Evaluator
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.reach import EXTREME, PLAUSIBLE
from stablab.evaluation.replay import Inputs, witness_of
from stablab.formats import DEFAULT_FORMATS, Format
from stablab.inputs.families import Numbers
from stablab.inputs.kinds import KINDS
from stablab.options.budget import SCAN_BUDGET
from stablab.results.rows import Row
from stablab.truth.exact import UNRESOLVED
from stablab.truth.ladder import FAST_BITS, Goal, batch_size

_ROUNDS_APART = 1000  # in chunk numbers, which seed the inputs
_WORTH_TIMING = 256  # inputs; with fewer, fixed costs hide the cost of each
_LEAST_SHARE = 1 / 8  # of a sweep's inputs
_PROBED = 1 / 16  # of a sweep
_MPMATH_STEPS_A_SECOND, _LEAST_OF_SLOW = 2**14, 1 / 64
_FEWEST_BEYOND, _FEWEST_HUNTED = 72, 256  # inputs; a slow truth gets fewer


class Sampler:
    """Draws inputs, never the same twice, and no more than a sweep can evaluate in `seconds`."""

    def __init__(self, evaluators: Evaluators, seconds: float = math.inf) -> None:
        self.evaluators, self.study, self._seconds = evaluators, evaluators.problem.study, seconds
        self.affordable = 1.0  # the share of a sweep's inputs that fits in that time
        self._rounds = 0
        self._unbounded: dict[Format, UnboundedEvaluator] = {}

    @classmethod
    def within(cls, evaluators: Evaluators, seconds: float) -> Self:
        """A sampler whose sweeps take about this long, unless --samples says how many inputs.

        A slow truth gets only a scan's effort.
        """
        problem = evaluators.problem
        excess = cls(evaluators)._mpmath_steps() / (_MPMATH_STEPS_A_SECOND * seconds)
        if excess > 1:
            brief = replace(SCAN_BUDGET, work=problem.study.budget.work, steps=0)
            evaluators = Evaluators(replace(problem, study=problem.study.replace(budget=brief)))
        if "samples" in problem.study.given:
            return cls(evaluators)
        sampler = cls(evaluators, seconds)
        if excess > 1:
            sampler.affordable = max(1 / excess / 2, _LEAST_OF_SLOW)
        return sampler

    def evaluate(
        self, inputs: Inputs, rewrites: Sequence[BoundFunction] = (), again: bool = False
    ) -> Evaluation:
        """Evaluate the original and these rewrites.

        Exact values are cached if they are slow, or will be needed `again`.
        """
        return beside(inputs.evaluator, rewrites, cache=again or self.affordable < 1)(
            inputs.batch, inputs.reach
        )

    def _mpmath_steps(self) -> float:
        """About how many numbers mpmath computes in a sweep, where the fast rungs fall short."""
        total = 0.0
        for inputs in (x for fmt in self.evaluators.formats for x in self.fresh(fmt, _PROBED)):
            evaluator, count = inputs.evaluator, batch_size(inputs.batch)
            goal = Goal(evaluator.fmt, max_bits=FAST_BITS)
            truth = evaluator.truth(inputs.batch, goal, evaluator.with_gradients)
            is_open = [(y.state == UNRESOLVED).reshape(count, -1).any(axis=1) for y in truth]
            total += np.any(is_open, axis=0).sum() * sum(evaluator.reference.step_sizes)
        return float(total) / _PROBED

    def share_of(self, samples: int) -> int:
        """As many of a hunt's samples as are affordable."""
        fewest = _FEWEST_HUNTED // (8 if self.study.budget.is_brief else 1)
        return max(round(samples * self.affordable), fewest)

    def _sweep_size(self, evaluator: Evaluator) -> int:
        return sum(chunk.count for chunk in plan(evaluator, ())) * len(self.evaluators.formats)

    def timed(self, inputs: Inputs) -> Evaluation:
        """Evaluate the original, and let the cost set how many inputs are drawn from now on."""
        evaluator, count = inputs.evaluator, batch_size(inputs.batch)
        if (original := evaluator.functions[ORIGINAL]).adapter.compiles_each_shape:
            evaluator.compute(original, inputs.batch)  # that cost is paid only once
        started = time.monotonic()
        evaluation = self.evaluate(inputs)
        if evaluator.space.length == self.evaluators.length and count >= _WORTH_TIMING:
            sweep = (time.monotonic() - started) / count * self._sweep_size(evaluator)
            if sweep * self.affordable > self._seconds:
                self.affordable = min(max(self._seconds / sweep, _LEAST_SHARE), self.affordable)
        return evaluation

    def fresh(self, fmt: Format, share: float) -> list[Inputs]:
        """A share of a sweep's inputs."""
        self._rounds += 1
        found, thinned = [], max(share * self.affordable, min(share, _LEAST_SHARE, self.affordable))
        for chunk in plan(self.evaluators.main(fmt), self.evaluators.long_rows):
            own = thinned if chunk.length == self.evaluators.length else share  # long rows are few
            parts = [(k, n if self.study.data else max(round(n * own), 1)) for k, n in chunk.parts]
            number = chunk.number + _ROUNDS_APART * self._rounds
            evaluator = self.evaluators.get(fmt, chunk.length, chunk.settings)
            chunk = replace(chunk, parts=tuple(parts), number=number)
            found.append(Inputs(evaluator, draw(evaluator, chunk)[0], chunk.reach))
        return found

    @cached_property
    def reach(self) -> int:
        """The furthest reach that a fix is asked to mend. A format's whole range is extreme."""
        ends = (abs(end) for x in self.study.range.values() for end in x)
        is_full = max(ends, default=0) >= max(fmt.max for fmt in self.evaluators.formats)
        return EXTREME if is_full or self.study.reach == "extreme" else PLAUSIBLE

    def of_any_size(self, inputs: Inputs) -> Inputs:
        """As many inputs, with each free number uniform among the floats of its range."""
        space, batch, rng = inputs.evaluator.space, dict(inputs.batch), self._new_rng()
        for name, domain in space.drawn.items():
            if not domain.integer and not KINDS[domain.kind].axes:
                numbers = Numbers(rng, space.fmt, domain)
                batch[name] = numbers.fit(numbers.any_size(batch[name].shape))
        return Inputs(inputs.evaluator, batch).some(space.admits(batch))

    def at_extremes(self, inputs: Inputs) -> Inputs:
        """As many inputs, in which zeros, ones and the format's ends meet in every combination."""
        fmt, batch, rng = inputs.evaluator.fmt, dict(inputs.batch), self._new_rng()
        ends = np.array([fmt.smallest_subnormal * 16, fmt.smallest_normal, fmt.max])
        for name, domain in inputs.evaluator.space.drawn.items():
            if not domain.integer and not KINDS[domain.kind].axes:
                shape = batch[name].shape
                sizes = rng.choice([0, 0, 1, 1, *ends, *ends**0.5], shape)
                signs = rng.choice([-1, 1], shape)
                batch[name] = fmt.round(sizes * signs * rng.choice([1, 0.9, 0.7], shape))
        return Inputs(inputs.evaluator, batch)

    def beyond(self, fmt: Format, share: float) -> Inputs:
        """Inputs of any sign and size, and infinities; as many as a share of a sweep has."""
        if fmt not in self._unbounded:
            self._unbounded[fmt] = UnboundedEvaluator.of(self.evaluators.main(fmt))
        return self._drawn(self._unbounded[fmt], share)

    def sound_beyond(self, fmt: Format) -> Inputs:
        """A few such inputs, where the original's values are right and its gradients finite."""
        inputs = self.beyond(fmt, 0)
        _, gradients = results(inputs, inputs.evaluator.functions[ORIGINAL])
        if len(finite := np.flatnonzero(np.isfinite(gradients).all(axis=1))):
            inputs = inputs.some(finite)
        of_values = inputs.evaluator.only((ORIGINAL, inputs.evaluator.quantities[0]))
        return inputs.some(sound_points(of_values(inputs.batch)))

    @cached_property
    def in_other_formats(self) -> list[Inputs]:
        """A few inputs in each format that is not studied, and that the original runs in."""
        found = []
        for fmt in (x for x in DEFAULT_FORMATS if x not in self.evaluators.formats):
            with suppress(StablabError):
                if not self.evaluators.problem.why_skip(fmt):
                    found.append(self.fresh(fmt, 0)[0])
        return found

    def with_array_settings(self, share: float) -> list[Inputs]:
        """Such inputs for each setting that the original takes as an array."""
        return [self._drawn(evaluator, share) for evaluator in self._array_settings]

    @cached_property
    def _array_settings(self) -> list[UnboundedEvaluator]:
        widest = self.evaluators.main(max(self.evaluators.formats, key=lambda f: f.precision))
        found = (with_array_setting(widest, *item) for item in numeric_settings(widest).items())
        return list(filter(None, found))

    def _drawn(self, evaluator: UnboundedEvaluator, share: float) -> Inputs:
        per_call = evaluator.reference.elementwise_size or 1
        count = round(self.study.samples * share * self.affordable / per_call)
        fewest = _FEWEST_BEYOND // (2 if self.study.budget.is_brief else 1)
        return Inputs(evaluator, evaluator.draw(self._new_rng(), max(count, fewest)))

    def _new_rng(self) -> np.random.Generator:
        self._rounds += 1
        return np.random.default_rng([self.study.seed, self._rounds])

    def is_studied(self, evaluator: Evaluator) -> bool:
        """Whether an evaluator's verdicts count. On the others a rewrite need only be no worse."""
        is_unbounded = isinstance(evaluator, UnboundedEvaluator)
        return evaluator.fmt in self.evaluators.formats and not is_unbounded

    def witnesses(self, rows: Sequence[Row]) -> list[Inputs]:
        """The failing inputs of another command's result."""
        failing = (row for row in rows if row.verdict in ("inaccurate", "unstable"))
        return [inputs for row in failing if (inputs := witness_of(self.evaluators, row))]
