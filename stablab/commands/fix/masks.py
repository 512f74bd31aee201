"""Rewrites that keep inf and NaN out of masked elements, and numbers within their format."""

import ast
import re
from collections.abc import Iterator

from stablab.commands.fix.editing import Edit
from stablab.commands.fix.reading import Reading, Site
from stablab.commands.fix.terms import TESTS, Term
from stablab.formats import FLOAT16
from stablab.graph.node import toposort

# Operations that can overflow or have a singularity: which operand does it, and a harmless value.
HAZARDS = {
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh", "log1p", "asin", "acos", "atanh"], (0, 0)),
    **dict.fromkeys(["log", "log2", "log10", "sqrt", "pow", "lgamma"], (0, 1)),
    "div": (1, 1),
}
_MASK_WORDS = re.compile(r"mask|valid|keep|tri[lu]", re.IGNORECASE)
_PEAKS = {"max", "maximum", "logsumexp", "logaddexp"}


def is_mask(reading: Reading, term: Term) -> bool:
    """Whether it is likely to hold only zeros and ones."""
    if term.is_scalar:
        return False
    if term.op == "name":
        return term.name in reading.scope.integers or bool(_MASK_WORDS.search(term.name))
    if term.op == "opaque":
        tree = site.tree if (site := reading.first_site.get(term)) else None
        last = getattr(getattr(tree, "func", tree), "attr", "")
        return bool(_MASK_WORDS.search(last)) or any(is_mask(reading, x) for x in term.args[:1])
    if term.op in ("mul", "sub"):
        return all(x.number == 1 or is_mask(reading, x) for x in term.args)
    return term.op in TESTS or term.op == "tril"


def hazardous_operand(reading: Reading, site: Site) -> Site | None:
    """The operand with which this step may overflow or meet a singularity."""
    if site.term.op not in HAZARDS:
        return None
    operand = site.term.args[HAZARDS[site.term.op][0]]
    sites = (x for x in reading.sites if x.parent is site and x.term is operand)
    return None if operand.is_scalar else next(sites, None)


def mask_first(reading: Reading, site: Site) -> Iterator[Edit]:
    """Mask what goes into an `exp` or a `log`, since inf times a zero weight is NaN."""
    if (operand := hazardous_operand(reading, site)) is None or operand.term.op == "where":
        return
    make = reading.make
    harmless = make.number(HAZARDS[site.term.op][1])
    for mask in _later_masks(reading, site.term):
        masked = make("where", as_test(reading, mask), operand.term, harmless)
        for place in dict.fromkeys([reading.first_site[operand.term], operand]):
            if place is operand or place.parent is None:  # where it is used, or assigned
                yield Edit({place: masked})


def as_test(reading: Reading, mask: Term) -> Term:
    """A mask as the condition of a `where`, which in PyTorch must be boolean."""
    if mask.op in TESTS or reading.scope.framework != "torch":
        return mask
    return reading.make("nonzero", mask)


def _later_masks(reading: Reading, step: Term) -> list[Term]:
    """The masks that multiply what a step leads to, or go into a call beside it."""
    found = []
    for later in toposort(site.term for site in reading.sites):
        if later.op in ("mul", "opaque"):
            others = [x for x in later.args if step not in toposort([x])]
            if len(others) < len(later.args):
                found += [x for x in others if is_mask(reading, x)]
    return list(dict.fromkeys(found))


def finite_shift(reading: Reading, site: Site) -> Iterator[Edit]:
    """Shift by 0 where the maximum is -inf, as in a block that is all masked."""
    if (peak := _shift_of(site)) is None:
        return
    make = reading.make
    uses = [x for x in reading.sites if x.term is peak and x.parent and _shift_of(x.parent) is peak]
    if uses and uses[0].parent is site:
        shift = make("where", make("isneginf", peak), make.number(0), peak)
        yield Edit(dict.fromkeys(uses, shift), {shift: "shift"})


def _shift_of(site: Site) -> Term | None:
    """The maximum that this step subtracts."""
    if site.term.op != "sub" or isinstance(site.tree, ast.Name):
        return None
    peak = inner = site.term.args[1]
    while inner.op in ("detach", "opaque") and inner.args:  # such as a new axis
        inner = inner.args[0]
    return peak if inner.op in _PEAKS else None


def huge_fillings(reading: Reading, site: Site) -> Iterator[tuple[Site, Term]]:
    """Each constant such as -1e9 that this step fills with, and the array that it fills."""
    arrays = [x for x in site.term.args if not x.is_scalar and not is_mask(reading, x)]
    if site.term.op == "where" and arrays:
        for filling in (x for x in reading.sites if x.parent is site):
            if filling.term.op == "const" and filling.term.exact < -FLOAT16.max:
                yield filling, arrays[-1]


def filling_that_fits(reading: Reading, site: Site) -> Iterator[Edit]:
    """Fill with the format's lowest number, in place of a constant that float16 cannot hold."""
    for filling, array in huge_fillings(reading, site):
        yield Edit({filling: reading.make("lowest", array)})
        yield Edit({filling: reading.make("at_least_lowest", array, filling.term)})


def saturating_cast(reading: Reading, site: Site) -> Iterator[Edit]:
    """Give the format's largest number where a cast to another array's format overflows."""
    match site.tree:
        case ast.Call(ast.Attribute(_, "to" | "astype"), [ast.Attribute(_, "dtype") as dtype]):
            is_clamped = site.parent and site.parent.term.op in ("minimum", "clip")
            if dtype in reading.at and not (is_clamped or is_mask(reading, site.term)):
                yield Edit({site: reading.make("saturated", site.term, reading.at[dtype].term)})
