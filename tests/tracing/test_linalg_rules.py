"""Linear algebra in each library: the truth of a trace against the library's own float64.

The matrices are not symmetric, so reading the wrong triangle shows. Signs are taken out by `abs`.
"""

import numpy as np
import pytest
import scipy.linalg
from differential import assert_agrees, assert_same_with_gradients, function_of

from stablab.tracing.frameworks import adapter_for

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = np.random.default_rng(0).normal(size=(2, 4, 3)) + 4 * np.eye(4, 3)
START = "a, v, y = x[:3], x[3], x[2:].T + 1; "

NUMPY = """
    L.solve(a, v), L.solve(a, y), L.solve(a[None], y), L.inv(a), L.det(a), *L.slogdet(-a)
    L.cholesky(a), L.cholesky(a, upper=True), L.matrix_power(a, -2), L.eigvalsh(a, "U")
    *map(abs, (*L.qr(x), *L.qr(x.T), *L.qr(x, "complete"), L.qr(x, "r"), *L.eigh(a)))
    *map(abs, (*L.svd(x), *L.svd(x.T, full_matrices=False))), L.svdvals(x), L.cond(a)
    L.pinv(x), L.pinv(x.T, rcond=0.8), L.pinv(a, hermitian=True), L.matrix_rank(x, 3.5)
    *L.lstsq(x, x[:, 0] ** 2), L.lstsq(x.T, y)[0], L.norm(a, 2), L.norm(x, "nuc")
    S.solve(a, v), S.solve(a, y, transposed=True), S.solve(a, v, assume_a="pos"), S.inv(a), S.det(a)
    S.solve(a, v, lower=True, assume_a="sym"), S.solve_triangular(a, y, 1, unit_diagonal=True)
    S.cholesky(a), S.cholesky(a, lower=True), S.cho_solve(S.cho_factor(a), v), S.expm(a / 4)
    *map(abs, (*S.qr(x, mode="economic"), *S.svd(x), *S.eigh(a, lower=False))), S.svdvals(x)
    S.eigvalsh(a, a @ a.T), S.pinv(x, rtol=0.8), S.pinvh(a), S.lstsq(x, x[:, 0] ** 2)[0]
"""
TORCH = """
    L.solve(a, v), L.solve(a, y.T, left=False), L.inv(a), L.det(a), *L.slogdet(-a), a.logdet()
    L.cholesky(a), L.cholesky(a, upper=True), torch.cholesky_solve(y, a), L.matrix_exp(a / 4)
    L.solve_triangular(a, y, upper=True), torch.cholesky_solve(y, a, upper=True)
    L.solve_triangular(a, y.T, upper=False, left=False, unitriangular=True)
    *map(abs, (*L.qr(x), *L.qr(x.T), *L.eigh(a), *L.eigh(a, "U"))), L.eigvalsh(a)
    *map(abs, (*L.svd(x, False), *L.svd(x.T, False))), L.svdvals(x), L.matrix_norm(a, "nuc")
    L.pinv(x), L.pinv(x.T), L.lstsq(x, x[:, :2] ** 2).solution, L.matrix_power(a, -2)
"""
JAX = """
    L.solve(a, v), L.solve(a, y), L.inv(a), L.det(a), *L.slogdet(-a), S.solve(a, y, assume_a="pos")
    L.cholesky(a), S.cho_solve(S.cho_factor(a), v), S.solve_triangular(a, y, 1, unit_diagonal=True)
    *map(abs, (*L.qr(x), *L.eigh(a), *L.svd(x.T, full_matrices=False))), L.eigvalsh(a)
    L.pinv(x), L.lstsq(x, x[:, 0] ** 2)[0], S.lu_solve(S.lu_factor(x[1:]), v)
"""


def each(cases):
    return pytest.mark.parametrize("case", [*map(str.strip, cases.strip().splitlines())])


@each(NUMPY)
def test_numpy_and_scipy(case):
    function = function_of(START + case, L=np.linalg, S=scipy.linalg)
    assert_agrees(adapter_for("numpy", "cpu"), function, ROWS)


@each(TORCH)
def test_pytorch(case):
    torch = pytest.importorskip("torch")
    function = function_of(START + case, L=torch.linalg, torch=torch)
    assert_same_with_gradients(adapter_for("torch", "cpu"), function, ROWS)


@each(JAX)
def test_jax(case):
    jax = pytest.importorskip("jax")
    function = function_of(START + case, L=jax.numpy.linalg, S=jax.scipy.linalg)
    assert_same_with_gradients(adapter_for("jax", "cpu"), jax.jit(function), ROWS)


def test_jaxs_expm_is_scipys():
    jax = pytest.importorskip("jax")
    function = function_of("S.expm(x[:3])", S=jax.scipy.linalg)
    assert_agrees(adapter_for("jax", "cpu"), function, ROWS, lambda x: [scipy.linalg.expm(x[:3])])
