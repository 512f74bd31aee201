"""The numbers that a search may change, and the moves that it makes on them."""

import math
from collections.abc import Callable

import numpy as np

from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.reach import made_plausible
from stablab.evaluation.realistic import narrowed
from stablab.formats import Array
from stablab.inputs.kinds import KINDS
from stablab.truth.ladder import Batch, batch_size


class SearchSpace:
    """The elements of the float arguments that the user left free, as the columns of one matrix.

    No size is above `top` or below `floor`, as far as an argument's range allows.
    """

    def __init__(self, evaluator: Evaluator, floor: float = 0.0, top: float = math.inf) -> None:
        self.evaluator, self.fmt, self.floor = evaluator, evaluator.fmt, floor
        space, reach = evaluator.space, evaluator.problem.study.reach
        self.names = [name for name in space.wrt if name in space.drawn and reach != "typical"]
        self._keeps_plausible = reach == "plausible"
        domains = [space.domains[name] for name in self.names]
        domains = [narrowed(space, d) for d in domains] if self._keeps_plausible else domains
        sizes = [math.prod(domain.shape) for domain in domains]
        ends = np.reshape([self.fmt.inside(d.low, d.high) for d in domains], (-1, 2)).astype(float)
        self.ends = np.clip(np.clip(ends, -top, top), ends[:, :1], ends[:, 1:])  # by argument
        self.argument = np.repeat(np.arange(len(sizes)), sizes)  # of each column
        self.low, self.high = self.ends[self.argument].T
        self.size = sum(sizes)
        self.bits = self.fmt.bits - 2  # of the longest step, in ulps

    def numbers(self, batch: Batch) -> Array:
        count = batch_size(batch)
        return np.hstack([np.zeros((count, 0)), *(batch[k].reshape(count, -1) for k in self.names)])

    def fit(self, numbers: Array) -> Array:
        """The nearest values of the format that are in range."""
        numbers = np.clip(np.nan_to_num(numbers), self.low, self.high)
        if self.floor:
            outward = np.where((numbers < 0) | (self.high < self.floor), -self.floor, self.floor)
            numbers = np.where(np.abs(numbers) < self.floor, outward, numbers)
            numbers = np.clip(numbers, self.low, self.high)
        return self.fmt.round(numbers) + 0.0

    def placed(self, batch: Batch, numbers: Array) -> dict[str, Array]:
        """The batch, which may be of one point, with these numbers moved into their domains."""
        evaluator, problem, count = self.evaluator, self.evaluator.problem, len(numbers)
        moved = {k: x if len(x) == count else x.repeat(count, axis=0) for k, x in batch.items()}
        for place, name in enumerate(self.names):
            shape = evaluator.space.domains[name].shape
            moved[name] = numbers[:, self.argument == place].reshape(count, *shape)
            if self._keeps_plausible:
                own = made_plausible(moved[name], evaluator.space.domains[name])
                moved[name] = self.fmt.round(own)
        if problem.has_op_arguments or any(
            KINDS[x.kind].project for x in problem.arguments.values()
        ):
            valid = evaluator.space.typed(
                evaluator.space.constrained(moved, np.random.default_rng(0))
            )
            moved |= {k: np.nan_to_num(valid[k], posinf=0, neginf=0) for k in self.names}
        return moved

    def step(self, numbers: Array, bits: Array, signs: Array) -> Array:
        """Move by 2**bits ulps."""
        ulps = np.exp2(np.clip(bits, 0, self.bits)).astype(np.int64) * signs.astype(np.int64)
        return self.fmt.step(numbers, ulps)

    def mutate(self, rng: np.random.Generator, numbers: Array, bits: Array) -> Array:
        """One random move of each row. A step of its is about 2**bits ulps long."""
        moves = _MOVES if self.size > 1 else _MOVES[:1]
        chosen, moved = rng.integers(len(moves), size=len(numbers)), numbers.copy()
        for number, move in enumerate(moves):
            if (rows := chosen == number).any():
                moved[rows] = move(self, rng, numbers[rows], bits[rows, None])
        return self.fit(moved)


def _signs(rng: np.random.Generator, *shape: int) -> Array:
    return rng.integers(0, 2, shape) * 2 - 1


def _one_column(space: SearchSpace, rng: np.random.Generator, count: int) -> Array:
    """A mask. Each argument is as likely as another, however many elements it has."""
    sizes = np.bincount(space.argument)
    argument = rng.integers(len(sizes), size=(count, 1))
    return np.arange(space.size) == (np.cumsum(sizes) - sizes)[argument] + rng.integers(
        sizes[argument]
    )


def _step_one(space: SearchSpace, rng: np.random.Generator, x: Array, bits: Array) -> Array:
    mask = _one_column(space, rng, len(x))
    return np.where(mask, space.step(x[mask][:, None], bits, _signs(rng, len(x), 1)), x)


def _step_all(space: SearchSpace, rng: np.random.Generator, x: Array, bits: Array) -> Array:
    return space.step(x, bits - rng.exponential(size=x.shape), _signs(rng, *x.shape))


def _scale(space: SearchSpace, rng: np.random.Generator, x: Array, bits: Array) -> Array:
    """One argument, or all of them."""
    argument = rng.integers(len(space.names) + 1, size=(len(x), 1))
    mask = (space.argument == argument) | (argument == len(space.names))
    return np.where(mask, space.step(x, bits, np.sign(x) * _signs(rng, len(x), 1)), x)


def _gather(space: SearchSpace, rng: np.random.Generator, x: Array, bits: Array) -> Array:
    """Draw some numbers towards another, or towards zero."""
    centre = x[_one_column(space, rng, len(x))][:, None] * rng.choice([1, 1, -1, 0], (len(x), 1))
    share = np.exp2(-rng.exponential(4, (len(x), 1))) * (rng.random((len(x), 1)) < 0.7)
    mask = _one_column(space, rng, len(x)) | (rng.random(x.shape) < rng.random((len(x), 1)) * 2 - 1)
    return np.where(mask, centre * (1 - share) + x * share, x)


_MOVES: list[Callable[[SearchSpace, np.random.Generator, Array, Array], Array]] = [
    *[_step_one] * 3,
    _step_all,
    _scale,
    _gather,
]
