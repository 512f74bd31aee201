"""Running each ATen operation for real, and again in float64 on its operands' shadows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_leaves, tree_map

from stablab.tracing.torch import aten
from stablab.tracing.torch.watch import masks
from stablab.tracing.torch.watch.attribution import Attribution
from stablab.tracing.torch.watch.ledger import Ledger
from stablab.tracing.torch.watch.records import Event, Site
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

# The operand that picks a side of a jump. Shadows follow the real choice, as they do for
# comparisons and indices, or a value that rounds across a kink would look like an error.
_DECIDED_BY = {
    **dict.fromkeys(["ceil", "floor", "frac", "round", "sgn", "sign", "trunc"], 0),
    **dict.fromkeys(["floor_divide", "fmod", "heaviside", "remainder"], 0),
    **dict.fromkeys(["hardshrink", "threshold"], 0),
    **dict.fromkeys(["hardshrink_backward", "hardsigmoid_backward", "hardswish_backward"], 1),
    **dict.fromkeys(["hardtanh_backward", "leaky_relu_backward", "softshrink_backward"], 1),
    **dict.fromkeys(["_prelu_kernel_backward", "elu_backward", "threshold_backward"], 1),
}
_LARGE_WEIGHT = 2**18  # elements: its gradient gets no shadow while it is finite, to save memory


def _is_random(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if any(argument.name == "dropout_p" for argument in func._schema.arguments):  # attention
        return bool(aten.by_name(func, args, kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in func.tags


class Observer(aten.AtenMode):
    def __init__(self, attribution: Attribution, ledger: Ledger, lanes: Lanes) -> None:
        super().__init__()
        self.attribution, self.ledger, self.lanes = attribution, ledger, lanes
        self.unchecked: set[str] = set()
        self._shadows: WeakKeyDictionary[Any, Shadow] = WeakKeyDictionary()
        self._unmet: set[Shadow] = set()  # given to the model, and not yet used by it
        self._large_shapes: set[tuple[int, ...]] = set()

    def give(self, tensor: torch.Tensor, original: torch.Tensor, weights: bool) -> None:
        """`tensor` is `original`, cast."""
        if not is_float(tensor):
            return
        tensor, original = tensor.detach(), original.detach().to(tensor.device)
        memory = flat(original)
        same_layout = original.stride() == tensor.stride() and len(memory) == len(flat(tensor))
        if not (same_layout and original.storage_offset() == tensor.storage_offset()):
            memory = flat(tensor).to(torch.float64, copy=True)
            seen_as(tensor, memory).copy_(original)
        shadow = Shadow(tensor.dtype, [memory], weights=weights)
        shadow.masks = masks.constant_of(original, given=True)
        self._shadows[tensor.untyped_storage()] = shadow
        self._unmet.add(shadow)
        if weights and tensor.numel() >= _LARGE_WEIGHT:
            self._large_shapes |= {tuple(tensor.shape), tuple(tensor.shape)[::-1]}

    def take(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Ends a tensor's journey. Returns it in float64, and where it is a mask."""
        if tensor.untyped_storage() not in self._shadows and tensor.isnan().any():
            site = self.attribution.site("code outside PyTorch")
            self._record(tensor, [tensor] * self.lanes.count, site, [], [])
        shadow = self._shadow(tensor)
        self.ledger.hand_over(tensor, shadow, None)
        whole = seen_as(tensor, shadow.lanes[WHOLE]) if shadow.lanes else tensor
        return whole, masks.positions(whole, shadow.masks)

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

    def _meet(self, tensor: torch.Tensor, shadow: Shadow, site: Site) -> None:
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

        def shadowed() -> list[list[torch.Tensor]] | None:
            if opaque or _is_random(func, args, kwargs):
                return None
            return self._in_float64(func, site, args, kwargs, written)

        early = shadowed() if any(map(is_float, written)) else None  # before they are overwritten
        returned = func(*args, **kwargs)
        results = [*written, *aten.made_by(returned, written)]
        if not any(map(is_float, results)) or self._passes_weights(site, operands, results):
            return returned
        if not written and self._is_large_gradient(site, results):
            return returned
        lanes = early if written else shadowed()
        scalars = [x for x in given if isinstance(x, int | float)]
        for place, tensor in enumerate(results):
            if is_float(tensor):
                values = [lane[place] for lane in lanes or ()]
                if not values or values[0].shape != tensor.shape:  # random, or not to be had
                    values = [tensor] * self.lanes.count
                self._record(tensor, values, site, [s for _, s in operands], scalars)
        return returned

    def _passes_weights(
        self,
        site: Site,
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

    def _is_large_gradient(self, site: Site, results: Sequence[torch.Tensor]) -> bool:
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
        site: Site,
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
            place = _DECIDED_BY.get(site.operation)
            if place is not None and not written and is_float(args[place]):
                wide[place] = args[place].double()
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
        site: Site,
        operands: Sequence[Shadow],
        scalars: Sequence[float],
    ) -> None:
        old = self._shadows.get(tensor.untyped_storage())
        shadow = Shadow(tensor.dtype, self.lanes.write(tensor, old, site.call, values), site)
        passed_on = [constant for operand in operands for constant in operand.masks]
        shadow.masks = list({*passed_on, *masks.filled_by(site.operation, scalars)})
        shadow.gradient = any(operand.gradient for operand in operands)
        shadow.nonfinite = any(operand.nonfinite for operand in operands)
        for operand in operands:
            if operand.weights or operand.belongs_to(site.call):
                for mishap, event in operand.causes.items():
                    if event.site.step <= shadow.causes.get(mishap, event).site.step:
                        shadow.causes[mishap] = event
        self.ledger.made(tensor, [seen_as(tensor, x) for x in shadow.lanes], shadow, site, scalars)
        if old is not None and tensor.numel() < len(shadow.lanes[0]):  # the rest is as it was
            shadow.nonfinite |= old.nonfinite
            shadow.masks = list({*shadow.masks, *old.masks})
        self._shadows[tensor.untyped_storage()] = shadow
