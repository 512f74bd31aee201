"""The result document of the commands that study functions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from stablab.errors import ErrorKind
from stablab.results.document import Document
from stablab.results.gate import Gate
from stablab.results.rows import Number, Reach, Row, require

HARMLESS_ULPS = 4  # a curve that rises or falls below this gets no extra bins, and no extra room
Reaches: TypeAlias = dict[Reach, list[tuple[float, float]]]  # the spans of an axis that each covers


class Curve(Struct, kw_only=True, omit_defaults=True):
    """A target's values or gradients in one format, binned along one axis.

    A failing row has an error curve of its own. Other curves cover all the rows of a quantity.
    """

    row: int  # the place in `results` of the first row that it covers
    axis: str
    x: list[float]
    high: list[float | None]  # the greatest finite y in each bin
    low: list[float | None] = []  # and the least, for magnitudes
    nonfinite: list[int] = []  # the bins that have a NaN or an inf
    unstable: list[int] = []  # the bins whose worst verdict is that
    inaccurate: list[int] = []
    marks: dict[str, float] = {}  # these two: on a failing row's, and each axis's first in a format
    reaches: Reaches = {}
    is_driver: bool = False  # the axis was chosen for this row, from its blamed step
    label: str = ""  # what y is, for a diagnostic

    def __post_init__(self) -> None:
        count = len(self.x)
        require(
            0 < count == len(self.high) == len(self.low or self.x), "the lists differ in length"
        )
        for name in ("nonfinite", "unstable", "inaccurate"):
            is_inside = all(0 <= n < count for n in getattr(self, name))
            require(is_inside, f"`{name}` is outside the lists")
        require(all(y >= 0 for y in (*self.high, *self.low) if y), "a size is negative")


class Plane(Struct):
    """Where a row fails, as a grid over two arguments that matter together."""

    row: int  # its place in `results`
    axes: tuple[str, str]  # across, then up
    edges: tuple[list[float], list[float]]  # of the cells
    failing: list[list[int | None]]  # the percentage of each cell's inputs; null if it has none
    typical: list[tuple[int, int]]  # the cells that hold typical inputs, as (across, up)

    def __post_init__(self) -> None:
        across, up = (len(edges) - 1 for edges in self.edges)
        is_whole = [*map(len, self.failing)] == [across] * up
        require(min(across, up) > 0 and is_whole, "the lists differ in length")


class ErrorMap(Struct):
    """Where in an array a row's error lies, as a grid over its two longest axes."""

    row: int  # its place in `results`
    shape: list[int]
    cell: tuple[int, int]  # the elements that a cell covers, down and across
    errors: list[list[float | None]]  # each cell's RMS, over the array's exact RMS; null if NaN

    def __post_init__(self) -> None:
        widths = {len(line) for line in self.errors}
        require(len(widths) == 1 and 0 not in widths, "the lists differ in length")
        require(max(self.shape, default=0) > 1 and min(self.cell) > 0, "a map has no extent")


class Movement(Struct):
    """How far a state has moved after each number of steps, over its size. Null if not finite."""

    row: int  # its place in `results`
    state: str
    steps: list[int]
    exact: list[float | None]
    computed: list[float | None]  # in the direction of the exact movement
    certified: bool

    def __post_init__(self) -> None:
        count = len(self.steps)
        require(0 < count == len(self.exact) == len(self.computed), "the lists differ in length")
        require(min(self.steps) > 0, "a number of steps is not positive")


_OfRow = TypeVar("_OfRow", Curve, Movement, Plane)


class Curves(Struct, omit_defaults=True):
    """What the plots are drawn from."""

    error: list[Curve] = []  # in ulps, along each sweep's axis
    magnitude: list[Curve] = []  # of the computed gradient, along that of the exact one
    diagnostic: list[Curve] = []  # an op's own measure of its outputs, along each sweep's axis
    maps: list[ErrorMap] = []
    movements: list[Movement] = []
    planes: list[Plane] = []

    def of_rows(self, places: Mapping[int, int]) -> "Curves":
        """What draws the findings of some rows, which move to new places."""

        def moved(items: Sequence[_OfRow]) -> list[_OfRow]:
            return [replace(x, row=places[x.row]) for x in items if x.row in places]

        return Curves(moved(self.error), movements=moved(self.movements), planes=moved(self.planes))


class Fix(Struct, kw_only=True):
    """A verified rewrite, and the evidence for it."""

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


class Offer(Struct, kw_only=True):
    """A clamp that makes the results finite by changing the function. It is never written."""

    change: str  # in words
    source: str  # a complete module
    diff: str
    failures: int  # the inputs that gave NaN or inf, and now do not
    # These compare the exact values of the two functions.
    bias: float | None  # on typical inputs, the mean change over the values' RMS
    changed: float  # the share of a sweep's inputs at which a value changes
    largest_change: float


class NoFix(Struct):
    """Why a faulty function got no fix."""

    reason: str
    out_of_time: bool

    @property
    def note(self) -> str:
        return f"no verified fix: {self.reason}"


