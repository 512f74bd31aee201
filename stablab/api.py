"""The public functions. Each takes its command's flags as keywords.

A result is saved only if `out` is given. A target is a function, or a name such as "softmax",
"softmax:naive" or "losses.py:focal".
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

from stablab.commands.skipping import in_accepted_formats
from stablab.commands.sweep.sweep import sweep as run_sweep
from stablab.fenv import ieee_mode
from stablab.options import parsers
from stablab.options.declarations import (
    AUDIT,
    EVAL,
    FIX,
    RECORD,
    SCAN,
    SEARCH,
    SWEEP,
    AuditOptions,
    EvaluateOptions,
    FixOptions,
    RecordOptions,
    ScanOptions,
    SearchOptions,
    SweepOptions,
    TargetSpec,
)
from stablab.options.option import Values
from stablab.options.study import Study
from stablab.parallel.isolation import within
from stablab.report.files import Destination
from stablab.results.audit import Audit
from stablab.results.result import Result
from stablab.tested import note_untested
from stablab.tracing.frameworks import naming_the_extra

_Document = TypeVar("_Document", Result, Audit)


@EVAL.documents
@ieee_mode()
def evaluate(target: TargetSpec, **options: Unpack[EvaluateOptions]) -> Result:
    """Return what is computed and what is exact, at one input.

    Example:
        stablab.evaluate("softplus:naive", dtype="float16", at={"x": 12})
    """
    destination = Destination.of(given := EVAL.parse(options))
    work = partial(run_sweep, Study.of_parsed(target, given), "eval")
    return _saved(_run(work, given), destination)


@SWEEP.documents
def sweep(target: TargetSpec, **options: Unpack[SweepOptions]) -> Result:
    """Find where values and gradients go wrong, over extreme inputs.

    Example:
        stablab.sweep(softplus, dtype="float16", range={"x": (-50, 50)})
    """
    return _sweep("sweep", target, options)


@SWEEP.documents
def compare(*targets: TargetSpec | Sequence[TargetSpec], **options: Unpack[SweepOptions]) -> Result:
    """Sweep several targets on the same inputs, against the first one or the `reference`.

    Example:
        stablab.compare("softmax:naive", "softmax:shifted", dtype="float16")
    """
    is_list = len(targets) == 1 and isinstance(targets[0], list | tuple)
    return _sweep("compare", targets[0] if is_list else targets, options)


@SEARCH.documents
@ieee_mode()
def hunt(target: TargetSpec, **options: Unpack[SearchOptions]) -> Result:
    """Search for the simplest failing input, and for the range that is safe.

    Example:
        stablab.hunt(softplus, dtype="float32").results[0].safe_range
    """
    from stablab.commands.hunt.hunt import hunt

    given = SEARCH.parse(options)
    return _search(partial(hunt, budget=given.budget), target, given)


@SEARCH.documents
@ieee_mode()
def explain(target: TargetSpec, **options: Unpack[SearchOptions]) -> Result:
    """Show which line loses the accuracy, `at` an input or at the simplest one that fails.

    Example:
        stablab.explain(softplus, dtype="float16", at={"x": 12}).results[0].steps
    """
    from stablab.commands.explain import explain

    given = SEARCH.parse(options)
    return _search(partial(explain, budget=given.budget), target, given)


@FIX.documents
@ieee_mode()
def fix(target: TargetSpec, **options: Unpack[FixOptions]) -> Result:
    """Search for a verified rewrite. `result.fix` is None if none is needed or found.

    Example:
        print(stablab.fix(softplus, dtype="float32").fix.diff)
    """
    from stablab.commands.fix.fix import fix

    given = FIX.parse(options)
    return _search(partial(fix, budget=given.budget, write=given.write), target, given)


@SCAN.documents
@ieee_mode()
def scan(*places: str | Path | Sequence[str | Path], **options: Unpack[ScanOptions]) -> Result:
    """Judge every numerical function in these files, folders or modules.

    With `fail_on` or a `baseline`, `result.gate.status` says whether a gate passes.

    Example:
        stablab.scan("trainlib", calls="stablab-calls").results
    """
    from stablab.commands.scan.scan import scan
    from stablab.report import scan_files

    listed = [
        x for place in places for x in (place if isinstance(place, list | tuple) else [place])
    ]
    scan_files.check((given := SCAN.parse(options)).out, given.save)
    found = scan([str(getattr(x, "__name__", x)) for x in listed], given)
    note_untested(found.result.environment)
    scan_files.save(found.result, found.studies, given.out, given.save)
    return found.result


@RECORD.documents
@contextmanager
def record(**options: Unpack[RecordOptions]) -> Iterator[Path]:
    """Keep a few real calls of each numerical function that the block calls. Gives their folder.

    Example:
        with stablab.record(out="stablab-calls"):
            train(steps=20)
    """
    from stablab.commands.record.recorder import recording

    given = RECORD.parse(options)
    with recording(given.out, given.only) as recorder:
        yield given.out
    if recorder.problem:
        warnings.warn(f"stablab could not record {recorder.problem}", stacklevel=3)


@AUDIT.documents
def audit(target: Any, example_inputs: Any = None, **options: Unpack[AuditOptions]) -> Audit:
    """Find which modules of a PyTorch model break in low precision, against float64.

    `target` is a factory that returns `(model, example_inputs)`, or a model with those inputs.
    With `out`, each format's chief suspect is saved too, for `explain` or `sweep`.

    Example:
        stablab.audit(model, (tokens,), dtype="float16")
    """
    destination = Destination.of(given := AUDIT.parse(options))
    return _saved(unsaved_audit(target, example_inputs, given), destination)


def unsaved_audit(target: Any, example_inputs: Any, given: Values) -> Audit:
    """An audit that writes only its suspects. The command line adds a gate before it saves."""
    with naming_the_extra():
        from stablab.commands.audit.audit import audit

    return _run(partial(_audit, audit, target, example_inputs, given.replace(progress=None)), given)


def keep_in_float32(
    model: Any, keep: Sequence[str], dtype: Any, *, wide: Sequence[str] = (), autocast: bool = False
) -> Any:
    """Follow an audit's advice: cast a float32 model to `dtype` in place, but for `keep`.

    A name such as `*.wo` stands for all that end so. Those modules round their outputs to `dtype`,
    unless they are in `wide`. With `autocast`, nothing is cast, and they turn autocast off while
    they run. With a storage format, such as float8, they are only marked, so that an audit leaves
    them wide, and `NAME.forward` marks a module without its submodules. Returns the model.
    """
    with naming_the_extra():
        from stablab.recipes import Recipe
        from stablab.tracing.torch.watch.precision import convert, mark

    keep, wide = ([names] if isinstance(names, str) else names for names in (keep, wide))
    fmt = parsers.formats("dtype", dtype, stored=True)[0]
    if isinstance(fmt, Recipe):
        mark(model, keep, wide)
    else:
        convert(model, fmt, autocast, keep, wide)
    return model


def _search(command: Callable[..., Result], target: TargetSpec, given: Values) -> Result:
    destination = Destination.of(given)
    work = partial(_in_accepted_formats, command, Study.of_parsed(target, given))
    return _saved(_run(work, given), destination)


def _in_accepted_formats(command: Callable[..., Result], study: Study, progress: Any) -> Result:
    return in_accepted_formats(partial(command, progress=progress), study)


def _audit(
    audit: Callable[..., Audit], target: Any, inputs: Any, given: Values, progress: Any
) -> Audit:
    return audit(target, inputs, given.replace(progress=progress))


@ieee_mode()
def _sweep(command: str, target: Any, options: SweepOptions) -> Result:
    destination = Destination.of(given := SWEEP.parse(options))
    work = partial(run_sweep, Study.of_parsed(target, given), command)
    return _saved(_run(work, given), destination)


def _run(work: Callable[..., _Document], options: Values) -> _Document:
    """The work's result, within the timeout."""
    result = within(options.timeout, work, options.progress)
    note_untested(result.environment)
    return result


def _saved(result: _Document, destination: Destination) -> _Document:
    with ieee_mode():
        destination.save(result)
    return result
