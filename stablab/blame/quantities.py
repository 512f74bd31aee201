"""The quantities that may drive a fault: those of a blamed step, and of the arguments behind it.

Each is one number for each input, worked out in float64. Which of them a step has follows from its
primitive's traits, and they are named in the words of its source.
"""

import linecache
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from stablab.formats import Array, Format
from stablab.graph.emulate import emulate
from stablab.graph.node import REAL, Node, toposort
from stablab.graph.primitives import ELEMENTWISE, Form, Trait
from stablab.inputs.families import cliffs
from stablab.truth.ladder import Batch, batch_size, subset

# A name, its values as (points, elements), and whether the largest or the smallest of those counts.
_Quantity: TypeAlias = tuple[str, Array, np.ufunc]
_LONGEST_NAME, _MOST_STEPS, _BLOCK_ELEMENTS = 28, 32, 2**20


def of_arguments(batch: Batch, names: Sequence[str]) -> dict[str, Array]:
    """The sizes of some arguments, and how their elements lie."""
    found: list[_Quantity] = []
    with np.errstate(all="ignore"):
        for name in names:
            x = _unmasked(batch[name].astype(np.float64))
            found += _sizes(name, x)
            if x.ndim > 1 and x.shape[-1] > 1:
                width = np.fmax.reduce(x, -1) - np.fmin.reduce(x, -1)
                scaled = x / np.fmax.reduce(np.abs(x), -1, keepdims=True)
                offset = np.abs(scaled.mean(-1)) / scaled.std(-1)
                found += [(f"offset / spread of {name}", offset, np.fmax)]
                found += [(f"range of {name}", width, np.fmax)]
    return _reduced(found)


