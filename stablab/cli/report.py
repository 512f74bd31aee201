"""The report command."""

from pathlib import Path
from typing import Annotated

import typer

from stablab.cli import flags
from stablab.cli.answers import RESULTS
from stablab.cli.output import working, wrote
from stablab.errors import StablabError

Results = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[RESULT]...", help="Files or folders. Default: stablab-results."),
]


@flags.takes(out="For index.html; or a FILE.html. Default: beside the first result.")
def report(results: Results = None, *, out: Path | None) -> None:
    """What should I act on first?

    Writes one self-contained HTML page of saved results, with each finding's source, input,
    picture and fix.

    \b
    Example:
      stablab report stablab-results
    """
    from stablab.parallel.forks import forks_allowed
    from stablab.report import files, page

    results = results or [RESULTS]
    paths: dict[Path, None] = {}
    for given in results:
        if not given.exists():
            raise StablabError(f"no such file or folder: {given}. `stablab sweep` writes results")
        found = sorted(given.rglob(files.RESULT_FILE)) if given.is_dir() else [given]
        if not found:
            raise StablabError(f"there is no {files.RESULT_FILE} in {given}")
        paths |= dict.fromkeys(found)
    place = out or (results[0] if results[0].is_dir() else results[0].parent)
    target = place if place.suffix == ".html" and not place.is_dir() else place / "index.html"
    page.PAGE.check(target)
    documents = [files.load_any(path) for path in paths]
    with forks_allowed(), working() as progress:
        html = page.render(documents, progress)
    page.PAGE.write(target, html.encode())
    wrote(target)
