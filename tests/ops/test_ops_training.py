"""The optimizers and the clipping threshold, against hand-written formulas."""

import mpmath
import numpy as np
import pytest
from checks import assert_defines, row_of
from hypothesis import given, settings
from hypothesis import strategies as st
from op_runs import assert_gradient_is_exact, columns, run

import stablab
from stablab.errors import StablabError
from stablab.formats import FORMATS
from stablab.ops.doubled import Doubled

AMSGRAD = {
    "grad": [0.5, -2.0, 0.01],
    "m": [0.1, 0.3, -0.2],
    "v": [0.2, 0.5, 0.3],
    "vhat": [0.7, 0.5, 0.4],
    "step": 3,
}
ADAMAX = {"grad": [0.5, -2.0], "m": [0.1, 0.3], "u": [0.7, 0.5], "step": 4}
UPDATES = {"var": [1.0, -3.0], "updates": [[1e-9, 0.25], [-0.5, 3.0], [0.1, 1e-20]]}
NORMS = {"norms": [3.0, 3.0, 0.25, 7.0, 1e-3, 2.0]}
EXAMPLES = {
    "amsgrad": AMSGRAD,
    "adamax": ADAMAX,
    "apply_updates": UPDATES,
    "adaptive_max_norm": NORMS,
}


def amsgrad(grad, m, v, vhat, step, lr=0.01, beta1=0.9, beta2=0.99, eps=1e-8):
    b1, b2 = mpmath.mpf(beta1), mpmath.mpf(beta2)
    rate = lr * mpmath.sqrt(1 - b2**step) / (1 - b1**step)

    def one(g, m, v, vhat):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        return -rate * m / (mpmath.sqrt(max(v, vhat)) + eps), m, v, max(v, vhat)

    return tuple(columns(map(one, grad, m, v, vhat)))


def adamax(grad, m, u, step, lr=0.001, beta1=0.9, beta2=0.999, eps=1e-8):
    b1 = mpmath.mpf(beta1)

    def one(g, m, u):
        m, u = b1 * m + (1 - b1) * g, max(beta2 * u, abs(g))
        return -lr / (1 - b1**step) * m / (u + eps), m, u

    return tuple(columns(map(one, grad, m, u)))


def max_norm(norms, std_factor=2, decay=0.95, eps=1e-8):
    a, b, found = 0, 0, []
    for n, norm in enumerate(norms):
        d, log = min(mpmath.mpf(decay), mpmath.mpf(n) / (n + 1)), mpmath.log(norm + eps)
        a, b = d * a + (1 - d) * log, d * b + (1 - d) * log**2
        found.append(mpmath.exp(a + std_factor * mpmath.sqrt(max(eps, b - a**2))))
    return found


@pytest.mark.parametrize("own", [{}, {"lr": 0.3, "beta1": 0.1, "beta2": 0.3, "eps": 0.01}])
def test_the_optimizers_are_defined_rightly(own):
    assert_defines("amsgrad", amsgrad, AMSGRAD, **own)
    assert_defines("adamax", adamax, ADAMAX, **own)


def test_apply_updates_is_defined_rightly():
    def formula(var, updates):
        return [x + sum(steps) for x, steps in zip(var, columns(updates), strict=True)]

    assert_defines("apply_updates", formula, UPDATES)


@pytest.mark.parametrize("own", [{}, {"std_factor": 0.5, "decay": 0.6, "eps": 0.01}])
def test_adaptive_max_norm_is_defined_rightly(own):
    assert_defines("adaptive_max_norm", max_norm, NORMS, **own)


def test_adaptive_max_norm_takes_an_axis():
    def formula(norms, axis):
        return columns(map(max_norm, columns(norms)))

    at = {"norms": [[1.0, 5.0], [2.0, 0.5], [4.0, 3.0]]}
    assert_defines("adaptive_max_norm", formula, at, axis=0)
    expected = np.array(formula(at["norms"], 0), float)
    for name in ("moments", "stable"):
        np.testing.assert_allclose(run(f"adaptive_max_norm:{name}", at, axis=0), expected, 1e-12)


@pytest.mark.parametrize(
    ("target", "own"),
    [
        ("amsgrad:stable", {"eps": 0.1}),
        ("apply_updates:kahan", None),
        ("apply_updates:stable", None),
        ("adaptive_max_norm:stable", {"decay": 0.7}),
    ],
)
def test_a_hand_written_gradient_is_exact(target, own):
    assert_gradient_is_exact(target, EXAMPLES[target.partition(":")[0]], own)


@pytest.mark.parametrize("op", EXAMPLES)
def test_every_implementation_returns_its_format(op):
    for name in stablab.ops.CATALOGUE[op].implementations:
        for dtype in FORMATS:
            found = run(f"{op}:{name}", EXAMPLES[op], dtype)
            assert {y.dtype.name for y in (found if type(found) is tuple else [found])} == {dtype}


def test_the_shipped_faults_are_reproduced():
    zeros = {"m": [0], "v": [0], "vhat": [0], "u": [0], "step": 1}
    assert run("amsgrad:direct", {"grad": [2**-12], **zeros}, "float16")[0] == -np.inf
    assert np.isnan(run("adamax:direct", {"grad": [0], **zeros}, "float16")[0])
    found = run("adaptive_max_norm:moments", {"norms": [1000, 1004, 996, 1000]}, "float16")
    assert found.tolist() == [998.5, 1419, 998.5, 998.5]


def test_small_updates_vanish_unless_they_are_carried():
    at = {"var": [1.0], "updates": [[2.0**-12]] * 256}
    found = [run(f"apply_updates:{k}", at, "float16")[0] for k in ("sequential", "kahan", "stable")]
    assert found == [1, 1.0625, 1.0625]


def test_a_power_kept_in_float32_spoils_float64():
    rows = [
        row_of(stablab.evaluate(f"adamax:{k}", at=ADAMAX, dtype="float64", grad=False), output=0)
        for k in ("direct", "running_power")
    ]
    assert [row.verdict for row in rows] == ["stable", "unstable"]


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [("amsgrad", "beta2", 1), ("adamax", "eps", -1), ("adaptive_max_norm", "decay", "slow")],
)
def test_an_invalid_setting_is_named(op, name, value):
    with pytest.raises(StablabError, match=f"{name} must be"):
        stablab.evaluate(op, at=EXAMPLES[op], set={name: value})


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(1e-20, 1e20), st.floats(0.01, 40))
def test_pairs_of_floats_hold_about_twice_the_digits(x, y):
    third = Doubled(y) / 3
    with mpmath.workdps(60):
        t = mpmath.mpf(y) / 3
        for found, expected in [
            (third * x + y, t * x + y),
            (x / third.sqrt(), x / mpmath.sqrt(t)),
            ((-third).exp(), mpmath.exp(-t)),
            ((third * x + 2).log(), mpmath.log(t * x + 2)),
        ]:
            assert abs((mpmath.mpf(float(found.high)) + float(found.low)) / expected - 1) < 1e-29
