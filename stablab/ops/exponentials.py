"""exp, and the softmax family."""

import numpy as np

from stablab.formats import Array
from stablab.inputs.argument import Argument
from stablab.ops.op import Implementation, Op
from stablab.ops.sweeps import logit_offset, logit_scale, signed
from stablab.ops.tools import widened, without_gradient


def exp(x: Array) -> Array:
    return np.exp(x)


def stable_exp(x: Array) -> Array:
    return np.exp(widened(x)).astype(x.dtype)


def stable_exp_gradient(g: Array, x: Array) -> Array:
    half = np.exp(widened(x) / 2)  # a large cotangent can bring an underflowed exp back
    return (widened(g) * half * half).astype(x.dtype)


def largest(x: Array, axis: int) -> Array:
    """The shift. It cancels exactly, so libraries send no gradient through it."""
    return without_gradient(np.max(x, axis, keepdims=True))


def naive_softmax(x: Array, axis: int = -1) -> Array:
    weights = np.exp(x)
    return weights / np.sum(weights, axis, keepdims=True)


def shifted_softmax(x: Array, axis: int = -1) -> Array:
    weights = np.exp(x - largest(x, axis))
    return weights / np.sum(weights, axis, keepdims=True)


def softmax_via_logsumexp(x: Array, axis: int = -1) -> Array:
    return np.exp(x - np.expand_dims(shifted_logsumexp(x, axis), axis))


def first_largest(x: Array, axis: int) -> Array:
    """True at one element of each row, even where several tie."""
    places = np.cumsum(np.ones(x.shape, np.int64), axis) - 1
    return places == np.argmax(x, axis, keepdims=True)


def around_largest(x: Array, axis: int) -> tuple[Array, Array, Array]:
    """Where the largest element is, every gap to it, and the sum of exp(gap) over the others."""
    is_top, top = first_largest(x, axis), np.max(x, axis, keepdims=True)
    gaps = x - np.where(top == -np.inf, 0, top)  # a row that is all masked sums to 0, not NaN
    return is_top, gaps, np.sum(np.where(is_top, 0, np.exp(gaps)), axis, keepdims=True)


def stable_softmax(x: Array, axis: int = -1) -> Array:
    return shifted_softmax(widened(x), axis).astype(x.dtype)


def stable_softmax_gradient(g: Array, x: Array, axis: int = -1) -> Array:
    p = shifted_softmax(widened(x), axis)
    # Taking out the largest weight's cotangent first leaves nothing to cancel where p is near 1.
    centred = widened(g) - np.take_along_axis(widened(g), np.argmax(x, axis, keepdims=True), axis)
    return (p * (centred - np.sum(p * centred, axis, keepdims=True))).astype(x.dtype)


def naive_log_softmax(x: Array, axis: int = -1) -> Array:
    return x - np.log(np.sum(np.exp(x), axis, keepdims=True))


def log_of_softmax(x: Array, axis: int = -1) -> Array:
    return np.log(shifted_softmax(x, axis))


def shifted_log_softmax(x: Array, axis: int = -1) -> Array:
    gaps = x - largest(x, axis)
    return gaps - np.log(np.sum(np.exp(gaps), axis, keepdims=True))


def stable_log_softmax(x: Array, axis: int = -1) -> Array:
    _, gaps, rest = around_largest(widened(x), axis)
    return (gaps - np.log1p(rest)).astype(x.dtype)


def stable_log_softmax_gradient(g: Array, x: Array, axis: int = -1) -> Array:
    is_top, gaps, rest = around_largest(widened(x), axis)
    wide = widened(g)
    of_others = np.sum(np.where(is_top, 0, wide), axis, keepdims=True)
    at_top = (wide * rest - of_others) / (1 + rest)  # with no 1 − p, which would cancel
    elsewhere = wide - np.exp(gaps) / (1 + rest) * np.sum(wide, axis, keepdims=True)
    return np.where(is_top, at_top, elsewhere).astype(x.dtype)


def naive_logsumexp(x: Array, axis: int = -1) -> Array:
    return np.log(np.sum(np.exp(x), axis))


def shifted_logsumexp(x: Array, axis: int = -1) -> Array:
    top = largest(x, axis)
    return np.squeeze(top, axis) + np.log(np.sum(np.exp(x - top), axis))


def stable_logsumexp(x: Array, axis: int = -1) -> Array:
    rest = around_largest(widened(x), axis)[2]
    return (np.max(widened(x), axis) + np.log1p(np.squeeze(rest, axis))).astype(x.dtype)


def stable_logsumexp_gradient(g: Array, x: Array, axis: int = -1) -> Array:
    return (np.expand_dims(widened(g), axis) * shifted_softmax(widened(x), axis)).astype(x.dtype)


LOGITS = {"x": Argument()}
LOGIT_SWEEPS = [logit_scale(), logit_offset()]

OPS = [
    Op(
        "exp",
        "eˣ",
        exp,
        LOGITS,
        {
            "direct": Implementation(exp, "NumPy's exp"),
            "stable": Implementation(stable_exp, "widens to float64", stable_exp_gradient),
        },
        [signed()],
    ),
    Op(
        "softmax",
        "eˣ / Σeˣ",
        naive_softmax,
        LOGITS,
        {
            "naive": Implementation(naive_softmax, "as defined"),
            "shifted": Implementation(shifted_softmax, "subtracts the largest logit first"),
            "via_logsumexp": Implementation(softmax_via_logsumexp, "exp(x − logsumexp x)"),
            "stable": Implementation(
                stable_softmax, "shifted; widens to float64", stable_softmax_gradient
            ),
        },
        LOGIT_SWEEPS,
    ),
    Op(
        "log_softmax",
        "x − log Σeˣ",
        naive_log_softmax,
        LOGITS,
        {
            "naive": Implementation(naive_log_softmax, "as defined"),
            "log_of_softmax": Implementation(log_of_softmax, "the log of the shifted softmax"),
            "shifted": Implementation(shifted_log_softmax, "(x − m) − log Σe^(x−m), m = max x"),
            "stable": Implementation(
                stable_log_softmax,
                "shifted, with log1p of all but the largest term; widens to float64",
                stable_log_softmax_gradient,
            ),
        },
        LOGIT_SWEEPS,
    ),
    Op(
        "logsumexp",
        "log Σeˣ",
        naive_logsumexp,
        LOGITS,
        {
            "naive": Implementation(naive_logsumexp, "as defined"),
            "shifted": Implementation(shifted_logsumexp, "m + log Σe^(x−m), m = max x"),
            "stable": Implementation(
                stable_logsumexp,
                "shifted, with log1p of all but the largest term; widens to float64",
                stable_logsumexp_gradient,
            ),
        },
        LOGIT_SWEEPS,
    ),
]