class ArgumentInfo(Struct, omit_defaults=True):
    """An argument's shape and domain, and where each came from."""

    shape: list[int]
    domain: str
    range: tuple[Number, Number]
    dtype: str  # "float", "integer" or "boolean"
    shape_from: str
    domain_from: str


class SettingInfo(Struct):
    """A value that was recorded or guessed for a setting."""

    value: Any
    source: str


class StudyInputs(Struct):
    """One study's `arguments` and `settings`, in a document that joins several."""

    arguments: dict[str, dict[str, ArgumentInfo]]
    settings: dict[str, dict[str, SettingInfo]]


class Skipped(Struct):
    """A function that a scan found, and gave no rows."""

    target: str
    reason: str
    kind: ErrorKind = "other"


class Result(Document, kw_only=True):
    """The result of a study: a row for each target, format and quantity."""

    command: str
    name: str | None = None  # of the saved study
    formula: str | None = None  # of the op that gave the truth
    environment: dict[str, str]
    results: list[Row]
    arguments: dict[str, dict[str, ArgumentInfo]] | UnsetType = UNSET  # by target
    settings: dict[str, dict[str, SettingInfo]] | UnsetType = UNSET  # by target, if any has some
    study_inputs: dict[str, StudyInputs] | UnsetType = UNSET  # of studies that share a target
    skipped: list[Skipped] | UnsetType = UNSET  # only from `scan`
    fix: Fix | UnsetType | None = UNSET  # these three are only from `fix`
    no_fix: NoFix | UnsetType = UNSET
    offer: Offer | UnsetType = UNSET
    notes: list[str] = field(default_factory=list)
    errors: dict[str, str] | UnsetType = UNSET  # by name, the studies that could not be run
    curves: Curves = field(default_factory=Curves)
    gate: Gate | UnsetType = UNSET
    study_file: str | UnsetType = UNSET  # from the result's folder, if `run` saved it

    def __post_init__(self) -> None:
        curves = (*self.curves.error, *self.curves.magnitude, *self.curves.diagnostic)
        others = self.curves.maps, self.curves.movements, self.curves.planes
        places = [x.row for own in (curves, *others) for x in own]
        require(all(0 <= n < len(self.results) for n in places), "a curve's row is missing")
        require(all(c.low for c in self.curves.magnitude), "a magnitude has no `low`")

    def __repr__(self) -> str:
        return f"<Result of {self.command}: {len(self.results)} rows, {self.verdict}>"


def combine_studies(
    command: str, results: Sequence[Result], errors: dict[str, str], gate: Gate | UnsetType = UNSET
) -> Result:
    """The rows and notes of several studies as one document, with the curves of what fails."""
    curves, start = Curves(), 0
    for result in results:
        failing = (n for n, row in enumerate(result.results) if row.verdict != "stable")
        own = result.curves.of_rows({n: start + n for n in failing})
        shown = {(x.row, x.axis) for x in own.error if x.is_driver}
        shown |= {(start + n, x.regions[0].axis) for n, x in enumerate(result.results) if x.regions}
        settled = {place for place, _ in shown}
        curves.error += [x for x in own.error if (x.row, x.axis) in shown or x.row not in settled]
        curves.movements += own.movements
        curves.planes += own.planes
        start += len(result.results)
    uses = Counter(target for result in results for target in result.arguments or ())
    sharing = (x for x in results if any(uses[target] > 1 for target in x.arguments or ()))
    inputs = {x.name: StudyInputs(x.arguments or {}, x.settings or {}) for x in sharing if x.name}
    return Result(
        command=command,
        environment={k: v for result in results for k, v in result.environment.items()},
        results=[
            replace(row, study=result.name or UNSET) for result in results for row in result.results
        ],
        arguments={k: x for result in results for k, x in (result.arguments or {}).items()},
        settings={k: x for result in results for k, x in (result.settings or {}).items()} or UNSET,
        study_inputs=inputs or UNSET,
        notes=[f"{result.name}: {note}" for result in results for note in result.notes],
        errors=errors,
        curves=curves,
        gate=gate,
    )


def split_studies(result: Result) -> list[Result]:
    """The studies of a combined document. Any other result comes back as it is."""
    names = dict.fromkeys(row.study for row in result.results)
    if UNSET in names or not names:
        return [result]
    return [_study(result, name) for name in names if name is not UNSET]


def _study(joined: Result, name: str) -> Result:
    places = [n for n, row in enumerate(joined.results) if row.study == name]
    inputs, prefix = (joined.study_inputs or {}).get(name, joined), f"{name}: "
    return replace(
        joined,
        name=name,
        results=[joined.results[n] for n in places],
        arguments=inputs.arguments,
        settings=inputs.settings,
        study_inputs=UNSET,
        skipped=UNSET,
        notes=[note.removeprefix(prefix) for note in joined.notes if note.startswith(prefix)],
        curves=joined.curves.of_rows({old: new for new, old in enumerate(places)}),
    )
