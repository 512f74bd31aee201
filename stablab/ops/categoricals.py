"""Distributions over classes, and the cross-entropy of a label under one."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stablab.errors import unknown
from stablab.formats import FLOAT16, FLOAT64, Array, Format
from stablab.inputs.argument import LENGTH, Argument
from stablab.ops.exponentials import (
    around_largest,
    first_largest,
    log_of_softmax,
    naive_log_softmax,
    naive_softmax,
    shifted_log_softmax,
    shifted_softmax,
    stable_log_softmax,
    stable_log_softmax_gradient,
    stable_softmax,
    stable_softmax_gradient,
)
from stablab.ops.labels import check_labels, labels_for
from stablab.ops.op import Arguments, Implementation, Op, Request, Sweep
from stablab.ops.settings import axis_from_end
from stablab.ops.sweeps import logit_offset, logit_scale, marking
from stablab.ops.tools import clamp, format_in, widened

Pair = tuple[Array, Array]

_ROWS = 2
_REDUCTIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda losses: losses,
    "mean": np.mean,
    "sum": np.sum,
}


def _reducer(reduction: str | None) -> Callable[[Array], Array]:
    name = "none" if reduction is None else str(reduction)  # the command line may parse "none"
    if name not in _REDUCTIONS:
        raise unknown("reduction", name, _REDUCTIONS)
    return _REDUCTIONS[name]


def _label_losses(log_p: Array, labels: Array, axis: int) -> Array:
    lanes = np.moveaxis(log_p, axis, -1)
    check_labels(labels, lanes.shape[:-1], lanes.shape[-1])
    return -np.take_along_axis(lanes, labels[..., None], -1)[..., 0]


def cross_entropy(logits: Array, labels: Array, reduction: str = "mean", axis: int = -1) -> Array:
    return _reducer(reduction)(_label_losses(naive_log_softmax(logits, axis), labels, axis))


def log_of_softmax_cross_entropy(
    logits: Array, labels: Array, reduction: str = "mean", axis: int = -1
) -> Array:
    return _reducer(reduction)(_label_losses(log_of_softmax(logits, axis), labels, axis))


def shifted_cross_entropy(
    logits: Array, labels: Array, reduction: str = "mean", axis: int = -1
) -> Array:
    return _reducer(reduction)(_label_losses(shifted_log_softmax(logits, axis), labels, axis))


def stable_cross_entropy(
    logits: Array, labels: Array, reduction: str = "mean", axis: int = -1
) -> Array:
    wide = widened(logits)
    room = 2.0 * 2 ** labels.size.bit_length()  # a loss may overflow where the mean does not
    gaps = wide / room - np.max(wide, axis, keepdims=True) / room
    log_p = gaps - np.log1p(around_largest(wide, axis)[2]) / room
    return (_reducer(reduction)(_label_losses(log_p, labels, axis)) * room).astype(logits.dtype)


def stable_cross_entropy_gradient(
    g: Array, logits: Array, labels: Array, reduction: str = "mean", axis: int = -1
) -> Array:
    lanes = np.moveaxis(widened(logits), axis, -1)
    is_label = labels[..., None] == np.arange(lanes.shape[-1])
    others = np.where(is_label, 0, shifted_softmax(lanes))
    slopes = np.where(is_label, -np.sum(others, -1, keepdims=True), others)  # p − 1 would cancel
    weights = widened(g) / (labels.size if reduction == "mean" else 1)
    return np.moveaxis(slopes * np.expand_dims(weights, -1), -1, axis).astype(logits.dtype)


def from_logits(logits: Array, axis: int = -1) -> Pair:
    return naive_log_softmax(logits, axis), naive_softmax(logits, axis)


def naive_from_logits(logits: Array, axis: int = -1) -> Pair:
    log_p = naive_log_softmax(logits, axis)
    return log_p, shifted_softmax(log_p, axis)


def stable_from_logits(logits: Array, axis: int = -1) -> Pair:
    return stable_log_softmax(logits, axis), stable_softmax(logits, axis)


def stable_from_logits_gradient(g: Pair, logits: Array, axis: int = -1) -> Array:
    through_log = stable_log_softmax_gradient(g[0], widened(logits), axis)
    return (through_log + stable_softmax_gradient(g[1], widened(logits), axis)).astype(logits.dtype)


def from_probs(probs: Array, axis: int = -1) -> Pair:
    p = probs / np.sum(probs, axis, keepdims=True)
    return np.log(p), p


def _clamp_bound(fmt: Format) -> float:
    return 2.0**-14 if fmt is FLOAT16 else 2.0**-16


def clamped_from_probs(probs: Array, axis: int = -1) -> Pair:
    p, bound = probs / np.sum(probs, axis, keepdims=True), _clamp_bound(format_in(probs))
    return np.log(clamp(p, bound, 1 - bound)), p


def _relative_to_largest(probs: Array, axis: int) -> tuple[Array, Array, Array, Array]:
    """Where the largest is, its size, every ratio to it, and the sum of the other ratios."""
    is_top, top = first_largest(probs, axis), np.max(probs, axis, keepdims=True)
    ratios = probs / top
    return is_top, top, ratios, np.sum(np.where(is_top, 0, ratios), axis, keepdims=True)


def stable_from_probs(probs: Array, axis: int = -1) -> Pair:
    wide = widened(probs)
    _, top, ratios, rest = _relative_to_largest(wide, axis)
    underflows = ratios < FLOAT64.smallest_normal
    logs = np.where(underflows, np.log(wide) - np.log(top), np.log(ratios))
    return (logs - np.log1p(rest)).astype(probs.dtype), (ratios / (1 + rest)).astype(probs.dtype)


def stable_from_probs_gradient(g: Pair, probs: Array, axis: int = -1) -> Array:
    wide, of_log, of_p = widened(probs), widened(g[0]), widened(g[1])
    is_top, top, ratios, rest = _relative_to_largest(wide, axis)
    # The largest class's own terms nearly cancel, so they are taken out before summing.
    centred = of_p - np.sum(np.where(is_top, of_p, 0), axis, keepdims=True)
    centred = centred - np.sum(ratios * centred, axis, keepdims=True) / (1 + rest)
    of_others = np.sum(np.where(is_top, 0, of_log), axis, keepdims=True)
    through_sum = np.where(is_top, of_log * rest - of_others, -np.sum(of_log, axis, keepdims=True))
    unit = np.minimum(top, 1)  # dividing by it comes last, so that no term overflows alone
    direct = np.where(is_top | (of_log == 0), 0, of_log / (wide / unit))
    shared = (through_sum + centred) / (1 + rest) / (top / unit)
    return ((direct + shared) / unit).astype(probs.dtype)


def _axis(request: Request) -> int:
    return axis_from_end(request.settings["axis"], len(request.shapes["logits"]))


def _valid_labels(arguments: Arguments, request: Request) -> Arguments:
    return {**arguments, "labels": arguments["labels"] % request.shapes["logits"][_axis(request)]}


def _label_margin(request: Request) -> tuple[Arguments, Array]:
    """Every row's label leads, or trails, the other classes by about this much."""
    margin = request.sizes(0.1, 1e4) * request.signs()
    logits = request.rng.uniform(-0.1, 0, request.shape("logits"))
    np.moveaxis(logits, _axis(request), 0)[0] = margin.reshape(-1, *(1,) * (logits.ndim - 2))
    return {"logits": logits, "labels": np.zeros(request.shape("labels"), np.int64)}, margin


