"""The matrix power's enclosures on every rung, against mpmath's eigendecomposition."""

import mpmath
import numpy as np
import pytest
from arb_oracle import each, precision
from flint import arb
from truth_checks import RUNGS, gradients, misses, on_rung, rung_name, traced, values, wrong

from stablab.formats import FLOAT64
from stablab.graph import build as b
from stablab.graph.emulate import emulate
from stablab.graph.gradients import AUTOGRAD, differentiate
from stablab.graph.node import constant
from stablab.truth import matrix_power
from stablab.truth.exact import KNOWN, UNDEFINED
from stablab.truth.program import Program

RNG = np.random.default_rng(0)


def with_spectrum(*spectrum):
    basis = np.linalg.qr(RNG.normal(size=(3, 3))).Q
    return basis * spectrum @ basis.T


MATRICES = np.array(
    [
        with_spectrum(1, 2, 5),
        with_spectrum(1e-6, 1, 1e4),
        with_spectrum(3, 3, 3),
        with_spectrum(1, 1 + 1e-9, 2),
        np.eye(3) + 1,  # 1 is an eigenvalue twice
        np.eye(3) * 7,
        [[2, 1, 0], [1, 3, 0], [0, 0, 5]],
        [[1, 0, 1e-25], [0, 2, 1e-30], [1e-25, 1e-30, 1]],
    ]
)
DIRECTIONS = RNG.normal(size=MATRICES.shape)


def oracle(matrices, exponent, directions=None):
    """Arb balls. A derivative is a central difference, with a step far below every rung's error."""

    def power(a):
        spectrum, vectors = mpmath.eigsy((a + a.T) / 2)
        return vectors * mpmath.diag([x**exponent for x in spectrum]) * vectors.T

    def one(n):
        a = mpmath.matrix(matrices[n].tolist())
        if directions is None:
            return power(a).tolist()
        step = mpmath.matrix(directions[n].tolist()) / 2**400
        return ((power(a + step) - power(a - step)) * 2**399).tolist()

    with mpmath.workprec(1200), precision(1200):
        found = np.array([one(n) for n in range(len(matrices))])
        return each(lambda x: arb(mpmath.nstr(x, 300)) + arb(0, 1e-200), found)


def program_of(exponent, *arrays):
    _, output, batch = traced(lambda *xs: b.matrix_power(*xs, exponent=exponent), *arrays)
    return Program([output]), batch


@pytest.fixture(scope="module", params=[-0.25, 2.5])
def case(request):
    exponent = request.param
    return exponent, oracle(MATRICES, exponent), oracle(MATRICES, exponent, DIRECTIONS)


@pytest.mark.parametrize("rung", RUNGS, ids=rung_name)
def test_every_rung_encloses_the_power_and_its_derivative(rung, case):
    exponent, value, slope = case
    for arrays, truth in (([MATRICES], value), ([MATRICES, DIRECTIONS], slope)):
        found = on_rung(rung, *program_of(exponent, *arrays))
        assert found.status is None
        assert not misses(rung, found, truth).any()


def test_the_ladder_settles_values_and_gradients(case):
    exponent, value, slope = case

    def power(a):
        return b.matrix_power(a, exponent=exponent)

    for found, truth in (
        (values(power, MATRICES, fmt=FLOAT64), value),
        (gradients(power, MATRICES, fmt=FLOAT64, cotangent=DIRECTIONS), slope),
    ):
        assert (found.state == KNOWN).all()
        assert not wrong(found, truth).any()


@pytest.mark.parametrize("exponent", [-3, -0.25, 0.5, 2.5])
def test_the_remainder_covers_what_no_rotation_has_cleared(exponent, monkeypatch):
    monkeypatch.setattr(
        matrix_power,
        "nearly_diagonal",
        lambda a, v, matters: (a, v),
    )
    matrices = np.eye(3) * np.resize([[1, 1, 1.5], [3, 1, 9]], (8, 1, 3)) + DIRECTIONS * 0.015
    for arrays in ([matrices], [matrices, DIRECTIONS[::-1]]):
        found = on_rung(RUNGS[0], *program_of(exponent, *arrays))
        assert np.mean(found.statuses == 0) > 0.5
        assert not misses(RUNGS[0], found, oracle(matrices, exponent, *arrays[1:])).any()


def test_only_a_positive_definite_matrix_has_a_power():
    stack = [[[[4, 0], [0, 9]], [[1, 2], [2, 1]], [[1, 0], [0, 0]], [[np.inf, 0], [0, 1]]]]
    found = values(lambda a: b.matrix_power(a, exponent=0.5), stack)
    assert (found.state[0, 1:] == UNDEFINED).all()
    np.testing.assert_allclose(found.near[0, 0], [[2, 0], [0, 3]])


def test_the_kernel_and_its_gradients_match_a_cube():
    def cube(a):
        a = (a + b.moveaxis(a, 0, 1)) / 2
        squared = b.total(b.expand_dims(a, -1) * a, 1)
        return b.total(b.expand_dims(squared, -1) * a, 1)

    def derivatives(function):
        inputs, output, batch = traced(function, MATRICES[[0, 4]])
        nodes = [output]
        for weights in DIRECTIONS[:2]:
            nodes += differentiate(nodes[-1:], [constant(weights)], [*inputs.values()], AUTOGRAD)
        return emulate(nodes, batch)

    found = derivatives(lambda a: b.matrix_power(a, exponent=3))
    np.testing.assert_allclose(found, derivatives(cube), 1e-10)
