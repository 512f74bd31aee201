"""A target made ready for one format, one set of shapes and one set of settings."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from stablab.errors import StablabError, TraceError
from stablab.evaluation import agreement
from stablab.evaluation.formula import Formula, cotangents_of, in_format
from stablab.evaluation.passing import Passing
from stablab.evaluation.targets import Target
from stablab.formats import FLOAT32, FLOAT64, Array, Format, Shape
from stablab.inputs import literals
from stablab.tracing.adapter import Adapter, Computed, Trace
from stablab.tracing.calling import AlwaysRaises, from_pairs
from stablab.tracing.loops import EndlessLoop
from stablab.tracing.refusal import WAY_OUT
from stablab.tracing.source import at
from stablab.truth.ladder import Batch, batch_size, subset
from stablab.truth.program import cotangent_name

_VECTOR_LENGTH = 64  # enough to fill any SIMD register, where a scalar takes another kernel


class FormatRefused(StablabError):
    """A study cannot be run in this format, though it may be in others."""

    def __init__(self, fmt: Format, message: str) -> None:
        super().__init__(message)
        self.fmt = fmt


class BoundFunction:
    """A target bound to a framework, a format, shapes and settings: ready to call and to trace.

    `examples` are a few inputs that it should accept, and `admits` says of other inputs whether it
    may be called there. If it is a rewrite of an `original`, it is judged by that one's thresholds.
    """

    def __init__(
        self,
        target: Target,
        adapter: Adapter,
        fmt: Format,
        examples: Batch,
        settings: Mapping[str, Any],
        admits: Callable[[Batch], Array],
        passing: Passing,
        original: "BoundFunction | None" = None,
    ) -> None:
        self.target, self.adapter, self.fmt, self.examples = target, adapter, fmt, examples
        self._settings, self._admits, self._original = settings, admits, original
        self.names = list(examples)
        self.wrt = [name for name, x in examples.items() if x.dtype.kind == "f"]
        self.passing = passing
        self.callable = passing.bind(target, adapter, fmt, self.names, settings)
        # Whether one call on a stack of inputs gives what a call on each does.
        self.stacks: bool = bool(original and original.stacks and _are_single_numbers(examples))

    def rewritten(self, label: str, function: Callable[..., Any]) -> "BoundFunction":
        """A rewrite of this function, bound in the same way."""
        target = Target(label, function, self.target.gradient, None, self.adapter.name)
        return self._like(target, self.fmt, self)

    def in_format(self, fmt: Format) -> "BoundFunction":
        return self._like(self.target, fmt)

    def _like(
        self, target: Target, fmt: Format, original: "BoundFunction | None" = None
    ) -> "BoundFunction":
        shared = self.examples, self._settings, self._admits, self.passing
        return BoundFunction(target, self.adapter, fmt, *shared, original)

    @property
    def has_branched(self) -> bool:
        """Whether it has been traced along more than one way through its conditions."""
        return "formula" in vars(self) and bool(self.formula.root.branches)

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
    def complex_outputs(self) -> frozenset[int]:
        """The places of the outputs that are complex, and so have a last axis of 2."""
        always_raises = len(self.on_examples.raised) == batch_size(self.examples)
        if always_raises and self.traces():
            return self.traced.root.trace.complex_outputs
        return self.on_examples.complex_outputs

    def raises_everywhere(self, error: AlwaysRaises, shapes: list[Shape]) -> None:
        """Count it as NaN on the examples, with outputs of these shapes."""
        values = [np.full((len(error.raised), *shape), np.nan) for shape in shapes]
        self.on_examples = Computed(values, {}, error.raised)

    @cached_property
    def traced(self) -> Formula:
        """The trace, not yet compared with the real call."""
        return Formula(self.callable, self.adapter, self.fmt, self.examples, self._admits)

    def trace_at(self, batch: Batch, point: int) -> Trace:
        """One trace, which in JAX compiles nothing. The function's own exceptions pass through."""
        arguments = in_format(batch, self.names, self.fmt)
        return self.adapter.trace(self.callable, {k: x[point, ...] for k, x in arguments.items()})

    def traces(self) -> bool:
        try:
            return bool(self.traced.shapes)
        except StablabError:
            return False

    @cached_property
    def formula(self) -> Formula:
        """The trace, once it has reproduced the real call on the examples; else TraceError."""
        try:
            formula = self.traced
        except AlwaysRaises as error:
            _ = self.on_examples  # if it raises without the tracer too, that is the message
            raise TraceError(f"cannot trace it: it raised {error.reason}. {WAY_OUT}") from error
        if formula.shapes != self.shapes:
            raise TraceError(
                f"its trace has shapes {formula.shapes}, but it returns {self.shapes}. {WAY_OUT}"
            )
        if self.shapes:
            self.check_trace(self.examples, self.on_examples)
        return formula

    @cached_property
    def optional_formula(self) -> Formula | None:
        """The formula, or None. A function that has a reference need not be traceable."""
        try:
            return self.formula
        except TraceError:
            return None

    def precision(self, output: int | None) -> Format:
        """The format whose thresholds judge an output, or with None the gradients.

        An explicit `.float()` declares float32's, whatever comes in.
        """
        if self._original:  # so that a rewrite cannot lower its thresholds by a cast
            return self._original.precision(output)
        if self.fmt != FLOAT64 or self.target.op or not (formula := self.optional_formula):
            return self.fmt
        declared = any(formula.in_float32) if output is None else formula.in_float32[output]
        return FLOAT32 if declared else self.fmt

    @cached_property
    def backward_formula(self) -> Formula | None:
        """The hand-written gradient's formula, if there is one and it can be traced."""
        vjp, count = getattr(self.callable, "vjp", None), len(self.names)
        if vjp is None:
            return None

        def backward(*arrays: Any) -> Any:
            return vjp(
                arrays[count] if len(arrays) == count + 1 else arrays[count:], *arrays[:count]
            )

        try:
            return Formula(
                backward, self.adapter, self.fmt, self._with_ones(self.examples), self._admits
            )
        except StablabError:
            return None

    def call(self, batch: Batch, with_gradients: bool = False) -> Computed:
        """The real function at each point. Raises AlwaysRaises if it returns at none."""
        weights = cotangents_of(batch, len(self.shapes)) if with_gradients else []
        arguments = in_format(batch, self.names, self.fmt)
        try:
            return self.adapter.run(
                self.callable, arguments, [*map(self.fmt.cast, weights)] or None
            )
        except EndlessLoop as error:
            why = f"{self.target.label} does not return in {self.fmt.name}: {error}"
            raise FormatRefused(self.fmt, why) from None

    def compute(self, batch: Batch, with_gradients: bool, may_stack: bool = True) -> Computed:
        """The real results, from one stacked call if possible, with NaN where it raised."""
        count = batch_size(batch)
        real_gradients = with_gradients and not self.simulated
        batch = {**batch, **self.own_cotangents(batch)} if with_gradients else batch
        stacks = self.stacks and may_stack and count > 1
        computed = self.stacked(batch, real_gradients) if stacks else None
        try:
            computed = computed or self.call(batch, real_gradients)
        except AlwaysRaises as error:
            values = [np.full((count, *shape), np.nan) for shape in self.shapes]
            gradients = {k: np.full(batch[k].shape, np.nan) for k in self.wrt if real_gradients}
            computed = Computed(values, gradients, error.raised)
        if with_gradients and self.simulated and (formula := self.optional_formula):
            computed.gradients = dict(zip(self.wrt, formula.emulate(batch, True), strict=True))
        return computed

    def replaying(self, point: Batch, output: int, wrt: str | None, result: Array) -> Batch | None:
        """One number of an elementwise sweep, in the simplest shape that gives `result` again."""
        simulated = wrt is not None and self.simulated
        shapes = [(), (1,), (_VECTOR_LENGTH,)]
        for shape in shapes[self.adapter.compiles_each_shape :]:  # the sweep compiled (1,)
            copies = {k: np.full((1, *shape), x.flat[0]) for k, x in point.items()}
            try:
                again = self.call(copies, wrt is not None and not simulated)
            except StablabError:
                continue
            if simulated:
                return copies
            if wrt is None or again.gradients:  # else its backward refuses this shape
                first = again.of(output, wrt).ravel()[:1].astype(float)
                if np.array_equal(first, result, equal_nan=True):
                    return copies
        return None

    def own_cotangents(self, batch: Batch) -> dict[str, Array]:
        """The batch's cotangents in this function's shapes, which may differ by axes of 1."""
        return {
            cotangent_name(n): batch[cotangent_name(n)].reshape(-1, *shape)
            for n, shape in enumerate(self.shapes)
        }

    def stacked(self, batch: Batch, with_gradients: bool) -> Computed | None:
        """The results of one call on all the points as a vector or matrix; None if it fails."""
        count = batch_size(batch)
        single = _are_single_numbers(batch)
        try:
            whole = self.call(
                {k: x.T if single else x[None] for k, x in batch.items()}, with_gradients
            )
        except FormatRefused:
            raise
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
        stacked = self.stacked(examples, with_gradients)
        if stacked is not None and not self.on_examples.raised:
            each = self.call(examples, True) if with_gradients else self.on_examples
            pairs = zip(_arrays(stacked), _arrays(each), strict=True)
            self.stacks = all(
                np.allclose(x, y, tolerance, tolerance, equal_nan=True) for x, y in pairs
            )
        return self.stacks

    def _with_ones(self, batch: Batch) -> dict[str, Array]:
        ones = {
            cotangent_name(n): np.ones((batch_size(batch), *s)) for n, s in enumerate(self.shapes)
        }
        return {**batch, **ones}

    def check_repeatable(self) -> None:
        pairs = zip(
            _arrays(self.on_examples), _arrays(self.compute(self.examples, False)), strict=True
        )
        # Parallel sums may differ in their last bits from run to run, which is no fault.
        if not all(_alike(x, y, 64 * min(self.fmt.eps, 2.0**-12)).all() for x, y in pairs):
            raise StablabError(
                "it gives different results for the same input, so there is no exact value to "
                "compare with. Fix its random numbers, or pass them in as an argument"
            ).of_kind("random")

    def check_trace(self, batch: Batch, real: Computed) -> None:
        """Raise TraceError if the trace and the real results differ, in float64 too."""
        if self.traced.root.trace.has_custom_rule:
            return
        if not len(points := agreement.differing(self.traced, batch, real)):
            return
        self.check_repeatable()  # the likelier cause, and no reference would help
        wide, batch = self._widest(), subset(batch, points)
        formula = wide.traced
        batch = subset(batch, agreement.differing(formula, batch, wide.compute(batch, False)))
        if not (batch_size(batch) and len(points := agreement.beyond_rounding(formula, batch))):
            return
        point = subset(batch, points[:1])
        step = agreement.first_wrong_step(formula, point)
        if step:
            place = f"{step.call or 'the step'}{at(step)}"
        elif last := formula.root.trace.outputs[0].origin:
            place = f"a step that leads to the result{at(last)}"
        else:
            place = "some step"
        given = {k: from_pairs(x) if k in self.passing.complex else x for k, x in point.items()}
        inputs = ", ".join(
            f"{k} = {literals.write(given[k][0, ...], self.fmt)[:120]}" for k in self.names
        )
        raise TraceError(
            f"its trace does not reproduce what it returns at {inputs}: {place} does something "
            f"other than what stablab reads it as. {WAY_OUT}"
        )

    def _widest(self) -> "BoundFunction":
        """The function in the widest format that it runs in."""
        for fmt in (f for f in (FLOAT64, FLOAT32) if f.precision > self.fmt.precision):
            with suppress(StablabError):
                wide = self.in_format(fmt)
                if wide.shapes == wide.traced.shapes == self.shapes:
                    return wide
        return self


def _are_single_numbers(batch: Batch) -> bool:
    return all(x.shape[1:] == (1,) for x in batch.values())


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
