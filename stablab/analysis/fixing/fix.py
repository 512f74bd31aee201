"""A fix from end to end: find the faults, search for rewrites, and verify the best."""

import ast
import difflib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from stablab.analysis import rows
from stablab.analysis.fixing.callers import conversions
from stablab.analysis.fixing.court import ORIGINAL, Court, Rewritten
from stablab.analysis.fixing.patching import lines_of, overwrite, with_comments
from stablab.analysis.fixing.reading import Reading
from stablab.analysis.fixing.search import Candidate, Search, faults
from stablab.analysis.fixing.source import NoSource, Source
from stablab.analysis.fixing.template import DoesNotApply
from stablab.analysis.fixing.verify import FIXED, Verification, Verifier
from stablab.analysis.lab import Lab, Progress
from stablab.analysis.nearby import spread
from stablab.analysis.replay import Inputs
from stablab.analysis.search.hunt import FIRST_SAMPLES, hunt, seconds
from stablab.analysis.tally import Key, Tally
from stablab.analysis.verdict import INACCURATE
from stablab.errors import StablabError
from stablab.formats import Format
from stablab.result import Fix, Result, Row
from stablab.study import Study, TargetSpec
from stablab.truth.ladder import size_of

DEFAULT_BUDGET = 30.0
SAMPLES = 2048
_FIRST_SHARE = 1 / 2  # of the samples, to find the faults
_FAILURES, _ORDINARY = 16, 48  # inputs for screening, of each kind
_HUNT_SHARE, _LONGEST_HUNT = 1 / 15, 5.0  # of the budget, and in seconds, for each candidate
_MOST_VERIFIED, _MOST_REJECTED = 6, 24
_SWEEP_SHARE = 1 / 3  # of the budget, for the fresh inputs of one verification
_OVERTIME = 1.5  # budgets, after which a refused candidate is the last
_FEWEST_HUNT_SAMPLES = 256
_THINNED = "this function is slow to judge, so fewer inputs were drawn. Raise --budget for more"


def fix(
    target: TargetSpec,
    options: dict[str, Any],
    budget: float | str | None = None,
    write: bool = False,
    progress: Progress | None = None,
) -> Result:
    allowed = seconds(DEFAULT_BUDGET if budget is None else budget)
    for_a_sweep = math.inf  # a number of samples that was asked for is kept
    if options.get("samples") is None:
        options, for_a_sweep = {**options, "samples": SAMPLES}, allowed * _SWEEP_SHARE
    lab = Lab(Study.of(target, **options))
    (own, *others), study = lab.setup.targets, lab.setup.study
    if others:
        raise StablabError(f"fix takes one function, such as {own.label}")
    if write and own.op:
        raise StablabError(f"--write edits your own files, and {own.label} is in the catalogue")
    # No rewrite changes a hand-written gradient, and nobody runs a simulated one.
    simulated = lab.bench(lab.formats[0], lab.length).subjects[ORIGINAL].simulated
    if study.grad is not False and (own.gradient or (simulated and not study.grad)):
        options = {**options, "grad": False}
        lab = Lab(replace(study, grad=False))
    court = Court(lab, for_a_sweep)
    return _Fixer(court, options, allowed, progress or (lambda done, what: None)).run(write)


