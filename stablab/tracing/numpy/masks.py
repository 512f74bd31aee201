"""Work on `x[mask]` without asking for the mask, by doing it on the whole array."""

from typing import Any

import numpy as np

from stablab.tracing.numpy.dispatch import Function
from stablab.tracing.numpy.recording import recording
from stablab.tracing.numpy.values import Selection, Traced, has_tracers, lift, snapshot, wrap

_SAFE = 1  # stands where the mask is false; `where` keeps what becomes of it out of gradients


def aligned(mask: Any, x: Traced) -> Any:
    """The mask as it is now, shaped to broadcast along the leading axes of `x`."""
    return np.reshape(snapshot(mask), mask.node.shape + (1,) * (x.node.ndim - mask.node.ndim))


def _guarded(mask: Any, x: Any) -> Any:
    return np.where(mask, x, x.kind.type(_SAFE))


def _lazy(full: Traced, mask: Traced, rank: int) -> Traced:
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
    if isinstance(x, Traced):
        return not x.selection and not x.node.ndim
    return not isinstance(x, list | tuple | np.ndarray) or getattr(x, "ndim", 1) == 0


def on_selections(handler: Function) -> Function:
    """Let an elementwise handler keep selections lazy, if they all have the same mask."""

    def lazily(function: Function, /, *operands: Any, **options: Any) -> Any:
        first = next(filter(None, map(selection_of, operands)), None)
        if not first or has_tracers(options) or not all(map(is_scalar, options.values())):
            return handler(function, *operands, **options)
        for x in operands:
            other = selection_of(x)
            if not (agree(other, first.mask, first.rank) if other else is_scalar(x)):
                return handler(function, *operands, **options)

        def whole(x: Any) -> Any:
            if chosen := selection_of(x):
                return chosen.full
            if not (isinstance(x, Traced) and x.node.is_float and x.varies):
                return x
            # Spread out, so that the unselected places add nothing to the scalar's gradient.
            if type(x.value) is float and first.full.node.is_float:
                x = wrap(lift(x, first.full.kind), first.full.kind.type(x.value))
            return _guarded(first.mask, x)

        full = handler(function, *map(whole, operands), **options)
        if isinstance(full, tuple):
            return tuple(_lazy(part, first.mask, first.rank) for part in full)
        return _lazy(full, first.mask, first.rank)

    return lazily
