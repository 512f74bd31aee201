"""Where --junit and --markdown go."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import typer

from stablab.errors import StablabError
from stablab.report import ci
from stablab.results.check import StudyCheck, overall
from stablab.results.gate import EXIT_CODES


@dataclass(frozen=True)
class CiReports:
    """The files that a gate was asked for. Creating this checks that it may write them."""

    junit: Path | None
    markdown: Path | None

    def __post_init__(self) -> None:
        replaced = set()
        for path, kind in ((self.junit, ci.JUNIT), (self.markdown, ci.MARKDOWN)):
            if path and _log_at(path) is None:
                kind.check(path)
                if (whole := os.path.realpath(path)) in replaced and not path.is_char_device():
                    raise StablabError(f"--junit and --markdown both name {path}")
                replaced.add(whole)

    def conclude(
        self, outcomes: Sequence[StudyCheck], json: bool, is_gate: bool = True
    ) -> NoReturn:
        """Tell the CI system what the gate decided, and exit with its code."""
        if os.environ.get("GITHUB_ACTIONS") == "true":
            workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
            for line in (x for outcome in outcomes for x in ci.annotations(outcome, workspace)):
                print(line, file=sys.stderr if json else sys.stdout)
        reports = (self.junit, ci.JUNIT, ci.junit), (self.markdown, ci.MARKDOWN, ci.markdown)
        for path, kind, render in reports:
            if path is None:
                continue
            if (log := _log_at(path)) is None:
                kind.write(path, render(outcomes))
            else:
                _append(log, render(outcomes), path)
        raise typer.Exit(EXIT_CODES.get(overall(outcomes), 0) if is_gate else 0)


def _log_at(path: Path) -> Path | int | None:
    """The path or descriptor to append to, if others write there too.

    That is so of GitHub's step summary, and of /dev/stdout when the shell sends it to a file.
    """
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and os.path.realpath(summary) == os.path.realpath(path):
        return path
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
    return None


def _append(log: Path | int, content: bytes, path: Path) -> None:
    sys.stdout.flush()
    try:
        with open(log, "ab", closefd=isinstance(log, Path)) as stream:
            # Without a blank line, Markdown would join it to a paragraph or a tag above.
            stream.write(b"\n\n" + content if stream.seekable() and stream.tell() else content)
    except OSError as error:
        raise StablabError(f"cannot write {path}: {error.strerror or error}") from error
