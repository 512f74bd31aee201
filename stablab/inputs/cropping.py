"""Cutting a recorded call's arrays down to smaller shapes, in step with each other."""

from collections.abc import Mapping

import numpy as np

from stablab.formats import Array
from stablab.inputs.families import Domain


def crop(
    rng: np.random.Generator, arrays: Mapping[str, Array], domains: Mapping[str, Domain], turn: int
) -> dict[str, Array]:
    """One random part of a call. Axes of one size keep the same places, so rows stay matched.

    Successive turns keep the largest element of each array in turn, then the first elements.
    """
    sizes = [np.nan_to_num(np.abs(x), posinf=0) for x in arrays.values()]
    if all(domain.shape == (1,) for domain in domains.values()):
        return _one_element(rng, arrays, sizes, turn)
    lead = sizes[turn % len(sizes)]
    peak = np.unravel_index(lead.argmax() * (turn != len(sizes)), lead.shape)
    kept = dict(zip(lead.shape, peak, strict=True))
    places: dict[tuple[int, int], Array] = {}

    def chosen(old: int, new: int) -> Array:
        if (old, new) not in places:
            order = rng.permutation(old)
            order = np.concatenate([order[order == kept.get(old)], order[order != kept.get(old)]])
            places[old, new] = np.sort(np.resize(order, new))
        return places[old, new]

    cropped = {}
    for name, x in arrays.items():
        domain = domains[name]
        if x.ndim == len(domain.shape):
            part = x[np.ix_(*map(chosen, x.shape, domain.shape))]
        else:
            part = np.resize(x, domain.shape)
        if domain.kind == "label":  # its classes may have been cut too
            part = np.where(part == domain.ignored, part, part % (int(domain.high) + 1))
        if domain.kind == "mask" and not constant_rows(x).any():
            part = partly_masked(part)
        cropped[name] = part
    return cropped


def _one_element(
    rng: np.random.Generator, arrays: Mapping[str, Array], sizes: list[Array], turn: int
) -> dict[str, Array]:
    """The numbers at one place of an elementwise call."""
    try:
        shape = np.broadcast_shapes(*(x.shape for x in sizes))
    except ValueError:  # it is elementwise only where the shapes agree
        return {name: rng.choice(x.ravel(), 1) for name, x in arrays.items()}
    if turn < 2 * len(sizes):
        lead = np.broadcast_to(sizes[turn // 2], shape)
        place = int(lead.argmin() if turn % 2 else lead.argmax())
    else:
        place = int(rng.integers(np.prod(shape, dtype=int)))
    return {name: np.broadcast_to(x, shape).flat[place : place + 1] for name, x in arrays.items()}


def constant_rows(mask: Array) -> Array:
    """Whether each row of a mask is all off or all on. Either may be the one that masks it all."""
    rows = np.atleast_1d(mask)
    return (rows == rows[..., :1]).all(axis=-1) & (rows.shape[-1] > 1)


def partly_masked(mask: Array) -> Array:
    """The mask with the last element of each constant row switched."""
    rows = np.array(mask, ndmin=1)
    rows[..., -1] = np.where(constant_rows(rows), 1 - rows[..., -1], rows[..., -1])
    return rows.reshape(np.shape(mask))
