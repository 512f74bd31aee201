"""A failure step by step: the user's expressions, each with its computed and its exact value."""

import math
from typing import Any, Literal

from mpmath import mp

from stablab.analysis.blame.blame import weigh
from stablab.analysis.blame.causes import Culprit, number
from stablab.analysis.blame.evidence import Evidence
from stablab.analysis.blame.trail import Value
from stablab.analysis.lab import Lab, Progress
from stablab.analysis.rows import failure_of, located
from stablab.analysis.search.clock import seconds
from stablab.analysis.search.hunt import Hunt, study_of
from stablab.analysis.search.per_format import FormatSearch
from stablab.analysis.setup import Setup
from stablab.analysis.tally import Key
from stablab.graph.node import Node, Origin, ordered
from stablab.graph.primitives import Form
from stablab.result import Result, Row, Step, plain
from stablab.study import TargetSpec

_SEARCH_SHARE = 0.7


def explain(
    target: TargetSpec,
    options: dict[str, Any],
    budget: float | str | None,
    progress: Progress | None = None,
) -> Result:
    allowed, study = seconds(budget), study_of(target, options)
    is_given = all(name in study.at for name in Setup(study).arguments)
    search = Hunt(Lab(study, whole=is_given), allowed, progress)
    search.find(_SEARCH_SHARE)
    search.shrink(1, most=1)

    def row(in_format: FormatSearch, key: Key) -> Row:
        found = search.row(in_format, key)
        found.steps, culprits = [], []
        failures = search.failures(in_format, key)
        if found.verdict != "undecided" and (failures or is_given):
            finding = failures[0] if failures else in_format.tallies[key].witness
            bench = in_format.certifier(finding).bench
            failure = failure_of(bench, key[1], finding)
            evidence = Evidence.of(bench.subjects[key[0]], failure)
            culprits = weigh(failure, evidence) if failures else []
            # Steps that do not lead to what was computed would only mislead.
            if evidence and (evidence.reproduced or not failures):
                found.steps = _steps(evidence, culprits)
        found.explanation = _sentence(found, culprits, is_given)
        return found

    return search.result("explain", row)


def _steps(evidence: Evidence, culprits: list[Culprit]) -> list[Step]:
    """One for each expression on the way forward, and one on a gradient's way back."""
    forward = _in_source_order(evidence.forward)
    backward = ordered([evidence.replica.output], stop=set(forward).__contains__)
    is_handwritten = evidence.failure.of_gradient and not evidence.by_autograd
    on_trail = {step.result.node for step in evidence.steps}
    steps = []
    for nodes in (forward, backward):
        kinds = {
            x.origin: x.kind or culprits[0].kind or "built-in"
            for x in reversed(culprits)
            if x.node in nodes
        }
        last: dict[Origin, Node] = {}
        for node in nodes:
            origin, is_plain = node.origin, node.form is Form.LEAF or not node.is_float
            if not origin or node not in evidence.values or (is_plain and origin not in kinds):
                continue
            # Several gradients leave one expression. The one that goes wrong is shown.
            if nodes is forward or node in on_trail or last.get(origin) not in on_trail:
                last.pop(origin, None)
                last[origin] = node
        steps += [
            _step(
                origin,
                evidence.values[node],
                nodes is backward or is_handwritten,
                kinds.get(origin),
            )
            for origin, node in last.items()
        ]
    return steps


def _in_source_order(nodes: list[Node]) -> list[Node]:
    """Operands still come first."""
    lines: dict[Node, int] = {}
    for node in nodes:
        lines[node] = max(
            [node.origin.line if node.origin else 0, *map(lines.__getitem__, node.args)]
        )
    return sorted(nodes, key=lines.__getitem__)


def _step(origin: Origin, value: Value, backward: bool, kind: str | None) -> Step:
    file, source, columns = located(origin)
    exact = "undefined" if mp.isnan(value.exact) else number(value.exact, 15)
    if value.truth.width > abs(value.exact) / 100 or value.truth.width == mp.inf:
        exact = "0" if value.truth.width < value.fmt.smallest_subnormal else "unresolved"
    lost: float | Literal["all"] | None = "all"
    if value.error < 1 / 2:
        digits = math.log10(max(value.error / (value.fmt.eps / 2), 1))
        lost = round(digits, 1) if exact[-1].isdigit() else None
    return Step(
        file, origin.line, source, columns, backward, plain(value.computed), exact, lost, kind
    )


def _sentence(row: Row, culprits: list[Culprit], is_given: bool) -> str:
    if row.verdict == "undecided":
        return f"There is no verdict: {'; '.join(row.where)}."
    sensitive = "the problem is ill-conditioned"
    if row.verdict == "stable" and not is_given:
        caveat = f", though {sensitive} at some of them" * ("ill-conditioned" in row.kinds)
        return f"No failure was found in {row.points:,} inputs{caveat}."
    if row.verdict == "stable" and "ill-conditioned" not in row.kinds:
        return "Nothing is lost here beyond what rounding the inputs explains."
    if row.verdict == "stable" or (culprits and culprits[0].kind == "ill-conditioned"):
        return (
            f"The algorithm is not at fault: {sensitive} here, so rounding the inputs to "
            f"{row.dtype} alone can cause an error this large."
        )
    details = [x.detail for x in culprits if x.detail]
    if not details:
        return "The result is wrong, but the function cannot be traced, so no line is named."
    if culprits[0].kind == "exception":
        return f"The function has a bug: {details[0]}."
    if culprits[0].kind == "singularity":
        return f"The formula has a removable singularity: {details[0]}."
    if culprits[0].kind == "singular-gradient":
        return "The gradient is infinite because the slope truly is."
    if any(x.kind == "nan-gradient" for x in culprits):
        chain = ", and then ".join(dict.fromkeys([details[0], details[-1]]))
        return f"The value is finite but its gradient is NaN, because {chain}."
    if culprits[0].kind == "guard-bias":
        return f"Rounding is not the cause: {details[0]}."
    if not culprits[0].kind:
        return f"The fault is inside a call: {details[0]}."
    return f"The algorithm is at fault, not the problem: {details[0]}."
