"""Comments for the rewrites that a later reader would otherwise simplify away."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress

from stablab.commands.fix.editing import Text
from stablab.commands.fix.reading import parsed
from stablab.commands.fix.template import DoesNotApply

_TAYLOR = "highest power first, cut at float64's precision."
# For each rule, what marks the statement to explain, and the comment.
REASONS = {
    "series near zero": (
        r"^series\d* = ",
        f"Near 0 the formula, or its gradient, cancels. Its Taylor series there,\n{_TAYLOR}",
    ),
    "series at infinity": (
        r"^series\d* = ",
        f"Far from 0 the formula loses its digits. Its series at infinity,\n{_TAYLOR}",
    ),
    "Stirling's series for a difference": (
        r"^large\d* = ",
        "Large log-gammas cancel, so Stirling's series is subtracted term by term.",
    ),
    "double where": (
        r"^safe\w* = ",
        "A NaN in the branch that is not taken would still reach the gradient.",
    ),
    "zero guard": (
        r"^zero\d* = |log\(\w+\.where|isneginf",
        "Keep the singular point out of it, where the value or the gradient is NaN.",
    ),
    "mask first": (
        r"where\(|masked_fill|tril",
        "Mask first, or a NaN from a masked element gets through.",
    ),
    "finite shift": (r"^shift\d* = ", "If all so far is masked, -inf - -inf would be NaN."),
    "saturate": (
        r"^capped\d* = ",
        "The gate saturates well before this; its power would overflow.",
    ),
    "scaled norm": (
        r"^peak\d* = ",
        "Scale by the largest element, so that no square overflows or underflows.",
    ),
    "log1p of all but the largest": (
        r"^largest\d* = ",
        "The largest term is exactly 1, and would swallow the rest, so log1p adds it.\n"
        "Terms that tie with it stay in the rest.",
    ),
    "move the origin": (
        r"^origin = |^(\w+) = \1 - ",
        "The products cancel far from the origin, so move it next to the data.",
    ),
    "centred moments, from a shifted origin": (
        r"^shifted\d* = ",
        "This shift is exact for close values, unlike one by their rounded mean.",
    ),
    "project first": (
        r"^size\d* = ",
        "The two products cancel for nearly parallel vectors; the rejection does not.",
    ),
    "angle by atan2": (r"a(rc)?tan2\(", "Unlike arccos, this is accurate near 0 and pi."),
    "factor before inverting": (
        r"^backwards\d* = ",
        "The reversed matrix's factor gives the inverse's, without forming the inverse.",
    ),
    "Joseph's form": ("", "Joseph's form, which stays positive definite under rounding."),
    "expm1": (r"where\(.* < -1,", "Far below 0, the gradient of expm1 cancels and exp's does not."),
    "log cosh": (r"^s(ize|mall)\d* = ", "cosh rounds to 1 near 0, and overflows far from it."),
    "log of a sum, by sign": (r"where\(", "Each form is free of cancellation on its own side."),
    "conjugate, by sign": (r"where\(", "Where the difference cancels, use its conjugate."),
    "sigmoid through its log": (r"exp\(", "Through the log, the gradient keeps its tail."),
    "tanh by its tail": (
        r"^tail\d* = ",
        "The gradient of tanh cancels in the tails.",
    ),
    "filling that fits": (r"finfo", "A larger filling does not fit in float16."),
    "log-space product": (r"log\w*\(", "Sum the logs, since the product may leave the range."),
    "sum to product": (r"sin\(", "The difference as a product, which does not cancel."),
    "difference of angles": (
        r"a(rc)?tan2\(",
        "The difference as one angle, which does not cancel.",
    ),
    "conjugate": (
        r"/ \(.*(root|sqrt|cbrt).* \+ |/ \(.* \+ .*(root|sqrt)",
        "Multiplied by its conjugate, the difference does not cancel.",
    ),
    "half angle": (r"sinh?\(|tan\(", "By the half angle, which does not cancel near 0."),
    "scale first": (r"@|sqrt|\*\*", "Scale first, or the product overflows."),
    "differences of exponents, in quadratic memory": (
        r"^gaps\d* = ",
        "One exponent for each pair of steps, so that no factor overflows.\n"
        "This takes memory for the square of the length.",
    ),
    "angle addition": (r"sin\(", "By angle addition, since the difference cancels."),
    "difference of CDFs in log space": (
        r"^flip\d* = ",
        "Subtract in log space and in the lower tail, where neither CDF rounds to 1.",
    ),
}
# The same, for statements that any rule may write.
_ANYWHERE = {
    r"^applies\d* = ": "Outside this region, the plain formula is as good or better.",
    r"promote_types\(.*float32\)|\.float\(\) if |'float32' if ": (
        "Half precision is not enough here, so compute in float32 and round once."
    ),
    r"^(?!.*is_tensor).*(\.double\(\)|\.float64\))": (
        "Narrower formats are not enough here, so compute in float64 and round once."
    ),
    r"\b1e-307\b": "1e-307 is about the smallest normal float64.",
    r"\b1e-37\b": "1e-37 is about the smallest normal float32.",
    r"^(\w+) = (\w+\.as\w+\(\1(\)|, (dtype=)?\w+\.result_type\()|\1 \* 1\.0 if)": (
        "Integers, lists and Python numbers work as before."
    ),
}


def explained(old: str, new: str, rules: Iterable[str]) -> str:
    """The new text, with the reason for each of these rules that has one."""
    for rule in dict.fromkeys(rules):
        if rule in REASONS:
            new = commented(old, new, *REASONS[rule])
    for mark, comment in _ANYWHERE.items():
        if _count(mark, new) > _count(mark, old):  # else it is the user's own, on a changed line
            new = commented(old, new, mark, comment)
    return new


def commented(old: str, new: str, mark: str, comment: str, last: bool = False) -> str:
    """The new text, with a comment above the first, or `last`, new statement that has the mark."""
    known = {ast.dump(x) for x in _statements(old)}
    added = (x for x in _statements(new) if ast.dump(x) not in known)
    found = [x for x in added if re.search(mark, ast.unparse(x))]
    if not found or not comment:
        return new
    with suppress(DoesNotApply):
        lines = [f"# {line}" for line in comment.split("\n")]
        start, _, inserted = Text(new).insertion(found[-1 if last else 0], lines)
        return new[:start] + inserted + new[start:]
    return new


def _count(mark: str, text: str) -> int:
    return sum(len(re.findall(mark, ast.unparse(x))) for x in _statements(text))


def _statements(text: str) -> list[ast.stmt]:
    simple = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr
    found = (x for x in ast.walk(parsed(text)) if isinstance(x, simple))
    return sorted(found, key=lambda x: x.lineno)
