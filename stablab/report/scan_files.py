"""What a scan writes: its result, its report and its studies."""

from collections.abc import Sequence
from pathlib import Path

from stablab.options.studyfile import SavedStudy
from stablab.report import files, page, studies
from stablab.results.result import Result

_PAGE_FILE = "index.html"


def check(folder: Path | None, study_file: Path | None) -> None:
    """Raise, before the scan runs, if a user's file is in the way."""
    if folder:
        files.Destination(folder).checked()
        page.PAGE.check(folder / _PAGE_FILE)
    if study_file:
        studies.STUDIES.check(study_file)


def save(
    result: Result, judged: Sequence[SavedStudy], folder: Path | None, study_file: Path | None
) -> list[Path]:
    """Returns the files that are worth naming."""
    written = []
    if folder:
        files.Destination(folder).save(result)
        page.PAGE.write(folder / _PAGE_FILE, page.render([result]).encode())
        written.append(folder / _PAGE_FILE)
    if study_file and judged:
        studies.write(study_file, judged)
        written.append(study_file)
    return written
