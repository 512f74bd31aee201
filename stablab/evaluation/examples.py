"""The few inputs on which a function is first called and traced."""

from collections.abc import Iterator

import numpy as np

from stablab.evaluation.function import FormatRefused
from stablab.evaluation.reach import made_plausible
from stablab.evaluation.realistic import typical
from stablab.evaluation.space import InputSpace
from stablab.formats import Array
from stablab.graph.node import LARGE
from stablab.inputs import families
from stablab.truth.ladder import Batch, batch_size, concatenate, subset

_COUNT, _HUGE = 8, 2**23
_MOST_CANDIDATES, _MOST_NUMBERS = 4096, 2**20


def examples(space: InputSpace) -> dict[str, Array]:
    """Recorded inputs or ones of order 1, as far as the study's flags allow."""
    found: list[Batch] = []
    count, fixed = _count(space), space.problem.fixed
    can_be_finite = all(np.isfinite(x).all() for x in fixed.values())
    for batch in map(space.typed, _candidates(space)):
        finite = [np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in batch.values()]
        found.append(subset(batch, space.admits(batch) & np.all(finite, axis=0)))
        if sum(map(batch_size, found)) >= count or not can_be_finite:
            break
    if not batch_size(best := concatenate(found)):
        batch = space.typed(next(_candidates(space)))
        # The user's own samples may all be masked, or NaN.
        numbers = {k: x if k in fixed else np.nan_to_num(x) for k, x in batch.items()}
        best = subset(batch, space.admits(numbers))
    if not batch_size(best):
        why = "is both within --range and in the op's domain"
        if space.problem.assumptions:
            why = "satisfies --assume. Narrow them with --range, or give them with --inputs"
        raise FormatRefused(space.fmt, f"none of the inputs tried in {space.fmt.name} {why}")
    return subset(best, np.arange(count) % batch_size(best))


def order_one(space: InputSpace) -> dict[str, Array]:
    """Fixed inputs of order 1 in the op's domain, with the user's own integers and weights."""
    batch = families.benign(space.fmt, space.domains, _count(space))
    batch |= {k: made_plausible(batch[k], x) for k, x in space.drawn.items() if x.kind == "mask"}
    own = _given(space, _count(space)).items()
    kept = {k: x for k, x in own if space.domains[k].integer or k in space.problem.weights}
    return space.typed(space.constrained(batch, np.random.default_rng(1)) | kept)


def ordinary(space: InputSpace, count: int) -> dict[str, Array]:
    """Up to `count` typical inputs that the study admits, the same for every seed."""
    rng = np.random.default_rng(1)
    batch = space.typed(space.constrained(typical(space, rng, count), rng) | _given(space, count))
    return subset(batch, space.admits(batch))


def _count(space: InputSpace) -> int:
    return 1 if space.size > _HUGE else 2 if space.size > LARGE else _COUNT


def _candidates(space: InputSpace) -> Iterator[dict[str, Array]]:
    """Batches to take examples from, the most ordinary first."""
    few = _count(space)
    if space.samples:
        rng = np.random.default_rng(1)
        yield space.constrained(typical(space, rng, few), rng) | _given(space, few)
    yield order_one(space) | _given(space, few)
    fmt, domains = space.fmt, space.domains
    count = int(np.clip(_MOST_NUMBERS // space.size, few, _MOST_CANDIDATES))
    constants = [c for assumption in space.problem.assumptions for c in assumption.constants]
    drawn = families.draw(np.random.default_rng(1), fmt, domains, count, constants)
    for batch in (families.benign(fmt, domains, count), drawn):
        for variant in (batch, *families.of_one_sign(batch, domains)):
            yield space.constrained(variant, np.random.default_rng(1)) | _given(space, count)


def _given(space: InputSpace, count: int) -> dict[str, Array]:
    """The user's own values, from all over their data."""
    problem, fixed = space.problem, {k: x[None] for k, x in space.problem.fixed.items()}
    given = {**problem.generated, **problem.study.data, **fixed}
    return {
        k: np.resize(x[:: max(len(x) // count, 1)][:count], (count, *space.domains[k].shape))
        for k, x in given.items()
    }
