"""The sigmoid, its integral and its logarithm."""

import numpy as np

from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Implementation, Op
from stablab.ops.sweeps import signed
from stablab.ops.tools import clamp

LOGIT_BOUND = 40.0


def naive_sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def exp_ratio_sigmoid(x: Array) -> Array:
    weight = np.exp(x)
    return weight / (1 + weight)


def stable_sigmoid(x: Array) -> Array:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def stable_sigmoid_gradient(g: Array, x: Array) -> Array:
    return g * stable_sigmoid(x) * stable_sigmoid(-x)


def naive_softplus(x: Array) -> Array:
    return np.log(1 + np.exp(x))


def clipped_softplus(x: Array) -> Array:
    return naive_softplus(clamp(x, -LOGIT_BOUND, LOGIT_BOUND))


def stable_softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def stable_softplus_gradient(g: Array, x: Array) -> Array:
    return g * stable_sigmoid(x)


def naive_log_sigmoid(x: Array) -> Array:
    return np.log(naive_sigmoid(x))


def stable_log_sigmoid(x: Array) -> Array:
    return -stable_softplus(-x)


def stable_log_sigmoid_gradient(g: Array, x: Array) -> Array:
    return g * stable_sigmoid(-x)


OPS = [
    Op(
        "sigmoid",
        "1 / (1 + e⁻ˣ)",
        naive_sigmoid,
        {"x": Argument()},
        {
            "naive": Implementation(naive_sigmoid, "as defined"),
            "exp_ratio": Implementation(exp_ratio_sigmoid, "eˣ / (1 + eˣ)"),
            "stable": Implementation(
                stable_sigmoid, "e^min(x, 0) / (1 + e^−|x|)", stable_sigmoid_gradient
            ),
        },
        [signed()],
    ),
    Op(
        "softplus",
        "log(1 + eˣ)",
        naive_softplus,
        {"x": Argument()},
        {
            "naive": Implementation(naive_softplus, "as defined"),
            "clipped": Implementation(clipped_softplus, "clips x to ±40 first"),
            "stable": Implementation(
                stable_softplus, "max(x, 0) + log1p(e^−|x|)", stable_softplus_gradient
            ),
        },
        [signed(bounds=LOGIT_BOUND)],
    ),
    Op(
        "log_sigmoid",
        "−softplus(−x)",
        naive_log_sigmoid,
        {"x": Argument()},
        {
            "naive": Implementation(naive_log_sigmoid, "the log of 1 / (1 + e⁻ˣ)"),
            "stable": Implementation(
                stable_log_sigmoid, "min(x, 0) − log1p(e^−|x|)", stable_log_sigmoid_gradient
            ),
        },
        [signed()],
    ),
]
