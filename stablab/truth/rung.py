"""A rung is one arithmetic of enclosures. It sees only finite reals inside each domain.

Infinities, undefined values, branches and reductions are the interpreter's, for every rung.
"""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias

from stablab.formats import Array, Format
from stablab.graph.primitives import SPECIAL

# Arrays of one shape that together enclose an array of reals. The interpreter indexes,
# broadcasts and selects among them without knowing what they mean.
Parts: TypeAlias = tuple[Array, ...]

# Primitives with no definition in terms of others. `lgamma` and `polygamma` are for x > 0.
CORE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "square", "sqrt", "floor", "maximum", "minimum"}
    | {"exp", "expm1", "log", "log1p", "sin", "cos", "atan"}
    | {"erf", "erfc", "ndtri", "lgamma", "polygamma", "i0e", "i1e"}
    | SPECIAL.keys()
)


# A choice by a mask; a sum along the first axis; and matrix products, as `matmul.py` has them.
WHOLE_ARRAYS = frozenset({"where", "sum", "matmul"})


class Rung(Protocol):
    bits: int

    @property
    def functions(self) -> Mapping[str, Callable[..., Parts]]:
        """By primitive; operands broadcast. A core primitive left out gives `anything`.

        Any other elementwise primitive listed here is used in place of its definition; `pow`
        only for a positive base. Those of `WHOLE_ARRAYS` replace the interpreter's own way.
        """
        ...

    def exact(self, values: Array) -> Parts:
        """Finite float64 values, with no width."""
        ...

    def pi(self) -> Parts:
        """Of shape (1,)."""
        ...

    def anything(self, like: Parts) -> Parts:
        """The whole real line."""
        ...

    def hull(self, a: Parts, b: Parts) -> Parts: ...

    def order(self, a: Parts, b: Parts) -> tuple[Array, Array, Array]:
        """Whether a may be below b, may equal b, and may be above b."""
        ...

    def centre(self, a: Parts) -> Parts:
        """Some number near the middle, enclosed tightly. Nothing rests on which it is."""
        ...

    def keys(self, a: Parts) -> Array:
        """Values that sort roughly as the enclosed ones do. Nothing rests on their being right."""
        ...

    def measure(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        """The centre as the nearest float64; what that leaves of it; and the enclosure's width.

        The rest is in the format's ulps at the centre, and the width in its ulps at the
        enclosure's smallest magnitude. An unknown width is inf or NaN.
        """
        ...


class ArrayRung(Rung, Protocol):
    """A rung whose numbers are NumPy's, so that it can take a large graph."""

    def centred(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        """The centre and its rest, as `measure` gives them, and the radius as a plain number."""
        ...
