"""One faulty function for each common kind of numerical bug, written beside the rules for them."""

import math

import jax.numpy as jnp
import numpy as np
import torch
from jax.scipy.special import ndtr
from scipy import special


def importance_weighted_mean(logp, old_logp, reward, mask):
    ratio = torch.exp(logp - old_logp)
    return (ratio * reward * mask).sum() / mask.sum().clamp(min=1)


def masked_log_likelihood(p, mask):
    return (torch.log(p) * mask).sum()


def masked_softmax(scores, mask):
    weights = np.exp(scores) * mask
    return weights / weights.sum(axis=-1, keepdims=True)


def causal_decay(rate):
    total = torch.cumsum(-rate, dim=-1)
    return torch.exp(total[..., :, None] - total[..., None, :]).tril()


def filled_attention(scores, mask):
    return torch.softmax(scores.masked_fill(~mask, -1e9), dim=-1)


def entropy(p):
    return -np.sum(p * np.log(p))


def merged_log_total(first, second, keep):
    first = jnp.where(keep > 0, first, -jnp.inf)
    peak = first.max()
    total = jnp.exp(first - peak).sum()
    top = jnp.maximum(peak, second.max())
    return top + jnp.log(total * jnp.exp(peak - top) + jnp.exp(second - top).sum())


def von_mises_log_density(angle, kappa):
    return kappa * torch.cos(angle) - torch.log(2 * math.pi * torch.i0(kappa))


def mean_resultant_length(kappa):
    return special.i1(kappa) / special.i0(kappa)


def half_space_temperature(x):
    return np.exp(x**2) * special.erfc(x)


def interval_log_mass(low, width):
    return torch.log(torch.special.ndtr(low + width) - torch.special.ndtr(low))


def inverse_mills_ratio(z):
    return jnp.exp(-0.5 * z**2) / math.sqrt(2 * math.pi) / ndtr(z)


def regression(design, y):
    return np.linalg.inv(design.T @ design) @ design.T @ y


def gaussian_normaliser(cov):
    return -0.5 * torch.log(torch.linalg.det(cov))


def covariance_update(cov, sensor, noise):
    gain = cov @ sensor.T @ np.linalg.inv(sensor @ cov @ sensor.T + noise)
    return cov - gain @ sensor @ cov


def covariance_matrix(x):
    mean = x.mean(axis=0)
    return x.T @ x / len(x) - np.outer(mean, mean)


def polygon_area(x, y):
    return 0.5 * np.sum(x * np.roll(y, -1) - y * np.roll(x, -1))


def discounted_sums(x, rate):
    total = torch.cumsum(-rate, dim=-1)
    return torch.exp(total) * torch.cumsum(x * torch.exp(-total), dim=-1)


def attention_scores(q, k):
    return q @ k.T / math.sqrt(q.shape[-1])


def squared_error(x, y):
    return ((x - y) ** 2).mean()


def study(dtype, shape=None, domain=None, **ranges):
    return {"dtype": dtype, "range": ranges, "shape": shape, "domain": domain}


MASK = {"mask": "mask"}
KALMAN = {"cov": (2, 2), "sensor": (1, 2), "noise": (1, 1)}
CASES = {
    "importance_weighted_mean": (
        "value",
        study("float32", None, MASK, logp=(-200, 0), old_logp=(-200, 0), reward=(-3, 3)),
    ),
    "masked_log_likelihood": ("value", study("float32", None, MASK, p=(0, 1))),
    "masked_softmax": ("value", study("float32", None, MASK, scores=(-200, 200))),
    "causal_decay": ("gradient", study("float32", rate=(0, 40))),
    "filled_attention": ("value", study("float16", None, MASK, scores=(-30, 30))),
    "entropy": ("value", study("float32", p=(0, 1))),
    "merged_log_total": (
        "value",
        study("float32", {"keep": 2, "first": 2}, {"keep": "mask"}, first=(0, 30), second=(0, 30)),
    ),
    "von_mises_log_density": ("value", study("float32", angle=(-3, 3), kappa=(0, 500))),
    "mean_resultant_length": ("value", study("float64", kappa=(0, 1e4))),
    "half_space_temperature": ("value", study("float64", x=(0, 100))),
    "interval_log_mass": ("value", study("float32", low=(-30, 30), width=(0.5, 2))),
    "inverse_mills_ratio": ("value", study("float32", z=(-40, 5))),
    "regression": ("value", study("float64", {"design": (5, 2), "y": 5}, design=(0, 1e4))),
    "gaussian_normaliser": ("value", study("float32", {"cov": (6, 6)}, {"cov": "spd"})),
    "covariance_update": (
        "value",
        study(
            "float64",
            KALMAN,
            {"cov": "spd", "noise": "spd"},
            cov=(0, 1e11),
            sensor=(-1, 1),
            noise=(1e-8, 1),
        ),
    ),
    "covariance_matrix": ("value", study("float64", {"x": (5, 2)}, x=(-1e9, 1e9))),
    "polygon_area": ("value", study("float64", {"x": 4, "y": 4}, x=(0, 1e9), y=(0, 1e9))),
    "discounted_sums": ("value", study("float32", x=(-10, 10), rate=(0, 30))),
    "attention_scores": (
        "value",
        study("float16", {"q": (2, 16), "k": (2, 16)}, q=(-100, 100), k=(-100, 100)),
    ),
    "squared_error": ("value", study("float16", x=(0, 400), y=(0, 400))),
}
