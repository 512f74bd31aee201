"""A fix keeps whatever worked, and nothing is called outside the inputs that were stated."""

import math

import numpy as np
import pytest
from checks import TESTS

import stablab
from stablab.commands.fix import moves
from stablab.commands.fix.comparison import Rewritten, beside, regression
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.resolve import resolve
from stablab.formats import FORMATS
from stablab.graph.patterns import Rule
from stablab.options.study import Study
from stablab.tracing.numpy.adapter import NumpyAdapter

FAULTS = TESTS / "faults" / "fixes.py"
QUICK = {"dtype": "float32", "samples": 128, "budget": 600}
INF = math.inf


def fixed(target, name, **study):
    fix, space = stablab.fix(target, **QUICK | study).fix, {}
    exec(fix.source, space)
    return space[name], fix


def plant(monkeypatch, before, after):
    """Leave the search one rule, with no guard and no widening."""
    rule = Rule("planted", before, after)
    monkeypatch.setattr(moves, "_BY_OP", moves.defaultdict(list, {rule.pattern[0]: [rule]}))
    monkeypatch.setattr(moves.guards, "PROCEDURES", {})
    monkeypatch.setattr(moves, "guarded", lambda tests, new, *_: new)
    monkeypatch.setattr("stablab.commands.fix.search.widenings", lambda *_: [])
    monkeypatch.setattr("stablab.commands.fix.general.formulas", lambda *_: [])


def test_a_conjugate_keeps_the_other_sign():
    pytest.importorskip("torch")
    gap, fix = fixed(f"{FAULTS}:gap", "gap", range={"x": (0, 1e4)})
    found = gap(np.float32([-5000, 5000, 0, -INF]))
    assert found == pytest.approx([10000, 1e-4, 1, INF], rel=1e-6)
    assert not fix.assumes


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_logsumexp_keeps_infinities_empty_rows_and_formats():
    pytest.importorskip("torch")
    logsumexp, _ = fixed(f"{FAULTS}:logsumexp", "logsumexp")
    rows = np.float32([[-INF, -INF], [INF, 0], [INF, -INF], [-INF, 3], [1000, 1000]])
    assert logsumexp(rows) == pytest.approx([-INF, INF, INF, 3, 1000 + math.log(2)])
    assert logsumexp(np.zeros((2, 0), np.float32)).tolist() == [-INF, -INF]
    assert logsumexp(np.zeros((0, 2), np.float32)).shape == (0,)
    assert logsumexp(np.float16([1, 2])).dtype == np.float16


def test_a_learnable_setting_keeps_its_gradient():
    torch = pytest.importorskip("torch")
    softplus, _ = fixed(f"{FAULTS}:shifted_softplus", "shifted_softplus")
    x, scale = torch.tensor([-INF, 0, 200]), torch.tensor(3.0, requires_grad=True)
    (y := softplus(x, scale)).sum().backward()
    assert y.tolist() == pytest.approx([math.log(3), math.log(4), 200])
    assert scale.grad.item() == pytest.approx(1 / 3 + 1 / 4)


def test_a_rewrite_that_drops_a_settings_gradient_is_refused(monkeypatch):
    torch = pytest.importorskip("torch")

    def scaled_log(x, scale=2.0):
        return torch.log(1 + x) * scale

    plant(monkeypatch, "log(1 + a) * c", "log1p(a) * detach(c)")
    result = stablab.fix(scaled_log, range={"x": (0, 1)}, **QUICK)
    assert result.fix is None
    assert "gradients worse when scale is an array" in result.notes[0]


def test_a_cast_to_float32_does_not_lower_the_thresholds():
    evaluators = Evaluators(resolve(Study.of(lambda x: np.tanh(x), dtype="float64", grad=False)))
    evaluator = evaluators.main(evaluators.formats[0])
    cast = Rewritten("cast", lambda x: np.tanh(x.astype(np.float32)).astype(x.dtype))
    evaluation = beside(evaluator, [cast.on(evaluator)])({"x": np.array([[0.3]])})
    assert regression(evaluation, {}) is not None


def test_a_rewrite_that_loses_an_infinite_result_is_refused(monkeypatch):
    def total(x):
        return np.log(np.sum(np.exp(x)))

    plant(monkeypatch, "log(sum(exp(a)))", "max(a) + log(sum(exp(a - max(a))))")
    result = stablab.fix(total, shape={"x": 2}, **QUICK)
    assert result.fix is None
    assert "values worse beyond the ranges studied" in result.notes[0]


@pytest.mark.parametrize(
    ("study", "is_stated"),
    [
        ({"range": {"x": (1000.25, 1e4)}}, lambda x: 1000.25 <= x <= 1e4),
        ({"at": {"x": [3000.5, 5000]}}, lambda x: x in (3000.5, 5000)),
        ({"data": {"x": np.array([3000.5, 5000])}}, lambda x: x in (3000.5, 5000)),
        ({"assume": "x > 2.5"}, lambda x: x > 2.5),
    ],
    ids=["range", "at", "data", "assume"],
)
def test_neither_function_is_called_outside_what_was_stated(study, is_stated, monkeypatch):
    def gap(x, floor=1.0):
        return np.sqrt(x * x + floor) - x

    seen = set()
    for method in ("run", "trace"):
        original = getattr(NumpyAdapter, method)

        def watched(self, function, arguments, *rest, original=original):
            if not function.__qualname__.startswith("Assumption"):
                seen.update(np.ravel(arguments["x"]).astype(float).tolist())
            return original(self, function, arguments, *rest)

        monkeypatch.setattr(NumpyAdapter, method, watched)
    fix = stablab.fix(gap, **study, **QUICK).fix
    # A narrower format has only the nearest number to a stated value.
    rounded = {x for fmt in FORMATS.values() for x in fmt.round(np.array([3000.5, 5000])).tolist()}
    assert seen
    assert [x for x in seen - rounded if not is_stated(x)] == []
    exec(fix.source, space := {})
    assert space["gap"](np.float32(-5000)) == pytest.approx(10000)
