"""Every option, declared once: its name, its Python type, its parser, its help and its default.

The flags, the Python keywords, the study keys and the attributes of a `Study` all come from here.
Nothing slow is imported, so that `--help` answers at once.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypedDict

from stablab.options import parsers as p
from stablab.options.option import Option, OptionSet

TargetSpec: TypeAlias = str | Callable[..., Any]
Progress: TypeAlias = Callable[[float, str], None]  # takes the share that is done, and a label
ByName: TypeAlias = Mapping[str, Any]
Count: TypeAlias = int | str | None  # any option may be given as its flag's text
Amount: TypeAlias = float | str | None

_switch = partial(Option, p.switch, None)
_many = partial(Option, repeatable=True)
_control = partial(Option, control=True)


class CommonOptions(TypedDict, total=False):
    """The options of every command that runs a target."""

    device: Annotated[
        str | None, Option(p.text, "DEVICE", "Where the target runs: cpu or cuda.", "cpu")
    ]
    seed: Annotated[Count, Option(p.whole(0), "N", "The seed of the random inputs.", 0)]


class EvalOptions(CommonOptions, total=False):
    """What a function is called with, and what it is compared against."""

    dtype: Annotated[
        Any,
        _many(
            p.formats, "FORMATS", "The floating-point formats.", "float16,bfloat16,float32,float64"
        ),
    ]
    at: Annotated[
        ByName, _many(p.fixed, "NAME=VALUE", "Fix an argument: x=12, x=[1,2.5] or x=@x.npy.", {})
    ]
    shape: Annotated[
        ByName, _many(p.shapes, "NAME=SHAPE", "An argument's shape: x=16, w=4,8 or t=scalar.", {})
    ]
    integer: Annotated[Sequence[str], _many(p.names, "NAME", "This argument holds integers.", ())]
    domain: Annotated[
        ByName,
        _many(
            p.domains,
            "NAME=KIND",
            "What an argument holds: real, positive, probability, log-probability, simplex, "
            "one-hot, sorted, unit, rotation, symmetric, spd, complex, mask, padding, label or "
            "integer. Default: inferred.",
            {},
        ),
    ]
    calls: Annotated[
        str | Path | None,
        Option(p.path, "DIR", "Take instances, settings and typical inputs from recorded calls."),
    ]
    assume: Annotated[
        Sequence[str],
        _many(p.conditions, "CONDITION", "Judge only inputs where this holds: 'b*b >= 4*a*c'.", ()),
    ]
    set: Annotated[ByName, _many(p.settings, "NAME=VALUE", "A setting, such as eps=1e-6.", {})]
    reference: Annotated[
        TargetSpec | None,
        Option(
            p.reference,
            "TARGET",
            "Take the exact values from this op or function. With float64, from the target's own "
            "run in float64, which needs no trace but is not certified.",
        ),
    ]
    libraries: Annotated[bool, _switch("Add the installed libraries' built-ins for the op.")]
    framework: Annotated[
        str | None, Option(p.framework, "NAME", "numpy, torch or jax. Default: detected.")
    ]
    mode: Annotated[
        str | None,
        Option(
            p.mode, "MODE", "autocast, by CUDA's rules; or cast. Default: as recorded, or cast."
        ),
    ]
    grad: Annotated[
        bool | None,
        _switch(
            "Gate on simulated gradients too; or measure values only.", flag="--grad/--no-grad"
        ),
    ]
    no_grad: Annotated[bool, _switch("Measure values only.", flag=None)]
    cotangent: Annotated[
        Any,
        Option(p.cotangent, "WEIGHTS", "Weights on the outputs: ones, random, a list or @FILE."),
    ]
    jobs: Annotated[
        Count, _control(p.whole(1), "N", "The most worker processes. Default: automatic.")
    ]


class InputOptions(EvalOptions, total=False):
    """Which inputs are tried."""

    range: Annotated[
        ByName,
        _many(p.ranges, "NAME=LOW:HIGH", "Sweep an argument over a closed range, or x=full.", {}),
    ]
    data: Annotated[
        ByName,
        _many(p.data, "NAME=FILE", "Real samples along the first axis, instead of drawn ones.", {}),
    ]
    inputs: Annotated[
        TargetSpec | None,
        Option(p.target, "FILE.py:FUNC", "Draw arguments with this function of a NumPy Generator."),
    ]
    samples: Annotated[Count, Option(p.whole(1), "N", "Inputs to draw for each format.", 4096)]
    reach: Annotated[
        str | None,
        Option(
            p.reach,
            "REACH",
            "The furthest inputs that count: typical, plausible or extreme. Default: all are "
            "tried, and a gate fails up to plausible.",
        ),
    ]


class StepOptions(TypedDict, total=False):
    steps: Annotated[
        Count, Option(p.whole(1), "N", "Also feed an update's outputs back into it N times.")
    ]


class StudyOptions(InputOptions, StepOptions, total=False):
    """All that describes a measurement. Each is an attribute of a `Study`."""

    vary: Annotated[
        ByName,
        _many(
            p.steps, "NAME=VALUES", "Sweep along a setting (eps=1e-8,1e-4) or the row length.", {}
        ),
    ]
    exhaustive: Annotated[bool, _switch("Try every value. Default formats: float16 and bfloat16.")]
    cluster: Annotated[
        str | None, _control(p.text, "ADDRESS", "Run on this Dask scheduler's workers.")
    ]


class ProgressOptions(TypedDict, total=False):
    progress: Annotated[
        Progress | None,
        Option(p.callback, None, "Called with the share done and a label.", flag=None),
    ]


class TimeoutOptions(ProgressOptions, total=False):
    timeout: Annotated[Amount, _control(p.seconds, "SECONDS", "Stop a study that takes longer.")]


class SaveOptions(TypedDict, total=False):
    out: Annotated[str | Path | None, Option(p.path, "DIR", "Save the result in this folder.")]


class OutputOptions(SaveOptions, total=False):
    no_plot: Annotated[bool, _switch("Write no plots.", control=True)]
    plot_format: Annotated[
        str | None,
        _control(p.plot_format, "TYPE", f"{' or '.join(p.PLOT_FORMATS)}.", p.PLOT_FORMATS[0]),
    ]


class GateOptions(TypedDict, total=False):
    """What a gate demands."""

    fail_on: Annotated[
        str,
        _control(
            p.fail_on, "VERDICT", "Fail on this or worse: unstable or inaccurate.", "unstable"
        ),
    ]
    max_ulp: Annotated[
        Amount, _control(p.limit, "N", "Also fail on an error above this many ulps.")
    ]
    max_ratio: Annotated[
        Amount,
        _control(
            p.ratio,
            "N",
            "Fail on a relative error over N times the first target's, or the baseline's.",
            2,
        ),
    ]
    fail_if_worse: Annotated[
        bool, _switch("Fail if a later target is worse than the first.", control=True)
    ]


class BaselineOptions(TypedDict, total=False):
    baseline: Annotated[
        Path, _control(p.path, "FILE", "Known failures in it pass; anything worse fails.")
    ]
    update_baseline: Annotated[bool, _switch("Record what is found in the baseline.")]


class CommandLineOptions(BaselineOptions, total=False):
    """The options of gates that `assert_stable` does not take."""

    junit: Annotated[Path, Option(p.path, "FILE", "Write JUnit XML.")]
    markdown: Annotated[Path, Option(p.path, "FILE", "Write a summary for a pull request.")]
    json: Annotated[bool, _switch("Print the result document, alone, on standard output.")]


class SweepOptions(StudyOptions, TimeoutOptions, OutputOptions, total=False):
    """The options of `sweep` and `compare`."""


class AssertOptions(StudyOptions, TimeoutOptions, GateOptions, total=False):
    """The options of `assert_stable`."""


class EvaluateOptions(EvalOptions, StepOptions, TimeoutOptions, SaveOptions, total=False):
    """The options of `eval`."""


class SearchOptions(InputOptions, TimeoutOptions, SaveOptions, total=False):
    """The options of `hunt` and `explain`."""

    budget: Annotated[Amount, Option(p.seconds, "SECONDS", "How long to search.", 10)]


class FixOptions(SearchOptions, total=False):
    write: Annotated[bool, _switch("Edit the files that the diff shows.")]


class AuditOptions(CommonOptions, TimeoutOptions, OutputOptions, total=False):
    dtype: Annotated[
        Any,
        _many(
            partial(p.formats, stored=True),
            "FORMATS",
            "The floating-point formats; also float8_e4m3fn, float8_e5m2, mxfp8, mxfp4, nvfp4 "
            "and tf32.",
            "float16,bfloat16",
        ),
    ]
    mode: Annotated[
        Sequence[str] | None,
        _many(p.modes, "MODES", "cast (the whole model) or autocast.", "cast,autocast"),
    ]


class ScanOptions(StudyOptions, TimeoutOptions, GateOptions, BaselineOptions, total=False):
    """The options of `scan`, but for those that name one function's arguments."""

    out: Annotated[
        str | Path | None, Option(p.path, "DIR", "Save the result and its report in this folder.")
    ]
    save: Annotated[
        str | Path | None, Option(p.path, "FILE.toml", "Write the studies, for `check` to run.")
    ]


