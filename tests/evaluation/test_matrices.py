"""Verdicts on linear algebra and complex numbers, which are judged by their norm."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
from checks import assert_exact, row_of
from gate_runs import edited, runner

import stablab
from stablab.commands.check.draws import RecordedInputs
from stablab.evaluation.drawing import MATRICES

SQUARE, TALL = {"a": (3, 3)}, {"a": (4, 2)}


def swept(function, shape, dtype="float64", **options):
    options |= {"reach": "plausible", "samples": 48, "grad": False}
    return stablab.sweep(function, shape=shape, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda a, b: scipy.linalg.solve(a, b), SQUARE | {"b": 3}),
        (lambda a: scipy.linalg.inv(a), SQUARE),
        (lambda a: scipy.linalg.cholesky(a), SQUARE),
        (lambda a: scipy.linalg.eigh(a), SQUARE),
        (lambda a: scipy.linalg.svd(a), TALL),
        (lambda a: scipy.linalg.qr(a), TALL),
        (lambda a, b: scipy.linalg.lstsq(a, b)[0], TALL | {"b": 4}),
    ],
    ids=["solve", "inv", "cholesky", "eigh", "svd", "qr", "lstsq"],
)
@pytest.mark.filterwarnings("ignore")
def test_lapacks_own_routines_are_stable(function, shape):
    assert swept(function, shape, "float32").verdict == "stable"


def test_the_normal_equations_are_not():
    result = swept(lambda a, b: np.linalg.solve(a.T @ a, a.T @ b), TALL | {"b": 4})
    assert (result.verdict, row_of(result).reach) == ("unstable", "plausible")


def test_a_matrix_that_rounding_makes_singular_still_has_its_truth_and_its_culprit():
    def fit(a, b):
        gram = a.T @ a
        return np.linalg.solve(gram, a.T @ b)

    at = {"a": [[1, 1], [2.0**-30, 0], [0, 2.0**-30]], "b": [1, 2, 3]}
    row = row_of(stablab.evaluate(fit, at=at, dtype="float64", grad=False))
    with mpmath.workdps(60):
        expected = mpmath.qr_solve(mpmath.matrix(at["a"]), mpmath.matrix(at["b"]))[0]
        assert_exact(row.witness.exact, list(expected), "float64")
    assert row.verdict == "unstable"
    assert "gram = a.T @ a" in [x.source for x in row.blame]


def eigenvectors(a):
    return np.linalg.eigh(a)[1]


def against_eigenvectors(function, a):
    options = {"at": {"a": a}, "dtype": "float64", "grad": False}
    return stablab.evaluate(function, reference=eigenvectors, **options).verdict


def test_a_sign_is_free_but_a_direction_is_not():
    a = [[2, 1, 0], [1, 5, 1], [0, 1, 9]]
    assert against_eigenvectors(lambda a: eigenvectors(a) * [1, -1, -1], a) == "stable"
    assert against_eigenvectors(lambda a: eigenvectors(a) + 1e-6, a) == "unstable"


def test_a_basis_is_free_only_where_eigenvalues_repeat():
    def turned(a):
        return eigenvectors(a) @ np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]])

    assert against_eigenvectors(turned, np.diag([1.0, 1, 3])) == "stable"
    assert against_eigenvectors(turned, np.diag([1.0, 2, 3])) == "unstable"


def test_a_function_of_a_matrix_needs_a_gradient_at_repeated_eigenvalues():
    torch = pytest.importorskip("torch")

    def root(cov):
        values, vectors = torch.linalg.eigh(cov)
        return vectors * values.sqrt() @ vectors.mT

    options = {"at": {"cov": 4 * np.eye(2)}, "dtype": "float32"}
    result = stablab.evaluate(root, cotangent=[[1, 2], [2, 3]], **options)
    gradient = row_of(result, "gradient")
    assert (row_of(result).verdict, gradient.verdict) == ("stable", "unstable")
    assert_exact(gradient.witness.exact, [0.25, 0.5, 0.5, 0.75], "float32")  # G / (2·√4)

    vectors = stablab.evaluate(lambda cov: torch.linalg.eigh(cov)[1], **options)
    assert row_of(vectors, "gradient").excluded == 1


def test_a_drawn_matrix_that_is_singular_to_working_precision_is_excluded():
    row = row_of(swept(lambda a: np.linalg.inv(a), SQUARE))
    assert 0 < row.excluded < row.points / 2


def test_a_complex_number_is_judged_by_its_modulus():
    def near_an_axis(x):
        return (x + 1j) * (x + 1j)  # whose real part, x² − 1, cancels

    options = {"at": {"x": [1 + 2.0**-27]}, "dtype": "float64", "grad": False}
    row = row_of(stablab.evaluate(near_an_axis, **options))
    assert row.max_ulp <= 1
    part = row_of(stablab.evaluate(lambda x: x * x - 1, **options))
    assert part.max_ulp == pytest.approx(2.0**24, 1e-5)  # 2⁻⁵⁴, in ulps of 2⁻²⁶


def test_a_baseline_draws_the_same_hard_matrices_again(tmp_path, monkeypatch, capfd):
    run, redrawn, draw = runner(tmp_path, monkeypatch, capfd), [], RecordedInputs._evaluation

    def spy(self, part):
        redrawn.append((dict(part.sources).get(MATRICES), found := draw(self, part)))
        return found

    monkeypatch.setattr(RecordedInputs, "_evaluation", spy)
    flags = "--dtype float32 --samples 48 --no-grad --shape x=3,3"
    squared = "np.linalg.solve(x.T @ x, x.T)"
    assert edited(run, "np.linalg.inv(x)", squared, flags)[0] == 1
    assert redrawn and all(count and found for count, found in redrawn)
