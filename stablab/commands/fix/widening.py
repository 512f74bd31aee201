"""Computing part of a function in a wider format, and rounding its result once."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce

from stablab.commands.fix import dialects
from stablab.commands.fix.editing import Edit, Text, apply, filled, pruned, put, renamed
from stablab.commands.fix.masks import is_mask
from stablab.commands.fix.moves import Move, distances
from stablab.commands.fix.reading import Reading, Site, dotted
from stablab.commands.fix.template import DoesNotApply
from stablab.commands.fix.terms import TESTS, Term, Terms
from stablab.formats import Format
from stablab.graph.node import toposort

_MOST_PARTS = 12
_WIDER = re.compile(r"float(32|64)\)?$|else None$|^wide$")
_PROMOTES = {"add", "sub", "mul", "div", "pow", "maximum", "minimum", "where"}
_TYPE, _AXIS = r"wide|\w+\.float64|\w+\.promote_types\([^()]*\)", r"[\w=-]+"
# The casts are printed to take integers, lists and Python numbers too. These need float arrays.
_PLAINER = {
    r"promote_types\((\w+)\.dtype, \w+\.result_type\((\w+), 1\.0\)\)": r"result_type(\2, 1.0 * \1)",
    r"(result_type\(\w+, )1\.0 \* ": r"\1",
    r"\w+\.result_type\(([\w.\[\]]+), 1\.0\)": r"\1.dtype",
    r"(result_type\(\w+(?:, \w+)+), 1\.0\)": r"\1)",
    r"\w+\.as\w*array\((\w+), (?=wide|'float32'|\w+\.(?:float64|promote_types))": r"\1.astype(",
    r"\w+\.as_tensor\((\w+), dtype=\w+\.float64\)": r"\1.double()",
    r"\w+\.as_tensor\((\w+), dtype=(?=wide|\w+\.promote_types)": r"\1.to(",
    # A reduction that accumulates in the wide format makes no wide copy.
    rf"(\.(?:sum|mean|cumsum)\(\w+)\.astype\(({_TYPE})\)((?:, {_AXIS})*)\)": r"\1\3, dtype=\2)",
    rf"\.to\(({_TYPE})\)(\.(?:sum|mean|cumsum)\({_AXIS}(?:, {_AXIS})*)\)": r"\2, dtype=\1)",
}
_ABOUT_TYPES = {"result_type", "promote_types", "finfo", "dtype", "device"}
_MOST_IN_A_LINE = 3  # arrays
_LONG = 50  # characters
_COMMON = {"float32": "at_least_float32", "float64": "float64"}  # for several arrays at once
_BACK = re.compile(r"(dtype|result_type\(.*, 1\.0\)+)$")


@dataclass(frozen=True)
class Widening:
    """A wider format to compute in, perhaps only for inputs of one format."""

    to: Format
    only_from: Format | None = None


def widenings(reading: Reading, blamed: Collection[str], widening: Widening) -> Iterator[Move]:
    """The ways to widen: from the smallest part around the blamed lines to the whole function."""
    wide = label = widening.to.name  # as the dialects' templates spell it, and in words
    if source := widening.only_from:
        wide, label = f"{wide}_from_{source.name}", f"{label}, from {source.name} only"
    if f"to_{wide}" not in dialects.TEMPLATES[reading.scope.framework] or reading.on_numbers:
        return
    distance, casts = distances(reading, blamed), _casts(reading)
    move = partial(Move, is_last_resort=(reading.scope.framework, wide) == ("torch", "float64"))
    with suppress(DoesNotApply):
        yield move(f"widen its casts to {label}", _recast(reading, wide), widens="part")
    steps = [
        site
        for site in reading.sites
        if site.term.args
        and not site.term.is_scalar
        and not isinstance(site.tree, ast.Name | ast.Tuple)
        and site.term.op not in TESTS
        and site not in casts
        and not _names_a_type(site)
    ]
    parts = []
    for last in steps:
        inside = toposort([last.term])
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
            yield move(f"widen a part to {label}", _part(reading, last, part, wide), widens="part")
    with suppress(DoesNotApply):
        text = _whole(reading if source else _uncast(reading), wide)
        yield move(f"widen the function to {label}", text, widens="function")


def plainer(text: str, original: str, works: Callable[[str], bool]) -> str:
    """The text with its new casts spelled as briefly as still `works` for every caller."""
    old = set(original.split("\n"))
    for pattern, short in _PLAINER.items():
        new = "\n".join(x if x in old else re.sub(pattern, short, x) for x in text.split("\n"))
        text = new if new != text and works(new) else text
    return text


def _names_a_type(site: Site | None) -> bool:
    """Whether it is, or is inside, an expression for a dtype or the like."""
    if site is None:
        return False
    name = getattr(getattr(site.tree, "func", site.tree), "attr", "")
    return name in _ABOUT_TYPES or _names_a_type(site.parent)


def _operand(tree: ast.AST) -> ast.expr | None:
    """What a cast to float32, to float64 or back to some `dtype` is applied to."""
    match tree:
        case ast.Call(ast.Attribute(array, "float" | "double"), []):
            return array
        case ast.Call(ast.Attribute(array, "astype" | "to"), [dtype]):
            return array if any(x.search(ast.unparse(dtype)) for x in (_WIDER, _BACK)) else None
        case ast.Call(ast.Attribute(_, "asarray" | "asanyarray"), [array, dtype]):
            return array if _WIDER.search(ast.unparse(dtype)) else None
        case ast.IfExp(_, body, array) if inner := _operand(body):
            return array if ast.dump(inner) == ast.dump(array) else None
    return None


def _widens(cast: Site) -> bool:
    return not _BACK.search(ast.unparse(cast.tree).removesuffix(")"))


def _casts(reading: Reading) -> dict[Site, Site]:
    """Each cast between floats that the function has already, with its operand."""
    found, settings, integers = {}, reading.scope.settings, reading.scope.integers
    for site in reading.sites:
        operand = reading.at.get(_operand(site.tree))  # type: ignore[arg-type]
        if operand is None or operand.term.op in TESTS:
            continue
        outer = site.parent and site.parent.tree
        is_a_branch = isinstance(outer, ast.IfExp) and _operand(outer)
        is_asked_for = any(ast.unparse(x) in settings for x in getattr(site.tree, "args", ()))
        if not (is_a_branch or is_asked_for or ast.unparse(operand.tree) in integers):
            found[site] = operand
    return found


def _recast(reading: Reading, wide: str) -> str:
    """The function's own widenings, taken further."""
    casts = {site: operand for site, operand in _casts(reading).items() if _widens(site)}
    changes = {
        site: reading.make(f"to_{wide}", operand.term)
        for site, operand in casts.items()
        if not any(_within(site.parent, outer) for outer in casts)
    }
    if not changes:
        raise DoesNotApply
    return apply(reading, Edit(changes))


