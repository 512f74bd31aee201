"""Inputs that drive a graph's nodes towards trouble, found by emulation alone.

A goal is one node and one way for it to go wrong. A walker follows one element of a goal downhill,
by random steps whose length adapts. Nothing is judged here: these are only places worth a look.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from stablab.commands.hunt.space import SearchSpace
from stablab.formats import FLOAT64, Array, format_of
from stablab.graph.emulate import emulate
from stablab.graph.node import Node, toposort
from stablab.graph.primitives import ELEMENTWISE, Form, Trait
from stablab.truth.ladder import Batch, batch_size, subset

# From a node, its values and its operands': how far each element is from the goal, in bits.
Distance: TypeAlias = Callable[[Node, Array, Sequence[Array]], Array]

_OFFSPRING = 24
_PATIENCE = 6  # generations without progress before a walker stops
_GENERATIONS = 64
_WORK = 250_000  # elements emulated in a generation, roughly
_FEWEST_WALKERS, _MOST_WALKERS = 8, 128


def _bits_above(size: Array, goal: float) -> Array:
    return np.maximum(np.log2(np.abs(size)) - np.log2(goal), 0)


def _to_overflow(node: Node, value: Array, operands: Sequence[Array]) -> Array:
    return np.maximum((format_of(node.dtype) or FLOAT64).max_exponent + 1 - np.log2(abs(value)), 0)


def _to_underflow(node: Node, value: Array, operands: Sequence[Array]) -> Array:
    """A zero is no underflow where a factor was zero already."""
    distance = _bits_above(value, (format_of(node.dtype) or FLOAT64).smallest_subnormal)
    if node.form in ELEMENTWISE:
        return np.where((value == 0) & (operands[0] == 0), np.inf, distance)
    return distance


def _to_cancellation(node: Node, value: Array, operands: Sequence[Array]) -> Array:
    """The difference of the operands' logarithms leads there even from where one is negligible."""
    if node.form in ELEMENTWISE:
        return _apart(operands[0], operands[1] * (-1 if node.op == "add" else 1))
    up, down = (
        np.maximum(operands[0] * s, 0).sum(node.params["axis"], keepdims=True) for s in (1, -1)
    )
    return np.broadcast_to(_apart(up, down), value.shape)


def _apart(x: Array, y: Array) -> Array:
    return _bits_above((x - y) / np.minimum(np.abs(x), np.abs(y)), 2.0**-54)


def _to_zero(node: Node, value: Array, operands: Sequence[Array]) -> Array:
    return _bits_above(value, 2.0**-54)


def _to_pole(node: Node, value: Array, operands: Sequence[Array]) -> Array:
    return _bits_above(operands[node.op == "div"], FLOAT64.smallest_subnormal)


def _to_one(node: Node, value: Array, operands: Sequence[Array]) -> Array:
    return _apart(np.abs(operands[0]), np.ones(1))


def _to_tie(node: Node, value: Array, operands: Sequence[Array]) -> Array:
    return np.fmin.reduce(
        [_bits_above(operands[0] - other, FLOAT64.smallest_subnormal) for other in operands[1:]]
    )


_DISTANCES: dict[Distance, Trait] = {
    _to_cancellation: Trait.ADDS,
    _to_tie: Trait.COMPARES,
    _to_one: Trait.SINGULAR_AT_1,
    _to_zero: Trait.HAS_ZEROS,
    _to_pole: Trait.SINGULAR_AT_0,
    _to_overflow: Trait.OVERFLOWS,
    _to_underflow: Trait.UNDERFLOWS,
}


@dataclass(frozen=True)
class Walker:
    """A descent towards one way in which one element of a node goes wrong."""

    node: Node
    distance: Distance
    element: int

    def score(self, values: dict[Node, Array], rows: slice) -> Array:
        node = self.node

        def read(x: Node) -> Array:
            found = values[x][rows]
            if node.form in ELEMENTWISE:
                found = found.reshape(len(found), *(1,) * (node.ndim - x.ndim), *x.shape)
                found = np.broadcast_to(found, (len(found), *node.shape))
                found = found.reshape(len(found), -1)[:, self.element]
            return found.astype(np.float64)

        found = self.distance(node, read(node), [read(arg) for arg in node.args])
        found = (
            found if node.form in ELEMENTWISE else found.reshape(len(found), -1)[:, self.element]
        )
        return np.where(np.isnan(found), np.inf, found)


