"""Moving the origin to the data, before products that cancel when the data lie far from it.

Distances, areas and covariances do not depend on the origin, and a centroid moves with it. Both
are proposed, and verification tells which this function is, if either.
"""

import ast
from collections.abc import Collection, Iterator

from stablab.commands.fix.dialects import TEMPLATES
from stablab.commands.fix.editing import Edit, as_source
from stablab.commands.fix.masks import is_mask
from stablab.commands.fix.reading import Reading
from stablab.commands.fix.terms import AxisArguments, Term
from stablab.graph.node import toposort

MOVED_ORIGIN = "move the origin"
_PRODUCTS = {"mul", "square", "matmul", "outer"}
_ON_ROWS = {"sum", "mean", "matmul", "opaque"}
# The point of the data's bounding box that is nearest to zero makes no coordinate larger.
_ORIGINS = ("mean", "nearest_zero", "nearest_zero_or_empty")


def centrings(reading: Reading) -> Iterator[Edit]:
    """Each way to subtract an origin from the arguments first."""
    steps = toposort(site.term for site in reading.sites)
    used = {x for step in steps if _subtracts_products(step) for x in toposort([step])}
    arrays = {k: x for k, x in reading.arguments.items() if x in used and not is_mask(reading, x)}
    if not arrays or not reading.returns or _ON_ROWS.isdisjoint(x.op for x in used):
        return
    trees = list(ast.walk(reading.function))
    is_moved = any(x.op == "sub" and _is_centred(x, arrays.values()) for x in steps)
    if is_moved or any(isinstance(x, ast.Name) and x.id == "origin" for x in trees):
        return
    make, start = reading.make, reading.sites[0]
    axes = [x.axis.along for x in steps if x.op in ("sum", "mean") and x.axis and x.axis.along]
    of_points = AxisArguments("0")
    has_rows = any(isinstance(x, ast.Subscript | ast.MatMult) for x in trees)
    along = axes[0] if axes else "0" if has_rows else None
    own = AxisArguments(along, None if along in ("0", None) else "True")

    def origin(op: str, array: Term, axis: AxisArguments) -> str:
        return as_source(reading, start, make("detach", make(op, array, axis=axis)))

    for op in (x for x in _ORIGINS if x in TEMPLATES[reading.scope.framework]):
        yield Edit({}, preamble=[f"{k} = {k} - {origin(op, x, own)}" for k, x in arrays.items()])
        lines = [f"origin = {origin(op, [*arrays.values()][-1], of_points)}"]
        lines += [f"{name} = {name} - origin" for name in arrays]
        if len(arrays) > 1:
            yield Edit({}, preamble=lines)
        moved = make.raw("name", key=object(), name="origin", scalar=False)
        yield Edit({x: make("add", moved, x.term) for x in reading.returns}, preamble=lines)


def _is_centred(difference: Term, arrays: Collection[Term]) -> bool:
    """Whether it takes from an argument something that is computed from that argument."""
    array, origin = difference.args
    return array in arrays and array in toposort([origin])


def _subtracts_products(term: Term) -> bool:
    def is_product(step: Term) -> bool:
        return step.op in _PRODUCTS and not any(x.is_scalar for x in step.args)

    return term.op == "sub" and all(any(map(is_product, toposort([x]))) for x in term.args)
