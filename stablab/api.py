"""The public functions. Each takes the command line's flags as keywords.

A target is a function, or a name such as "softmax", "softmax:naive" or "losses.py:focal".
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stablab.analysis.bench import FormatRefused
from stablab.analysis.lab import Lab, Progress
from stablab.audit_result import Audit
from stablab.errors import StablabError
from stablab.result import Result
from stablab.study import Study, TargetSpec
from stablab.tracing.frameworks import naming_the_extra
from stablab.worker import within

_DRAWING = ("range", "data", "inputs", "vary", "samples", "exhaustive")


def evaluate(target: TargetSpec, **options: Any) -> Result:
    """What is computed and what is exact, at the one input `at={"x": [1, 2.5]}`."""
    for name in _DRAWING:
        if options.get(name) is not None:
            raise StablabError(f"eval takes one input, from --at; {name} belongs to sweep")
    return _measure("eval", target, options, None)


def sweep(
    target: TargetSpec,
    *,
    timeout: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Where values and gradients go wrong, over extreme inputs."""
    if timeout is not None:
        return within(timeout, partial(sweep, target, **options), progress)
    return _measure("sweep", target, options, progress)


def compare(
    *targets: TargetSpec,
    timeout: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Several targets on the same inputs, against the first one's truth or the `reference`."""
    if timeout is not None:
        return within(timeout, partial(compare, *targets, **options), progress)
    listed = targets[0] if len(targets) == 1 and isinstance(targets[0], list | tuple) else targets
    return _measure("compare", listed, options, progress)


def _measure(
    command: str, target: Any, options: dict[str, Any], progress: Progress | None
) -> Result:
    """A format that the function refuses is skipped, unless the formats were asked for."""
    study, skipped = Study.of(target, **options), []
    while True:
        try:
            lab = Lab(study, whole=command == "eval")
            if command == "compare" and len(lab.setup.targets) < 2:
                raise StablabError("compare needs at least two targets")
            result = lab.run(command, progress)
        except FormatRefused as error:
            if options.get("dtype") is not None or len(study.dtype) == 1:
                raise
            skipped.append(f"{error.fmt.name} is skipped: {error}")
            study = replace(study, dtype=tuple(fmt for fmt in study.dtype if fmt != error.fmt))
        else:
            result.notes[:0] = skipped
            return result


def hunt(
    target: TargetSpec,
    *,
    budget: float | str | None = None,
    brief: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """The simplest failing input and the safe range, from a search of at most `budget` seconds.

    With `brief`, only the verdicts are sought: witnesses stay as found, and no range is given.
    """
    from stablab.analysis.search.hunt import hunt

    return hunt(target, options, budget, progress, brief)


def explain(
    target: TargetSpec,
    *,
    budget: float | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Which line loses the accuracy, and how: `at` an input, or at the simplest that fails."""
    from stablab.analysis.explain import explain

    return explain(target, options, budget, progress)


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

    return fix(target, options, budget, write, progress)


def audit(
    target: Any,
    inputs: Any = None,
    *,
    dtype: Any = None,
    mode: str | Sequence[str] | None = None,
    device: str | None = None,
    seed: int | str | None = None,
    out: str | Path | None = None,
    progress: Progress | None = None,
) -> Audit:
    """Which modules of a PyTorch model break in low precision, against float64.

    `target` is a factory that returns `(model, example_inputs)`, or a model with its `inputs`.
    With `out`, each format's chief suspect is saved there for `explain` or `sweep`.
    """
    with naming_the_extra():
        from stablab.analysis.audit.audit import audit

    folder = None if out is None else Path(out)
    return audit(target, inputs, dtype, mode, device, seed, folder, progress or (lambda *_: None))


def keep_in_float32(
    model: Any, keep: Sequence[str], dtype: Any, *, wide: Sequence[str] = (), autocast: bool = False
) -> Any:
    """Follows an audit's advice, in place: casts a float32 model to `dtype`, but for `keep`.

    Those modules round their outputs to `dtype`, unless they are in `wide`. With `autocast`,
    nothing is cast, and they turn autocast off while they run. Returns the model.
    """
    with naming_the_extra():
        from stablab.tracing.torch.watch.precision import convert

    names = [keep] if isinstance(keep, str) else keep
    convert(model, Study.of("", dtype=dtype).dtype[0], autocast, names, wide)
    return model
