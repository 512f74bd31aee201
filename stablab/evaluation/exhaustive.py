"""Every value of a format: which functions and formats allow it, and where the values lie."""

from stablab.errors import StablabError
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.problem import Problem
from stablab.formats import FLOAT64, Format

_MOST_UNASKED = 2**24  # values of a format that --dtype did not name: a few seconds' worth


def swept_argument(problem: Problem) -> str:
    free = [name for name in problem.arguments if name not in problem.fixed]
    if len(free) != 1:
        found = f"{' and '.join(free)}. Fix the others with --at" if free else "none left to vary"
        label = problem.targets[0].label
        raise StablabError(
            f"--exhaustive needs a function of one argument, but {label} has {found}"
        )
    if problem.arguments[free[0]].integer:
        raise StablabError(f"--exhaustive tries every float, but {free[0]} holds integers")
    return free[0]


def ordinals(problem: Problem, fmt: Format) -> range:
    """The positions of the values to try. Zero counts once, as +0."""
    ends = fmt.inside(*problem.bounds(swept_argument(problem)))
    assert ends is not None, "a format with no value in the range is skipped before this"
    first, last = map(int, fmt.ordinal(ends))
    return range(first, last + 1)


def why_too_many(problem: Problem, fmt: Format) -> str | None:
    """Why a format of the default four is left out. Asking for float64 is refused earlier."""
    if not problem.study.exhaustive or FLOAT64 not in problem.study.dtype:
        return None
    if fmt == FLOAT64:
        return "it has too many values to try them all"
    if (count := len(ordinals(problem, fmt))) > _MOST_UNASKED:
        return f"it has {count:,} values to try. Ask for them with --dtype {fmt.name}"
    return None


def check_elementwise(evaluator: Evaluator) -> None:
    """Raise unless the function is elementwise at the shapes that the sweep will use."""
    if evaluator.reference.elementwise_size != 1:
        raise StablabError(
            "--exhaustive needs an elementwise function, which treats each number alone and "
            f"alike, and {evaluator.problem.targets[0].label} is not one"
        )
