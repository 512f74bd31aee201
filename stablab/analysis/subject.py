"""A target made ready for one format, one set of shapes and one set of settings."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from stablab.analysis.binding import Signature
from stablab.analysis.formula import Formula, cotangents_of, in_format
from stablab.errors import StablabError, TraceError
from stablab.formats import Array, Format, Shape, format_of
from stablab.tracing.adapter import Adapter, Computed
from stablab.tracing.calling import AlwaysRaises
from stablab.tracing.refusal import WAY_OUT
from stablab.truth.exact import KNOWN
from stablab.truth.ladder import Batch, Goal, size_of, subset
from stablab.truth.program import cotangent_name


class Subject:
    """`examples` are a few inputs of the function's arguments that it should accept."""

    def __init__(
        self,
        signature: Signature,
        adapter: Adapter,
        fmt: Format,
        examples: Batch,
        settings: Mapping[str, Any],
    ) -> None:
        self.target, self.adapter = signature.target, adapter
        self.fmt, self.examples = fmt, examples
        self.names = list(examples)
        self.wrt = [name for name, x in examples.items() if x.dtype.kind == "f"]
        function = adapter.prepare(self.target.function, fmt.dtype)
        self.function = signature.bind(function, self.names, settings)
        self.stacks = False  # whether one call on a stack of inputs does for a call on each

    @property
    def simulated(self) -> bool:
        return not (self.adapter.has_autograd or self.target.gradient)

    @cached_property
    def on_examples(self) -> Computed:
        return self.call(self.examples)

    @cached_property
    def shapes(self) -> list[Shape]:
        return [x.shape[1:] for x in self.on_examples.values]

    @cached_property
    def formula(self) -> Formula:
        """Raises TraceError unless the trace reproduces the real call."""
        try:
            formula = Formula(self.function, self.adapter, self.fmt, self.examples)
        except AlwaysRaises as error:
            _ = self.on_examples  # if it raises without the tracer too, that is the message
            raise TraceError(f"cannot trace it: it raised {error.reason}. {WAY_OUT}") from error
        self._check(formula)
        return formula

    @cached_property
    def optional_formula(self) -> Formula | None:
        """Judged against a reference, a function need not be traceable."""
        try:
            return self.formula
        except TraceError:
            return None

    @cached_property
    def backward_formula(self) -> Formula | None:
        """The hand-written gradient's formula, if there is one and it can be traced."""
        vjp, count = getattr(self.function, "vjp", None), len(self.names)
        if vjp is None:
            return None

        def backward(*arrays: Any) -> Any:
            return vjp(
                arrays[count] if len(arrays) == count + 1 else arrays[count:], *arrays[:count]
            )

        try:
            return Formula(backward, self.adapter, self.fmt, self._with_ones(self.examples))
        except StablabError:
            return None

    def call(self, batch: Batch, with_gradients: bool = False) -> Computed:
        """The real function at each point. Raises AlwaysRaises if it returns at none."""
        weights = cotangents_of(batch, len(self.shapes)) if with_gradients else []
        arguments = in_format(batch, self.names, self.fmt)
        return self.adapter.run(self.function, arguments, [*map(self.fmt.cast, weights)] or None)

    def compute(self, batch: Batch, with_gradients: bool) -> Computed:
        """As `call`, but faster where it can be, and with NaN where the function raised."""
        count = size_of(batch)
        real_gradients = with_gradients and not self.simulated
        batch = {**batch, **self.own_cotangents(batch)} if with_gradients else batch
        computed = self._stacked(batch, real_gradients) if self.stacks and count > 1 else None
        try:
            computed = computed or self.call(batch, real_gradients)
        except AlwaysRaises as error:
            values = [np.full((count, *shape), np.nan) for shape in self.shapes]
            gradients = {k: np.full(batch[k].shape, np.nan) for k in self.wrt if real_gradients}
            computed = Computed(values, gradients, dict.fromkeys(range(count), error.reason))
        if with_gradients and self.simulated and (formula := self.optional_formula):
            computed.gradients = dict(zip(self.wrt, formula.emulate(batch, True), strict=True))
        return computed

    def own_cotangents(self, batch: Batch) -> dict[str, Array]:
        """In this function's shapes, which may differ from the reference's by axes of length 1."""
        return {
            cotangent_name(n): batch[cotangent_name(n)].reshape(-1, *shape)
            for n, shape in enumerate(self.shapes)
        }

    def _stacked(self, batch: Batch, with_gradients: bool) -> Computed | None:
        """Single numbers are joined into one vector; rows, into a matrix."""
        count = size_of(batch)
        single = all(x.shape[1:] == (1,) for x in batch.values())
        try:
            whole = self.call(
                {k: x.T if single else x[None] for k, x in batch.items()}, with_gradients
            )
        except StablabError:
            return None
        expected = [(1, count) if single else (1, count, *shape) for shape in self.shapes]
        if [y.shape for y in whole.values] != expected:
            return None
        return Computed(
            [y.reshape(count, *shape) for y, shape in zip(whole.values, self.shapes, strict=True)],
            {name: g.reshape(batch[name].shape) for name, g in whole.gradients.items()},
        )

    def try_stacking(self, tolerance: float) -> bool:
        """Allow stacked calls if, on the examples, they give what single ones do."""
        examples, with_gradients = self._with_ones(self.examples), self.target.gradient is not None
        stacked = self._stacked(examples, with_gradients)
        if stacked is not None:
            each = self.call(examples, True) if with_gradients else self.on_examples
            pairs = zip(_arrays(stacked), _arrays(each), strict=True)
            self.stacks = all(
                np.allclose(x, y, tolerance, tolerance, equal_nan=True) for x, y in pairs
            )
        return self.stacks

    def _with_ones(self, batch: Batch) -> dict[str, Array]:
        ones = {cotangent_name(n): np.ones((size_of(batch), *s)) for n, s in enumerate(self.shapes)}
        return {**batch, **ones}

    def check_repeatable(self) -> None:
        pairs = zip(_arrays(self.on_examples), _arrays(self.call(self.examples)), strict=True)
        # Parallel sums may differ in their last bits from run to run, which is no fault.
        if not all(_alike(x, y, 64 * min(self.fmt.eps, 2.0**-12)).all() for x, y in pairs):
            raise StablabError(
                "it gives different results for the same input, so there is no exact value to "
                "compare with. Fix its random numbers, or pass them in as an argument"
            )

    def _check(self, formula: Formula) -> None:
        """The real call must be near the graph's, rounded or exact, on most of the examples."""
        real = _arrays(self.on_examples)
        if formula.shapes != self.shapes:
            raise TraceError(
                f"its trace has shapes {formula.shapes}, but it returns {self.shapes}. {WAY_OUT}"
            )
        narrowest = (formula.narrowing and format_of(formula.narrowing.dtype)) or self.fmt
        tolerance = min(4 * narrowest.eps**0.5, 0.2)
        wrong = ~_all(
            _alike(x, y, tolerance)
            for x, y in zip(real, formula.emulate(self.examples, False), strict=True)
        )
        wrong[list(self.on_examples.raised)] = False
        if wrong.mean() > 0.3:
            exact = formula.values(subset(self.examples, wrong), Goal(self.fmt, max_bits=512))
            judged = (
                np.where(y.state == KNOWN, y.near, x[wrong])
                for x, y in zip(real, exact, strict=True)
            )
            wrong[wrong] = ~_all(
                _alike(x[wrong], y, tolerance) for x, y in zip(real, judged, strict=True)
            )
        if wrong.mean() > 0.3:
            self.check_repeatable()  # the likelier cause, and no reference would help
            raise TraceError(
                "its trace does not reproduce what it returns on ordinary inputs, so some value "
                f"escaped the tracer. {WAY_OUT}"
            )


def _arrays(computed: Computed) -> list[Array]:
    return [x.astype(np.float64) for x in (*computed.values, *computed.gradients.values())]


def _alike(x: Array, y: Array, tolerance: float) -> Array:
    """For each point, whether the two agree to a share of its largest element."""
    x, y = x.reshape(len(x), -1), y.reshape(len(y), -1)
    scale = np.max(np.abs(y), axis=1, keepdims=True, initial=0, where=np.isfinite(y))
    with np.errstate(all="ignore"):
        return ((np.abs(x - y) <= tolerance * scale) | (x == y) | np.isnan(x) & np.isnan(y)).all(
            axis=1
        )


def _all(masks: Any) -> Array:
    return np.all(list(masks), axis=0)


def about(label: str, work: Callable[[], Any]) -> Any:
    """Do `work`, putting the target's name in front of any error."""
    try:
        return work()
    except StablabError as error:
        if not str(error).startswith(label):
            error.args = (f"{label}: {error}",)
        raise
