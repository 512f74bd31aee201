"""Work on `x[mask]` without asking for the mask, by doing it on the whole array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stablab.formats import format_of
from stablab.tracing.numpy.dispatch import Function
from stablab.tracing.numpy.recording import recording
from stablab.tracing.numpy.values import (
    Selection,
    Traced,
    TracedComplex,
    has_tracers,
    lift,
    pack,
    snapshot,
    wrap,
)

_SAFE = 1  # stands where the mask is false; `where` keeps what becomes of it out of gradients


def aligned(mask: Any, x: Traced) -> Any:
    """The mask as it is now, shaped to broadcast along the leading axes of `x`."""
    return np.reshape(snapshot(mask), mask.node.shape + (1,) * (x.node.ndim - mask.node.ndim))


def _guarded(mask: Any, x: Any) -> Any:
    return np.where(mask, x, x.kind.type(_SAFE))


def _lazy(full: Traced, mask: Traced, rank: int) -> Traced:
    if isinstance(full, TracedComplex):
        return type(full)(*(_lazy(part, mask, rank) for part in full.parts))
    return Traced.concrete_type(full.node, full.value, Selection(full, mask, rank))


def select(x: Traced, mask: Traced) -> Traced:
    wide = aligned(mask, x)
    return _lazy(_guarded(wide, x), wide, mask.node.ndim)


def agree(chosen: Selection, mask: Traced, rank: int) -> bool:
    formula = recording().questions.formula
    return chosen.rank == rank and formula(chosen.mask.node) == formula(mask.node)


def selection_of(x: Any) -> Selection | None:
    return x.selection if isinstance(x, Traced) else None


def is_scalar(x: Any) -> bool:
    """Whether it goes with a selection of any length, as a vector of one element does too."""
    if isinstance(x, Traced):
        return not x.selection and np.shape(x.value) in ((), (1,))
    return not isinstance(x, list | tuple | np.ndarray) or getattr(x, "shape", None) in ((), (1,))


def shared(operands: Sequence[Any]) -> Selection | None:
    """The first operand that is a selection, if all others have its mask or are scalars."""
    first = next(filter(None, map(selection_of, operands)), None)
    if first is None:
        return None
    for x in operands:
        other = selection_of(x)
        if not (agree(other, first.mask, first.rank) if other else is_scalar(x)):
            return None
    return first


def within(x: Any, key: Any) -> Any:
    """For `x[key]`, where both are selections by one mask: the mask that takes it in one step."""
    outer, inner = selection_of(x), selection_of(key)
    if not (outer and inner and key.kind.kind == "b" and key.ndim == 1):
        return None
    own: Any = np.reshape(outer.mask, outer.mask.node.shape[: outer.rank])  # type: ignore[call-overload]
    full: Any = inner.full
    return np.where(own, full, False) if agree(inner, own, outer.rank) else None


def count(chosen: Selection) -> Any:
    """The number of elements that are selected, as a traced Python integer."""
    mask: Any = chosen.mask
    return np.broadcast_to(mask, chosen.full.value.shape).sum().item()


def broadcast_selections(arrays: Sequence[Any]) -> tuple[Traced, ...] | None:
    if not (first := shared(arrays)):
        return None
    shape = first.full.node.shape
    if any(own.full.node.shape != shape for own in filter(None, map(selection_of, arrays))):
        return None
    return tuple(
        x
        if selection_of(x)
        else _lazy(_guarded(first.mask, np.broadcast_to(pack(x), shape)), first.mask, first.rank)
        for x in arrays
    )


def on_selections(handler: Function) -> Function:
    """Let an elementwise handler keep selections lazy, if they all have the same mask."""

    def lazily(function: Function, /, *operands: Any, **options: Any) -> Any:
        first = shared(operands)
        if not first or has_tracers(options) or not all(map(is_scalar, options.values())):
            return handler(function, *operands, **options)

        def whole(x: Any) -> Any:
            if chosen := selection_of(x):
                return chosen.full
            if not (isinstance(x, Traced) and x.kind.kind not in "biu" and x.varies):
                return x
            # Spread out, so that the unselected places add nothing to the scalar's gradient.
            if type(x.value) is float and format_of(first.full.kind):
                x = wrap(lift(x, first.full.kind), first.full.kind.type(x.value))
            return _guarded(first.mask, x)

        wholes = [*map(whole, operands)]
        full = handler(function, *wholes, **options)
        if full is wholes[0] and selection_of(operands[0]):  # as np.asarray gives
            return operands[0]
        if isinstance(full, tuple):
            return tuple(_lazy(part, first.mask, first.rank) for part in full)
        return _lazy(full, first.mask, first.rank)

    return lazily