def _uncast(reading: Reading) -> Reading:
    """The function without its own widenings, which widening all of it makes redundant."""
    if not any(map(_widens, _casts(reading))):
        return reading
    plain = reading
    while casts := _casts(plain):
        site, operand = next(iter(casts.items()))
        source = ast.get_source_segment(plain.text, operand.tree) or ""
        plain = Reading(put(plain.text, *Text(plain.text).span(site.tree), source), reading.scope)
    text = re.sub(r"(?m)^[ \t]*(\w+) = \1\n", "", pruned(plain.text, reading))
    copies = dict(re.findall(r"(?m)^\s*(wide\w*) = (\w+)$", text))
    return Reading(renamed(text, {}, copies), reading.scope)


def _part(reading: Reading, last: Site, part: set[Term], wide: str) -> str:
    """Widen what enters the part, and narrow what leaves it."""
    make, looped = reading.make, _set_by_loops(reading, part)
    entries = [
        site
        for site in reading.sites
        if site.parent
        and site.parent.term in part
        and site.term not in part
        and not site.term.is_scalar
        and site.term.op not in TESTS
        and not _names_a_type(site)
        and not (site.term.op == "name" and site.term.name in looped)
    ]
    integers = [x for k, x in reading.arguments.items() if k in reading.scope.integers]
    named = [x.term for x in entries if x.term in last.names.values()]
    if len(named) < len(entries):
        named = [x for x in toposort([last.term]) if x in reading.arguments.values()] or named
    named = named or [x.term for x in entries]
    floats = [x for x in dict.fromkeys(named) if x not in integers]
    if not floats or not entries:
        raise DoesNotApply
    narrow = make("cast", last.term, dtype := _common_type(floats, make))
    if last.parent in _casts(reading) and not _widens(last.parent):  # that will round it
        narrow = last.term
    uses = Counter(x.term for x in entries)
    entries = _unpromoted(reading, entries, part, uses)
    widened = {x.term: make(f"to_{wide}", x.term) for x in entries}
    if floats[1:] and wide in _COMMON:
        common = make(_COMMON[wide], dtype)
        for term in (x for x in widened if x in reading.arguments.values() or wide == "float32"):
            op = "convert" if term in reading.arguments.values() else "cast"
            widened[term] = make(op, term, common)
    names = {widened[x.term]: _wide_name(x.tree) for x in entries}
    if floats[1:]:
        names[dtype] = "dtype"
        names |= {make(_COMMON["float32"], dtype): "wide"} if len(widened) > 1 else {}
    names |= _long_results([last])
    new = {}
    for site in entries:
        step = site.parent or site
        if site.term in reading.elements and step.term.op == "square" and step is not last:
            new[step] = make("square", widened[site.term])  # a comprehension has no temporaries
        else:
            new[site] = widened[site.term]
    within = {site: x for site, x in new.items() if _within(site, last)}
    changes = {site: x for site, x in new.items() if site not in within}
    return apply(reading, Edit({**changes, last: narrow}, names, within=within))


