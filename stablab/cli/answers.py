"""A command's result: shown, and saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stablab.cli.output import console, print_json, working, wrote
from stablab.options.declarations import SWEEP
from stablab.options.option import OptionSet

if TYPE_CHECKING:
    from stablab.results.audit import Audit
    from stablab.results.result import Result

RESULTS = Path("stablab-results")
OUT_HELP = "Save the result in this folder. Default: stablab-results/{}<name>."
_VIEWS = {"explain": "explain", "hunt": "hunt", "fix": "fix", "audit": "audit.terminal"}


@dataclass(frozen=True)
class Destination:
    """Where a result is saved, if anywhere, and with which plots."""

    folder: Path | None
    plot: bool = False
    kind: Any = "png"

    @classmethod
    def take(cls, options: dict[str, Any], default: Path, of: OptionSet = SWEEP) -> "Destination":
        """Take the flags for output out of `options`. Raises if a user's file is in the way."""
        own = {name: options.pop(name) for name in ("out", "no_plot", "plot_format")}
        given = of.parse({**own, "dtype": options["dtype"]})
        return cls(given.out or default, not given.no_plot, given.plot_format).checked(given.dtype)

    def checked(self, formats: Sequence[Any] = ()) -> "Destination":
        """Raise, before the study runs, if a user's file is in the way."""
        if self.folder:
            from stablab.report import files

            files.check_folder(self.folder, formats, self.plot, self.kind)
        return self

    def save(self, result: "Result | Audit", json: bool) -> None:
        if self.folder:
            from stablab.report import files

            _, *plots = files.save(result, self.folder, self.plot, kind=self.kind)
            beside = f" and {len(plots)} plot{'s' * (len(plots) > 1)}" if plots else ""
            wrote(f"{files.RESULT_FILE}{beside} to {self.folder}", json)


def present_and_save(result: "Result | Audit", destination: Destination, json: bool) -> None:
    """Show the result, and only then draw its plots."""
    if destination.folder and result.command != "audit":
        from stablab.report import witness_files

        # So that the commands shown name the files that stay.
        witness_files.move(result, destination.folder)  # type: ignore[arg-type]
    if json:
        print_json(result)
    else:
        view = import_module(f"stablab.report.{_VIEWS.get(result.command, 'terminal')}")
        view.show(result, console())
    destination.save(result, json)


def answer(command: Callable[..., Any], target: str, options: dict[str, Any], json: bool) -> Any:
    """Run a public function that has no plots, show its result, and save it if there is --out."""
    destination = Destination(options.pop("out")).checked()
    with working() as progress:
        result = command(target, progress=progress, **options)
    present_and_save(result, destination, json)
    return result


def default_folder(targets: Sequence[str], prefix: str = "") -> Path:
    from stablab.report import folders

    title = prefix + " vs ".join(Path(target).name for target in targets)
    return folders.choose(RESULTS, [folders.ResultSource(title, targets)])[0]
