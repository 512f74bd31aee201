"""The commands that measure: eval, sweep and compare."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

import stablab
from stablab import forks
from stablab.cli import flags
from stablab.cli.checking import conclude
from stablab.cli.output import complain, console, print_json, working
from stablab.errors import StablabError

if TYPE_CHECKING:
    from stablab.result import Result

_PLOTTING = ["stablab.report.plots"]
TARGET_HELP = (
    "An op (softmax), one implementation (softmax:naive) or your function (losses.py:focal)."
)
Target = Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)]
Targets = Annotated[list[str], typer.Argument(metavar="TARGET TARGET...", help=TARGET_HELP)]


@flags.takes(*flags.FUNCTION, "shape", "json")
def evaluate(target: Target, *, json: bool, **options: Any) -> None:
    """At this input, what is computed and what is exact?

    \b
    Example:
      stablab eval softplus:naive --dtype float16 --at x=12
    """
    with working():
        result = stablab.evaluate(target, **options)
    present(result, json)


@flags.takes(*flags.SWEEP, "timeout", *flags.FILES, "json")
def sweep(target: Target, *, json: bool, out: Path | None, no_plot: bool, **options: Any) -> None:
    """Over extreme inputs, where do values and gradients go wrong?

    \b
    Examples:
      stablab sweep softmax
      stablab sweep losses.py:focal --dtype float16 --range logits=-50:50
    """
    with forks.allowed(options["jobs"] is None, () if no_plot else _PLOTTING):
        with working() as progress:
            result = stablab.sweep(target, progress=progress, **options)
        present(result, json)
        save(result, [target], out, no_plot, json)


@flags.takes(*flags.SWEEP, "timeout", "fail_if_worse", *flags.GATE, *flags.FILES, "json")
def compare(
    targets: Targets, *, json: bool, out: Path | None, no_plot: bool, **options: Any
) -> None:
    """Which is better on the same inputs, and where?

    All are judged against one truth: that of --reference, or else of the first target.

    \b
    Example:
      stablab compare softmax:naive softmax:shifted --dtype float16
    """
    gate = {name: options.pop(name) for name in ("fail_if_worse", *flags.GATE)}
    if gate["fail_if_worse"]:
        _gate_on_first(targets, gate, options, json, out, no_plot)
    if given := [name for name in flags.GATE if gate[name] is not None]:
        raise StablabError(f"--{given[0].replace('_', '-')} needs --fail-if-worse")
    with forks.allowed(options["jobs"] is None, () if no_plot else _PLOTTING):
        with working() as progress:
            result = stablab.compare(*targets, progress=progress, **options)
        present(result, json)
        save(result, targets, out, no_plot, json)


def _gate_on_first(
    targets: list[str],
    gate: dict[str, Any],
    options: dict[str, Any],
    json: bool,
    out: Path | None,
    no_plot: bool,
) -> NoReturn:
    from stablab.gate.checking import Gate
    from stablab.outcome import gate_document
    from stablab.report import gate as report
    from stablab.report.terminal import emit
    from stablab.saved import overridden
    from stablab.studyfile import SavedStudy
    from stablab.worker import Worker

    junit, markdown = gate.pop("junit"), gate.pop("markdown")
    study = overridden(SavedStudy(" vs ".join(targets), tuple(targets)), {**options, **gate})
    with Worker() as worker, working() as progress:
        outcome = Gate([study]).judge(study, worker, "compare", progress)
    if outcome.result is None:
        complain(outcome.error or "")
    else:
        if json:
            print_json({**outcome.result.to_dict(), "gate": gate_document([outcome])})
        else:
            present(outcome.result, json)
        save(outcome.result, targets, out, no_plot, json)
        emit(["", *report.study(outcome, with_notes=False)], console(stderr=json))
    conclude([outcome], junit, markdown, json)


def present(result: "Result", json: bool) -> None:
    if json:
        print_json(result)
    else:
        from stablab.report.terminal import show

        show(result, console())


def save(result: "Result", targets: list[str], out: Path | None, no_plot: bool, json: bool) -> None:
    from stablab.report import files
    from stablab.report.wording import printable

    name = "-vs-".join(Path(target).name.replace(".py:", ":") for target in targets)
    folder = out or Path("stablab-results", files.folder_name(name))
    written = files.save(result, folder, plot=not no_plot)
    plots = f" and {len(written) - 1} plot{'s' * (len(written) > 2)}" if len(written) > 1 else ""
    console(stderr=json).print(
        printable(f"Wrote {written[0].name}{plots} to {folder}"), style="dim", soft_wrap=True
    )
