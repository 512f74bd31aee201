"""What is known of one argument: its shape, its domain, and where that knowledge came from."""

import math
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from stablab.formats import FLOAT32, FLOAT64, Shape
from stablab.inputs.kinds import KINDS

LENGTH = "n"  # in a shape: the axis that may have any length
DEFAULT_LENGTH = 8
DEFAULT_RANGE = (-1e4, 1e4)
MAX_ELEMENTS, MAX_AXES = 2**24, 16
OF_COMPLEX_PARTS = (FLOAT32, FLOAT64)  # the libraries compute with no others


class Plausible(Struct, frozen=True, array_like=True):
    """The values to which a real run may drift. Zero is among them if it is between the ends."""

    low: float = DEFAULT_RANGE[0]
    high: float = DEFAULT_RANGE[1]
    smallest: float = 1e-6  # of an element that is not zero
    smallest_row: float = 0.0  # of the largest element of a row that is not zero


class Argument(Struct, frozen=True, omit_defaults=True):
    """An array that a function takes. Baselines store these fields, so their meaning is fixed."""

    shape: tuple[int | str, ...] = (LENGTH,)
    range: tuple[float, float] = DEFAULT_RANGE
    integer: bool = False  # so it is never cast to the format, and never differentiated
    kind: str = "real"  # a key of KINDS
    passed_as: Literal["boolean", "float"] | None = None  # a mask's integers may be converted
    classes: int | str | None = None  # a label is below this, which may be LENGTH
    ignored: int | None = None  # a label that stands for none, such as -100
    plausible: Plausible = Plausible()
    shape_from: str = "default"
    domain_from: str = "default"

    def __post_init__(self) -> None:
        sizes = (*self.shape, self.classes or 1)
        if not all(n == LENGTH if isinstance(n, str) else n > 0 for n in sizes):
            raise ValueError(f"{list(self.shape)} is not a shape")
        if self.kind not in KINDS or not self.range[0] <= self.range[1]:
            raise ValueError(f"{self.kind} from {self.range[0]} to {self.range[1]} is no domain")

    @classmethod
    def of_kind(cls, kind: str, **fields: Any) -> Self:
        """An argument with as much of the default range as the kind allows."""
        own = KINDS[kind]
        low, high = (0, DEFAULT_LENGTH - 1) if own.integer else DEFAULT_RANGE
        ends = max(low, own.bounds[0]), min(high, own.bounds[1])
        return cls(**{"range": ends, "integer": own.integer, "kind": kind, **fields})

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def dtype(self) -> str:
        """What the function receives: "float", "complex", "integer" or "boolean"."""
        if self.is_complex:
            return "complex"
        return self.passed_as or ("integer" if self.integer else "float")

    @property
    def size(self) -> int:
        return math.prod(self.shape_at(DEFAULT_LENGTH))

    def shape_at(self, length: int) -> Shape:
        return tuple(length if n == LENGTH else int(n) for n in self.shape)

    def batch_shape(self, length: int | None) -> Shape:
        """Its shape in a batch, where a complex number is a pair. With None, that of one number."""
        shape = (1,) if length is None else self.shape_at(length)
        return (*shape, 2) if self.is_complex else shape

    def range_at(self, length: int) -> tuple[float, float]:
        if self.classes is None:
            return self.range
        return 0, (length if self.classes == LENGTH else int(self.classes)) - 1

    def replace(self, **fields: Any) -> Self:
        return replace(self, **fields)
