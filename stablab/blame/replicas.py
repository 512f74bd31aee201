"""Ways in which a library may have computed a graph, for finding one that fails as it did.

The real call shows only its result. A replica that gives the same wrong result shows its steps.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import TypeAlias

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.formula import Formula, Path
from stablab.formats import Array, format_of
from stablab.graph import build as b
from stablab.graph.emulate import Adjustment, steps
from stablab.graph.gradients import AUTOGRAD, GradientRule, differentiate
from stablab.graph.node import Node, along, apply, argument, stamp, toposort
from stablab.graph.primitives import Form
from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.truth.ladder import Batch
from stablab.truth.program import cotangent_name

_Rules: TypeAlias = tuple[tuple[str, GradientRule], ...]
_JITTERS = 3


def _log_total(x: Node, axis: int) -> tuple[Node, Node]:
    top = along("max", x, axis)
    return top, b.log(along("sum", b.exp(x - top), axis))


def _log_softmax(x: Node, axis: int) -> Node:
    top, log_total = _log_total(x, axis)
    return x - top - log_total


# The graph computes these to the last bit. Libraries use the textbook's formulas.
_TEXTBOOK: dict[str, Callable[..., Node]] = {
    "logsumexp": lambda x, axis: apply("add", *_log_total(x, axis)),
    "log_softmax": _log_softmax,
    "softmax": lambda x, axis: (e := b.exp(x - along("max", x, axis))) / along("sum", e, axis),
    "sigmoid": lambda x: 1 / (1 + b.exp(-x)),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) / 2,
    "cosh": lambda x: (b.exp(x) + b.exp(-x)) / 2,
}


@dataclass(frozen=True)
class Replica:
    """The value of every step, in one way that the library may have computed a graph."""

    output: Node
    forward: tuple[Node, ...]  # the function's own outputs, if `output` is a gradient
    values: Mapping[Node, Array]
    observed: bool = False  # some values are the library's own, not the emulation's

    def result(self, element: int) -> float:
        return float(np.ravel(self.values[self.output])[element])


def _run(graph: tuple[Node, ...], point: Batch, adjust: Adjustment = lambda node, x: x) -> Replica:
    """Emulate the graph, passing each step's result through `adjust`."""
    values = dict(
        steps(graph, point, lambda node, x: adjust(node, np.broadcast_to(x, (1, *node.shape))))
    )
    return Replica(graph[0], graph[1:], values)


def _flushed(node: Node, x: Array) -> Array:
    fmt = format_of(node.dtype)
    if fmt is None or not fmt.may_flush:
        return x
    return np.where(np.abs(x.astype(np.float64)) < fmt.smallest_normal, np.zeros_like(x), x)


def _jittered(seed: int) -> Adjustment:
    """An adjustment of last bits, as another order of adding or another libm would make."""
    rng = np.random.default_rng(seed)

    def adjust(node: Node, x: Array) -> Array:
        fmt = format_of(node.dtype)
        if fmt is None or node.form in (Form.LEAF, Form.MOVE) or node.op in ("where", "neg", "abs"):
            return x
        return fmt.step(x.astype(np.float64), rng.integers(-1, 2, x.shape) * (x != 0))

    return adjust


@lru_cache(maxsize=128)
def _graph(
    path: Path, place: int, rules: _Rules | None, textbook: bool = False
) -> tuple[Node, ...]:
    """The failing array, then the function's outputs if that is a gradient.

    For a gradient, `rules` has the items of a table of derivative rules.
    """
    outputs = path.trace.outputs
    graph: tuple[Node, ...]
    if rules is None:
        graph = (outputs[place],)
    elif (table := dict(rules)) != AUTOGRAD:
        cotangents = [argument(cotangent_name(n), y.shape, y.dtype) for n, y in enumerate(outputs)]
        wrt = [node for node in path.trace.inputs.values() if node.is_float]
        graph = (differentiate(outputs, cotangents, wrt, table)[place], *outputs)
    else:
        graph = (path.autograd[place], *outputs)
    if not (textbook and any(node.op in _TEXTBOOK for node in toposort(graph))):
        return graph
    new: dict[Node, Node] = {}
    for node in toposort(graph):
        new[node] = replace(node, args=tuple(new[arg] for arg in node.args))
        if node.op in _TEXTBOOK:
            axis = {"axis": node.params["axis"]} if "axis" in node.params else {}
            formula = _TEXTBOOK[node.op](*map(b.widen, new[node].args), **axis)
            new[node] = stamp(b.cast(formula, node.dtype), node.origin)
    return tuple(new[node] for node in graph)


def _replicas(
    formula: Formula, path: Path, point: Batch, of_gradient: bool, place: int
) -> Iterator[Replica]:
    """The likeliest first."""
    choices = [(*x.items(),) for x in formula.adapter.gradient_rules] if of_gradient else [None]
    for rules, textbook, flush in product(choices, (False, True), (False, True)):
        graph = _graph(path, place, rules, textbook)
        yield _run(graph, point, _flushed) if flush else _run(graph, point)
    if formula.is_large:  # its path is only a part, and no step of it was observed
        return
    with suppress(StablabError, *USER_EXCEPTIONS):  # it may raise here, which is the failure
        trace = formula.trace_at(point, 0)
        if seen := trace.observed:
            graph = _graph.__wrapped__(Path(trace), place, choices[-1])
            found = _run(
                graph, point, lambda node, x: np.reshape(seen[node], x.shape) if node in seen else x
            )
            yield replace(found, observed=True)


def is_as_computed(result: float, computed: float, exact: float) -> bool:
    """Whether a replica's result is the real one, for all that it matters beside the error."""
    if not math.isfinite(computed):
        return result == computed or (math.isnan(result) and math.isnan(computed))
    return abs(result - computed) <= abs(computed - exact) / 4


def find_replica(
    formula: Formula,
    path: Path,
    point: Batch,
    of_gradient: bool,
    place: int,
    element: int,
    computed: float,
    exact: float,
) -> tuple[Replica, bool]:
    """A replica, and whether it fails as the real call did."""
    error = abs(computed - exact)

    def is_as_wrong(replica: Replica) -> bool:
        y = replica.result(element)
        if not math.isfinite(computed):
            return not math.isfinite(y)
        return error / 8 <= abs(y - exact) <= error * 64

    tried = []
    for replica in _replicas(formula, path, point, of_gradient, place):
        if is_as_computed(replica.result(element), computed, exact) and not replica.observed:
            return replica, True
        tried.append(replica)
    graph = (tried[0].output, *tried[0].forward)
    jittered = (_run(graph, point, _jittered(seed)) for seed in range(_JITTERS))
    for candidates in (tried, jittered if math.isfinite(computed) else ()):
        if found := next(filter(is_as_wrong, candidates), None):
            return found, True
    return tried[0], False
