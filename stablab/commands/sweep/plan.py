"""A sweep's plan: how its samples are shared among the sources of inputs, and cut into chunks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stablab.errors import StablabError
from stablab.evaluation import exhaustive
from stablab.evaluation.drawing import (
    EVERY_VALUE,
    FAMILIES,
    LONG_ROWS,
    Chunk,
    given_count,
    own_sweeps,
)
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.stats import ROW_LENGTH
from stablab.options.parsers import LENGTH

_CHUNK_POINTS, _CHUNK_ELEMENTS = 2**17, 2**19
_FEWEST_EXHAUSTIVE_CHUNKS = 4  # so that a slow function shows progress, and can be shared out
_POINTS_PER_LENGTH = 4
_FEWEST_SAMPLES_FOR_LONG_ROWS = 200


def plan(evaluator: Evaluator, long_rows: Sequence[int]) -> list[Chunk]:
    """The chunks of one format. `evaluator` has the shapes that most inputs have."""
    study = evaluator.problem.study
    if study.exhaustive:
        return _every_value(evaluator)
    if not study.vary:
        return _plan(evaluator, study.samples, long_rows)
    ((name, steps),) = study.vary.items()
    if name == LENGTH and evaluator.reference.elementwise_size:
        raise StablabError("--vary length does not apply to an elementwise function")
    chunks: list[Chunk] = []
    for place, step in enumerate(steps):
        samples = max((study.samples + place) // len(steps), 1)
        for chunk in _plan(evaluator, samples, None, int(step) if name == LENGTH else None):
            settings = chunk.settings if name == LENGTH else {**chunk.settings, name: step}
            varied = ROW_LENGTH if name == LENGTH else name, step
            chunks.append(replace(chunk, number=len(chunks), settings=settings, varied=varied))
    return chunks


def _every_value(evaluator: Evaluator) -> list[Chunk]:
    exhaustive.check_elementwise(evaluator)
    places, settings = (
        exhaustive.ordinals(evaluator.problem, evaluator.fmt),
        evaluator.problem.study.set,
    )
    most = min(max(math.ceil(len(places) / _FEWEST_EXHAUSTIVE_CHUNKS), 2**14), _CHUNK_POINTS)
    return [
        Chunk(
            evaluator.fmt,
            evaluator.space.length,
            ((EVERY_VALUE, min(most, places.stop - start)),),
            number,
            start,
            settings,
        )
        for number, start in enumerate(places[::most])
    ]


def _plan(
    evaluator: Evaluator,
    samples: int,
    long_rows: Sequence[int] | None,
    at_length: int | None = None,
) -> list[Chunk]:
    """The chunks for this many samples. With `long_rows` of None, all have the same length."""
    problem, study = evaluator.problem, evaluator.problem.study
    per_call = evaluator.reference.elementwise_size or 1
    count = given_count(evaluator.space) or math.ceil(samples / per_call)
    sweeps = list(enumerate(own_sweeps(problem)))
    lengths = [(LONG_ROWS, n) for n in long_rows or ()] + [
        (k, n) for k, s in sweeps for n in s.lengths
    ]
    if long_rows is None or count < _FEWEST_SAMPLES_FOR_LONG_ROWS or not problem.shapes_are_free:
        lengths = []
    count -= _POINTS_PER_LENGTH * len(lengths)

    def settings_of(source: int) -> dict[str, Any]:
        own = sweeps[source][1].settings if source >= 0 else {}
        return {**study.set} if own.keys() & study.set.keys() else {**own, **study.set}

    aimed = [place for place, sweep in sweeps if not sweep.lengths]
    share = count // (2 * len(aimed)) if aimed else 0
    wanted = [(at_length or evaluator.space.length, source, share) for source in aimed]
    wanted += [(at_length or evaluator.space.length, FAMILIES, count - share * len(aimed))]
    wanted += [(length, source, _POINTS_PER_LENGTH) for source, length in lengths]
    size = sum(
        math.prod(d.shape) for d in problem.domains(at_length or evaluator.space.length).values()
    )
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
                chunks.append(Chunk(evaluator.fmt, length, (part,), len(chunks), start, settings))
    return chunks
