"""A row of a result: one quantity of one target in one format, with its verdict and witness."""

import math
import re
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Struct, UnsetType

from stablab.formats import FORMATS

Number: TypeAlias = float | Literal["inf", "-inf", "nan"]  # strict JSON has no such numbers
Verdict: TypeAlias = Literal["stable", "inaccurate", "undecided", "unstable"]
VERDICTS: tuple[Verdict, ...] = ("stable", "inaccurate", "undecided", "unstable")  # worst last
Reach: TypeAlias = Literal["typical", "plausible", "extreme"]
REACHES: tuple[Reach, ...] = ("typical", "plausible", "extreme")  # nearest first
LOST_UPDATE = "lost-update"  # a kind
_PART = r"(?:\d+(?:\.\d+)?(?:e[-+]\d+)?|inf|nan)"
_COMPLEX = re.compile(rf"-?{_PART}j|\(-?{_PART}[-+]{_PART}j\)")
_EXACT = re.compile(r"-?(\d+\.?\d*(e[+-]?\d{1,9})?|inf)|undefined|unresolved", re.ASCII)


def require(holds: bool, problem: str) -> None:
    """Raise for what types cannot say. msgspec adds where in a damaged file the problem is."""
    if not holds:
        raise ValueError(problem)


def require_format(dtype: str) -> None:
    require(dtype in FORMATS, f"unknown format {dtype!r}")


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return isinstance(value, int | float) or value in ("inf", "-inf", "nan") or is_complex(value)


def is_complex(value: Any) -> bool:
    """Whether one of a witness's inputs is a complex number's text, such as "(1+2j)"."""
    return isinstance(value, str) and bool(_COMPLEX.fullmatch(value))


def is_stored(value: Any) -> bool:
    """Whether one of a witness's arrays is in a file."""
    return isinstance(value, str) and value.startswith("@")


def jsonable(value: Any) -> Any:
    """Arrays, tuples and non-finite numbers as what strict JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else repr(value)


def percent(share: float) -> str:
    """A share such as "54%"; never "0%" or "100%" unless it is that."""
    return "under 1%" if share < 0.01 else f"{min(round(100 * share), 99 + (share == 1))}%"


def edge_text(value: float) -> str:
    """The edge of a region, as both the text and the plots write it."""
    if 1e3 <= abs(value) < 1e5:
        return f"{value:.0f}"
    return f"{value + 0.0:.{3 if abs(value) < 1 else 4}g}"


class Witness(Struct):
    """One input, with what was computed there and what is exact.

    A large input or cotangent is "@FILE:KEY". Of a large result, only some `elements` are listed.
    """

    inputs: dict[str, Any]
    settings: dict[str, Any]
    cotangent: Any  # null for ones
    index: int
    computed: list[Number]
    exact: list[str]
    ulp: list[Number | None]  # null where the element is not judged
    elements: list[int] | UnsetType = UNSET  # their flat places
    steps: int | UnsetType = UNSET  # the results are those after so many updates

    @property
    def place(self) -> int:
        """The flat place of the worst element."""
        return self.elements[self.index] if self.elements else self.index

    @property
    def files(self) -> set[str]:
        weights = self.cotangent if isinstance(self.cotangent, list) else [self.cotangent]
        named = (x for x in (*self.inputs.values(), *weights) if is_stored(x))
        return {x[1:].rpartition(":")[0] for x in named}

    def __post_init__(self) -> None:
        count = len(self.computed)
        require(len(self.exact) == len(self.ulp) == count, "the lists differ in length")
        require(self.elements is UNSET or len(self.elements) == count, "the lists differ in length")
        require(0 <= self.index < count, "`index` is outside the lists")
        require(all(map(_EXACT.fullmatch, self.exact)), "an `exact` entry is no decimal")
        listed = [x for x in self.inputs.values() if not is_stored(x)]
        require(_is_numbers(listed), "an input is not numbers")


class Blame(Struct):
    """An expression of the source that is blamed for a failure."""

    file: str
    line: int
    source: str
    kind: str
    columns: tuple[int, int] | None  # of the expression, within `source`
    detail: str


class Step(Struct):
    """One expression of the user's, at one element of a witness."""

    file: str
    line: int
    source: str
    columns: tuple[int, int] | None
    backward: bool  # the gradient that comes back through the expression, not its value
    computed: Number
    exact: str
    digits_lost: (
        float | Literal["all"] | None
    )  # so far; null where nothing exact exists to compare with
    kind: str | None  # if it is blamed


class Example(Struct):
    """One of the distinct ways in which a row fails, at its simplest input."""

    verdict: Verdict
    kinds: list[str]
    witness: Witness | None
    reproduce: str | None
    blame: list[Blame]


class Undefined(Struct):
    """One of a row's undefined points, of the kind that matters most, and how many have each."""

    deliberate: int  # marked by the function's own `raise`, `assert` or NaN
    stated: int  # caused by arguments whose values the user stated
    arguments: list[str]  # that cause this one
    witness: Witness
    reproduce: str
    blame: list[Blame]


