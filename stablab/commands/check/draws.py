"""A baseline's inputs: how they were drawn, and drawing them again for code that has changed.

A sweep's inputs depend on the function, through its constants and shapes, so those are recorded.
"""

import hashlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import msgspec
import numpy as np

from stablab.commands.check.baseline import MOST_INPUTS, Draw, Part
from stablab.commands.sweep.sweeper import Sweeper
from stablab.errors import StablabError
from stablab.evaluation.drawing import (
    FAMILIES,
    TYPICAL_INPUTS,
    Chunk,
    cotangents,
    draw_arguments,
    generator_of,
)
from stablab.evaluation.evaluator import Evaluation, Evaluator
from stablab.evaluation.problem import Problem
from stablab.evaluation.resolve import resolve
from stablab.evaluation.space import InputSpace
from stablab.formats import Array, Format, spread
from stablab.inputs import literals
from stablab.options.study import Study
from stablab.results.rows import jsonable
from stablab.truth.ladder import Batch

_MOST_NUMBERS = 2**24


def recorded_chunks(sweeper: Sweeper, fmt: Format) -> list[Chunk]:
    """All of a format's chunks; or of a very long sweep, some from all over it."""
    chunks, problem = [x for x in sweeper.chunks if x.fmt == fmt], sweeper.evaluators.problem
    numbers = sum(math.prod(domain.shape) for domain in problem.domains(chunks[0].length).values())
    most = min(MOST_INPUTS, _MOST_NUMBERS // numbers)
    if sum(chunk.count for chunk in chunks) <= most:
        return chunks
    return [chunks[n] for n in spread(len(chunks), max(most // max(c.count for c in chunks), 1))]


def describe(sweeper: Sweeper, fmt: Format) -> tuple[str, Draw]:
    """A key for how a format's inputs were drawn, and that record itself."""
    evaluator, problem, study = (
        sweeper.evaluators.main(fmt),
        sweeper.evaluators.problem,
        sweeper.study,
    )
    parts = [_part(chunk, sweeper.evaluation(chunk)) for chunk in recorded_chunks(sweeper, fmt)]
    draw = Draw(
        study.seed,
        study.samples,
        {
            name: list(study.shape[name]) if name in study.shape else None
            for name in problem.arguments
        },
        {name: tuple(jsonable(ends)) for name, ends in study.range.items()},
        list(study.assume),
        bool(evaluator.reference.elementwise_size),
        parts,
        dict(problem.arguments) if problem.has_users_code else {},
        study.reach,
    )
    return f"{evaluator.fmt.name} {hashlib.sha256(msgspec.json.encode(draw)).hexdigest()[:8]}", draw


def _part(chunk: Chunk, evaluation: Evaluation) -> Part:
    problem, study = evaluation.evaluator.problem, evaluation.evaluator.problem.study
    own = {k: repr(x) for k, x in chunk.settings.items() if k not in study.set or k in study.vary}
    space = evaluation.evaluator.space
    constants = [*space.constants] if FAMILIES in dict(chunk.parts) else []
    digest = _digest(evaluation.batch, problem.arguments)
    recipe = chunk.number, chunk.length, list(chunk.parts), chunk.start, own
    return Part(*recipe, constants, digest, [*space.matrices])


def _digest(batch: Batch, names: Iterable[str]) -> str:
    """A hash of a batch's leading bits, since another machine's `exp2` may differ in the last."""
    digest = hashlib.sha256()
    for name in names:
        fraction, exponent = np.frexp(np.nan_to_num(batch[name].astype(np.float64)))
        rough = np.ldexp(np.rint(fraction * 2**8), exponent - 9) + 0.0
        digest.update(rough.astype("<f8").tobytes())
    return digest.hexdigest()[:8]


def as_recorded(study: Study, recorded: Sequence[Draw], update: bool) -> Study:
    """The study with a baseline's arguments, and with its reach unless another is asked for.

    Until an update it also keeps the baseline's sources, or unchanged code would meet new inputs.
    """
    draw = max(recorded, key=lambda x: len(x.arguments))
    sources = {source for x in recorded for part in x.parts for source, _ in part.sources}
    return study.replace(
        pinned=draw.arguments,
        reach=study.reach or draw.reach,
        families_only=not update and TYPICAL_INPUTS not in sources,
    )


def is_alike(draw: Draw, study: Study) -> bool:
    """Whether a study has the recorded shapes and ranges, on which a relative error depends."""
    shapes = [tuple(shape) for shape in draw.shapes.values() if shape is not None]
    ranges = [tuple(map(float, ends)) for ends in draw.ranges.values()]
    return (sorted(shapes), sorted(ranges), sorted(draw.assume)) == tuple(
        map(sorted, (study.shape.values(), study.range.values(), study.assume))
    )


def renaming(draw: Draw, arguments: Collection[str]) -> dict[str, str]:
    """Each recorded argument's name now: the same, or else that of the new one in its order."""
    old, new = (
        [k for k in a if k not in b]
        for a, b in [(draw.shapes, arguments), (arguments, draw.shapes)]
    )
    renamed = dict(zip(old, new, strict=True)) if len(old) == len(new) else {}
    return {name: renamed.get(name, name) for name in draw.shapes}


class RecordedInputs:
    """A baseline's inputs, judged for the code as it is now."""

    def __init__(self, sweeper: Sweeper, fmt: Format, draw: Draw) -> None:
        self.sweeper, self.evaluators, self.fmt, self.draw = sweeper, sweeper.evaluators, fmt, draw
        self._names = renaming(draw, self.evaluators.problem.arguments)
        self._evaluations: dict[int, Evaluation | None] = {}

    def __iter__(self) -> Iterator[tuple[Evaluation | None, slice]]:
        """Each part, with its place among the inputs. None if it cannot be drawn or judged."""
        start = 0
        for place, part in enumerate(self.draw.parts):
            own = slice(start, start := start + part.count)
            if self._is_left_out(part):
                continue
            if place not in self._evaluations:
                try:
                    self._evaluations[place] = self._evaluation(part)
                except (StablabError, LookupError, ValueError, AssertionError):
                    self._evaluations[place] = None  # the study or the function no longer takes it
            yield self._evaluations[place], own

    def _is_left_out(self, part: Part) -> bool:
        """A value of --vary that the study has dropped, or a row too long for the new formula."""
        vary, lengths = self.evaluators.problem.study.vary, self.evaluators.long_rows
        if any(k in vary and text not in map(repr, vary[k]) for k, text in part.settings.items()):
            return True
        return not vary and bool(lengths) and (part.length or 0) > max(lengths)

    @cached_property
    def _problem(self) -> Problem:
        """The study as it was."""
        draw, names, now = self.draw, self._names, self.evaluators.problem.study
        then = now.replace(
            seed=draw.seed,
            pinned={names.get(k, k): x for k, x in draw.arguments.items()},
            shape={names[k]: tuple(shape) for k, shape in draw.shapes.items() if shape is not None},
            range={names[k]: (float(low), float(high)) for k, (low, high) in draw.ranges.items()},
            assume=tuple(draw.assume) if all(k == x for k, x in names.items()) else now.assume,
        )
        return resolve(then)

    def _evaluation(self, part: Part) -> Evaluation | None:
        recorded = {name: literals.parse(text) for name, text in part.settings.items()}
        settings = self.evaluators.problem.study.settings_over(recorded)
        chunk = Chunk(self.fmt, part.length, (*part.sources,), part.number, part.start, settings)
        problem, order = self._problem, list(self._names.values())
        domains = {name: problem.domains(part.length)[name] for name in order}
        matrices = [self._names[name] for name in part.matrices]
        space = InputSpace(
            problem, self.fmt, part.length, settings, domains, part.constants, matrices=matrices
        )
        rng = generator_of(problem, chunk)
        batch, _ = draw_arguments(space, rng, chunk)
        if _digest(batch, order) != part.digest:
            return None
        evaluator = self._evaluator(chunk, batch)
        batch = {
            k: batch[k].reshape(chunk.count, *d.shape) for k, d in evaluator.space.domains.items()
        }
        if evaluator.with_gradients:
            batch |= cotangents(evaluator.reference, rng, chunk.count, self.draw.elementwise)
        kept = self.sweeper.kept.get((self.fmt, chunk.number))
        if kept and repr(kept.evaluator.space.settings) == repr(settings):
            same = (np.array_equal(x, batch[k], equal_nan=True) for k, x in kept.batch.items())
            return kept if all(same) else evaluator(batch, chunk.reach)
        return evaluator(batch, chunk.reach)

    def _evaluator(self, chunk: Chunk, batch: Mapping[str, Array]) -> Evaluator:
        """The evaluator that passes single numbers as the function now takes them."""
        length = chunk.length
        if all(x[0].size == 1 for x in batch.values()):
            usual = self.evaluators.problem.domains(self.evaluators.length).values()
            length = self.evaluators.length if all(math.prod(d.shape) == 1 for d in usual) else None
        return self.evaluators.get(self.fmt, length, chunk.settings)
