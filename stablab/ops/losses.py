"""Losses on binary decisions, and the mean squared error."""

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.labels import check_labels, labels_for
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.sigmoids import (
    LOGIT_BOUND,
    naive_sigmoid,
    naive_softplus,
    stable_sigmoid,
    stable_softplus,
)
from stablab.ops.sweeps import marking, one_among, signed
from stablab.ops.tools import clamp, narrowed, summed_like, transposed, widened

_ROWS, _FEATURES, _CLASSES = 2, 3, 5  # five classes have paths of two lengths


def binary_cross_entropy(logits: Array, targets: Array) -> Array:
    return targets * naive_softplus(-logits) + (1 - targets) * naive_softplus(logits)


def cross_entropy_via_sigmoid(logits: Array, targets: Array) -> Array:
    p = naive_sigmoid(logits)
    return -targets * np.log(p) - (1 - targets) * np.log(1 - p)


def stable_binary_cross_entropy(logits: Array, targets: Array) -> Array:
    z, t = widened(logits), widened(targets)
    wrong_side = np.where(z > 0, 1 - t, t)
    linear = wrong_side * np.where(wrong_side == 0, 0, np.abs(z))  # a masked logit gives no 0·inf
    return (linear + np.log1p(np.exp(-np.abs(z)))).astype(logits.dtype)


def stable_binary_cross_entropy_gradient(
    g: Array, logits: Array, targets: Array
) -> tuple[Array, Array]:
    z, t = widened(logits), widened(targets)
    slope = (1 - t) * stable_sigmoid(z) - t * stable_sigmoid(-z)
    return summed_like(widened(g) * slope, logits), summed_like(-widened(g) * z, targets)