def _goals(nodes: Sequence[Node], names: Sequence[str]) -> Iterator[tuple[Node, Distance]]:
    moving: set[Node] = set()
    for node in nodes:
        if moving.intersection(node.args) or (node.op == "input" and node.params["name"] in names):
            moving.add(node)
    for distance, trait in _DISTANCES.items():
        for node in (node for node in nodes if trait in node.traits):
            watched = node.args[node.op == "div"] if distance is _to_pole else node
            if watched in moving and (node.is_float or node.form is Form.TEST) and node.size:
                yield node, distance


def hot_spots(
    space: SearchSpace,
    outputs: Sequence[Node],
    seeds: Batch,
    rng: np.random.Generator,
    in_time: Callable[[], bool],
) -> dict[str, Array]:
    """Where each walker ends. Half start from their best seed, and half from any that will do."""
    nodes = toposort(outputs)
    size = sum(node.size for node in nodes)
    most = int(np.clip(_WORK // (size * _OFFSPRING), _FEWEST_WALKERS, _MOST_WALKERS))
    goals = list(_goals(nodes, space.names))
    if not goals:
        return subset(seeds, slice(0))
    if len(goals) > most:  # the earlier kinds of goal are the ones that sweeps miss
        places = np.argsort(np.arange(1, len(goals) + 1) * rng.random(len(goals)))[:most]
        goals = [goals[place] for place in np.sort(places)]
    copies = int(np.clip(most // len(goals), 1, 4))
    walkers = [
        Walker(node, distance, int(rng.integers(node.size)))
        for node, distance in goals
        for _ in range(copies)
    ]
    seeds = subset(seeds, rng.permutation(batch_size(seeds))[: max(4 * _WORK // size, 16)])
    with np.errstate(all="ignore"):
        values = _values(walkers, seeds)
        scores = np.array([walker.score(values, slice(None)) for walker in walkers])
        # The best seeds are often special, such as x = y = 1, where nothing is rounded.
        aimless = np.arange(len(walkers))[:, None] % copies % 2 == 1
        starts = np.where(aimless & np.isfinite(scores), rng.random(scores.shape), scores).argmin(1)
        best = scores[np.arange(len(walkers)), starts]
        return _walk(space, walkers, subset(seeds, starts), best, rng, in_time)


def _values(walkers: Sequence[Walker], batch: Batch) -> dict[Node, Array]:
    wanted = list(dict.fromkeys(x for w in walkers for x in (w.node, *w.node.args)))
    return dict(zip(wanted, emulate(wanted, batch), strict=True))


def _walk(
    space: SearchSpace,
    walkers: Sequence[Walker],
    points: dict[str, Array],
    best: Array,
    rng: np.random.Generator,
    in_time: Callable[[], bool],
) -> dict[str, Array]:
    stride, stalled = np.full(len(walkers), float(space.fmt.precision)), np.zeros(len(walkers))
    for _ in range(_GENERATIONS):
        active = np.flatnonzero((best > 0) & (stalled < _PATIENCE))
        if not len(active) or not in_time():
            break
        parents = subset(points, active.repeat(_OFFSPRING))
        count = batch_size(parents)
        bits = np.where(
            rng.random(count) < 0.7,
            stride[active].repeat(_OFFSPRING) + rng.uniform(-7, 3, count),
            rng.uniform(0, space.bits + 1, count),
        )
        children = space.placed(parents, space.mutate(rng, space.numbers(parents), bits))
        values = _values([walkers[n] for n in active.tolist()], children)
        for place, n in enumerate(active.tolist()):
            scores = walkers[n].score(values, slice(place * _OFFSPRING, (place + 1) * _OFFSPRING))
            child, score = place * _OFFSPRING + scores.argmin(), scores.min()
            stalled[n] = 0 if score < best[n] - 0.05 else stalled[n] + 1
            if score < best[n]:
                best[n], stride[n] = score, min(bits[child], space.bits)
                for name in space.names:
                    points[name][n] = children[name][child]
            else:
                stride[n] = (stride[n] - 4) % space.bits
    return points
