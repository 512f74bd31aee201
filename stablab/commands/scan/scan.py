"""A scan from end to end: find the functions, judge each, and put the verdicts in one result."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET

from stablab.commands.check.gate import GateRun
from stablab.commands.scan import reuse, workers
from stablab.commands.scan.discovery import CallGraph, Found, discover
from stablab.commands.scan.worker import Judged
from stablab.commands.scan.workers import Job
from stablab.errors import StablabError
from stablab.formats import FLOAT64
from stablab.inputs.calls import files
from stablab.options.budget import SCAN_BUDGET
from stablab.options.option import Values
from stablab.options.study import Study
from stablab.options.studyfile import SavedStudy
from stablab.parallel.sandbox import landlock_version
from stablab.results.check import StudyCheck, gate_of, unchecked
from stablab.results.result import Result, Skipped, combine_studies
from stablab.version import VERSION

_MEASURING = (
    "dtype",
    "device",
    "seed",
    "samples",
    "reach",
    "calls",
    "framework",
    "reference",
    "grad",
    "no_grad",
)
_GATING = ("fail_on", "max_ulp", "baseline")
_MOST_INSTANCES = 2
_NO_LANDLOCK = "this system has no Landlock, so writes from compiled code were not stopped"


@dataclass
class Scan:
    """A scan's result; the studies that gave it rows; and their outcomes, as a gate sees them."""

    result: Result
    studies: list[SavedStudy]
    outcomes: list[StudyCheck]
    written: list[Path]  # baselines
    reused: int


def scan(places: Sequence[str], options: Values) -> Scan:
    if not places:
        raise StablabError("name a file, a folder or a module to scan")
    if options.reference not in (None, FLOAT64.name):
        raise StablabError("a scan's functions differ, so its only --reference is float64")
    Study.of_parsed(places, options)  # raises if the options conflict
    if options.calls:
        files.check_folder(options.calls)
    calls = {x: _calls(x, options.calls) for x in discover(places)}
    found = {study.name: (x, study) for x in calls for study in _studies(x, calls[x], options)}
    gate = GateRun([x for _, x in found.values()], bool(found and options.update_baseline))
    judging = _Judging(found, calls, gate, options)
    judging.run()
    reuse.remove_old()
    outcomes = [
        gate.concluded(study, judging.judged[name].outcome, judging.judged[name].update)
        for name, (_, study) in found.items()
    ]
    result = combine_studies("scan", [x.result for x in outcomes if x.result], {})
    result.errors, result.environment = UNSET, {"stablab": VERSION, **result.environment}
    result.skipped = [
        Skipped(x.name, x.error, x.error_kind) for x in outcomes if x.error is not None
    ]
    if not found:
        result.notes.append(f"there is no numerical function in {', '.join(places)}")
    if not landlock_version():
        result.notes.append(_NO_LANDLOCK)
    # A function that is skipped fails no gate, unless a baseline was guarding it.
    gated = [x for x in outcomes if x.result or gate.recorded(found[x.name][1])]
    if not gated:
        gated = [StudyCheck(name=" ".join(places), error="no function could be judged")]
    gated[-1].unchecked |= unchecked(outcomes)
    if options.given & {*_GATING}:
        result.gate = gate_of(gated)
    judged = [_as_judged(found[x.name][1], x.result) for x in outcomes if x.result]
    return Scan(result, judged, gated, gate.save(), judging.reused)


def _studies(found: Found, calls: Sequence[files.Call], options: Values) -> Iterator[SavedStudy]:
    """A study of the function; or of a class, one for each of its first recorded instances."""
    given = {name: getattr(options, name) for name in options.given}
    if "dtype" in given:
        given["dtype"] = [fmt.name for fmt in options.dtype]
    measuring = {name: given[name] for name in _MEASURING if name in given}
    controls = {name: given[name] for name in _GATING if name in given}
    owner, dot, method = found.name.partition(".")
    recorded = [call.description.constructor for call in calls]
    texts = sorted({text for text in recorded if text}, key=len)[:_MOST_INSTANCES]
    targets = [f"{found.place}:{owner}({text}){dot}{method}" for text in texts]
    # A lone instance keeps the class's name, so that a baseline outlives a change of its size.
    for name, target in zip(
        targets if texts[1:] else [found.target], targets or [found.target], strict=True
    ):
        yield SavedStudy(name, (target,), measuring, {**controls, "timeout": options.timeout})


