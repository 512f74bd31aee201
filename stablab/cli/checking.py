"""The check command, and what every gate does with its outcomes."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from stablab.cli import flags
from stablab.cli.output import complain, console, print_json, working

if TYPE_CHECKING:
    from stablab.outcome import Outcome
    from stablab.studyfile import SavedStudy

Named = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[STUDIES.toml | TARGET]...",
        help="Default: stablab.toml, else [tool.stablab] in pyproject.toml.",
    ),
]


@flags.takes(*flags.SWEEP, *flags.GATE, "baseline", "update_baseline", "timeout", "json")
def check(
    named: Named = None,
    *,
    json: bool,
    update_baseline: bool,
    junit: Path | None,
    markdown: Path | None,
    **overrides: Any,
) -> None:
    """Does CI pass?

    Exits 0 if so, 1 if not, 2 on bad input, 3 if it could not be judged.
    Flags override the files. A study file runs the code that it names.

    \b
    Examples:
      stablab check losses.py:focal --dtype float16
      stablab check --baseline stablab-baseline.json --junit stability.xml
    """
    from stablab.gate.checking import Gate
    from stablab.outcome import gate_document
    from stablab.report import gate as report
    from stablab.report.terminal import emit, text
    from stablab.result import joined
    from stablab.saved import overridden
    from stablab.worker import Worker

    gate = Gate([overridden(study, overrides) for study in _studies(named)], update_baseline)
    outcomes, screen = [], console(stderr=json)
    with Worker() as worker:
        for study in gate.studies:
            with working() as progress:
                outcomes.append(outcome := gate.judge(study, worker, "check", progress))
            emit(report.study(outcome), screen)
            if outcome.error is not None:
                complain(
                    f"study {study.name!r}{f' of {study.file}' * bool(study.file)}: {outcome.error}"
                )
    emit(report.closing(outcomes), screen)
    if json:
        results = [outcome.result for outcome in outcomes if outcome.result]
        print_json({**joined("check", results).to_dict(), "gate": gate_document(outcomes)})
    for path in gate.save():
        screen.print(text((f"Wrote {path}", "dim")), soft_wrap=True)
    conclude(outcomes, junit, markdown, json)


def _studies(named: list[str] | None) -> list["SavedStudy"]:
    from stablab.studyfile import SavedStudy, default_file, distinct, read_studies

    words = list(dict.fromkeys(named or [str(default_file())]))
    files = [word for word in words if word.lower().endswith(".toml")]
    targets = [SavedStudy(word, (word,)) for word in words if word not in files]
    return distinct([*read_studies(files), *targets])


def conclude(
    outcomes: Sequence["Outcome"], junit: Path | None, markdown: Path | None, json: bool
) -> NoReturn:
    """Tell the CI system, and exit."""
    from stablab.outcome import exit_code
    from stablab.report import ci
    from stablab.report.files import write_atomically

    if os.environ.get("GITHUB_ACTIONS") == "true":
        workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
        for line in (line for outcome in outcomes for line in ci.annotations(outcome, workspace)):
            print(line, file=sys.stderr if json else sys.stdout)
    for path, render in ((junit, ci.junit), (markdown, ci.markdown)):
        if path:
            write_atomically(path, render(outcomes))
    raise typer.Exit(exit_code(outcomes))
