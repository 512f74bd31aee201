"""The orthogonal factor of QR, and the matrix power that preconditions Shampoo."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.graph import symmetric
from stablab.inputs.argument import Argument
from stablab.ops.conditioning import CONDITION, falling, ill_conditioned, marks, with_spectrum
from stablab.ops.exact_qr import exact_q, exact_q_gradient, orthogonal_columns
from stablab.ops.jacobi import jacobi_power, jacobi_power_gradient
from stablab.ops.op import Arguments, Diagnostic, Implementation, Op, Request, Sweep
from stablab.ops.settings import require_number
from stablab.ops.sweeps import marking, up_to
from stablab.ops.tools import exactly, transposed, widened, without_gradient

IN_FLOAT32 = "half precision is computed in float32, then rounded"


def _for_lapack(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def _upright(function: Callable[..., Array], *matrices: Array) -> Array:
    """A wide matrix is transposed before and after."""
    if len(shape := matrices[0].shape) < 2:
        raise StablabError(f"a must be a matrix, but has shape {shape}")
    if shape[-2] >= shape[-1]:
        return function(*matrices)
    return transposed(function(*map(transposed, matrices)))


def _unit_columns(x: Array) -> Array:
    return x / np.sqrt(np.sum(np.square(x), -2, keepdims=True))


def orthogonal(a: Array, gain: float = 1) -> Array:
    require_number("gain", gain)

    def rescaled(columns: Array, divisor: Array) -> Array:
        return columns / without_gradient(divisor)  # no column's length matters

    return gain * _upright(lambda x: _unit_columns(orthogonal_columns(x, x.shape[-2], rescaled)), a)


def _signed_qr(a: Array) -> tuple[Array, Array]:
    q, r = np.linalg.qr(_for_lapack(a))
    signs = np.sign(np.diagonal(r, 0, -2, -1))
    return q * signs[..., None, :], r * signs[..., None]


def householder(a: Array, gain: float = 1) -> Array:
    return exactly(gain, a) * _upright(lambda x: _signed_qr(x)[0], a).astype(a.dtype)


def _qr_gradient(g: Array, a: Array) -> Array:
    """(G − Q·K) R⁻ᵀ by substitution, where K is the upper triangle of QᵀG and its mirror image."""
    q, r = _signed_qr(a)
    overlaps = transposed(q) @ g
    rest = g - q @ (np.triu(overlaps) + transposed(np.triu(overlaps, 1)))
    for j in reversed(range(a.shape[-1])):
        rest[..., j] /= r[..., j, j, None]
        rest[..., :j] -= rest[..., j, None] * r[..., None, :j, j]
    return rest


def householder_gradient(g: Array, a: Array, gain: float = 1) -> Array:
    return _upright(_qr_gradient, _for_lapack(exactly(gain, g) * g), a).astype(a.dtype)


def _classical(a: Array) -> Array:
    q = _unit_columns(a[..., :1])
    for j in range(1, a.shape[-1]):
        column = a[..., j : j + 1]
        overlaps = np.sum(q * column, -2, keepdims=True)
        rest = column - np.sum(q * overlaps, -1, keepdims=True)
        q = np.concatenate([q, _unit_columns(rest)], -1)
    return q


def gram_schmidt(a: Array, gain: float = 1) -> Array:
    return exactly(gain, a) * _upright(_classical, a)


def stable_orthogonal(a: Array, gain: float = 1) -> Array:
    return (gain * _upright(exact_q, a)).astype(a.dtype)


def stable_orthogonal_gradient(g: Array, a: Array, gain: float = 1) -> Array:
    return (gain * _upright(exact_q_gradient, g, a)).astype(a.dtype)


def loss_of_orthogonality(
    outputs: list[Array], inputs: Arguments, settings: Mapping[str, Any]
) -> Array:
    """The Frobenius norm of QᵀQ − I, without the gain."""
    q = outputs[0] / settings["gain"]
    q = q if q.shape[-2] >= q.shape[-1] else transposed(q)
    return np.sqrt(np.square(transposed(q) @ q - np.eye(q.shape[-1])).reshape(len(q), -1).sum(1))


def _full_rank(arguments: Arguments, request: Request) -> Arguments:
    """Where float64 cannot tell the columns apart, the diagonal moves by a little of their size."""

    def moved(a: Array) -> Array:
        for _ in range(3):
            a = request.fmt.round(a)
            sizes = np.max(np.abs(a), -2, keepdims=True)
            sizes = np.maximum(np.where(sizes == 0, 1, sizes), request.fmt.smallest_normal)
            lacking = np.linalg.matrix_rank(a / sizes) < a.shape[-1]
            steps = (64 * request.fmt.eps) ** request.rng.random(lacking.shape) * lacking
            a = a - np.copysign(steps[..., None, None] * sizes, a) * np.eye(*a.shape[-2:])
        return a

    return {"a": _upright(moved, arguments["a"])}


def _ill_conditioned(request: Request) -> tuple[Arguments, Array]:
    a, condition = ill_conditioned(request, "a")
    return {"a": a}, condition


def _entry_size(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(0, 1e4)
    return {"a": up_to(request, "a", size)}, size


def _shifted(g: Array, eps: float) -> Array:
    return (g + transposed(g)) / 2 + exactly(eps, g) * np.eye(g.shape[-1], dtype=g.dtype)


def _check_square(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise StablabError(f"g must be a square matrix, but has shape {shape}")


def matrix_power(g: Array, alpha: float = -0.25, eps: float = 1e-4) -> Array:
    _check_square(g.shape)
    require_number("alpha", alpha)
    require_number("eps", eps, 0)
    if eps == 0:
        raise StablabError("eps must be above 0, since g may be singular")
    a = _shifted(g, eps)
    if traced := getattr(a, "_stablab_matrix_power", None):
        return traced(alpha)
    return symmetric.matrix_power(a, exponent=alpha)


def _svd(g: Array, eps: float) -> tuple[Array, Array, Array]:
    """U, the singular values as a row, and V."""
    import scipy.linalg

    _check_square(g.shape)
    u, d, vt = scipy.linalg.svd(_shifted(_for_lapack(g), eps))
    return u, d[..., None, :], transposed(vt)


def svd_power(g: Array, alpha: float = -0.25, eps: float = 1e-4) -> Array:
    u, d, v = _svd(g, eps)
    return (v * np.maximum(d, eps) ** alpha @ transposed(u)).astype(g.dtype)


def svd_power_gradient(
    cotangent: Array, g: Array, alpha: float = -0.25, eps: float = 1e-4
) -> Array:
    """The textbook's: the eigenvectors' share is divided by the gaps between eigenvalues."""
    u, d, _ = _svd(g, eps)
    weights = transposed(u) @ _shifted(_for_lapack(cotangent), 0) @ u
    raised = np.maximum(d, eps)
    through_values = weights * alpha * raised ** (alpha - 1) * (d >= eps)
    through_vectors = 2 * weights * raised**alpha / (d - transposed(d))
    inner = np.where(np.eye(g.shape[-1], dtype=bool), through_values, through_vectors)
    return _shifted(u @ inner @ transposed(u), 0).astype(g.dtype)


def stable_power(g: Array, alpha: float = -0.25, eps: float = 1e-4) -> Array:
    _check_square(g.shape)
    return jacobi_power(widened(g), alpha, eps).astype(g.dtype)


def stable_power_gradient(
    cotangent: Array, g: Array, alpha: float = -0.25, eps: float = 1e-4
) -> Array:
    return jacobi_power_gradient(widened(cotangent), widened(g), alpha, eps).astype(g.dtype)


def _is_semidefinite(g: Array) -> Array:
    """As far as float64 can tell."""
    values = np.linalg.eigvalsh(g)
    return (g == transposed(g)).all(axis=(-1, -2)) & (values[..., 0] >= -1e-15 * values[..., -1])


def _semidefinite(arguments: Arguments, request: Request) -> Arguments:
    """Others become their Gram matrix, as in Shampoo, with enough on the diagonal to be rounded."""
    g, fmt = request.fmt.round(arguments["g"]), request.fmt
    _check_square(g.shape[1:])
    size = g.shape[-1]
    largest = np.maximum(np.max(np.abs(g), (-1, -2), keepdims=True), fmt.smallest_subnormal)
    gram = fmt.round(_shifted(g / largest @ transposed(g) / size, 0))
    padded = gram + np.eye(size) * size * fmt.ulp(gram)
    gram = np.where(_is_semidefinite(gram)[..., None, None], gram, padded)
    return {"g": np.where(_is_semidefinite(g)[..., None, None], g, gram)}


def _condition(g: Array, request: Request) -> Array:
    """Of the matrix whose power is taken."""
    return np.linalg.cond(_shifted(g, request.settings["eps"])).reshape(len(g), -1).max(axis=1)


def _wide_spectrum(request: Request) -> tuple[Arguments, Array]:
    """Half have full rank. The others have rank 1, as after one gradient, with exact entries."""
    _check_square(request.shapes["g"])
    condition = (1e4 / request.settings["eps"]) ** request.rng.random(request.count)
    largest = request.column(condition * request.settings["eps"], "g")
    full = with_spectrum(request, "g", largest * falling(request, condition, "g"))
    factor = request.rng.integers(-15, 16, request.shape("g"))[..., :1]
    single = factor * transposed(factor) * np.exp2(np.floor(np.log2(largest / 225)))
    chosen = np.where(request.column(request.signs(), "g") > 0, full, single)
    g = _semidefinite({"g": chosen}, request)["g"]
    return {"g": g}, _condition(g, request)


def _close_eigenvalues(request: Request) -> tuple[Arguments, Array]:
    _check_square(request.shapes["g"])
    gap = request.sizes(request.fmt.eps, 1) * (request.rng.random(request.count) > 0.05)
    spectrum = 1 + request.column(gap, "g") * np.arange(request.shapes["g"][-1])
    return {"g": with_spectrum(request, "g", spectrum)}, gap


OPS = [
    Op(
        "orthogonal",
        "gain·Q, where a = QR and R has a positive diagonal",
        orthogonal,
        {"a": Argument((4, 3))},
        {
            "householder": Implementation(
                householder,
                f"np.linalg.qr, which works in float64, times sign(diag R); {IN_FLOAT32}",
                householder_gradient,
            ),
            "gram_schmidt": Implementation(gram_schmidt, "classical Gram–Schmidt"),
            "stable": Implementation(
                stable_orthogonal,
                "Gram–Schmidt in exact integers: slow, and for small matrices",
                stable_orthogonal_gradient,
            ),
        },
        [
            Sweep(CONDITION, _ill_conditioned, marks),
            Sweep("size of entries", _entry_size, marking("square underflows", "square overflows")),
        ],
        long_rows=(),
        constrain=_full_rank,
        diagnostic=Diagnostic("‖QᵀQ − I‖", loss_of_orthogonality),
    ),
    Op(
        "matrix_power",
        "((g + gᵀ)/2 + eps·I)^alpha, for semidefinite g",
        matrix_power,
        {"g": Argument((3, 3))},
        {
            "svd": Implementation(
                svd_power,
                f"V·max(d, eps)^alpha·Uᵀ, with the textbook gradient; {IN_FLOAT32}",
                svd_power_gradient,
            ),
            "stable": Implementation(
                stable_power,
                "Jacobi's rotations and divided differences; widens to pairs of float64",
                stable_power_gradient,
            ),
        },
        [
            Sweep(CONDITION, _wide_spectrum, marks),
            Sweep("gap between eigenvalues", _close_eigenvalues),
        ],
        long_rows=(),
        constrain=_semidefinite,
    ),
]
