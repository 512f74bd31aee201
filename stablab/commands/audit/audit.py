"""An audit from start to end: the model, each format and mode, the advice and the suspects."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stablab.commands.audit.advice import advise
from stablab.commands.audit.quantised import quantised_run
from stablab.commands.audit.rows import AuditedRun, audit_run, merged
from stablab.commands.audit.suspects import save_suspect
from stablab.errors import StablabError
from stablab.evaluation.targets import label_of, load_function
from stablab.formats import Format
from stablab.options.option import Values
from stablab.recipes import Recipe
from stablab.results.audit import MODES, Audit
from stablab.tracing.torch.devices import precision_settings
from stablab.tracing.torch.watch import model as watching
from stablab.tracing.torch.watch.model import Model
from stablab.version import VERSION


def audit(target: Any, inputs: Any, asked: Values) -> Audit:
    """Audit a factory's model, or a model with its inputs, with the options of `AUDIT`."""
    recipes = [x for x in asked.dtype if isinstance(x, Recipe)]
    formats = [x for x in asked.dtype if x not in recipes]
    ways, out = _ways(formats, asked.mode), asked.out
    total = len(ways) + len(recipes)
    progress = asked.progress or (lambda done, what: None)
    name, module, inputs = _model_of(target, inputs, asked.seed)
    model = Model(module, inputs, asked.device, asked.seed)
    settings = [model.setting(fmt, autocast) for fmt, autocast in ways]
    runs: list[AuditedRun] = []
    for done, setting in enumerate(settings):
        what = f"{setting.format.name}, {MODES[setting.autocast]}"
        progress(done / total, what)
        runs.append(audit_run(model, setting))
        runs[-1].run.kept = list(setting.keep)
        progress((done + 0.5) / total, f"{what}: verifying")
        runs[-1].run.advice = advise(model, runs[-1])
    by_format = [[r for r in runs if r.setting.format is fmt] for fmt in formats]
    result = Audit(
        name=name,
        environment={"stablab": VERSION, "numpy": np.__version__, "torch": watching.VERSION}
        | precision_settings(asked.device),
        results=[row for own in by_format for row in merged(own)],
        runs=[audited.run for audited in runs],
        notes=list(_notes(model, runs)),
    )
    for done, recipe in enumerate(recipes, len(ways)):
        progress(done / total, recipe.name)
        result.runs.append(run := quantised_run(model, recipe))
        result.results += run.results
        if not (run.results or run.kept):
            result.notes.append(
                f"the model runs no matrix product, so {recipe.name} changes nothing"
            )
    for own in by_format:
        suspicious = [audited for audited in own if audited.suspects]
        if out is None or not suspicious:
            continue
        audited = min(suspicious, key=lambda audited: audited.run.verdict != "unstable")
        try:
            result.suspects.append(save_suspect(model, audited, out / audited.run.dtype))
        except StablabError as error:
            result.notes.append(f"the suspect in {audited.run.dtype} was not saved: {error}")
    return result


def _ways(formats: Sequence[Format], modes: Sequence[str]) -> list[tuple[Format, bool]]:
    """Each run's format, and whether it is under autocast."""
    ways = [
        (fmt, name == "autocast")
        for fmt in formats
        for name in MODES
        if name in modes and (name == "cast" or fmt.is_narrow)
    ]
    for fmt in formats:
        if not any(own is fmt for own, _ in ways):
            raise StablabError(f"autocast takes float16 or bfloat16, not {fmt.name}")
    return ways


def _model_of(target: Any, inputs: Any, seed: int) -> tuple[str, Any, Any]:
    """The name, the model and its inputs."""
    if watching.is_module(target):
        if inputs is None:
            raise StablabError("a model needs its example inputs: audit(model, inputs)")
        return type(target).__name__, target, inputs
    if inputs is not None:
        raise StablabError("example inputs go with a torch.nn.Module; a factory returns its own")
    name, made = None, target
    if isinstance(target, str) or callable(target):
        name = target if isinstance(target, str) else label_of(target)
        factory = load_function(target) if isinstance(target, str) else target
        if watching.is_module(factory):
            raise StablabError(f"{name} is a model. Name a function that returns (model, inputs)")
        made = watching.call_factory(factory, name, seed)
    if not (isinstance(made, tuple | list) and len(made) == 2 and watching.is_module(made[0])):
        parts = made if isinstance(made, tuple | list) else [made]
        found = ", ".join(type(part).__name__ for part in parts[:4])
        raise StablabError(
            f"{f'{name} must return' if name else 'audit takes'} (model, example_inputs), "
            f"where the model is a torch.nn.Module; not ({found})"
        )
    return name or type(made[0]).__name__, made[0], made[1]


def _notes(model: Model, runs: Sequence[AuditedRun]) -> Iterator[str]:
    if model.no_backward:
        yield f"the backward pass was not watched: {model.no_backward}"
    elif runs and not model.has_loss:
        yield (
            "the model returns no loss, so gradients start from a random direction of length 1. "
            "Return the loss for a loss scale that fits your training"
        )
    if any(audited.setting.autocast for audited in runs):
        yield "autocast ran by CUDA's rules"
    if model.device.type != "cpu" and runs:
        yield "attention ran as plain matrix products, since a fused kernel has no float64"
    if unchecked := sorted({name for audited in runs for name in audited.unchecked}):
        yield f"these did not run in float64, so their error is unknown: {', '.join(unchecked)}"
    if raised := [r.run for r in runs if any("error" in row.kinds for row in r.run.results)]:
        where = "; ".join(f"{run.dtype}, {run.mode}" for run in raised)
        yield f"the modules after the one that raised have no rows ({where})"
    yield from dict.fromkeys(audited.caveat for audited in runs if audited.caveat)