def of_steps(steps: Sequence[Node], batch: Batch) -> dict[str, Array]:
    """The quantities of these steps, operands first. Those of a loop's turns are merged."""
    steps = [x for x in steps if x.is_float and x.form not in (Form.LEAF, Form.MOVE)][-_MOST_STEPS:]
    wanted = list(dict.fromkeys(x for step in steps for x in (*step.args, step)))
    if not wanted:
        return {}
    order, wide, varying = toposort(wanted), dict[Node, Node](), set[Node]()
    for node in order:
        args, dtype = tuple(wide[x] for x in node.args), REAL if node.is_float else node.dtype
        wide[node] = replace(node, args=args, dtype=dtype)
        if node.op == "input" or not varying.isdisjoint(node.args):
            varying.add(node)
    steps, blocks = [x for x in steps if x in varying], []
    # A library's call is several steps, and its source names only the last.
    inner = {arg for node in order for arg in node.args if arg.origin == node.origin}
    turns = Counter((x.origin, x.op) for x in steps)
    looped = {x for step in steps if turns[step.origin, step.op] > 1 for x in (step, *step.args)}
    size = max(_BLOCK_ELEMENTS // sum(x.size for x in wanted), 1)
    for start in range(0, batch_size(batch), size):
        results = emulate([wide[x] for x in wanted], subset(batch, slice(start, start + size)))
        values = {node: x.astype(np.float64) for node, x in zip(wanted, results, strict=True)}
        with np.errstate(all="ignore"):
            found = [
                x for step in steps for x in _of_operands(step, values, varying, looped, batch)
            ]
            found += [
                x
                for step in steps
                if step not in inner
                for x in _of_result(step, values, looped, batch)
            ]
        blocks.append(_reduced(found))
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def marks(steps: Sequence[Node], batch: Batch, axis: str, fmt: Format) -> dict[str, float]:
    """The format's cliffs that lie on an axis, if that is the operand of an exponential."""
    operands = ((x.args[0], x) for x in steps if x.traits & Trait.EXPONENTIATES)
    names = [_name(operand, batch, step) for operand, step in operands]
    plain = (size for name in names if name for size in (name, f"|{name}|"))
    if not any(axis in (size, *_extremes(size)) for size in plain):
        return {}
    return {name: cliffs(fmt)[name] for name in ("exp overflows", "exp underflows")}


def _of_operands(
    step: Node, values: Mapping[Node, Array], varying: set[Node], looped: set[Node], batch: Batch
) -> Iterator[_Quantity]:
    for operand in (x for x in step.args if x.is_float and x in varying):
        if not (name := _name(operand, batch, step)):
            continue
        x = _unmasked(values[operand])
        if step.traits & Trait.NORMWISE and operand is step.args[0]:
            yield f"condition number of {name}", _condition(x), np.fmax
        if step.traits & Trait.PRODUCT:
            running = np.cumprod(np.abs(x), step.params["axis"])
            yield f"smallest running product of {name}", running, np.fmin
            yield f"largest running product of {name}", running, np.fmax
        yield from _sizes(name, x, operand in looped)
        if step.traits & (Trait.SINGULAR_AT_1 | Trait.LOGARITHM | Trait.ADDS):
            yield f"distance of |{name}| from 1", np.abs(1 - np.abs(x)), np.fmin


def _of_result(
    step: Node, values: Mapping[Node, Array], looped: set[Node], batch: Batch
) -> Iterator[_Quantity]:
    if not (name := _name(step, batch)):
        return
    result = values[step]
    if step.traits & Trait.ADDS:
        terms = [np.abs(values[x]) for x in step.args]
        if step.form in ELEMENTWISE:
            a, b = (x.reshape(len(x), *(1,) * (result.ndim - x.ndim), *x.shape[1:]) for x in terms)
            largest, least = np.fmax(a, b), np.fmin(a, b)
            yield f"ratio of the terms of {name}", np.where(least, largest / least, 1), np.fmax
        else:
            largest = terms[0].max(step.params["axis"], keepdims=True)
        yield f"largest term / |{name}|", largest / np.abs(result), np.fmax
    yield from _sizes(name, result, step in looped)


def _sizes(name: str, x: Array, is_looped: bool = False) -> Iterator[_Quantity]:
    for own, values in ((name, x), (f"|{name}|", np.abs(x))):
        if x[0].size == 1 and not is_looped:
            yield own, values, np.fmax
        else:
            yield from ((k, values, extreme) for k, extreme in _extremes(own).items())


def _extremes(name: str) -> dict[str, np.ufunc]:
    return {f"largest {name}": np.fmax, f"smallest {name}": np.fmin}


def _unmasked(x: Array) -> Array:
    return np.where(x == -np.inf, np.nan, x)


def _condition(matrices: Array) -> Array:
    is_finite = np.all(np.isfinite(matrices), axis=(-2, -1), keepdims=True)
    sizes = np.linalg.svd(np.where(is_finite, matrices, 0), compute_uv=False)
    return sizes[..., 0] / sizes[..., -1]


def _reduced(quantities: Sequence[_Quantity]) -> dict[str, Array]:
    found: dict[str, Array] = {}
    for name, values, extreme in quantities:
        own = extreme.reduce(values.reshape(len(values), -1), axis=1)
        found[name] = extreme(found[name], own) if name in found else own
    return found


def _name(node: Node, batch: Batch, user: Node | None = None) -> str | None:
    """What the source calls a node: an argument, the variable that holds it, or its expression."""
    while node.op in ("cast", "detach", "reshape", "view"):
        node = node.args[0]
    if node.op == "input":
        return node.params["name"]
    if not (origin := node.origin):
        return None
    if user and user.origin == origin:  # a step inside a library's call has no source
        return f"{node.op} in {origin.call}" if origin.call and node.form is not Form.MOVE else None
    if not origin.columns:
        return origin.call or None
    line, (start, end) = linecache.getline(origin.file, origin.line).encode(), origin.columns
    before, text, after = (
        x.decode(errors="ignore") for x in (line[:start], line[start:end], line[end:])
    )
    assigned = re.fullmatch(r"\s*(\w+) *= *", before)
    if assigned and assigned[1] not in batch and not after.partition("#")[0].strip():
        return assigned[1]
    return _shortened(text) or f"{node.op} on line {origin.line}"  # its source may be unreadable


def _shortened(expression: str) -> str:
    """An expression without the contents of its deepest brackets, as far as it takes to fit."""
    if len(expression) <= _LONGEST_NAME:
        return expression
    depths = np.cumsum([(c in "([") - (c in ")]") for c in expression])
    outer = np.minimum(depths, np.append(0, depths[:-1]))  # a bracket is outside itself
    for depth in range(outer.max(initial=0), -1, -1):
        kept = (c if n <= depth else "…" for c, n in zip(expression, outer, strict=True))
        if len(text := re.sub("…+", "…", "".join(kept))) <= _LONGEST_NAME:
            return text
    return f"{text[: _LONGEST_NAME - 1]}…"
