"""Running each ATen operation for real, and again in float64 on its operands' shadows."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_leaves, tree_map

from stablab.tracing.torch import aten
from stablab.tracing.torch.tensors import is_plain
from stablab.tracing.torch.watch import decisions, masks
from stablab.tracing.torch.watch.arguments import Place
from stablab.tracing.torch.watch.attribution import Attribution
from stablab.tracing.torch.watch.decisions import DECIDED_BY, Decision
from stablab.tracing.torch.watch.ledger import Ledger
from stablab.tracing.torch.watch.recording import (
    NUMBER_OPERATIONS,
    SUMS,
    Boundary,
    Keys,
    MaskedValues,
    RandomDraw,
    RunRecord,
    draw_of,
    is_random,
    redrawn,
)
from stablab.tracing.torch.watch.records import CallSite, Event
from stablab.tracing.torch.watch.shadows import (
    FORMAT_OF,
    WHOLE,
    Lanes,
    Shadow,
    flat,
    is_float,
    largest,
    seen_as,
)

_LARGE_WEIGHT = 2**18  # elements: its gradient gets no shadow while it is finite, to save memory


class Observer(aten.AtenMode):
    def __init__(self, attribution: Attribution, ledger: Ledger, lanes: Lanes) -> None:
        super().__init__()
        self.attribution, self.ledger, self.lanes = attribution, ledger, lanes
        self.unchecked: set[str] = set()
        self._shadows: WeakKeyDictionary[Any, Shadow] = WeakKeyDictionary()
        self._unmet: set[Shadow] = set()  # given to the model, and not yet used by it
        self._large_shapes: set[tuple[int, ...]] = set()
        self.recording = RunRecord()
        self._keys = Keys()

    def give(self, tensor: torch.Tensor, original: torch.Tensor, weights: bool) -> None:
        """`tensor` is `original`, cast."""
        if not is_float(tensor):
            return
        from_data = not weights or isinstance(tensor, torch.nn.Parameter)
        tensor, original = tensor.detach(), original.detach().to(tensor.device)
        memory = flat(original)
        same_layout = original.stride() == tensor.stride() and len(memory) == len(flat(tensor))
        if not (same_layout and original.storage_offset() == tensor.storage_offset()):
            memory = flat(tensor).to(torch.float64, copy=True)
            seen_as(tensor, memory).copy_(original)
        shadow = Shadow(tensor.dtype, [memory], weights=weights, from_data=from_data)
        shadow.masks = masks.constant_of(original, given=True)
        self._shadows[tensor.untyped_storage()] = shadow
        self._unmet.add(shadow)
        if weights and tensor.numel() >= _LARGE_WEIGHT:
            self._large_shapes |= {tuple(tensor.shape), tuple(tensor.shape)[::-1]}

    def take(self, tensor: torch.Tensor) -> MaskedValues:
        """Measures an output of the model, and returns its shadow."""
        if tensor.untyped_storage() not in self._shadows and tensor.isnan().any():
            site = self.attribution.site("code outside PyTorch")
            self._record(tensor, [tensor] * self.lanes.count, site, [], [])
        shadow = self._shadow(tensor)
        self.ledger.hand_over(tensor, shadow, None)
        return _whole(tensor, shadow)

    def record_boundary(
        self, key: Hashable, site: CallSite, tensors: dict[Place, torch.Tensor]
    ) -> None:
        """Keeps the tensors that `site.call` may have made. Others were kept as they reached it."""
        values = {}
        for place, tensor in tensors.items():
            if not is_float(tensor):
                if is_plain(tensor):
                    values[place] = MaskedValues(tensor.clone())
                continue
            shadow = self._shadows.get(tensor.untyped_storage())
            if shadow is None or shadow.dtype != tensor.dtype or not shadow.lanes:
                values[place] = _whole(
                    tensor, Shadow(tensor.dtype, [], masks=masks.constant_of(tensor, given=True))
                )
            elif shadow.belongs_to(site.call):
                values[place] = _whole(tensor, shadow)
        self.recording.boundaries[key] = Boundary(site, values)

    def give_gradient(self, tensor: torch.Tensor) -> None:
        self._shadow(tensor).gradient = True

    def take_gradient(self, tensor: torch.Tensor) -> None:
        self.ledger.hand_over(tensor, self._shadow(tensor), None)

    def _shadow(self, tensor: torch.Tensor) -> Shadow:
        """A NaN that no watched operation made counts as born in the first one to pass it on."""
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is None or shadow.dtype != tensor.dtype:
            shadow = self._shadows[tensor.untyped_storage()] = Shadow(tensor.dtype, [])
            shadow.masks = masks.constant_of(tensor, given=True)
        return shadow

    def _meet(self, tensor: torch.Tensor, shadow: Shadow, site: CallSite) -> None:
        """What the cast did to a weight or an input counts against the first module to use it."""
        self._unmet.remove(shadow)
        real, original = flat(tensor), shadow.lanes[0]
        cast, name = replace(site, operation="cast"), FORMAT_OF[tensor.dtype].name
        if shadow.masks or (size := largest(real)) == largest(original) == 0:
            return
        if size == 0 and shadow.weights:
            shadow.causes["constant"] = Event("constant", cast, name, largest(original))
        shadow.nonfinite = not math.isfinite(size)
        if shadow.nonfinite and math.isfinite(size := largest(original)):
            event = Event("overflow", cast, name, size, int(real.isinf().sum()))
            shadow.causes["overflow"], shadow.weights = event, True
            self.ledger.activity(site.call).births.append(event)
            self.ledger.peak(cast, shadow, size)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        opaque = aten.is_higher_order(func)
        site = self.attribution.site(func.name() if opaque else aten.name_of(func))
        if site.operation in NUMBER_OPERATIONS and is_float(args[0]):
            self.recording.numbers[self._key(site)] = args[0].clone()
        if not opaque and aten.is_view(func):
            return func(*args, **kwargs)
        if site.operation in aten.UNINITIALISED:  # whatever the memory held is no finding
            made = func(*args, **kwargs)
            return made.zero_() if is_float(made) else made
        given = tree_leaves((args, kwargs))
        operands = [(x, self._shadow(x)) for x in given if is_float(x)]
        for tensor, shadow in operands:
            if shadow in self._unmet:
                self._meet(tensor, shadow, site)
            if not shadow.belongs_to(site.call):
                self.ledger.hand_over(tensor, shadow, site.call)
        if opaque:
            self.unchecked.add(site.operation)
        written = [] if opaque else aten.written_by(func, args, kwargs)
        random = not opaque and is_random(func, args, kwargs)

        def shadowed() -> list[list[torch.Tensor]] | None:
            if opaque or random:
                return None
            return self._in_float64(func, site, args, kwargs, written)

        early = shadowed() if any(map(is_float, written)) else None  # before they are overwritten
        deciding = [] if opaque else decisions.deciding_operands(site.operation, args, kwargs)
        if deciding and site.operation in DECIDED_BY:
            self._record_decision(site, deciding, [])
        returned = func(*args, **kwargs)
        results = [*written, *aten.made_by(returned, written)]
        draw = None
        if random:
            draw = self.recording.draws[self._key(site)] = draw_of(func, args, kwargs, results)
        elif deciding and (discrete := decisions.discrete_results(returned)):
            self._record_decision(site, deciding, discrete)
        if not any(map(is_float, results)) or self._passes_weights(site, operands, results):
            return returned
        if not written and self._is_large_gradient(site, results):
            return returned
        if draw is not None and draw.arguments:
            lanes: list[list[torch.Tensor]] | None = self._redrawn(draw, func, site, (args, kwargs))
        else:
            lanes = early if written else shadowed()
        scalars = [x for x in given if isinstance(x, int | float)]
        for place, tensor in enumerate(results):
            if is_float(tensor):
                values = [lane[place] for lane in lanes or ()]
                if not values or values[0].shape != tensor.shape:  # random, or not to be had
                    values = [tensor] * self.lanes.count
                self._record(tensor, values, site, [s for _, s in operands], scalars)
                self._shadow(tensor).from_data |= random
        if site.operation in SUMS:
            self._record_sum(site, results[0])
        return returned

    def _redrawn(
        self,
        draw: RandomDraw,
        func: Any,
        site: CallSite,
        given: tuple[Sequence[Any], dict[str, Any]],
    ) -> list[list[torch.Tensor]]:
        """The results of a random operation in each lane."""

        def in_lane(lane: int, x: Any) -> Any:
            return self.lanes.read(x, self._shadow(x), site.call)[lane] if is_float(x) else x

        operands = (tree_map(partial(in_lane, lane), given) for lane in range(self.lanes.count))
        return [redrawn(draw, func, *own) for own in operands]

    def _key(self, site: CallSite) -> Hashable:
        self.recording.sites[key := self._keys.next(site)] = site
        return key

    def _record_decision(
        self, site: CallSite, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> None:
        shadows = [self._shadow(x) for x in operands]
        self.recording.decisions[self._key(site)] = Decision(
            [x.clone() for x in operands],
            [
                masks.positions(x, s.masks) if s.masks else None
                for x, s in zip(operands, shadows, strict=True)
            ],
            [x.clone() for x in results],
            any(shadow.from_data for shadow in shadows),
        )

    def _record_sum(self, site: CallSite, tensor: torch.Tensor) -> None:
        key, constants = self._key(site), self._shadow(tensor).masks
        if constants and masks.positions(tensor, constants).all(-1).any():
            self.recording.masked_sums[key] = MaskedValues(tensor.clone(), constants)

    def _passes_weights(
        self,
        site: CallSite,
        operands: Sequence[tuple[torch.Tensor, Shadow]],
        results: Sequence[torch.Tensor],
    ) -> bool:
        """Autocast copies every weight. The copy can share the original, if it fits."""
        if site.operation != "_to_copy" or len(operands) != 1:
            return False
        (source, shadow), copy = operands[0], results[0]
        if not shadow.weights or copy.numel() < _LARGE_WEIGHT or copy.device != source.device:
            return False
        same_layout = copy.stride() == source.stride() and copy.numel() == len(shadow.lanes[0])
        if same_layout := same_layout and math.isfinite(largest(copy)):
            self._shadows[copy.untyped_storage()] = replace(shadow, dtype=copy.dtype)
        return same_layout

    def _is_large_gradient(self, site: CallSite, results: Sequence[torch.Tensor]) -> bool:
        tensor = results[0]
        if not site.backward or len(results) > 1 or tuple(tensor.shape) not in self._large_shapes:
            return False
        if not math.isfinite(size := largest(tensor)):
            return False
        shadow = Shadow(tensor.dtype, [], site, gradient=True)
        self._shadows[tensor.untyped_storage()] = shadow
        self.ledger.peak(site, shadow, size)
        return True

    def _in_float64(
        self,
        func: Any,
        site: CallSite,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: Sequence[torch.Tensor],
    ) -> list[list[torch.Tensor]] | None:
        """The operation's results in each lane."""
        floats = {id(x): x for x in tree_leaves((args, kwargs)) if is_float(x)}
        lanes = {k: self.lanes.read(x, self._shadow(x), site.call) for k, x in floats.items()}
        for tensor in written:
            own = lanes.get(id(tensor), [tensor] * self.lanes.count)
            lanes[id(tensor)] = [lane.clone() for lane in own]
        found = []
        for lane in range(self.lanes.count):

            def widened(value: Any, lane: int = lane) -> Any:
                if isinstance(value, torch.Tensor) and id(value) in lanes:
                    return lanes[id(value)][lane]
                if isinstance(value, torch.Tensor) and value.dtype in FORMAT_OF:
                    return value.double()
                is_format = isinstance(value, torch.dtype) and value in FORMAT_OF
                return torch.float64 if is_format else value

            wide, options = tree_map(widened, (list(args), kwargs))
            # Shadows follow the real side of a jump, as they do for comparisons and indices.
            place = DECIDED_BY.get(site.operation)
            if place is not None and is_float(args[place]):
                in_place = any(x is args[place] for x in written)
                wide[place] = wide[place].copy_(args[place]) if in_place else args[place].double()
            if site.operation in ("_softmax", "_log_softmax"):
                wide[2] = False  # half_to_float
            try:
                returned = func(*wide, **options)
            except (RuntimeError, TypeError):
                self.unchecked.add(site.operation)
                return None
            updated = [widened(x) for x in written]
            found.append([*updated, *aten.made_by(returned, updated)])
        return found

    def _record(
        self,
        tensor: torch.Tensor,
        values: list[torch.Tensor],
        site: CallSite,
        operands: Sequence[Shadow],
        scalars: Sequence[float],
    ) -> None:
        old = self._shadows.get(tensor.untyped_storage())
        shadow = Shadow(tensor.dtype, self.lanes.write(tensor, old, site.call, values), site)
        passed_on = [constant for operand in operands for constant in operand.masks]
        shadow.masks = list({*passed_on, *masks.filled_by(site.operation, scalars)})
        shadow.gradient = any(operand.gradient for operand in operands)
        shadow.nonfinite = any(operand.nonfinite for operand in operands)
        takes_shape_only = site.operation.startswith("new_") or site.operation.endswith("_like")
        shadow.from_data = not takes_shape_only and any(x.from_data for x in operands)
        for operand in operands:
            if operand.weights or operand.belongs_to(site.call):
                for mishap, event in operand.causes.items():
                    if event.site.step <= shadow.causes.get(mishap, event).site.step:
                        shadow.causes[mishap] = event
        self.ledger.made(tensor, [seen_as(tensor, x) for x in shadow.lanes], shadow, site, scalars)
        if old is not None and tensor.numel() < len(shadow.lanes[0]):  # the rest is as it was
            shadow.nonfinite |= old.nonfinite
            shadow.from_data |= old.from_data
            shadow.masks = list({*shadow.masks, *old.masks})
        self._shadows[tensor.untyped_storage()] = shadow


def _whole(tensor: torch.Tensor, shadow: Shadow) -> MaskedValues:
    """A copy of the tensor's WHOLE lane."""
    whole = seen_as(tensor, shadow.lanes[WHOLE]) if shadow.lanes else tensor
    return MaskedValues(whole.to(torch.float64, copy=True), shadow.masks)
