"""What was found: the result document."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from stablab.formats import FORMATS
from stablab.storage import as_json

SCHEMA = 1

Number: TypeAlias = float | Literal["inf", "-inf", "nan"]  # strict JSON has no such numbers
Verdict: TypeAlias = Literal["stable", "inaccurate", "undecided", "unstable"]
VERDICTS: tuple[Verdict, ...] = ("stable", "inaccurate", "undecided", "unstable")  # worst last
_EXACT = re.compile(r"-?(\d+\.?\d*(e[+-]?\d{1,9})?|inf)|undefined|unresolved", re.ASCII)


def require(holds: bool, problem: str) -> None:
    """For what types cannot say. msgspec adds where in a damaged file the problem is."""
    if not holds:
        raise ValueError(problem)


def require_format(dtype: str) -> None:
    require(dtype in FORMATS, f"unknown format {dtype!r}")


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return isinstance(value, int | float) or value in ("inf", "-inf", "nan")


def plain(value: Any) -> Any:
    """Arrays, tuples and non-finite numbers as what strict JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else repr(value)


class Witness(Struct):
    inputs: dict[str, Any]
    settings: dict[str, Any]
    cotangent: Any  # null for ones
    index: int
    computed: list[Number]
    exact: list[str]
    ulp: list[Number | None]  # null where the element is not judged

    def __post_init__(self) -> None:
        count = len(self.computed)
        require(len(self.exact) == len(self.ulp) == count, "the lists differ in length")
        require(0 <= self.index < count, "`index` is outside the lists")
        require(all(map(_EXACT.fullmatch, self.exact)), "an `exact` entry is no decimal")
        require(_is_numbers([*self.inputs.values()]), "an input is not numbers")


class Blame(Struct):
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


class Row(Struct, kw_only=True):
    target: str
    dtype: str
    quantity: Literal["value", "gradient"]
    output: int | None
    wrt: str | None
    simulated: bool
    verdict: Verdict
    points: int
    unresolved: int
    excluded: int
    nonfinite: int
    undefined: int | UnsetType = UNSET  # release 0.1.0 did not count them
    max_ulp: Number | None
    median_ulp: Number | None
    kinds: list[str]
    witness: Witness | None
    reproduce: str | None
    where: list[str] = []  # the parts of each sweep that have this verdict, or why it is undecided
    blame: list[Blame] = []
    undefined_at: Undefined | UnsetType = UNSET
    exception: str | UnsetType = UNSET  # a programming error that the function raised
    explanation: str | UnsetType = UNSET  # these two are explain's
    steps: list[Step] | UnsetType = UNSET
    failures: list[Example] | UnsetType = UNSET  # these three are hunt's
    safe_range: dict[str, list[tuple[float, float]]] | UnsetType = UNSET
    proven: bool | UnsetType = UNSET
    study: str | UnsetType = UNSET  # its study's name, in a document that joins several

    def __post_init__(self) -> None:
        require_format(self.dtype)
        require(0 <= (self.undefined or 0) <= max(self.points, 0), "`undefined` is above `points`")

    @property
    def undefined_share(self) -> float:
        return self.undefined / self.points if self.undefined else 0.0

    @property
    def undefined_by_accident(self) -> bool:
        """Whether it has undefined points that the function does not mark itself."""
        return self.undefined_at is not UNSET and self.undefined_at.deliberate != self.undefined


class Curve(Struct, kw_only=True, omit_defaults=True):
    """A target's values or gradients in one format, binned along one axis."""

    row: int  # the place in `results` of the first row that it covers
    axis: str
    x: list[float]
    high: list[float | None]  # the greatest finite y in each bin
    low: list[float | None] = []  # and the least, for magnitudes
    nonfinite: list[int] = []  # the bins that have a NaN or an inf
    marks: dict[str, float] = {}  # on the first curve of each format and axis
    label: str = ""  # what y is, for a diagnostic

    def __post_init__(self) -> None:
        count = len(self.x)
        require(
            0 < count == len(self.high) == len(self.low or self.x), "the lists differ in length"
        )
        require(all(0 <= n < count for n in self.nonfinite), "`nonfinite` is outside the lists")
        require(all(y >= 0 for y in (*self.high, *self.low) if y), "a size is negative")


class Curves(Struct, omit_defaults=True):
    """What the plots are drawn from."""

    error: list[Curve] = []  # in ulps, along each sweep's axis
    magnitude: list[Curve] = []  # of the computed gradient, along that of the exact one
    diagnostic: list[Curve] = []  # an op's own measure of its outputs, along each sweep's axis


class Fix(Struct, kw_only=True):
    source: str  # a complete module
    diff: str
    rules: list[str]
    widened: bool
    assumes: list[str]
    results: list[Row]  # the fixed function's, on the inputs of the result's own rows
    fresh_inputs: int
    other_shapes: int  # at which it is the same exact function too
    other_formats: list[str]  # in which it is no worse
    written: str | None  # the file, after --write


class Document(Struct, kw_only=True):
    """What the documents of all commands share. Each has `results`, rows with a verdict."""

    schema: int = SCHEMA

    if TYPE_CHECKING:  # each kind declares its own rows, in their place among its keys
        results: Sequence[Any]

    @property
    def verdict(self) -> Verdict:
        """The worst of all rows."""
        return max((row.verdict for row in self.results), key=VERDICTS.index, default="undecided")

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(as_json(self))


class Result(Document, kw_only=True):
    command: str
    name: str | None = None  # of the saved study
    formula: str | None = None  # of the op that gave the truth
    environment: dict[str, str]
    results: list[Row]
    fix: Fix | UnsetType | None = UNSET  # only from `fix`
    notes: list[str] = []
    errors: dict[str, str] | UnsetType = UNSET  # by name, the studies that could not be run
    curves: Curves = field(default_factory=Curves)

    def __post_init__(self) -> None:
        curves = (*self.curves.error, *self.curves.magnitude, *self.curves.diagnostic)
        require(all(0 <= c.row < len(self.results) for c in curves), "a curve's row is missing")
        require(all(c.low for c in self.curves.magnitude), "a magnitude has no `low`")

    def __repr__(self) -> str:
        return f"<Result of {self.command}: {len(self.results)} rows, {self.verdict}>"


def joined(command: str, results: Sequence[Result], errors: dict[str, str]) -> Result:
    """The rows and notes of several studies as one document, without their curves."""
    return Result(
        command=command,
        environment={k: v for result in results for k, v in result.environment.items()},
        results=[
            msgspec.structs.replace(row, study=result.name or UNSET)
            for result in results
            for row in result.results
        ],
        notes=[f"{result.name}: {note}" for result in results for note in result.notes],
        errors=errors,
    )


def by_study(result: Result) -> list[Result]:
    """Undoes `joined`; any other result comes back as it is."""
    names = dict.fromkeys(row.study for row in result.results)
    if UNSET in names or not names:
        return [result]
    return [
        msgspec.structs.replace(
            result,
            name=name,
            curves=Curves(),
            results=[row for row in result.results if row.study == name],
            notes=[n.removeprefix(f"{name}: ") for n in result.notes if n.startswith(f"{name}: ")],
        )
        for name in names
    ]
