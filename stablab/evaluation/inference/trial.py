"""Trying guesses until the targets run. Those that got furthest are varied first."""

import heapq
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from stablab.errors import StablabError, TraceError
from stablab.evaluation.binding import bound_in, frameworks_for
from stablab.evaluation.examples import examples
from stablab.evaluation.function import BoundFunction
from stablab.evaluation.inference.guesses import (
    TRIAL,
    Choices,
    Guess,
    changes,
    first_guesses,
    with_definite_matrices,
)
from stablab.evaluation.passing import ReturnsNothing
from stablab.evaluation.problem import Problem
from stablab.evaluation.space import InputSpace
from stablab.evaluation.targets import Target
from stablab.formats import FLOAT32, Format
from stablab.inputs.argument import DEFAULT_LENGTH, Argument
from stablab.tracing.adapter import Cause, Raised
from stablab.tracing.calling import USER_EXCEPTIONS, AlwaysRaises, classify
from stablab.tracing.frameworks import adapter_for
from stablab.truth.ladder import Batch, subset

_MOST_FIRST, _MOST_IN_ALL = 160, 400  # guesses
_INDEFINITE = re.compile(r"positive[- ](semi-?)?definite", re.IGNORECASE)
_EMPTY = Raised("it returned an empty array", Cause.BUG, None)
# Inference binds one problem several times, and large examples are slow to draw.
_examples: WeakKeyDictionary[Problem, dict[Format, Batch]] = WeakKeyDictionary()


class Trial:
    """Calls the targets of the problem that each guess makes, always on the CPU.

    On a GPU, one label that is out of range would spoil every later call.
    """

    def __init__(self, problem_of: Callable[[Guess], Problem]) -> None:
        self._problem_of = problem_of

    def search(self, choices: Choices) -> tuple[Problem, Format | None]:
        """The first problem that runs, and a format that it runs in; else the likeliest one."""
        if (first := next(first_guesses(choices), None)) is None:
            raise StablabError("no shape fits the domains given: a matrix's must be square")
        problem = self._problem_of(first)
        asked = [fmt for fmt in problem.study.dtype if not problem.why_skip(fmt)]
        # Most code runs in float32, whatever else it refuses.
        formats = sorted(asked, key=lambda fmt: -fmt.precision)[:1]
        if formats and FLOAT32 not in formats and not problem.why_skip(FLOAT32):
            formats.append(FLOAT32)
        with suppress(StablabError):  # no other shape would help, and evaluating it will say why
            failures = []
            for fmt in formats:
                if (failure := self._failure(problem, fmt, thorough=True)) is None:
                    return problem, fmt
                failures.append((fmt, failure[1]))
            for fmt, raised in failures[::-1][: 1 if FLOAT32 in asked else 2]:
                if "complex" in raised.reason and (found := self._as_complex(fmt, choices, raised)):
                    return found, fmt
                if not raised.unbound and (found := self._search_in(fmt, choices, raised)):
                    return found, fmt
        return problem, None

    def _as_complex(self, fmt: Format, choices: Choices, first: Raised) -> Problem | None:
        """The search with each open float argument complex too, as few of them as will do."""
        own = Argument.of_kind("complex", domain_from=TRIAL)
        is_open = {
            k for k, x in choices.types.items() if k not in choices.settled and not x[0].integer
        }
        types = {k: [x[0], own] if k in is_open else x for k, x in choices.types.items()}
        return self._search_in(fmt, replace(choices, types=types), first) if is_open else None

    def _search_in(self, fmt: Format, choices: Choices, first: Raised) -> Problem | None:
        quoted = map(
            int, re.findall(r"(?<![\d.])\d{1,3}(?![\d.]\d|\d)", first.reason.rpartition(" (")[0])
        )
        sizes = [n for n in dict.fromkeys(quoted) if n > 4 and n != DEFAULT_LENGTH][:3]
        choices = replace(
            choices,
            leads=[*choices.leads[:3], *zip(sizes), *((4, n) for n in sizes), *choices.leads[3:]],
        )
        tried: dict[str, Guess] = {}
        waiting: list[tuple[list[float], int, str]] = []

        def attempt(guesses: Iterable[Guess], to_beat: list[float] | None = None) -> Problem | None:
            """The first that runs. It stops early at one that gets further than `to_beat`."""
            pending, first_in_line = iter(guesses), list[Guess]()
            while guess := first_in_line.pop(0) if first_in_line else next(pending, None):
                shapes = [(k, x.shape, x.kind, x.dtype) for k, x in guess.arguments.items()]
                if (key := repr((shapes, guess.settings))) in tried:
                    continue
                if len(tried) == _MOST_IN_ALL:
                    break
                tried[key] = guess
                with suppress(StablabError):
                    problem = self._problem_of(guess)
                    if (failure := self._failure(problem, fmt)) is None:
                        return problem
                    heapq.heappush(waiting, (distance := _distance(*failure), len(tried), key))
                    if _INDEFINITE.search(failure[1].reason):
                        first_in_line += with_definite_matrices(guess, choices)
                    elif to_beat and distance < to_beat:
                        break
            return None

        found = attempt(islice(first_guesses(choices), _MOST_FIRST))
        while found is None and waiting and len(tried) < _MOST_IN_ALL:
            distance, _, key = best = waiting[0]
            found = attempt(changes(tried[key], choices, sizes), distance)
            if waiting[0] is best:  # none of its changes got further
                heapq.heappop(waiting)
        return found

    def _failure(
        self, problem: Problem, fmt: Format, thorough: bool = False
    ) -> tuple[int, Raised] | None:
        """The place of the first target that does not run, and what it raised."""
        for place, target in enumerate(problem.users_targets):
            frameworks = frameworks_for(problem, target)[: None if thorough else 1]
            failures = []
            for framework in frameworks:
                if not (raised := _raised(bound(problem, target, framework, fmt), thorough)):
                    break
                failures.append(raised)
            else:
                return place, failures[0]
        return None


def _distance(place: int, raised: Raised) -> list[float]:
    """Less for a call that got further; or on one line, whose check has fewer complaints."""
    return [-place, *(-line for line in raised.progress), np.inf, raised.complaints]


def bound(problem: Problem, target: Target, framework: str, fmt: Format) -> BoundFunction:
    """A target at the default length, on the CPU."""
    space = InputSpace.of(problem, fmt, DEFAULT_LENGTH, problem.study.set)
    if fmt not in (drawn := _examples.setdefault(problem, {})):
        drawn[fmt] = examples(space)
    return bound_in(
        space,
        target,
        adapter_for(framework, "cpu", problem.study.mode == "autocast"),
        fmt,
        drawn[fmt],
    )


def _raised(function: BoundFunction, thorough: bool) -> Raised | None:
    """What the function raises on its examples, if it returns on none."""
    # The first example is all positive, and the third has both signs.
    batch = function.examples if thorough else subset(function.examples, slice(0, 3, 2))
    try:
        with warnings.catch_warnings(action="ignore"):  # about shapes that the user never chose
            if function.adapter.compiles_each_shape:
                with suppress(TraceError):
                    shapes = [y.shape for y in function.trace_at(batch, 0).outputs]
                    return _EMPTY if not shapes or any(0 in shape for shape in shapes) else None
            values = function.call(batch).values
    except ReturnsNothing:
        return None
    except AlwaysRaises as error:
        return error.raised[0]
    except StablabError:
        raise
    except USER_EXCEPTIONS as error:
        return classify(error)
    return _EMPTY if not values or any(not y.size for y in values) else None
