"""A fix from end to end: find the faults, search for rewrites, and verify the best."""

import difflib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from stablab.analysis import rows
from stablab.analysis.fixing.court import ORIGINAL, Court, Inputs
from stablab.analysis.fixing.search import Candidate, Search, faults
from stablab.analysis.fixing.source import NoSource, Source
from stablab.analysis.fixing.verify import FIXED, Verification, Verifier
from stablab.analysis.lab import Lab, Progress
from stablab.analysis.nearby import spread
from stablab.analysis.search.hunt import hunt, seconds
from stablab.analysis.tally import Key, Tally
from stablab.analysis.verdict import INACCURATE
from stablab.errors import StablabError
from stablab.formats import FORMATS, Format
from stablab.result import VERDICTS, Fix, Result, Row
from stablab.study import Study, TargetSpec
from stablab.truth.ladder import size_of

DEFAULT_BUDGET = 30.0
SAMPLES = 2048
_FIRST_SHARE = 1 / 2  # of the samples, to find the faults
_FAILURES, _ORDINARY = 16, 48  # inputs for screening, of each kind
_HUNT_SHARE, _LONGEST_HUNT = 1 / 15, 5.0  # of the budget, and in seconds, for each candidate
_MOST_VERIFIED, _MOST_REJECTED = 6, 24


def fix(
    target: TargetSpec,
    options: dict[str, Any],
    budget: float | str | None = None,
    write: bool = False,
    progress: Progress | None = None,
) -> Result:
    allowed = seconds(DEFAULT_BUDGET if budget is None else budget)
    if options.get("samples") is None:
        options = {**options, "samples": SAMPLES}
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
    return _Fixer(lab, options, allowed, progress or (lambda done, what: None)).run(write)


