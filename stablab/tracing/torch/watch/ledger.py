"""Measuring results against their shadows: as they are made, and as they leave their module."""

import math
from collections.abc import Sequence

import torch

from stablab.formats import Format
from stablab.tracing.torch.watch import masks
from stablab.tracing.torch.watch.records import Activity, Call, CallSite, Event, Handover, Mishap
from stablab.tracing.torch.watch.shadows import (
    FORMAT_OF,
    LOCAL,
    WHOLE,
    Shadow,
    flat,
    is_near_zero,
    largest,
    row_errors,
    seen_as,
    sizes,
)

_DRIFT = 10  # times eps: the first operation past it is named if the module's result is wrong
_NUDGES_ALLOWED = 3
NUDGE = 8  # times eps: how far inputs are moved to see what their rounding explains


class Ledger:
    def __init__(self, fmt: Format, kinds: dict[str, str], tolerance: float) -> None:
        self.format, self.kinds, self.tolerance = fmt, kinds, tolerance
        self.activities: dict[str, Activity] = {}
        self.repaired = False

    def activity(self, call: Call) -> Activity:
        if call.module not in self.activities:
            self.activities[call.module] = Activity(call.module, self.kinds[call.module])
        return self.activities[call.module]

    def peak(self, site: CallSite, shadow: Shadow, size: float) -> None:
        peaks, key = self.activity(site.call).peaks, (shadow.gradient, FORMAT_OF[shadow.dtype].name)
        if key not in peaks or size > peaks[key][0]:
            peaks[key] = size, site

    def made(
        self,
        tensor: torch.Tensor,
        lanes: Sequence[torch.Tensor],
        shadow: Shadow,
        site: CallSite,
        scalars: Sequence[float],
    ) -> None:
        """`shadow` comes with what its operands passed on, and leaves with what holds of it."""
        fmt, whole, local = FORMAT_OF[tensor.dtype], lanes[WHOLE], lanes[LOCAL]
        shadow.masks = shadow.masks or ([] if site.backward else masks.constant_of(whole))
        masked = masks.positions(whole, shadow.masks) if shadow.masks else None
        if masked is None or not masked.any():
            shadow.masks, masked = [], None
        else:  # a mask is meant to absorb what is added to it
            for lane in lanes:
                lane.copy_(torch.where(masked & tensor.isfinite(), tensor, lane))
        true = sizes(whole, masked)
        self.peak(site, shadow, float(true.max()))
        if fmt is self.format:
            exponents = torch.frexp(true[true > 0]).exponent
            counts = torch.bincount(exponents.flatten() + 1100)
            present = counts.nonzero().flatten()
            self.activity(site.call).exponents[shadow.gradient].update(
                dict(zip((present - 1100).tolist(), counts[present].tolist(), strict=True))
            )

        def note(mishap: Mishap, size: float) -> None:
            shadow.causes.setdefault(mishap, Event(mishap, site, fmt.name, size))

        self._births(tensor, local, masked, shadow, site)
        if fmt.precision > self.format.precision:
            return
        tiny = fmt.smallest_subnormal / 2
        if lost := float(sizes(local, tensor != 0).max()):
            if vanished := [x for x in scalars if 0 < abs(x) <= tiny]:
                note("constant", vanished[0])
            elif lost <= tiny:
                note("underflow", lost)
        if "rounding" not in shadow.causes:
            error = float(row_errors(tensor, local, masked, tiny).max())
            if error > _DRIFT * fmt.eps:
                note("rounding", error)

    def _births(
        self,
        tensor: torch.Tensor,
        local: torch.Tensor,
        masked: torch.Tensor | None,
        shadow: Shadow,
        site: CallSite,
    ) -> None:
        inherited, shadow.nonfinite = shadow.nonfinite, False
        if math.isfinite(largest(tensor)):
            return
        bad = ~tensor.isfinite() if masked is None else tensor.isnan() | (tensor.isinf() & ~masked)
        shadow.nonfinite = bool(bad.any())
        if inherited or not shadow.nonfinite:
            return
        fmt, size = FORMAT_OF[tensor.dtype], float(sizes(local[bad]).max())
        # Near the limit, the operands' own rounding may tip a result over.
        mishap: Mishap = "overflow" if size > fmt.max / 2 else "invalid"
        inherent = not local[bad].isfinite().any()
        event = Event(mishap, site, fmt.name, size, int(bad.sum()), inherent)
        self.activity(site.call).births.append(event)
        self.peak(site, shadow, size)
        shadow.causes.setdefault(mishap, event)

    def hand_over(self, tensor: torch.Tensor, shadow: Shadow, receiver: Call | None) -> None:
        """Measures the tensor. A bad one is then repaired, so later modules are judged fairly."""
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        site = shadow.site
        if site is None and shadow.gradient and receiver is not None:  # the loss's own, of a sum
            receiver.gradient_in = max(receiver.gradient_in, largest(tensor))
        if site is None or shadow.weights or not shadow.lanes:
            return
        lanes = [seen_as(tensor, lane) for lane in shadow.lanes]
        masked = masks.positions(lanes[WHOLE], shadow.masks) if shadow.masks else None
        size = float(sizes(lanes[LOCAL], masked).max())
        if site.backward and receiver is not None:
            receiver.gradient_in = max(receiver.gradient_in, size)
        if view in shadow.handed_over:
            return
        shadow.handed_over.add(view)
        fmt = FORMAT_OF[tensor.dtype]
        bad = tensor.isnan() | (tensor.isinf() if masked is None else tensor.isinf() & ~masked)
        born = "overflow" in shadow.causes or "invalid" in shadow.causes  # or else it was given
        nonfinite = born and bool(bad.any())
        # A gradient may be zero by symmetry, or where a unit saturates: its own size is no scale.
        scale = max(size, site.call.gradient_in) if site.backward else min(size, 1.0)
        allowed = self.format.smallest_subnormal
        errors = row_errors(tensor, lanes[LOCAL], masked, allowed, scale)
        explained = torch.zeros_like(errors)
        for nudged in lanes[LOCAL + 1 :]:
            change = row_errors(nudged, lanes[LOCAL], masked, 0, scale)
            explained = torch.maximum(explained, _NUDGES_ALLOWED * change)
        beyond_one_eps = float((errors - explained / NUDGE).max())
        if beyond_one_eps > 0 and is_near_zero(tensor, lanes[LOCAL], masked, self.tolerance):
            beyond_one_eps = 0.0
        error = weighty = float(errors.max())
        if not site.backward:
            error = float(row_errors(tensor, lanes[LOCAL], masked, allowed).max())
        self.activity(site.call).handovers.append(
            Handover(
                site,
                receiver.module if receiver else None,
                fmt.name,
                nonfinite,
                size,
                error,
                weighty,
                max(float((errors - explained).max()), 0.0),
                max(beyond_one_eps, 0.0),
                self._accumulated(tensor, lanes[WHOLE], masked, site),
                dict(shadow.causes),
            )
        )
        if nonfinite or weighty > self.tolerance:
            self._repair(tensor, shadow)

    def _accumulated(
        self, tensor: torch.Tensor, whole: torch.Tensor, masked: torch.Tensor | None, site: CallSite
    ) -> float:
        scale = max(float(sizes(whole, masked).max()), site.call.gradient_in * site.backward)
        error = float(
            row_errors(tensor, whole, masked, self.format.smallest_subnormal, scale).max()
        )
        is_large = error > self.tolerance
        return 0.0 if is_large and is_near_zero(tensor, whole, masked, self.tolerance) else error

    def _repair(self, tensor: torch.Tensor, shadow: Shadow) -> None:
        self.repaired, shadow.nonfinite = True, False
        whole, local, limit = shadow.lanes[WHOLE], shadow.lanes[LOCAL], FORMAT_OF[tensor.dtype].max
        kept = masks.positions(whole, shadow.masks)
        whole.copy_(torch.where(kept, whole, whole.nan_to_num(0.0, 0.0, 0.0)))
        repaired = local.nan_to_num(0.0, 0.0, 0.0)
        if (size := float(sizes(repaired, kept).max())) > limit:
            repaired = (
                repaired / size
            )  # at the limit, it would only overflow again in the next module
        flat(tensor).copy_(torch.where(kept, flat(tensor), repaired))
