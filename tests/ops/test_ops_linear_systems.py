"""Least squares, the Kalman update and the Gaussian log-density, against mpmath."""

import mpmath
import pytest
from checks import assert_defines, row_of
from mpmath import matrix

import stablab
from stablab.errors import StablabError

COV = [[4.0, 1.5], [1.5, 0.75]]


def test_least_squares():
    def formula(a, b):
        return list(mpmath.qr_solve(matrix(a), matrix(b))[0])

    at = {"a": [[1.0, 2.0], [3.0, -1.0], [0.5, 0.25]], "b": [1.0, -2.0, 7.0]}
    assert_defines("least_squares", formula, at)


def test_kalman_update():
    def in_information_form(cov, sensor, noise):
        cov, sensor, noise = map(matrix, (cov, sensor, noise))
        return ((cov**-1 + sensor.T * noise**-1 * sensor) ** -1).tolist()

    at = {"cov": COV, "sensor": [[1.0, -0.25]], "noise": [[0.125]]}
    assert_defines("kalman_update", in_information_form, at)


def test_gaussian_log_density():
    def formula(x, cov):
        x, cov = matrix(x), matrix(cov)
        density = mpmath.exp(-(x.T * cov**-1 * x)[0] / 2)
        return mpmath.log(density / (2 * mpmath.pi * mpmath.sqrt(mpmath.det(cov))))

    assert_defines("gaussian_log_density", formula, {"x": [0.5, -3.0], "cov": COV})


@pytest.mark.parametrize(
    ("op", "at"),
    [
        ("least_squares", {"a": [[1, 1], [1e-4, 0], [0, 1e-4]], "b": [3, 1e-4, 2e-4]}),
        ("kalman_update", {"cov": [[1e4, 0], [0, 1e-4]], "sensor": [[1, 0]], "noise": [[1e-4]]}),
        ("gaussian_log_density", {"x": [0, 0], "cov": [[1e-30, 0], [0, 1e-30]]}),
    ],
)
def test_the_naive_form_fails_where_the_stable_one_does_not(op, at):
    results = (
        stablab.evaluate(f"{op}:{x}", at=at, dtype="float32", grad=False)
        for x in ("naive", "stable")
    )
    assert [row_of(x).verdict for x in results] == ["unstable", "stable"]


def test_shapes_that_do_not_match_are_named():
    with pytest.raises(StablabError, match=r"a \(m, n\), b \(m\), but b has \(5,\)"):
        stablab.sweep("least_squares", shape={"b": 5})
