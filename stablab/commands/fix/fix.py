"""A fix from end to end: find the faults, search for rewrites, and verify the best."""

import ast
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from stablab.commands import rows
from stablab.commands.assumed import assumed
from stablab.commands.fix.callers import conversions
from stablab.commands.fix.comparison import (
    FIXED,
    ORIGINAL,
    Rewritten,
    failing_points,
    is_identical,
    levels,
)
from stablab.commands.fix.explaining import explained
from stablab.commands.fix.files import NoSource
from stablab.commands.fix.offers import offer
from stablab.commands.fix.others import OtherCallers
from stablab.commands.fix.sampler import Sampler
from stablab.commands.fix.search import Candidate, Rank, Search, faults
from stablab.commands.fix.source import Source
from stablab.commands.fix.template import DoesNotApply
from stablab.commands.fix.tidying import tidied
from stablab.commands.fix.verify import Verification, Verifier
from stablab.commands.fix.widening import plainer
from stablab.commands.hunt.hunt import hunt
from stablab.errors import StablabError, TraceError
from stablab.evaluation.evaluator import Key
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.replay import Inputs
from stablab.evaluation.resolve import resolve
from stablab.evaluation.stats import Stats, collect, merge_into
from stablab.evaluation.verdict import INACCURATE
from stablab.formats import Format, spread
from stablab.graph.node import LARGE
from stablab.options.declarations import SEARCH, Progress
from stablab.options.study import Study
from stablab.results.result import Fix, NoFix, Result
from stablab.results.rows import Row
from stablab.storage import short_path
from stablab.tracing.refusal import WAY_OUT
from stablab.truth.ladder import batch_size

_FIRST_SHARE = 1 / 2  # of the samples, to find the faults
_FAILURES, _ORDINARY = 16, 48  # inputs for screening, of each kind
_HUNT_SHARE, _LONGEST_HUNT = 1 / 15, 5.0  # of the budget, and in seconds, for each candidate
_MOST_VERIFIED, _MOST_REJECTED = 6, 24
_FEWEST_VERIFIED = 2  # of those found, before it gives up for lack of time
_TIME_TO_WIDEN = 2  # budgets
_OVERTIME = 1.5  # budgets, after which a refused candidate is the last
_HUNT_SAMPLES = 256  # for each candidate
_OBSERVED = 8  # failing inputs on which the functions that run are noted
_THINNED = "this function is slow to judge, so fewer inputs were drawn. Raise --budget for more"


def fix(
    study: Study, budget: float, write: bool = False, progress: Progress | None = None
) -> Result:
    """Search for a verified rewrite. With `write`, edit the function's file."""
    if not study.is_certified:
        raise StablabError(
            "fix verifies a rewrite against the traced formula, so it does not take --reference "
            "float64. sweep, hunt and compare do"
        )
    try:
        evaluators = Evaluators(resolve(study))
    except TraceError as error:
        way_out = "fix needs the trace; sweep, hunt and compare do not, with --reference float64."
        raise error.reworded(str(error).replace(WAY_OUT, way_out)) from None
    own, *others = (problem := evaluators.problem).targets
    if others:
        raise StablabError(f"fix takes one function, such as {own.label}")
    if write and own.op:
        raise StablabError(f"--write edits your own files, and {own.label} is in the catalogue")
    if (size := evaluators.main(evaluators.formats[0]).space.size) > LARGE:
        raise StablabError(
            f"fix tries thousands of inputs, so one may have up to {LARGE:,} elements, not "
            f"{size:,}. Give a smaller --shape: a fix is verified at other shapes too"
        )
    # No rewrite changes a hand-written gradient, and nobody runs a simulated one.
    simulated = evaluators.main(evaluators.formats[0]).functions[ORIGINAL].simulated
    if study.grad is not False and (own.gradient or (simulated and not study.grad)):
        study = study.replace(grad=False)
        evaluators = Evaluators(replace(problem, study=problem.study.replace(grad=False)))
    with np.errstate(all="ignore"):  # infinities are among the inputs
        sampler = Sampler.within(evaluators, budget / 3)
        return _Fixer(sampler, study, budget, progress or (lambda done, what: None)).run(write)


