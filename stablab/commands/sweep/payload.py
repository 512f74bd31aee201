"""A study as a worker gets it, and the facts which show that the worker's copy is the same."""

import hashlib
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.evaluators import Evaluators
from stablab.fenv import flushes_subnormals
from stablab.parallel.serialize import dumps
from stablab.tracing.calling import USER_EXCEPTIONS, describe
from stablab.tracing.frameworks import FRAMEWORKS


@dataclass(frozen=True)
class Payload:
    """A pickled study, or why there is none."""

    content: bytes | None  # the pickled study
    functions: list[FunctionType]  # the user's own that the study can reach
    error: str = ""  # why there is no content


def pack(evaluators: Evaluators) -> Payload:
    """The study with its targets loaded; or by name, if they hold a lock or the like."""
    problem, study = evaluators.problem, evaluators.problem.study
    own = [
        replace(target, framework=evaluators.frameworks.get(target))
        for target in (*problem.targets, problem.reference)
        if target.op is None
    ]

    def loaded(spec: Any) -> Any:
        return next((x for x in own if x.spec is spec), spec)

    whole = study.replace(
        target=tuple(map(loaded, study.target)),
        reference=study.reference and loaded(study.reference),
        inputs=problem.generator,
    )
    functions: list[FunctionType] = []
    for version in (whole, study):
        try:
            return Payload(dumps(version, functions), functions)
        except USER_EXCEPTIONS as error:
            why = describe(error)
    return Payload(None, functions, why)


def versions(evaluators: Evaluators) -> dict[str, str]:
    """The part of the environment that does not depend on what has been run so far."""
    return {k: x for k, x in evaluators.environment().items() if k in ("stablab", *FRAMEWORKS)}


def behaviour(evaluator: Evaluator) -> str:
    """A digest of what the targets return on a few inputs, and of the truth there."""
    digest = hashlib.sha256(
        repr((sorted(evaluator.reference.units.values()), flushes_subnormals())).encode()
    )
    for function in evaluator.functions:
        digest.update(f"{function.adapter.name} {function.stacks}".encode())
        for values in function.on_examples.values:
            digest.update(repr(values.tolist()).encode())
    return digest.hexdigest()
