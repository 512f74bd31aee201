"""An update repeated on its own results, beside the exact trajectory.

Each step may be within half an ulp, and yet the state may never move.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation import allowances
from stablab.evaluation.accuracy import norms
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.examples import ordinary
from stablab.evaluation.float64_reference import Float64Reference
from stablab.evaluation.formula import in_format
from stablab.evaluation.function import BoundFunction
from stablab.formats import FLOAT64, Array
from stablab.tracing import finfo
from stablab.tracing.calling import AlwaysRaises, leaves
from stablab.truth.ladder import Batch, batch_size
from stablab.truth.trajectories import Trajectory

MOST_NUMBERS = 2**24  # of all steps' states
_WANTED_NUMBERS, _MOST_POINTS, _MARKS = 24, 5, 32
_WIDEST = 2.0**-20  # radius of a certified state, as a share of its norm


@dataclass(frozen=True)
class Drift:
    """One state of one function. Its arrays are (marks, points, elements)."""

    marks: Array  # numbers of steps, from 0 to the last
    computed: Array
    exact: Array
    radius: Array | None  # of the last exact states, if those are certified

    @property
    def sizes(self) -> Array:
        """Each point's state, at the start or at the end."""
        return np.maximum(norms(self.exact[0]), norms(self.exact[-1]))

    @property
    def movement(self) -> Array:
        """The exact distance from the start, at each mark and point."""
        return np.array([norms(x - self.exact[0]) for x in self.exact])

    @property
    def progress(self) -> Array:
        """How far the computed state has come along the exact movement."""
        with np.errstate(all="ignore"):
            directions = (self.exact - self.exact[0]) / self.movement[..., None]
            return np.vecdot(self.computed - self.exact[0], np.nan_to_num(directions))

    @property
    def errors(self) -> Array:
        """Each point's distance from the exact state, at the end."""
        with np.errstate(all="ignore"):
            return norms(self.computed[-1] - self.exact[-1])

    @property
    def is_judged(self) -> Array:
        bounded = True if self.radius is None else np.isfinite(self.radius).all(axis=1)
        return np.asarray(np.isfinite(self.exact).all(axis=(0, 2)) & bounded)

    @property
    def is_lost(self) -> Array:
        lost = allowances.is_lost(self.progress[-1], self.movement[-1], self.errors, self.sizes)
        return self.is_judged & lost


def compensations(drifts: Mapping[str, Drift], eps: float) -> list[str]:
    """The states that hold only the others' rounding errors, as in Kahan's summation."""
    largest = max(np.abs(x.exact).max() for x in drifts.values())
    return [
        name
        for name, x in drifts.items()
        if np.abs(x.exact[1:]).max() / _WIDEST < np.abs(x.computed[1:]).max() < 2 * eps * largest
    ][: len(drifts) - 1]


def starts(evaluator: Evaluator, states: Mapping[str, int]) -> dict[str, Array]:
    """A few typical inputs. A recorded average is near its target, so they are mixed apart."""
    space = evaluator.space
    size = min(np.prod(space.domains[name].shape, dtype=int) for name in states)
    count = np.clip(_WANTED_NUMBERS // size, 1, _MOST_POINTS) if space.drawn else 1
    batch = ordinary(space, int(count))
    if space.samples and evaluator.reference.elementwise_size:
        for name in (k for k in states if k in space.drawn):
            batch[name] = np.roll(batch[name], 1)

    def undefined(points: Batch) -> int:
        values = evaluator.reference.function.compute(points, False).values
        return sum(int(np.count_nonzero(y != y)) for y in values)

    for name in (k for k in states if k in space.drawn and batch_size(batch)):
        positive = {**batch, name: np.abs(batch[name])}  # as a second moment is
        if space.admits(positive).all() and undefined(positive) < undefined(batch):
            batch = positive
    return batch


def measure(
    evaluator: Evaluator, states: Mapping[str, int], start: Batch, steps: int
) -> list[dict[str, Drift]]:
    """For each function, the drift of each state."""
    if (numbers := steps * sum(start[name].size for name in states)) > MOST_NUMBERS:
        raise StablabError(
            f"{steps:,} steps of this state have {numbers:,} numbers, over the limit of "
            f"{MOST_NUMBERS:,}. Give fewer --steps, or a smaller --shape"
        )
    marks = np.unique([0, *np.geomspace(1, steps, _MARKS).round().astype(int)])
    exact, radii = _exact(evaluator, states, start, marks)
    shape = len(marks), batch_size(start), -1
    found = []
    for function in evaluator.functions:
        computed = _repeated(function, states, start, marks)
        pairs = {k: (computed[k].reshape(shape), exact[k].reshape(shape)) for k in states}
        found.append({k: Drift(marks, *pair, radii.get(k)) for k, pair in pairs.items()})
    return found


def _exact(
    evaluator: Evaluator, states: Mapping[str, int], start: Batch, marks: Array
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The states at the marks; and the last ones' radii, if they could be verified."""
    reference, formula = evaluator.reference, evaluator.reference.formula
    if isinstance(reference, Float64Reference):
        with finfo.replayed(reference.run.limits):
            return _repeated(reference.run.wide, states, start, marks), {}
    assert formula is not None
    if formula.root.tests:  # a later state may go another way through its conditions
        return _repeated(reference.function.in_format(FLOAT64), states, start, marks), {}
    trace = formula.root.trace
    trajectory = Trajectory(trace.inputs, {k: trace.outputs[n] for k, n in states.items()})
    path = trajectory.approximate(start, marks[-1])
    exact = {name: x[marks] for name, x in path.items()}
    if not reference.elementwise_size:
        return exact, {}
    radii = {k: x.reshape(len(x), -1) for k, x in trajectory.radii(start, path).items()}
    largest = np.max([np.abs(x).reshape(len(x), len(x[0]), -1) for x in exact.values()], (0, 1, 3))
    is_narrow = [
        (x.max(axis=1) <= _WIDEST * largest) | ~np.isfinite(largest) for x in radii.values()
    ]
    return exact, radii if np.all(is_narrow) else {}


def _repeated(
    function: BoundFunction, states: Mapping[str, int], start: Batch, marks: Array
) -> dict[str, Array]:
    """The real states at the marks. Each keeps the type that comes back, as in a real loop."""
    places = {function.names.index(name): n for name, n in states.items()}

    def repeat(count: int, *arrays: Any) -> dict[int, Any]:
        current = list(arrays)
        for _ in range(count):
            outputs = leaves(function.callable(*current))
            for place, n in places.items():
                current[place] = outputs[n]
        return {place: current[place] for place in places}

    found = {name: np.full((len(marks), *start[name].shape), np.nan) for name in states}
    arguments = in_format(start, function.names, function.fmt)
    with suppress(AlwaysRaises):
        for mark, count in enumerate(np.diff(marks, prepend=0)):
            values = function.adapter.run_plainly(partial(repeat, count), arguments).values
            for name, x in zip(states, values, strict=True):
                arguments[name] = found[name][mark] = x.reshape(start[name].shape)
    return found
