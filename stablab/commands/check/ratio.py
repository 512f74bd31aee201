"""Whether a row's relative error is over a limit, from as many typical inputs as that takes.

Each input is one sample of ‖e‖² − limit²·‖reference‖². The answer is clear once Student's t puts
their mean on one side of zero. A single outlier cannot do that, so no seed fails by luck.

A large array's worst patch is tested in the same way, since the whole array dilutes a bad tile.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

import numpy as np

from stablab.commands.sweep.plan import typical_chunks
from stablab.commands.sweep.sweeper import Sweeper
from stablab.evaluation.accuracy import ErrorGrid, errors, mapped, mapped_shape, norms
from stablab.evaluation.allowances import FLUSHED_STEPS, flush_size
from stablab.evaluation.drawing import TYPICAL_INPUTS, draw
from stablab.evaluation.evaluator import Evaluation, Key
from stablab.evaluation.patches import Patch, find_patch
from stablab.formats import Array, Format
from stablab.tracing.frameworks import single_threaded

_CONFIDENCE = 0.999
# The inputs that a pass and a failure take at least, since a few may all be of one kind.
_FEWEST, _FEWEST_IF_LARGE = (32, 32), (2, 4)
_RECORDED_WITHIN = 1.25  # how far above its estimate a baseline's bound may lie
# On the limit, for a patch. A correct kernel's reaches 3×, in causal attention's first rows.
_PATCH_MARGIN = 2
_MOST_MAPPED = 64  # inputs


class Norms(NamedTuple):
    """One row's 2-norms at each typical input. The two errors differ by a large graph's radii."""

    least: Array
    most: Array
    truth: Array


class Grids(NamedTuple):
    """The same for one input, in each cell of its array."""

    least: ErrorGrid
    most: ErrorGrid
    truth: ErrorGrid


@dataclass(frozen=True)
class Excess:
    """A relative error that is over its limit, as far as the inputs tried show."""

    error: float
    ratio: float
    limit: float
    inputs: int
    is_clear: bool
    where: str = ""  # in the array, unless it is all of it


class TypicalErrors:
    """The errors of one format's rows on the sweep's typical inputs, and on more when asked."""

    def __init__(self, sweeper: Sweeper, fmt: Format) -> None:
        self._sweeper, self._fmt = sweeper, fmt
        self._evaluator = evaluator = sweeper.evaluators.main(fmt)
        self._parts: dict[Key, list[Norms]] = {}
        self._grids: dict[Key, list[Grids]] = {}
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
                width = norms(radii := np.where(counts, c.exact.radii, 0))
                size, flushed = norms(error), FLUSHED_STEPS * flush_size(c.fmt)
                found = Norms(np.maximum(size - width - flushed, 0), size + width, norms(exact))
                self._parts.setdefault(key, []).append(found)
                if self._evaluator.reference.is_large and (shape := mapped_shape(evaluation, key)):
                    grids = self._grids.setdefault(key, [])
                    for n in range(min(len(error), _MOST_MAPPED - len(grids))):
                        sizes = np.abs(error[n])
                        parts = (sizes - radii[n] - flushed).clip(0), sizes + radii[n], exact[n]
                        grids.append(Grids(*(mapped(x, shape) for x in parts)))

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
        first, floor = (0, key[1]), self._floor(key)
        return self._over([key, first], max_ratio, lambda x: [x[1].most, floor * x[0].truth])

    def over_first_in_a_patch(self, key: Key, max_ratio: float) -> Excess | None:
        """The worst patch of a large array, against the first target's errors in that patch."""
        first, found = (0, key[1]), None
        for _ in self._rounds(key, first) if {key, first} <= self._grids.keys() else ():
            with np.errstate(all="ignore"):
                found = self._in_a_patch(key, _PATCH_MARGIN * max_ratio)
            if not found or found.is_clear or found.inputs == _MOST_MAPPED:
                break
        return found

    def _in_a_patch(self, key: Key, limit: float) -> Excess | None:
        """The first target's error counts as at least its usual one, which it may beat by luck."""
        pairs = [*zip(self._grids[key], self._grids[0, key[1]], strict=False)]
        grid = pairs[0][0].least
        squares = [(x.least.norms**2, y.most.norms**2, x.truth.norms**2) for x, y in pairs]
        own, first, truth = np.swapaxes(squares, 0, 1)  # each is (inputs, down, across)
        if not (np.isfinite(squares).all() and truth.any()):
            return None
        shares = grid.counts / grid.counts.sum()
        usual = first.sum(axis=(1, 2), keepdims=True) * shares
        others = first, usual, self._floor(key) ** 2 * truth
        limits = limit * np.sqrt(np.sum(others, axis=1).max(axis=0))
        patch = find_patch(np.sqrt(own.sum(axis=0)), limits, grid.counts * len(own))
        if not patch or not (where := patch.indices(grid.shape, grid.cell)):
            return None
        errors, bounds = _within(patch, own), [_within(patch, x) for x in others]
        if (ratio := _total(errors) / max(map(_total, bounds))) <= limit:
            return None
        is_clear = all(self._side(errors, limit * x, is_picked=True) > 0 for x in bounds)
        size = math.sqrt(truth.sum() * patch.of(shares).sum())  # the whole array's, as on its map
        return Excess(_total(errors) / size, ratio, limit, len(own), is_clear, where)

    def _floor(self, key: Key) -> float:
        return self._evaluator.functions[0].precision(key[1].output).eps / 2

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
            found = Excess(error / truth, error / limit, max_ratio, len(own.truth), min(sides) > 0)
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

    def _side(self, errors: Array, limits: Array, is_picked: bool = False) -> int:
        """1 if the errors' norm is clearly above that of the limits, −1 if clearly not, else 0.

        The user's own values need no test, unless a part of them `is_picked` for its errors.
        """
        if not (scale := max(errors.max(), limits.max())) or np.isinf(scale):
            return 1 if scale else -1
        gaps = np.square(errors / scale) - np.square(limits / scale)
        if self._are_all and not is_picked:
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


def _within(patch: Patch, squares: Array) -> Array:
    """Each input's 2-norm in a patch."""
    return np.sqrt(patch.of(squares).sum(axis=(1, 2)))


def _total(each: Array) -> float:
    return float(norms(each[None])[0])
