"""Shapes to try for a function's arguments, with sizes tied across them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, count
from typing import TypeAlias

from stablab.hints.hint import ANY_AXES
from stablab.inputs.argument import DEFAULT_LENGTH, LENGTH, Argument
from stablab.inputs.kinds import KINDS

Axes: TypeAlias = tuple[int | str, ...]
Layout: TypeAlias = Mapping[str, Axes]  # a shape for some of the arguments

VECTOR: Axes = (LENGTH,)
# Rows, sequences, points and small matrices, then images and volumes.
USUAL: tuple[Axes, ...] = (
    *(VECTOR, (4, LENGTH), (2, 4, LENGTH), (3,), (4, 3), (4,), (3, 3), (2, 3, 3), (2,), (4, 2)),
    *((4, 4), (2, 4, 4), (2, 4, 3), (2, 4, 2), (3, 4, 4), (2, 3, 4, 4), (2, 1, 4, 4)),
    *((1, 3, 8, 8), (1, 2, 4, 4, 4), (1, 3, 16, 16), (32,), ()),
)
# No two axes are alike, or labels would broadcast against the scores by chance.
WITH_LABELS: tuple[Axes, ...] = ((4, LENGTH), (2, 4, LENGTH), (2, 3, 4, 5))
MOST_RECORDED_ELEMENTS = 2**16
_ROWS = 5  # of a recorded matrix: more than one block of 4, and a ragged last one


def beside(lead: Axes, argument: Argument, labels: Axes | None) -> list[Axes]:
    """The shapes that an argument may have, if the chief float argument has the shape `lead`."""
    own, fewer = KINDS[argument.kind], lead[:-1]
    if own.axes == 2:
        side = 3 if argument.kind == "rotation" else lead[-1] if lead else 3
        return [(side, side), (*fewer, side, side), lead]
    if argument.kind == "label":
        return [fewer, lead[:1] + lead[2:]] if len(lead) > 2 else [fewer]
    if argument.kind == "mask":
        pairs = [(*fewer, lead[-2])] if len(lead) > 1 else []
        return [*([] if labels is None else [labels]), lead, *pairs, fewer]
    return [lead, fewer] if argument.integer and fewer else [lead]


def of_named_axes(named: Mapping[str, Axes]) -> Iterator[Layout]:
    """Small sizes for axes such as `(B, C, H, W)`, and then larger ones for the last of them."""
    is_open = any(axes == (ANY_AXES,) for axes in named.values())
    if all(axes == (ANY_AXES,) for axes in named.values()):
        yield dict.fromkeys(named, VECTOR)
        return
    for side in (4, 8, 16):
        for extra in [("a",), (), ("a", "b")] if is_open else [(), ("a",), ("a", "b")]:
            filled = {k: _filled(axes, [f"any {x}" for x in extra]) for k, axes in named.items()}
            sizes = _sizes(sorted(filled.values(), key=len, reverse=True), side)
            yield {k: tuple(sizes.get(x, x) for x in axes) for k, axes in filled.items()}


def _filled(axes: Axes, extra: Sequence[str]) -> Axes:
    spelled = (x.lower() if isinstance(x, str) else x for x in axes)
    return tuple(n for x in spelled for n in (extra if x == ANY_AXES else [x]))


def _sizes(shapes: Sequence[Axes], side: int) -> dict[int | str, int | str]:
    """A size for each name. The first shape has the most axes, and decides what they are."""
    rank = len(shapes[0])
    image = (1, 3, *[3 if side == 4 else side] * (rank - 2))
    usual: Axes = image if rank > 3 else (2, side, LENGTH)[3 - rank :]
    sizes: dict[int | str, int | str] = {}
    for name, size in reversed([*zip(shapes[0], usual, strict=True)]):
        if isinstance(name, str):
            sizes.setdefault(name, size)
    others = (n for n in count(3) if n not in usual)
    for name in (x for shape in shapes for x in shape if isinstance(x, str) and x not in sizes):
        sizes[name] = next(others)
    return sizes


def cropped(shapes: Mapping[str, Sequence[int]], length: int | None) -> list[Layout]:
    """A recorded call's shapes with some sizes cut, the smallest first. `length` may vary."""
    large = sorted({n for shape in shapes.values() for n in shape if n > 4}, reverse=True)[:5]
    has_batch = max(map(len, shapes.values())) > 2

    def layout(whole: Sequence[int], rows: int) -> Layout:
        def size(n: int) -> int | str:
            if n in whole or n <= 4:
                return n
            return LENGTH if n == length and n >= DEFAULT_LENGTH else min(n, rows)

        firsts = {x[0] for x in shapes.values() if x} - {n for x in shapes.values() for n in x[1:]}
        batch = firsts - {*whole, length} if has_batch else set()
        return {
            k: tuple(min(n, 2) if n in batch else size(n) for n in x) for k, x in shapes.items()
        }

    def elements(found: Layout) -> int:
        return sum(Argument(shape).size for shape in found.values())

    subsets = [kept for n in range(len(large) + 1) for kept in combinations(large, n)]
    found = [layout(kept, rows) for kept in subsets for rows in (4 if has_batch else _ROWS, 16)]
    return sorted((x for x in found if elements(x) <= MOST_RECORDED_ELEMENTS), key=elements)
