"""Whether a row's relative error is over a limit, from as many typical inputs as that takes.

Each input is one sample of ‖e‖² − limit²·‖reference‖². The answer is clear once Student's t puts
their mean on one side of zero. A single outlier cannot do that, so no seed fails by luck.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

import numpy as np

from stablab.commands.sweep.plan import typical_chunks
from stablab.commands.sweep.sweeper import Sweeper
from stablab.evaluation.accuracy import errors, norms
from stablab.evaluation.allowances import FLUSHED_STEPS, flush_size
from stablab.evaluation.drawing import TYPICAL_INPUTS, draw
from stablab.evaluation.evaluator import Evaluation, Key
from stablab.formats import Array, Format
from stablab.tracing.frameworks import single_threaded

_CONFIDENCE = 0.999
# The inputs that a pass and a failure take at least, since a few may all be of one kind.
_FEWEST, _FEWEST_IF_LARGE = (32, 32), (2, 4)
_RECORDED_WITHIN = 1.25  # how far above its estimate a baseline's bound may lie


class Norms(NamedTuple):
    """One row's 2-norms at each typical input. The two errors differ by a large graph's radii."""

    least: Array
    most: Array
    truth: Array


@dataclass(frozen=True)
class Excess:
    """A relative error that is over its limit, as far as the inputs tried show."""

    error: float
    ratio: float
    inputs: int
    is_clear: bool


class TypicalErrors:
    """The errors of one format's rows on the sweep's typical inputs, and on more when asked."""

    def __init__(self, sweeper: Sweeper, fmt: Format) -> None:
        self._sweeper, self._fmt = sweeper, fmt
        self._evaluator = evaluator = sweeper.evaluators.main(fmt)
        self._parts: dict[Key, list[Norms]] = {}
        self._are_all = not evaluator.space.drawn  # the user's own values, and so no sample
        self._fewest = _FEWEST_IF_LARGE if evaluator.reference.is_large else _FEWEST
        for chunk in (x for x in sweeper.chunks if x.fmt == fmt):
            if self._are_all or dict(chunk.parts).get(TYPICAL_INPUTS):
                self._add(sweeper.evaluation(chunk))
        self._more = typical_chunks(evaluator, [x for x in sweeper.chunks if x.fmt == fmt])

    def _add(self, evaluation: Evaluation) -> None:
        for key in evaluation.verdicts:
            if (c := evaluation.typical(key)) is not None:
                error, exact, counts = errors(c)
                width = norms(np.where(counts, c.exact.radii, 0))
                size, flushed = norms(error), FLUSHED_STEPS * flush_size(c.fmt)
                found = Norms(np.maximum(size - width - flushed, 0), size + width, norms(exact))
                self._parts.setdefault(key, []).append(found)

    def _rounds(self, *keys: Key) -> Iterator[list[Norms]]:
        """These rows' norms, on twice as many inputs each time."""
        while all(key in self._parts for key in keys):
            yield [Norms(*map(np.concatenate, zip(*self._parts[key], strict=True))) for key in keys]
            if not (chunks := next(self._more, None)):
                return
            for chunk in chunks:
                evaluator = self._sweeper.evaluators.get(chunk.fmt, chunk.length, chunk.settings)
                with single_threaded():
                    batch, _ = draw(evaluator, chunk)
                    self._add(replace(evaluator, confirms=False)(batch, chunk.reach))

    def over_first(self, key: Key, max_ratio: float) -> Excess | None:
        """A row against the first target's, whose relative error counts as at least eps/2."""
        first = 0, key[1]
        floor = self._evaluator.functions[0].precision(key[1].output).eps / 2
        return self._over([key, first], max_ratio, lambda x: [x[1].most, floor * x[0].truth])

    def over_recorded(self, key: Key, max_ratio: float, recorded: float) -> Excess | None:
        return self._over([key], max_ratio, lambda x: [recorded * x[0].truth])

    def _over(
        self, keys: list[Key], max_ratio: float, limits: Callable[[list[Norms]], list[Array]]
    ) -> Excess | None:
        found = None
        for rows in self._rounds(*keys):
            own, others = rows[0], limits(rows)
            error, truth, limit = _total(own.least), _total(own.truth), max(map(_total, others))
            if not (0 < truth < math.inf and limit < math.inf):
                return None
            sides = [self._side(own.least, max_ratio * other) for other in others]
            found = Excess(error / truth, error / limit, len(own.truth), min(sides) > 0)
            if min(sides):
                break
        return found if found and found.ratio > max_ratio else None

    def bound(self, key: Key) -> float | None:
        """What a baseline records: a bound on the relative error, and at least eps/2."""
        floor, found = self._evaluator.functions[key[0]].precision(key[1].output).eps / 2, None
        for (own,) in self._rounds(key):
            error, truth = _total(own.most), _total(own.truth)
            if not (0 < truth < math.inf and error < math.inf):
                return None
            estimate = max(error / truth, floor)
            candidates = [floor, *(estimate * _RECORDED_WITHIN**n for n in range(1, 12))]
            found = next((x for x in candidates if self._side(own.most, x * own.truth) < 0), None)
            if found in candidates[:2]:
                break
        return found and float(Context(2, ROUND_CEILING).create_decimal_from_float(found))

    def _side(self, errors: Array, limits: Array) -> int:
        """1 if the errors' norm is clearly above that of the limits, −1 if clearly not, else 0."""
        if not (scale := max(errors.max(), limits.max())) or np.isinf(scale):
            return 1 if scale else -1
        gaps = np.square(errors / scale) - np.square(limits / scale)
        if self._are_all:
            return 1 if gaps.sum() > 0 else -1
        if len(gaps) < self._fewest[bool(gaps.sum() > 0)]:
            return 0
        if (gaps > 0).all() or (gaps < 0).all():  # then no weighting of the inputs matters
            with np.errstate(divide="ignore"):
                return _sign_of_mean(gaps) or _sign_of_mean(np.log(errors / limits).clip(-4, 4))
        return _sign_of_mean(gaps)


def _sign_of_mean(samples: Array) -> int:
    """The sign of the mean that they were drawn around; 0 unless Student's t is sure of it."""
    from scipy.special import stdtrit

    if (count := len(samples)) < 2:
        return 0
    margin = stdtrit(count - 1, _CONFIDENCE) * samples.std(ddof=1) / math.sqrt(count)
    return 1 if samples.mean() > margin else -1 if samples.mean() <= -margin else 0


def _total(each: Array) -> float:
    return float(norms(each[None])[0])
