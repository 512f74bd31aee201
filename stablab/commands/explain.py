"""A failure step by step: the user's expressions, each with its computed and its exact value."""

import math
from typing import Literal

from mpmath import mp

from stablab.blame.blame import weigh
from stablab.blame.causes import Culprit, number
from stablab.blame.evidence import Evidence
from stablab.blame.trail import Value
from stablab.commands.hunt.hunt import Hunt
from stablab.commands.hunt.per_format import FormatSearch
from stablab.commands.rows import failure_of, located
from stablab.evaluation.evaluator import Key
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.resolve import resolve
from stablab.graph.node import Node, Origin, toposort
from stablab.graph.primitives import Form
from stablab.options.declarations import Progress
from stablab.options.study import Study
from stablab.results.result import Result
from stablab.results.rows import Row, Step, jsonable

_SEARCH_SHARE = 0.7


def explain(study: Study, budget: float, progress: Progress | None = None) -> Result:
    """The steps at the study's one input, or else at the simplest input that fails."""
    problem = resolve(study)
    is_given = all(name in problem.fixed for name in problem.arguments)
    search = Hunt(Evaluators(problem, whole=is_given), budget, progress)
    search.find(_SEARCH_SHARE)
    search.shrink(1, most=1)

    def row(in_format: FormatSearch, key: Key) -> Row:
        found = search.row(in_format, key)
        found.steps, culprits = [], []
        failures = search.failures(in_format, key)
        if found.verdict != "undecided" and (failures or is_given):
            case = failures[0] if failures else in_format.stats[key].witness
            evaluator = in_format.evaluator_of(case)
            failure = failure_of(evaluator, key[1], case)
            evidence = Evidence.of(evaluator.functions[key[0]], failure)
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
    backward = toposort([evidence.replica.output], stop=set(forward).__contains__)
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
    """The nodes by line, with operands still first."""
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
        file, origin.line, source, columns, backward, jsonable(value.computed), exact, lost, kind
    )


def _sentence(row: Row, culprits: list[Culprit], is_given: bool) -> str:
    if row.verdict == "undecided":
        return f"There is no verdict: {'; '.join(row.where)}."
    sensitive = "the problem is ill-conditioned"
    if row.verdict == "stable" and not is_given:
        caveat = f", though {sensitive} at some of them" if "ill-conditioned" in row.kinds else ""
        return f"No failure was found in {row.points:,} inputs{caveat}."
    if row.verdict == "stable" and "ill-conditioned" not in row.kinds:
        return "Nothing is lost here beyond what rounding the inputs explains."
    if row.verdict == "stable" or (culprits and culprits[0].kind == "ill-conditioned"):
        return (
            f"The algorithm is not at fault: {sensitive} here, so rounding the inputs to "
            f"{row.dtype} alone can cause an error this large."
        )
    details = [x.detail for x in culprits if x.detail]
    if not (details or row.certified):
        return "The result differs from the float64 run's. Nothing is traced, so no line is named."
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
