"""Any order of tied elements is right. Expected values come from listing the orders in Python."""

import itertools
import math

import numpy as np
import pytest
from checks import TESTS, row_of
from hypothesis import given, settings
from hypothesis import strategies as st
from truth_checks import gradients, values

import stablab
from stablab.formats import FLOAT32
from stablab.graph import build as b
from stablab.graph.sorting import shuffle, sort
from stablab.truth.exact import KNOWN, UNDEFINED
from stablab.truth.orders import MAX_ORDERS


def accepts(exact, computed):
    computed = np.broadcast_to(np.array(computed, float), exact.near.shape)
    return np.abs(exact.closest(computed, FLOAT32).error(computed, FLOAT32)) <= 1


def order(x, **options):
    return sort(b.maximum(x, 0), **{"stable": False, **options})[1]


def weighted(x, indices):
    return b.total(b.gather(x, indices, -1) * 10.0 ** np.arange(indices.shape[-1]))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.integers(-3, 2), min_size=4, max_size=4), st.integers(0, 3), st.integers(1, 4))
def test_exactly_the_results_of_valid_orders_are_right(row, start, count):
    ranks, keys = slice(start, start + count), np.maximum(row, 0)
    results = {True: set(), False: set()}
    for indices in map(list, itertools.permutations(range(4))):
        picked = np.array(row)[indices][ranks]
        results[sorted(keys) == list(keys[indices])].add(picked @ 10 ** np.arange(len(picked)))
    exact = values(lambda x: weighted(x, order(x, ranks=ranks)), [row])
    for result in results[True] | results[False]:
        assert accepts(exact, result).all() == (result in results[True])
        assert exact.closest(np.array([result + 0.5]), FLOAT32).near[0] in results[True]


def test_a_stable_sort_stays_exact():
    exact = values(lambda x: order(x, stable=True), [[-1, 3, -2, 0]])
    assert accepts(exact, [2, 3, 0, 1]).tolist() == [[False, False, False, True]]
    assert accepts(exact, [0, 2, 3, 1]).all()


@pytest.mark.parametrize("length", [3, 12, MAX_ORDERS + 6])
def test_what_does_not_depend_on_the_order_is_judged_in_full(length):
    row = -np.arange(1.0, length + 1)

    def total(x):
        return b.total(b.square(b.gather(x, order(x), -1)))

    exact = values(total, [row])
    assert not exact.depends_on_order().any()
    assert accepts(exact, row @ row).all()
    assert not accepts(exact, row @ row * (1 + 1e-6)).any()
    slopes = gradients(total, [row])
    assert accepts(slopes, 2 * row).all()
    assert not accepts(slopes, 2 * row + 1e-3).any()


@pytest.mark.parametrize("length", [3, 12, MAX_ORDERS + 6])
def test_any_order_of_a_large_tie_is_right_and_no_nan_is(length):
    row = -np.arange(1.0, length + 1)

    def two(x):
        return weighted(b.square(x), order(x, ranks=slice(2)))

    exact, slopes = values(two, [row]), gradients(two, [row])
    assert exact.depends_on_order().all()
    pairs = list(itertools.permutations(range(length), 2))
    for i, j in pairs[:: len(pairs) // 50 + 1]:
        assert accepts(exact, row[i] ** 2 + 10 * row[j] ** 2).all()
        assert accepts(slopes, 2 * row * (np.eye(length)[i] + 10 * np.eye(length)[j])).all()
    for found in (exact, slopes):
        for wrong in (np.nan, np.inf):
            assert not accepts(found, wrong).any()
            assert (found.closest(np.full(found.near.shape, wrong), FLOAT32).state == KNOWN).all()
    shown = exact.closest(np.array([0.5]), FLOAT32).near[0]
    assert shown in {row[i] ** 2 + 10 * row[j] ** 2 for i, j in pairs}


def test_an_unsorted_result_is_still_judged_element_by_element():
    row = np.arange(1.0, 9)

    def shares(x):
        mixed = b.gather(x, shuffle(x, [6, 2]), -1)
        return mixed / b.total(mixed)

    exact = values(shares, [row])
    assert accepts(exact, np.array([3, 1, 6, 2, 5, 4, 8, 7]) / 36).all()
    assert not accepts(exact, row / 36.001)[0, :6].any()
    assert not accepts(exact, 7 / 36)[0, :6].any()


def test_the_change_between_two_inputs_is_that_of_the_order_that_moves_most():
    def picked(x):
        return b.gather(b.square(x), order(x, ranks=slice(1)), -1)

    before, after = values(picked, [[-1, -3]]), values(picked, [[-2, -4]])
    assert before.change_in_any_order(after, FLOAT32).tolist() == [[16 - 9]]


def test_an_order_that_makes_ties_in_a_later_sort():
    def chained(x):
        return sort(b.gather(x, order(x, ranks=slice(2)), -1), stable=False)[1]

    # The stable order picks [-1, -2], whose order is [1, 0].
    assert accepts(values(chained, [[-1, -2, -1]]), [0, 1]).all()


def test_a_nan_that_some_order_gives_is_undefined():
    exact = values(lambda x: b.log(b.gather(x, order(x, ranks=slice(1)), -1) + 2), [[-1, -3]])
    assert exact.closest(np.array([[np.nan]]), FLOAT32).state == UNDEFINED
    assert exact.closest(np.array([[0.0]]), FLOAT32).state == KNOWN


def test_an_undefined_lane_leaves_the_others_their_orders():
    exact = values(lambda x: sort(b.sqrt(x), stable=False)[1], [[[4, 4], [-1, 1]]])
    assert accepts(exact, [1, 0])[0, 0].all()
    assert (exact.state[0, 1] == UNDEFINED).all()


def test_the_router_is_stable_where_relu_ties_its_scores():
    pytest.importorskip("torch")
    at = {"x": [-1.0 - n for n in range(8)]}
    result = stablab.evaluate(f"{TESTS}/faults/semantics.py:router", at=at, dtype="float32")
    assert [row.verdict for row in result.results] == ["stable", "stable"]
    witness = row_of(result).witness
    assert float(witness.exact[0]) == np.ravel(witness.computed)[0]


def test_pytorch_takes_one_of_the_accepted_orders():
    torch = pytest.importorskip("torch")
    from stablab.evaluation.formula import Formula
    from stablab.tracing.torch import ADAPTER
    from stablab.truth.ladder import Goal
    from stablab.truth.program import cotangent_name

    calls = [
        lambda x: x.topk(3),
        lambda x: x.topk(5, sorted=False, largest=False),
        lambda x: x.sort(descending=True),
        lambda x: x.kthvalue(4),
        lambda x: x.median(0),
        lambda x: torch.where(x > 1, math.nan, x).nanmedian(0),
        lambda x: x.mode(),
    ]
    rng = np.random.default_rng(0)
    batch = {"x": rng.integers(-2, 3, (3, 20)).astype(float)}
    for call in calls:
        formula = Formula(call, ADAPTER, FLOAT32, batch)
        weights = [rng.integers(1, 9, (3, *shape)).astype(float) for shape in formula.shapes]
        real = ADAPTER.run(call, batch, weights)
        points = batch | {cotangent_name(n): x for n, x in enumerate(weights)}
        exact = formula.values(batch, Goal(FLOAT32)) + formula.gradients(points, Goal(FLOAT32))
        for truth, computed in zip(exact, [*real.values, real.gradients["x"]], strict=True):
            assert accepts(truth, computed).all()
        assert not accepts(exact[0], real.values[0] + 0.25).all()
