"""Putting studies through the gate, each out of reach of the others."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stablab.commands.check import baseline
from stablab.commands.check.baseline import Recorded, Update
from stablab.commands.check.check import Check
from stablab.commands.check.rules import Rules
from stablab.errors import StablabError
from stablab.fenv import ieee_mode
from stablab.options import parsers
from stablab.options.declarations import Progress
from stablab.options.study import Study
from stablab.options.studyfile import SavedStudy
from stablab.parallel.isolation import Isolation
from stablab.results.check import StudyCheck
from stablab.results.gate import WAY_TO_ASSUME
from stablab.storage import short_path


class GateRun:
    """One run of the gate over some studies. With `update`, it records failures instead."""

    def __init__(self, studies: Sequence[SavedStudy], update: bool = False) -> None:
        self.studies, self.update = studies, update
        self.baselines: dict[Path, dict[str, Recorded]] = {}
        self._updates: dict[Path, dict[str, Update]] = {}
        self._sharing: dict[Path, list[str]] = {}  # the names of each baseline's studies
        for study in studies:
            if own := _baseline_of(study):
                self._sharing.setdefault(own, []).append(study.name)
        for path in self._sharing:
            if not (update or path.exists()):
                raise StablabError(f"there is no baseline {path}. Create it with --update-baseline")
            self.baselines[path] = baseline.read(path) if path.exists() else {}
        if update and not self.baselines:
            raise StablabError("--update-baseline needs --baseline FILE, or a baseline key")

    def check_study(
        self,
        study: SavedStudy,
        isolation: Isolation,
        command: str,
        progress: Progress | None = None,
    ) -> StudyCheck:
        started, update = time.monotonic(), self.update and _baseline_of(study) is not None
        work = partial(check_here, study, self.recorded(study), update, command)
        try:
            outcome, recorded = isolation.call(work, study.controls.get("timeout"), progress)
        except StablabError as error:
            outcome, recorded = StudyCheck(name=study.name, error=str(error)), None
        outcome.seconds = time.monotonic() - started
        return self.concluded(study, outcome, recorded)

    def recorded(self, study: SavedStudy) -> Recorded | None:
        path = _baseline_of(study)
        return self.baselines[path].get(study.name) if path else None

    def concluded(
        self, study: SavedStudy, outcome: StudyCheck, update: Update | None
    ) -> StudyCheck:
        """Note a study's update. A baseline's last study also names those that did not run."""
        if (path := _baseline_of(study)) and update:
            self._updates.setdefault(path, {})[study.name] = update
        if path and study.name == self._sharing[path][-1]:
            absent = {k: x for k, x in self.baselines[path].items() if k not in self._sharing[path]}
            outcome.unchecked |= {name: list(x.rows) for name, x in absent.items() if x.rows}
        outcome.file = str(study.file) if study.file else None
        return outcome

    def save(self) -> list[Path]:
        """Write the updated baselines. Studies that did not run keep their entries."""
        for path, updates in self._updates.items():
            baseline.update(path, updates)
        return list(self._updates)


@ieee_mode()
def check_here(
    study: SavedStudy,
    before: Recorded | None,
    update: bool,
    command: str,
    progress: Progress | None,
    parsed: Study | None = None,
) -> tuple[StudyCheck, Update | None]:
    """Check one study in this process. Returns the outcome, and any update to its baseline."""
    with study.own_imports():
        rules = Rules.of(study.controls)
        asked = parsed or Study.of(list(study.targets), **study.options)
        study_check = Check(asked, rules, command, study.spellings, progress, before, update)
        study_check.result.name = study.name
        outcome = StudyCheck(
            name=study.name, result=study_check.result, checks=study_check.checks(before)
        )
        outcome.is_beside_first = rules.fail_if_worse
        if left_out := study_check.left_out(before):
            outcome.unchecked = {study.name: left_out}
        if not update or rules.fail_if_worse:
            outcome.checks += study_check.missing(before)
            return outcome, None
        for check in (r for r in outcome.having("failed", "improved") if not r.row.exception):
            if check.row.verdict == "undecided":  # there is nothing to record
                check.status = "undecided"
                continue
            check.status = "passed" if check.status == "improved" else "known"
            check.reason = check.reason.removesuffix(f". {WAY_TO_ASSUME}") + "; now recorded"
            outcome.recorded.append(check)
        return outcome, study_check.record(before)


def _baseline_of(study: SavedStudy) -> Path | None:
    path = study.controls.get("baseline")
    # Resolved, so that two spellings of one file are one baseline.
    return None if path is None else short_path(parsers.path("baseline", path).resolve())
