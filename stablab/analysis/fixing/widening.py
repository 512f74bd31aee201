"""Computing part of a function in a wider format, and rounding its result once."""

import ast
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from stablab.analysis.fixing import spellings
from stablab.analysis.fixing.editing import Edit, apply, module_name
from stablab.analysis.fixing.moves import Move, distances
from stablab.analysis.fixing.reading import Reading, Site
from stablab.analysis.fixing.template import DoesNotApply
from stablab.analysis.fixing.terms import Term, is_scalar
from stablab.graph.node import ordered

_MOST_PARTS = 12
_TESTS = {"lt", "le", "eq", "ne"}


def widenings(reading: Reading, blamed: Collection[str], wide: str) -> Iterator[Move]:
    """From the smallest part around the blamed lines, up to the whole function."""
    if f"to_{wide}" not in spellings.TEMPLATES[reading.scope.framework] or reading.on_numbers:
        return
    label = wide.replace("_from_", ", from ") + " only" * ("_" in wide)
    distance = distances(reading, blamed)
    steps = [
        site
        for site in reading.sites
        if site.term.args
        and not is_scalar(site.term)
        and not isinstance(site.tree, ast.Name | ast.Tuple)
        and site.term.op not in _TESTS
    ]
    parts = []
    for last in steps:
        inside = ordered([last.term])
        for first in (x for x in steps if x.term in inside and distance[x] <= 1):
            part = {first.term}
            for term in inside:
                if any(arg in part for arg in term.args):
                    part.add(term)
            parts.append((len(part), last, part))
    parts.sort(key=lambda entry: entry[0])
    spread = parts[:: -(-len(parts) // _MOST_PARTS) or 1]
    for _, last, part in spread:
        with suppress(DoesNotApply):
            yield Move(f"widen a part to {label}", _part(reading, last, part, wide))
    with suppress(DoesNotApply):
        yield Move(f"widen the function to {label}", _whole(reading, wide))


def _part(reading: Reading, last: Site, part: set[Term], wide: str) -> str:
    """Widen what enters the part, and narrow what leaves it."""
    make = reading.make
    entries = [
        site
        for site in reading.sites
        if site.parent
        and site.parent.term in part
        and site.term not in part
        and not is_scalar(site.term)
        and site.term.op not in _TESTS
    ]
    like = next((x.term for x in entries if x.term in last.names.values()), None)
    like = like or next(iter(reading.arguments.values()), None)
    if like is None or not entries:
        raise DoesNotApply
    narrow = make("cast", last.term, make("dtype", like))
    inner = [x for x in entries if _within(x, last)]
    widened = {x.term: make(f"to_{wide}", x.term) for x in entries}
    names = {
        widened[x.term]: f"wide_{x.tree.id}" if isinstance(x.tree, ast.Name) else "wide"
        for x in entries
    }
    changes = {x: widened[x.term] for x in entries if x not in inner}
    return apply(
        reading, Edit({**changes, last: narrow}, names, within={x: widened[x.term] for x in inner})
    )


def _within(site: Site | None, outer: Site) -> bool:
    return site is not None and (site is outer or _within(site.parent, outer))


def _whole(reading: Reading, wide: str) -> str:
    scope, make = reading.scope, reading.make
    floats = [name for name in reading.arguments if name not in scope.integers]
    if not floats or not reading.returns:
        raise DoesNotApply
    name = "dtype" if "dtype" not in re.findall(r"(?<![.\w])\w+", reading.text) else "input_dtype"
    template = re.sub(
        r"\b(np|jnp|torch)\.",
        lambda found: module_name(spellings.MODULES[found[1]], scope) + ".",
        spellings.TEMPLATES[scope.framework][f"to_{wide}"],
    )
    lines = [f"{name} = {floats[0]}.dtype"]
    lines += [f"{x} = " + re.sub(r"\bA\b", x, template) for x in floats]
    dtype = make.raw("name", key=object(), name=name, scalar=False)
    changes = {site: make("cast", site.term, dtype) for site in reading.returns}
    return apply(reading, Edit(changes, preamble=lines))
