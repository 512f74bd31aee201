"""Judging rewritten functions beside the original, on the same inputs and against its truth."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from stablab.analysis.bench import Bench, Quantity
from stablab.analysis.binding import Signature
from stablab.analysis.fixing.memory import Memory
from stablab.analysis.fixing.unbounded import Unbounded, numeric_settings, with_array_setting
from stablab.analysis.judge import judge
from stablab.analysis.lab import Lab
from stablab.analysis.nearby import ABOVE, BELOW, CLEARLY, NEARBY, neighbours, spread
from stablab.analysis.plan import draw, plan
from stablab.analysis.replay import Inputs, witness_of
from stablab.analysis.search.trials import EXCLUDED, Outcome, narrowed
from stablab.analysis.subject import Subject
from stablab.analysis.tally import Finding, Key, Tally, tally
from stablab.analysis.targets import Target
from stablab.analysis.verdict import INACCURATE, STABLE, UNDECIDED, UNSTABLE
from stablab.analysis.witness import Certifier
from stablab.errors import StablabError
from stablab.formats import Array, Format
from stablab.result import Row
from stablab.truth.exact import BEYOND_RANGE, INFINITE
from stablab.truth.ladder import size_of

ORIGINAL = 0  # its place among a hearing's subjects

_MOST_SUSPECTS = 24
_ROUNDS_APART = 1000  # in chunk numbers, which seed the inputs
_EACH_SIDE = 4  # of the gate's neighbours, so what the gate calls worse is worse here too
_WORTH_TIMING = 256  # inputs; with fewer, fixed costs hide the cost of each
_LEAST_SHARE = 1 / 8  # of a sweep's inputs, however slow they are to judge
_FEWEST_BEYOND = 72

Levels: TypeAlias = dict[tuple[Format, Quantity], int]


class Hearing:
    """`bench` has the original first, then the rewrites."""

    def __init__(self, bench: Bench, inputs: Inputs) -> None:
        self.bench, self.inputs = bench, inputs
        self.judged = judge(bench, inputs.batch)
        self.outcomes = {(j.subject, j.quantity): Outcome.of(j) for j in self.judged.judgements}

    def of(self, subject: int) -> dict[Quantity, Outcome]:
        return {q: outcome for (place, q), outcome in self.outcomes.items() if place == subject}

    def levels(self, subject: int) -> Levels:
        """Each quantity's worst confirmed failure."""
        return {
            (self.bench.fmt, quantity): int(x.level[x.confirmed & _fails(x)].max(initial=STABLE))
            for quantity, x in self.of(subject).items()
        }

    def tallies(self) -> dict[Key, Tally]:
        return tally(self.bench, self.inputs.batch, self.judged, [])

    def failures(self, subject: int, most: int) -> Inputs:
        """For each quantity and verdict, the worst few, and others of every size."""
        picks = [np.zeros(0, int)]
        for outcome in self.of(subject).values():
            for level in (INACCURATE, UNSTABLE):
                points = np.flatnonzero(outcome.level == level)
                worst = np.lexsort((-outcome.margin(level)[points], ~outcome.confirmed[points]))
                by_size = points[np.argsort(self.judged.signed_size[points])]
                picks += [points[worst[:4]], by_size[spread(len(by_size), most)]]
        return self.inputs.some(np.unique(np.concatenate(picks)))

    def suspects(self, subject: int) -> Iterator[tuple[Quantity, int, Array]]:
        """Points that the original passes and this one clearly fails, the worst first."""
        for quantity, new in self.of(subject).items():
            if (old := self.outcomes.get((ORIGINAL, quantity))) is None:
                continue
            for level in (UNSTABLE, INACCURATE):
                passed = (old.level >= STABLE) & (old.level < level) & (old.level != UNDECIDED)
                if not quantity.is_gradient:  # a number at a singularity, which is not judged
                    passed |= (old.level == EXCLUDED) & old.finite
                worse = passed & (new.margin(level) >= CLEARLY)
                if level == UNSTABLE and not quantity.is_gradient:
                    worse |= self._loses_infinity(subject, quantity)
                if len(points := np.flatnonzero(worse & ~self._spoilt_by_infinity)):
                    yield quantity, level, points[np.argsort(-new.margin(level)[points])]

    def _loses_infinity(self, subject: int, quantity: Quantity) -> Array:
        """Where the right result is ±inf, and the original gives it but this one does not."""
        truth = self.judged.truth[False][quantity.place]
        old, new, exact, state = (
            x.reshape(len(x), -1).astype(float)
            for x in (
                self.judged.computed[ORIGINAL].values[quantity.place],
                self.judged.computed[subject].values[quantity.place],
                truth.near,
                truth.state,
            )
        )
        right = np.isin(state, (INFINITE, BEYOND_RANGE)) & (old == np.copysign(np.inf, exact))
        # Just beyond the format's range, its largest numbers are as good an answer.
        least = np.where(state == INFINITE, np.inf, self.bench.fmt.max / 2)
        return (right & ~(new * np.copysign(1, exact) >= least)).any(axis=1)

    @cached_property
    def _spoilt_by_infinity(self) -> Array:
        """Where an infinite input makes a NaN of some result of the original."""
        has_infinity = np.isinf(self.bench.float_inputs(self.inputs.batch)).any(axis=1)
        values = (y.reshape(len(y), -1) for y in self.judged.computed[ORIGINAL].values)
        return has_infinity & np.any([(y != y).any(axis=1) for y in values], axis=0)

    def worked(self) -> Array:
        """The points at which the original's values are right, and not by luck."""
        values = {q: x for q, x in self.of(ORIGINAL).items() if not q.is_gradient}
        points = np.arange(size_of(self.inputs.batch))
        for quantity, outcome in values.items():
            points = points[(outcome.level[points] <= STABLE) & ~self._spoilt_by_infinity[points]]
            if len(points):
                points = points[self._steady(self.inputs.some(points), quantity, INACCURATE)]
        return points

    def regression(self, subject: int, known: Levels) -> tuple[Quantity, Inputs] | None:
        """Inputs on which it is worse than the original, whose verdicts are `known`."""
        for quantity, level, points in self.suspects(subject):
            points = points[spread(len(points), _MOST_SUSPECTS)]
            inputs = self.inputs.some(points)
            may_be_luck = known.get((self.bench.fmt, quantity), STABLE) >= level
            if may_be_luck or isinstance(self.bench, Unbounded):
                inputs = inputs.some(self._steady(inputs, quantity, level))
            for point in range(size_of(inputs.batch)):  # alone, so that S is worked out in full
                alone = Hearing(self.bench, inputs.some(np.array([point])))
                if any(found[:2] == (quantity, level) for found in alone.suspects(subject)):
                    return quantity, inputs
        return None

    def _steady(self, inputs: Inputs, quantity: Quantity, level: int) -> Array:
        """Where the original passes the neighbours too. Amid cancellation, some pass by luck.

        In a coarse format one lucky rounding serves all the nearest, so a pass with failures
        further off on both sides is luck too. Failures on one side only mark a real edge.
        """
        bench, count = narrowed(inputs.bench, (ORIGINAL, quantity)), size_of(inputs.batch)
        factors = [NEARBY, BELOW[:_EACH_SIDE], ABOVE[:_EACH_SIDE]]
        batch = neighbours(bench, inputs.batch, np.concatenate(factors))
        nearby = Hearing(bench, Inputs(bench, batch)).outcomes.get((ORIGINAL, quantity))
        failing = np.zeros(size_of(batch), bool) if nearby is None else nearby.margin(level) > 1
        parts = np.split(failing.reshape(count, -1), np.cumsum([*map(len, factors[:2])]), axis=1)
        beside_it, below, above = (part.any(axis=1) for part in parts)
        return np.flatnonzero(~(beside_it | below & above))


