"""From a problem that has only its targets to one that has its arguments too."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from stablab.errors import StablabError, unknown
from stablab.evaluation.assumptions import Assumption
from stablab.evaluation.binding import frameworks_for
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.inference import indices, use
from stablab.evaluation.inference.choices import FLAG, Evidence
from stablab.evaluation.inference.guesses import Guess
from stablab.evaluation.inference.recorded import Recorded
from stablab.evaluation.inference.trial import Trial, bound
from stablab.evaluation.passing import Passing, ReturnsNothing
from stablab.evaluation.problem import Problem
from stablab.evaluation.signature import Signature
from stablab.evaluation.space import InputSpace
from stablab.evaluation.targets import Target
from stablab.formats import Array, Format
from stablab.inputs.argument import DEFAULT_LENGTH, LENGTH, Argument
from stablab.inputs.calls.values import CannotRestore
from stablab.inputs.trees import root_of
from stablab.tracing.frameworks import adapter_for

MOST_WEIGHTS = 2**12  # elements whose gradients are judged


def infer(bare: Problem, subject: Target) -> Problem:
    """The problem with the arguments of `subject`, in shapes and domains that the targets take."""
    signature, notes = Signature(subject), list(bare.notes)
    recorded = _recorded(bare, signature, notes)
    if (
        recorded
        and not bare.study.framework
        and recorded.framework != frameworks_for(bare, subject)[0]
    ):
        bare = replace(bare, study=bare.study.replace(framework=recorded.framework))
    if recorded and recorded.autocast and not bare.study.mode:
        bare = replace(bare, study=bare.study.replace(mode="autocast"))
    pinned = bare.study.pinned  # which has no weights if it is from before those were judged
    has_weights = pinned is None or any(x.shape_from == "module" for x in pinned.values())
    weights = _weights(bare, signature) if has_weights else {}
    evidence = Evidence(bare.study, signature, bare.generated, recorded, weights)
    if not evidence.names:
        raise StablabError(
            f"{subject.label} has no arguments to vary. A parameter with a default becomes one "
            "through --at, --range, --shape or --data"
        ).of_kind("no-input")
    bare = replace(bare, study=evidence.study, notes=notes)
    problem, fmt = Trial(lambda guess: _problem(bare, evidence, guess)).search(evidence.choices())
    if fmt is None:
        return problem
    problem = _with_changed_arguments(problem, fmt)
    if problem.study.budget.is_brief:
        problem = _within_budget(problem, fmt)
    return _refined(_with_weights(problem, evidence, weights, fmt), evidence, fmt)


def check_settings(bare: Problem, choices: Collection[str]) -> None:
    """Raise if --set names something that no target takes, and suggest one of the `choices`."""
    for name in bare.study.set:
        if not any(Signature(x).takes(name) for x in (*bare.targets, bare.reference)):
            raise unknown("setting", name, choices, f" of {bare.targets[0].label}")


def _recorded(bare: Problem, signature: Signature, notes: list[str]) -> Recorded | None:
    if bare.study.calls is None:
        return None
    label, parameters = (
        signature.target.label,
        None if signature.any_setting else [*signature.named],
    )
    try:
        recorded = Recorded.of(signature.target, bare.study.calls, parameters)
    except CannotRestore as error:
        notes.append(f"no recorded call of {label} is used: {error}")
        return None
    if recorded.left_out:
        notes.append(f"calls of {label} that pass other arrays, or other ranks, are not used")
    return recorded


def _problem(bare: Problem, evidence: Evidence, guess: Guess) -> Problem:
    study, recorded, arguments = bare.study, evidence.recorded, guess.arguments
    settings = {name: setting.value for name, setting in guess.settings.items()}
    roots = {root_of(name) for name in arguments}
    defaults = {k: x for k, x in {**bare.defaults, **settings}.items() if k not in roots}
    check_settings(bare, [k for k in evidence.signature.named if k not in roots])
    ignored = {**defaults, **study.set}.get("ignore_index")
    if type(ignored) is int and ignored < 0:
        labels = [k for k, x in arguments.items() if x.kind == "label" and x.ignored is None]
        arguments = {**arguments, **{k: arguments[k].replace(ignored=ignored) for k in labels}}
    has_all = recorded and {k for k in arguments if "[" in k} == {
        k for k in recorded.chief.stored if "[" in k
    }
    problem = replace(
        bare,
        defaults=defaults,
        assumptions=[Assumption(x, arguments, {*defaults, *study.set}) for x in study.assume],
        passing=Passing({}, recorded.chief.templates if recorded and has_all else {}, {}, settings),
        setting_sources={name: setting.source for name, setting in guess.settings.items()},
        samples=recorded.samples(bare.defaults, [*study.set, *roots]) if recorded else (),
        recorded_length=recorded.length if recorded else None,
    )
    return problem.with_arguments(arguments)


def _first_running(problem: Problem, target: Target, fmt: Format) -> BoundFunction:
    """The target in the first framework that takes it. Raises ReturnsNothing too."""
    *earlier, last = frameworks_for(problem, target)
    for framework in earlier:
        try:
            if (function := bound(problem, target, framework, fmt)).shapes:
                return function
        except ReturnsNothing:
            raise
        except StablabError:
            continue
    return bound(problem, target, last, fmt)


def _with_changed_arguments(problem: Problem, fmt: Format) -> Problem:
    """If a target returns None, its outputs are the arguments that it changes.

    An update in place is not differentiated, unless the user asks for that.
    """
    for target in problem.users_targets:
        try:
            function = _first_running(problem, target, fmt)
            if not function.adapter.compiles_each_shape:  # JAX's arrays never change
                _ = function.on_examples
        except ReturnsNothing:
            passing = replace(problem.passing, changed=[*problem.arguments])
            function = _first_running(replace(problem, passing=passing), target, fmt)
            after = zip(function.examples.items(), function.on_examples.values, strict=True)
            changed = [k for (k, x), y in after if not np.array_equal(x, y.astype(float), True)]
            study = problem.study.replace(grad=bool(problem.study.grad))
            return replace(problem, study=study, passing=replace(passing, changed=changed))
        except StablabError:
            break
    return problem


def _within_budget(problem: Problem, fmt: Format) -> Problem:
    """If one call takes a scan's whole budget, a large count such as `num_bins` is lowered."""

    def work(own: Problem) -> float:
        with suppress(StablabError):
            return _first_running(own, own.reference, fmt).traced.work
        return math.inf

    kept = {*problem.study.set, *problem.passing.settings}
    counts = [k for k, x in problem.defaults.items() if type(x) is int and x > 16 and k not in kept]
    for name in counts:
        if (before := work(problem)) <= problem.study.budget.work:
            break
        smaller = replace(
            problem,
            defaults={**problem.defaults, name: DEFAULT_LENGTH},
            passing=replace(
                problem.passing, settings={**problem.passing.settings, name: DEFAULT_LENGTH}
            ),
            setting_sources={**problem.setting_sources, name: "budget"},
        )
        problem = smaller if work(smaller) < before / 2 else problem
    return problem


