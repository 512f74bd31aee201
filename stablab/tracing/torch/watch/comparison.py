"""The errors of a model's outputs and gradients against the reference's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from stablab.tracing.torch.watch import masks
from stablab.tracing.torch.watch.arguments import Place
from stablab.tracing.torch.watch.recording import MaskedValues
from stablab.tracing.torch.watch.shadows import (
    ROUNDING_NOISE,
    is_float,
    is_near_zero,
    row_errors,
    sizes,
)

_NEGLIGIBLE = 1e-6  # of the whole gradient: that of a bias before a batch norm is zero by symmetry


@dataclass(frozen=True)
class Results:
    """What one run of the whole model gave."""

    outputs: dict[Place, torch.Tensor]
    gradients: list[torch.Tensor | None]  # of each leaf; none if there was no backward pass


def error_against(
    computed: MaskedValues, reference: torch.Tensor, tolerance: float | None, by_row: bool = False
) -> float:
    """The largest error over the reference's largest value, or `by_row` as for a module's result.

    It is 1 or more if only one of them masks some element. With `tolerance`, it is 0 for a result
    that is near zero, where a relative error means nothing.
    """
    tensor, finite = computed.tensor, reference.isfinite()
    own_masks, its_masks = (masks.positions(x, computed.masks) for x in (tensor, reference))
    both = own_masks & masks.anywhere(reference)
    ignored = own_masks | its_masks | ~finite
    if tolerance is not None and is_near_zero(tensor, reference, ignored, tolerance):
        error = 0.0
    else:
        size = float(sizes(reference, ignored).max())
        error = float(
            row_errors(tensor, reference, ignored, 0, min(size, 1) if by_row else size).max()
        )
    return max(error, float(((own_masks | its_masks) & ~both).any()))


def output_error(
    real: Results,
    constants: Mapping[Place, Sequence[float]],
    reference: Results,
    tolerance: float | None = None,
) -> float:
    """The error of the worst floating-point output: inf for a NaN, an inf or another shape.

    `constants` has the mask constants of each output. With `tolerance`, an output that is near
    zero is no error, and nor is an inf that the reference has too.
    """
    errors = [0.0]
    for place, tensor in real.outputs.items():
        expected, own = reference.outputs.get(place), constants.get(place, ())
        if is_float(tensor) and expected is not None:
            if tensor.shape != expected.shape:
                return math.inf
            usable = tensor.isfinite() | masks.positions(tensor, own)
            if not (usable if tolerance is None else usable | (tensor == expected)).all():
                return math.inf
            errors.append(error_against(MaskedValues(tensor, own), expected, tolerance))
    return max(errors)


def gradient_errors(real: Results, reference: Results) -> tuple[float | None, float]:
    """The length of the gradient's error over its own: for all leaves as one, and for the worst.

    The first is None if there is no gradient, or if it is zero but for the reference's rounding.
    """
    if len(real.gradients) != len(reference.gradients):
        return None, 0.0
    errors, lengths = [], []
    for own, expected in zip(real.gradients, reference.gradients, strict=True):
        difference = expected if own is None else own if expected is None else expected - own
        errors.append(_length(difference))
        lengths.append(_length(expected))
    error, length = math.hypot(*errors), math.hypot(*lengths)
    if not length > ROUNDING_NOISE * error:
        return None, 0.0
    pairs = zip(errors, lengths, strict=True)
    return error / length, max((e / n for e, n in pairs if n > _NEGLIGIBLE * length), default=0.0)


def _length(tensor: torch.Tensor | None) -> float:
    return 0.0 if tensor is None else float(torch.linalg.vector_norm(tensor.to_dense()))