def _fails(outcome: Outcome) -> Array:
    return (outcome.level == INACCURATE) | (outcome.level == UNSTABLE)


def worst(*parts: Levels) -> Levels:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: max(part.get(key, STABLE) for part in parts) for key in keys}


@dataclass(eq=False)
class Rewritten:
    """A runnable rewrite, made ready for each bench on first use."""

    label: str
    function: Callable[..., Any]
    _subjects: dict[Bench, Subject | None] = field(default_factory=dict)

    def on(self, bench: Bench) -> Subject | None:
        """None if it raises, or returns other shapes or types than the original."""
        if bench not in self._subjects and isinstance(bench, Unbounded):
            subject = self.on(bench.studied)
            self._subjects[bench] = None
            with suppress(StablabError):  # it cannot be traced
                self._subjects[bench] = subject and bench.adopt(subject)
        if bench not in self._subjects:
            old = bench.subjects[ORIGINAL]
            target = Target(self.label, self.function, old.target.gradient, None, old.adapter.name)
            new = Subject(
                Signature(target),
                old.adapter,
                old.fmt,
                bench.examples,
                bench.settings,
                bench.admits,
            )
            new.stacks = old.stacks and bench.length is None
            # By the same thresholds, so that a cast to float32 cannot lower them.
            new.precision = old.precision  # type: ignore[method-assign]
            try:
                fits = new.shapes == old.shapes and _keeps_types(old, new)
            except StablabError:
                fits = False
            self._subjects[bench] = new if fits else None
        return self._subjects[bench]