class _Fixer:
    def __init__(self, sampler: Sampler, study: Study, budget: float, progress: Progress) -> None:
        evaluators = sampler.evaluators
        self.evaluators, self.study, self.budget, self.progress = (
            evaluators,
            study,
            budget,
            progress,
        )
        self.sampler, self.started = sampler, time.monotonic()
        self.target = evaluators.problem.targets[0]
        self.evaluator = evaluators.main(evaluators.formats[0])
        self.verifier = Verifier(self.sampler, self._hunt_rewrite)

    def in_time(self, budgets: float = 1) -> bool:
        spent = (time.monotonic() - self.started) / self.budget
        self.progress(min(spent, 1), "fixing")
        return spent < budgets

    def run(self, write: bool) -> Result:
        source, why = None, ""
        try:
            source = Source(self.evaluator.functions[ORIGINAL])
        except NoSource as error:
            why = str(error)
            if write:
                raise StablabError(f"--write cannot edit {self.target.label}: {why}") from error
        if write and source:
            source.check_writable()
        failures, ordinary, faulty_rows = self._first_look()
        if not failures:
            hunted = self._hunt_original(brief=True)
            failures = self.sampler.witnesses(hunted.results)
            faulty_rows = hunted.results
            if not failures:
                return msgspec.structs.replace(hunted, command="fix", fix=None)
        if source is None:
            return self._no_fix(why, failures)
        # The failures may take branches that the examples do not.
        source.observe(
            [x.some(slice(_OBSERVED)).batch for x in failures if x.evaluator is self.evaluator]
        )
        blamed = {entry.source for row in faulty_rows for entry in row.blame}
        source.focus(blamed)
        self.verifier.readings = source.readings(source.text)
        self.others = OtherCallers(source, self.evaluators)
        search = Search(self.sampler, source, blamed, self.in_time, self.verifier.difference)
        faulty = {inputs.evaluator for inputs in failures}
        ordinary = [x for x in ordinary if x.evaluator in faulty]
        search.learn([*failures, *ordinary, *self._working_beyond({x.fmt for x in faulty})])
        best = self._best(search) if faults(search.known, INACCURATE) else None
        if best is None:
            known = [*failures, *search.screen]
            result = self._no_fix(self._why_none(search), known, searched=True)
            clamp = offer(self.sampler, source, blamed, search.screen)
            return msgspec.structs.replace(result, offer=clamp or msgspec.UNSET)
        is_costly = any(step.is_last_resort for step in best[0].steps)
        clamp = offer(self.sampler, source, blamed, search.screen) if is_costly else None
        result = self._result(search, *best, write)
        return msgspec.structs.replace(result, offer=clamp or msgspec.UNSET)

    def _first_look(self) -> tuple[list[Inputs], list[Inputs], list[Row]]:
        """Failing inputs; ordinary ones; and each format's worst row, for its blame."""
        failures, ordinary, worst_rows = [], [], []
        for fmt in self.evaluators.formats:
            stats: dict[Key, Stats] = {}
            for inputs in self.sampler.fresh(fmt, _FIRST_SHARE):
                self.in_time()
                evaluation = self.sampler.timed(inputs)
                share = max(self.sampler.affordable, 1 / 8)
                ordinary.append(
                    inputs.some(spread(batch_size(inputs.batch), int(_ORDINARY * share)))
                )
                if faults(levels(evaluation, ORIGINAL), INACCURATE):
                    points = failing_points(evaluation, ORIGINAL, int(_FAILURES * share))
                    failures.append(inputs.some(points))
                merge_into(stats, collect(evaluation))
            key, worst = max(stats.items(), key=lambda item: item[1].level)
            if worst.level:
                only = replace(worst, cases={0: worst.witness})
                worst_rows.append(rows.row(key, only, partial(self.evaluators.of_case, fmt)))
        return failures, ordinary, worst_rows

    def _working_beyond(self, formats: Collection[Format]) -> Iterator[Inputs]:
        """A few inputs beyond the study that the original gets right, for screening."""
        for fmt in (x for x in self.evaluators.formats if x in formats):
            with suppress(StablabError):  # it cannot be traced, so no rewrite will be verified
                yield self.sampler.sound_beyond(fmt)

    def _best(self, search: Search) -> tuple[Candidate, Verification] | None:
        """Search, verify the leader, and let what it got wrong guide the next search."""
        best: tuple[tuple[Rank, float], Candidate, Verification] | None = None
        verified: list[Candidate] = []
        while len(verified) < _MOST_VERIFIED:
            # A widening often finishes what algebra has partly mended, so it gets extra time.
            is_partial = best and best[0][0].faults and not best[1].widened and len(verified) == 1
            is_late = not self.in_time(_TIME_TO_WIDEN if is_partial else 1)
            if is_late and (best or len(verified) >= _FEWEST_VERIFIED):
                break
            if (leader := self._leader(search, verified)) is None:
                break
            candidate, found = leader
            promised = search.rank(candidate)
            if best and not search.may_beat(candidate, best[1], best[0][0]):
                break
            verified.append(candidate)
            self.verifier.sweep(found)
            self.verifier.finish(found)
            found.rejection = found.rejection or self.others.objection(found.text)
            search.known = found.before
            left = found.failing[FIXED] / max(found.failing[ORIGINAL], 1)
            if not found.rejection and not search.improves(found.after, left):
                found.rejection = "it fails on fresh inputs"
            candidate.rejected = found.rejection
            rank = search.rank(candidate, found.after)
            if not found.rejection:
                new = (rank, left), candidate, found
                best = min(filter(None, [best, new]), key=lambda x: x[0])
                if rank.faults <= promised.faults and rank.far_faults <= promised.far_faults:
                    break
            search.learn(found.failures)
            if found.rejection:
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
            if not found.rejection:
                return candidate, found
            candidate.rejected = found.rejection
            if found.is_another_function:
                search.discard(candidate)
            if candidate.new_failures:
                search.narrow(candidate)
            rejected = sum(bool(x.rejected) for x in search.candidates.values())
            if rejected > _MOST_REJECTED or not self.in_time(_OVERTIME):
                break
            search.run()
        return None

    def _tidied(self, search: Search, candidate: Candidate) -> str:
        """Its text, without what changes no result, type or caller."""
        rewrite, callers = candidate.rewrite, self.verifier.callers
        assert rewrite is not None

        def is_unchanged(text: str) -> bool:
            new = search.loaded(text)[1]
            everywhere = (*search.screen, *self.sampler.in_other_formats)
            return all(is_identical(x, rewrite, new) for x in everywhere) and {
                *callers.broken(new.function)
            } <= {*callers.broken(rewrite.function)}

        return tidied(search.root.text, candidate.text, is_unchanged)

    def _for_every_caller(self, search: Search, candidate: Candidate) -> tuple[str, Rewritten]:
        """The candidate, converting an argument first wherever that keeps a caller working."""
        assert candidate.rewrite is not None
        callers, text = self.verifier.callers, self._tidied(search, candidate)
        tidy, rewrite = (
            text,
            candidate.rewrite if text == candidate.text else search.loaded(text)[1],
        )
        broken = callers.broken(rewrite.function)

        def works(plain: str) -> bool:
            return {*callers.broken(search.loaded(plain)[1].function)} <= {*broken}

        if candidate.widened and (text := plainer(text, search.root.text, works)) != tidy:
            broken = callers.broken((rewrite := search.loaded(text)[1]).function)
        unconverted = set(text.split("\n"))
        for name in reversed(self.evaluator.space.wrt):  # each line goes above the last
            with suppress(DoesNotApply):
                for converted in conversions(
                    search.source.entry(text), name, self.evaluator.space.wrt
                ):
                    if not any(name in call.names for call in broken):
                        break
                    _, new = search.loaded(converted)
                    if {*(left := callers.broken(new.function))} < {*broken}:
                        text, rewrite, broken = converted, new, left
        if broken:  # no single line helps where all the arguments are Python numbers
            with suppress(DoesNotApply):
                converted = tidy
                for name in reversed(self.evaluator.space.wrt):
                    *_, converted = conversions(search.source.entry(converted), name, [name])
                if not callers.broken((new := search.loaded(converted)[1]).function):
                    text, rewrite, broken = converted, new, []
        if candidate.widened and (added := set(text.split("\n")) - unconverted):
            text = plainer(text, "\n".join([search.root.text, *added]), works)  # it has floats now
            rewrite = search.loaded(text)[1]
        return text, rewrite

    def _to_hunt(self, **changes: Any) -> Study:
        """The study with the arguments that the original has, which a rewrite may not narrow."""
        problem = self.evaluators.problem
        settings = {**problem.passing.settings, **problem.study.set}
        own = {"set": settings, "calls": None} if "target" in changes else {}
        return problem.pinned_study.replace(grad=self.study.grad, **own, **changes)

    def _hunt_original(self, brief: bool, known: Sequence[Inputs] = ()) -> Result:
        study = self._to_hunt(samples=self.sampler.share_of(SEARCH.options["samples"].default))
        return hunt(study, self.budget / 3, brief=brief, known=known, widen=False)

    def _hunt_rewrite(self, function: Callable[..., Any]) -> list[Row]:
        study = self._to_hunt(
            target=(function,),
            reference=self.study.reference or (self.target.op and self.target.op.name),
            framework=self.evaluator.functions[ORIGINAL].adapter.name,
            samples=self.sampler.share_of(_HUNT_SAMPLES),
        )
        return hunt(
            study, min(self.budget * _HUNT_SHARE, _LONGEST_HUNT), brief=True, widen=False
        ).results

    def _why_none(self, search: Search) -> str:
        tried = [x for x in search.candidates.values() if x.levels and x is not search.root]
        rejected = [x for x in tried if x.rejected]
        why = f"none of the {len(tried)} rewrites fixed it" if tried else "no rule applies to it"
        if rejected:
            nearest = min(rejected, key=search.rank)
            rules = ", ".join(dict.fromkeys(step.rule for step in nearest.steps))
            why += f". The nearest ({rules}) was rejected: {nearest.rejected}"
        if changed := self.evaluators.problem.passing.changed:
            why += f". It updates {', '.join(changed)} in place: keep those in float32 or wider"
        return why

    def _no_fix(self, why: str, known: Sequence[Inputs], searched: bool = False) -> Result:
        """The hunt is told the `known` inputs, so that its safe range leaves out their failures."""
        no_fix = NoFix(why, out_of_time=searched and not self.in_time())
        if no_fix.out_of_time:
            no_fix.reason += f". The budget of {self.budget:g} s ran out"
        hunted = self._hunt_original(brief=False, known=known)
        notes = [no_fix.note, *hunted.notes]
        return msgspec.structs.replace(hunted, command="fix", fix=None, no_fix=no_fix, notes=notes)

    def _assumptions(
        self, search: Search, candidate: Candidate, found: Verification
    ) -> Iterator[str]:
        equivalence, function = self.verifier.equivalence, found.rewrite.function
        yield from dict.fromkeys(x for step in candidate.steps for x in step.assumes)
        for name in {**self.evaluators.problem.passing.settings, **self.study.set}:
            yield f"{name} keeps the value that was set, since no other was tried"
        for name, value in (
            *equivalence.settings_that_matter(function),
            *equivalence.attributes_that_matter(function),
            *self.others.settings_that_matter(found.text),
        ):
            yield f"{name} keeps its value: with {name}={value!r} the fix is another function"
        yield from (
            f"{x} stays a Python int" for x in sorted(self.verifier.callers.counts(function))
        )
        yield from equivalence.limits(function)
        was_guessed = not self.evaluators.problem.study.framework and _has_only_operators(
            search.root.text
        )
        if was_guessed and not _has_only_operators(found.text):
            yield f"the arguments come from {search.source.framework}; --framework names another"

    def _result(
        self, search: Search, candidate: Candidate, found: Verification, write: bool
    ) -> Result:
        source, equivalence = search.source, self.verifier.equivalence
        before = self.verifier.rows(found, ORIGINAL)
        after = [
            msgspec.structs.replace(row, reproduce=None) for row in self.verifier.rows(found, FIXED)
        ]
        rules = list(dict.fromkeys(step.rule for step in candidate.steps))
        text = source.laid_out(explained(search.root.text, found.text, rules))
        diff, module = source.diff(text), source.module(text)
        assumes = list(self._assumptions(search, candidate, found))
        notes = [*self.evaluators.notes]
        if self.sampler.affordable < 1:
            notes.append(_THINNED)
        if given := [x for x in self.study.at if x in self.evaluator.space.wrt]:
            notes.append(
                f"it is mended only at the {' and '.join(given)} of --at; elsewhere it is just no "
                "worse. Give a --range to mend more"
            )
        if promoted := self.verifier.callers.promoted(found.rewrite.function):
            notes.append(f"where {promoted[0]}, narrow floats now give results of another type")
        if others := self.others.names(text):
            notes.append(f"it is verified in {', '.join(others)} too")
        written = source.write(text) if write else []
        return Result(
            command="fix",
            formula=op.formula if (op := self.evaluators.problem.op) else None,
            environment=self.evaluators.environment(),
            results=before,
            **assumed(self.evaluators.problem),
            notes=notes + [f"{short_path(x)} was written too" for x in written[1:]],
            fix=Fix(
                source=module,
                diff=diff,
                rules=rules,
                widened=candidate.widened,
                assumes=assumes,
                results=after,
                fresh_inputs=found.fresh_inputs,
                other_shapes=equivalence.other_shapes,
                other_formats=found.other_formats,
                written=next(iter(written), None),
            ),
        )


def _has_only_operators(text: str) -> bool:
    """Whether a function calls nothing, and so takes the arrays of any library."""
    return not any(isinstance(x, ast.Call) for x in ast.walk(ast.parse(text)))
