"""Running a study from end to end."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from stablab.analysis import agreement, notes, rows, samples, shaping
from stablab.analysis.bench import Bench, NothingToJudge
from stablab.analysis.curves import curves
from stablab.analysis.dispatch.dispatch import forks_formats, surveyed
from stablab.analysis.dispatch.survey import Survey
from stablab.analysis.exhaustive import why_too_many
from stablab.analysis.judge import Judged, judge
from stablab.analysis.plan import Chunk, draw, plan, pool
from stablab.analysis.setup import Setup
from stablab.analysis.subject import about
from stablab.analysis.tally import Finding, Key, Tally, tally
from stablab.analysis.targets import Target
from stablab.analysis.witness import Certifier
from stablab.errors import StablabError
from stablab.forks import side_by_side
from stablab.formats import Format
from stablab.ops.op import DEFAULT_LENGTH
from stablab.result import Curves, Result, Row
from stablab.study import Study
from stablab.tracing.calling import AlwaysRaises
from stablab.truth.ladder import Batch, size_of, subset
from stablab.version import VERSION

Progress: TypeAlias = Callable[[float, str], None]  # the share that is done, and what runs now
_Found: TypeAlias = tuple[int, Row, Tally]  # with its target's place

_CONFIRMED_ELEMENTS, _CONFIRMED_EVERY = 48, 128  # by mpmath, in one of every so many chunks
_LIBRARIES = ("numpy", "scipy", "ml_dtypes", "mpmath", "torch", "jax")


@contextmanager
def _torch_on_one_thread() -> Iterator[None]:
    """How PyTorch splits a large array among threads changes last bits, and workers have fewer."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Lab:
    """`whole` judges the one input given, as it is, even if the function is elementwise.

    The first `keeps` chunks of each format stay in `kept`, if this process judged them.
    A worker is given `identities`, since it has the functions without their files.
    """

    def __init__(
        self,
        study: Study,
        whole: bool = False,
        identities: Sequence[tuple[str, str | None]] = (),
        keeps: int = 0,
    ) -> None:
        self.setup, self.whole, self.keeps = Setup(study), whole, keeps
        self.kept: dict[tuple[str, int], tuple[Bench, Batch, Judged]] = {}
        if whole and (missing := [k for k in self.setup.arguments if k not in study.at]):
            flags = " ".join(f"--at {name}=…" for name in missing)
            raise StablabError(f"eval needs a value for every argument. Add {flags}")
        self.notes = dict.fromkeys(self.setup.notes)
        self._frameworks: dict[Target, str] = {}
        self._loaded_by_forks: dict[str, str] = {}  # libraries' versions
        self._certifiers: dict[tuple[str, int | None, str], Certifier] = {}
        targets = (*self.setup.targets, self.setup.reference)
        for target, (label, framework) in zip(targets, identities, strict=False):
            vars(target)["label"] = label
            self._frameworks |= {target: framework} if framework else {}
        self.formats = self._usable_formats()
        if any(target.is_built_in for target in self.setup.targets):
            self.formats = self._supported_formats()
        first = self._first_bench()
        first.check_repeatable()
        self.notes |= dict.fromkeys(samples.notes(study.data, first.wrt, self.formats))
        bench_at = partial(self.bench, first.fmt)
        single = not whole and shaping.takes_single_numbers(first, bench_at)
        if self.setup.has_users_code:
            self._check_trace(first)
            singles = (self.bench(fmt, None) for fmt in self.formats)
            single = single and all(shaping.ignores_other_elements(b, pool(b)) for b in singles)
        self.length = None if single else DEFAULT_LENGTH
        self.long_rows = () if whole else shaping.long_rows(first, bench_at)

    def _check_trace(self, bench: Bench) -> None:
        """Raises TraceError unless the truth's formula is the real call's, wherever it branches."""
        reference = bench.reference
        if reference.target.op is None:
            batch = agreement.across_thresholds(bench.formula, pool(bench))
            if size_of(batch):
                label = reference.target.label
                about(label, lambda: reference.check_trace(batch, reference.compute(batch, False)))

    def _usable_formats(self) -> list[Format]:
        reasons = {
            fmt: self.setup.why_skip(fmt) or why_too_many(self.setup, fmt)
            for fmt in self.setup.study.dtype
        }
        skipped = [f"{fmt.name} is skipped: {why}" for fmt, why in reasons.items() if why]
        if len(skipped) == len(reasons):
            raise StablabError("; ".join(skipped))
        self.notes |= dict.fromkeys(skipped)
        return [fmt for fmt, why in reasons.items() if not why]

    def _supported_formats(self) -> list[Format]:
        """Those that some target runs in. Every bench of a format then has the same subjects."""
        formats = list(self.formats)
        for fmt in self.formats:
            try:
                self.bench(fmt, DEFAULT_LENGTH)
            except NothingToJudge:
                formats.remove(fmt)
            except AlwaysRaises:  # whatever the format, so the first bench deals with it
                break
        skipped = [
            f"{target.label} is skipped in {name}: it raised {reason}"
            for (target, name), reason in self.setup.unsupported.items()
        ]
        if not formats:
            raise StablabError("; ".join(skipped))
        self.notes |= dict.fromkeys(skipped)
        return formats

    def _first_bench(self) -> Bench:
        """In the widest format, which every library supports. Scalar code gets scalars."""
        fmt, setup = max(self.formats, key=lambda f: f.precision), self.setup
        try:
            return self.bench(fmt, DEFAULT_LENGTH)
        except AlwaysRaises as error:
            unshaped = [
                k for k in setup.arguments if k not in setup.study.shape and not setup.is_given(k)
            ]
            if setup.op or not unshaped or error.raised[0].unbound:
                raise
            self.setup = Setup(
                replace(setup.study, shape={**setup.study.shape, **dict.fromkeys(unshaped, ())})
            )
            try:
                return self.bench(fmt, DEFAULT_LENGTH)
            except AlwaysRaises:
                error.args = (
                    f"{error} Set others with --shape, or name its framework with --framework.",
                )
                raise error from None

    def certifier(self, fmt: Format, length: int | None, settings: Mapping[str, Any]) -> Certifier:
        key = (fmt.name, length, repr(settings))
        if key not in self._certifiers:
            bench = Bench(self.setup, fmt, length, settings, self._frameworks)
            for subject in (s for s in bench.subjects if not s.adapter.compiles_each_shape):
                if length is None:
                    subject.try_stacking(tolerance=8 * fmt.eps)
                elif subject.target.op and length == DEFAULT_LENGTH:
                    subject.try_stacking(tolerance=0)
            self._certifiers[key] = Certifier(bench)
        return self._certifiers[key]

    def bench(
        self, fmt: Format, length: int | None, settings: Mapping[str, Any] | None = None
    ) -> Bench:
        return self.certifier(
            fmt, length, self.setup.study.set if settings is None else settings
        ).bench

    def measure(self, chunk: Chunk) -> dict[Key, Tally]:
        certifier = self.certifier(chunk.fmt, chunk.length, chunk.settings)
        batch, axes = draw(certifier.bench, chunk)
        judged = judge(certifier.bench, batch)
        self.take_notes(certifier.bench, batch, judged)
        if chunk.number < self.keeps:
            self.kept[chunk.fmt.name, chunk.number] = certifier.bench, batch, judged
        if chunk.number % _CONFIRMED_EVERY == 0 and size_of(batch) > 1:
            size = sum(x[0].size for x in batch.values())
            rng = np.random.default_rng(self.setup.study.seed)
            sample = rng.integers(size_of(batch), size=max(_CONFIRMED_ELEMENTS // size, 1))
            for of_gradients, truth in judged.truth.items():
                certifier.confirm(subset(batch, sample), [x[sample] for x in truth], of_gradients)
        return tally(certifier.bench, batch, judged, axes)

    def take_notes(self, bench: Bench, batch: Batch, judged: Judged) -> None:
        self.notes |= dict.fromkeys(
            [*notes.on_inputs(bench, batch), *notes.on_calls(bench, judged)]
        )

    @cached_property
    def chunks(self) -> list[Chunk]:
        benches = (self.bench(fmt, self.length) for fmt in self.formats)
        return [chunk for bench in benches for chunk in plan(bench, self.long_rows)]

    def survey(self, start: int, stop: int) -> Survey:
        """Of these chunks. It depends neither on the process nor on what it measured before."""
        survey, earlier = Survey(), self.notes
        try:
            for chunk in self.chunks[start:stop]:
                self.notes = {}
                self._forget_paths()
                with _torch_on_one_thread():
                    survey += Survey(1, {chunk.fmt.name: self.measure(chunk)}, tuple(self.notes))
        finally:
            self.notes = earlier
        return survey

    def _forget_paths(self) -> None:
        """Which ways through a function's conditions get traced depends on earlier inputs."""
        for key, certifier in list(self._certifiers.items()):
            subjects = (*certifier.bench.subjects, certifier.bench.reference)
            formulas = (vars(subject).get("formula") for subject in subjects)  # if traced yet
            if any(formula and formula.root.branches for formula in formulas):
                del self._certifiers[key]

    @property
    def identities(self) -> list[tuple[str, str | None]]:
        """The label and framework of each target and of the reference."""
        targets = (*self.setup.targets, self.setup.reference)
        return [(t.label, t.framework or self._frameworks.get(t)) for t in targets]

    @property
    def versions(self) -> dict[str, str]:
        """The part of the environment that does not depend on what has been run so far."""
        always = ("stablab", "numpy", "torch", "jax")
        return {name: version for name, version in self.environment().items() if name in always}

    def run(self, command: str, progress: Progress | None = None) -> Result:
        report = progress or (lambda done, what: None)
        if not forks_formats(self):
            return self._result(command, self._rows(report))

        def alone(fmt: Format) -> tuple[list[_Found], dict[str, None], dict[str, str]]:
            lab = copy(self)
            lab.formats = [fmt]
            return lab._rows(lambda done, what: None), lab.notes, lab.environment()

        found: list[_Found] = []
        for done, (part, remarks, versions) in enumerate(side_by_side(alone, self.formats), 1):
            found += part
            self.notes |= remarks
            self._loaded_by_forks |= versions
            report(done / len(self.formats), self.formats[min(done, len(self.formats) - 1)].name)
        return self._result(command, found)

    def _rows(self, report: Progress) -> list[_Found]:
        with surveyed(self, report) as survey:
            self.notes |= dict.fromkeys(survey.notes)
            self._forget_paths()
            return [x for fmt in self.formats for x in self._rows_of(fmt, survey.tallies[fmt.name])]

    def _rows_of(self, fmt: Format, tallies: Mapping[Key, Tally]) -> list[_Found]:
        def certifier_of(finding: Finding) -> Certifier:
            return self.certifier(fmt, finding.length, finding.settings)

        places = [self.setup.targets.index(s.target) for s in self.bench(fmt, self.length).subjects]
        return [
            (places[key[0]], rows.row(*key, part, certifier_of), part)
            for key, part in tallies.items()
        ]

    def _result(self, command: str, found: list[_Found]) -> Result:
        found.sort(key=lambda entry: entry[0])
        plotted = [] if command == "eval" else [(row, part) for _, row, part in found]
        label = op.diagnostic.label if (op := self.setup.op) and op.diagnostic else ""
        return Result(
            command=command,
            formula=op.formula if op else None,
            environment=self.environment(),
            results=[row for _, row, _ in found],
            notes=notes.joined(self.notes),
            curves=Curves(
                curves(plotted, "error"),
                curves(plotted, "magnitude"),
                curves(plotted, "diagnostic", label),
            ),
        )

    def environment(self) -> dict[str, str]:
        used = [
            name
            for name in _LIBRARIES
            if name not in ("torch", "jax") or name in self._frameworks.values()
        ]
        versions = {
            name: self._loaded_by_forks.get(name) or str(sys.modules[name].__version__)
            for name in used
            if name in sys.modules or name in self._loaded_by_forks
        }
        python = ".".join(map(str, sys.version_info[:3]))
        return {"stablab": VERSION, "python": python, **versions, "device": self.setup.study.device}
