"""The run command: saved studies, each into a folder of its own."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from stablab.cli import flags
from stablab.cli.answers import RESULTS, take_destination
from stablab.cli.exiting import ERROR
from stablab.cli.output import complain, console, print_json, working, wrote
from stablab.errors import StablabError
from stablab.options.declarations import SWEEP
from stablab.tested import note_untested

Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[STUDIES.toml]...",
        help="Default: stablab.toml, else [tool.stablab] in pyproject.toml.",
    ),
]


@flags.takes(SWEEP, "json", out="Save each result in DIR/<name>. Default: stablab-results.")
def run(files: Files = None, *, json: bool, out: Path | None, **overrides: Any) -> None:
    """What do my saved studies find?

    Writes a result and plots for each. Flags override the files.
    A study file runs the code that it names.

    \b
    Example:
      stablab run examples/ci/stablab.toml --dtype float16
    """
    from stablab.commands.run import run as run_study
    from stablab.options.studyfile import default_file, read_studies
    from stablab.parallel.isolation import Isolation
    from stablab.report import folders
    from stablab.report.index import write_index
    from stablab.report.terminal import show
    from stablab.report.text import text
    from stablab.results.result import Result, combine_studies

    studies = [study.overridden(overrides) for study in read_studies(files or [default_file()])]
    sources = [folders.ResultSource(s.name, s.targets, s.name, s.file) for s in studies]
    finished: list[Result] = []
    errors: dict[str, str] = {}
    with Isolation() as isolation:
        for study, folder in zip(studies, folders.choose(out or RESULTS, sources), strict=True):
            own = {k: study.controls.get(k) for k in ("no_plot", "plot_format")}
            try:
                destination = take_destination({**own, "dtype": study.options.get("dtype")}, folder)
                with working() as progress:
                    work = partial(run_study, study)
                    result = isolation.call(work, study.controls.get("timeout"), progress)
                destination.save(result, study.file)
            except StablabError as error:
                errors[study.name] = str(error)
                complain(f"study {study.name!r} of {study.file}: {error}")
                continue
            note_untested(result.environment)
            finished.append(result)
            if not json:
                console().rule(text((study.name, "bold")), align="left")
                show(result, console())
            wrote(folder, json)
    if json:
        print_json(combine_studies("run", finished, errors))
    if finished and (index := write_index(out or RESULTS)):
        wrote(index, json)
    if errors:
        raise typer.Exit(ERROR)
