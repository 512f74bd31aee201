"""What every framework's adapter provides."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from numpy.typing import DTypeLike

from stablab.formats import Array, Format
from stablab.graph.gradients import GradientRule
from stablab.graph.node import Node, Origin

MAX_NODES = 200_000


@dataclass(frozen=True)
class Condition:
    """A boolean node whose value Python asked for (an `if`, a mask), and the answer it got."""

    node: Node
    answer: Array


@dataclass
class Trace:
    """A function's formula. It holds only for inputs on which every condition has its answer."""

    inputs: dict[str, Node]
    outputs: list[Node]
    conditions: list[Condition] = field(default_factory=list)
    observed: dict[Node, Array] = field(default_factory=dict)  # what the library's calls returned
    complex_outputs: frozenset[int] = frozenset()  # the places of those that are pairs of parts
    # It holds a true derivative in place of a hand-written one, so the real call may differ.
    has_custom_rule: bool = False
    as_written: "Trace | None" = None  # if so, the steps that really run, for blame to follow


class Cause(Enum):
    """Why a function raised."""

    DELIBERATE = auto()  # its own `raise` or `assert`
    DOMAIN = auto()  # a library refused a number, as `math.log` does -1
    BUG = auto()  # a programming error, such as a NameError


@dataclass(frozen=True)
class Raised:
    """An exception of the function's, as a result keeps it."""

    reason: str  # the exception on one line
    cause: Cause
    origin: Origin | None  # the user's line
    unbound: bool = False  # a name or module is missing, which other arguments would only hide
    progress: tuple[int, ...] = ()  # how far each of the user's frames had got, outermost first
    complaints: int = 0  # the clauses of its message, of which a check may give one an argument


@dataclass
class Computed:
    """What the real function gave for a batch: arrays with the batch axis first, dtypes kept."""

    values: list[Array]
    gradients: dict[str, Array] = field(default_factory=dict)
    raised: dict[int, Raised] = field(default_factory=dict)  # these points' results are NaN
    complex_outputs: frozenset[int] = frozenset()  # the places of those that are pairs of parts
    backward_error: str | None = None  # what the backward pass raised, if it always did

    def of(self, output: int, wrt: str | None) -> Array:
        return self.values[output] if wrt is None else self.gradients[wrt]


class Adapter(Protocol):
    """Calls and traces one framework's functions, which take their arguments by position.

    Arguments arrive as NumPy arrays, in the format's dtype or int64. A function may return an
    array, a number, or tuples, lists and dicts of them: its outputs are the leaves, in order.
    A complex output, and its cotangent, is a real array with a last axis of 2.
    """

    name: str
    has_autograd: bool
    compiles_each_shape: bool  # so that a new shape costs far more than many points do
    import_seconds: float  # roughly, in a new worker
    promotes: Collection[Format]  # the formats that a Python float beside them makes wider
    gradient_rules: Sequence[
        Mapping[str, GradientRule]
    ]  # as its autograd may work, likeliest first

    def prepare(self, function: Callable[..., Any], dtype: DTypeLike) -> Callable[..., Any]:
        """The callable to use in one format, such as a cast copy of a module."""
        ...

    def cast(self, x: Any, dtype: DTypeLike) -> Any:
        """One of the framework's arrays in another dtype, also while it is being traced."""
        ...

    def to_complex(self, x: Any) -> Any:
        """The complex array whose parts lie along the last axis, also while it is being traced."""
        ...

    def concrete(self, x: Any) -> Any:
        """One of its arrays, such that using it has no effect; None if it has only a shape."""
        ...

    def to_numpy(self, x: Any) -> Array:
        """A copy of what `concrete` returned, or of a part of that."""
        ...

    def from_numpy(self, values: Array, trainable: bool = False) -> Any: ...

    def weights(self, function: Callable[..., Any]) -> dict[str, Array]:
        """The trainable arrays of a module, or of a method's module, by name."""
        ...

    def with_weights(
        self, function: Callable[..., Any], weights: Mapping[str, Any]
    ) -> Callable[..., Any]:
        """A prepared function with these arrays as its weights. It may be changed in place."""
        ...

    def run(
        self,
        function: Callable[..., Any],
        batch: Mapping[str, Array],
        cotangents: Sequence[Array] | None = None,
    ) -> Computed:
        """Call the function on each point of the batch, on copies that it may overwrite.

        With cotangents, one for each output, also differentiate it for each float argument.
        Raises `StablabError` if it raises at every point, or returns what is not an array.
        """
        ...

    def run_plainly(self, function: Callable[..., Any], batch: Mapping[str, Array]) -> Computed:
        """As `run` without gradients, but never looking into the function, which may be long."""
        ...

    def trace(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Array],
        answers: Sequence[Array] = (),
    ) -> Trace:
        """Record the function at one input. Its first conditions get `answers`, whatever holds.

        Raises `TraceError`, naming the operation and the line, for what cannot be recorded.
        An exception of the function's own passes through.
        """
        ...
