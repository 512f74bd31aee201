"""The comments that a fix adds."""

import numpy as np

import stablab
from stablab.commands.fix import guards, series
from stablab.commands.fix.centring import MOVED_ORIGIN
from stablab.commands.fix.explaining import REASONS, commented, explained
from stablab.graph.rules import ON_ARRAYS, REWRITES


def test_every_reason_belongs_to_a_rule():
    limits = {limit.name for limits in series._LIMITS for limit in limits}
    rules = {rule.name for rule in (*REWRITES, *ON_ARRAYS)}
    assert set(REASONS) <= {*rules, *guards.PROCEDURES, *limits, MOVED_ORIGIN}


def test_a_comment_goes_above_a_whole_new_statement():
    old = "def f(x):\n    y = g(x)\n    return y\n"
    new = "def f(x):\n    y = g(x)\n    return 1 + \\\n        g(y)\n"
    assert commented(old, new, r"g\(", "Why.") == new.replace(
        "    return", "    # Why.\n    return"
    )
    assert commented(old, new, r"h\(", "Why.") == new


def test_a_series_is_named_and_its_coefficients_are_ratios():
    def gap(x):
        return x - np.sin(x)

    fix = stablab.fix(gap, dtype="float64", range={"x": (-1, 1)}, samples=128, budget=600).fix
    assert "Taylor series" in fix.diff
    assert "1 / 5040" in fix.diff and "-1 / 120" in fix.diff


def test_the_users_own_cast_on_a_changed_line_is_not_called_a_widening():
    old = "def f(x):\n    return torch.log(1 + x.double())\n"
    new = "def f(x):\n    return torch.log1p(x.double())\n"
    assert explained(old, new, ["log1p"]) == new
    assert "compute in float64" in explained(old.replace(".double()", ""), new, [])
