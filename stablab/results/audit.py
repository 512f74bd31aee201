"""What an audit found: its result document."""

from typing import Literal, TypeAlias

from msgspec import UNSET, Struct, UnsetType, field

from stablab.results.document import Document
from stablab.results.gate import Gate
from stablab.results.rows import Blame, Number, Verdict, require_format

Mode: TypeAlias = Literal["cast", "autocast", "quantised"]
MODES: tuple[Mode, ...] = ("cast", "autocast")  # of the formats that are computed in


class OutlierChannels(Struct):
    """The channels of an operand that are far larger than the rest, and so set its scale."""

    operand: str  # "input", "weight's input" or "weight's output"
    channels: list[int]  # the largest first
    ratio: Number  # of that one's largest size to the median channel's


class ModuleRow(Struct, kw_only=True):
    """A module's own operations in one format."""

    module: str  # as in named_modules(), so "" is the model itself
    type: str
    dtype: str
    mode: Mode
    verdict: Verdict
    max_abs: Number | None = None  # of the result that is nearest to overflow, in either pass
    headroom: Number | None = None  # in that result's own format, which may be wider than `dtype`
    nonfinite: int  # elements born here
    local_error: Number | None
    max_value: float | None = None  # these six are of results held in `dtype`
    max_gradient: float | None = None
    median_value: float | None = None
    median_gradient: float | None = None
    value_underflow: float | None = None
    gradient_underflow: float | None = None
    loss_scale: float | None = None  # that would save this module's gradients
    kinds: list[str] = []
    quantity: Literal["value", "gradient"] | None = None  # that goes wrong
    explanation: str | None = None
    blame: list[Blame] = []
    # These are of a storage format, and the first three are in decibels.
    sqnr: Number | UnsetType = UNSET  # of its output, on the same inputs
    product_sqnr: Number | UnsetType = (
        UNSET  # of its own worst product, or that one's median channel
    )
    gradient_sqnr: Number | UnsetType | None = UNSET  # of the worst in its backward pass
    saturated: float | UnsetType = UNSET  # these two are shares of its forward operands
    flushed: float | UnsetType = UNSET
    outliers: OutlierChannels | UnsetType | None = UNSET
    error_share: float | UnsetType | None = UNSET  # of the squared output error, to first order


class Advice(Struct, kw_only=True):
    """The modules to keep in float32, and how a run with them went."""

    keep: list[str]  # in float32
    wide: list[str]  # those of them whose outputs must stay in float32 too
    verified: bool  # a run with them had no failure and no overflow
    output_error: Number | None  # of that run
    still_failing: list[str] = []
    groups: dict[str, list[str]] = {}  # patterns such as "*.wo", with the modules that they match


class Run(Struct, kw_only=True):
    """The model in one format and mode."""

    dtype: str
    mode: Mode
    verdict: Verdict
    first_failure: str | None
    output_error: Number | None  # against the whole model in float64; null if the model raised
    gradient_error: float | None = None  # the length of its error, over the gradient's own
    gradients_finite: bool | None
    gradient_underflow: float | None
    loss_scale: float | None
    scaled_underflow: float | None  # the share that is still lost at that scale
    kept: list[str] = []  # by the user. In a storage format, each layer that so has no row
    advice: Advice | None = None
    recipe: str | UnsetType = UNSET  # these two are of a storage format
    expected_sqnr: float | UnsetType = UNSET  # of a product of normal matrices
    results: list[ModuleRow]

    def __post_init__(self) -> None:
        if self.mode != "quantised":
            require_format(self.dtype)


class Suspect(Struct, kw_only=True):
    """A module that was saved with its inputs, for a command with certified truth."""

    module: str
    dtype: str
    inputs: dict[str, str]  # the file of each argument, whole
    reproduce: str  # the command that examines it


class Audit(Document, kw_only=True):
    """The result of `audit`."""

    command: str = "audit"
    name: str
    environment: dict[str, str]
    certified: bool = False  # the reference is float64
    results: list[ModuleRow]  # for each format and module, its worse mode
    runs: list[Run]
    suspects: list[Suspect] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gate: Gate | UnsetType = UNSET

    def __repr__(self) -> str:
        return f"<Audit of {self.name}: {len(self.results)} rows, {self.verdict}>"
