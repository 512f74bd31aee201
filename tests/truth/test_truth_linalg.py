"""Linear algebra's enclosures and gradients on every rung, against mpmath's own routines."""

from functools import cache

import mpmath
import numpy as np
import pytest
from arb_oracle import each, precision
from flint import arb
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from truth_checks import RUNGS, gradients, misses, on_rung, rung_name, traced, values, wrong

from stablab.formats import FLOAT64
from stablab.graph import build as b
from stablab.graph import linalg as la
from stablab.graph.emulate import emulate
from stablab.graph.formulas import matmul
from stablab.graph.gradients import AUTOGRAD, EXACT, differentiate
from stablab.graph.node import constant
from stablab.truth import eigenvalues
from stablab.truth.exact import INFINITE, KNOWN, UNDEFINED, UNRESOLVED
from stablab.truth.normwise import NormwiseBalls
from stablab.truth.program import Program

RNG = np.random.default_rng(0)


def with_spectrum(spectrum, rows=3, symmetric=False):
    left = np.linalg.qr(RNG.normal(size=(rows, 3))).Q
    a = left * spectrum @ (left if symmetric else np.linalg.qr(RNG.normal(size=(3, 3))).Q).T
    return (a + a.T) / 2 if symmetric else a


def general(rows):
    plain = with_spectrum([3, 2, 1], rows)
    return np.array(
        [
            plain,
            with_spectrum([1, 1e-6, 1e-13], rows),
            with_spectrum([2, 2, 2], rows),
            plain * np.geomspace(1e-25, 1e25, rows)[:, None],
            plain * [1e20, 1, 1e-20],
            plain * 1e-150,
            np.eye(rows, 3)[::-1] * [5, -3, 2] + np.eye(rows, 3) * [1, 0, 0],
        ]
    )


SQUARE, TALL = general(3), general(4)
SCALES = np.array([1e-20, 1, 1e20])
DEFINITE = np.array(
    [
        *(with_spectrum(x, symmetric=True) for x in ([1, 2, 5], [1e-12, 1e-5, 1], [3, 3, 3])),
        with_spectrum([1, 2, 3], symmetric=True) * np.outer(SCALES, SCALES),
        [[2, 1, 0], [1, 3, 0], [0, 0, 5]],
        [[1, 1e-30, 1e-25], [1e-30, 2, 0], [1e-25, 0, 1]],
    ]
)
EXPONENTS = np.array([*SQUARE[[0, 1, 5, 6]], SQUARE[0] * 100, np.triu(SQUARE[2]) * 1e3 - 1e3])
Y = np.array([[1, -2], [0.5, 0], [3, 1e-10]])


def squared(a):
    return a.apply(lambda x: x * x)


def mirrored(a):
    return mpmath.matrix([[a[max(i, j), min(i, j)] for j in range(3)] for i in range(3)])


def cut_off(a, rtol):
    left, sizes, right = mpmath.svd_r(a)
    return right.T * mpmath.diag([1 / x if x > rtol * sizes[0] else 0 for x in sizes]) * left.T


def polar(a):
    left, _, right = mpmath.svd_r(a)
    return left * right


def polar_of(a):
    left, _, right = la.svd(a)
    return matmul(left, right)


def last_column(x):
    return b.square(b.part(x, slice(-1, None), -1))


