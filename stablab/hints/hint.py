"""A hint: what one source says of one parameter."""

from dataclasses import dataclass
from math import prod
from typing import Any

from stablab.inputs.argument import MAX_AXES, MAX_ELEMENTS, Argument

ANY_AXES = "..."


class _Format:
    def __repr__(self) -> str:
        return "the format"


FORMAT = _Format()  # as a setting's value: the framework's dtype for the format that is studied
REAL, INTEGER = Argument(), Argument.of_kind("integer")
LABEL = Argument.of_kind("label", classes=2)  # until its use shows how many there are
MASKS = tuple(Argument.of_kind("mask", passed_as=x) for x in ("boolean", "float", None))
PADDINGS = tuple(x.replace(kind="padding") for x in MASKS)


@dataclass(frozen=True)
class Hint:
    """Every field may be empty. Where there are alternatives, the likeliest comes first."""

    source: str
    types: tuple[Argument, ...] = ()  # their shapes do not count
    dtype: str | None = None  # as `Argument.dtype`, if it is certain
    axes: tuple[int | str, ...] | None = None  # sizes, names, and ANY_AXES
    items: tuple[str, ...] = ()  # the keys or places, if it is a container of arrays
    values: tuple[Any, ...] = ()  # if it is a setting
    is_array: bool = False

    @property
    def is_usable(self) -> bool:
        """Whether its shape, if it has one, is small enough to try."""
        sizes = [x if isinstance(x, int) else 3 for x in self.axes or ()]  # names get 3 or more
        return len(sizes) <= MAX_AXES and min(sizes, default=1) > 0 and prod(sizes) <= MAX_ELEMENTS
