"""A worst case as a result's witness: replayed, and with the command that repeats it."""

import shlex
from typing import Any

import numpy as np
from msgspec import UNSET

from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.formula import cotangents_of
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.norms import error_beside
from stablab.evaluation.reference import Quantity
from stablab.evaluation.stats import WorstCase
from stablab.evaluation.stored import MOST_LISTED, store
from stablab.evaluation.verdict import in_ulps_of
from stablab.formats import Array
from stablab.inputs import literals
from stablab.results.rows import Witness, jsonable
from stablab.tracing.calling import from_pairs
from stablab.tracing.frameworks import candidates
from stablab.truth.exact import Exact
from stablab.truth.program import cotangent_name


def witness(
    evaluator: Evaluator, function: BoundFunction, quantity: Quantity, case: WorstCase, exact: Exact
) -> tuple[Witness, str]:
    """The witness and its command. `exact` is the certified truth nearest to what came back."""
    point, copies = case.point, 1
    if evaluator.space.length is None and evaluator.space.admits(point)[0]:
        point = function.replaying(point, quantity.place, quantity.wrt, case.computed) or point
        copies = next(iter(point.values())).size
    fmt = function.precision(quantity.output)
    arguments = {
        name: point[name][0, ...]
        for name in evaluator.space.domains
        if name not in evaluator.problem.weights
    }
    arguments |= {k: from_pairs(arguments[k]) for k in function.passing.complex & arguments.keys()}
    weights = (
        [x[0, ...] for x in cotangents_of(point, len(evaluator.reference.shapes))]
        if quantity.is_gradient
        else []
    )
    if all((x == 1).all() for x in weights):
        weights = []
    judged = in_ulps_of(fmt, exact, evaluator.fmt)
    if case.norms is None:
        ulps = np.abs(judged.error(case.computed, fmt))
    else:
        ulps = error_beside(case.norms, judged, case.computed, fmt)
    ulps = np.where(np.isfinite(case.computed), ulps, np.inf)
    if not evaluator.problem.study.budget.is_brief:  # a scan's sandbox keeps no file
        arguments, weights = _stored_if_large(arguments, weights)
    found = Witness(
        inputs=jsonable(arguments),
        settings=jsonable(dict(case.settings)),
        cotangent=jsonable(weights[0] if len(weights) == 1 else weights or None),
        index=case.element,
        computed=jsonable(case.computed) * copies,
        exact=exact.texts() * copies,
        ulp=[
            jsonable(round_ulps(u)) if ok else None for u, ok in zip(ulps, case.judged, strict=True)
        ]
        * copies,
        elements=UNSET if case.elements is None else case.elements.tolist(),
    )
    return found, command(evaluator, function, arguments, weights, case.settings)


def _stored_if_large(
    arguments: dict[str, Any], weights: list[Any]
) -> tuple[dict[str, Any], list[Any]]:
    """The arguments and cotangents; or if one is too long to list, their places in a file."""
    arrays = arguments | {cotangent_name(n): x for n, x in enumerate(weights)}
    if max(x.size for x in arrays.values()) > MOST_LISTED:
        arrays |= store({name: x for name, x in arrays.items() if x.ndim})
    return {name: arrays.pop(name) for name in arguments}, [*arrays.values()]


def round_ulps(ulps: float) -> float:
    """An error, rounded to the hundredth of an ulp that is known and to six digits."""
    return float(f"{ulps:.6g}") if not ulps < 1e4 else round(float(ulps), 2)


def command(
    evaluator: Evaluator,
    function: BoundFunction,
    arguments: dict[str, Any],
    weights: list[Any],
    settings: Any,
) -> str:
    """The `stablab eval` command for one input."""
    problem, target, fmt = evaluator.problem, function.target, evaluator.fmt

    def written(x: Array | str) -> str:
        return x if isinstance(x, str) else literals.write(x, fmt)

    words = ["stablab", "eval", target.label, "--dtype", fmt.name]
    for name, values in arguments.items():
        words += ["--at", f"{name}={written(values)}"]
        if (dtype := problem.arguments[name].dtype) in ("integer", "boolean") and not problem.op:
            words += ["--integer", name] if dtype == "integer" else ["--domain", f"{name}=mask"]
    assumed = {k: x for k, x in problem.passing.settings.items() if literals.is_literal(x)}
    for name, value in {**assumed, **settings}.items():
        words += ["--set", f"{name}={value!r}"]
    if problem.study.calls:
        words += ["--calls", str(problem.study.calls)]
    if not problem.study.is_certified:
        words += ["--reference", problem.study.reference]
    elif problem.reference is not target and (target.op is None or target.op is not problem.op):
        words += ["--reference", problem.reference.label]
    if target.framework is None and (
        problem.study.framework or function.adapter.name != candidates(target.function)[0]
    ):
        words += ["--framework", function.adapter.name]
    if problem.study.mode:
        words += ["--mode", problem.study.mode]
    if problem.study.device != "cpu":
        words += ["--device", problem.study.device]
    if weights:
        texts = ",".join(map(written, weights))
        words += ["--cotangent", texts if len(weights) == 1 else f"[{texts}]"]
    return shlex.join(words)
