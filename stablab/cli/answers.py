"""A command's result: shown, and saved."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stablab.cli.output import complain, console, print_json, working, wrote
from stablab.errors import StablabError
from stablab.options.declarations import SWEEP
from stablab.options.option import OptionSet
from stablab.plurals import counted

if TYPE_CHECKING:
    from stablab.report.files import Destination
    from stablab.results.audit import Audit
    from stablab.results.result import Result

RESULTS = Path("stablab-results")
OUT_HELP = "Save the result in this folder. Default: stablab-results/{}<name>."
_VIEWS = {"explain": "explain", "hunt": "hunt", "fix": "fix", "audit": "audit.terminal"}


def take_destination(
    options: dict[str, Any], default: Path, of: OptionSet = SWEEP
) -> "Destination":
    """Take the flags for output out of `options`. Raises if a user's file is in the way."""
    from stablab.report.files import Destination

    own = {name: options.pop(name, None) for name in ("out", "no_plot", "plot_format")}
    return Destination.of(of.parse({**own, "dtype": options.get("dtype")}), default)


def present(result: "Result | Audit", json: bool) -> None:
    if json:
        print_json(result)
    else:
        view = import_module(f"stablab.report.{_VIEWS.get(result.command, 'terminal')}")
        view.show(result, console())


def save(result: "Result | Audit", destination: "Destination", json: bool) -> None:
    """Save the result if it has a folder, and say so."""
    if written := destination.save(result):
        beside = f" and {counted(len(written) - 1, 'plot')}" if written[1:] else ""
        wrote(f"{written[0].name}{beside} to {destination.folder}", json)


def present_and_save(result: "Result | Audit", destination: "Destination", json: bool) -> None:
    """Show the result, and only then draw its plots."""
    from stablab.report import witness_files
    from stablab.results.result import Result

    try:
        if destination.folder and isinstance(result, Result):
            # So that the commands shown name the files that stay.
            witness_files.move(result, destination.folder)
    finally:
        present(result, json)
    save(result, destination, json)


def answer(
    command: Callable[..., Any],
    target: str,
    options: dict[str, Any],
    json: bool,
    default: Path | None = None,
) -> Any:
    """Run a public function that has no plots, show its result, and save it.

    Without --out it is saved in the `default` folder, if there is one and it can be written.
    """
    from stablab.report.files import Destination

    out = options.pop("out")
    Destination(out).checked()
    with working() as progress:
        result = command(target, progress=progress, **options)
    try:
        present_and_save(result, Destination(out or default), json)
    except StablabError as error:
        if out:
            raise
        complain(f"the result was not saved: {error}", "warning")
    return result


def default_folder(targets: Sequence[str], prefix: str = "") -> Path:
    from stablab.report import folders

    title = prefix + " vs ".join(Path(target).name for target in targets)
    return folders.choose(RESULTS, [folders.ResultSource(title, targets)])[0]
