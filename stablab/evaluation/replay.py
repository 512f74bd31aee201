"""A batch with its evaluator, and a row's witness as such a batch again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stablab.evaluation.evaluator import Evaluation, Evaluator
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.reach import EXTREME
from stablab.evaluation.stored import loaded
from stablab.formats import FORMATS, Array
from stablab.results.rows import REACHES, Row
from stablab.truth.ladder import Batch, batch_size, concatenate, subset
from stablab.truth.program import cotangent_name


@dataclass(frozen=True)
class Inputs:
    """A batch, and the evaluator that it was drawn for."""

    evaluator: Evaluator
    batch: Batch
    reach: Array | int = EXTREME  # the furthest that each point may have, by its source

    def evaluate(self) -> Evaluation:
        return self.evaluator(self.batch, self.reach)

    def some(self, points: Array | slice) -> "Inputs":
        reach = np.broadcast_to(self.reach, batch_size(self.batch))[points]
        return Inputs(self.evaluator, subset(self.batch, points), reach)


def merged(parts: Sequence[Inputs]) -> list[Inputs]:
    """The same inputs, as one batch for each evaluator."""
    evaluators = dict.fromkeys(part.evaluator for part in parts if batch_size(part.batch))
    return [
        Inputs(b, concatenate([x.batch for x in parts if x.evaluator is b])) for b in evaluators
    ]


def witness_of(evaluators: Evaluators, row: Row) -> Inputs | None:
    """A row's witness as inputs; None if it has none, or the study none of its shape."""
    if (witness := row.witness) is None:
        return None
    arrays = {name: loaded(x) for name, x in witness.inputs.items()}
    arrays |= evaluators.problem.weights
    single = evaluators.length is None  # its witness may be copies of the one number
    for length in (evaluators.length, *(n for x in arrays.values() for n in x.shape)):
        domains = evaluators.problem.domains(length)
        if single or all(arrays[name].shape == d.shape for name, d in domains.items()):
            break
    else:
        return None
    evaluator = evaluators.get(
        FORMATS[row.dtype], length, evaluators.problem.study.settings_over(witness.settings)
    )
    shaped = {name: np.resize(arrays[name], (1, *d.shape)) for name, d in domains.items()}
    batch = evaluators.problem.typed(shaped, evaluator.fmt)
    if evaluator.with_gradients:
        weights = [witness.cotangent] if len(evaluator.reference.shapes) == 1 else witness.cotangent
        for place, shape in enumerate(evaluator.reference.shapes):
            own = 1.0 if witness.cotangent is None else weights[place]
            batch[cotangent_name(place)] = np.resize(loaded(own), (1, *shape))
    return Inputs(evaluator, batch, REACHES.index(row.reach) if row.reach else EXTREME)
