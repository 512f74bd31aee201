"""Which operation is to blame for a failure, and what kind of failure it is."""

import math
from dataclasses import replace

from mpmath import mp

from stablab.blame import built_ins, guards, nans
from stablab.blame.causes import Culprit, classify
from stablab.blame.evidence import Evidence, Failure
from stablab.evaluation.function import BoundFunction
from stablab.graph.node import toposort
from stablab.graph.primitives import Form
from stablab.tracing.adapter import Cause
from stablab.tracing.calling import is_overflow


def culprits(function: BoundFunction, failure: Failure) -> list[Culprit]:
    """The chief culprit first. They have no origin if the function cannot be traced."""
    evidence = Evidence.of(function, failure)
    is_lost = not (math.isfinite(failure.computed) or failure.raised)
    if evidence is None and is_lost and (steps := nans.first_infinity(function, failure.point)):
        return [replace(steps[0], kind="overflow")]  # of a graph too large to follow
    return weigh(failure, evidence)


def weigh(failure: Failure, evidence: Evidence | None) -> list[Culprit]:
    if failure.raised and failure.raised.cause is Cause.BUG:
        return [nans.exception(failure.raised)]
    if evidence and (singular := nans.singularity(evidence.function, failure)):
        return singular
    found = _found(evidence) if evidence else []
    if failure.raised and not found and is_overflow(failure.raised):
        return [replace(nans.exception(failure.raised), kind="overflow")]
    if failure.ill_conditioned:  # the step that magnifies the error is named, but is not at fault
        detail = "the problem is ill-conditioned here: rounding the inputs costs about as much"
        chief = found[0] if found else Culprit("", None, "")
        return [replace(chief, kind="ill-conditioned", detail=detail), *found]
    if failure.of_gradient and (failure.is_singular or math.isnan(failure.computed)):
        kind = "singular-gradient" if failure.is_singular else "nan-gradient"
        if found and not found[-1].kind:
            return [*found[:-1], replace(found[-1], kind=kind)]
        return [*found, Culprit(kind, None, "")]
    return found


def _found(evidence: Evidence) -> list[Culprit]:
    return (
        built_ins.custom_backward(evidence)
        or (_in_graph(evidence) if evidence.reproduced else [])
        or guards.kinks(evidence)
        or built_ins.suspects(evidence)
    )


def _in_graph(evidence: Evidence) -> list[Culprit]:
    failure, output = evidence.failure, evidence.steps[0].result
    if failure.is_singular:
        return [_pole(evidence)]
    found = []
    if mp.isfinite(output.exact) and abs(output.exact - failure.exact) > failure.error / 2:
        found.append(guards.guard(evidence))
    if not (found and output.gap < failure.error / 4):
        found += built_ins.seen_to_fail(evidence) or [
            _in_context(evidence, culprit) for culprit in classify(evidence.steps)
        ]
    is_undefined = not (mp.isfinite(output.exact) or output.truth.width or failure.of_gradient)
    if is_undefined and found and not any(x.kind for x in found):
        detail = f"{found[-1].detail}, even in exact arithmetic"
        return [replace(found[-1], kind="guard-bias", detail=detail), *found[:-1]]
    return found


def _in_context(evidence: Evidence, culprit: Culprit) -> Culprit:
    """The culprit, saying so if its step is inside a library's call or that call's gradient."""
    node, origin = culprit.node, culprit.origin
    if not (node and node.args and origin and origin.call):
        return culprit
    if node not in evidence.forward:
        return replace(culprit, detail=f"in the gradient of {origin.call}, {culprit.detail}")
    parts = (x for x in evidence.forward if x.origin == origin and x.op != "cast")
    if sum(x.form not in (Form.LEAF, Form.MOVE) for x in parts) > (node.op != "cast"):
        return replace(culprit, detail=f"inside {origin.call}, {culprit.detail}")
    return culprit


def _pole(evidence: Evidence) -> Culprit:
    values, output = evidence.values, evidence.replica.output
    infinite = (x for x in toposort([output]) if x in values and math.isinf(values[x].computed))
    node = next(infinite, output)
    return Culprit("", node.origin, "its slope is truly infinite here", node)