def _keeps_types(old: Subject, new: Subject) -> bool:
    # NumPy turns bfloat16 into a wider type beside any Python float, so that is no widening.
    pairs = zip(old.on_examples.values, new.on_examples.values, strict=True)
    leaky = old.adapter.name == "numpy" and old.fmt.name == "bfloat16"
    return leaky or all(y.dtype in (x.dtype, old.fmt.dtype) for x, y in pairs)


class Court:
    """`allowed` is the time, in seconds, for one sweep of all the formats."""

    def __init__(self, lab: Lab, allowed: float = math.inf) -> None:
        self.lab, self._allowed = lab, allowed
        self.affordable = 1.0  # the share of a sweep's inputs that can be judged in that time
        self._rounds = 0
        self._memories: dict[Bench, Memory] = {}
        self._unbounded: dict[Format, Unbounded] = {}

    def timed(self, inputs: Inputs) -> Hearing:
        """The original's hearing, whose cost sets how many inputs are drawn from now on."""
        bench = inputs.bench
        if bench.subjects[ORIGINAL].adapter.compiles_each_shape:  # that cost is paid only once
            with_gradients = any(quantity.is_gradient for quantity in bench.quantities)
            bench.subjects[ORIGINAL].compute(inputs.batch, with_gradients)
        started = time.monotonic()
        hearing = self.hear(inputs)
        if bench.length == self.lab.length and size_of(inputs.batch) >= _WORTH_TIMING:
            count = sum(chunk.count for chunk in plan(bench, ())) * len(self.lab.formats)
            sweep = (time.monotonic() - started) / size_of(inputs.batch) * count
            if sweep * self.affordable > self._allowed:
                self.affordable = max(self._allowed / sweep, _LEAST_SHARE)
        return hearing

    def fresh(self, fmt: Format, share: float) -> list[Inputs]:
        """A share of a sweep's inputs, never the same twice."""
        self._rounds += 1
        found = []
        study = self.lab.setup.study
        for chunk in plan(self.lab.bench(fmt, self.lab.length), self.lab.long_rows):
            thinned = max(share * self.affordable, min(share, _LEAST_SHARE))
            own = thinned if chunk.length == self.lab.length else share  # long rows are few
            parts = tuple((k, n if study.data else max(round(n * own), 1)) for k, n in chunk.parts)
            chunk = replace(chunk, parts=parts, number=chunk.number + _ROUNDS_APART * self._rounds)
            bench = self.lab.bench(fmt, chunk.length, chunk.settings)
            found.append(Inputs(bench, draw(bench, chunk)[0]))
        return found

    def beyond(self, fmt: Format, share: float) -> Inputs:
        """Inputs of any sign and size, and infinities; as many as a share of a sweep has."""
        if fmt not in self._unbounded:
            self._unbounded[fmt] = Unbounded(self.lab.bench(fmt, self.lab.length))
        return self._drawn(self._unbounded[fmt], share)

    def working_beyond(self, fmt: Format) -> Inputs:
        """A few such inputs, where the original's values are right and its gradients finite."""
        inputs = self.beyond(fmt, 0)
        _, gradients = _results(inputs, inputs.bench.subjects[ORIGINAL])
        if len(finite := np.flatnonzero(np.isfinite(gradients).all(axis=1))):
            inputs = inputs.some(finite)
        values = narrowed(inputs.bench, (ORIGINAL, inputs.bench.quantities[0]))
        return inputs.some(Hearing(values, inputs).worked())

    def with_array_settings(self, share: float) -> list[Inputs]:
        """Such inputs for each setting that the original takes as an array."""
        return [self._drawn(bench, share) for bench in self._array_settings]

    @cached_property
    def _array_settings(self) -> list[Unbounded]:
        bench = self.lab.bench(max(self.lab.formats, key=lambda f: f.precision), self.lab.length)
        found = (with_array_setting(bench, *item) for item in numeric_settings(bench).items())
        return list(filter(None, found))

    def _drawn(self, bench: Unbounded, share: float) -> Inputs:
        self._rounds += 1
        study = self.lab.setup.study
        count = study.samples * share * self.affordable / (bench.elementwise_size or 1)
        rng = np.random.default_rng([study.seed, self._rounds])
        return Inputs(bench, bench.draw(rng, max(round(count), _FEWEST_BEYOND)))

    def is_studied(self, bench: Bench) -> bool:
        """Whether its verdicts count. On other benches a rewrite need only be no worse."""
        return bench.fmt in self.lab.formats and not isinstance(bench, Unbounded)

    def hear(self, inputs: Inputs, subjects: Sequence[Subject] = ()) -> Hearing:
        bench = beside(inputs.bench, subjects)
        # Otherwise the truth costs little more than looking it up.
        if self.affordable < 1 or isinstance(bench, Unbounded):
            memory = self._memories.setdefault(inputs.bench, Memory(inputs.bench))
            bench.truth = memory  # type: ignore[method-assign, assignment]
        return Hearing(bench, inputs)

    def certifier(self, fmt: Format, finding: Finding, rewrite: Rewritten) -> Certifier:
        shared = copy(self.lab.certifier(fmt, finding.length, finding.settings))
        subject = rewrite.on(shared.bench)
        shared.bench = beside(shared.bench, [subject] if subject else [])
        return shared

    def witnesses(self, rows: Sequence[Row]) -> list[Inputs]:
        """The failing inputs of another command's result."""
        failing = (row for row in rows if row.verdict in ("inaccurate", "unstable"))
        return [inputs for row in failing if (inputs := witness_of(self.lab, row))]


