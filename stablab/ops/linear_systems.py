"""Least squares, the Kalman update and the Gaussian log-density.

NumPy's solves and factorisations work in float64 whatever they are given, so in a narrower format
the naive forms fail by what they compute around those.
"""

from collections.abc import Mapping

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, Shape
from stablab.inputs.argument import Argument
from stablab.ops.conditioning import CONDITION, falling, ill_conditioned, marks, with_spectrum
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.sweeps import marking
from stablab.ops.tools import exactly, largest_exponent, narrowed, product, widened

_IN_FLOAT64 = "widens to float64"


def _check_shapes(layout: Mapping[str, str], *arrays: Array) -> None:
    """`layout` names each argument's axes by letters, and equal letters must have equal sizes."""
    sizes: dict[str, int] = {}
    for (name, axes), x in zip(layout.items(), arrays, strict=True):
        pairs = zip(axes, x.shape, strict=False)
        if x.ndim != len(axes) or any(sizes.setdefault(k, n) != n for k, n in pairs):
            wanted = ", ".join(f"{k} ({', '.join(own)})" for k, own in layout.items())
            raise StablabError(f"the shapes must be {wanted}, but {name} has {x.shape}")


def _solve(a: Array, y: Array) -> Array:
    return np.linalg.solve(widened(a), widened(y)).astype(y.dtype)


def _inverse(a: Array) -> Array:
    return np.linalg.inv(widened(a)).astype(a.dtype)


def _substituted(lower: Array, y: Array, trans: str = "N") -> Array:
    import scipy.linalg

    return scipy.linalg.solve_triangular(lower, y, trans, lower=True, check_finite=False)


def least_squares(a: Array, b: Array) -> Array:
    _check_shapes({"a": "mn", "b": "m"}, a, b)
    if a.shape[0] < a.shape[1]:
        raise StablabError(f"a must not be wider than it is tall, but has shape {a.shape}")
    q, r = np.linalg.qr(a)
    return _substituted(r.T, q.T @ b, "T")


def normal_equations(a: Array, b: Array) -> Array:
    return _solve(product(a.T, a), product(a.T, b))


def _near_one(x: Array) -> tuple[Array, Array]:
    """x·2⁻ᵉ in float64, and e."""
    exponent = largest_exponent(widened(x), tuple(range(x.ndim))).ravel()[0]
    return np.ldexp(widened(x), -exponent), exponent


def stable_least_squares(a: Array, b: Array) -> Array:
    (matrix, below), (y, above) = _near_one(a), _near_one(b)
    return np.ldexp(least_squares(matrix, y), above - below).astype(a.dtype)


def least_squares_gradient(g: Array, a: Array, b: Array) -> tuple[Array, ...]:
    """With z = (AᵀA)⁻¹g, they are (b − Ax)·zᵀ − Az·xᵀ and Az."""
    (matrix, below), (y, above) = _near_one(a), _near_one(b)
    q, r = np.linalg.qr(matrix)
    x, halfway = _substituted(r.T, q.T @ y, "T"), _substituted(r.T, widened(g))
    residual, z = y - q @ (q.T @ y), _substituted(r.T, halfway, "T")
    by_a = np.outer(residual, z) - np.outer(q @ halfway, x)
    return narrowed(a, np.ldexp(by_a, above - 2 * below), np.ldexp(q @ halfway, -below))


def _well_fitted(request: Request) -> tuple[Arguments, Array]:
    """With a small residual, as a regression has. A large one makes the problem itself harder."""
    a, condition = ill_conditioned(request, "a")
    x = request.rng.normal(size=(request.count, a.shape[-1], 1))
    return {"a": a, "b": (a @ x)[..., 0]}, condition


def _check_kalman(cov: Array, sensor: Array, noise: Array) -> None:
    _check_shapes({"cov": "nn", "sensor": "mn", "noise": "mm"}, cov, sensor, noise)


def _symmetric(x: Array) -> Array:
    return (x + x.T) / exactly(2, x)


def _gain(cov: Array, sensor: Array, noise: Array) -> Array:
    seen = product(sensor, cov)
    return _solve(product(seen, sensor.T) + noise, seen).T


def kalman_update(cov: Array, sensor: Array, noise: Array) -> Array:
    _check_kalman(cov, sensor, noise)
    cov, noise = _symmetric(cov), _symmetric(noise)
    return cov - product(_gain(cov, sensor, noise), product(sensor, cov))


def joseph_update(cov: Array, sensor: Array, noise: Array) -> Array:
    cov, noise = _symmetric(cov), _symmetric(noise)
    gain = _gain(cov, sensor, noise)
    rest = np.eye(len(cov), dtype=cov.dtype) - product(gain, sensor)
    return product(product(rest, cov), rest.T) + product(product(gain, noise), gain.T)


def _square_root(cov: Array, sensor: Array, noise: Array) -> Array:
    """L·R⁻¹, where cov = L·Lᵀ, noise = N·Nᵀ and [N⁻¹·H·L; I] = Q·R. Its square is the update."""
    # With the states that the sensor shows most first, that product does not cancel.
    order = np.argsort(-np.sqrt(np.diagonal(cov)) * np.abs(sensor).max(axis=0))
    factor = np.linalg.cholesky(cov[order][:, order])[np.argsort(order)]
    seen = _substituted(np.linalg.cholesky(noise), sensor @ factor)
    r = np.linalg.qr(np.concatenate([seen, np.eye(len(cov))])).R
    return _substituted(r.T, factor.T).T


def _in_float64(cov: Array, sensor: Array, noise: Array) -> tuple[Array, ...]:
    return _symmetric(widened(cov)), widened(sensor), _symmetric(widened(noise))


