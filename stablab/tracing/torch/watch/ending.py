"""Judging a whole run against the reference, which runs once, or more often if they differ."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from stablab.tracing.torch.watch.arguments import Place
from stablab.tracing.torch.watch.comparison import Results, gradient_errors, output_error
from stablab.tracing.torch.watch.recording import NUMBER_OPERATIONS, MaskedValues
from stablab.tracing.torch.watch.records import Difference, Ending
from stablab.tracing.torch.watch.reference import Guidance, ReferenceRun
from stablab.tracing.torch.watch.shadows import is_float, largest

_REPEATS_WITHIN = 1e-5  # kernels on a GPU may add in any order


class NoReferenceError(Exception):
    """The model gives no results that a run can be compared with. The message says why."""


def ending_of(
    real: Results,
    shadows: Mapping[Place, MaskedValues],
    run_reference: Callable[[Guidance], tuple[Results, ReferenceRun]],
    tolerance: float,
) -> Ending:
    """`shadows` are those of the outputs. They stand in where the model cannot be the reference."""
    constants = {place: values.masks for place, values in shadows.items()}

    def against(reference: Results) -> Ending:
        error = output_error(real, constants, reference)
        whole, worst = gradient_errors(real, reference)
        return Ending(
            output_error=error,
            gradients_finite=all(
                math.isfinite(largest(x)) for x in filter(is_float, real.gradients)
            ),
            error_beyond_ties=error,
            significant_error=output_error(real, constants, reference, tolerance),
            gradient_error=whole,
            worst_gradient_error=worst,
        )

    try:
        results, reference = run_reference("modules")
        mismatches = reference.mismatches
        if mismatches:
            del results
            results, reference = run_reference("ties")
            _require_repeatable(results, run_reference("ties")[0])
    except NoReferenceError as error:
        stand_in = Results({place: values.tensor for place, values in shadows.items()}, [])
        caveat = f"wrong indices, branches and constants are not seen, because {error}"
        return replace(against(stand_in), caveat=caveat)
    ending = replace(
        against(results),
        mismatches=mismatches,
        mismatch_effect=_effect(real, results, reference) if mismatches else 0.0,
        wrong_constant=next(filter(_is_wrong_constant, reference.differences), None),
    )
    if reference.dtype != torch.float64:
        ending = replace(
            ending, caveat="the model raises in float64, so it is compared with float32"
        )
    ties = [x for x in reference.differences if x.near_tie and not x.site.backward]
    if not ties:
        return ending
    del results
    try:
        results, reference = run_reference("free")
    except NoReferenceError as error:  # as when a token goes to another expert, which has dropout
        caveat = f"the output error is with near ties broken alike, because otherwise {error}"
        return replace(ending, caveat=caveat)
    tie = next((x.cause for x in reference.mismatches if x.cause), ties[0])
    return replace(ending, output_error=output_error(real, constants, results), tie=tie)


def _is_wrong_constant(found: Difference) -> bool:
    return not (found.near_tie or found.from_data or found.site.operation in NUMBER_OPERATIONS)


def _require_repeatable(first: Results, second: Results) -> None:
    floats = {place: x for place, x in first.outputs.items() if is_float(x)}
    first = Results({place: x.nan_to_num(0.0, 0.0, 0.0) for place, x in floats.items()}, [])
    if output_error(first, {}, second) > _REPEATS_WITHIN:
        raise NoReferenceError("two runs of the model from one seed give different outputs")


def _effect(real: Results, results: Results, reference: ReferenceRun) -> float:
    """The largest error that mismatches cause in any module's values; 1 for a discrete output."""
    errors = [x.error for x in reference.mismatches if x.what != "elements"]
    for place, output in real.outputs.items():
        expected = results.outputs.get(place, output)
        if not output.is_floating_point() and not torch.equal(output, expected):
            errors.append(1.0)
    return max(errors, default=0.0)
