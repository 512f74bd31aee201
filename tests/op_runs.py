"""Calling the catalogue's implementations directly."""

import numpy as np

import stablab
from stablab.formats import FORMATS
from stablab.ops import CATALOGUE


def columns(rows):
    return [list(column) for column in zip(*rows, strict=True)]


def _prepared(target, at, dtype):
    name, _, implementation = target.partition(":")
    op = CATALOGUE[name]
    arrays = [
        np.array(at[k]) if spec.integer else FORMATS[dtype].cast(np.array(at[k], float))
        for k, spec in op.arguments.items()
    ]
    return op.implementations[implementation], arrays


def run(target, at, dtype="float64", **settings):
    implementation, arrays = _prepared(target, at, dtype)
    with np.errstate(all="ignore"):
        return implementation.function(*arrays, **settings)


def gradient(target, cotangent, at, dtype="float64"):
    implementation, arrays = _prepared(target, at, dtype)
    weights = FORMATS[dtype].cast(np.array(cotangent, float))
    with np.errstate(all="ignore"):
        return implementation.gradient(weights, *arrays)


def assert_gradient_is_exact(target, at, settings=None):
    result = stablab.evaluate(target, at=at, set=settings, dtype="float64", cotangent="random")
    rows = [row for row in result.results if row.quantity == "gradient"]
    assert rows
    for row in rows:
        assert not row.simulated
        exact = np.array(row.witness.exact, float)
        np.testing.assert_allclose(np.array(row.witness.computed, float), exact, rtol=1e-12)