def square_root_update(cov: Array, sensor: Array, noise: Array) -> Array:
    root = _square_root(*_in_float64(cov, sensor, noise))
    return (root @ root.T).astype(cov.dtype)


def square_root_gradient(g: Array, cov: Array, sensor: Array, noise: Array) -> tuple[Array, ...]:
    """With the gain K, the result P and M = I − KH, they are MᵀGM, −2·KᵀGP and KᵀGK."""
    wide, weights = _in_float64(cov, sensor, noise), _symmetric(widened(g))
    root, gain = _square_root(*wide), _gain(*wide)
    rest = np.eye(len(cov)) - gain @ wide[1]
    by_sensor = -2 * gain.T @ weights @ root @ root.T
    return narrowed(cov, rest.T @ weights @ rest, by_sensor, gain.T @ weights @ gain)


def _vague_prior(request: Request) -> tuple[Arguments, Array]:
    """A filter's first step: what is measured was hardly known before."""
    ratio = request.sizes(1, 4 / request.fmt.eps)
    prior = np.minimum(np.sqrt(request.column(ratio, "cov")), 1e4)
    rest = prior / request.column(ratio, "cov")
    size, seen = request.shapes["cov"][-1], request.shapes["noise"][-1]
    units = np.where(np.arange(size) < seen, prior, rest)
    cov, noise = (with_spectrum(request, k, _two_to_one(request, k)) for k in ("cov", "noise"))
    sensor = np.broadcast_to(np.eye(seen, size), request.shape("sensor"))
    drawn = {"cov": cov * np.sqrt(units * units.mT), "sensor": sensor, "noise": noise * rest}
    return drawn, ratio


def _two_to_one(request: Request, name: str) -> Array:
    return falling(request, np.full(request.count, 2.0), name)


def _log_constant(x: Array) -> Array:
    return exactly(len(x) / 2, x) * np.log(exactly(8, x) * np.arctan(exactly(1, x)))  # of 2π


def gaussian_log_density(x: Array, cov: Array) -> Array:
    _check_shapes({"x": "n", "cov": "nn"}, x, cov)
    factor = np.linalg.cholesky(_symmetric(cov))
    z = _substituted(factor, x)
    return -(z / 2) @ z - np.sum(np.log(np.diagonal(factor))) - _log_constant(x)


def naive_log_density(x: Array, cov: Array) -> Array:
    cov = _symmetric(cov)
    determinant = np.linalg.det(widened(cov)).astype(cov.dtype)
    distance = product(x, product(_inverse(cov), x))
    return (distance + np.log(determinant)) / exactly(-2, x) - _log_constant(x)


def stable_log_density(x: Array, cov: Array) -> Array:
    return gaussian_log_density(widened(x), widened(cov)).astype(x.dtype)


def log_density_gradient(g: Array, x: Array, cov: Array) -> tuple[Array, ...]:
    """With z = Σ⁻¹x, they are −z and (z·zᵀ − Σ⁻¹)/2."""
    factor = np.linalg.cholesky(_symmetric(widened(cov)))
    inverse = _substituted(factor, np.eye(len(x)))
    z, weight = _substituted(factor, _substituted(factor, widened(x)), "T"), widened(g)
    by_cov = np.outer(weight / 2 * z, z) - (weight / 2 * inverse.T) @ inverse
    return narrowed(x, -weight * z, by_cov)


def _variance(request: Request) -> tuple[Arguments, Array]:
    variance = request.sizes(max(request.fmt.smallest_normal**0.5, 1e-100), 1e4)
    cov = with_spectrum(request, "cov", _two_to_one(request, "cov"))
    x = request.rng.normal(size=request.shape("x")) * np.sqrt(request.column(variance, "x"))
    return {"x": x, "cov": cov * request.column(variance, "cov")}, variance


def _covariance(shape: Shape) -> Argument:
    return Argument.of_kind("spd", shape=shape)


OPS = [
    Op(
        "least_squares",
        "the x with the least ‖a·x − b‖",
        least_squares,
        {"a": Argument((4, 2)), "b": Argument((4,))},
        {
            "naive": Implementation(normal_equations, "the normal equations, aᵀa·x = aᵀb"),
            "stable": Implementation(
                stable_least_squares, f"by QR; {_IN_FLOAT64}", least_squares_gradient
            ),
        },
        [Sweep(CONDITION, _well_fitted, marks)],
        long_rows=(),
    ),
    Op(
        "kalman_update",
        "cov − K·sensor·cov, with K = cov·sensorᵀ·(sensor·cov·sensorᵀ + noise)⁻¹",
        kalman_update,
        {"cov": _covariance((2, 2)), "sensor": Argument((1, 2)), "noise": _covariance((1, 1))},
        {
            "naive": Implementation(kalman_update, "as defined"),
            "joseph": Implementation(joseph_update, "Joseph's form, a sum of two covariances"),
            "stable": Implementation(
                square_root_update,
                f"a square-root filter, by Cholesky and QR; {_IN_FLOAT64}",
                square_root_gradient,
            ),
        },
        [Sweep("prior variance over the noise's", _vague_prior)],
        long_rows=(),
    ),
    Op(
        "gaussian_log_density",
        "−(xᵀ·cov⁻¹·x + log det cov + n·log 2π)/2",
        gaussian_log_density,
        {"x": Argument((4,)), "cov": _covariance((4, 4))},
        {
            "naive": Implementation(naive_log_density, "by the inverse and the determinant"),
            "stable": Implementation(
                stable_log_density,
                f"by Cholesky, with a sum of logarithms; {_IN_FLOAT64}",
                log_density_gradient,
            ),
        },
        [Sweep("variance", _variance, marking("square underflows"))],
        long_rows=(),
    ),
]
