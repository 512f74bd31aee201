"""A function's own results in float64, and how far rounding errors may have moved them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.binding import bound_in
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.space import InputSpace
from stablab.formats import FLOAT64, Array
from stablab.tracing import finfo
from stablab.tracing.adapter import Cause
from stablab.tracing.calling import AlwaysRaises, is_overflow
from stablab.truth.ladder import TOLERANCE, Batch, batch_size, subset
from stablab.truth.program import cotangent_name

# A relative step that rounds every operation differently, and that float32 is far from seeing.
_TINY = 2.0**-42
_NOISE_STEPS = (2.3, 3.7, 5.9)


def shrunk(batch: Batch, names: Sequence[str], step: float) -> dict[str, Array]:
    """The batch with each number up to `step` of itself nearer to 0. Ties and zeros stay."""
    moved = dict(batch)
    for name in names:
        digits, _ = np.frexp(np.nan_to_num(np.abs(batch[name])))
        moved[name] = batch[name] * (1 - step * (3 + np.sin(997 * digits)) / 4)
    return moved


class Float64Run:
    """Calls a function in float64, with the weights and the `finfo` that it has in its format."""

    def __init__(self, space: InputSpace, function: BoundFunction) -> None:
        self.space, self.narrow = space, function
        rounded = function.adapter.prepare(function.target.function, space.fmt.dtype)
        target = replace(function.target, function=rounded)
        self.wide = bound_in(space, target, function.adapter, FLOAT64, function.examples)
        with finfo.recorded() as self.limits:
            function.compute(function.examples, False)
        with finfo.replayed(self.limits):
            try:
                _ = self.wide.on_examples
            except AlwaysRaises as error:
                if len(function.on_examples.raised) < batch_size(function.examples):
                    why = f"it does not run in float64: it raised {error.reason}"
                    raise StablabError(why) from None
                self.wide.raises_everywhere(error, function.shapes)
            if self.wide.shapes != function.shapes:
                raise StablabError(
                    f"it returns shapes {self.wide.shapes} in float64, but {function.shapes} in "
                    f"{space.fmt.name}"
                )
            if space.length is None and not function.adapter.compiles_each_shape:
                self.wide.try_stacking(tolerance=_TINY)

    @cached_property
    def has_gradients(self) -> bool:
        point = subset(self.wide.examples, slice(1))
        ones = {cotangent_name(n): np.ones((1, *x)) for n, x in enumerate(self.wide.shapes)}
        with finfo.replayed(self.limits):
            return not self.wide.simulated and bool(self.wide.compute(point | ones, True).gradients)

    def __call__(self, batch: Batch, of_gradients: bool) -> tuple[list[Array], Array]:
        """The outputs or gradients, and the points outside the domain, where those are NaN.

        The function is not called outside the study's ranges and assumptions.
        """
        wide, count = self.wide, batch_size(batch)
        batch, inside = self.space.problem.kept_inside(batch, self.space.fmt, self.space.settings)
        shapes = [batch[k].shape[1:] for k in wide.wrt] if of_gradients else wide.shapes
        arrays = [np.full((count, *shape), np.nan) for shape in shapes]
        if len(points := np.flatnonzero(inside)):
            with finfo.replayed(self.limits):
                found = wide.compute(subset(batch, points), of_gradients)
            parts = [found.gradients.get(k) for k in wide.wrt] if of_gradients else found.values
            for whole, part in zip(arrays, parts, strict=True):
                if part is not None and part.size != len(points) * whole[0].size:
                    raise StablabError("the shape of its output changes with its input")
                whole[points] = np.nan if part is None else part.reshape(-1, *whole.shape[1:])
            for point, raised in found.raised.items():
                inside[points[point]] = raised.cause is Cause.BUG or is_overflow(raised)
        return arrays, ~inside

    def noise(
        self, batch: Batch, of_gradients: bool, results: Sequence[Array]
    ) -> list[tuple[Array, Array]]:
        """For each of the `results`: an estimate of its rounding errors, and where those matter.

        They show as changes at inputs that differ far too little to change the exact value. They
        matter above a hundredth of what one ulp of the format does, in the result or in the inputs.
        """
        fmt, names = self.space.fmt, self.wide.wrt
        nearby, _ = self(shrunk(batch, names, _TINY), of_gradients)
        noises = [_gap(x, y) for x, y in zip(results, nearby, strict=True)]
        noisy = [x > TOLERANCE * fmt.ulp(y) for x, y in zip(noises, results, strict=True)]
        flagged = np.any([x.reshape(len(x), -1).any(axis=1) for x in noisy], axis=0)
        if not len(points := np.flatnonzero(flagged)):
            return [*zip(noises, noisy, strict=True)]
        some = subset(batch, points)
        # These are compared with each other, since the point itself may be on a jump.
        others = [self(shrunk(some, names, _TINY * n), of_gradients)[0] for n in _NOISE_STEPS]
        signs = np.random.default_rng(0)
        steps = {k: signs.choice([-1, 1], some[k].shape[1:]) * fmt.ulp(some[k]) for k in names}
        moved = [
            self(some | {k: some[k] + way * step for k, step in steps.items()}, of_gradients)[0]
            for way in (1, -1)
        ]
        for place, result in enumerate(results):
            noise = np.max([_gap(nearby[place][points], x[place]) for x in others], axis=0)
            change = np.max([_gap(result[points], x[place]) for x in moved], axis=0)
            noises[place][points] = noise
            noisy[place][points] = noise > TOLERANCE * np.maximum(fmt.ulp(result[points]), change)
        return [*zip(noises, noisy, strict=True)]


def _gap(x: Array, y: Array) -> Array:
    """The distance between two results; 0 unless both are finite."""
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(x) & np.isfinite(y), np.abs(x - y), 0)
