"""What a watched run leaves behind. Plain numbers: judging them is the analysis's job."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from stablab.graph.node import Origin

# "invalid" is a NaN or a pole; "constant", one that rounds to zero; "rounding", any other drift.
# "difference" is a decision or a number that is another in the reference; "tie", one by chance.
Mishap: TypeAlias = Literal[
    "overflow", "invalid", "constant", "underflow", "rounding", "difference", "tie"
]
MismatchOf: TypeAlias = Literal["values", "elements", "shape"]  # "elements": integers or booleans


@dataclass(eq=False)
class Call:
    """One call of a module, with its part of the backward pass."""

    module: str
    number: int  # among that module's calls
    gradient_in: float = 0.0  # the largest that reached it


@dataclass(frozen=True)
class CallSite:
    """One operation. In the backward pass, `origin` is the forward line that it came from."""

    call: Call
    operation: str
    origin: Origin | None
    backward: bool
    step: int


@dataclass(frozen=True)
class Event:
    mishap: Mishap
    site: CallSite
    dtype: str
    size: float  # the value that did not fit; for "rounding", the error; or a result's length
    count: int = 0  # of the non-finite elements born, or of those that differ
    in_float64: bool = False  # whether the shadow is not finite there either


@dataclass(frozen=True)
class Handover:
    """A tensor that left the call that made it, against that call's work in float64."""

    site: CallSite
    receiver: str | None
    dtype: str
    nonfinite: bool
    largest: float
    error: float  # of its finite elements, relative to the row's largest value
    weighty: float  # the same, but a small row counts against the whole tensor's size, up to 1
    unexplained: float  # what is left of that beyond the inputs' rounding, if that was probed
    beyond_one_eps: float  # the same, if the inputs may move by one eps only; 0 if it is near zero
    accumulated: float  # its error with that of all earlier modules; 0 if it is near zero
    causes: dict[Mishap, Event]


@dataclass
class Activity:
    """A module's own operations, over all its calls."""

    name: str
    kind: str
    # The largest result, by whether it is a gradient and by its dtype.
    peaks: dict[tuple[bool, str], tuple[float, CallSite]] = field(default_factory=dict)
    # How many non-zero results held in the format lie in [2**(e-1), 2**e): values, then gradients.
    exponents: tuple[Counter[int], Counter[int]] = field(
        default_factory=lambda: (Counter(), Counter())
    )
    births: list[Event] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)


@dataclass(frozen=True)
class Difference:
    """A decision, or a number that passes through Python, that is another in the reference."""

    site: CallSite
    count: int  # of its elements that differ
    total: int
    near_tie: bool
    from_data: bool  # or else it differs alike on every input


@dataclass(frozen=True)
class Mismatch:
    """A tensor that left a call, and that is not what the reference has in its place."""

    site: CallSite
    what: MismatchOf
    error: float  # as `Handover.weighty`; of "elements", the share that differ
    cause: Difference | None


@dataclass(frozen=True)
class Ending:
    """What the model gave in the end, with nothing repaired on the way, against the reference."""

    output_error: float  # inf for a NaN or an inf
    gradients_finite: bool
    # These four are against a reference that takes the run's side of near ties.
    error_beyond_ties: float
    significant_error: float  # the same, but for outputs near zero and infs that it has too
    gradient_error: float | None
    worst_gradient_error: float  # of a single parameter or input
    mismatches: list[Mismatch] = field(default_factory=list)  # each is its call's own
    mismatch_effect: float = 0.0  # the largest error that they cause in any module's values
    wrong_constant: Difference | None = None  # the first decision that differs on every input
    tie: Difference | None = None  # the near tie that moves the outputs
    caveat: str | None = None  # how the reference falls short of the model in float64


@dataclass
class Watched:
    activities: list[Activity]  # by their first operation
    ending: Ending | None  # None if the model raised
    raised: tuple[CallSite, str] | None
    unchecked: set[str]  # operations that have no float64 version
