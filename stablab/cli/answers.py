"""A command's result: shown, and saved."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from stablab.cli.output import console, print_json, wrote

if TYPE_CHECKING:
    from stablab.audit_result import Audit
    from stablab.result import Result

RESULTS = Path("stablab-results")
_VIEWS = {"explain": "explanation", "hunt": "hunting", "fix": "fix", "audit": "audit.terminal"}


def present(result: "Result | Audit", json: bool) -> None:
    if json:
        print_json(result)
    else:
        view = import_module(f"stablab.report.{_VIEWS.get(result.command, 'terminal')}")
        view.show(result, console())


def default_folder(targets: Sequence[str], prefix: str = "") -> Path:
    from stablab.report import folders

    title = prefix + " vs ".join(Path(target).name for target in targets)
    return folders.choose(RESULTS, [folders.Source(title, targets)])[0]


def check_folder(targets: Sequence[str], out: Path | None, dtype: object, no_plot: bool) -> None:
    """Refuses before the study runs. Another run may take a default folder in the meantime."""
    from stablab.report import files

    files.check_folder(out or default_folder(targets), dtype, plot=not no_plot)


def save(result: "Result | Audit", folder: Path, no_plot: bool, json: bool) -> None:
    from stablab.report import files

    _, *plots = files.save(result, folder, plot=not no_plot)
    name_files(folder, plots, json)


def name_files(folder: Path, plots: Sequence[Path], json: bool) -> None:
    from stablab.report.files import RESULT_FILE

    beside = f" and {len(plots)} plot{'s' * (len(plots) > 1)}" if plots else ""
    wrote(f"{RESULT_FILE}{beside} to {folder}", json)
