"""A command's result: shown, and saved."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stablab.cli.output import console, print_json, working, wrote
from stablab.options.declarations import SWEEP

if TYPE_CHECKING:
    from stablab.results.audit import Audit
    from stablab.results.gate import Gate
    from stablab.results.result import Result

RESULTS = Path("stablab-results")
_VIEWS = {"explain": "explain", "hunt": "hunt", "fix": "fix", "audit": "audit.terminal"}


def present(result: "Result | Audit", json: bool) -> None:
    if json:
        print_json(result)
    else:
        view = import_module(f"stablab.report.{_VIEWS.get(result.command, 'terminal')}")
        view.show(result, console())


def answer(command: Callable[..., Any], target: str, options: dict[str, Any], json: bool) -> Any:
    """Run a public function with a progress bar, and show its result."""
    with working() as progress:
        result = command(target, progress=progress, **options)
    present(result, json)
    return result


def default_folder(targets: Sequence[str], prefix: str = "") -> Path:
    from stablab.report import folders

    title = prefix + " vs ".join(Path(target).name for target in targets)
    return folders.choose(RESULTS, [folders.ResultSource(title, targets)])[0]


def check_folder(targets: Sequence[str], out: Path | None, dtype: object, no_plot: bool) -> None:
    """Refuse, before the study runs, a folder with a user's file in the way."""
    from stablab.report import files

    files.check_folder(
        out or default_folder(targets), SWEEP.parse({"dtype": dtype}).dtype, plot=not no_plot
    )


def present_and_save(
    result: "Result", folder: Path, no_plot: bool, json: bool, gate: "Gate | None" = None
) -> None:
    """Show the result, with a gate's decision if there is one, and only then draw its plots."""
    from msgspec.structs import replace

    from stablab.report import files, witness_files

    shown = replace(result, gate=gate) if gate else result
    witness_files.move(shown, folder)  # so that the commands shown name the files that stay
    present(shown, json)
    _, *plots = files.save(result, folder, plot=not no_plot)
    name_files(folder, plots, json)


def name_files(folder: Path, plots: Sequence[Path], json: bool) -> None:
    from stablab.report.files import RESULT_FILE

    beside = f" and {len(plots)} plot{'s' * (len(plots) > 1)}" if plots else ""
    wrote(f"{RESULT_FILE}{beside} to {folder}", json)