# The graph's function, mpmath's, and the matrices. Squares hide the free signs.
CASES = {
    "solve": (
        lambda a: la.solve(a, constant(Y)),
        lambda a: a**-1 * mpmath.matrix(Y.tolist()),
        SQUARE,
    ),
    "solve lower": (
        lambda a: la.solve_triangular(a, a, lower=True),
        lambda a: mpmath.matrix(np.tril(np.array(a.tolist())).tolist()) ** -1 * a,
        SQUARE[:-1],
    ),
    "det": (la.det, mpmath.det, SQUARE),
    "slogdet": (
        lambda a: b.stack(la.slogdet(a)),
        lambda a: [mpmath.sign(x := mpmath.det(a)), mpmath.log(abs(x))],
        SQUARE,
    ),
    "cholesky": (
        lambda a: la.cholesky(la.mirrored(a)),
        lambda a: mpmath.cholesky(mirrored(a)),
        DEFINITE,
    ),
    "qr q": (lambda a: b.square(la.qr(a)[0]), lambda a: squared(mpmath.qr(a)[0][:, :3]), TALL),
    "qr complete": (
        lambda a: b.square(la.qr(a, True)[0]),
        lambda a: squared(mpmath.qr(a)[0]),
        TALL,
    ),
    "qr r": (lambda a: b.square(la.qr(a, True)[1]), lambda a: squared(mpmath.qr(a)[1]), TALL),
    "qr wide": (
        lambda a: b.square(b.concatenate(la.qr(la.transposed(a)), -1)),
        lambda a: np.hstack([(q := mpmath.qr(a.T[:, :3])[0]).tolist(), (q.T * a.T).tolist()]) ** 2,
        TALL[:3],
    ),
    "eigh values": (
        lambda a: la.eigh(la.mirrored(a))[0],
        lambda a: mpmath.eigsy(mirrored(a))[0],
        np.array([*DEFINITE, *SQUARE]),
    ),
    "eigh vectors": (
        lambda a: b.square(la.eigh(la.mirrored(a))[1]),
        lambda a: squared(mpmath.eigsy(mirrored(a))[1]),
        np.array([*DEFINITE, *SQUARE[:-1]]),
    ),
    "svd values": (la.singular_values, lambda a: mpmath.svd_r(a)[1], TALL),
    "svd polar": (polar_of, polar, TALL),
    "svd complete": (
        lambda a: last_column(la.svd(a, True)[0]),
        lambda a: squared(mpmath.qr(a)[0][:, 3]),
        TALL[:-1],
    ),
    "pinv": (lambda a: la.pinv(a, 1e-15), lambda a: cut_off(a, 1e-15), TALL),
    "pinv cut": (lambda a: la.pinv(a, 0.45), lambda a: cut_off(a, 0.45), TALL),
    "expm": (la.expm, mpmath.expm, EXPONENTS),
}
each_case = pytest.mark.parametrize("name", CASES)


def by_mpmath(name, a):
    found = CASES[name][1](mpmath.matrix(a.tolist()))
    return np.array(found.tolist() if isinstance(found, mpmath.matrix) else found, object).ravel()


@cache
def oracle(name):
    """Arb balls, far narrower than any rung's."""
    with mpmath.workprec(2000), precision(2000):
        found = np.array([by_mpmath(name, a) for a in CASES[name][2]])
        return each(lambda x: arb(mpmath.nstr(x, 500)) * arb(1, 1e-300) + arb(0, "1e-520"), found)


def flat(name):
    return lambda a: b.flatten(CASES[name][0](a))


@each_case
def test_every_rung_encloses_it(name):
    _, output, batch = traced(flat(name), CASES[name][2])
    program = Program([output])
    for rung in [NormwiseBalls(), *RUNGS[:-1]]:
        found = on_rung(rung, program, batch)
        assert not misses(rung, found, oracle(name)).any(), rung_name(rung)


@each_case
def test_the_ladder_resolves_it(name):
    exact = values(flat(name), CASES[name][2], fmt=FLOAT64)
    assert not (exact.state == UNRESOLVED).any()
    assert not wrong(exact, oracle(name)).any()