def _calls(found: Found, folder: Path | None) -> list[files.Call]:
    names = [found.name, f"{found.name}.forward", f"{found.name}.__call__"]
    return [x for k in names for x in files.read(folder, str(found.file), k)] if folder else []


def _as_judged(study: SavedStudy, result: Result) -> SavedStudy:
    """The study with what the scan chose for it, so that `check` measures the same."""
    rows = result.results
    options: dict[str, Any] = {
        "dtype": [*dict.fromkeys(x.dtype for x in rows)],
        "samples": max(x.points for x in rows),
    }
    options |= {} if any(row.wrt for row in rows) else {"grad": False}
    repeated = [x for x in rows if x.witness and x.witness.steps]
    options |= {"steps": SCAN_BUDGET.steps} if repeated else {}
    options |= {} if rows[0].certified or rows[0] in repeated else {"reference": FLOAT64.name}
    settings = (result.settings or {}).get(rows[0].target, {})
    if lowered := {name: x.value for name, x in settings.items() if x.source == "budget"}:
        options["set"] = lowered
    own = {k: x for k, x in study.options.items() if k != "no_grad"}
    return replace(study, targets=(rows[0].target,), options={**own, **options})


class _Judging:
    """Gets a verdict, or a reason for none, for each study: from an earlier scan or a worker."""

    def __init__(
        self,
        found: dict[str, tuple[Found, SavedStudy]],
        calls: dict[Found, list[files.Call]],
        gate: GateRun,
        options: Values,
    ) -> None:
        self.found, self.calls, self.gate, self.options = found, calls, gate, options
        self._graph = CallGraph(calls)
        self.judged: dict[str, Judged] = {}
        self.reused, self._started = 0, time.time()

    def run(self) -> None:
        """The callers of a private helper or an autograd Function know its inputs, and go first."""
        for name, (found, _) in self.found.items():
            if found.why_skip:
                self.judged[name] = Judged.skipped(name, found.why_skip)
        cluster, jobs = self.options.cluster, self.options.jobs
        callers = {name: self._callers(name) for name in self.found if name not in self.judged}
        with workers.on_cluster(cluster) if cluster else workers.locally(jobs) as runner:
            covered: dict[str, str] = {}  # each function that has run, and the one that was judged
            while callers:
                ready = [k for k, own in callers.items() if callers.keys().isdisjoint(own)]
                waiting = []
                for name in ready or [*callers]:
                    if through := next(
                        (covered[k] for k in callers.pop(name) if k in covered), None
                    ):
                        covered[name] = through
                        self._leave_to(through, name)
                    else:
                        waiting.append(name)
                self._judge(waiting, runner)
                covered |= {name: name for name in waiting if self.judged[name].outcome.result}

    def _callers(self, name: str) -> list[str]:
        """The studies that stand for this one, if one of them can be judged."""
        found, study = self.found[name]
        if not (found.own_name.startswith("_") or found.is_autograd) or self.gate.recorded(study):
            return []
        callers = self._graph.callers_of(found)
        # Drifting from its own recorded calls would break what its callers ensure. But those
        # calls are better evidence than a guess at a caller's inputs.
        if self.calls[found]:
            callers = {x for x in callers if self.calls[x]}
        return [k for k, (x, _) in self.found.items() if x in callers]

    def _leave_to(self, caller: str, name: str) -> None:
        what = "an autograd Function" if self.found[name][0].is_autograd else "private"
        why = StablabError(f"it is {what}, and judged through {caller}")
        self.judged[name] = Judged.skipped(name, why.of_kind("private"))

    def _judge(self, names: Sequence[str], runner: workers.Runner) -> None:
        paths, jobs = {}, []
        for name in names:
            found, study = self.found[name]
            job = Job(study, str(found.file), self.gate.recorded(study), self.gate.update)
            calls = [(x.description, x.decoder.arrays) for x in self.calls[found]]
            facts = study.name, study.targets, study.options, {**study.controls, "timeout": 0}
            paths[name] = reuse.path_for(
                *facts, job.file, job.update, msgspec.json.encode(job.before), calls
            )
            if earlier := reuse.load(paths[name]):
                self.judged[name], self.reused = earlier, self.reused + 1
            else:
                jobs.append(job)
        self._report(jobs[0].study.name if jobs else "")
        for job, judged in runner(jobs):
            self.judged[job.study.name] = judged
            reuse.store(paths[job.study.name], judged, self._started)
            self._report(job.study.name)

    def _report(self, name: str) -> None:
        if self.options.progress:
            self.options.progress(len(self.judged) / len(self.found), name)
