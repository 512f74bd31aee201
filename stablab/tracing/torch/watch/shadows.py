"""Float64 copies of each tensor's memory, so that views and in-place writes need no rules.

A shadow has several lanes. WHOLE repeats every operation of the run in float64. LOCAL starts afresh
from the real values whenever they pass from one module call to another, so it differs from them by
that call's own error alone. Two more lanes, where asked for, start from those values nudged up and
down. All lanes follow the real run's indices and branches, which `reference.py` checks.
"""

from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch

from stablab.formats import FORMATS, Format
from stablab.tracing.torch.tensors import is_plain
from stablab.tracing.torch.watch.records import Call, CallSite, Event, Mishap

FORMAT_OF: dict[torch.dtype, Format] = {getattr(torch, name): f for name, f in FORMATS.items()}
WHOLE, LOCAL = 0, 1
SHORTEST_ROW = 8  # a shorter one may be small throughout by chance
ROUNDING_NOISE = 1e-9  # a reference this much smaller than the error is zero, but for its rounding


def is_float(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it can have a shadow."""
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in FORMAT_OF
        and is_plain(value)
        and value.numel() > 0
    )


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """All of the tensor's memory. Autograd does not notice writes to it."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def seen_as(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass(eq=False)
class Shadow:
    dtype: torch.dtype
    lanes: list[torch.Tensor]  # flat; none where the real values stand for themselves
    site: CallSite | None = None  # of the last write; None for what the model was given
    weights: bool = False  # then one lane, never written, holds them as they were before the cast
    gradient: bool = False  # whether a loss scale would scale it, unlike a slope such as 3x²
    nonfinite: bool = False  # masks apart
    from_data: bool = False  # whether it depends on an input, a parameter or a random draw
    masks: list[float] = field(default_factory=list)
    causes: dict[Mishap, Event] = field(default_factory=dict)
    handed_over: set[Any] = field(default_factory=set)  # the views already measured
    noise: torch.Tensor | None = None

    def belongs_to(self, call: Call) -> bool:
        return self.site is not None and self.site.call is call


class Lanes:
    def __init__(self, nudge: float | None) -> None:
        self.nudge = nudge
        self.count = 2 if nudge is None else 4
        self._generator = torch.Generator().manual_seed(0)

    def read(self, tensor: torch.Tensor, shadow: Shadow, call: Call) -> list[torch.Tensor]:
        """The tensor in each lane, as `call` sees it."""
        if shadow.weights:
            return [seen_as(tensor, shadow.lanes[0]).to(torch.float64, copy=True)] * self.count
        if shadow.lanes and shadow.belongs_to(call):
            return [seen_as(tensor, lane) for lane in shadow.lanes]
        return [seen_as(tensor, lane) for lane in self._afresh(tensor, shadow)]

    def _afresh(self, tensor: torch.Tensor, shadow: Shadow) -> list[torch.Tensor]:
        real = flat(tensor).to(torch.float64, copy=True)
        lanes = [shadow.lanes[WHOLE].double() if shadow.lanes else real, real]
        if self.nudge is None:
            return lanes
        if shadow.noise is None or shadow.noise.shape != real.shape:
            drawn = torch.rand(real.shape, generator=self._generator, device="cpu")
            shadow.noise = (2 * drawn - 1).to(real.device)
        noise = self.nudge * shadow.noise.double()
        return [*lanes, real * (1 + noise), real * (1 - noise)]

    def write(
        self, tensor: torch.Tensor, old: Shadow | None, call: Call, values: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The lanes of the tensor's memory, now that it holds `values`."""
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if old is None or tensor.numel() == size or any(len(x) != size for x in old.lanes):
            lanes = [flat(tensor).to(torch.float64, copy=True) for _ in values]
        elif old.lanes and old.belongs_to(call) and not old.weights:
            lanes = old.lanes
        else:
            lanes = [lane.clone() for lane in self._afresh(tensor, old)]
        for lane, value in zip(lanes, values, strict=True):
            seen_as(tensor, lane).copy_(value)
        return lanes


def largest(tensor: torch.Tensor) -> float:
    """NaN or inf if any element is."""
    low, high = torch.aminmax(tensor)
    return float(torch.maximum(-low, high))


def sizes(values: torch.Tensor, ignored: torch.Tensor | None = None) -> torch.Tensor:
    """Magnitudes, with 0 for what is ignored or not finite."""
    found = values.abs().nan_to_num(0.0, 0.0)
    return found if ignored is None else found.masked_fill(ignored, 0)


def row_maxima(values: torch.Tensor) -> torch.Tensor:
    """Rows lie along the last axis. Where that is short, the whole tensor is one row."""
    return values.amax(-1) if values.ndim and values.shape[-1] >= SHORTEST_ROW else values.max()


def is_near_zero(
    computed: torch.Tensor, reference: torch.Tensor, ignored: torch.Tensor | None, tolerance: float
) -> bool:
    """Whether the result is zero by chance or by symmetry, so that its relative error says nothing.

    That takes two of three signs: it has few elements; the reference is zero; the error is within
    `tolerance` of 1. The mean of a normalised tensor is such a result.
    """
    error = float(sizes(computed.double() - reference, ignored).max())
    is_zero = float(sizes(reference, ignored).max()) <= ROUNDING_NOISE * error
    return sum([computed.numel() < SHORTEST_ROW, is_zero, error <= tolerance]) >= 2


def row_errors(
    computed: torch.Tensor,
    reference: torch.Tensor,
    ignored: torch.Tensor | None,
    allowed: float = 0.0,
    least_scale: float = 0.0,
) -> torch.Tensor:
    """Each row's largest error beyond `allowed`, over its largest value. Finite elements only."""
    errors = (row_maxima(sizes(computed.double() - reference, ignored)) - allowed).clamp_min(0)
    scales = row_maxima(sizes(reference, ignored)).clamp_min(least_scale)
    return errors / torch.where(scales > 0, scales, errors.clamp_min(1e-300))
