"""Running a saved study."""

from stablab.commands.sweep.sweep import sweep
from stablab.options.declarations import Progress
from stablab.options.study import Study
from stablab.options.studyfile import SavedStudy
from stablab.results.result import Result


def run(study: SavedStudy, progress: Progress | None = None) -> Result:
    with study.own_imports():
        result = sweep(Study.of(study.targets, **study.options), study.command, progress)
    result.name = study.name
    return result
