"""Single elements of a large graph's truth: their decimals, and a check by the slower rungs."""

from dataclasses import replace
from decimal import Context, Decimal

import numpy as np

from stablab.formats import Array, Format
from stablab.graph.cones import cone
from stablab.graph.node import Node
from stablab.truth.exact import INFINITE, KNOWN, UNRESOLVED, Exact
from stablab.truth.ladder import Batch, Goal, enclose
from stablab.truth.program import Program

_DIGITS = 22
_EXACTLY = Context(prec=2000)


def with_decimals(exact: Exact, fmt: Format) -> Exact:
    """The values with those of their decimals that the radius leaves right, to one in the last."""
    rests = exact.offset * fmt.ulp(np.nan_to_num(exact.near))
    decimals = np.frompyfunc(_decimal, 4, 1)(exact.near, rests, exact.radii, exact.state)
    return replace(exact, decimals=np.asarray(decimals, object))


def _decimal(near: float, rest: float, radius: float, state: int) -> str:
    if state >= INFINITE:
        return str(near) if state == INFINITE else ""
    value = _EXACTLY.add(Decimal(near), Decimal(rest))
    if not (value or radius):
        return "0"
    places = [value.adjusted() - _DIGITS] * bool(value) + [Decimal(2 * radius).adjusted()] * bool(
        radius
    )
    place = max(places) + 1
    rounded = value.quantize(Decimal(1).scaleb(place), context=_EXACTLY)
    return f"{rounded if rounded else abs(rounded):e}"


def confirmed(
    output: Node, point: Batch, element: int, known: Exact, fmt: Format, most_operations: int
) -> Exact:
    """One element by mpmath, if it depends on few enough operations; else as it is `known`.

    Raises if the two enclosures do not meet, which would be a fault of ours.
    """
    if (part := cone(output, element, most_operations)) is None or not part.boxes:
        return known
    program = Program([part.output], rewrite=False)
    (found,) = enclose(program, part.inputs_from(point), Goal(fmt, True, max_bits=512)).outputs
    found = found.map(np.ravel)
    if found.state[0] != KNOWN or found.depends_on_order().any():
        return known
    gap: Array = np.abs(found.near - known.near) - np.spacing(np.abs(found.near))
    if known.state[0] != UNRESOLVED and (gap > known.radii).any():
        raise RuntimeError(f"two rungs of the truth disagree at element {element} of {output}")
    return found
