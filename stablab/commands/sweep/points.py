"""Some of a sweep's inputs with their errors, kept until the blame gives them an axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stablab.evaluation.drawing import Chunk
from stablab.evaluation.evaluator import Evaluation, Key
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.stats import Errors, WorstCase
from stablab.formats import Array, Format
from stablab.truth.ladder import Batch, concatenate, subset

_MOST_POINTS, _MOST_NUMBERS = 2**14, 2**20  # in each format


@dataclass(frozen=True)
class KeptPoints:
    """Inputs of one format, row length and set of settings, and how each row did at them."""

    dtype: str
    length: int | None
    settings: str  # as text, which is all that comparing them takes
    batch: Batch
    reach: Array
    errors: Mapping[Key, Errors]

    @classmethod
    def of(cls, evaluation: Evaluation, stride: int) -> "KeptPoints":
        """One in every so many of an evaluation's points."""
        space, kept = evaluation.evaluator.space, np.flatnonzero(evaluation.admitted)[::stride]
        return cls(
            space.fmt.name,
            space.length,
            repr(space.settings),
            subset({name: evaluation.batch[name] for name in space.domains}, kept),
            evaluation.reach(kept) if len(kept) else kept,
            {key: Errors.of(row).at(kept) for key, row in evaluation.verdicts.items()},
        )


def strides(evaluators: Evaluators, chunks: Sequence[Chunk]) -> dict[Format, int]:
    """For each format that keeps points, one in how many.

    None are kept where the axis is settled: by --vary, or since the input is a single number.
    """
    study, found = evaluators.problem.study, {}
    if study.vary or study.exhaustive or evaluators.whole:
        return {}
    for fmt in {chunk.fmt for chunk in chunks}:
        evaluator = evaluators.main(fmt)
        count, size = sum(x.count for x in chunks if x.fmt == fmt), evaluator.space.size
        if size > 1 and not evaluator.reference.is_large:
            found[fmt] = math.ceil(count * max(1 / _MOST_POINTS, size / _MOST_NUMBERS))
    return found


def by_length(
    parts: Sequence[KeptPoints], case: WorstCase, key: Key
) -> dict[int | None, KeptPoints]:
    """The points that have a case's settings and this row, joined for each row length."""
    groups: dict[int | None, list[KeptPoints]] = {}
    for part in parts:
        if part.settings == repr(case.settings) and key in part.errors and len(part.reach):
            groups.setdefault(part.length, []).append(part)
    return {
        length: replace(joined(own), batch=concatenate([x.batch for x in own]))
        for length, own in groups.items()
    }


def joined(parts: Sequence[KeptPoints]) -> KeptPoints:
    """The reaches and errors of several parts, without their inputs, whose shapes may differ."""
    errors = {
        k: Errors(*map(np.concatenate, zip(*(x.errors[k] for x in parts), strict=True)))
        for k in parts[0].errors
        if all(k in x.errors for x in parts)
    }
    reach = np.concatenate([x.reach for x in parts])
    return replace(parts[0], batch={}, reach=reach, errors=errors)
