"""A threshold for clipping gradients that follows the recent norms."""

import numpy as np

from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.doubled import Doubled
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.settings import axis_from_end, require_number
from stablab.ops.sweeps import marking, up_to
from stablab.ops.tools import exactly, widened


def _decay_at(n: int, decay: float, like: Array) -> Array:
    return np.minimum(exactly(decay, like), exactly(n, like) / exactly(n + 1, like))


def adaptive_max_norm(
    norms: Array, axis: int = -1, std_factor: float = 2, decay: float = 0.95, eps: float = 1e-8
) -> Array:
    """b − a² has a recurrence of its own, which does not cancel."""
    require_number("std_factor", std_factor)
    require_number("decay", decay, 0, 1)
    require_number("eps", eps, 0)
    axis = axis_from_end(axis, norms.ndim)
    first, *later = np.moveaxis(np.log(norms + eps), axis, 0)
    means, variances = [first], [np.zeros_like(first)]
    for n, log in enumerate(later, 1):
        kept, gap = _decay_at(n, decay, norms), log - means[-1]
        means.append(kept * means[-1] + (1 - kept) * log)
        variances.append(kept * (variances[-1] + (1 - kept) * np.square(gap)))
    spread = np.sqrt(np.maximum(np.stack(variances, axis), eps))
    return np.exp(np.stack(means, axis) + std_factor * spread)


def max_norm_from_moments(
    norms: Array, axis: int = -1, std_factor: float = 2, decay: float = 0.95, eps: float = 1e-8
) -> Array:
    axis, logs = axis_from_end(axis, norms.ndim), np.log(norms + exactly(eps, norms))
    powers = np.moveaxis(np.stack([logs, np.square(logs)]), axis, 0)
    averages = [np.zeros_like(powers[0])]
    for n, latest in enumerate(powers):
        taken = exactly(1, norms) - _decay_at(n, decay, norms)
        averages.append(averages[-1] - (averages[-1] - latest) * taken)
    mean, mean_square = np.stack(averages[1:], axis)
    spread = np.sqrt(np.maximum(exactly(eps, norms), mean_square - np.square(mean)))
    return np.exp(mean + exactly(std_factor, norms) * spread)


def _log_moments(norms: Array, decay: float, eps: float) -> tuple[Array, Array, Doubled, Doubled]:
    """Along the first axis: each step's decay, gap from the last mean, mean and variance."""
    logs = (Doubled(norms) + eps).log()
    counts = np.arange(len(norms))
    ratios = Doubled(counts) / (counts + 1)
    decays = Doubled.where((ratios - decay).high < 0, ratios, decay)
    shares = 1 - decays
    gaps, means, variances = (Doubled(np.zeros(norms.shape)) for _ in range(3))
    means[0] = logs[0]
    for n in counts[1:]:
        gaps[n] = logs[n] - means[n - 1]
        move = shares[n] * gaps[n]
        means[n] = means[n - 1] + move
        variances[n] = decays[n] * (variances[n - 1] + move * gaps[n])
    return decays.high, gaps.high, means, variances


def _threshold(means: Doubled, variances: Doubled, std_factor: float, eps: float) -> Array:
    spread = Doubled.where(variances.high > eps, variances, eps).sqrt()
    return (means + spread * std_factor).exp().high


def stable_max_norm(
    norms: Array, axis: int = -1, std_factor: float = 2, decay: float = 0.95, eps: float = 1e-8
) -> Array:
    _, _, means, variances = _log_moments(np.moveaxis(widened(norms), axis, 0), decay, eps)
    return np.moveaxis(_threshold(means, variances, std_factor, eps), 0, axis).astype(norms.dtype)


def stable_max_norm_gradient(
    g: Array,
    norms: Array,
    axis: int = -1,
    std_factor: float = 2,
    decay: float = 0.95,
    eps: float = 1e-8,
) -> Array:
    weights, lanes = (np.moveaxis(widened(x), axis, 0) for x in (g, norms))
    decays, gaps, means, variances = _log_moments(lanes, decay, eps)
    of_means = weights * _threshold(means, variances, std_factor, eps)
    of_variances = np.where(
        variances.high > eps, of_means * std_factor / (2 * np.sqrt(variances.high)), 0
    )
    to_logs, to_mean, to_variance = np.empty_like(lanes), 0.0, 0.0
    for n in reversed(range(len(lanes))):
        kept = decays[n]
        to_mean, to_variance = to_mean + of_means[n], kept * (to_variance + of_variances[n])
        to_logs[n] = (1 - kept) * (to_mean + 2 * to_variance * gaps[n])
        to_mean = to_mean - to_logs[n]
    return np.moveaxis(to_logs / (lanes + eps), 0, axis).astype(norms.dtype)


def _steady_norms(request: Request, size: Array, spread: Array) -> Arguments:
    noise = up_to(request, "norms", spread)
    return {"norms": request.column(size, "norms") * (1 + noise)}


def _norm_spread(request: Request) -> tuple[Arguments, Array]:
    spread = request.sizes(request.fmt.eps, 0.9)
    return _steady_norms(request, np.full(request.count, 1000.0), spread), spread


def _norm_size(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(1e-12, 1e4)
    return _steady_norms(request, size, np.full(request.count, 0.01)), size


OPS = [
    Op(
        "adaptive_max_norm",
        "exp(a + std_factor·√max(eps, b − a²)), a and b moving averages of log norm and its square",
        adaptive_max_norm,
        {"norms": Argument(range=(0, 1e4))},
        {
            "moments": Implementation(max_norm_from_moments, "as defined, so b − a² cancels"),
            "stable": Implementation(
                stable_max_norm,
                "a running variance of the logs; widens to pairs of float64",
                stable_max_norm_gradient,
            ),
        },
        [
            Sweep("relative spread of norms", _norm_spread),
            Sweep("size of norms", _norm_size, marking(setting="eps")),
        ],
        long_rows=(32,),  # past the warm-up of the decay
    ),
]
