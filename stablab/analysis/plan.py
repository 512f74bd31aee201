"""A sweep as a list of chunks, and the inputs of each. A chunk depends on nothing but the seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from stablab.analysis import exhaustive
from stablab.analysis.bench import Bench
from stablab.analysis.regions import LARGEST_INPUT, ROW_LENGTH
from stablab.analysis.samples import without_broken
from stablab.analysis.setup import Setup
from stablab.analysis.tally import Axis
from stablab.errors import StablabError
from stablab.formats import FORMATS, Array, Format
from stablab.inputs import families
from stablab.inputs.families import Domain
from stablab.ops.op import Sweep
from stablab.study import LENGTH
from stablab.truth.ladder import Batch, joined, size_of, subset
from stablab.truth.program import cotangent_name

# Sources of inputs, beside the places of an op's own sweeps.
FAMILIES, LONG_ROWS, EVERY_VALUE = -1, -2, -3

_CHUNK_POINTS, _CHUNK_ELEMENTS = 2**17, 2**19
_FEWEST_EXHAUSTIVE_CHUNKS = 4  # so that a slow function shows progress, and can be shared out
_POOL_POINTS, _POOL_NUMBERS = 512, 2**12
_REDRAWS = 24
_WORTH_SORTING = 2**13
_POINTS_PER_LENGTH = 4
_FEWEST_SAMPLES_FOR_LONG_ROWS = 200


class Source(Protocol):
    """What inputs are drawn for: a bench, or a baseline's record of one."""

    setup: Setup
    fmt: Format
    length: int | None
    settings: Mapping[str, Any]
    domains: dict[str, Domain]

    @property
    def wrt(self) -> list[str]: ...

    @property
    def constants(self) -> list[float]: ...

    @property
    def marks(self) -> dict[str, float]: ...


@dataclass(frozen=True)
class Chunk:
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


def own_sweeps(setup: Setup) -> Sequence[Sweep]:
    """An op's sweeps give way to the user's ranges, data, generator or assumptions."""
    study = setup.study
    replaced = study.range or study.data or study.inputs or study.at or study.assume
    return setup.op.sweeps if setup.op and setup.has_op_arguments and not replaced else ()


