"""Drawing a chunk of inputs, which depends on nothing but the study and its seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation import exhaustive
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.problem import Problem, generate
from stablab.evaluation.reach import EXTREME, PLAUSIBLE, TYPICAL
from stablab.evaluation.realistic import hard_matrices, plausible, shifted, typical
from stablab.evaluation.reference import Reference
from stablab.evaluation.samples import without_broken
from stablab.evaluation.space import InputSpace
from stablab.evaluation.stats import LARGEST_INPUT, ROW_LENGTH, Axis
from stablab.formats import Array, Format
from stablab.graph.node import LARGE
from stablab.inputs import families
from stablab.ops.op import Sweep
from stablab.truth.ladder import Batch, batch_size, concatenate, subset
from stablab.truth.program import cotangent_name

# Sources of inputs, beside the places of an op's own sweeps.
FAMILIES, LONG_ROWS, EVERY_VALUE, TYPICAL_INPUTS, PLAUSIBLE_INPUTS, SHIFTED = range(-1, -7, -1)
MATRICES = -7
# The furthest reach of a source's inputs, unless that is PLAUSIBLE.
_REACHES = {FAMILIES: EXTREME, EVERY_VALUE: EXTREME, MATRICES: EXTREME, TYPICAL_INPUTS: TYPICAL}

_POOL_POINTS, _POOL_NUMBERS = 512, 2**12
_REDRAWS = 24
_WORTH_SORTING = 2**13


@dataclass(frozen=True)
class Chunk:
    """A batch of a sweep's inputs, as the recipe that draws it."""

    fmt: Format
    length: int | None
    parts: tuple[tuple[int, int], ...]  # each source, and how many inputs it gives
    number: int = 0  # within the format
    start: int = 0  # within the user's data, or among the format's values
    settings: Mapping[str, Any] = field(default_factory=dict)
    varied: tuple[str, float] | None = None  # the axis and the place on it, with --vary

    @property
    def count(self) -> int:
        return sum(count for _, count in self.parts)

    @property
    def reach(self) -> Array:
        """For each point, the furthest reach that its source draws."""
        reaches = [_REACHES.get(source, PLAUSIBLE) for source, _ in self.parts]
        return np.repeat(np.array(reaches, np.int8), [count for _, count in self.parts])


def own_sweeps(problem: Problem) -> Sequence[Sweep]:
    """An op's sweeps give way to the user's ranges, data, generator or assumptions."""
    study = problem.study
    replaced = study.range or study.data or study.inputs or study.at or study.assume
    replaced = replaced or study.domain or problem.samples
    return problem.op.sweeps if problem.op and problem.has_op_arguments and not replaced else ()


def draw(evaluator: Evaluator, chunk: Chunk) -> tuple[dict[str, Array], list[Axis]]:
    """A chunk's arguments and cotangents, and the axes that they lie along."""
    rng = generator_of(evaluator.problem, chunk)
    batch, axes = draw_arguments(evaluator.space, rng, chunk)
    if evaluator.with_gradients:
        batch |= cotangents(evaluator.reference, rng, chunk.count)
    return batch, axes


def generator_of(problem: Problem, chunk: Chunk) -> np.random.Generator:
    return np.random.default_rng([problem.study.seed, chunk.fmt.seed, chunk.number])


def given_count(space: InputSpace) -> int | None:
    """How many inputs there are, if the user's data or fixed values settle that."""
    study = space.problem.study
    if study.data:
        return batch_size(study.data) * _inputs_per_row(space, study.data)
    return 1 if all(name in space.problem.fixed for name in space.domains) else None


def draw_arguments(
    space: InputSpace, rng: np.random.Generator, chunk: Chunk
) -> tuple[dict[str, Array], list[Axis]]:
    """Draw a chunk's arguments. Baselines repeat this, so what a source draws never changes."""
    problem, every_value = space.problem, chunk.parts[0][0] == EVERY_VALUE
    if every_value:
        name = exhaustive.swept_argument(problem)
        values = space.fmt.at_ordinal(np.arange(chunk.start, chunk.start + chunk.count))
        batch = {name: values.reshape(-1, *space.domains[name].shape)}
        axes = [Axis(name, slice(None), values, space.marks)]
    else:
        batch, axes = _draw_parts(space, rng, chunk)
    given = _given(space, rng, chunk.start, chunk.count)
    batch = space.typed({**batch, **given})
    if problem.assumptions and not every_value and given.keys() != batch.keys():
        batch = _redrawn(space, rng, chunk, batch, given)
    return batch, axes


