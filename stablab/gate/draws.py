"""A baseline's inputs: how they were drawn, and drawing them again for code that has changed.

A sweep's inputs depend on the function, through its constants and shapes, so those are recorded.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from stablab.analysis.bench import Bench
from stablab.analysis.nearby import spread
from stablab.analysis.plan import FAMILIES, Chunk, cotangents, draw_arguments, generator_of
from stablab.analysis.setup import Setup
from stablab.errors import StablabError
from stablab.formats import Array, Format
from stablab.gate.baseline import MOST_INPUTS, Draw, Part
from stablab.gate.evidence import Sweep, Trial
from stablab.inputs import literals
from stablab.inputs.families import Domain
from stablab.result import plain
from stablab.truth.ladder import Batch

_MOST_NUMBERS = 2**24


def recorded_chunks(sweep: Sweep) -> list[Chunk]:
    """All of a sweep's chunks; or of a very long one, some from all over it."""
    chunks, setup = sweep.chunks, sweep.lab.setup
    numbers = sum(math.prod(domain.shape) for domain in setup.domains(chunks[0].length).values())
    most = min(MOST_INPUTS, _MOST_NUMBERS // numbers)
    if sum(chunk.count for chunk in chunks) <= most:
        return chunks
    return [chunks[n] for n in spread(len(chunks), max(most // max(c.count for c in chunks), 1))]


def describe(sweep: Sweep) -> tuple[str, Draw]:
    """How the sweep's inputs were drawn, and a key for that."""
    bench, setup, study = sweep.bench, sweep.lab.setup, sweep.lab.setup.study
    parts = [_part(chunk, sweep.trial(chunk)) for chunk in recorded_chunks(sweep)]
    draw = Draw(
        study.seed,
        study.samples,
        {
            name: list(study.shape[name]) if name in study.shape else None
            for name in setup.arguments
        },
        {name: tuple(plain(ends)) for name, ends in study.range.items()},
        list(study.assume),
        bool(bench.elementwise_size),
        parts,
    )
    return f"{bench.fmt.name} {hashlib.sha256(msgspec.json.encode(draw)).hexdigest()[:8]}", draw


def _part(chunk: Chunk, trial: Trial) -> Part:
    setup, study = trial.bench.setup, trial.bench.setup.study
    own = {k: repr(x) for k, x in chunk.settings.items() if k not in study.set or k in study.vary}
    constants = trial.bench.constants if FAMILIES in dict(chunk.parts) else []
    digest = _digest(trial.batch, setup.arguments)
    return Part(chunk.number, chunk.length, list(chunk.parts), chunk.start, own, constants, digest)


def _digest(batch: Batch, names: list[str]) -> str:
    """Of the leading bits alone, since another machine's `exp2` may differ in the last."""
    digest = hashlib.sha256()
    for name in names:
        fraction, exponent = np.frexp(np.nan_to_num(batch[name].astype(np.float64)))
        rough = np.ldexp(np.rint(fraction * 2**8), exponent - 9) + 0.0
        digest.update(rough.astype("<f8").tobytes())
    return digest.hexdigest()[:8]


def renaming(draw: Draw, arguments: list[str]) -> dict[str, str]:
    """Each recorded argument's name now: the same, or else that of the new one in its order."""
    old, new = (
        [k for k in a if k not in b]
        for a, b in [(draw.shapes, arguments), (arguments, draw.shapes)]
    )
    renamed = dict(zip(old, new, strict=True)) if len(old) == len(new) else {}
    return {name: renamed.get(name, name) for name in draw.shapes}


@dataclass
class _RecordedSource:
    """Stands for the bench of the code as it was, in `plan.draw_arguments`."""

    setup: Setup
    fmt: Format
    length: int | None
    settings: Mapping[str, Any]
    domains: dict[str, Domain]
    constants: list[float]
    marks: dict[str, float] = field(default_factory=dict)

    @property
    def wrt(self) -> list[str]:
        return [name for name, domain in self.domains.items() if not domain.integer]


class Replay:
    """A baseline's inputs, judged for the code as it is now."""

    def __init__(self, sweep: Sweep, draw: Draw) -> None:
        self.sweep, self.lab, self.fmt, self.draw = sweep, sweep.lab, sweep.bench.fmt, draw
        self._names = renaming(draw, self.lab.setup.arguments)
        self._trials: dict[int, Trial | None] = {}

    def __iter__(self) -> Iterator[tuple[Trial | None, slice]]:
        """Each part, with its place among the inputs. None if it cannot be drawn or judged."""
        start = 0
        for place, part in enumerate(self.draw.parts):
            own = slice(start, start := start + part.count)
            if self._is_left_out(part):
                continue
            if place not in self._trials:
                try:
                    self._trials[place] = self._trial(part)
                except (StablabError, LookupError, ValueError, AssertionError):
                    self._trials[place] = None  # the study or the function no longer takes it
            yield self._trials[place], own

    def _is_left_out(self, part: Part) -> bool:
        """A value of --vary that the study has dropped, or a row too long for the new formula."""
        vary, lengths = self.lab.setup.study.vary, self.lab.long_rows
        if any(k in vary and text not in map(repr, vary[k]) for k, text in part.settings.items()):
            return True
        return not vary and bool(lengths) and (part.length or 0) > max(lengths)

    @cached_property
    def _setup(self) -> Setup:
        """The study as it was."""
        draw, names, now = self.draw, self._names, self.lab.setup.study
        then = replace(
            now,
            seed=draw.seed,
            shape={names[k]: tuple(shape) for k, shape in draw.shapes.items() if shape is not None},
            range={names[k]: (float(low), float(high)) for k, (low, high) in draw.ranges.items()},
            assume=tuple(draw.assume) if all(k == x for k, x in names.items()) else now.assume,
        )
        return Setup(then)

    def _trial(self, part: Part) -> Trial | None:
        recorded = {name: literals.parse(text) for name, text in part.settings.items()}
        settings = self.lab.setup.study.settings_over(recorded)
        chunk = Chunk(self.fmt, part.length, (*part.sources,), part.number, part.start, settings)
        setup, order = self._setup, list(self._names.values())
        domains = {name: setup.domains(part.length)[name] for name in order}
        source = _RecordedSource(setup, self.fmt, part.length, settings, domains, part.constants)
        rng = generator_of(setup, chunk)
        batch, _ = draw_arguments(source, rng, chunk)
        if _digest(batch, order) != part.digest:
            return None
        bench = self._bench(chunk, batch)
        batch = {k: batch[k].reshape(chunk.count, *d.shape) for k, d in bench.domains.items()}
        if any(quantity.is_gradient for quantity in bench.quantities):
            batch |= cotangents(bench, rng, chunk.count, self.draw.elementwise)
        return self.sweep.judged_already(chunk, batch) or Trial(self.lab, bench, batch)

    def _bench(self, chunk: Chunk, batch: Mapping[str, Array]) -> Bench:
        """Single numbers go to the function as it takes them now: as scalars, or in arrays."""
        length = chunk.length
        if all(x[0].size == 1 for x in batch.values()):
            usual = self.lab.setup.domains(self.lab.length).values()
            length = self.lab.length if all(math.prod(d.shape) == 1 for d in usual) else None
        return self.lab.bench(self.fmt, length, chunk.settings)
