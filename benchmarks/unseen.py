"""Twenty faulty functions, written after most of the rules.

The culprit lines are model-labelled, and were marked before any tool ran on them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F


def annuity_payment(rate, months=360):
    growth = (1 + rate) ** months  # culprit
    return rate * growth / (growth - 1)  # culprit


def planck_radiance(frequency, temperature):
    ratio = frequency / temperature
    occupancy = 1 / (np.exp(ratio) - 1)  # culprit
    return 2 * frequency**3 * occupancy


def kinetic_energy(speed, mass=1.0):
    lorentz = 1 / np.sqrt(1 - speed**2)  # culprit
    return mass * (lorentz - 1)  # culprit


def triangle_area(u, v):
    gram = np.dot(u, u) * np.dot(v, v) - np.dot(u, v) ** 2  # culprit
    return 0.5 * np.sqrt(gram)


def harmonic_mean(a, b):
    product = a * b  # culprit
    return 2 * product / (a + b)


def mixture_responsibilities(x, means):
    density = np.exp(-0.5 * (x - means) ** 2)  # culprit
    total = density.sum()
    return density / total


def correlation(x, y):
    n = len(x)
    covariance = n * np.sum(x * y) - np.sum(x) * np.sum(y)  # culprit
    spread_x = n * np.sum(x * x) - np.sum(x) ** 2  # culprit
    spread_y = n * np.sum(y * y) - np.sum(y) ** 2  # culprit
    return covariance / np.sqrt(spread_x * spread_y)


def squashed_log_density(u):
    action = torch.tanh(u)  # culprit
    jacobian = torch.log(1 - action.pow(2))  # culprit
    return -0.5 * u.pow(2) - jacobian


def info_nce(similarities, temperature=0.07):
    scores = torch.exp(similarities / temperature)  # culprit
    return -torch.log(scores[0] / scores.sum())


def pairwise_distances(x, y):
    x_norms = (x * x).sum(1)[:, None]
    y_norms = (y * y).sum(1)[None, :]
    squared = x_norms + y_norms - 2 * x @ y.T  # culprit
    return squared.clamp(min=0).sqrt()


def gaussian_kl(mu, log_var):
    terms = 1 + log_var - mu.pow(2) - log_var.exp()  # culprit
    return -0.5 * terms


def mish(x):
    soft = torch.log(1 + torch.exp(x))  # culprit
    return x * torch.tanh(soft)


def preference_loss(chosen, rejected, beta=0.1):
    margin = beta * (chosen - rejected)
    probability = F.sigmoid(margin)  # culprit
    return -probability.log().mean()


def dice_loss(pred, mask, smooth=1.0):
    overlap = (pred * mask).sum()  # culprit
    size = pred.pow(2).sum() + mask.pow(2).sum()  # culprit
    return 1 - (2 * overlap + smooth) / (size + smooth)


def inverse_softplus(y):
    grown = jnp.exp(y)  # culprit
    return jnp.log(grown - 1)  # culprit


def zero_order_hold(rate, step):
    decay = jnp.exp(rate * step)  # culprit
    return (decay - 1) / rate  # culprit


def pseudo_huber(residual, delta=1.0):
    root = jnp.sqrt(1 + (residual / delta) ** 2)  # culprit
    return delta**2 * (root - 1)  # culprit


def probit_log_likelihood(z):
    cdf = 0.5 * (1 + jax.scipy.special.erf(z / math.sqrt(2)))  # culprit
    return jnp.log(cdf)


def ray_weights(density):
    alpha = 1 - jnp.exp(-density)  # culprit
    survival = jnp.cumprod(1 - alpha)  # culprit
    return alpha * survival


def signed_root(x):
    positive = jnp.sqrt(x)  # culprit
    negative = -jnp.sqrt(-x)  # culprit
    return jnp.where(x >= 0, positive, negative)


def study(dtype, shape=None, **ranges):
    return {"dtype": dtype, "range": ranges, "shape": shape}


# For each, the quantity that is wrong, and what a user would give.
CASES = {
    "annuity_payment": ("value", study("float32", rate=(1e-9, 0.02))),
    "planck_radiance": ("value", study("float32", frequency=(1e-6, 50), temperature=(1, 1e4))),
    "kinetic_energy": ("value", study("float64", speed=(0, 0.99))),
    "triangle_area": ("value", study("float64", {"u": 3, "v": 3}, u=(-10, 10), v=(-10, 10))),
    "harmonic_mean": ("value", study("float16", a=(0.01, 1e4), b=(0.01, 1e4))),
    "mixture_responsibilities": (
        "value",
        study("float32", {"x": "scalar", "means": 4}, x=(-50, 50), means=(-5, 5)),
    ),
    "correlation": ("value", study("float32", x=(0, 1e4), y=(0, 1e4))),
    "squashed_log_density": ("value", study("float32", u=(-20, 20))),
    "info_nce": ("value", study("float16", similarities=(-1, 1))),
    "pairwise_distances": (
        "value",
        study("float32", {"x": (2, 3), "y": (4, 3)}, x=(-100, 100), y=(-100, 100)),
    ),
    "gaussian_kl": ("value", study("float32", mu=(-3, 3), log_var=(-10, 10))),
    "mish": ("gradient", study("float32", x=(-200, 200))),
    "preference_loss": ("value", study("float16", chosen=(-300, 0), rejected=(-300, 0))),
    "dice_loss": ("value", study("float16", pred=(0, 255), mask=(0, 255))),
    "inverse_softplus": ("value", study("float32", y=(1e-9, 200))),
    "zero_order_hold": ("value", study("float32", rate=(-10, -1e-4), step=(1e-4, 0.1))),
    "pseudo_huber": ("value", study("float32", residual=(-100, 100))),
    "probit_log_likelihood": ("value", study("float32", z=(-30, 30))),
    "ray_weights": ("value", study("float32", density=(0, 30))),
    "signed_root": ("gradient", study("float32", x=(-100, 100))),
}
