"""Distances, the spline kernel, QR and the matrix power, against hand-written formulas."""

import mpmath
import numpy as np
import pytest
from checks import assert_defines, row_of
from hypothesis import given, settings
from hypothesis import strategies as st
from op_runs import assert_gradient_is_exact, run

import stablab
from stablab.errors import StablabError
from stablab.formats import FORMATS
from stablab.ops import CATALOGUE

TALL = [[1.0, 2.0, -0.5], [0.3, -1.0, 4.0], [-2.0, 0.1, 0.7], [0.5, 0.25, 1.5]]
WIDE = np.transpose(TALL).tolist()
DEFINITE = [[2.0, 0.5, -0.3], [0.25, 1.0, 0.2], [-0.3, 0.2, 3.0]]
EXAMPLES = {
    "polyharmonic": {"r": [0.01, 0.8, 30.0]},
    "squared_distance": {"x": TALL, "y": DEFINITE},
    "orthogonal": {"a": TALL},
    "matrix_power": {"g": DEFINITE},
}


@pytest.mark.parametrize("order", [1, 2, 3, 4, 6])
def test_polyharmonic_is_defined_rightly(order):
    def formula(r, order):
        factor = (lambda x: 1) if order % 2 else (lambda x: mpmath.log(x) / 2)
        return [mpmath.sqrt(x) ** order * factor(x) if x else 0 for x in r]

    assert_defines("polyharmonic", formula, {"r": [0.0, 1e-12, 0.5, 1.0, 70.0]}, order=order)


def test_squared_distance_is_defined_rightly():
    def formula(x, y):
        return [[sum((s - t) ** 2 for s, t in zip(p, q, strict=True)) for q in y] for p in x]

    assert_defines("squared_distance", formula, EXAMPLES["squared_distance"])


def orthogonal(a, gain=1):
    matrix = mpmath.matrix(a)
    is_wide = matrix.rows < matrix.cols
    q, r = mpmath.qr(matrix.T if is_wide else matrix, mode="skinny")
    q = gain * q * mpmath.diag([mpmath.sign(r[i, i]) for i in range(r.rows)])
    return (q.T if is_wide else q).tolist()


@pytest.mark.parametrize(("a", "gain"), [(TALL, 1), (WIDE, -2.5), ([[1.0, 1.0], [1e-30, 0.0]], 1)])
def test_orthogonal_is_defined_rightly(a, gain):
    assert_defines("orthogonal", orthogonal, {"a": a}, gain=gain)


@pytest.mark.parametrize("own", [{}, {"alpha": 1.5, "eps": 0.25}])
def test_matrix_power_is_defined_rightly(own):
    def formula(g, alpha=-0.25, eps=1e-4):
        g = mpmath.matrix(g)
        values, vectors = mpmath.eigsy((g + g.T) / 2 + eps * mpmath.eye(g.rows))
        return (vectors * mpmath.diag([x**alpha for x in values]) * vectors.T).tolist()

    assert_defines("matrix_power", formula, {"g": DEFINITE}, **own)


@pytest.mark.parametrize(
    ("target", "at", "own"),
    [
        *(("polyharmonic:stable", EXAMPLES["polyharmonic"], {"order": k}) for k in (1, 2, 3, 4)),
        *(
            (f"orthogonal:{name}", {"a": a}, {"gain": 2})
            for name in ("householder", "stable")
            for a in (TALL, WIDE)
        ),
        ("matrix_power:svd", {"g": DEFINITE}, {"alpha": -0.5}),
        ("matrix_power:stable", {"g": DEFINITE}, {"alpha": -0.5}),
        ("matrix_power:stable", {"g": [[2.0, 1, 1], [1, 2, 1], [1, 1, 2]]}, None),
    ],
)
def test_a_hand_written_gradient_is_exact(target, at, own):
    assert_gradient_is_exact(target, at, own)


@pytest.mark.parametrize("op", EXAMPLES)
def test_every_implementation_returns_its_format_and_agrees(op):
    expected = run(f"{op}:stable", EXAMPLES[op])
    for name in CATALOGUE[op].implementations:
        for dtype, fmt in FORMATS.items():
            found = run(f"{op}:{name}", EXAMPLES[op], dtype)
            assert found.dtype.name == dtype
            error = np.abs(found.astype(float) - expected).max()
            assert error <= 10 * fmt.eps * np.abs(expected).max()


def test_the_shipped_faults_are_reproduced():
    assert np.isnan(run("polyharmonic:guarded", {"r": [0]}, "float16"))
    assert run("squared_distance:expanded", {"x": [[1e4, 1]], "y": [[10001, 1]]}, "float32") == 0
    lauchli = np.vstack([np.ones(3), np.eye(3) * 2.0**-13])
    q = run("orthogonal:gram_schmidt", {"a": lauchli}, "float32")
    assert q[:, 1] @ q[:, 2] == pytest.approx(0.5)


def test_the_textbook_gradient_fails_at_repeated_eigenvalues():
    result = stablab.evaluate("matrix_power", at={"g": np.eye(2)}, dtype="float32")
    verdicts = [
        row_of(result, "gradient", target=f"matrix_power:{k}").verdict for k in ("svd", "stable")
    ]
    assert verdicts == ["unstable", "stable"]


@pytest.mark.parametrize(
    ("op", "at"),
    [("orthogonal", {"a": [[1, 3], [2, 6]]}), ("matrix_power", {"g": [[1, 2], [2, 1]]})],
)
def test_outside_the_domain_the_truth_is_undefined(op, at):
    row = row_of(stablab.evaluate(f"{op}:stable", at=at, dtype="float32", grad=False))
    assert row.witness.exact[-1] == "undefined"


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("polyharmonic", {"set": {"order": 0}}, "order must be"),
        ("orthogonal", {"shape": {"a": (3,)}}, "a must be a matrix"),
        ("matrix_power", {"shape": {"g": (2, 3)}}, "g must be a square matrix"),
        ("matrix_power", {"set": {"eps": 0}}, "eps must be"),
    ],
)
def test_bad_input_is_named(op, options, message):
    with pytest.raises(StablabError, match=message):
        stablab.sweep(op, samples=8, **options)


def test_orthogonality_is_plotted_against_the_condition_number():
    result = stablab.sweep("orthogonal", dtype="float32", samples=200, grad=False)
    worst = {
        result.results[curve.row].target: max(y for y in curve.high if y is not None)
        for curve in result.curves.diagnostic
        if (curve.axis, curve.label) == ("condition number", "‖QᵀQ − I‖")
    }
    assert worst["orthogonal:gram_schmidt"] > 0.1
    assert 0 < worst["orthogonal:householder"] < 1e-6


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 5))
def test_the_stable_q_is_orthogonal_whatever_the_sizes_of_the_entries(seed, rows, columns):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(rows, columns)) * 10.0 ** rng.integers(-300, 300, (rows, columns))
    q = run("orthogonal:stable", {"a": a})
    gram = q.T @ q if rows >= columns else q @ q.T
    np.testing.assert_allclose(gram, np.eye(len(gram)), atol=1e-15)
