"""Putting studies through the gate, each out of reach of the others."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stablab.analysis.lab import Progress
from stablab.errors import StablabError
from stablab.fenv import ieee_mode
from stablab.gate import baseline
from stablab.gate.baseline import Recorded, Update
from stablab.gate.hearing import Hearing
from stablab.gate.rules import Rules
from stablab.isolation import Isolation
from stablab.outcome import RECORDED, Outcome
from stablab.report.wording import WAY_TO_ASSUME
from stablab.study import Study
from stablab.studyfile import SavedStudy


class Gate:
    """With `update`, what is found is recorded in the baselines, instead of failing."""

    def __init__(self, studies: Sequence[SavedStudy], update: bool = False) -> None:
        self.studies, self.update = studies, update
        self.baselines: dict[Path, dict[str, Recorded]] = {}
        self._updates: dict[Path, dict[str, Update]] = {}
        for path in dict.fromkeys(filter(None, map(_baseline_of, studies))):
            if not (update or path.exists()):
                raise StablabError(f"there is no baseline {path}. Create it with --update-baseline")
            self.baselines[path] = baseline.read(path) if path.exists() else {}
        if update and not self.baselines:
            raise StablabError("--update-baseline needs --baseline FILE, or a baseline key")

    def judge(
        self,
        study: SavedStudy,
        isolation: Isolation,
        command: str,
        progress: Progress | None = None,
    ) -> Outcome:
        started, path = time.monotonic(), _baseline_of(study)
        before = self.baselines[path].get(study.name) if path else None
        work = partial(_hear, study, before, self.update and path is not None, command)
        try:
            outcome, recorded = isolation.call(work, study.controls.get("timeout"), progress)
        except StablabError as error:
            outcome, recorded = Outcome(name=study.name, error=str(error)), None
        if path and recorded:
            self._updates.setdefault(path, {})[study.name] = recorded
        sharing = [other.name for other in self.studies if _baseline_of(other) == path]
        if path and study.name == sharing[-1]:
            absent = {k: x for k, x in self.baselines[path].items() if k not in sharing}
            outcome.unchecked |= {name: list(x.rows) for name, x in absent.items() if x.rows}
        outcome.file = str(study.file) if study.file else None
        outcome.seconds = time.monotonic() - started
        return outcome

    def save(self) -> list[Path]:
        """Studies that were not run, or could not be, keep their entries."""
        for path, updates in self._updates.items():
            baseline.update(path, updates)
        return list(self._updates)


@ieee_mode()
def _hear(
    study: SavedStudy,
    before: Recorded | None,
    update: bool,
    command: str,
    progress: Progress | None,
) -> tuple[Outcome, Update | None]:
    """In this process."""
    with study.own_imports():
        rules = Rules.of(study.controls)
        asked = Study.of(list(study.targets), **study.options)
        hearing = Hearing(asked, rules, command, study.spellings, progress)
        hearing.result.name = study.name
        outcome = Outcome(name=study.name, result=hearing.result, rulings=hearing.rulings(before))
        if left_out := hearing.left_out(before):
            outcome.unchecked = {study.name: left_out}
        if not update or rules.fail_if_worse:
            outcome.rulings += hearing.missing(before)
            return outcome, None
        for ruling in (r for r in outcome.having("failed", "improved") if not r.row.exception):
            if ruling.row.verdict == "undecided":  # there is nothing to record
                ruling.status = "undecided"
                continue
            ruling.status = "passed" if ruling.status == "improved" else "known"
            ruling.reason = ruling.reason.removesuffix(f". {WAY_TO_ASSUME}") + RECORDED
        return outcome, hearing.record(before)


def _baseline_of(study: SavedStudy) -> Path | None:
    path = study.controls.get("baseline")
    if not isinstance(path, Path | None) or "\0" in str(path):
        raise StablabError(f"baseline must name a file in {study.file}, not {path!r}")
    if path is None:
        return None
    whole = path.resolve()  # so that two spellings of one file are one baseline
    return whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole
