"""Which operation is to blame for a failure, and what kind of failure it is.

The culprit is the step of an error's trail at which the relative error grows most. A loss has
two ends, and both are named: the step that rounded the digits away, and the one that exposed it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stablab.analysis.formula import Formula
from stablab.analysis.subject import Subject
from stablab.analysis.trail import ADDITIVE, Step, Trail
from stablab.formats import Array
from stablab.graph.emulate import emulate
from stablab.graph.node import Node, Origin, ordered
from stablab.truth.ladder import Batch
from stablab.truth.snapshot import Snapshot, Snapshots

_REDUCTIONS = {"sum", "cumsum", "prod", "cumprod"}
# Near 1, or at their zeros, these subtract nearly equal numbers inside.
_HIDDEN_SUBTRACTION = {"log", "log2", "log10", "log1p", "acos", "asin", "acosh", "atanh", "lgamma"}
_GUARDS = {"maximum", "minimum", "clip"}
_SYMBOLS = {"add": "+", "sub": "−", "mul": "×", "div": "/", "pow": "**"}
_LONG_CHAIN, _LARGE_GROWTH = 16, 16


@dataclass(frozen=True)
class Culprit:
    kind: str
    origin: Origin | None
    detail: str


@dataclass(frozen=True)
class Failure:
    """One element that came out wrong."""

    point: Batch
    of_gradient: bool
    place: int
    element: int
    computed: float
    exact: float  # NaN where a gradient does not exist


def culprits(subject: Subject, failure: Failure) -> list[Culprit]:
    """The chief culprit first. Empty if the function cannot be traced."""
    handwritten = failure.of_gradient and subject.target.gradient is not None
    formula = subject.backward_formula if handwritten else subject.optional_formula
    shaped = {
        **failure.point,
        **(subject.own_cotangents(failure.point) if failure.of_gradient else {}),
    }
    path, _ = next(formula.paths_as_computed(shaped), (None, None)) if formula else (None, None)
    found: list[Culprit] = []
    if formula is not None and path is not None:
        by_rules = failure.of_gradient and not handwritten
        output = (path.autograd if by_rules else path.trace.outputs)[failure.place]
        found = _in_graph(output, shaped, failure, {})
        if not found and not by_rules:
            found = _inside_a_call(formula, shaped, failure)
        found = found or [Culprit("", output.origin, "the error arises inside a built-in")]
    if failure.of_gradient and not math.isfinite(failure.computed):
        truly_infinite = failure.computed == failure.exact
        if truly_infinite or math.isnan(failure.computed):
            kind = "singular-gradient" if truly_infinite else "nan-gradient"
            born = found.pop() if found and found[-1].kind == "" else None
            found.append(Culprit(kind, born and born.origin, born.detail if born else ""))
    return found


def _inside_a_call(formula: Formula, point: Batch, failure: Failure) -> list[Culprit]:
    """The graph's own kernels did not fail, so use what the library's calls really returned."""
    try:
        trace = formula.trace_at(point, 0)
    except Exception:  # it raises here, which is the failure itself
        return []
    return _in_graph(trace.outputs[failure.place], point, failure, trace.observed)


@lru_cache(maxsize=64)
def _snapshots(output: Node) -> Snapshots:
    return Snapshots([output])


def _in_graph(
    output: Node, point: Batch, failure: Failure, observed: Mapping[Node, Array]
) -> list[Culprit]:
    nodes = ordered([output])
    computed = dict(zip(nodes, emulate(nodes, point, observed), strict=True))
    emulated = float(np.ravel(computed[output])[failure.element])
    error = abs(failure.computed - failure.exact)
    for exact in _snapshots(output).at(point):
        own, width = (float(x[failure.element]) for x in (exact[output].value, exact[output].width))
        if width <= (
            min(error, abs(failure.exact) + error) if math.isfinite(error) else abs(own)
        ) / 100 or math.isnan(failure.exact):
            break
    found = []
    if math.isfinite(error) and abs(own - failure.exact) > error / 2:
        found.append(_guard(nodes, computed, exact, own, failure))
    if not abs(emulated - own) < error / 4 and (
        math.isfinite(error) or not math.isfinite(emulated)
    ):
        found += _classify(Trail(computed, exact).follow(output, failure.element))
    return found


def _guard(
    nodes: Sequence[Node],
    computed: Mapping[Node, Array],
    exact: Snapshot,
    own: float,
    failure: Failure,
) -> Culprit:
    """The first clip that is active here; else the first branch; else the result."""

    def is_active(node: Node) -> bool:
        free = [
            arg
            for arg in node.args
            if arg.shape == node.shape and any(x.op == "input" for x in ordered([arg]))
        ]
        return bool(free) and bool(np.any(exact[node].value != exact[free[0]].value))

    guards = [node for node in nodes if node.op in _GUARDS and is_active(node)]
    guard = (guards or [node for node in nodes if node.op == "where"] or nodes[-1:])[0]
    detail = f"even in exact arithmetic this gives {own:.6g}, not {failure.exact:.6g}"
    return Culprit("guard-bias", guard.origin, detail)


def _classify(trail: Sequence[Step]) -> list[Culprit]:
    inward = [*trail[1:], None]

    def growth(step: Step, operand: Step | None) -> float:
        before = max(operand.error, operand.fmt.eps / 2) if operand else step.fmt.eps / 2
        return min(step.error, 1) / min(before, 1)

    growths = [growth(*pair) for pair in zip(trail, inward, strict=True)]
    # Leaving the range is the cause even where a later step magnifies it more.
    out_of_range = [n for n, step in enumerate(trail) if _range_kind(step) and growths[n] > 2]
    place = (
        out_of_range[-1] if out_of_range else max(range(len(trail)), key=lambda n: (growths[n], n))
    )
    step, source = trail[place], trail[-1]
    sums = [s for s in trail if s.node.op in ADDITIVE | _REDUCTIONS]
    if out_of_range:
        found = [_out_of_range(step)]
    elif not any(map(math.isfinite, (step.computed, step.error))) and step is source:
        found = []
    elif step is source and step.node.op in _REDUCTIONS and not _cancels(step):
        found = [_accumulation(step, len(step.operands))]
    elif len(sums) >= _LONG_CHAIN and growths[place] < _LARGE_GROWTH:
        found = [_accumulation(sums[0], len(sums))]
    else:
        found = _loss(step, source)
    nonfinite = [s for s in trail if not math.isfinite(s.computed)]
    if nonfinite and (not found or nonfinite[-1] is not step or math.isnan(trail[0].computed)):
        last = next((s for s in reversed(nonfinite) if math.isnan(s.computed)), nonfinite[-1])
        found.append(Culprit("", last.node.origin, f"{_spell(last)} = {last.computed:g}"))
    return found


def _range_kind(step: Step) -> str | None:
    if math.isinf(step.computed) and math.isfinite(step.exact) and np.isfinite(step.operands).all():
        at_pole = step.node.op not in ADDITIVE | _REDUCTIONS and (step.operands == 0).any()
        return (
            "overflow"
            if not at_pole and (abs(step.exact) > step.fmt.max / 2 or step.node.op in _REDUCTIONS)
            else None
        )
    tiny = (
        0 < abs(step.exact) < step.fmt.smallest_normal
        and abs(step.computed) <= step.fmt.smallest_normal
    )
    from_zero = step.node.op in ADDITIVE | _HIDDEN_SUBTRACTION or (step.operands == 0).any()
    passed_through = step.node.op in ("prod", "cumprod") and step.computed == 0 and step.exact != 0
    return (
        "underflow"
        if (tiny or passed_through) and not (from_zero and step.node.op not in ("softmax", "pow"))
        else None
    )


def _out_of_range(step: Step) -> Culprit:
    fmt, kind = step.fmt, _range_kind(step)
    value = (
        f"{_spell(step)} = {step.exact:.6g}" if step.node.args else f"the constant {step.exact:.6g}"
    )
    if abs(step.exact) >= 1e308 or abs(step.exact) < 1e-320:
        value = _spell(step)
    if kind == "overflow":
        return Culprit(
            kind, step.node.origin, f"{value} overflows {fmt.name}, whose limit is {fmt.max:.6g}"
        )
    return Culprit(
        "underflow", step.node.origin, f"{value} underflows to {step.computed:.3g} in {fmt.name}"
    )


def _accumulation(step: Step, terms: int) -> Culprit:
    detail = f"rounding builds up over {terms} terms, to {step.computed:.6g} for {step.exact:.6g}"
    return Culprit("accumulation", step.node.origin, detail)


def _cancels(step: Step) -> bool:
    return step.node.op in ADDITIVE and abs(step.exact) < np.abs(step.operands).max(initial=0) / 4


def _loss(step: Step, source: Step) -> list[Culprit]:
    """Both ends of a loss of digits."""
    sizes = np.sort(np.abs(source.operands[source.operands != 0]))
    absorbs = source.node.op in ADDITIVE and len(sizes) > 1 and sizes[-2] < sizes[-1] / 16
    rounding = Culprit(
        "absorption" if absorbs else "",
        source.node.origin,
        f"{_spell(source)} rounds to {source.computed:.9g}"
        + (", which absorbs the smaller term" if absorbs else ""),
    )
    result = f"{_spell(step)} gives {step.computed:.6g} for {step.exact:.6g}"
    if _cancels(step) or (step.node.op in _HIDDEN_SUBTRACTION and not absorbs):
        exposure = Culprit(
            "cancellation", step.node.origin, f"{result}: nearly equal numbers cancel"
        )
        return [exposure] if source is step else [exposure, rounding]
    if source is step:
        return [Culprit("absorption" if absorbs else "", step.node.origin, result)]
    exposure = Culprit("absorption", step.node.origin, f"{result}, exposing digits lost earlier")
    return [rounding, exposure] if absorbs else [exposure, rounding]


def _spell(step: Step) -> str:
    op, operands = step.node.op, [f"{x:.6g}" for x in step.operands[:4]]
    if op in _SYMBOLS:
        return f" {_SYMBOLS[op]} ".join(operands)
    if len(step.operands) > 3:
        return f"the {op} of {len(step.operands)} terms"
    return f"{op}({', '.join(operands)})" if operands else f"the constant {step.exact:.17g}"
