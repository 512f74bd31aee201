"""Every flag, declared once, so that it means the same in each command that takes it.

Nothing heavy is imported here: `--help` should answer at once.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from stablab.errors import StablabError


@dataclass(frozen=True)
class Flag:
    kind: Any
    metavar: str | None
    help: str
    spelling: str | None = None
    default: Any = None

    @property
    def by_name(self) -> bool:
        return self.metavar is not None and self.metavar.startswith("NAME=")


def switch(help: str, spelling: str, default: bool | None = False) -> Flag:
    return Flag(bool | None if default is None else bool, None, help, spelling, default)


_ONE, _MANY = str | None, list[str] | None

FLAGS = {
    "dtype": Flag(_MANY, "FORMATS", "Formats, such as float16,bf16. Default: all four."),
    "at": Flag(_MANY, "NAME=VALUE", "Fix an argument: x=12, x=[1,2.5] or x=@x.npy."),
    "range": Flag(_MANY, "NAME=LOW:HIGH", "Sweep an argument over a closed range, or x=full."),
    "shape": Flag(_MANY, "NAME=SHAPE", "An argument's shape: x=16, w=4,8 or t=scalar."),
    "integer": Flag(_MANY, "NAME", "This argument holds integers."),
    "data": Flag(_MANY, "NAME=FILE", "Real samples along the first axis, instead of drawn ones."),
    "inputs": Flag(_ONE, "FILE.py:FUNC", "Your generator: from a NumPy Generator to arguments."),
    "assume": Flag(_MANY, "CONDITION", "Judge only inputs where this holds: 'b*b >= 4*a*c'."),
    "set": Flag(_MANY, "NAME=VALUE", "A setting, such as eps=1e-6."),
    "vary": Flag(_MANY, "NAME=VALUES", "Sweep along a setting (eps=1e-8,1e-4) or the row length."),
    "reference": Flag(_ONE, "TARGET", "Take the truth from this op or function."),
    "libraries": switch("Add the installed libraries' built-ins for the op.", "--libraries", None),
    "framework": Flag(_ONE, "NAME", "numpy, torch or jax. Default: detected."),
    "device": Flag(_ONE, "DEVICE", "Where the target runs: cpu (default) or cuda."),
    "grad": switch(
        "Gate on simulated gradients too; or measure values only.", "--grad/--no-grad", None
    ),
    "cotangent": Flag(_ONE, "WEIGHTS", "Weights on the outputs: ones, random or a list."),
    "samples": Flag(_ONE, "N", "Inputs for each format. Default: 4096."),
    "seed": Flag(_ONE, "N", "Which inputs. Default: 0."),
    "exhaustive": switch(
        "Try every value. Default formats: float16 and bfloat16.", "--exhaustive", None
    ),
    "jobs": Flag(_ONE, "N", "Worker processes. Default: as many as pay."),
    "cluster": Flag(_ONE, "ADDRESS", "Run on this Dask scheduler's workers."),
    "mode": Flag(_MANY, "MODES", "cast (the whole model) or autocast. Default: both."),
    "budget": Flag(_ONE, "SECONDS", "How long to search."),
    "timeout": Flag(_ONE, "SECONDS", "Stop a study that takes longer."),
    "fail_if_worse": switch("Exit 1 if a later target is worse than the first.", "--fail-if-worse"),
    "fail_on": Flag(_ONE, "VERDICT", "The mildest that fails: unstable (default) or inaccurate."),
    "max_ulp": Flag(_ONE, "N", "Also fail on an error above this many ulps."),
    "baseline": Flag(Path | None, "FILE", "Known failures in it pass; anything worse fails."),
    "update_baseline": switch("Record what is found in the baseline.", "--update-baseline"),
    "junit": Flag(Path | None, "FILE", "Write JUnit XML."),
    "markdown": Flag(Path | None, "FILE", "Write a summary for a pull request."),
    "write": switch("Edit the function in its file.", "--write"),
    "out": Flag(Path | None, "DIR", "Where files go. Default: stablab-results/<name>."),
    "no_plot": switch("Write no plots.", "--no-plot"),
    "json": switch("Print the result document, alone, on standard output.", "--json"),
}

FUNCTION = (
    "dtype",
    "at",
    "integer",
    "assume",
    "set",
    "reference",
    "libraries",
    "framework",
    "device",
    "grad",
    "cotangent",
    "seed",
)
WORKERS = ("jobs", "cluster")
SWEEP = (*FUNCTION, "range", "shape", "data", "inputs", "vary", "samples", "exhaustive", *WORKERS)
SEARCH = (*FUNCTION, "range", "shape", "data", "inputs", "samples", "budget")
GATE = ("fail_on", "max_ulp", "junit", "markdown")
FILES = ("out", "no_plot")


TARGET_HELP = (
    "An op (softmax), one implementation (softmax:naive) or your function (losses.py:focal)."
)
Target = Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)]


def takes(*names: str, **helps: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add flags to a command, whose `**options` then has them as the Python API takes them.

    Those in `helps` get that text, for a default of the command's own.
    """
    taken = {name: FLAGS[name] for name in names}
    taken |= {name: replace(FLAGS[name], help=text) for name, text in helps.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            for name, flag in taken.items():
                if flag.by_name and given[name]:
                    given[name] = _by_name(name, given[name])
                given[name] = given[name] if given[name] != [] else None
            command(**given)

        own = inspect.signature(command).parameters.values()
        parameters = [p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
        parameters += [_parameter(name, taken[name]) for name in FLAGS if name in taken]
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    spelling = flag.spelling or f"--{name.replace('_', '-')}"
    option = typer.Option(spelling, metavar=flag.metavar, help=flag.help, show_default=False)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=flag.default,
        annotation=Annotated[flag.kind, option],
    )


def _by_name(flag: str, items: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not equals or not name.strip():
            raise StablabError(f"--{flag} takes {FLAGS[flag].metavar}, not {item!r}")
        if values.setdefault(name.strip(), value) != value:
            raise StablabError(f"--{flag} gives {name} twice")
    return values