def _paths(x: Array, w: Array, bias: Array, labels: Array) -> tuple[Array, Array, Array]:
    """For each row and each step up the tree: the node, the bit, and whether the step exists."""
    if min(x.ndim, w.ndim) < 2 or x.shape[-1] != w.shape[-1] or bias.shape != w.shape[:-1]:
        raise StablabError(
            "hsigmoid takes x [N, D], w [K−1, D] and bias [K−1], "
            f"but their shapes are {x.shape}, {w.shape} and {bias.shape}"
        )
    classes = w.shape[-2] + 1
    check_labels(labels, x.shape[:-1], classes)
    steps = np.arange((2 * classes - 1).bit_length() - 1)
    codes = (labels[..., None] + classes) // 2**steps
    return np.maximum(codes // 2 - 1, 0), codes % 2 == 1, codes > 1


def _path_logits(x: Array, w: Array, bias: Array, labels: Array) -> tuple[Array, Array, Array]:
    """z, the bit, and whether the step exists. Past the root, z is 0."""
    nodes, bits, exists = _paths(x, w, bias, labels)
    every = np.sum(x[..., :, None, :] * w[..., None, :, :], -1) + bias[..., None, :]
    z = np.take_along_axis(every, nodes, -1)
    return np.where(exists, z, np.zeros_like(z)), bits, exists


def _sum_where(wanted: Array, terms: Array) -> Array:
    return np.sum(np.where(wanted, terms, np.zeros_like(terms)), -1)


def hsigmoid(x: Array, w: Array, bias: Array, labels: Array) -> Array:
    z, bits, exists = _path_logits(x, w, bias, labels)
    return _sum_where(exists, naive_softplus(np.where(bits, -z, z)))  # softplus z − z = softplus −z


def unclipped_hsigmoid(x: Array, w: Array, bias: Array, labels: Array) -> Array:
    z, bits, exists = _path_logits(x, w, bias, labels)
    return _sum_where(exists, naive_softplus(z)) - _sum_where(bits, z)


def clipped_hsigmoid(x: Array, w: Array, bias: Array, labels: Array) -> Array:
    z, bits, exists = _path_logits(x, w, bias, labels)
    z = clamp(z, -LOGIT_BOUND, LOGIT_BOUND)
    return _sum_where(exists, naive_softplus(z)) - _sum_where(bits, z)


def stable_hsigmoid(x: Array, w: Array, bias: Array, labels: Array) -> Array:
    z, bits, exists = _path_logits(widened(x), widened(w), widened(bias), labels)
    return _sum_where(exists, stable_softplus(np.where(bits, -z, z))).astype(x.dtype)


def stable_hsigmoid_gradient(
    g: Array, x: Array, w: Array, bias: Array, labels: Array
) -> tuple[Array, ...]:
    z, bits, exists = _path_logits(widened(x), widened(w), widened(bias), labels)
    slopes = np.where(bits, -stable_sigmoid(-z), stable_sigmoid(z)) * widened(g)[..., None]
    visits = _paths(x, w, bias, labels)[0][..., None, :] == np.arange(w.shape[-2])[:, None]
    of_nodes = np.sum(np.where(visits & exists[..., None, :], slopes[..., None, :], 0), -1)
    of_x, of_w = of_nodes @ widened(w), transposed(of_nodes) @ widened(x)
    return narrowed(x, of_x, of_w, np.sum(of_nodes, -2))


def mse(x: Array, y: Array) -> Array:
    return np.mean(np.square(x - y))


def stable_mse(x: Array, y: Array) -> Array:
    gaps = widened(x) - widened(y)
    largest = np.max(np.abs(gaps))
    unit = np.where(largest == 0, 1, largest)
    return (np.mean(np.square(gaps / unit)) * unit * unit).astype(x.dtype)


def stable_mse_gradient(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    gaps = widened(x) - widened(y)
    slopes = gaps * (2 * widened(g) / gaps.size)
    return summed_like(slopes, x), summed_like(-slopes, y)


def _with_hard_targets(sweep: Sweep) -> Sweep:
    def draw(request: Request) -> tuple[Arguments, Array]:
        arguments, places = sweep.draw(request)
        targets = request.rng.integers(0, 2, request.shape("targets"))
        return {**arguments, "targets": targets}, places

    return Sweep("logit", draw, sweep.marks)


def _valid_labels(arguments: Arguments, request: Request) -> Arguments:
    return {**arguments, "labels": arguments["labels"] % (request.shapes["w"][0] + 1)}


def _node_logit(request: Request) -> tuple[Arguments, Array]:
    """Every node's z is about this, for every row."""
    z = request.sizes(0.1, 1e4) * request.signs()
    root = np.sqrt(np.abs(z) / request.shapes["x"][-1])
    x, w = (
        request.column(size, name) * request.rng.uniform(0.99, 1, request.shape(name))
        for name, size in (("x", root), ("w", root * np.sign(z)))
    )
    return {"x": x, "w": w, "bias": np.zeros(request.shape("bias"))}, z


def _one_outlier(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(request.fmt.max**0.5 / 256, request.fmt.max**0.5 * 4)
    x = one_among(request, "x", 1, -0.1, 0.1) * request.column(size, "x")
    return {"x": x, "y": np.zeros(request.shape("y"))}, size


def _all_residuals(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(request.fmt.smallest_subnormal**0.5 / 4, request.fmt.max**0.5)
    x, y = (request.rng.uniform(0.4, 0.6, request.shape(name)) for name in "xy")
    return {"x": x * request.column(size, "x"), "y": -y * request.column(size, "y")}, size


OPS = [
    Op(
        "binary_cross_entropy",
        "t·softplus(−z) + (1 − t)·softplus(z)",
        binary_cross_entropy,
        {"logits": Argument(), "targets": Argument(range=(0, 1))},
        {
            "via_sigmoid": Implementation(
                cross_entropy_via_sigmoid, "−t log p − (1 − t) log(1 − p), p = sigmoid z"
            ),
            "stable": Implementation(
                stable_binary_cross_entropy,
                "|z|·(1 − t if z > 0, else t) + log1p(e^−|z|); widens to float64",
                stable_binary_cross_entropy_gradient,
            ),
        },
        [_with_hard_targets(signed("logits"))],
    ),
    Op(
        "hsigmoid",
        "Σ softplus(z) − Σ bit·z along the label's path in a binary tree, z = w·x + bias",
        hsigmoid,
        {
            "x": Argument((_ROWS, _FEATURES), (-100, 100)),
            "w": Argument((_CLASSES - 1, _FEATURES), (-100, 100)),
            "bias": Argument((_CLASSES - 1,), (-100, 100)),
            "labels": labels_for(_ROWS),
        },
        {
            "clipped": Implementation(clipped_hsigmoid, "clips z to ±40, then log(1 + eᶻ)"),
            "unclipped": Implementation(unclipped_hsigmoid, "log(1 + eᶻ) with no clip"),
            "stable": Implementation(
                stable_hsigmoid,
                "the stable softplus of ±z, by the bit; widens to float64",
                stable_hsigmoid_gradient,
            ),
        },
        [Sweep("node logit", _node_logit, signed(bounds=LOGIT_BOUND).marks)],
        long_rows=(),
        constrain=_valid_labels,
    ),
    Op(
        "mse",
        "mean (x − y)²",
        mse,
        {"x": Argument(), "y": Argument()},
        {
            "direct": Implementation(mse, "as defined"),
            "stable": Implementation(
                stable_mse, "scales by the largest residual; widens to float64", stable_mse_gradient
            ),
        },
        [
            Sweep("largest residual", _one_outlier, marking("square overflows")),
            Sweep(
                "size of all residuals",
                _all_residuals,
                marking("square underflows", "square overflows"),
            ),
        ],
    ),
]
