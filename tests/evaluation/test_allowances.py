"""Each floor and allowance of the verdict, with a case whose verdict changes without it."""

import re

import numpy as np
import pytest
from checks import ROOT

import stablab
from stablab.evaluation import allowances
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.reach import TYPICAL
from stablab.evaluation.reference import Layout, Unit
from stablab.evaluation.resolve import resolve
from stablab.evaluation.stats import Stats
from stablab.evaluation.verdict import Comparison, Suspects
from stablab.formats import FLOAT16, FLOAT32
from stablab.options.study import Study
from stablab.results.rows import VERDICTS
from stablab.truth.exact import Exact

ULP = 2.0**-10  # of float16, at 1
TINY = 2.0**-126  # float32's smallest normal


def off_by(error, dtype="float16", reference=lambda x: x * 1, x=1):
    """The row of a function that gives the reference's float64 value plus this error."""

    def function(x):
        return reference(x.astype(np.float64)) + np.asarray(error)

    options = {"dtype": dtype, "at": {"x": x}, "reference": reference, "grad": False}
    return stablab.evaluate(function, **options).results[0].verdict


def a_steep_function():
    """The slope is 50, so an error of 60% is 12 slacks: inaccurate, but not wrong."""
    return off_by(0.6, reference=lambda x: 50 * x - 49)


def no_digit_right():
    """The slope is 500, so rounding x explains an error of 50%."""
    return off_by(0.5, reference=lambda x: 500 * x - 499)


def beside_a_large_element():
    """The second element of [1, 0.001] is 30% off, which is 0.03% of its row."""
    return off_by([0, 3e-4], reference=lambda x: np.array([500, 0.5]) * x.sum(), x=[1e-3, 1e-3])


def beside_a_masked_logit():
    return off_by([0, 0.5], reference=lambda x: np.array([-6e4, 1]) * x / x.max(), x=[1, 1])


def in_a_tail():
    """0 instead of exp(-20), from a function whose usual results are of order 1."""
    return off_by(-np.exp(-20), "float32", np.exp, -20)


def just_below_overflow():
    def function(x):
        return x * np.float16(1.001) / np.float16(1.001)

    options = {"dtype": "float16", "at": {"x": [65504, 1]}, "grad": False}
    return stablab.evaluate(function, **options).results[0].verdict


def an_infinite_slope():
    return stablab.evaluate(np.sqrt, dtype="float32", at={"x": 0}).results[1].verdict


def under_large_weights():
    """The gradient of x should be 0, and is 1e-3 beside a weight of 4096."""

    def function(x, w):
        return w * x * x

    function.vjp = lambda g, x, w: (2 * g * w * x + 1e-3, g * x * x)
    at = {"x": 0, "w": 4096}
    return stablab.evaluate(function, at=at, dtype="float32").results[1].verdict


def at_a_near_tie():
    """Adding 1 makes the two equal, so each gets half of the gradient that the second should."""
    result = stablab.evaluate(lambda x: np.max(x + 1), at={"x": [1e-5, 2e-5]}, dtype="float16")
    return result.results[1].verdict


def test_an_argmax_that_rounding_decides_is_a_near_tie():
    """Adding 1 makes the two equal, so the first gets the gradient that the second should."""
    result = stablab.evaluate(
        lambda x: (x + 1)[np.argmax(x + 1)], at={"x": [1e-5, 2e-5]}, dtype="float16"
    )
    assert (result.results[1].verdict, result.results[1].witness.computed) == ("inaccurate", [1, 0])


def test_a_dark_image_is_measured_against_its_range():
    def of_image(image):
        return np.sum((1 + image) - 1)

    def of_numbers(x):
        return np.sum((1 + x) - 1)

    options = {"dtype": "float16", "grad": False, "samples": 64, "reach": "plausible"}
    rows = [stablab.sweep(f, **options).results[0] for f in (of_image, of_numbers)]
    assert [row.verdict for row in rows] == ["inaccurate", "unstable"]


