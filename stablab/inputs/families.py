"""The families of inputs that every sweep mixes. Uniform draws alone miss many real bugs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from stablab.formats import Array, Format, Shape
from stablab.inputs.argument import DEFAULT_RANGE, Plausible

MAX_INTEGER = 2**53
_BASICS = 5  # 0, ±1 and the ends of a range


@dataclass(frozen=True)
class Domain:
    """The values that one argument may take."""

    shape: Shape
    low: float = DEFAULT_RANGE[0]
    high: float = DEFAULT_RANGE[1]
    integer: bool = False
    kind: str = "real"
    ignored: int | None = None  # a label that is drawn besides those in the range
    plausible: Plausible = Plausible()  # noqa: RUF009 (it is frozen)
    floor: float = 0.0  # few sizes below this are drawn


def cliffs(fmt: Format) -> dict[str, float]:
    """Where common operations leave the format's range, or stop mattering beside 1."""
    return {
        "exp overflows": math.log(fmt.max),
        "exp underflows": math.log(fmt.smallest_subnormal),
        "exp turns subnormal": math.log(fmt.smallest_normal),
        "1 + exp rounds to 1": math.log(fmt.eps / 2),
        "square overflows": math.sqrt(fmt.max),
        "square underflows": math.sqrt(fmt.smallest_subnormal),
        "square turns subnormal": math.sqrt(fmt.smallest_normal),
        "cube overflows": fmt.max ** (1 / 3),
        "1 + x rounds to 1": fmt.eps / 2,
        "1 + x rounds to x": 2 / fmt.eps,
        "smallest normal": fmt.smallest_normal,
    }


class Numbers:
    """Draws of single numbers from a range, none of them rounded yet."""

    def __init__(
        self, rng: np.random.Generator, fmt: Format, domain: Domain, constants: Iterable[float] = ()
    ) -> None:
        inside = fmt.inside(domain.low, domain.high)
        assert inside is not None, "a format with no value in the range is skipped before this"
        self.rng, self.fmt, self.shuffled, self.floor = rng, fmt, True, domain.floor
        self.low, self.high = inside
        self.largest = max(abs(self.low), abs(self.high))
        self.smallest = 0.0 if self.low <= 0 <= self.high else min(abs(self.low), abs(self.high))
        self.basics = self._inside([0.0, 1.0, -1.0, self.low, self.high])
        marks = np.array([*self.basics, *constants, *cliffs(fmt).values()])
        marks = fmt.round(np.concatenate([marks, -marks]))
        self.landmarks = self._inside(fmt.step(marks[np.isfinite(marks), None], [-1, 0, 1]))

    def _inside(self, values: Iterable[float] | Array) -> Array:
        distinct = np.unique(np.array(values) + 0.0)
        return distinct[(distinct >= self.low) & (distinct <= self.high)]

    def fit(self, values: Array) -> Array:
        """Round into the range, changing a sign where that is enough."""
        if self.low != -self.high:
            outside = (values < self.low) | (values > self.high)
            mirrored = (-values >= self.low) & (-values <= self.high)
            values = np.where(outside & mirrored, -values, values)
        if (lost := np.isnan(values)).any():
            values = np.where(lost, 0, values)
        return self.fmt.round(values.clip(self.low, self.high)) + 0.0

    def signs(self, shape: Shape) -> Array:
        return self.rng.integers(0, 2, shape, np.int8) * 2.0 - 1

    def between_sizes(self, shape: Shape, smallest: float, largest: float) -> Array:
        """Log-uniform sizes, as far as the range has them, with either sign."""
        least = max(self.smallest, self.fmt.smallest_subnormal, self.floor)
        low, high = np.log2(np.clip([smallest, largest], least, max(self.largest, least)))
        return np.exp2(self.rng.uniform(low, high, shape)) * self.signs(shape)

    def uniform(self, shape: Shape) -> Array:
        share = self.rng.random(shape)
        return self.low * (1 - share) + self.high * share

    def any_size(self, shape: Shape) -> Array:
        return self.between_sizes(shape, 0, math.inf)

    def visible_beside_one(self, shape: Shape) -> Array:
        return self.between_sizes(shape, self.fmt.eps / 16, max(16 / self.fmt.eps, 1e4))

    def everyday(self, shape: Shape) -> Array:
        if self.smallest > 1e-2 or self.largest < 1e2:
            return self.between_sizes(shape, self.largest / 1e3, self.largest)
        return self.between_sizes(shape, 1e-1, 1e3)

    def landmark(self, shape: Shape) -> Array:
        return self.rng.choice(self.landmarks, shape)

    def near_landmark(self, shape: Shape) -> Array:
        centres = np.where(
            self.rng.random(shape) < 0.5, self.rng.choice(self.basics, shape), self.landmark(shape)
        )
        return centres * (1 + self.fraction(shape) * self.signs(shape))

    def fraction(self, shape: Shape) -> Array:
        """Fractions from 1/2 down to the format's last bit."""
        return np.exp2(-self.rng.uniform(1, self.fmt.precision, shape))

    def mixed(self, shape: Shape) -> Array:
        """Each row along the first axis from one of the kinds above."""
        kinds = [self.uniform, self.any_size, self.visible_beside_one, self.everyday] * 2
        kinds += [self.landmark, self.near_landmark]
        counts = self.rng.multinomial(shape[0], np.full(len(kinds), 1 / len(kinds)))
        rows = np.concatenate(
            [kind((n, *shape[1:])) for kind, n in zip(kinds, counts, strict=True)]
        )
        return rows.take(self.rng.permutation(len(rows)), axis=0) if self.shuffled else rows


