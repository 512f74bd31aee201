"""The exact states of an update that is repeated, as float64 ones with bounds on their errors.

Intervals that are fed back grow at every step, even where the update contracts. So the states x̃
are found in plain float64, and then verified all at once. By the mean value theorem, their errors
obey rₙ₊₁ ≤ |f(x̃ₙ) − x̃ₙ₊₁| + |J|·rₙ, where J encloses the slopes on a box around x̃ₙ that holds rₙ.
"""

from collections.abc import Mapping

import numpy as np

from stablab.formats import Array
from stablab.graph.emulate import compute
from stablab.graph.node import Node, toposort
from stablab.truth.arithmetic import Arithmetic
from stablab.truth.enclosure import REAL, Enclosure
from stablab.truth.float_intervals import MARGIN, ROUNDING, FloatIntervals
from stablab.truth.interpreter import interpret
from stablab.truth.ladder import Batch, batch_size
from stablab.truth.program import Program, cotangent_name, exact_gradients

_BOX = 2.0**-24  # the half width of each box, as a share of the element's largest state
_BLOCK = 2**15  # numbers of each state that are verified at once
_JUMPS = {"floor", "round"}  # which no comparison shows


class Trajectory:
    """Repeats a formula. `updates` has the node of each state's next value, by the state's name."""

    def __init__(self, inputs: Mapping[str, Node], updates: Mapping[str, Node]) -> None:
        self._inputs, self._names = inputs, list(updates)
        self._program = Program(list(updates.values()), kinks=True)

    def approximate(self, start: Batch, steps: int) -> dict[str, Array]:
        """Each state in float64, as (steps + 1, points, …)."""
        states = {k: np.empty((steps + 1, *start[k].shape)) for k in self._names}
        values: dict[Node, Array] = {}
        moving: dict[Node, None] = {}
        with np.errstate(all="ignore"):
            for node in toposort(self._program.outputs):  # what no state reaches is computed once
                name = node.params["name"] if node.op == "input" else None
                values[node] = start[name] if name else compute(node, [*map(values.get, node.args)])  # type: ignore[list-item]
                if name in states or any(arg in moving for arg in node.args):
                    moving[node] = None
            for name, x in states.items():
                x[0] = start[name]
            for step in range(steps):
                for node in moving:
                    if node.op == "input":
                        values[node] = states[node.params["name"]][step]
                    else:
                        values[node] = compute(node, [values[arg] for arg in node.args])
                for x, node in zip(states.values(), self._program.outputs, strict=True):
                    x[step + 1] = values[node]
        return states

    def radii(self, start: Batch, states: Mapping[str, Array]) -> dict[str, Array]:
        """Bounds on the last states' errors, or inf. The formula must be elementwise."""
        path = np.stack(
            [states[name] for name in self._names], axis=1
        )  # (steps, states, points, …)
        radius = np.zeros(path.shape[1:])
        is_held = np.full(radius.shape[1:], _JUMPS.isdisjoint(self._primitives))
        with np.errstate(all="ignore"):
            sizes = np.abs(path).max(axis=0)
            boxes = _BOX * np.maximum(sizes, _BOX * sizes.max(axis=0))
            each = max(_BLOCK // is_held.size, 1)
            for first in range(0, len(path) - 1, each):
                part = path[first : first + each + 1]
                pairs = self._defects(start, part), self._slopes(start, part[:-1], boxes)
                for defects, slopes in zip(*pairs, strict=True):
                    is_held &= (radius <= boxes).all(axis=0)
                    radius = (defects + (slopes * radius).sum(axis=1)) * (1 + 64 * ROUNDING)
        bounds = np.where(is_held & (radius < np.inf), radius, np.inf)
        return dict(zip(self._names, bounds, strict=True))

    @property
    def _primitives(self) -> set[str]:
        return {node.op for node in toposort(self._program.outputs)}

    def _defects(self, start: Batch, path: Array) -> Array:
        """How far each state is from the exact update of the one before, at most."""
        lows, highs = self._enclosed(self._program, start, path[:-1], path[:-1])
        return np.maximum(highs - path[1:], path[1:] - lows) * MARGIN

    def _slopes(self, start: Batch, path: Array, boxes: Array) -> Array:
        """The steepest slope of each update for each state: (steps, updates, states, points, …)."""
        wrt = {name: self._inputs[name] for name in self._names}
        # A detached value still moves, so these are of the program's outputs, which have none.
        slopes = [x for y in self._program.outputs for x in exact_gradients(wrt, [y])]
        program = Program([*slopes, *self._program.outputs], kinks=True)
        ones = {cotangent_name(0): np.ones(path.shape[2:])}
        ends = self._enclosed(program, {**start, **ones}, path - 2 * boxes, path + 2 * boxes)
        steepest = np.abs(ends).max(axis=0)[:, : len(slopes)]
        return steepest.reshape(len(path), len(wrt), *path.shape[1:])

    def _enclosed(self, program: Program, start: Batch, low: Array, high: Array) -> Array:
        """Both ends of each output, as (2, steps, outputs, points, …); NaN at a kink or a gap."""
        arithmetic, count = Arithmetic(FloatIntervals()), len(low) * batch_size(start)

        def flat(x: Array) -> Array:
            return np.moveaxis(x.reshape(count, *x.shape[2:]), 0, -1)

        inputs = {
            name: arithmetic.exact(flat(np.broadcast_to(x, (len(low), *x.shape))))
            for name, x in start.items()
        }
        for n, name in enumerate(self._names):
            inputs[name] = Enclosure((flat(low[:, n]), flat(high[:, n])))
        schedule = program.schedule(arithmetic.rung)
        values, tied = interpret(schedule, arithmetic, inputs)
        ends = []
        for value, node in zip(values, schedule.outputs, strict=True):
            whole = value.spread(node.shape, count)
            own = np.where((whole.statuses <= REAL) & ~tied, np.array(whole.parts), np.nan)
            ends.append(np.moveaxis(own, -1, 1).reshape(2, *low[:, 0].shape))
        return np.stack(ends, axis=2)
