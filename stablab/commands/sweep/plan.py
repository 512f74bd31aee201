"""A sweep's plan: how its samples are shared among the sources of inputs, and cut into chunks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation import exhaustive
from stablab.evaluation.drawing import (
    EVERY_VALUE,
    FAMILIES,
    LONG_ROWS,
    MATRICES,
    PLAUSIBLE_INPUTS,
    SHIFTED,
    TYPICAL_INPUTS,
    Chunk,
    given_count,
    own_sweeps,
)
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.stats import ROW_LENGTH
from stablab.options.budget import Budget
from stablab.options.parsers import LENGTH

_CHUNK_POINTS, _CHUNK_ELEMENTS = 2**17, 2**19
_FEWEST_EXHAUSTIVE_CHUNKS = 4  # so that a slow function shows progress, and can be shared out
_POINTS_PER_LENGTH = 4
_FEWEST_SAMPLES_FOR_LONG_ROWS = 200
_MOST_TYPICAL, _MOST_PLAUSIBLE, _MOST_SETTINGS = 256, 2048, 3
_MOST_EXTRA, _FIRST_EXTRA = 2**14, 2**30  # typical inputs, and the number of their first chunk
_FEW, _MOST_SHIFTED = 64, 8  # inputs of a large graph
_OVERRUN, _FEWEST_WANTED, _FEWEST, _FEWEST_IF_LARGE = 4, 50, 12, 2
_FOR_MATRICES = 64, 128  # the first two of those; it takes many inputs to meet each hard matrix


def plan(evaluator: Evaluator, long_rows: Sequence[int]) -> list[Chunk]:
    """The chunks of one format. `evaluator` has the shapes that most inputs have."""
    study = evaluator.problem.study
    if study.exhaustive:
        return _every_value(evaluator)
    total = study.samples
    if "samples" not in study.given:
        total = min(total, _affordable(evaluator))
    if not study.vary:
        return _plan(evaluator, total, long_rows)
    ((name, steps),) = study.vary.items()
    if name == LENGTH and evaluator.reference.elementwise_size:
        raise StablabError("--vary length does not apply to an elementwise function")
    chunks: list[Chunk] = []
    for place, step in enumerate(steps):
        samples = max((total + place) // len(steps), 1)
        for chunk in _plan(evaluator, samples, None, int(step) if name == LENGTH else None):
            settings = chunk.settings if name == LENGTH else {**chunk.settings, name: step}
            varied = ROW_LENGTH if name == LENGTH else name, step
            chunks.append(replace(chunk, number=len(chunks), settings=settings, varied=varied))
    return chunks


def typical_chunks(evaluator: Evaluator, planned: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """More typical inputs than a sweep planned: in rounds that double them, within a budget."""
    study, space = evaluator.problem.study, evaluator.space
    drawn = [x for x in planned if dict(x.parts).get(TYPICAL_INPUTS)]
    count = sum(dict(x.parts)[TYPICAL_INPUTS] for x in drawn)
    fewest = _FEWEST if evaluator.reference.is_large else _FEW
    most = np.clip(_affordable(evaluator) // _numbers_per_call(evaluator) * 4, fewest, _MOST_EXTRA)
    each, number = max(_CHUNK_ELEMENTS // space.size, 1), _FIRST_EXTRA
    while 0 < count < most and not study.data:
        chunks = []
        for like in drawn:  # with its length and settings
            wanted = -(-count // len(drawn))
            for done in range(0, wanted, each):
                parts = ((TYPICAL_INPUTS, min(each, wanted - done)),)
                chunks.append(replace(like, parts=parts, number=(number := number + 1)))
        count += sum(x.count for x in chunks)
        yield chunks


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
    per_call = _numbers_per_call(evaluator)
    count = given_count(evaluator.space) or math.ceil(samples / per_call)
    sweeps = list(enumerate(own_sweeps(problem))) if study.reach != "typical" else []
    sources = [TYPICAL_INPUTS, PLAUSIBLE_INPUTS] if problem.samples else [LONG_ROWS]
    sources = sources[: bool(problem.samples)] if study.reach == "typical" else sources
    lengths = [(source, n) for n in long_rows or () for source in sources]
    lengths += [(k, n) for k, s in sweeps for n in s.lengths]
    fewest = _FEWEST_SAMPLES_FOR_LONG_ROWS // (4 if problem.samples else 1)
    if long_rows is None or count < fewest or not problem.shapes_are_free:
        lengths = []
    count -= _POINTS_PER_LENGTH * len(lengths)

    def settings_of(source: int) -> dict[str, Any]:
        own = sweeps[source][1].settings if source >= 0 else {}
        return {**study.set} if own.keys() & study.set.keys() else {**own, **study.set}

    aimed = [place for place, sweep in sweeps if not sweep.lengths]
    share = count // (2 * len(aimed)) if aimed else 0
    usual = at_length or evaluator.space.length
    wanted = [(usual, source, share, settings_of(source)) for source in aimed]
    for source, total, own in _shares(evaluator, count - share * len(aimed)):
        wanted.append((usual, source, total, {**own, **study.set}))
    wanted += [(n, source, _POINTS_PER_LENGTH, settings_of(source)) for source, n in lengths]
    size = sum(math.prod(d.shape) for d in problem.domains(usual).values())
    most = max(min(_CHUNK_POINTS, _CHUNK_ELEMENTS // size), 1)
    chunks: list[Chunk] = []
    start = 0
    for length, source, total, settings in wanted:
        for done in range(0, total, most):
            part, last = (source, min(most, total - done)), chunks[-1] if chunks else None
            is_alike = last and (last.length, last.settings) == (length, settings)
            if last and is_alike and last.count + part[1] <= most:
                chunks[-1] = replace(last, parts=(*last.parts, part))
            else:
                chunks.append(Chunk(evaluator.fmt, length, (part,), len(chunks), start, settings))
            start += part[1]
    return chunks


def _shares(evaluator: Evaluator, count: int) -> list[tuple[int, int, Mapping[str, Any]]]:
    """How many inputs each general source draws, and with which recorded settings."""
    space = evaluator.space
    samples, reach = space.problem.samples, space.problem.study.reach
    if not space.drawn or (space.problem.study.families_only and not (samples or reach)):
        return [(FAMILIES, count, {})]
    if evaluator.reference.is_large and count <= _FEW:
        typical = count if reach == "typical" else math.ceil(count / 4)
        drawn = max(count - typical - _MOST_SHIFTED, 0)
        last = PLAUSIBLE_INPUTS if reach == "plausible" else FAMILIES
        return [
            (SHIFTED, count - typical - drawn, {}),
            (TYPICAL_INPUTS, typical, {}),
            (last, drawn, {}),
        ]
    typical = min(math.ceil(count / (8 if samples else 16)), _MOST_TYPICAL)
    plausible = min(
        count * 5 // 8 if samples or space.problem.study.budget.is_brief else count // 4,
        _MOST_PLAUSIBLE,
    )
    if own_sweeps(space.problem):  # which are its plausible inputs
        plausible = 0
    if reach in ("typical", "plausible"):
        typical, plausible = (count, 0) if reach == "typical" else (typical, count - typical)
    others = {repr(x.settings): x.settings for x in samples if x.settings}
    variants = [{}, *others.values()][: min(_MOST_SETTINGS, typical)]
    shares = [
        (source, (total + len(variants) - 1 - place) // len(variants), settings)
        for place, settings in enumerate(variants)
        for source, total in ((TYPICAL_INPUTS, typical), (PLAUSIBLE_INPUTS, plausible))
    ]
    shares.insert(2, (FAMILIES, count - typical - plausible, {}))
    if space.matrices and reach != "typical" and not own_sweeps(space.problem):
        # They take the place of a third of the other sources' inputs.
        thirds = [total // 3 * (source != TYPICAL_INPUTS) for source, total, _ in shares]
        shares = [(x, total - n, own) for (x, total, own), n in zip(shares, thirds, strict=True)]
        shares.insert(2, (MATRICES, sum(thirds), {}))
    return shares


def _numbers_per_call(evaluator: Evaluator) -> int:
    """How many samples a call counts as: an elementwise function's elements, if they are few."""
    reference = evaluator.reference
    return 1 if reference.is_large else reference.elementwise_size or 1


def _affordable(evaluator: Evaluator) -> int:
    """How many samples the budget pays for. A small one may be overrun, to get enough of them."""
    problem, reference = evaluator.problem, evaluator.reference
    budget = problem.study.budget
    work = budget.work_if_inferred if problem.has_large_inferred_shapes else budget.work
    count = work / reference.work
    overrun, wanted = _FOR_MATRICES if reference.matrices else (_OVERRUN, _FEWEST_WANTED)
    count = max(count, min(wanted, min(overrun * work, Budget.work) / reference.work))
    count = max(count, _FEWEST_IF_LARGE if reference.is_large else _FEWEST)
    return int(count) * _numbers_per_call(evaluator)
