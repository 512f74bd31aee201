"""A failure step by step: the user's expressions, each with its computed and its exact value."""

import math
from typing import Any, Literal

from mpmath import mp

from stablab.analysis.blame import Diagnosis
from stablab.analysis.causes import Culprit, number
from stablab.analysis.lab import Lab, Progress
from stablab.analysis.rows import failure_of, located
from stablab.analysis.search.clock import seconds
from stablab.analysis.search.hunt import Hunt, study_of
from stablab.analysis.search.survey import Survey
from stablab.analysis.setup import Setup
from stablab.analysis.tally import Key
from stablab.analysis.trail import Value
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

    def row(survey: Survey, key: Key) -> Row:
        found = search.row(survey, key)
        found.steps, culprits = [], []
        failures = search.failures.get((survey, key))
        if found.verdict != "undecided" and (failures or is_given):
            finding = failures[0] if failures else survey.tallies[key].witness
            bench = survey.certifier(finding).bench
            diagnosis = Diagnosis(bench.subjects[key[0]], failure_of(bench, key[1], finding))
            culprits = diagnosis.culprits if failures else []
            found.steps = _steps(diagnosis, culprits)
        found.explanation = _sentence(found, culprits, is_given)
        return found

    return search.result("explain", row)


def _steps(diagnosis: Diagnosis, culprits: list[Culprit]) -> list[Step]:
    """One for each expression: its last node. A blamed node inside it comes as well."""
    if (replica := diagnosis.replica) is None:
        return []
    values, blamed = diagnosis.values, {x.node: x.kind for x in reversed(culprits)}
    forward = ordered(replica.forward or [replica.output])
    backward = ordered([replica.output], stop=set(forward).__contains__)
    is_handwritten = diagnosis.failure.of_gradient and not diagnosis.by_autograd
    on_trail = {step.result.node for step in diagnosis.steps}
    steps = []
    for nodes in (forward, backward):
        last: dict[Origin, Node] = {}
        for node in nodes:
            if node.origin and node in values and (node in blamed or _is_worth_showing(node)):
                earlier = last.get(node.origin)
                # Several gradients leave one expression. The one that goes wrong is shown.
                if nodes is forward or node in on_trail or earlier not in on_trail:
                    last[node.origin] = node
        shown = {*last.values(), *(x for x in blamed if x in values and nodes is forward)}
        for node in nodes:
            if node in shown and node.origin:
                is_backward = nodes is backward or is_handwritten
                kinds = [
                    x.kind or culprits[0].kind or "built-in"
                    for x in culprits
                    if x.node is node
                    or (x.origin == node.origin and nodes is backward and x.node not in forward)
                ]
                steps.append(_step(node.origin, values[node], is_backward, kinds))
    return steps


def _is_worth_showing(node: Node) -> bool:
    return node.form is not Form.LEAF and node.is_float


def _step(origin: Origin, value: Value, backward: bool, kinds: list[str]) -> Step:
    file, source, columns = located(origin)
    exact = "undefined" if mp.isnan(value.exact) else number(value.exact, 15)
    if value.truth.width > abs(value.exact) / 100 or value.truth.width == mp.inf:
        exact = "0" if value.truth.width < value.fmt.smallest_subnormal else "unresolved"
    lost: float | Literal["all"] | None = "all"
    if value.error < 1 / 2:
        digits = math.log10(max(value.error / (value.fmt.eps / 2), 1))
        lost = round(digits, 1) if exact[-1].isdigit() else None
    kind = kinds[0] if kinds else None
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
    if culprits[0].kind == "singular-gradient":
        return "The gradient is infinite because the slope truly is."
    if any(x.kind == "nan-gradient" for x in culprits):
        chain = ", and then ".join(dict.fromkeys([details[0], details[-1]]))
        return f"The value is finite but its gradient is NaN, because {chain}."
    return f"The algorithm is at fault, not the problem: {details[0]}."
