"""The sources of realistic inputs. Baselines repeat them, so they never change."""

import math
from dataclasses import replace

import numpy as np

from stablab.evaluation.reach import made_plausible
from stablab.evaluation.space import InputSpace
from stablab.formats import Array
from stablab.inputs import families, matrices
from stablab.inputs.cropping import crop, partly_masked
from stablab.inputs.families import Domain
from stablab.inputs.kinds import KINDS

LARGER, SMALLER = 16, 1000  # how far a real run drifts from what was recorded
# Scales and offsets: for exp and squares to overflow, sums to cancel, and squares to underflow.
_SHIFTS = np.array([(64, 0), (1, 100), (1e-4, 0), (8, 0), (0, 0), (2000, 0), (1, -100), (0, 1)])


def typical(space: InputSpace, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """Parts of the recorded calls; and ordinary draws for what was not recorded."""
    batch = {name: _ordinary(space, rng, domain, count) for name, domain in space.domains.items()}
    samples, study = space.samples, space.problem.study
    names = [k for k in space.drawn if samples and k in samples[0].arrays and k not in study.range]
    for point in range(count if names else 0):
        turn, place = divmod(point, len(samples))
        arrays = {name: samples[place].arrays[name] for name in names}
        for name, x in crop(rng, arrays, {k: space.domains[k] for k in names}, turn).items():
            batch[name][point] = x.reshape(space.domains[name].shape)
    for name in (k for k in names if k in space.wrt):  # what the format cannot hold never comes
        broken = ~(space.fmt.round(batch[name]) < np.inf)
        batch[name] = np.where(broken, np.nan, batch[name])
    return batch


def _ordinary(space: InputSpace, rng: np.random.Generator, domain: Domain, count: int) -> Array:
    shape = (count, *domain.shape)
    if domain.kind == "mask":
        mask = (rng.random(shape) < 0.7).astype(np.int64)
        return partly_masked(mask) if domain.shape else mask
    if domain.integer:
        return families.integers(rng, domain, count)
    numbers = families.Numbers(rng, space.fmt, narrowed(space, domain))
    values = KINDS[domain.kind].typical(rng, shape)
    # Where the range is not of order 1, its own ordinary values are those nearest to that.
    room = min(numbers.largest - numbers.smallest, max(numbers.smallest, 1))
    instead = numbers.fit(
        (numbers.smallest + rng.uniform(0.05, 0.95, shape) * room) * np.sign(values)
    )
    return np.where((values >= numbers.low) & (values <= numbers.high), values, instead)


def narrowed(space: InputSpace, domain: Domain) -> Domain:
    """The plausible part of a domain, if the format has values in it."""
    box = domain.plausible
    low, high = max(domain.low, box.low), min(domain.high, box.high)
    if domain.integer or low > high or not space.fmt.inside(low, high):
        return domain
    return replace(domain, low=low, high=high, floor=max(box.smallest, box.smallest_row))


def plausible(space: InputSpace, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """The families within the plausible sizes, and typical inputs that have drifted."""
    domains = {name: narrowed(space, domain) for name, domain in space.domains.items()}
    if space.samples:
        parts = [_drifted(space, rng, count - count // 2 if count > 8 else count)]
    else:
        parts = [_with_common_offset(space, rng, count // 8 * (len(space.wrt) > 1))]
    if rest := count - len(next(iter(parts[0].values()))):
        # A draw begins with the landmarks, which a sweep of every reach has among its others.
        is_number = all(math.prod(domain.shape) == 1 for domain in domains.values())
        skipped = rest * (is_number and space.problem.study.reach is None)
        drawn = families.draw(rng, space.fmt, domains, skipped + rest, space.constants)
        parts.append({k: made_plausible(x[skipped:], domains[k]) for k, x in drawn.items()})
    batch = {name: np.concatenate([part[name] for part in parts]) for name in domains}
    for name in space.wrt:
        ends = space.fmt.inside(domains[name].low, domains[name].high) or (0, 0)
        batch[name] = np.where(batch[name] == -np.inf, -np.inf, batch[name].clip(*ends))
    return batch


def shifted(
    space: InputSpace, rng: np.random.Generator, count: int, start: int
) -> dict[str, Array]:
    """Typical inputs, scaled and offset in a fixed order, for a sweep that can afford few."""
    batch = typical(space, rng, count)
    scales, offsets = np.take(_SHIFTS, start + np.arange(count), axis=0, mode="wrap").T
    for name in (k for k in space.drawn if k in space.wrt):
        domain = narrowed(space, space.domains[name])
        moved = made_plausible((batch[name].T * scales + offsets).T, domain)
        ends = space.fmt.inside(domain.low, domain.high) or (0, 0)
        batch[name] = np.where(batch[name] == -np.inf, -np.inf, moved.clip(*ends))
    return batch


def hard_matrices(space: InputSpace, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """Typical inputs, with ill-conditioned or degenerate matrices for the linear algebra.

    One in eight has its matrices shrunk to an extreme size, at which a determinant underflows.
    """
    batch = typical(space, rng, count)
    is_shrunk = (np.arange(count) % 8 == 7) & (space.problem.study.reach in (None, "extreme"))
    least = math.log2(space.fmt.smallest_normal)
    shrinking = 2 ** np.floor(least * rng.uniform(0.1, 0.6, count) * is_shrunk)
    for name in space.matrices:
        domain = narrowed(space, space.domains[name])
        x = matrices.draw(rng, space.fmt, domain, count)
        peaks = np.abs(x).reshape(count, -1).max(axis=1)
        room = max(-domain.low, domain.high) / peaks
        scales = np.where(rng.random(count) < 0.6, 1, 10 ** rng.uniform(-3, np.log10(room).clip(0)))
        x = (x.T * 2 ** np.floor(np.log2(np.minimum(scales, room)))).T  # which keeps ties exact
        x = made_plausible(np.abs(x) if domain.low >= 0 and domain.kind != "spd" else x, domain)
        is_replaced = rng.random(count) < max(0.6, 1 / len(space.matrices))
        batch[name][is_replaced] = x.clip(domain.low, domain.high)[is_replaced]
        whole = space.domains[name]
        batch[name] = (batch[name].T * shrinking).T.clip(whole.low, whole.high)
    return batch


def _with_common_offset(
    space: InputSpace, rng: np.random.Generator, count: int
) -> dict[str, Array]:
    """Ordinary inputs, with one offset added to every float argument."""
    offsets = 10 ** rng.uniform(0, 4, count) * rng.choice([-1, 1], count)
    batch = {name: x[:count] for name, x in typical(space, rng, max(count, 1)).items()}
    return batch | {name: (batch[name].T + offsets).T for name in space.wrt}


def _drifted(space: InputSpace, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """Typical inputs, scaled together or one argument alone; and some with a row edited."""
    batch, names = typical(space, rng, count), [k for k in space.drawn if k in space.wrt]
    for point in range(count if names else 0):
        chosen = names if point % 2 == 0 else [names[point // 2 % len(names)]]
        factor = LARGER ** rng.random() if rng.random() < 0.7 else SMALLER ** -rng.random()
        factor = (LARGER, LARGER, 4, 1 / SMALLER)[point] if point < 4 else factor
        if point >= 4 and rng.random() < 0.4:
            _edit(rng, [batch[name][point : point + 1] for name in chosen], factor)
            continue
        for name in chosen:
            batch[name][point] *= factor
    return batch


def _edit(rng: np.random.Generator, arrays: list[Array], factor: float) -> None:
    """Give the arrays a zero row, a zero, ties, an offset or a spike; or make them equal."""
    edit = rng.integers(6)
    for x in arrays:
        rows = x.reshape(-1, x.shape[-1])
        row, peak = rows[rng.integers(len(rows))], np.abs(x[np.isfinite(x)]).max(initial=0)
        place, large = rng.integers(len(row)), peak * max(factor, 1) * rng.choice([-1, 1])
        if edit < 3:
            row[place if edit == 1 else slice(None)] = (0, 0, row[place])[edit]
        elif edit == 3:
            x += large
        elif edit == 4:
            row[place] = large
        elif x.shape == arrays[0].shape:
            x[...] = arrays[0]