def _scaled(numbers: Numbers, count: int, size: int) -> Array:
    return numbers.mixed((count, 1)) * numbers.rng.uniform(-1, 1, (count, size))


def _relative_spread(numbers: Numbers, count: int, size: int) -> Array:
    spread = numbers.fraction((count, 1)) * numbers.rng.uniform(-1, 0, (count, size))
    return numbers.mixed((count, 1)) * (1 + spread)


def _absolute_spread(numbers: Numbers, count: int, size: int) -> Array:
    spread = np.exp2(numbers.rng.uniform(-4, 6, (count, 1))) * numbers.rng.normal(
        size=(count, size)
    )
    return numbers.mixed((count, 1)) + spread


def _tied(numbers: Numbers, count: int, size: int) -> Array:
    return np.take_along_axis(
        numbers.mixed((count, 3)), numbers.rng.integers(0, 3, (count, size)), 1
    )


def _constant(numbers: Numbers, count: int, size: int) -> Array:
    return np.repeat(numbers.mixed((count, 1)), size, axis=1)


def _place(rows: Array, values: Array | float) -> Array:
    """One value in each row: in every other row first, else at each position in turn."""
    order = np.arange(len(rows))
    rows[order, order // 2 * (order % 2) % rows.shape[1]] = values
    return rows


def _spike(numbers: Numbers, count: int, size: int) -> Array:
    """Over zeros, over everyday numbers, or over ones that each just vanish when added to it."""
    height = numbers.mixed((count, 1))
    vanishing = height * numbers.fmt.eps * np.exp2(numbers.rng.uniform(-3, 0, (count, 1)))
    backgrounds = [np.zeros((count, size)), numbers.rng.normal(size=(count, size)), vanishing]
    return _place(np.choose(numbers.rng.integers(0, 3, (count, 1)), backgrounds), height[:, 0])


def _peak_of_order_one(numbers: Numbers, count: int, size: int) -> Array:
    lower = -np.abs(numbers.everyday((count, 1))) * numbers.rng.uniform(0.5, 1, (count, size))
    return _place(lower, numbers.rng.choice([0.0, 0.0, 1.0], count))


def _one_zero(numbers: Numbers, count: int, size: int) -> Array:
    return _place(numbers.mixed((count, size)), 0.0)


def _independent(numbers: Numbers, count: int, size: int) -> Array:
    return numbers.mixed((count, size))


def _basic(numbers: Numbers, count: int, size: int) -> Array:
    uniform = numbers.rng.random((count, 1)) < 0.5
    picks = numbers.rng.choice(numbers.basics, (count, size))
    return np.where(uniform, picks[:, :1], picks)


_FAMILIES: dict[Callable[[Numbers, int, int], Array], int] = {
    _independent: 6,
    _scaled: 4,
    _relative_spread: 3,
    _absolute_spread: 2,
    _spike: 3,
    _peak_of_order_one: 1,
    _tied: 1,
    _constant: 1,
    _one_zero: 1,
    _basic: 1,
}


def _rows(numbers: Numbers, count: int, size: int) -> Array:
    if size == 1:
        return numbers.mixed((count, 1))
    weights = np.array(list(_FAMILIES.values()))
    counts = numbers.rng.multinomial(count, weights / weights.sum())
    rows = [family(numbers, n, size) for family, n in zip(_FAMILIES, counts, strict=True) if n]
    return numbers.rng.permutation(np.concatenate(rows))


def _arrays(numbers: Numbers, count: int, shape: Shape) -> Array:
    """Arrays from the families. Half of the matrices take one for the whole, half one a row."""
    size = math.prod(shape)
    arrays = _rows(numbers, count, size)
    if len(shape) > 1 and (half := count // 2):
        arrays[-half:] = _rows(numbers, half * size // shape[-1], shape[-1]).reshape(half, size)
    # Every landmark of a single number, or every basic constant row, is sure to be tried.
    certain = np.append(numbers.basics, numbers.landmarks if size == 1 else [])[: count // 2]
    arrays[: len(certain)] = certain[:, None]
    return arrays.reshape(count, *shape)


def draw(
    rng: np.random.Generator,
    fmt: Format,
    domains: Mapping[str, Domain],
    count: int,
    constants: Iterable[float] = (),
    any_order: bool = False,
) -> dict[str, Array]:
    """Draw `count` inputs from all the families. `constants` are those in the formula.

    With `any_order`, inputs of one number may come kind by kind, which saves a shuffle.
    """
    batch: dict[str, Array] = {}
    first_of_shape: dict[Shape, Array] = {}
    for name, domain in domains.items():
        if domain.integer:
            batch[name] = _with_constant_rows(integers(rng, domain, count), domain)
            continue
        numbers = Numbers(rng, fmt, domain, constants)
        numbers.shuffled = not (any_order and len(domains) == math.prod(domain.shape) == 1)
        with np.errstate(all="ignore"):
            values = _arrays(numbers, count, domain.shape)
            if domain.shape in first_of_shape:
                _make_alike(numbers, values, first_of_shape[domain.shape])
            batch[name] = numbers.fit(values)
        first_of_shape.setdefault(domain.shape, batch[name])
    return batch


def _with_constant_rows(arrays: Array, domain: Domain) -> Array:
    """The arrays with some constant rows, such as a mask that is all off or all on."""
    if math.prod(domain.shape) > 1:
        low, high = _integer_ends(domain)
        arrays[: min(_BASICS, len(arrays) // 2)] = arrays[15::32] = low
        arrays[31::32] = high
    return arrays


def _integer_ends(domain: Domain) -> tuple[int, int]:
    return math.ceil(max(domain.low, -MAX_INTEGER)), math.floor(min(domain.high, MAX_INTEGER))


def _make_alike(numbers: Numbers, values: Array, other: Array) -> None:
    """Make a fifth of the draws equal, nearly equal or opposite to another argument's."""
    points = np.flatnonzero(numbers.rng.random(len(values)) < 0.2)
    each = (len(points),) + (1,) * (values.ndim - 1)
    gap = numbers.fraction(each) * (numbers.rng.random(each) < 0.75)
    noise = gap * numbers.rng.uniform(-1, 1, values[points].shape)
    values[points] = other[points] * (1 + noise) * numbers.rng.choice([1, 1, 1, 1, -1], each)


def integers(rng: np.random.Generator, domain: Domain, count: int) -> Array:
    """Half uniform, half crowded towards the low end, where counters such as `step` are hard."""
    low, high = _integer_ends(domain)
    shape = (count, *domain.shape)
    crowded = low - 1 + np.exp(rng.uniform(0, math.log(high - low + 2), shape)).astype(np.int64)
    uniform = rng.integers(low, high + 1, shape)
    drawn = np.where(rng.random(shape) < 0.5, uniform, np.clip(crowded, low, high))
    if domain.ignored is not None:
        drawn.reshape(count, -1)[:, 1:][rng.random((count, drawn[0].size - 1)) < 0.2] = (
            domain.ignored
        )
    return drawn


def of_one_sign(
    batch: Mapping[str, Array], domains: Mapping[str, Domain]
) -> list[dict[str, Array]]:
    """The batch made positive, and made negative, as far as the ranges allow."""

    def signed(x: Array, domain: Domain, sign: int) -> Array:
        moved = sign * np.abs(x) + 0
        return np.where((moved >= domain.low) & (moved <= domain.high), moved, x)

    return [{k: signed(x, domains[k], sign) for k, x in batch.items()} for sign in (1, -1)]


def long_rows(
    rng: np.random.Generator, fmt: Format, domains: Mapping[str, Domain], count: int
) -> dict[str, Array]:
    """Rows of like numbers, on which rounding builds up: what differs is only their length."""
    batch = {}
    for name, domain in domains.items():
        if domain.integer:
            batch[name] = integers(rng, domain, count)
            continue
        shape = (count, *domain.shape)
        centre, spread = (
            np.resize(values, count).reshape(count, *(1,) * len(domain.shape))
            for values in ([1.0, 0.0, 1.0, 0.1], [0.0, 1.0, 0.05, 0.05])
        )
        numbers = Numbers(rng, fmt, domain)
        values = centre + spread * rng.normal(size=shape)
        batch[name] = numbers.fit(values * np.clip(1, numbers.smallest * 2, numbers.largest))
    return batch


def benign(fmt: Format, domains: Mapping[str, Domain], count: int = 8) -> dict[str, Array]:
    """A few fixed inputs of order 1, as far as the ranges allow; the first ones positive."""
    rng = np.random.default_rng(1)
    batch = {}
    for name, domain in domains.items():
        if domain.integer:
            few = Domain(domain.shape, domain.low, min(domain.high, max(domain.low, 0) + 8))
            batch[name] = integers(rng, few, count)
            continue
        numbers = Numbers(rng, fmt, domain)
        values = rng.uniform(0.15, 0.95, (count, *domain.shape))
        signed = values[max(count // 4, 1) :]
        signed *= numbers.signs(signed.shape)
        values[count // 2 :] *= 2 if numbers.largest >= 2 else 1
        if numbers.smallest >= 0.5 or numbers.largest < 0.5:
            room = min(numbers.largest - numbers.smallest, max(numbers.smallest, 1))
            values = numbers.smallest + np.abs(values) / 2 * room
        batch[name] = numbers.fit(values)
    return batch
