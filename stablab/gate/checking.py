"""Putting studies through the gate, each out of reach of the others."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stablab.analysis.lab import Progress
from stablab.errors import StablabError
from stablab.fenv import ieee_mode
from stablab.gate import baseline
from stablab.gate.baseline import Recorded
from stablab.gate.hearing import Hearing
from stablab.gate.rules import Rules
from stablab.isolation import Isolation
from stablab.outcome import Outcome
from stablab.study import Study
from stablab.studyfile import SavedStudy


class Gate:
    """With `update`, what is found is recorded in the baselines, instead of failing."""

    def __init__(self, studies: Sequence[SavedStudy], update: bool = False) -> None:
        self.studies, self.update = studies, update
        self.baselines: dict[Path, dict[str, Recorded]] = {}
        self._changed: dict[Path, None] = {}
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
            self.baselines[path][study.name], self._changed[path] = recorded, None
        outcome.file = str(study.file) if study.file else None
        outcome.seconds = time.monotonic() - started
        return outcome

    def save(self) -> list[Path]:
        """Studies that were not run, or could not be, keep their entries."""
        for path in self._changed:
            baseline.write(path, self.baselines[path])
        return list(self._changed)


@ieee_mode()
def _hear(
    study: SavedStudy,
    before: Recorded | None,
    update: bool,
    command: str,
    progress: Progress | None,
) -> tuple[Outcome, Recorded | None]:
    """In this process."""
    with study.own_imports():
        rules = Rules.of(study.controls)
        asked = Study.of(list(study.targets), **study.options)
        hearing = Hearing(asked, rules, command, study.spellings, progress)
        hearing.result.name = study.name
        outcome = Outcome(name=study.name, result=hearing.result, rulings=hearing.rulings(before))
        if not update or rules.fail_if_worse:
            outcome.rulings += hearing.missing(before)
            return outcome, None
        for ruling in outcome.having("failed", "improved"):
            ruling.status = "passed" if ruling.status == "improved" else "known"
            ruling.reason += "; now recorded"
        return outcome, hearing.record(before)


def _baseline_of(study: SavedStudy) -> Path | None:
    path = study.controls.get("baseline")
    if not isinstance(path, Path | None) or "\0" in str(path):
        raise StablabError(f"baseline must name a file in {study.file}, not {path!r}")
    if path is None:
        return None
    whole = path.resolve()  # so that two spellings of one file are one baseline
    return whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole
