"""Names and numbers, written the same way in every kind of report."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal
from pathlib import PurePath
from typing import Any

import numpy as np

from stablab.formats import FORMATS
from stablab.imports import split_target
from stablab.inputs import literals
from stablab.results.rows import REACHES, VERDICTS, Number, Row, is_complex, is_stored

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # or not UTF-8
NOT_CERTIFIED = "not certified"
WHY_NOT_CERTIFIED = (
    "the reference is the function's own run in float64, so a fault that both share is missed, "
    "and float64 is not judged"
)


def certification(rows: Iterable[Row], mark: str = f" ({NOT_CERTIFIED})") -> str:
    """The mark if any of the rows is not certified, and else nothing."""
    return "" if all(row.certified for row in rows) else mark


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal."""

    def spelled(found: re.Match[str]) -> str:
        code = ord(found[0])
        is_byte = code <= 0xFF or 0xDC80 <= code <= 0xDCFF
        return f"\\x{code & 0xFF:02x}" if is_byte else f"\\u{code:04x}"

    return _CONTROL.sub(spelled, text)


def listed(words: Sequence[str], last: str = "and") -> str:
    """A list such as "a, b and c"."""
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def witness_faults(row: Row) -> list[str]:
    """The exception that a row's function raised, or else its kinds, with the witness's first."""
    return [row.exception.partition(":")[0]] if row.exception else row.kinds


def faults(row: Row) -> list[str]:
    """What goes wrong where a row fails: at its first region's edge, or else at its witness."""
    if row.exception:
        return witness_faults(row)
    if row.verdict in ("stable", "undecided"):
        return []
    first, others = row.kinds_where[:1], row.kinds_where[1:]
    # Separate spans may fail for separate reasons.
    if row.verdict == "unstable" and row.regions and len(row.regions[0].spans) > 1:
        return first + [kind for kind in others if kind != "ill-conditioned"][:2]
    return first


def ulps(value: Number | None) -> str:
    """An error in at most five characters."""
    if value is None:
        return "-"
    number = float(value)
    if not math.isfinite(number):
        return "inf"
    if number < 9.95:
        return f"{number:.1f}"
    return (
        f"{number:.0f}" if number < 9999.5 else f"{number:.0e}".replace("e+0", "e").replace("+", "")
    )


def worst_error(row: Row) -> str:
    """The largest error in ulps, or the kind of non-number that came back."""
    if not row.nonfinite and row.max_ulp == "inf":  # beside a float64 zero, too many to count
        return "huge"
    if not row.nonfinite or row.witness is None:
        return ulps(row.max_ulp)
    return "NaN" if "nan" in row.witness.computed or "nan-gradient" in row.kinds else "inf"


def short_names(targets: Iterable[str]) -> tuple[str, dict[str, str]]:
    """What the targets' names share before the colon, and what is left of each."""
    names = list(dict.fromkeys(targets))
    heads = {place if own else "" for place, own in map(split_target, names)}
    if len(names) == 1:
        return names[0], {names[0]: names[0]}
    if len(heads) == 1 and "" not in heads:
        return heads.pop(), {name: split_target(name)[1] for name in names}
    return " vs ".join(names), {name: name for name in names}


def quantity(row: Row, rows: Sequence[Row]) -> str:
    """A row's quantity, such as "value" or "gradient x", named only where there are several."""
    if row.quantity == "value":
        return f"value {row.output}" if any(other.output for other in rows) else "value"
    return f"gradient {row.wrt}" if len({other.wrt for other in rows} - {None}) > 1 else "gradient"


def marked_quantity(row: Row, rows: Sequence[Row], mark: str = " (simulated)") -> str:
    """A row's quantity, with the mark if it is a simulated gradient."""
    return quantity(row, rows) + (mark if row.simulated else "")


def severity(row: Row) -> tuple[int, int, float]:
    """Orders rows from the best to the worst."""
    # Among millions of elements, the largest error in ulps says only how near to zero one came.
    error = row.relative_error if row.is_large else row.max_ulp
    return VERDICTS.index(row.verdict), row.nonfinite, float(error or 0)


def urgency(row: Row) -> tuple[int, int, bool]:
    """Orders rows for showing one, which comes last: by verdict, by nearness, values first."""
    nearness = -REACHES.index(row.reach) if row.reach else 0
    return VERDICTS.index(row.verdict), nearness, row.quantity == "value"


def reach(row: Row) -> str:
    """A phrase such as "plausible input: 3× your largest logits"."""
    return f"{row.reach} input" + (f": {row.beside_calls}" if row.beside_calls else "")


def values(nested: Any, dtype: str, most: int = 8) -> str:
    """A number or nested lists, cut short after `most` numbers in each."""
    if is_stored(nested):
        return f"@{PurePath(nested[1:]).name}"
    if is_complex(nested):
        return literals.write(np.array(complex(nested)), FORMATS[dtype])
    if not isinstance(nested, list):
        return str(nested) if isinstance(nested, int) else FORMATS[dtype].shortest(float(nested))
    if nested and isinstance(nested[0], list):
        shown = [values(item, dtype, min(most, 4)) for item in nested[:3]]
    else:
        shown = [
            values(item, dtype) for item in nested[: most if len(nested) <= most else most // 2]
        ]
    rest = f", … {len(nested)} in all" if len(shown) < len(nested) else ""
    return f"[{', '.join(shown)}{rest}]"


def exact(text: str, digits: int) -> str:
    """A decimal string, to fewer digits."""
    if not text[-1].isdigit():
        return text
    number = Context(prec=digits, Emax=10**7, Emin=-(10**7)).normalize(Decimal(text))
    return f"{number:f}" if -5 < number.adjusted() < digits else f"{number:e}"


def computed(value: Number, dtype: str) -> str:
    """A computed value in the digits of its format, unless it came back wider."""
    number = float(value)
    return values(number, dtype if FORMATS[dtype].round(number) == number else "float64")


def inputs(row: Row) -> str:
    return ", ".join(each_input(row))


def each_input(row: Row) -> list[str]:
    """The witness's arguments and settings."""
    assert row.witness is not None
    given = row.witness.inputs
    arguments = [f"{k} = {values(x, row.dtype)}" for k, x in given.items() if not is_stored(x)]
    if stored := [name for name, x in given.items() if is_stored(x)]:
        file = PurePath(given[stored[0]].rpartition(":")[0][1:]).name
        arguments.append(f"{', '.join(stored)} in {file}")
    return arguments + [f"{name} = {x!r}" for name, x in row.witness.settings.items()]


def outcome(row: Row) -> str:
    """The witness's worst element."""
    witness = row.witness
    assert witness is not None
    element = f"element {witness.place}: " if len(witness.computed) > 1 else ""
    true = exact(witness.exact[witness.index], FORMATS[row.dtype].precision * 3 // 10 + 4)
    own = computed(witness.computed[witness.index], row.dtype)
    after = f"after {witness.steps:,} steps, " if witness.steps else ""
    return f"{after}{element}computed {own}, {truth_name(row)} {true}"


def truth_name(row: Row) -> str:
    """What the values that a row is compared with are called."""
    return "exact" if row.certified else "in float64"


def markdown(text: str) -> str:
    """Text that stays text in a Markdown paragraph, heading or table cell."""
    return re.sub(r"[\\`*_{}\[\]<>|#!&~$@:]", r"\\\g<0>", " ".join(printable(text).split()))