class _Fixer:
    def __init__(
        self, court: Court, options: dict[str, Any], budget: float, progress: Progress
    ) -> None:
        lab = court.lab
        self.lab, self.options, self.budget, self.progress = lab, options, budget, progress
        self.court, self.started = court, time.monotonic()
        self.target = lab.setup.targets[0]
        self.bench = lab.bench(lab.formats[0], lab.length)
        self.verifier = Verifier(self.court, self._hunt_rewrite)

    def in_time(self, budgets: float = 1) -> bool:
        spent = (time.monotonic() - self.started) / self.budget
        self.progress(min(spent, 1), "fixing")
        return spent < budgets

    def run(self, write: bool) -> Result:
        source, why = None, ""
        try:
            source = Source(self.target.function)
        except NoSource as error:
            why = str(error)
            if write:
                raise StablabError(f"--write cannot edit {self.target.label}: {why}") from error
        if write and source:
            source.check_writable()
        failures, ordinary, faulty_rows = self._first_look()
        if not failures:
            hunted = self._hunt_original(brief=True)
            failures = self.court.witnesses(hunted.results)
            faulty_rows = hunted.results
            if not failures:
                return msgspec.structs.replace(hunted, command="fix", fix=None)
        if source is None:
            return self._no_fix(why, failures)
        setup = self.lab.setup
        arguments = {name: spec.integer for name, spec in setup.specs.items()}
        framework = self.bench.subjects[ORIGINAL].adapter.name
        scope = source.scope(framework, arguments, dict(self.bench.settings))
        try:
            source.module(source.text, scope)
        except NoSource as error:
            return self._no_fix(str(error), failures)
        blamed = {entry.source for row in faulty_rows for entry in row.blame}
        search = Search(self.court, source, scope, blamed, self.in_time)
        faulty = {inputs.bench for inputs in failures}
        ordinary = [x for x in ordinary if x.bench in faulty]
        search.learn([*failures, *ordinary, *self._working_beyond({x.fmt for x in faulty})])
        best = self._best(search) if faults(search.known, INACCURATE) else None
        if best is None:
            return self._no_fix(self._why_none(search), [*failures, *search.screen])
        return self._result(search, *best, write)

    def _first_look(self) -> tuple[list[Inputs], list[Inputs], list[Row]]:
        """Failing inputs; ordinary ones; and each format's worst row, for its blame."""
        failures, ordinary, worst_rows = [], [], []
        for fmt in self.lab.formats:
            tallies: dict[Key, Tally] = {}
            for inputs in self.court.fresh(fmt, _FIRST_SHARE):
                self.in_time()
                hearing = self.court.timed(inputs)
                share = max(self.court.affordable, 1 / 4)
                ordinary.append(inputs.some(spread(size_of(inputs.batch), int(_ORDINARY * share))))
                if faults(hearing.levels(ORIGINAL), INACCURATE):
                    failures.append(hearing.failures(ORIGINAL, int(_FAILURES * share)))
                for key, part in hearing.tallies().items():
                    tallies.setdefault(key, Tally()).merge(part)
            key, worst = max(tallies.items(), key=lambda item: item[1].level)
            if worst.level:
                worst_rows.append(self._row(fmt, key, worst))
        return failures, ordinary, worst_rows

    def _working_beyond(self, formats: Collection[Format]) -> Iterator[Inputs]:
        """A few inputs beyond the study that the original gets right, for screening."""
        for fmt in (x for x in self.lab.formats if x in formats):
            with suppress(StablabError):  # it cannot be traced, so no rewrite will be verified
                yield self.court.working_beyond(fmt)

    def _row(self, fmt: Format, key: Key, found: Tally) -> Row:
        return rows.row(
            *key,
            replace(found, findings={0: found.witness}),
            lambda finding: self.lab.certifier(fmt, finding.length, finding.settings),
        )

    def _best(self, search: Search) -> tuple[Candidate, Verification] | None:
        """Search, verify the leader, and let what it got wrong guide the next search."""
        best: tuple[tuple[int, ...], Candidate, Verification] | None = None
        verified: list[Candidate] = []
        while len(verified) < _MOST_VERIFIED and (self.in_time() or not (best or verified[1:])):
            if verified and not self.in_time(_OVERTIME):
                break
            if (leader := self._leader(search, verified)) is None:
                break
            candidate, found = leader
            promised = search.rank(candidate)
            if best and promised >= best[0]:
                break
            verified.append(candidate)
            self.verifier.sweep(found)
            self.verifier.finish(found)
            search.known = found.before
            if not found.objection and not search.improves(found.after):
                found.objection = "it fails on fresh inputs"
            candidate.rejected = found.objection
            rank = search.rank(candidate, found.after)
            if not found.objection:
                best = min(filter(None, [best, (rank, candidate, found)]), key=lambda x: x[0])
                if rank[:2] <= promised[:2]:
                    break
            search.learn(found.lessons)
            if found.objection:
                search.narrow(candidate)
        return best and best[1:]

    def _leader(
        self, search: Search, verified: list[Candidate]
    ) -> tuple[Candidate, Verification] | None:
        """The best finalist that passes the cheap checks. A rejection may reopen the search."""
        search.run()
        while candidate := next((x for x in search.finalists() if x not in verified), None):
            text, rewrite = self._for_every_caller(search, candidate)
            found = self.verifier.screen(text, rewrite, search.screen, search.known)
            if not found.objection:
                return candidate, found
            candidate.rejected = found.objection
            if candidate.new_failures:
                search.narrow(candidate)
            rejected = sum(bool(x.rejected) for x in search.candidates.values())
            if rejected > _MOST_REJECTED or not self.in_time(_OVERTIME):
                break
            search.run()
        return None

    def _for_every_caller(self, search: Search, candidate: Candidate) -> tuple[str, Rewritten]:
        """With an argument made a float array first, wherever that keeps a caller working."""
        assert candidate.rewrite is not None
        callers, text, rewrite = self.verifier.callers, candidate.text, candidate.rewrite
        broken = callers.broken(rewrite.function)
        for name in reversed(self.bench.wrt):  # each line goes above the last
            with suppress(DoesNotApply):
                for converted in conversions(Reading(text, search.scope), name, self.bench.wrt):
                    if not any(name in call.names for call in broken):
                        break
                    _, new = search.loaded(converted)
                    if {*(left := callers.broken(new.function))} < {*broken}:
                        text, rewrite, broken = converted, new, left
        if broken:  # no single line helps where all the arguments are Python numbers
            with suppress(DoesNotApply):
                converted = candidate.text
                for name in reversed(self.bench.wrt):
                    *_, converted = conversions(Reading(converted, search.scope), name, [name])
                if not callers.broken((new := search.loaded(converted)[1]).function):
                    return converted, new
        return text, rewrite

    def _hunt_options(self) -> dict[str, Any]:
        """With the ranges of the sweep, which a hunt would otherwise widen."""
        setup = self.lab.setup
        own = {k: (d.low, d.high) for k, d in self.bench.domains.items() if not setup.is_given(k)}
        ranges = setup.study.range if self.target.op else own
        return {**self.options, "range": ranges, "samples": None}

    def _hunt_original(self, brief: bool, known: Sequence[Inputs] = ()) -> Result:
        target, tried = self.lab.setup.study.target[0], [(x.bench, x.batch) for x in known]
        samples = max(round(FIRST_SAMPLES * self.court.affordable), _FEWEST_HUNT_SAMPLES)
        options = self._hunt_options() | {"samples": samples}
        return hunt(target, options, self.budget / 3, brief=brief, known=tried)

    def _hunt_rewrite(self, function: Callable[..., Any]) -> list[Row]:
        setup = self.lab.setup
        budget = min(self.budget * _HUNT_SHARE, _LONGEST_HUNT)
        reference = setup.study.reference or (self.target.op and self.target.op.name)
        framework = self.bench.subjects[ORIGINAL].adapter.name
        changes = {"reference": reference, "framework": framework, "samples": _FEWEST_HUNT_SAMPLES}
        return hunt(function, self._hunt_options() | changes, budget, brief=True).results

    def _why_none(self, search: Search) -> str:
        tried = [x for x in search.candidates.values() if x.levels and x is not search.root]
        rejected = [x for x in tried if x.rejected]
        why = f"no rewrite mends it, of {len(tried)} tried" if tried else "no rule applies to it"
        if rejected:
            nearest = min(rejected, key=search.rank)
            rules = ", ".join(dict.fromkeys(step.rule for step in nearest.steps))
            why += f". The nearest ({rules}) was refused: {nearest.rejected}"
        return why if self.in_time() else f"{why}. The budget of {self.budget:g} s ran out"

    def _no_fix(self, why: str, known: Sequence[Inputs]) -> Result:
        """The hunt is told the `known` inputs, so that its safe range leaves out their failures."""
        hunted = self._hunt_original(brief=False, known=known)
        notes = [f"no verified fix: {why}", *hunted.notes]
        return msgspec.structs.replace(hunted, command="fix", fix=None, notes=notes)

    def _assumptions(
        self, search: Search, candidate: Candidate, found: Verification
    ) -> Iterator[str]:
        sameness, function = self.verifier.sameness, found.rewrite.function
        yield from dict.fromkeys(x for step in candidate.steps for x in step.assumes)
        for name in self.lab.setup.study.set:
            yield f"{name} keeps the value that was set, since no other was tried"
        for name, value in sameness.settings_that_matter(function):
            yield f"{name} keeps its value: with {name}={value!r} the fix is another function"
        was_guessed = not self.lab.setup.study.framework and _has_only_operators(search.root.text)
        if was_guessed and not _has_only_operators(found.text):
            yield f"the arguments come from {search.scope.framework}; --framework names another"

    def _result(
        self, search: Search, candidate: Candidate, found: Verification, write: bool
    ) -> Result:
        source, sameness = search.source, self.verifier.sameness
        before = self.verifier.rows(found, ORIGINAL)
        after = [
            msgspec.structs.replace(row, reproduce=None) for row in self.verifier.rows(found, FIXED)
        ]
        text = with_comments(source.text, found.text)
        if self.target.op or not source.editable:
            old, new, file = source.text, text, self.target.label
        else:
            old, new, file = source.whole, source.edited(text, search.scope), _shown(source.file)
        diff = difflib.unified_diff(lines_of(old), lines_of(new), file, file)
        assumes = list(self._assumptions(search, candidate, found))
        if write:
            overwrite(source.file, old, new)
        return Result(
            command="fix",
            environment=self.lab.environment(),
            results=before,
            notes=[*self.lab.notes, *[_THINNED] * (self.court.affordable < 1)],
            fix=Fix(
                source=source.module(text, search.scope),
                diff="".join(diff),
                rules=list(dict.fromkeys(step.rule for step in candidate.steps)),
                widened=candidate.widened,
                assumes=assumes,
                results=after,
                fresh_inputs=found.fresh_inputs,
                other_shapes=sameness.other_shapes,
                other_formats=found.other_formats,
                written=source.file if write else None,
            ),
        )


def _has_only_operators(text: str) -> bool:
    """Such a function takes the arrays of any library."""
    return not any(isinstance(x, ast.Call) for x in ast.walk(ast.parse(text)))


def _shown(file: str) -> str:
    path, here = Path(file), Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
