"""Blame for a NaN or an exception that exact arithmetic would give too."""

import math

import numpy as np

from stablab.blame.causes import Culprit, number, written
from stablab.blame.evidence import Failure
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.undefined import is_deliberate
from stablab.graph.emulate import emulate, steps
from stablab.graph.nans import is_indeterminate, nan_sources
from stablab.graph.node import Node, toposort
from stablab.graph.primitives import ELEMENTWISE, Form
from stablab.tracing.adapter import Cause, Raised
from stablab.truth.exact import UNDEFINED
from stablab.truth.ladder import Batch, Goal


def exception(raised: Raised) -> Culprit:
    return Culprit("exception", raised.origin, f"it raises {raised.reason.rpartition(' (')[0]}")


def singularity(function: BoundFunction, failure: Failure) -> list[Culprit]:
    """An indeterminate form in the function's own formula, where the truth is finite."""
    if failure.of_gradient or not math.isnan(failure.computed):
        return []
    sources = _sources(function, failure.point, (failure.place, failure.element))
    if not (sources and all(map(is_indeterminate, sources))):
        return []
    own = function.formula.values(failure.point, Goal(function.fmt))[failure.place]
    if own.state.flat[failure.element] != UNDEFINED:
        return []
    first = sources[0]
    limit = f"though the function tends to {number(failure.exact)} here"
    return [
        Culprit("singularity", first.origin, f"{_undefined(first, failure.point)}, {limit}", first)
    ]


def without_value(
    function: BoundFunction, point: Batch, element: tuple[int, int] | None, raised: Raised | None
) -> list[Culprit]:
    """The step at which an undefined (output, element) arises; with None, any element."""
    sources = (
        [] if raised and raised.cause is Cause.DELIBERATE else _sources(function, point, element)
    )
    found = [Culprit("undefined", x.origin, _undefined(x, point), x) for x in sources[:1]]
    return found or ([exception(raised)] if raised else [])


def first_infinity(function: BoundFunction, point: Batch) -> list[Culprit]:
    """The first elementwise step that makes an infinity from finite numbers."""
    for path, _ in function.formula.paths_as_computed(point) if function.optional_formula else ():
        order = toposort(path.trace.outputs)
        last_use, values = {arg: node for node in order for arg in node.args}, {}
        for node, value in steps(path.trace.outputs, point):
            values[node] = value[0]
            is_step = node.form is Form.MAP and all(x.is_float for x in (node, *node.args))
            if is_step and np.isinf(value).any():
                arrays = np.broadcast_arrays(*(values[x].astype(float) for x in (node, *node.args)))
                result, *operands = arrays
                if (fresh := np.isinf(result) & np.isfinite(operands).all(axis=0)).any():
                    step = written(node.op, [float(x[fresh][0]) for x in operands])
                    detail = f"{step} gives {result[fresh][0]}"
                    return [Culprit("undefined", node.origin, detail, node)]
            for arg in {arg for arg in node.args if last_use[arg] is node}:
                del values[arg]
    return []


def _sources(function: BoundFunction, point: Batch, element: tuple[int, int] | None) -> list[Node]:
    for path, _ in function.formula.paths_as_computed(point) if function.optional_formula else ():
        sources = nan_sources(path.trace.outputs, point)
        return sources.of(*element) if element else sources.nodes
    return []


def _undefined(node: Node, point: Batch) -> str:
    """A sentence on a step that makes a NaN, such as "0 / 0 is undefined"."""
    if not node.args:
        return "the function gives NaN here on purpose" if is_deliberate(node) else "this gives NaN"
    if node.form not in ELEMENTWISE:
        return f"the {node.op} of these numbers is undefined"
    values = np.broadcast_arrays(*(x[0].astype(float) for x in emulate([node, *node.args], point)))
    place = np.argmax(np.isnan(values[0]) & ~np.isnan(values[1:]).any(axis=0))
    return f"{written(node.op, [float(x.flat[place]) for x in values[1:]])} is undefined"