def _one_rare_class(request: Request) -> tuple[Arguments, Array]:
    size = request.sizes(0, 0.5)
    probs = request.rng.uniform(0.5, 1, request.shape("probs"))
    probs /= np.maximum(np.sum(probs[..., 1:], -1, keepdims=True), 1)
    probs *= 1 - request.column(size, "probs")
    probs[..., :1] = request.column(size, "probs")
    return {"probs": request.rng.permuted(probs, axis=-1)}, size


def _one_sure_class(request: Request) -> tuple[Arguments, Array]:
    rest = request.sizes(request.fmt.eps**2, 0.5)
    probs = request.rng.uniform(0.5, 1, request.shape("probs"))
    probs *= request.column(rest, "probs") / np.maximum(np.sum(probs[..., 1:], -1)[..., None], 1)
    probs[..., :1] = 1 - request.column(rest, "probs")
    return {"probs": request.rng.permuted(probs, axis=-1)}, rest


def _at_clamp(fmt: Format, settings: Mapping[str, Any]) -> dict[str, float]:
    return {"clamp": _clamp_bound(fmt)}


OPS = [
    Op(
        "cross_entropy",
        "−log_softmax(logits)[n, label], reduced over n",
        cross_entropy,
        {"logits": Argument((_ROWS, LENGTH)), "labels": labels_for(_ROWS)},
        {
            "log_of_softmax": Implementation(
                log_of_softmax_cross_entropy, "the log of the shifted softmax"
            ),
            "shifted": Implementation(shifted_cross_entropy, "the shifted log-softmax"),
            "stable": Implementation(
                stable_cross_entropy,
                "shifted, with log1p of all but the largest term; widens to float64",
                stable_cross_entropy_gradient,
            ),
        },
        [
            logit_scale("logits"),
            Sweep("label's lead", _label_margin, marking("exp underflows")),
        ],
        constrain=_valid_labels,
    ),
    Op(
        "categorical_from_logits",
        "(log p, p), p = softmax(logits)",
        from_logits,
        {"logits": Argument()},
        {
            "naive": Implementation(
                naive_from_logits, "l = logits − log Σe^logits, and the shifted softmax of l"
            ),
            "stable": Implementation(
                stable_from_logits,
                "the stable log_softmax and softmax; widens to float64",
                stable_from_logits_gradient,
            ),
        },
        [logit_scale("logits"), logit_offset("logits")],
    ),
    Op(
        "categorical_from_probs",
        "(log p, p), p = probs / Σprobs",
        from_probs,
        {"probs": Argument(range=(0, 1))},
        {
            "clamped": Implementation(
                clamped_from_probs, "log clip(p, ε, 1 − ε), ε = 2⁻¹⁴ in float16, else 2⁻¹⁶"
            ),
            "stable": Implementation(
                stable_from_probs,
                "ratios to the largest, with log1p of the others' sum; widens to float64",
                stable_from_probs_gradient,
            ),
        },
        [
            Sweep("smallest probability", _one_rare_class, _at_clamp),
            Sweep("1 − largest probability", _one_sure_class, _at_clamp),
        ],
    ),
]