def nothing(*_):
    return 0.0


def never(_, values, *__):
    return np.zeros(np.shape(values), bool)


CASES = [
    ("HARMLESS", 1, lambda: off_by(15 * ULP), "stable", "inaccurate"),
    ("UNSTABLE_FACTOR", 1, a_steep_function, "inaccurate", "unstable"),
    ("NO_DIGIT_SHARE", np.inf, no_digit_right, "inaccurate", "stable"),
    ("half_the_digits", nothing, lambda: off_by(1e-4, "float32"), "inaccurate", "unstable"),
    ("row_size", lambda size, _: size, beside_a_large_element, "inaccurate", "unstable"),
    ("row_size", lambda _, linked: linked, beside_a_masked_logit, "unstable", "inaccurate"),
    ("usual_size", lambda row, *_: row, in_a_tail, "inaccurate", "unstable"),
    (
        "usual_size",
        lambda row, unit, *_: np.maximum(row, unit),
        lambda: off_by(-1e-30, "float32", x=1e-30),
        "unstable",
        "inaccurate",
    ),
    ("grown_unit", lambda unit, _: unit, under_large_weights, "inaccurate", "unstable"),
    ("flush_size", nothing, lambda: off_by(TINY, "float32", x=4 * TINY), "inaccurate", "unstable"),
    (
        "flushed_result",
        nothing,
        lambda: off_by(-TINY / 2, "float32", lambda x: x / 4, 2 * TINY),
        "stable",
        "inaccurate",
    ),
    ("may_be_flushed", never, lambda: off_by(1, "float32", x=TINY / 2), "inaccurate", "unstable"),
    ("is_near_overflow", never, just_below_overflow, "stable", "unstable"),
    ("may_be_near_tie", never, at_a_near_tie, "inaccurate", "unstable"),
    ("is_true_pole", never, an_infinite_slope, "inaccurate", "unstable"),
]


@pytest.mark.parametrize("name, without, case, verdict, other", CASES, ids=[c[0] for c in CASES])
def test_the_verdict_changes_without_it(monkeypatch, name, without, case, verdict, other):
    assert case() == verdict
    monkeypatch.setattr(allowances, name, without)
    assert case() == other


def is_worse(error, dtype, x):
    def first(x):
        return x * 1

    def second(x):
        return x.astype(np.float64) + error

    options = {"dtype": dtype, "at": {"x": x}, "grad": False}
    try:
        stablab.assert_stable([first, second], fail_if_worse=True, max_ratio=1e9, **options)
    except AssertionError:
        return True
    return False


def test_worse_means_twice_the_threshold():
    """At 1 the slack is 2 ulps, so the threshold of `inaccurate` is 20."""
    assert [is_worse(n * ULP, "float16", 1) for n in (39, 41)] == [False, True]


def test_a_few_flushed_steps_are_never_worse():
    assert [is_worse(n * TINY, "float32", 4 * TINY) for n in (1000, 1100)] == [False, True]


def test_a_few_unresolved_inputs_leave_a_verdict():
    reasons = [Stats(points=1000, judged=1000 - n, unresolved=n).why_undecided for n in (10, 11)]
    assert reasons == [None, "the truth is unresolved at 11 of 1000 inputs"]


def graded(error, radius):
    """In float16, 1 is within this radius and has no sensitivity: its noise is 2 ulps."""
    one = np.ones((1, 1))
    truth = Exact(one, 0 * one, np.zeros((1, 1), np.int8), radius=radius * ULP * one)
    comparison, labels = Comparison(one + error * ULP, truth, FLOAT16), np.zeros(1, int)
    layout = Layout(labels, labels, labels)
    grades = Suspects(comparison, layout, one, Unit(1, 1), one > 0, [], None).grade(0 * one)
    return "open" if grades.too_wide.any() else VERDICTS[grades.levels.max()]


