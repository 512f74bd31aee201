"""The public functions. Each takes the command line's flags as keywords.

A target is a function, or a name such as "softmax", "softmax:naive" or "losses.py:focal".
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from stablab.analysis.lab import Lab, Progress
from stablab.analysis.subject import FormatRefused
from stablab.audit_result import Audit
from stablab.errors import StablabError
from stablab.fenv import ieee_mode
from stablab.formats import FORMATS, Format
from stablab.isolation import within
from stablab.result import Result
from stablab.study import Study, TargetSpec
from stablab.tracing.frameworks import naming_the_extra

_Folder: TypeAlias = str | Path | None
_Document = TypeVar("_Document", Result, Audit)

_ONLY_FOR_SWEEPS = ("vary", "exhaustive", "cluster")
_DRAWING = ("range", "data", "inputs", "samples")


def evaluate(target: TargetSpec, **options: Any) -> Result:
    """What is computed and what is exact, at the one input `at={"x": [1, 2.5]}`."""
    _refuse("eval takes one input, from --at", (*_DRAWING, *_ONLY_FOR_SWEEPS), options)
    return _measure("eval", target, options)


def sweep(
    target: TargetSpec,
    *,
    timeout: float | None = None,
    out: _Folder = None,
    no_plot: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Where values and gradients go wrong, over extreme inputs. Only with `out` is it saved."""
    _check_folder(out, options.get("dtype"), no_plot)
    work = partial(_measure, "sweep", target, options)
    return _saved(within(timeout, work, progress), out, no_plot)


def compare(
    *targets: TargetSpec,
    timeout: float | None = None,
    out: _Folder = None,
    no_plot: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Several targets on the same inputs, against the first one's truth or the `reference`."""
    listed = targets[0] if len(targets) == 1 and isinstance(targets[0], list | tuple) else targets
    _check_folder(out, options.get("dtype"), no_plot)
    work = partial(_measure, "compare", listed, options)
    return _saved(within(timeout, work, progress), out, no_plot)


def hunt(
    target: TargetSpec,
    *,
    budget: float | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """The simplest failing input and the safe range, from a search of at most `budget` seconds."""
    from stablab.analysis.search.hunt import hunt

    return _search(partial(hunt, target, budget=budget, progress=progress), options)


def explain(
    target: TargetSpec,
    *,
    budget: float | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Which line loses the accuracy, and how: `at` an input, or at the simplest that fails."""
    from stablab.analysis.search.explain import explain

    return _search(partial(explain, target, budget=budget, progress=progress), options)


def fix(
    target: TargetSpec,
    *,
    budget: float | str | None = None,
    write: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """A verified rewrite of a faulty function, in `result.fix`; None if none is needed or found.

    The search stops after `budget` seconds. Only with `write` is the function's file edited.
    """
    from stablab.analysis.fixing.fix import fix

    return _search(partial(fix, target, budget=budget, write=write, progress=progress), options)


def audit(
    target: Any,
    example_inputs: Any = None,
    *,
    dtype: Any = None,
    mode: str | Sequence[str] | None = None,
    device: str | None = None,
    seed: int | str | None = None,
    out: _Folder = None,
    no_plot: bool = False,
    progress: Progress | None = None,
) -> Audit:
    """Which modules of a PyTorch model break in low precision, against float64.

    `target` is a factory that returns `(model, example_inputs)`, or a model with those inputs.
    With `out`, the result is saved there, and each format's chief suspect for `explain` or `sweep`.
    """
    with naming_the_extra():
        from stablab.analysis.audit.audit import audit

    _check_folder(out, dtype, no_plot, audit=True)
    folder = None if out is None else Path(out)
    report = progress or (lambda *_: None)
    found = audit(target, example_inputs, dtype, mode, device, seed, folder, report)
    return _saved(found, out, no_plot)


def keep_in_float32(
    model: Any, keep: Sequence[str], dtype: Any, *, wide: Sequence[str] = (), autocast: bool = False
) -> Any:
    """Follows an audit's advice, in place: casts a float32 model to `dtype`, but for `keep`.

    Those modules round their outputs to `dtype`, unless they are in `wide`. With `autocast`,
    nothing is cast, and they turn autocast off while they run. Returns the model.
    """
    with naming_the_extra():
        from stablab.tracing.torch.watch.precision import convert

    keep, wide = ([names] if isinstance(names, str) else names for names in (keep, wide))
    convert(model, Study.of("", dtype=dtype).dtype[0], autocast, keep, wide)
    return model


def _check_folder(out: _Folder, dtype: Any, no_plot: bool, audit: bool = False) -> None:
    if out is not None:
        from stablab.report.files import check_folder

        check_folder(Path(out), dtype, plot=not no_plot, audit=audit)


def _refuse(why: str, names: Sequence[str], options: dict[str, Any]) -> None:
    for name in names:
        if options.get(name) is not None:
            raise StablabError(f"{why}; {name} belongs to sweep")


@ieee_mode()
def _measure(
    command: str, target: Any, options: dict[str, Any], progress: Progress | None = None
) -> Result:
    study = Study.of(target, **options)

    def run(formats: tuple[Format, ...] | None) -> Result:
        lab = Lab(replace(study, dtype=formats or study.dtype), whole=command == "eval")
        if command == "compare":
            lab.setup.check_comparable()
        return lab.run(command, progress)

    return _skipping_refused(run, options)


@ieee_mode()
def _search(search: Callable[[dict[str, Any]], Result], options: dict[str, Any]) -> Result:
    _refuse("a search chooses its own inputs", _ONLY_FOR_SWEEPS, options)
    return _skipping_refused(
        lambda formats: search({**options, "dtype": formats} if formats else options), options
    )


def _skipping_refused(
    run: Callable[[tuple[Format, ...] | None], Result], options: dict[str, Any]
) -> Result:
    """Unless formats were asked for, `run` is tried again without one that the function refuses."""
    formats, skipped = None, []
    while True:
        try:
            result = run(formats)
        except FormatRefused as error:
            formats = tuple(fmt for fmt in formats or FORMATS.values() if fmt != error.fmt)
            if options.get("dtype") is not None or not formats:
                raise
            skipped.append(f"{error.fmt.name} is skipped: {error}")
        else:
            result.notes[:0] = skipped
            return result


@ieee_mode()
def _saved(result: _Document, out: _Folder, no_plot: bool) -> _Document:
    if out is not None:
        from stablab.report.files import save

        save(result, Path(out), plot=not no_plot)
    return result
