"""The few inputs on which a function is first called and traced."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stablab.analysis.setup import Setup
from stablab.analysis.subject import FormatRefused
from stablab.formats import Array, Format
from stablab.inputs import families
from stablab.inputs.families import Domain
from stablab.truth.ladder import Batch, joined, size_of, subset

_COUNT = 8
_MOST_CANDIDATES, _MOST_NUMBERS = 4096, 2**20


def examples(
    setup: Setup, fmt: Format, domains: Mapping[str, Domain], settings: Mapping[str, Any]
) -> dict[str, Array]:
    """Inputs of order 1, as far as the user's values, ranges and assumptions allow."""
    found: list[Batch] = []
    for batch in _candidates(setup, fmt, domains, settings):
        batch = setup.typed(batch, fmt)
        finite = [np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in batch.values()]
        found.append(subset(batch, setup.admits(batch, fmt, settings) & np.all(finite, axis=0)))
        if sum(map(size_of, found)) >= _COUNT:
            break
    if not size_of(best := joined(found)):
        batch = setup.typed(next(_candidates(setup, fmt, domains, settings)), fmt)
        # The user's own samples may all be masked, or NaN.
        numbers = {k: x if k in setup.study.at else np.nan_to_num(x) for k, x in batch.items()}
        best = subset(batch, setup.admits(numbers, fmt, settings))
    if not size_of(best):
        why = "is both within --range and in the op's domain"
        if setup.assumptions:
            why = "satisfies --assume. Narrow them with --range, or give them with --inputs"
        raise FormatRefused(fmt, f"none of the inputs tried in {fmt.name} {why}")
    return subset(best, np.arange(_COUNT) % size_of(best))


def order_one(
    setup: Setup, fmt: Format, domains: Mapping[str, Domain], settings: Mapping[str, Any]
) -> dict[str, Array]:
    """Fixed inputs of order 1 in the op's domain, with the user's own integers."""
    batch = _in_domain(setup, fmt, domains, settings, families.benign(fmt, domains, _COUNT))
    given = _given(setup, domains, _COUNT)
    return setup.typed(batch | {k: x for k, x in given.items() if domains[k].integer}, fmt)


def _candidates(
    setup: Setup, fmt: Format, domains: Mapping[str, Domain], settings: Mapping[str, Any]
) -> Iterator[dict[str, Array]]:
    """Ever less ordinary batches."""
    yield order_one(setup, fmt, domains, settings) | _given(setup, domains, _COUNT)
    size = sum(int(np.prod(domain.shape)) for domain in domains.values())
    count = int(np.clip(_MOST_NUMBERS // size, _COUNT, _MOST_CANDIDATES))
    constants = [c for assumption in setup.assumptions for c in assumption.constants]
    drawn = families.draw(np.random.default_rng(1), fmt, domains, count, constants)
    for batch in (families.benign(fmt, domains, count), drawn):
        for variant in (batch, *families.of_one_sign(batch, domains)):
            yield _in_domain(setup, fmt, domains, settings, variant) | _given(setup, domains, count)


def _in_domain(
    setup: Setup,
    fmt: Format,
    domains: Mapping[str, Domain],
    settings: Mapping[str, Any],
    batch: dict[str, Array],
) -> dict[str, Array]:
    if not setup.has_op_arguments:
        return batch
    request = setup.request(np.random.default_rng(1), size_of(batch), fmt, domains, settings)
    return setup.constrained(batch, request)


def _given(setup: Setup, domains: Mapping[str, Domain], count: int) -> dict[str, Array]:
    """The user's own values, from all over their data."""
    study = setup.study
    given = {**setup.generated, **study.data, **{k: x[None] for k, x in study.at.items()}}
    return {
        k: np.resize(x[:: max(len(x) // count, 1)][:count], (count, *domains[k].shape))
        for k, x in given.items()
    }