class RecordOptions(TypedDict, total=False):
    out: Annotated[
        str | Path | None, Option(p.path, "DIR", "Save the calls in this folder.", "stablab-calls")
    ]
    only: Annotated[
        Sequence[str],
        _many(p.names, "PACKAGE", "Record this package, not the project's files.", ()),
    ]


_TAKEN_BY = {
    **dict.fromkeys(GateOptions.__annotations__, "a gate: `assert_stable`, or the command line"),
    **dict.fromkeys(SweepOptions.__annotations__, "sweep and compare"),
}
_set_of = partial(OptionSet, elsewhere=_TAKEN_BY)

EVAL, STUDY, SWEEP = _set_of(EvaluateOptions), _set_of(StudyOptions), _set_of(SweepOptions)
SEARCH, FIX = _set_of(SearchOptions, samples=1024), _set_of(FixOptions, samples=2048, budget=30)
AUDIT = _set_of(AuditOptions)
GATE, ASSERT = _set_of(GateOptions), _set_of(AssertOptions)
_OF_ONE_FUNCTION = "at shape integer domain assume set libraries cotangent range data"
_OF_ONE_FUNCTION += " inputs vary steps exhaustive fail_if_worse"
SCAN = _set_of(ScanOptions, without=_OF_ONE_FUNCTION.split(), timeout=120)
RECORD = _set_of(RecordOptions)
COMMAND_LINE = _set_of(SweepOptions, GateOptions, CommandLineOptions)