class Tolerances(Struct):
    """With these, `allclose` passes on the typical inputs, with a margin of two."""

    rtol: float
    atol: float


class Region(Struct, omit_defaults=True):
    """The spans of an axis in which a row fails. Their edges are the outermost failures tried."""

    axis: str
    spans: list[tuple[float | None, float | None]]  # null where one runs to the axis's end
    elsewhere: int = 0  # failing inputs outside them, which are fewer than those inside
    kind: str = ""  # of the failure at its edge, if the row has several kinds and that one is known

    def __post_init__(self) -> None:
        require(bool(self.spans), "a region has no span")

    @property
    def edges(self) -> list[float]:
        return sorted({x for span in self.spans for x in span if x is not None})

    def describe(self) -> str:
        """A phrase such as "x ≤ -17.3 or ≥ 11.09"."""
        phrases = []
        for low, high in self.spans:
            if low is not None and high is not None:
                first, last = edge_text(low), edge_text(high)
                phrases.append(f"= {first}" if first == last else f"from {first} to {last}")
            elif low is not None:
                phrases.append(f"≥ {edge_text(low)}")
            elif high is not None:
                phrases.append(f"≤ {edge_text(high)}")
        words = f"{self.axis} {' or '.join(phrases)}" if phrases else f"any {self.axis}"
        return f"mostly {words}" if self.elsewhere else words


class Row(Struct, kw_only=True):
    """The verdict on one value or gradient of one target, in one format."""

    target: str
    dtype: str
    quantity: Literal["value", "gradient"]
    output: int | None
    wrt: str | None
    simulated: bool
    verdict: Verdict
    certified: bool = True  # false if the reference is only a run in float64
    reach: Reach | UnsetType | None = UNSET  # release 0.1.0 did not tell
    beside_calls: str | UnsetType = UNSET  # how its witness compares with the recorded calls
    points: int
    unresolved: int
    excluded: int
    nonfinite: int
    undefined: int | UnsetType = UNSET  # release 0.1.0 did not count them
    max_ulp: Number | None
    median_ulp: Number | None
    # On typical inputs; null if there was none. Release 0.1.0 did not measure them.
    relative_error: Number | UnsetType | None = UNSET
    bias: float | UnsetType | None = UNSET
    allclose: Tolerances | UnsetType | None = UNSET
    kinds: list[str]
    witness: Witness | None
    reproduce: str | None
    where: list[str] = []  # the parts of each sweep that have this verdict, or why it is undecided
    regions: list[Region] | UnsetType = UNSET  # those parts in numbers, if an axis explains them
    blame: list[Blame] = []
    undefined_at: Undefined | UnsetType = UNSET
    exception: str | UnsetType = UNSET  # a programming error that the function raised
    explanation: str | UnsetType = UNSET  # these two are explain's
    steps: list[Step] | UnsetType = UNSET
    failures: list[Example] | UnsetType = UNSET  # these four are hunt's
    safe_range: dict[str, list[tuple[float, float]]] | UnsetType = UNSET
    proven: bool | UnsetType = UNSET
    out_of_time: bool | UnsetType = UNSET  # before the safe range was found
    study: str | UnsetType = UNSET  # its study's name, in a document that joins several

    def __post_init__(self) -> None:
        require_format(self.dtype)
        require(0 <= (self.undefined or 0) <= max(self.points, 0), "`undefined` is above `points`")

    @property
    def key(self) -> tuple[str, str, int | None, str | None]:
        """What tells it from the other rows of its study."""
        return self.target, self.dtype, self.output, self.wrt

    @property
    def is_large(self) -> bool:
        """Whether its array is so large that only some elements were graded."""
        return bool(self.witness and self.witness.elements)

    @property
    def kinds_where(self) -> list[str]:
        """Its kinds, with that of its first region first. The witness may lie in another."""
        first = [region.kind for region in (self.regions or [])[:1] if region.kind in self.kinds]
        return [*dict.fromkeys([*first, *self.kinds])]

    @property
    def undefined_share(self) -> float:
        return self.undefined / self.points if self.undefined else 0.0

    @property
    def undefined_by_accident(self) -> bool:
        """Whether it has undefined points that the function does not mark itself."""
        return self.undefined_at is not UNSET and self.undefined_at.deliberate != self.undefined

    def describe_undefined(self) -> str:
        """A phrase such as "undefined at 54% of inputs"; empty if the row never is."""
        if not self.undefined:
            return ""
        where = f"at {percent(self.undefined_share)} of inputs" if self.points > 1 else "here"
        return f"undefined {where}" + ("" if self.undefined_by_accident else ", on purpose")

    def at_undefined(self) -> "Row":
        """This row, with an undefined point as its witness."""
        if not (found := self.undefined_at):
            return self
        shown = {"witness": found.witness, "reproduce": found.reproduce, "blame": found.blame}
        return msgspec.structs.replace(self, **shown, kinds=[])
