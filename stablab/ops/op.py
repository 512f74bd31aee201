"""What an entry of the catalogue is made of."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from stablab.formats import Array, Format, Shape
from stablab.inputs.argument import Argument

LONG_ROWS = (64, 256, 1024, 4096)

Function: TypeAlias = Callable[..., Any]
Arguments: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Implementation:
    """A NumPy function that computes in its arguments' format.

    A hand-written `gradient(cotangent, *arguments, **settings)` replaces the simulated one. With
    several outputs the cotangent is a tuple, and with several float arguments so is the result.
    """

    function: Function
    summary: str
    gradient: Function | None = None


@dataclass(frozen=True)
class Request:
    """What a sweep is asked to draw: `count` inputs of these shapes."""

    rng: np.random.Generator
    count: int
    fmt: Format
    shapes: Mapping[str, Shape]
    settings: Mapping[str, Any]

    def shape(self, name: str) -> Shape:
        return (self.count, *self.shapes[name])

    def column(self, values: Array, name: str) -> Array:
        """One number for each input, shaped to broadcast against the argument."""
        return values.reshape(self.count, *(1,) * len(self.shapes[name]))

    def sizes(self, smallest: float, largest: float) -> Array:
        """Log-uniform values of the format, one for each input."""
        ends = np.clip([smallest, largest], self.fmt.smallest_subnormal, self.fmt.max)
        low, high = np.log2(ends)
        return self.fmt.round(np.clip(np.exp2(self.rng.uniform(low, high, self.count)), *ends))

    def signs(self) -> Array:
        return self.rng.choice([-1.0, 1.0], self.count)


@dataclass(frozen=True)
class Sweep:
    """Inputs aimed at one weak spot, along one axis.

    `draw` returns arguments and each input's place on the axis. Arguments that it leaves out get
    values of order 1. With `lengths`, it is called at each, for a few inputs.
    """

    axis: str
    draw: Callable[[Request], tuple[Arguments, Array]]
    marks: Callable[[Format, Mapping[str, Any]], Mapping[str, float]] = lambda fmt, settings: {}
    settings: Mapping[str, Any] = field(default_factory=dict)  # unless the user sets any of them
    lengths: Sequence[int] = ()


@dataclass(frozen=True)
class Diagnostic:
    """A measure of the computed outputs that is plotted along each sweep, and judges nothing.

    `measure(outputs, inputs, settings)` gets float64 arrays, batch axis first, and gives a number
    for each point.
    """

    label: str
    measure: Callable[[list[Array], Arguments, Mapping[str, Any]], Array]


@dataclass(frozen=True)
class Op:
    """An entry of the catalogue.

    Its `definition` is read as real arithmetic, so it need not be stable, and it fixes the
    settings.
    """

    name: str
    formula: str
    definition: Function
    arguments: Mapping[str, Argument]
    implementations: Mapping[str, Implementation]
    sweeps: Sequence[Sweep]
    long_rows: Sequence[int] = LONG_ROWS
    # Moves drawn inputs into a domain that ranges cannot describe, such as valid labels.
    constrain: Callable[[Arguments, Request], Arguments] = lambda arguments, request: arguments
    diagnostic: Diagnostic | None = None

    @property
    def settings(self) -> dict[str, Any]:
        parameters = inspect.signature(self.definition).parameters
        return {name: p.default for name, p in parameters.items() if name not in self.arguments}
