"""Inputs with the bench that judges them, and a witness as such inputs again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stablab.analysis.bench import Bench
from stablab.analysis.lab import Lab
from stablab.formats import FORMATS, Array
from stablab.result import Row
from stablab.truth.ladder import Batch, joined, size_of, subset
from stablab.truth.program import cotangent_name


@dataclass(frozen=True)
class Inputs:
    bench: Bench
    batch: Batch

    def some(self, points: Array | slice) -> "Inputs":
        return Inputs(self.bench, subset(self.batch, points))


def merged(parts: Sequence[Inputs]) -> list[Inputs]:
    """One batch for each bench."""
    benches = dict.fromkeys(part.bench for part in parts if size_of(part.batch))
    return [Inputs(b, joined([x.batch for x in parts if x.bench is b])) for b in benches]


def witness_of(lab: Lab, row: Row) -> Inputs | None:
    """None if the row has no witness, or the lab's study no input of its shape."""
    if (witness := row.witness) is None:
        return None
    arrays = {name: np.array(x, float) for name, x in witness.inputs.items()}
    single = lab.length is None  # its witness may be copies of the one number
    for length in (lab.length, *(n for x in arrays.values() for n in x.shape)):
        domains = lab.setup.domains(length)
        if single or all(arrays[name].shape == d.shape for name, d in domains.items()):
            break
    else:
        return None
    bench = lab.bench(FORMATS[row.dtype], length, lab.setup.study.settings_over(witness.settings))
    shaped = {name: np.resize(arrays[name], (1, *d.shape)) for name, d in domains.items()}
    batch = lab.setup.typed(shaped, bench.fmt)
    if any(quantity.is_gradient for quantity in bench.quantities):
        weights = [witness.cotangent] if len(bench.shapes) == 1 else witness.cotangent
        for place, shape in enumerate(bench.shapes):
            own = 1.0 if witness.cotangent is None else weights[place]
            batch[cotangent_name(place)] = np.resize(np.array(own, float), (1, *shape))
    return Inputs(bench, batch)
