"""What a study assumed of its targets' arguments and settings, as a result states it."""

from typing import Any

from msgspec import UNSET

from stablab.evaluation.problem import Problem
from stablab.inputs.argument import DEFAULT_LENGTH
from stablab.results.result import ArgumentInfo, SettingInfo
from stablab.results.rows import jsonable


def assumed(problem: Problem) -> dict[str, Any]:
    """The result's `arguments` and `settings`."""
    arguments = {
        name: ArgumentInfo(
            [*domain.shape[: -1 if own.is_complex else None]],
            domain.kind,
            (jsonable(float(domain.low)), jsonable(float(domain.high))),
            own.dtype,
            own.shape_from,
            "flag"
            if name in (*problem.stated, *problem.study.range) and name not in problem.weights
            else own.domain_from,
        )
        for (name, own), domain in zip(
            problem.arguments.items(), problem.domains(DEFAULT_LENGTH).values(), strict=True
        )
    }
    sources = problem.setting_sources
    shared = {k: SettingInfo(jsonable(x), sources[k]) for k, x in problem.passing.settings.items()}
    settings: dict[str, dict[str, SettingInfo]] = {}
    for target in problem.targets:
        own = dict(shared)
        if (instance := target.instance) and instance.source != "flag":
            name = type(instance.value).__name__
            text = name if instance.arguments is None else f"{name}({instance.arguments})"
            own = {"self": SettingInfo(text, instance.source), **own}
        settings |= {target.label: own} if own else {}
    return {
        "arguments": {x.label: arguments for x in problem.targets},
        "settings": settings or UNSET,
    }
