"""The inputs that prove a row worse than another verdict, and those that a baseline keeps."""

from collections.abc import Iterable

import numpy as np

from stablab.commands import rows
from stablab.commands.check.records import PERIODS, Codec, Record
from stablab.commands.check.rules import level_of
from stablab.commands.sweep.sweeper import Sweeper
from stablab.evaluation.allowances import CLEARLY
from stablab.evaluation.evaluator import Evaluation, Evaluator, Key
from stablab.evaluation.regression import confirm_failure, counted
from stablab.evaluation.replay import Inputs, witness_of
from stablab.evaluation.verdict import INACCURATE, UNSTABLE
from stablab.formats import FORMATS, Array
from stablab.results.rows import Row
from stablab.truth.ladder import Batch


def first_failure(
    evaluations: Iterable[Evaluation],
    row: Row,
    key: Key,
    level: int,
    margin: float = CLEARLY,
    beside: Key | None = None,
) -> Row | None:
    """The row with a confirmed failure as its witness, if these evaluations have one."""
    failures = (
        confirm_failure(x, key, level, counted(x, level), margin, beside) for x in evaluations
    )
    failure = next(filter(None, failures), None)
    return rows.with_witness(row, failure) if failure else None


def worse_verdict(
    sweeper: Sweeper, row: Row, key: Key, other: int, beside: Key | None = None
) -> Row | None:
    """The row with a witness from its sweep whose verdict is clearly above the level `other`.

    That is the level of the row `beside`, if the sweep has it.
    """
    levels = [level for level in (UNSTABLE, INACCURATE) if other < level <= level_of(row)]
    is_large = sweeper.evaluators.main(FORMATS[row.dtype]).reference.is_large
    point = witness_of(sweeper.evaluators, row) if levels and not is_large else None
    if point and confirm_failure(point.evaluate(), key, levels[0]):
        return row
    fmt = FORMATS[row.dtype]
    found = (first_failure(sweeper.evaluations(fmt), row, key, n, beside=beside) for n in levels)
    return next(filter(None, found), None)


def short_witness(codec: Codec, key: Key, row: Row) -> Record | None:
    """The row's witness; or if it is long, a repeating part of it that fails too."""
    if codec.evaluators.main(codec.fmt).reference.is_large:  # the seed draws it again
        return None
    if (whole := witness_of(codec.evaluators, row)) is None:
        return None
    for period in (None, *PERIODS):
        batch = _repeating(whole.evaluator, whole.batch, period) if period else whole.batch
        record = codec.write(Inputs(whole.evaluator, batch), with_cotangent=key[1].is_gradient)
        point = codec.read(record) if record else None
        if point and confirm_failure(point.evaluate(), key, level_of(row), margin=1):
            return record
    return None


def _repeating(evaluator: Evaluator, batch: Batch, period: int) -> dict[str, Array]:
    """Each long array as repeats of the stretch that holds its largest element."""

    def repeat(x: Array) -> Array:
        start = min(int(np.abs(x).argmax()) // period * period, x.size - period)
        return np.resize(x.ravel()[start : start + period], x.shape)

    return {
        name: np.array([repeat(x) for x in points])
        if points[0].size > period
        and not (name in evaluator.space.domains and evaluator.problem.is_given(name))
        else points
        for name, points in batch.items()
    }
