"""Roughly the exact value of every node at one input, for telling where an error arose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stablab.formats import FLOAT64, Array
from stablab.graph.node import Node, ordered
from stablab.truth.arithmetic import Arithmetic
from stablab.truth.enclosure import MINUS_INFINITY, PLUS_INFINITY, REAL, Enclosure
from stablab.truth.interpreter import interpret
from stablab.truth.ladder import Batch, fast_rungs
from stablab.truth.mp_intervals import MpIntervals
from stablab.truth.program import Program

_PRECISIONS = (256, 1280, 4096)
_FEW_ELEMENTS = 400  # below this, mpmath is quicker than the vectorised rung


@dataclass(frozen=True)
class Rough:
    """Flat arrays. What is not zero stays so, and what is finite too, however extreme."""

    value: Array  # NaN if undefined or unknown
    rest: Array  # what float64 leaves of it
    width: Array


class Snapshots:
    def __init__(self, outputs: Sequence[Node]) -> None:
        self.nodes = ordered(outputs)
        self._program = Program(self.nodes)
        self._is_small = sum(node.size for node in self.nodes) < _FEW_ELEMENTS

    def at(self, point: Batch) -> Iterator["Snapshot"]:
        """Ever more precise snapshots, for the caller to stop at the first that will do."""
        fast = [] if self._is_small else fast_rungs(FLOAT64)
        for rung in [*fast, *map(MpIntervals, _PRECISIONS)]:
            arithmetic = Arithmetic(rung)
            inputs = {k: arithmetic.exact(np.moveaxis(x, 0, -1)) for k, x in point.items()}
            values, _ = interpret(self._program.schedule(rung), arithmetic, inputs)
            yield Snapshot(arithmetic, dict(zip(self.nodes, values, strict=True)))


class Snapshot:
    def __init__(self, arithmetic: Arithmetic, values: dict[Node, Enclosure]) -> None:
        self._arithmetic, self._values = arithmetic, values
        self._read: dict[Node, Rough] = {}

    def __getitem__(self, node: Node) -> Rough:
        if node not in self._read:
            with np.errstate(all="ignore"):
                self._read[node] = self._rough(self._values[node].spread(node.shape, 1))
        return self._read[node]

    def _rough(self, x: Enclosure) -> Rough:
        near, offset, width = self._arithmetic.rung.measure(x.parts, FLOAT64)
        below, equal, _ = self._arithmetic.rung.order(x.parts, self._arithmetic.zero.parts)
        size = np.clip(np.abs(near), FLOAT64.smallest_subnormal, FLOAT64.max)
        value = np.where(equal, near, np.where(below, -size, size))
        width = np.where(np.isinf(near) & ~equal, 0, width * FLOAT64.ulp(np.where(equal, 0, value)))
        rest = np.where(value == near, offset * FLOAT64.ulp(near), 0)
        special = np.select(
            [x.statuses == PLUS_INFINITY, x.statuses == MINUS_INFINITY], [np.inf, -np.inf], np.nan
        )
        return Rough(
            np.where(x.statuses > REAL, special, value).ravel(), rest.ravel(), width.ravel()
        )
