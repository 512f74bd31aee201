"""From a study to its problem: loading the targets, and working out their arguments."""

from dataclasses import replace

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.assumptions import Assumption
from stablab.evaluation.inference.choices import given_values, holds, other_numbers, shape_of
from stablab.evaluation.inference.infer import check_settings, infer
from stablab.evaluation.problem import Problem, draws_of
from stablab.evaluation.signature import Signature
from stablab.evaluation.targets import (
    Target,
    definition_of,
    find_reference,
    find_targets,
    installed_built_ins,
    load_function,
)
from stablab.inputs.argument import DEFAULT_LENGTH, Argument
from stablab.inputs.calls.files import check_folder
from stablab.inputs.kinds import KINDS
from stablab.options.study import Study
from stablab.tracing.calling import as_pairs


def resolve(study: Study) -> Problem:
    """Load a study's targets and work out their arguments. Users' functions are called for that."""
    if study.calls is not None:
        check_folder(study.calls)
    targets, reference, notes = _targets(study)
    generator = load_function(study.inputs) if isinstance(study.inputs, str) else study.inputs
    generated = draws_of(generator, np.random.default_rng(0), 8) if generator else {}
    study = study.with_complex([name for name, x in generated.items() if x.dtype.kind == "c"])
    generated = {name: as_pairs(x) for name, x in generated.items()}
    for flag, stated in (("--range", study.range), ("--set", study.set)):
        for name in generated.keys() & stated.keys():
            raise StablabError(f"{name} is given by both --inputs and {flag}")
    signatures = [Signature(target) for target in (reference, *targets[::-1])]
    defaults = {name: x for signature in signatures for name, x in signature.defaults.items()}
    defaults |= reference.op.settings if reference.op else {}
    bare = Problem(study, targets, reference, defaults, generator, generated, notes)
    subject = reference if targets[0].op else targets[0]
    if reference.op is None or (study.calls and subject.op is None):
        return infer(bare, subject)
    return _as_declared(bare, Signature(subject))


def _as_declared(bare: Problem, signature: Signature) -> Problem:
    """The problem with the arguments that the reference's op declares."""
    study, op, label = bare.study, bare.op, bare.targets[0].label
    assert op is not None
    flags = (study.at, study.range, study.shape, study.data, study.integer, study.domain)
    names = signature.arguments([k for x in (*flags, bare.generated) for k in x], study.set)
    if not names:
        why = f"{label} has no arguments to vary, since --set takes them all"
        raise StablabError(why).of_kind("no-input")
    signatures = [Signature(target) for target in (*bare.targets, bare.reference)]
    check_settings(bare, {k: 0 for own in signatures for k in own.named if k not in names})
    op_names = dict(zip(signatures[-1].match(names, study.set) or (), names, strict=False))
    theirs = {mine: own for own, mine in op_names.items()}
    declared = {k: op.arguments.get(theirs.get(k, k), Argument(shape=())) for k in names}
    defaults = {k: x for k, x in bare.defaults.items() if k not in names or k in op.settings}
    given = (k for k, x in declared.items() if x.is_complex and study.given_shape(k) is not None)
    bare = replace(bare, study=study.with_complex([*given]))
    arguments = {name: _as_stated(bare, name, own) for name, own in declared.items()}
    return replace(
        bare.with_arguments(arguments),
        op_names=op_names,
        defaults=defaults,
        assumptions=[Assumption(text, arguments, {*defaults, *study.set}) for text in study.assume],
    )


def _as_stated(bare: Problem, name: str, own: Argument) -> Argument:
    """An op's argument, with what the study's flags say of it."""
    study = bare.study
    plain = "real" if own.dtype == "float" else own.dtype
    kept = own.kind if own.dtype == "float" else plain
    own = own.replace(kind=kept, shape_from="op", domain_from="op")
    kind = study.domain.get(name, "integer" if name in study.integer and not own.integer else None)
    if kind and own.is_complex != (kind == "complex"):
        raise StablabError(f"the op takes {plain} numbers for {name}, not the domain {kind}")
    if kind and not own.is_complex:
        own = Argument.of_kind(kind, shape=own.shape, shape_from="op", domain_from="flag")
    given = given_values(study, bare.generated).get(name)
    if given is not None and own.is_complex != study.is_complex(name):
        raise other_numbers(name, "complex numbers")
    if given is not None and not holds(own, given):
        raise other_numbers(name)
    if (
        shape := study.shape.get(name) if given is None else shape_of(study, name, given)
    ) is not None:
        own = own.replace(shape=shape, shape_from="flag")
    if not KINDS[own.kind].fits(own.shape_at(DEFAULT_LENGTH)):
        raise StablabError(
            f"the shape of {name} does not fit the domain {kind}. Set it with --shape"
        )
    return own


def _targets(study: Study) -> tuple[tuple[Target, ...], Target, tuple[str, ...]]:
    """The targets, the reference, and notes on what was left out."""
    targets = tuple(target for spec in study.target for target in find_targets(spec, study.calls))
    if not study.is_certified:
        reference = targets[0]
    elif study.reference is not None:
        reference = find_reference(study.reference, study.calls)
    else:
        reference = definition_of(targets[0].op) if targets[0].op else targets[0]
    if not study.libraries:
        return targets, reference, study.notes
    if reference.op is None:
        raise StablabError(
            "--libraries adds the built-ins for an op: name one as the target or --reference"
        )
    found, notes = installed_built_ins(reference.op)
    named = {target.label for target in targets}
    return (
        (*targets, *(x for x in found if x.label not in named)),
        reference,
        (*study.notes, *notes),
    )