class _Fixer:
    def __init__(
        self, lab: Lab, options: dict[str, Any], budget: float, progress: Progress
    ) -> None:
        self.lab, self.options, self.budget, self.progress = lab, options, budget, progress
        self.court, self.started = Court(lab), time.monotonic()
        self.target = lab.setup.targets[0]
        self.bench = lab.bench(lab.formats[0], lab.length)
        self.verifier = Verifier(self.court, self._hunt_rewrite)
        self._swept: dict[Format, dict[Key, Tally]] = {}

    def in_time(self) -> bool:
        spent = (time.monotonic() - self.started) / self.budget
        self.progress(min(spent, 1), "fixing")
        return spent < 1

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
        failures, ordinary = self._first_look()
        if failures:
            faulty_rows = self._worst_swept()
        else:
            hunted = self._hunt(self.lab.setup.study.target[0], self.budget / 3, brief=True)
            failures = self.court.witnesses(hunted.results, FORMATS)
            faulty_rows = hunted.results
            if not failures:
                return msgspec.structs.replace(hunted, command="fix", fix=None)
        if source is None:
            return self._no_fix(why)
        setup = self.lab.setup
        arguments = {name: spec.integer for name, spec in setup.specs.items()}
        framework = self.bench.subjects[ORIGINAL].adapter.name
        scope = source.scope(framework, arguments, dict(self.bench.settings))
        try:
            source.module(source.text, scope)
        except NoSource as error:
            return self._no_fix(str(error))
        blamed = {entry.source for row in faulty_rows for entry in row.blame}
        search = Search(self.court, source, scope, blamed, self.in_time)
        faulty = {inputs.bench for inputs in failures}
        search.learn([*failures, *(x for x in ordinary if x.bench in faulty)])
        best = self._best(search) if faults(search.known, INACCURATE) else None
        if best is None:
            return self._no_fix(self._why_none(search))
        return self._result(search, *best, write)

    def _first_look(self) -> tuple[list[Inputs], list[Inputs]]:
        """Failing inputs, and ordinary ones."""
        failures, ordinary = [], []
        for fmt in self.lab.formats:
            tallies = self._swept[fmt] = {}
            for inputs in self.court.fresh(fmt, _FIRST_SHARE):
                self.in_time()
                hearing = self.court.hear(inputs)
                ordinary.append(inputs.some(spread(size_of(inputs.batch), _ORDINARY)))
                if faults(hearing.levels(ORIGINAL), INACCURATE):
                    failures.append(hearing.failures(ORIGINAL, _FAILURES))
                for key, part in hearing.tallies().items():
                    tallies.setdefault(key, Tally()).merge(part)
        return failures, ordinary

    def _swept_row(self, fmt: Format, key: Key) -> Row:
        found = self._swept[fmt][key]
        return rows.row(
            *key,
            replace(found, findings={0: found.witness}),
            lambda finding: self.lab.certifier(fmt, finding.length, finding.settings),
        )

    def _worst_swept(self) -> list[Row]:
        """Each format's worst row, for its blame."""
        worst = {
            fmt: max(x.items(), key=lambda item: item[1].level) for fmt, x in self._swept.items()
        }
        return [self._swept_row(fmt, key) for fmt, (key, found) in worst.items() if found.level]

    def _best(self, search: Search) -> tuple[Candidate, Verification] | None:
        """Search, verify the leader, and let what it got wrong guide the next search."""
        best: tuple[tuple[int, ...], Candidate, Verification] | None = None
        verified: list[Candidate] = []
        while len(verified) < _MOST_VERIFIED and (self.in_time() or not (best or verified[1:])):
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
        return best and best[1:]

    def _leader(
        self, search: Search, verified: list[Candidate]
    ) -> tuple[Candidate, Verification] | None:
        """The best finalist that passes the cheap checks. A rejection may reopen the search."""
        search.run()
        while candidate := next((x for x in search.finalists() if x not in verified), None):
            assert candidate.rewrite is not None
            found = self.verifier.screen(candidate.rewrite, search.screen, search.known)
            if not found.objection:
                return candidate, found
            candidate.rejected = found.objection
            if sum(bool(x.rejected) for x in search.candidates.values()) > _MOST_REJECTED:
                break
            search.run()
        return None

    def _hunt(self, target: TargetSpec, budget: float, brief: bool, **changes: Any) -> Result:
        """Over the ranges of the sweep, which a hunt would otherwise widen."""
        setup = self.lab.setup
        own = {k: (d.low, d.high) for k, d in self.bench.domains.items() if not setup.is_given(k)}
        ranges = setup.study.range if self.target.op else own
        options = {**self.options, "range": ranges, "samples": None, **changes}
        return hunt(target, options, budget, brief=brief)

    def _hunt_rewrite(self, function: Callable[..., Any]) -> list[Row]:
        setup = self.lab.setup
        budget = min(self.budget * _HUNT_SHARE, _LONGEST_HUNT)
        reference = setup.study.reference or (self.target.op and self.target.op.name)
        framework = self.bench.subjects[ORIGINAL].adapter.name
        changes = {"reference": reference, "framework": framework, "samples": 256}
        return self._hunt(function, budget, brief=True, **changes).results

    def _why_none(self, search: Search) -> str:
        tried = [x for x in search.candidates.values() if x.levels and x is not search.root]
        rejected = [x for x in tried if x.rejected]
        why = f"none of {len(tried)} rewrites mends it" if tried else "no rule applies to it"
        if rejected:
            nearest = min(rejected, key=search.rank)
            rules = ", ".join(dict.fromkeys(step.rule for step in nearest.steps))
            why += f". The nearest ({rules}) was refused: {nearest.rejected}"
        return why if self.in_time() else f"{why}. The budget of {self.budget:g} s ran out"

    def _no_fix(self, why: str) -> Result:
        hunted = self._hunt(self.lab.setup.study.target[0], self.budget / 3, brief=False)
        found = {(row.dtype, row.wrt, row.output): row for row in hunted.results}
        for fmt, tallies in self._swept.items():  # the hunt may miss what the sweep came upon
            for key, swept in tallies.items():
                name = fmt.name, key[1].wrt, None if key[1].is_gradient else key[1].place
                if name in found and swept.level > VERDICTS.index(found[name].verdict):
                    found[name] = self._swept_row(fmt, key)
        notes = [f"no verified fix: {why}", *hunted.notes]
        return msgspec.structs.replace(
            hunted, command="fix", fix=None, notes=notes, results=list(found.values())
        )

    def _result(
        self, search: Search, candidate: Candidate, found: Verification, write: bool
    ) -> Result:
        source, sameness = search.source, self.verifier.sameness
        before = self.verifier.rows(found, ORIGINAL)
        after = [
            msgspec.structs.replace(row, reproduce=None) for row in self.verifier.rows(found, FIXED)
        ]
        whole, file = (
            source.edited(candidate.text, search.scope),
            self.target.label.rpartition(":")[0],
        )
        if self.target.op or not source.editable:
            old, new, file = source.text, candidate.text, self.target.label
        else:
            old, new = source.whole, whole
        diff = difflib.unified_diff(old.splitlines(True), new.splitlines(True), file, file)
        assumes = [step.assumes for step in candidate.steps if step.assumes]
        if not sameness.holds_everywhere(found.rewrite.function):
            assumes.append("the arguments stay in the ranges that were studied")
        if write:
            source.write(whole)
        return Result(
            command="fix",
            environment=self.lab.environment(),
            results=before,
            notes=list(self.lab.notes),
            fix=Fix(
                source=candidate.module,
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
