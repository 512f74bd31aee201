"""Sorting, searching and order statistics."""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph import formulas as f
from stablab.graph import sorting
from stablab.graph.build import Axes
from stablab.graph.node import INT, Node, along, apply, as_number, constant
from stablab.tracing import conventions
from stablab.tracing.numpy.dispatch import Function, handles, rule
from stablab.tracing.numpy.reductions import lanes_of, mean
from stablab.tracing.numpy.values import concrete, known, lift, pack, wrap
from stablab.tracing.refusal import Unsupported


@rule("sort")
def _sort(result: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Node:
    return conventions.sort(*lanes_of(lift(a), axis))


@rule("argsort")
def _argsort(result: Any, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Node:
    keeps_order = bool(stable) or str(kind)[0].lower() in "ms"  # mergesort and stable
    return sorting.sort(*lanes_of(as_number(lift(a)), axis), stable=keeps_order)[1]


@rule("argpartition")
def _argpartition(result: Any, a: Any, kth: Any, axis: Any = -1, kind: Any = None) -> Node:
    """Each `kth` element is in its sorted place. Those between them come in any order."""
    x, axis = lanes_of(as_number(lift(a)), axis)
    return b.gather(sorting.sort(x, axis, stable=False)[1], _shuffled(x, kth, axis), axis)


def _shuffled(x: Node, kth: Any, axis: int) -> Node:
    ranks = np.ravel(known(kth)) % x.shape[axis]
    blocks = np.diff(np.unique([0, *ranks, *(ranks + 1), x.shape[axis]])).tolist()
    return sorting.shuffle(x, blocks, axis)


@rule("partition")
def _partition(result: Any, a: Any, kth: Any, axis: Any = -1, kind: Any = None) -> Node:
    x, axis = lanes_of(lift(a), axis)
    return b.gather(conventions.sort(x, axis), _shuffled(as_number(x), kth, axis), axis)


@handles("unique")
def _unique(
    function: Function,
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The results are selections, so that their length is no condition until it is needed."""
    x = pack(ar)
    if axis is not None or not (x.varies and x.size and (sorted or x.node.is_float)):
        raise Unsupported("with axis=" if axis is not None else "with these arguments")
    flat, places = x.ravel(), np.arange(x.size)
    ordered = np.sort(flat)
    missing = np.isnan(ordered[:-1])  # so the next is NaN too
    before, after = (np.where(missing, False, part) for part in (ordered[:-1], ordered[1:]))
    differs = np.where(np.isnan(after), True, before != after)
    differs = np.where(missing, not equal_nan, differs)
    is_first = np.concatenate([pack([True]), differs])
    results = [ordered[is_first]]
    if return_index or return_inverse:
        order = np.argsort(flat, stable=True)
    if return_index:
        results.append(order[is_first])
    if return_inverse:
        results.append((np.cumsum(is_first) - 1)[np.argsort(order)].reshape(x.shape))
    if return_counts:
        ends = np.append(np.where(differs, places[1:], x.size), x.size)[::-1]
        nearest = wrap(f.running("minimum", lift(ends), 0), np.minimum.accumulate(concrete(ends)))
        results.append((nearest[::-1] - places)[is_first])
    return tuple(results) if len(results) > 1 else results[0]


def rank_among(knots: Node, x: Node, test: str) -> Node:
    """How many `knots` pass the `test` against each `x`, as a binary search finds it.

    That has no meaning where the knots are so far out of order that one passes after another fails.
    """
    passes = apply(test, knots, b.expand_dims(x, -1))
    count = b.reduce("sum", passes, -1)
    if knots.op == "const" and np.array_equal(
        knots.params["value"], np.sort(knots.params["value"])
    ):
        return count
    late = b.part(passes, slice(1, None), -1) & ~b.part(passes, slice(-1), -1)
    return b.cast(conventions.only_where(~f.any_of(late, -1), count), INT)


@rule("searchsorted")
def _searchsorted(result: Any, a: Any, v: Any, side: str = "left") -> Node:
    return rank_among(lift(a), lift(v), "lt" if side == "left" else "le")


def _sorted_lanes(x: Node, axis: Axes, keepdims: bool) -> Node:
    lanes = b.as_lanes(x, axis)
    return along("sort", b.reshape(lanes, (*b.reduced_shape(x, axis, keepdims), lanes.shape[-1])))


@rule("median")
def _median(result: Any, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Node:
    lanes = _sorted_lanes(lift(a), axis, keepdims)
    count = lanes.shape[-1]
    return mean(result, b.part(lanes, slice((count - 1) // 2, count // 2 + 1), -1), -1)


def _quantile(
    whole: int, result: Any, a: Any, q: Any, axis: Axes = None, *, keepdims: bool = False
) -> Node:
    lanes, levels = _sorted_lanes(lift(a, result), axis, keepdims), np.asarray(known(q), float)
    last = lanes.shape[-1] - 1

    def one(level: float) -> Node:
        below = min(math.floor(Fraction(level) * last / whole), last)
        low, high = (b.index(lanes, (..., min(i, last))) for i in (below, below + 1))
        return low + (high - low) * b.cast(constant(level) * last / whole - below, result)

    stacked = b.stack([one(level) for level in levels.ravel()])
    return b.reshape(stacked, levels.shape + lanes.shape[:-1])


rule("quantile")(partial(_quantile, 1))
rule("percentile")(partial(_quantile, 100))