def _weights(bare: Problem, signature: Signature) -> dict[str, Array]:
    """The weights that all the targets share, by their names as arguments."""
    targets = bare.users_targets
    if len(targets) < len({*bare.targets, bare.reference}):
        return {}
    first, *others = (adapter_for(frameworks_for(bare, x)[0]).weights(x.function) for x in targets)
    return {
        f"self.{name}" if name in signature.named else name: x.astype(float)
        for name, x in first.items()
        if x.size and all(np.array_equal(x, own.get(name, ())) for own in others)
    }


def _with_weights(
    problem: Problem, evidence: Evidence, weights: Mapping[str, Array], fmt: Format
) -> Problem:
    """The problem with its module's weights as arguments, if they are few and can be traced."""
    study = problem.study
    varied = weights.keys() & {*evidence.samples, *study.range, *study.domain}

    def including(names: Sequence[str]) -> Problem:
        arguments = {
            k: Argument.of_kind(study.domain.get(k, "real"), shape=weights[k].shape) for k in names
        }
        sources = {k: FLAG if k in varied else "module" for k in names}
        return replace(
            problem,
            weights={k: weights[k] for k in names if k not in varied},
            passing=replace(problem.passing, weights={k: k.removeprefix("self.") for k in names}),
        ).with_arguments(
            {**problem.arguments}
            | {
                k: x.replace(shape_from="module", domain_from=sources[k])
                for k, x in arguments.items()
            }
        )

    count = sum(x.size for x in weights.values())
    if count > MOST_WEIGHTS and study.grad is not False:
        note = (
            f"the gradients of its {count:,} weights are not judged: the limit is {MOST_WEIGHTS:,}"
        )
        problem = replace(
            problem, notes=[*problem.notes, f"{note}. `stablab audit` takes any number"]
        )
    used = set()
    if 0 < count <= MOST_WEIGHTS and study.grad is not False:
        with suppress(StablabError):
            used = use.used_inputs(
                _first_running(including([*weights]), problem.reference, fmt).traced
            )
    return including([k for k in weights if k in used | varied]) if weights else problem


def _refined(problem: Problem, evidence: Evidence, fmt: Format) -> Problem:
    """The problem with what the reference's formula, and the recorded sizes, add to its domains."""
    study, recorded, arguments = problem.study, evidence.recorded, problem.arguments
    is_open = {
        name: x.integer or x.domain_from != FLAG
        for name, x in arguments.items()
        if not (problem.is_given(name) or name in {*study.range, *evidence.pinned})
        if x.kind != "integer" or x.domain_from == FLAG
    }
    free, found, function = [name for name in is_open if is_open[name]], {}, None
    if free and study.pinned != {} and problem.reference.op is None:
        with suppress(StablabError):
            function = _first_running(problem, problem.reference, fmt)
            if study.is_certified or function.traces():
                found = use.refined(function.traced, function.examples, arguments, free)
            elif function.shapes and not problem.assumptions:  # the calls would not keep to them
                found = use.refined_by_calls(function, arguments, free)
    refined = {**arguments, **found}
    for name, own in refined.items():
        if own.integer and arguments[name].integer:  # its use gave only the number of classes
            refined[name] = own.replace(domain_from=arguments[name].domain_from)
        is_unbounded = own.kind == "label" and name in is_open and name not in found
        if is_unbounded and own.domain_from != FLAG and (plain := evidence.as_plain_integers(name)):
            refined[name] = plain.replace(shape=own.shape, shape_from=own.shape_from)
        if recorded and name in recorded.chief.stored and name in is_open:
            refined[name] = recorded.with_sizes(name, refined[name], own.integer and name in found)
    if function and not function.adapter.compiles_each_shape:  # JAX raises no index errors
        admits = InputSpace.of(problem, fmt, DEFAULT_LENGTH, study.set).admits
        has_length = any(LENGTH in x.shape for x in arguments.values())
        for name in (k for k in free if refined[k].kind in ("label", "integer")):
            with suppress(StablabError):  # which evaluating it will report
                own = indices.within_axis(function, admits, name, refined[name], has_length)
                refined[name] = own
    return problem.with_arguments(refined)