def _wide_name(tree: ast.expr) -> str:
    """`wide_k` for `k`, and for `k.T` or `self.k`."""
    names = [x for x in (dotted(tree) or "").split(".") if x not in ("", "self", "T", "mT")]
    return "_".join(["wide", *names[-1:]])


def _long_results(sites: list[Site]) -> dict[Term, str]:
    """A name for what is returned, where it leaves no room on its line for a cast."""
    returned = (x for x in sites if x.parent is None and isinstance(x.statement, ast.Return))
    return {x.term: "result" for x in returned if len(ast.unparse(x.tree)) > _LONG}


def _unpromoted(
    reading: Reading, entries: list[Site], part: set[Term], uses: Counter[Term]
) -> list[Site]:
    """The entries that need a cast: one beside a wide operand is promoted without.

    One that enters twice keeps its cast, so that its two gradients are added in the wide format.
    """
    wide = part | {term for term, count in uses.items() if count > 1}
    for site in sorted(entries, key=lambda x: is_mask(reading, x.term)):
        step = site.parent.term if site.parent else site.term
        if step.op not in _PROMOTES or wide.isdisjoint(step.args[step.op == "where" :]):
            wide.add(site.term)
    return [x for x in entries if x.term in wide]


def _common_type(arrays: list[Term], make: Terms) -> Term:
    """The float format that arithmetic on all of them has, as the original's result did."""
    return reduce(lambda a, b: make("promote", a, b), arrays[1:], make("float_type", arrays[0]))


def _set_by_loops(reading: Reading, part: set[Term]) -> set[str]:
    """The names that a loop computes from the part, and which are wide already."""
    loops = ([*ast.walk(x)] for x in ast.walk(reading.function) if isinstance(x, ast.For))
    return {
        tree.id
        for trees in loops
        if any(x in reading.at and reading.at[x].term in part for x in trees)
        for tree in trees
        if isinstance(tree, ast.Name) and isinstance(tree.ctx, ast.Store)
    }


def _within(site: Site | None, outer: Site) -> bool:
    return site is not None and (site is outer or _within(site.parent, outer))


def _whole(reading: Reading, wide: str) -> str:
    scope, make = reading.scope, reading.make
    floats = [name for name in reading.arguments if name not in scope.integers]
    if not floats or not reading.returns:
        raise DoesNotApply
    taken = {getattr(x, "id", None) for x in ast.walk(reading.function)} | {*scope.settings}
    name = "input_dtype" if "dtype" in taken else "dtype"
    templates = dialects.TEMPLATES[scope.framework]
    takes_many = scope.framework != "torch"
    common = filled(
        templates["float_type"], scope, A=", ".join(floats if takes_many else floats[:1])
    )
    for other in [] if takes_many else floats[1:]:
        common = filled(templates["promote"], scope, A=common, B=other)
    lines = [f"{name} = {common}"]
    template, target = templates[f"to_{wide}"], ""
    if floats[1:] and wide in _COMMON:
        template, target = templates["convert"], filled(templates[_COMMON[wide]], scope, A=name)
        if wide == "float32" and "wide" not in taken:
            lines, target = [*lines, f"wide = {target}"], "wide"
    widened = {x: filled(template, scope, A=x, B=target) for x in floats}
    together = f"{', '.join(widened)} = {', '.join(widened.values())}"
    is_short = len(widened) <= _MOST_IN_A_LINE and " if " not in together
    lines += [together] if is_short else [f"{x} = {cast}" for x, cast in widened.items()]
    dtype = make.raw("name", key=object(), name=name, scalar=False)
    casts = _casts(reading)  # one that ends the function is replaced
    changes = {site: make("cast", casts.get(site, site).term, dtype) for site in reading.returns}
    return apply(reading, Edit(changes, _long_results(reading.returns), lines))
