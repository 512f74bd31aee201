"""A failing row's witness as a baseline keeps it: short enough to read."""

import numpy as np

from stablab.analysis.bench import Bench
from stablab.analysis.replay import Inputs, witness_of
from stablab.analysis.tally import Key
from stablab.formats import Array
from stablab.gate.evidence import Trial
from stablab.gate.records import PERIODS, Codec, Record
from stablab.gate.rules import level_of
from stablab.result import Row
from stablab.truth.ladder import Batch


def witness(codec: Codec, key: Key, row: Row) -> Record | None:
    """The row's witness; or if it is long, a repeating part of it that fails too."""
    if (whole := witness_of(codec.lab, row)) is None:
        return None
    for period in (None, *PERIODS):
        batch = _repeating(whole.bench, whole.batch, period) if period else whole.batch
        record = codec.write(Inputs(whole.bench, batch), with_cotangent=key[1].is_gradient)
        if (point := record and codec.read(record)) and Trial(
            codec.lab, point.bench, point.batch
        ).convict(key, level_of(row), margin=1):
            return record
    return None


def _repeating(bench: Bench, batch: Batch, period: int) -> dict[str, Array]:
    """Each long array as repeats of the stretch that holds its largest element."""

    def repeat(x: Array) -> Array:
        start = min(int(np.abs(x).argmax()) // period * period, x.size - period)
        return np.resize(x.ravel()[start : start + period], x.shape)

    return {
        name: np.array([repeat(x) for x in points])
        if points[0].size > period and not (name in bench.domains and bench.setup.is_given(name))
        else points
        for name, points in batch.items()
    }