def varied_inputs(evaluator: Evaluator) -> dict[str, Array]:
    """Inputs of every family that the study admits, the same for every seed."""
    space, rng = evaluator.space, np.random.default_rng(0)
    if space.size > LARGE:  # so many numbers lie on both sides of most thresholds
        return dict(evaluator.reference.function.examples)
    count = int(np.clip(_POOL_NUMBERS // space.size, 2, _POOL_POINTS))
    count = min(count, given_count(space) or count)
    source = FAMILIES if space.problem.study.reach in (None, "extreme") else PLAUSIBLE_INPUTS
    batch, _ = _draw_parts(space, rng, Chunk(space.fmt, space.length, ((source, count),)))
    batch = space.typed({**batch, **_given(space, rng, 0, count)})
    admitted = subset(batch, rng.permutation(np.flatnonzero(space.admits(batch))))
    return concatenate([admitted, evaluator.reference.function.examples])


def _redrawn(
    space: InputSpace, rng: np.random.Generator, chunk: Chunk, batch: dict[str, Array], given: Batch
) -> dict[str, Array]:
    """The batch with other draws in place of those that --assume rules out, where possible."""
    batch = {name: x.copy() for name, x in batch.items()}
    missing = np.flatnonzero(~space.admits(batch))
    for attempt in range(_REDRAWS):
        if not len(missing):
            break
        fresh, _ = _draw_parts(space, rng, chunk)
        # A long row is seldom all of one sign by chance.
        fresh = (fresh, *families.of_one_sign(fresh, space.domains))[attempt % 3]
        fresh = space.typed({**fresh, **given})
        admitted = np.flatnonzero(space.admits(fresh))
        if given.keys() <= space.problem.fixed.keys():
            sources, places = _matched(rng.permutation(admitted), missing, chunk.reach)
        else:  # each of the user's samples keeps its place
            sources = places = np.intersect1d(admitted, missing)
        for name, x in batch.items():
            x[places] = fresh[name][sources]
        missing = np.setdiff1d(missing, places)
    return batch


def _matched(offered: Array, wanted: Array, reach: Array) -> tuple[Array, Array]:
    """As many pairs of an offered point and a wanted one as there are, each of one reach."""
    pairs = [
        pair
        for own in (TYPICAL, PLAUSIBLE, EXTREME)
        for pair in zip(offered[reach[offered] == own], wanted[reach[wanted] == own], strict=False)
    ]
    return tuple(np.reshape(np.array(pairs, int), (-1, 2)).T)


def _draw_parts(
    space: InputSpace, rng: np.random.Generator, chunk: Chunk
) -> tuple[dict[str, Array], list[Axis]]:
    parts, axes, start = [], [], 0
    for source, count in chunk.parts:
        batch, label, values, marks = _draw_part(space, rng, source, count, chunk.start + start)
        batch = space.constrained(batch, rng)
        if count >= _WORTH_SORTING:
            batch, values = _in_order(batch, values)
        parts.append(batch)
        if chunk.varied:
            label, values, marks = chunk.varied[0], np.full(count, chunk.varied[1]), {}
        points = slice(start, start := start + count)
        axes.append(Axis(label, points, values, marks, source >= 0 and not chunk.varied))
    batch = {name: np.concatenate([part[name] for part in parts]) for name in space.domains}
    if space.samples:  # whose -inf is a mask
        return batch, axes
    largest = space.fmt.max
    return batch | {k: np.clip(batch[k], -largest, largest) for k in space.wrt}, axes


def _in_order(batch: dict[str, Array], axis: Array | None) -> tuple[dict[str, Array], Array | None]:
    """The batch sorted, if it is of single numbers. Later steps then run faster."""
    (name, values), *others = batch.items()
    flat = values.ravel()
    if others or len(flat) != len(values) or not (axis is None or np.array_equal(axis, flat)):
        return batch, axis
    flat = np.sort(flat)
    return {name: flat.reshape(values.shape)}, None if axis is None else flat


def _draw_part(
    space: InputSpace, rng: np.random.Generator, source: int, count: int, start: int
) -> tuple[dict[str, Array], str, Array | None, Mapping[str, float]]:
    problem, fmt, domains = space.problem, space.fmt, space.domains
    if source == LONG_ROWS:
        return (
            families.long_rows(rng, fmt, domains, count),
            ROW_LENGTH,
            np.full(count, space.length),
            {},
        )
    if source == SHIFTED:
        return shifted(space, rng, count, start), LARGEST_INPUT, None, space.marks
    if source == MATRICES:
        return hard_matrices(space, rng, count), LARGEST_INPUT, None, space.marks
    if source in (FAMILIES, TYPICAL_INPUTS, PLAUSIBLE_INPUTS):
        # Only the reference's, so that a target gets the same inputs whatever stands beside it.
        constants = space.constants
        floats = [name for name in space.wrt if name not in problem.weights]
        single = len(floats) == 1 and math.prod(domains[floats[0]].shape) == 1
        marks = {} if own_sweeps(problem) else space.marks  # an op knows which cliffs are its own
        label = floats[0] if single else LARGEST_INPUT
        if source != FAMILIES:
            realistic = typical if source == TYPICAL_INPUTS else plausible
            return realistic(space, rng, count), label, None, marks
        any_order = count >= _WORTH_SORTING
        return families.draw(rng, fmt, domains, count, constants, any_order), label, None, marks
    sweep = own_sweeps(problem)[source]
    request = space.request(rng, count)
    with np.errstate(all="ignore"):
        drawn, axis = sweep.draw(request)
    batch = {
        k: x[rng.integers(len(x), size=count)] for k, x in families.benign(fmt, domains, 64).items()
    }
    for name, values in drawn.items():
        mine = problem.op_names[name]
        batch[mine] = np.broadcast_to(values, (count, *domains[mine].shape))
    return batch, sweep.axis, np.asarray(axis, float), sweep.marks(fmt, request.settings)


def _flat_if_needed(space: InputSpace, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
    """The arrays with each element as an input of its own, if inputs are single numbers."""
    if space.length is not None:
        return arrays
    rank = max(x.ndim for x in arrays.values())
    padded = (x.reshape(len(x), *(1,) * (rank - x.ndim), *x.shape[1:]) for x in arrays.values())
    return {k: x.reshape(-1, 1) for k, x in zip(arrays, np.broadcast_arrays(*padded), strict=True)}


def _inputs_per_row(space: InputSpace, arrays: Mapping[str, Array]) -> int:
    return batch_size(_flat_if_needed(space, subset(arrays, slice(1))))


def _given(space: InputSpace, rng: np.random.Generator, start: int, count: int) -> dict[str, Array]:
    problem, study = space.problem, space.problem.study
    given: dict[str, Array] = {}
    if problem.generator:
        each = _inputs_per_row(space, problem.generated)
        generated = generate(problem.generator, rng, math.ceil(count / each))
        if any(generated[k].shape[1:] != x.shape[1:] for k, x in problem.generated.items()):
            raise StablabError("the --inputs function must return the same shapes each time")
        given |= {name: x[:count] for name, x in _flat_if_needed(space, generated).items()}
    if study.data:
        # Only this chunk's rows are flattened, since broadcasting copies them.
        each = _inputs_per_row(space, study.data)
        rows = subset(study.data, slice(start // each, math.ceil((start + count) / each)))
        data = subset(_flat_if_needed(space, rows), slice(start % each, start % each + count))
        given |= without_broken(data, space.wrt, space.fmt)
    for name, values in problem.fixed.items():
        given[name] = np.tile(
            values.reshape(space.domains[name].shape),
            (count, *(1,) * len(space.domains[name].shape)),
        )
    return given


def cotangents(
    reference: Reference, rng: np.random.Generator, count: int, elementwise: bool | None = None
) -> dict[str, Array]:
    """Weights on the outputs. `elementwise` overrides what the reference says of itself."""
    study, shapes = reference.space.problem.study, reference.shapes
    choice = study.cotangent
    if choice is None:
        elementwise = bool(reference.elementwise_size) if elementwise is None else elementwise
        choice = "ones" if study.at or elementwise else "random"
    if isinstance(choice, str):
        make = np.ones if choice == "ones" else rng.standard_normal
        weights = [make((count, *shape)) for shape in shapes]
    else:
        try:
            each = [choice] if len(shapes) == 1 else choice
            arrays = [
                np.array(x, float).reshape(shape) for x, shape in zip(each, shapes, strict=True)
            ]
        except (TypeError, ValueError, OverflowError) as error:
            wanted = f"shape {shapes[0]}" if len(shapes) == 1 else f"a list with shapes {shapes}"
            raise StablabError(
                f"--cotangent must be ones, random, or {wanted}, like the output"
            ) from error
        if not all(np.isfinite(reference.fmt.round(x)).all() for x in arrays):
            raise StablabError(f"--cotangent must be finite in {reference.fmt.name}")
        weights = [np.repeat(x[None], count, axis=0) for x in arrays]
    return {cotangent_name(place): reference.fmt.round(x) for place, x in enumerate(weights)}