def _results(inputs: Inputs, subject: Subject) -> tuple[Array, Array]:
    """The values and the gradients, each as (points, elements)."""
    found = subject.compute(inputs.batch, any(q.is_gradient for q in inputs.bench.quantities))

    def flat(arrays: Iterable[Array]) -> Array:
        columns = (x.reshape(len(x), -1).astype(float) for x in arrays)
        return np.hstack([np.zeros((size_of(inputs.batch), 0)), *columns])

    return flat(found.values), flat(found.gradients.values())


def where_changed(inputs: Inputs, subject: Subject) -> Inputs:
    """Without the points at which it cannot be worse, whose truth is then not needed."""
    old, new = (_results(inputs, x) for x in (inputs.bench.subjects[ORIGINAL], subject))
    if old[1].shape != new[1].shape:
        return inputs
    before, after = np.hstack(old), np.hstack(new)
    could_be_right = np.hstack([~np.isnan(old[0]), np.isfinite(old[1])])
    changed = ~np.isclose(after, before, rtol=2 * inputs.bench.fmt.eps, atol=0)
    return inputs.some((changed & could_be_right).any(axis=1))


def beside(bench: Bench, subjects: Sequence[Subject]) -> Bench:
    _ = bench.layouts, bench.units  # worked out once, for every copy
    together = copy(bench)
    together.subjects = [bench.subjects[ORIGINAL], *subjects]
    return together