def plan(bench: Bench, long_rows: Sequence[int]) -> list[Chunk]:
    """`bench` has the shapes that most inputs have."""
    study = bench.setup.study
    if study.exhaustive:
        return _every_value(bench)
    if not study.vary:
        return _plan(bench, study.samples, long_rows)
    ((name, steps),) = study.vary.items()
    if name == LENGTH and bench.elementwise_size:
        raise StablabError("--vary length does not apply to an elementwise function")
    chunks: list[Chunk] = []
    for place, step in enumerate(steps):
        samples = max((study.samples + place) // len(steps), 1)
        for chunk in _plan(bench, samples, None, int(step) if name == LENGTH else None):
            settings = chunk.settings if name == LENGTH else {**chunk.settings, name: step}
            varied = ROW_LENGTH if name == LENGTH else name, step
            chunks.append(replace(chunk, number=len(chunks), settings=settings, varied=varied))
    return chunks


def _every_value(bench: Bench) -> list[Chunk]:
    exhaustive.check_elementwise(bench)
    places, settings = exhaustive.ordinals(bench.setup, bench.fmt), bench.setup.study.set
    most = min(max(math.ceil(len(places) / _FEWEST_EXHAUSTIVE_CHUNKS), 2**14), _CHUNK_POINTS)
    return [
        Chunk(
            bench.fmt,
            bench.length,
            ((EVERY_VALUE, min(most, places.stop - start)),),
            number,
            start,
            settings,
        )
        for number, start in enumerate(places[::most])
    ]


def _plan(
    bench: Bench, samples: int, long_rows: Sequence[int] | None, at_length: int | None = None
) -> list[Chunk]:
    """With `long_rows` of None, every input has the same length."""
    setup, study = bench.setup, bench.setup.study
    if study.data:
        count = len(next(iter(study.data.values()))) * _inputs_per_row(bench, study.data)
    elif all(name in study.at for name in setup.arguments):
        count = 1
    else:
        count = math.ceil(samples / (bench.elementwise_size or 1))
    sweeps = list(enumerate(own_sweeps(setup)))
    lengths = [(LONG_ROWS, n) for n in long_rows or ()] + [
        (k, n) for k, s in sweeps for n in s.lengths
    ]
    if long_rows is None or count < _FEWEST_SAMPLES_FOR_LONG_ROWS or not setup.shapes_are_free:
        lengths = []
    count -= _POINTS_PER_LENGTH * len(lengths)

    def settings_of(source: int) -> dict[str, Any]:
        own = sweeps[source][1].settings if source >= 0 else {}
        return {**study.set} if own.keys() & study.set.keys() else {**own, **study.set}

    aimed = [place for place, sweep in sweeps if not sweep.lengths]
    share = count // (2 * len(aimed)) if aimed else 0
    wanted = [(at_length or bench.length, source, share) for source in aimed]
    wanted += [(at_length or bench.length, FAMILIES, count - share * len(aimed))]
    wanted += [(length, source, _POINTS_PER_LENGTH) for source, length in lengths]
    size = sum(math.prod(d.shape) for d in setup.domains(at_length or bench.length).values())
    most = max(min(_CHUNK_POINTS, _CHUNK_ELEMENTS // size), 1)
    chunks: list[Chunk] = []
    for length, source, total in wanted:
        for start in range(0, total, most):
            part, settings = (source, min(most, total - start)), settings_of(source)
            last = chunks[-1] if chunks else None
            if (
                last
                and (last.length, last.settings) == (length, settings)
                and last.count + part[1] <= most
            ):
                chunks[-1] = Chunk(
                    last.fmt, length, (*last.parts, part), last.number, last.start, settings
                )
            else:
                chunks.append(Chunk(bench.fmt, length, (part,), len(chunks), start, settings))
    return chunks


def draw(bench: Bench, chunk: Chunk) -> tuple[dict[str, Array], list[Axis]]:
    """The chunk's arguments and cotangents, and the axes that they lie along."""
    rng = generator_of(bench.setup, chunk)
    batch, axes = draw_arguments(bench, rng, chunk)
    if any(quantity.is_gradient for quantity in bench.quantities):
        batch |= cotangents(bench, rng, chunk.count)
    return batch, axes


def generator_of(setup: Setup, chunk: Chunk) -> np.random.Generator:
    return np.random.default_rng(
        [setup.study.seed, list(FORMATS).index(chunk.fmt.name), chunk.number]
    )


def draw_arguments(
    bench: Source, rng: np.random.Generator, chunk: Chunk
) -> tuple[dict[str, Array], list[Axis]]:
    """Baselines repeat this, so what a source's number draws must stay the same."""
    setup, every_value = bench.setup, chunk.parts[0][0] == EVERY_VALUE
    if every_value:
        name = exhaustive.swept_argument(setup)
        values = bench.fmt.at_ordinal(np.arange(chunk.start, chunk.start + chunk.count))
        batch = {name: values.reshape(-1, *bench.domains[name].shape)}
        axes = [Axis(name, slice(None), values, bench.marks)]
    else:
        batch, axes = _draw_parts(bench, rng, chunk)
    given = _given(bench, rng, chunk.start, chunk.count)
    batch = setup.typed({**batch, **given}, bench.fmt)
    if setup.assumptions and not every_value and given.keys() != batch.keys():
        batch = _redrawn(bench, rng, chunk, batch, given)
    return batch, axes


def pool(bench: Bench) -> dict[str, Array]:
    """Varied inputs that the study admits, the same for every seed, for checks of the function."""
    study = bench.setup.study
    size = sum(math.prod(domain.shape) for domain in bench.domains.values())
    count = int(np.clip(_POOL_NUMBERS // size, 2, _POOL_POINTS))
    if study.data:
        count = min(
            count, len(next(iter(study.data.values()))) * _inputs_per_row(bench, study.data)
        )
    elif all(name in study.at for name in bench.domains):
        count = 1
    rng = np.random.default_rng(0)
    batch, _ = _draw_parts(bench, rng, Chunk(bench.fmt, bench.length, ((FAMILIES, count),)))
    batch = bench.setup.typed({**batch, **_given(bench, rng, 0, count)}, bench.fmt)
    return joined(
        [subset(batch, rng.permutation(np.flatnonzero(bench.admits(batch)))), bench.examples]
    )


def _redrawn(
    bench: Source, rng: np.random.Generator, chunk: Chunk, batch: dict[str, Array], given: Batch
) -> dict[str, Array]:
    """With other draws in place of those that --assume rules out, as far as there are any."""
    batch = {name: x.copy() for name, x in batch.items()}
    missing = np.flatnonzero(~bench.setup.admits(batch, bench.fmt, bench.settings))
    for attempt in range(_REDRAWS):
        if not len(missing):
            break
        fresh, _ = _draw_parts(bench, rng, chunk)
        # A long row is seldom all of one sign by chance.
        fresh = (fresh, *families.of_one_sign(fresh, bench.domains))[attempt % 3]
        fresh = bench.setup.typed({**fresh, **given}, bench.fmt)
        admitted = np.flatnonzero(bench.setup.admits(fresh, bench.fmt, bench.settings))
        if given.keys() <= bench.setup.study.at.keys():
            sources = rng.permutation(admitted)[: len(missing)]
            places = missing[: len(sources)]
        else:  # each of the user's samples keeps its place
            sources = places = np.intersect1d(admitted, missing)
        for name, x in batch.items():
            x[places] = fresh[name][sources]
        missing = np.setdiff1d(missing, places)
    return batch


def _draw_parts(
    bench: Source, rng: np.random.Generator, chunk: Chunk
) -> tuple[dict[str, Array], list[Axis]]:
    setup = bench.setup
    parts, axes, start = [], [], 0
    for source, count in chunk.parts:
        batch, label, values, marks = _draw_part(bench, rng, source, count)
        if setup.has_op_arguments:
            request = setup.request(rng, count, bench.fmt, bench.domains, bench.settings)
            batch = setup.constrained(batch, request)
        if count >= _WORTH_SORTING:
            batch, values = _in_order(batch, values)
        parts.append(batch)
        if chunk.varied:
            label, values, marks = chunk.varied[0], np.full(count, chunk.varied[1]), {}
        axes.append(Axis(label, slice(start, start := start + count), values, marks))
    batch = {name: np.concatenate([part[name] for part in parts]) for name in bench.domains}
    batch = {
        k: x if bench.domains[k].integer else np.clip(x, -bench.fmt.max, bench.fmt.max)
        for k, x in batch.items()
    }
    return batch, axes


def _in_order(batch: dict[str, Array], axis: Array | None) -> tuple[dict[str, Array], Array | None]:
    """Single numbers, sorted: each later step then runs faster, as its branches are predictable."""
    (name, values), *others = batch.items()
    flat = values.ravel()
    if others or len(flat) != len(values) or not (axis is None or np.array_equal(axis, flat)):
        return batch, axis
    flat = np.sort(flat)
    return {name: flat.reshape(values.shape)}, None if axis is None else flat


def _draw_part(
    bench: Source, rng: np.random.Generator, source: int, count: int
) -> tuple[dict[str, Array], str, Array | None, Mapping[str, float]]:
    setup, fmt, domains = bench.setup, bench.fmt, bench.domains
    if source == LONG_ROWS:
        return (
            families.long_rows(rng, fmt, domains, count),
            ROW_LENGTH,
            np.full(count, bench.length),
            {},
        )
    if source == FAMILIES:
        # Only the reference's, so that a target gets the same inputs whatever stands beside it.
        constants = bench.constants
        single = len(bench.wrt) == 1 and math.prod(domains[bench.wrt[0]].shape) == 1
        marks = {} if own_sweeps(setup) else bench.marks  # an op knows which cliffs are its own
        label = bench.wrt[0] if single else LARGEST_INPUT
        any_order = count >= _WORTH_SORTING
        return families.draw(rng, fmt, domains, count, constants, any_order), label, None, marks
    sweep = own_sweeps(setup)[source]
    request = setup.request(rng, count, fmt, domains, bench.settings)
    with np.errstate(all="ignore"):
        drawn, axis = sweep.draw(request)
    batch = {
        k: x[rng.integers(len(x), size=count)] for k, x in families.benign(fmt, domains, 64).items()
    }
    for name, values in drawn.items():
        mine = setup.op_names[name]
        batch[mine] = np.broadcast_to(values, (count, *domains[mine].shape))
    return batch, sweep.axis, np.asarray(axis, float), sweep.marks(fmt, request.settings)


def _flat_if_needed(bench: Source, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
    """Each element as an input of its own, where the bench takes single numbers."""
    if bench.length is not None:
        return arrays
    rank = max(x.ndim for x in arrays.values())
    padded = (x.reshape(len(x), *(1,) * (rank - x.ndim), *x.shape[1:]) for x in arrays.values())
    return {k: x.reshape(-1, 1) for k, x in zip(arrays, np.broadcast_arrays(*padded), strict=True)}


def _inputs_per_row(bench: Source, arrays: Mapping[str, Array]) -> int:
    return size_of(_flat_if_needed(bench, subset(arrays, slice(1))))


def _given(bench: Source, rng: np.random.Generator, start: int, count: int) -> dict[str, Array]:
    setup, study = bench.setup, bench.setup.study
    given: dict[str, Array] = {}
    if study.inputs:
        each = _inputs_per_row(bench, setup.generated)
        generated = setup.generate(rng, math.ceil(count / each))
        if any(generated[k].shape[1:] != x.shape[1:] for k, x in setup.generated.items()):
            raise StablabError("the --inputs function must return the same shapes each time")
        given |= {name: x[:count] for name, x in _flat_if_needed(bench, generated).items()}
    if study.data:
        # Only this chunk's rows are flattened, since broadcasting copies them.
        each = _inputs_per_row(bench, study.data)
        rows = subset(study.data, slice(start // each, math.ceil((start + count) / each)))
        data = subset(_flat_if_needed(bench, rows), slice(start % each, start % each + count))
        given |= without_broken(data, bench.wrt, bench.fmt)
    for name, values in study.at.items():
        given[name] = np.tile(
            values.reshape(bench.domains[name].shape),
            (count, *(1,) * len(bench.domains[name].shape)),
        )
    return given


def cotangents(
    bench: Bench, rng: np.random.Generator, count: int, elementwise: bool | None = None
) -> dict[str, Array]:
    """`elementwise` overrides what the bench says of the function."""
    study, shapes = bench.setup.study, bench.shapes
    choice = study.cotangent
    if choice is None:
        elementwise = bool(bench.elementwise_size) if elementwise is None else elementwise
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
        if not all(np.isfinite(bench.fmt.round(x)).all() for x in arrays):
            raise StablabError(f"--cotangent must be finite in {bench.fmt.name}")
        weights = [np.repeat(x[None], count, axis=0) for x in arrays]
    return {cotangent_name(place): bench.fmt.round(x) for place, x in enumerate(weights)}
