"""The exact value of every node at one input, closely enough to tell where an error arose."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mpmath import libmp, mp

from stablab.formats import FLOAT64, Array
from stablab.graph.node import Node, toposort
from stablab.truth import enclosure
from stablab.truth.arithmetic import Arithmetic
from stablab.truth.enclosure import Enclosure
from stablab.truth.interpreter import interpret
from stablab.truth.ladder import Batch, fast_rungs
from stablab.truth.multiprecision.elementary import Interval, magnitude
from stablab.truth.multiprecision.rung import MpIntervals
from stablab.truth.program import Program

Real: TypeAlias = Any  # an mpmath number, since steps go far beyond float64's range

_PRECISIONS = (256, 1280, 4096)
_FEW_ELEMENTS = 400  # below this, mpmath is quicker than the vectorised rung
EXTREME = 100_000  # past 2 to this power or its reciprocal, only a value's sign is vouched for


class Rough(NamedTuple):
    value: Real  # NaN if undefined or unknown
    width: Real
    absent: bool = False  # the zero gradient of an untaken branch


_UNKNOWN = Rough(mp.nan, mp.inf)
_SPECIAL = {
    enclosure.ABSENT: Rough(mp.zero, mp.zero, absent=True),
    enclosure.PLUS_INFINITY: Rough(mp.inf, mp.zero),
    enclosure.MINUS_INFINITY: Rough(mp.ninf, mp.zero),
    enclosure.DOUBTFUL: _UNKNOWN,
    **dict.fromkeys([enclosure.UNDEFINED, enclosure.POLE], Rough(mp.nan, mp.zero)),
}


class Snapshot:
    def __init__(self, arithmetic: Arithmetic, values: dict[Node, Enclosure]) -> None:
        self._rung, self._values = arithmetic.rung, values

    def read(self, node: Node, places: Array) -> list[Rough]:
        """Some elements of a node, by their flat places."""
        x = self._values[node].spread(node.shape, 1).map(lambda part: part.reshape(-1)[places])
        if isinstance(self._rung, MpIntervals):
            found = [_of_interval(ends, self._rung.bits) for ends in x.parts[0]]
        else:
            with np.errstate(all="ignore"):
                near, rest, width = self._rung.measure(x.parts, FLOAT64)
            found = list(map(_of_floats, near, rest, width, FLOAT64.ulp(near)))
        if x.status is None:
            return found
        return [_SPECIAL.get(status, y) for status, y in zip(x.status, found, strict=True)]


def _of_interval(ends: Interval, bits: int) -> Rough:
    least, most = sorted(ends, key=magnitude)
    if least[0] == most[0] or least == libmp.fzero:
        if EXTREME < magnitude(least) < np.inf:
            return Rough(mp.make_mpf(least), mp.zero)
        if magnitude(most) < -EXTREME:
            return Rough(mp.make_mpf(most), mp.zero)
    if magnitude(most) == np.inf:
        return _UNKNOWN
    low, high = map(mp.make_mpf, ends)
    return Rough(mp.ldexp(mp.fadd(low, high, prec=bits + 2), -1), high - low)


def _of_floats(near: float, rest: float, width: float, ulp: float) -> Rough:
    if not np.isfinite(near + rest + width):
        return _UNKNOWN
    return Rough(mp.fadd(near, mp.mpf(rest) * ulp, prec=128), mp.mpf(width) * ulp)


class Snapshots:
    def __init__(self, outputs: Sequence[Node]) -> None:
        self.nodes = toposort(outputs)
        self._program = Program(self.nodes)
        self._is_small = sum(node.size for node in self.nodes) < _FEW_ELEMENTS

    def at(self, point: Batch) -> Iterator[Snapshot]:
        """Ever more precise snapshots, for the caller to stop at the first that will do."""
        fast = [] if self._is_small else fast_rungs(FLOAT64)
        for rung in [*fast, *map(MpIntervals, _PRECISIONS)]:
            arithmetic = Arithmetic(rung)
            inputs = {k: arithmetic.exact(np.moveaxis(x, 0, -1)) for k, x in point.items()}
            values, _ = interpret(self._program.schedule(rung), arithmetic, inputs)
            yield Snapshot(arithmetic, dict(zip(self.nodes, values, strict=True)))