def test_a_wide_enclosure_neither_raises_an_alarm_nor_passes():
    assert [graded(50, radius) for radius in (0, 1)] == ["unstable", "open"]
    assert [graded(130, radius) for radius in (1, 2)] == ["unstable", "open"]
    assert graded(0, 50) == "open"


def test_a_narrow_enclosure_leaves_nothing_open_at_the_threshold():
    assert [graded(40, radius) for radius in (0.005, 0.05)] == ["inaccurate", "open"]


def test_a_small_error_beside_a_large_arrays_median_is_not_inaccurate():
    """One element is 1e-6 and the others 1. In float32, 256 eps is 3.05e-5."""
    x = np.ones(2**15 + 1)
    x[7] = 1e-6
    linked = [off_by(n * (x < 1), "float32", lambda x: x + 0 * x.sum(), x) for n in (3e-5, 3.1e-5)]
    assert linked == ["stable", "inaccurate"]
    assert off_by(3e-5 * (x < 1), "float32", x=x) == "unstable"


@pytest.mark.parametrize(
    ("function", "least", "admitted"),
    [
        (np.linalg.inv, [1, 3], [False, True]),
        (lambda a: np.linalg.pinv(a, rcond=2.0**-19), [4, 16, 32], [True, False, True]),
    ],
    ids=["is_singular", "may_be_cut_off"],
)
def test_a_drawn_matrix_is_excluded_where_rounding_decides_its_rank(function, least, admitted):
    """The singular values are 1 and `least` times float32's eps. The cutoff is 16 times that."""
    study = Study.of(lambda a: function(a), shape={"a": (2, 2)}, dtype="float32", grad=False)
    evaluator = Evaluators(resolve(study)).main(FLOAT32)
    batch = {"a": np.array([np.diag([1, n * FLOAT32.eps]) for n in least])}
    assert evaluator(batch).admitted.tolist() == admitted
    assert evaluator(batch, TYPICAL).admitted.all()


@pytest.mark.parametrize(
    ("start", "steps", "verdict"),
    [
        (1, 200, "stable"),
        (1, 300, "unstable"),
        (2.0**-4, 2000, "stable"),
        (2.0**-4, 4000, "unstable"),
    ],
)
def test_updates_are_lost_if_most_of_a_movement_that_matters_is(start, steps, verdict):
    """In float16, adding 2⁻¹² moves a number up to 1/2. A twentieth of the state matters."""

    def update(x):
        return x + 2.0**-12

    options = {"at": {"x": start}, "dtype": "float16", "grad": False}
    assert stablab.evaluate(update, steps=steps, **options).verdict == verdict


def test_every_allowance_has_a_case():
    own = {
        k
        for k, x in vars(allowances).items()
        if k.isupper() or "allowances" in getattr(x, "__module__", "")
    }
    tested_above = {"CLEARLY", "FLUSHED_STEPS", "UNRESOLVED_SHARE", "HIDDEN_RADII", "may_decide"}
    tested_above |= {"slight", "is_singular", "may_be_cut_off", "is_lost"}
    assert own == {case[0] for case in CASES} | tested_above


def test_the_example_that_the_docs_work_by_hand():
    page = (ROOT / "docs/how-it-works.md").read_text()
    stated = dict(re.findall(r"(?m)^\| `(\w+)` \|.*\| ([\d.e-]+) \|$", page))
    x, step = 2.0**-6, 2.0**-16
    y = 1 - np.cos(x)
    s = max(abs(1 - np.cos(x + h) - y) for h in (step, -step / 2))
    by_hand = {"y": y, "e": y, "S": s, "slack": 2.0**-24 + s, "row": y, "usual": x}
    assert {k: float(stated[k]) for k in by_hand} == pytest.approx(by_hand, rel=5e-3)
    row = stablab.evaluate(lambda x: 1 - np.cos(x), dtype="float16", at={"x": x}).results[0]
    assert (row.witness.computed, row.verdict) == ([0], "inaccurate")
