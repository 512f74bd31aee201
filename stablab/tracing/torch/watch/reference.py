"""The reference: the model itself in float64, with its own indices, branches and constants.

Shadows follow the low-precision run's decisions, so they repeat its wrong ones. The reference takes
only the random draws from that run, and on request its side of each near tie. Wherever its tensors
differ from the shadows, the shadows have inherited something from the low precision.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch.utils._pytree import tree_leaves, tree_map

from stablab.tracing.torch import aten
from stablab.tracing.torch.tensors import is_plain
from stablab.tracing.torch.watch import decisions, masks
from stablab.tracing.torch.watch.arguments import Place
from stablab.tracing.torch.watch.attribution import Attribution
from stablab.tracing.torch.watch.comparison import error_against
from stablab.tracing.torch.watch.decisions import DECIDED_BY, Decision
from stablab.tracing.torch.watch.recording import (
    NUMBER_OPERATIONS,
    SUMS,
    Keys,
    RunRecord,
    is_random,
    redrawn,
)
from stablab.tracing.torch.watch.records import CallSite, Difference, Mismatch, MismatchOf
from stablab.tracing.torch.watch.shadows import flat, is_float, seen_as, sizes

# "free" makes every decision itself. "ties" takes the recorded side of near ties. "modules" also
# goes on from the shadows after each mismatch, so that every mismatch is its module's own.
Guidance: TypeAlias = Literal["free", "ties", "modules"]
_HALVES = (torch.float16, torch.bfloat16)


class ReferenceRun(aten.AtenMode):
    """Runs a model that has been cast to `dtype`, and compares it with a recorded run."""

    def __init__(
        self,
        attribution: Attribution,
        recording: RunRecord,
        dtype: torch.dtype,
        tolerance: float,
        guidance: Guidance,
    ) -> None:
        super().__init__()
        self.attribution, self.recording, self.dtype = attribution, recording, dtype
        self.tolerance, self.guidance = tolerance, guidance
        self.differences: list[Difference] = []
        self.mismatches: list[Mismatch] = []
        self.shares_draws = True  # until it makes one that the recorded run did not
        self._keys = Keys()
        self._widened = False
        self._same_shapes = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if aten.is_higher_order(func):
            self.attribution.site(func.name())
            return func(*args, **kwargs or {})
        site = self.attribution.site(aten.name_of(func))
        if func is torch.ops.aten.view.dtype and self._widened:
            raise TypeError("the bits of a 16-bit number are needed")
        args, options = tree_map(self._without_halves, (list(args), kwargs or {}))
        if site.operation in DECIDED_BY and is_float(args[DECIDED_BY[site.operation]]):
            return self._jump(func, site, args, options)
        operands = decisions.deciding_operands(site.operation, args, options)
        returned = func(*args, **options)
        if site.operation in aten.UNINITIALISED:
            return returned.zero_() if is_float(returned) else returned
        if site.operation in NUMBER_OPERATIONS and operands:
            self._number(site, operands[0])
        elif aten.is_view(func):
            return returned
        elif is_random(func, args, options):
            self._draw(func, site, args, options, returned)
        elif operands and decisions.discrete_results(returned):
            return self._decide(site, args, aten.by_name(func, args, options), operands, returned)
        elif site.operation in SUMS and is_float(returned):
            self._masked_sum(site, returned)
        return returned

    def _without_halves(self, value: Any) -> Any:
        """A `.half()` in the model's code would bring the low precision into the reference."""
        if isinstance(value, torch.dtype) and value in _HALVES:
            self._widened = True
            return self.dtype
        return value

    def _note(self, key: Hashable, differing: int, total: int, near_tie: bool) -> bool:
        """Records a result that differs. Returns whether to take the recorded one instead."""
        site, decision = self.recording.sites[key], self.recording.decisions.get(key)
        from_data = decision.from_data if decision else site.operation != "lift_fresh"
        self.differences.append(Difference(site, differing, total, near_tie, from_data))
        return near_tie and self.guidance != "free"

    def _recorded(self, key: Hashable, operands: Sequence[torch.Tensor]) -> Decision | None:
        decision = self.recording.decisions.get(key)
        return decision if decision and _shapes(decision.operands) == _shapes(operands) else None

    def _jump(self, func: Any, site: CallSite, args: list[Any], options: dict[str, Any]) -> Any:
        """An operation such as `floor`, which is tried on both its own and the recorded operand."""
        key, place = self._keys.next(site), DECIDED_BY[site.operation]
        own = args[place]
        if (decision := self._recorded(key, [own])) is None:
            return func(*args, **options)

        def result_at(operand: torch.Tensor) -> torch.Tensor:
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
            copies[place] = operand.to(own.dtype, copy=True)
            return tree_leaves(func(*copies, **options))[0].clone()

        change = sizes(result_at(own) - result_at(decision.operands[0]))
        step = decisions.step_of(site.operation, args, [change])
        if differing := int((change > (step or 0) / 4).sum()):
            is_tie = decisions.is_near_tie(decision, [own], step, self.tolerance)
            if self._note(key, differing, change.numel(), is_tie):
                in_place = any(x is own for x in aten.written_by(func, args, options))
                args[place] = (own if in_place else own.clone()).copy_(decision.operands[0])
        return func(*args, **options)

    def _decide(
        self,
        site: CallSite,
        args: Sequence[Any],
        named: dict[str, Any],
        operands: Sequence[torch.Tensor],
        returned: Any,
    ) -> Any:
        key, own = self._keys.next(site), decisions.discrete_results(returned)
        decision = self._recorded(key, operands)
        if decision is None or len(decision.results) != len(own):
            return returned
        pairs = list(zip(own, decision.results, strict=True))
        differing = sum(_count_differing(*pair) for pair in pairs)
        if not differing:
            return returned
        total = sum(x.numel() for x in decision.results)
        masked = decision.masked[0]
        values = operands[0] if masked is None else _filled(operands[0], masked)
        step = decisions.step_of(site.operation, args, own)
        step = step or decisions.typical_gap(site.operation, named, values)
        is_tie = decisions.is_near_tie(decision, operands, step, self.tolerance)
        if own[0].dtype == torch.bool or site.operation in ("bucketize", "searchsorted"):
            is_tie &= not decisions.are_too_many(differing, total)
        if not self._note(key, differing, total, is_tie):
            return returned
        if isinstance(returned, bool):
            return not returned
        for mine, recorded in pairs:
            (mine if mine.shape == recorded.shape else mine.resize_as_(recorded)).copy_(recorded)
        return returned

    def _number(self, site: CallSite, own: torch.Tensor) -> None:
        recorded = self.recording.numbers.get(key := self._keys.next(site))
        if recorded is not None and (differing := _count_differing(own, recorded)):
            self._note(key, differing, own.numel(), near_tie=False)

    def _masked_sum(self, site: CallSite, own: torch.Tensor) -> None:
        """Float64 keeps the scores under a mask of -1e9, but a row of nothing else is padding."""
        recorded = self.recording.masked_sums.get(key := self._keys.next(site))
        if recorded is not None and recorded.tensor.shape == own.shape:
            both = masks.positions(recorded.tensor, recorded.masks) & masks.anywhere(own)
            if self._note(key, int(both.sum()), own.numel(), near_tie=True):
                own.copy_(torch.where(both, recorded.tensor, own))

    def _draw(
        self, func: Any, site: CallSite, args: Sequence[Any], options: dict[str, Any], returned: Any
    ) -> None:
        written = aten.written_by(func, args, options)
        own = [*written, *aten.made_by(returned, written)]
        draw = self.recording.draws.get(self._keys.next(site))
        if draw is None or _shapes(draw.results) != _shapes(own):
            self.shares_draws = False
            return
        for tensor, value in zip(own, redrawn(draw, func, args, options), strict=True):
            tensor.copy_(value)

    def compare(self, key: Hashable, _: CallSite, tensors: dict[Place, torch.Tensor]) -> None:
        """Compares the tensors that pass between two modules with their shadows."""
        boundary = self.recording.boundaries.get(key)
        if boundary is None or not (self.shares_draws and self._same_shapes):
            return
        for place, shadow in boundary.values.items():
            own = tensors.get(place)
            if own is None or not is_plain(own) or is_float(own) != is_float(shadow.tensor):
                continue
            if own.shape != shadow.tensor.shape:
                self._same_shapes = False  # so nothing later can be compared
                self._mismatch(boundary.site, "shape", 1.0)
                return
            if is_float(own):
                error = error_against(shadow, own, self.tolerance, by_row=True)
            else:
                error = _count_differing(own, shadow.tensor) / max(own.numel(), 1)
            if error > (self.tolerance if is_float(own) else 0):
                self._mismatch(boundary.site, "values" if is_float(own) else "elements", error)
                if self.guidance == "modules":
                    _overwrite(own, shadow.tensor)

    def _mismatch(self, site: CallSite, what: MismatchOf, error: float) -> None:
        """Its likely cause is the call's first decision that differs, or else its first number."""
        own = [
            found
            for found in self.differences
            if found.site.call is site.call and found.near_tie == (self.guidance == "free")
        ]
        cause = min(own, key=lambda x: x.site.operation in NUMBER_OPERATIONS, default=None)
        self.mismatches.append(Mismatch(site, what, error, cause))


def _shapes(tensors: Sequence[torch.Tensor]) -> list[torch.Size]:
    return [x.shape for x in tensors]


def _count_differing(own: torch.Tensor, recorded: torch.Tensor) -> int:
    if own.shape != recorded.shape:
        return max(abs(own.numel() - recorded.numel()), 1)
    return int((own != recorded).sum())


def _filled(values: torch.Tensor, masked: torch.Tensor) -> torch.Tensor:
    """The values, with the mean of the others in place of those that are masked."""
    return torch.where(masked, values[~masked].mean(), values)


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Writes to its memory, which works for an expanded tensor too, and which autograd ignores."""
    memory = flat(tensor)
    offsets = seen_as(tensor, torch.arange(len(memory), device=memory.device))
    memory[offsets] = values.to(tensor.dtype)