@each_case
def test_its_gradient_is_the_central_difference(name):
    a = CASES[name][2][0]
    inputs, output, batch = traced(flat(name), [a])
    weights, direction = RNG.normal(size=output.shape), RNG.normal(size=a.shape)
    with mpmath.workprec(300):
        step = direction.astype(object) * mpmath.mpf(2) ** -100
        slope = float((by_mpmath(name, a + step) - by_mpmath(name, a - step)) @ weights * 2**99)
    exact = gradients(flat(name), [a], fmt=FLOAT64, cotangent=weights)
    assert (exact.near * direction).sum() == pytest.approx(slope, rel=1e-12)
    for rules in (EXACT, AUTOGRAD)[: 1 if name == "pinv cut" else 2]:
        (node,) = differentiate([output], [constant(weights)], [*inputs.values()], rules)
        assert (emulate([node], batch)[0] * direction).sum() == pytest.approx(slope, rel=1e-9)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda a: la.solve(a, constant(np.ones((14, 1)))), lambda a: a**-1 * mpmath.ones(14, 1)),
        (lambda a: la.det(b.flip(a, -1)), lambda a: mpmath.matrix([-mpmath.det(a)])),
        (la.cholesky, mpmath.cholesky),
    ],
    ids=["solve", "det", "cholesky"],
)
def test_a_larger_matrix_is_enclosed_after_preconditioning(formula, expected):
    basis = np.linalg.qr(RNG.normal(size=(14, 14))).Q
    stack = np.array([basis * np.geomspace(1, x, 14) @ basis.T for x in (0.1, 1e-12)])
    stack += stack.mT
    with mpmath.workprec(600), precision(600):
        found = np.array([list(expected(mpmath.matrix(a.tolist()))) for a in stack], object)
        balls = each(lambda x: arb(mpmath.nstr(x, 150)) * arb(1, 1e-120), found)
    _, output, batch = traced(lambda a: b.flatten(formula(a)), stack)
    for rung in [NormwiseBalls(), *RUNGS[:3]]:
        assert not misses(rung, on_rung(rung, Program([output]), batch), balls).any()
    exact = values(lambda a: b.flatten(formula(a)), stack, fmt=FLOAT64)
    assert (exact.state == KNOWN).all() and not wrong(exact, balls).any()


@pytest.mark.parametrize("name", ["eigh values", "eigh vectors", "svd polar"])
def test_the_bounds_cover_what_no_rotation_has_cleared(name, monkeypatch):
    def roughly(a, gram, real=eigenvalues._rough_vectors):
        turned = np.moveaxis(real(a, gram), -1, 0) + RNG.normal(size=(3, 3)) * 1e-4
        return np.moveaxis(np.linalg.qr(turned).Q, 0, -1)

    monkeypatch.setattr(eigenvalues, "_rough_vectors", roughly)
    _, output, batch = traced(flat(name), CASES[name][2])
    found = on_rung(RUNGS[0], Program([output]), batch)
    assert not misses(RUNGS[0], found, oracle(name)).any()
    assert 1e-9 < (found.parts[1] - found.parts[0])[0].max() < 0.1


def root(a):
    spectrum, vectors = la.eigh(la.mirrored(a))
    return matmul(vectors * b.sqrt(spectrum), la.transposed(vectors))


def test_a_function_of_a_matrix_has_its_value_at_repeated_and_zero_eigenvalues():
    ones = np.ones((3, 3))
    exact = values(root, [np.eye(3) + ones, 3 * ones, 0 * ones], fmt=FLOAT64)
    assert (exact.state == KNOWN).all()
    assert exact.near == pytest.approx(np.array([np.eye(3) + ones / 3, ones, 0 * ones]), rel=1e-15)


def test_its_gradient_there_is_the_limit():
    weights = np.array([[1.0, 2], [3, 4]])
    exact = gradients(root, [4 * np.eye(2)], cotangent=weights)
    assert exact.near[0] == pytest.approx(np.array([[1, 0], [5, 4]]) / 4)


SINGULAR = np.array([[[1.0, 2, 3], [4, 5, 6], [7, 8, 9]], np.full((3, 3), 0.1), np.zeros((3, 3))])


def test_a_singular_matrix_is_known_to_be():
    assert (values(la.inv, SINGULAR).state == UNDEFINED).all()
    assert (values(la.det, SINGULAR, fmt=FLOAT64).near == 0).all()
    assert (values(lambda a: la.slogdet(a)[1], SINGULAR).state == INFINITE).all()
    assert values(lambda a: la.rank(a, 0), SINGULAR).near.tolist() == [2, 1, 0]
    inverse = values(lambda a: la.pinv(a, 0), SINGULAR, fmt=FLOAT64).near
    assert inverse == pytest.approx(np.linalg.pinv(SINGULAR), abs=1e-14)


def from_qr(a):
    return matmul(*la.qr(a))


def from_svd(a):
    left, sizes, right = la.svd(a)
    return matmul(left * sizes, right)


@seed(0)
@settings(max_examples=8, deadline=None, database=None)
@given(arrays(float, (3, 3), elements=st.integers(-2, 2)))
def test_the_factors_multiply_back_whatever_the_rank(a):
    for product in (from_qr, from_svd):
        assert values(product, [a]).near == pytest.approx(a[None], abs=1e-12)
