"""The other callers of an edited function, which a fix must leave the same and no worse.

They are the function itself, on any inputs that its signature takes, and the recorded functions
that call it.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MethodType
from typing import Any

from stablab.commands.fix.callers import INTEGERS, Callers
from stablab.commands.fix.comparison import ORIGINAL, Rewritten, levels
from stablab.commands.fix.copying import Reachable
from stablab.commands.fix.files import Definition
from stablab.commands.fix.observing import Place, is_array
from stablab.commands.fix.sampler import Sampler
from stablab.commands.fix.source import Source
from stablab.commands.fix.unbounded import UnboundedEvaluator
from stablab.commands.fix.verify import Verifier
from stablab.commands.scripts import parse, why_not_import
from stablab.errors import StablabError
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.replay import Inputs
from stablab.evaluation.resolve import resolve
from stablab.evaluation.targets import find_targets
from stablab.evaluation.verdict import UNSTABLE
from stablab.imports import split_target
from stablab.inputs.calls import files
from stablab.options.study import Study
from stablab.tracing.calling import USER_EXCEPTIONS
from stablab.tracing.source import body_of

_MOST_RECORDED = 4  # callers of one function
_SAMPLES = 64


@dataclass
class _OtherCaller:
    name: str
    reachable: Reachable
    verifier: Verifier
    inputs: list[Inputs]
    is_edited: bool = True  # else it only calls a function that is


class OtherCallers:
    """Finds them for each function that a candidate edits, and judges it through them."""

    def __init__(self, source: Source, evaluators: Evaluators) -> None:
        self.source, self.evaluators, self.study = source, evaluators, evaluators.problem.study
        self._callers: dict[Definition, list[_OtherCaller]] = {}

    def names(self, text: str) -> list[str]:
        return [caller.name for caller in self._of(text)]

    def settings_that_matter(self, text: str) -> Iterator[tuple[str, Any]]:
        """The helpers' own settings with another value of which this text is another function."""
        for caller in (x for x in self._of(text) if x.is_edited):
            function = self.source.load(text, caller.reachable)
            for name, value in caller.verifier.equivalence.settings_that_matter(function, True):
                yield f"{caller.name}'s {name}", value

    def objection(self, text: str) -> str:
        """Why a caller cannot have this text; empty if all can."""
        for caller in self._of(text):
            rewrite = Rewritten(caller.name, self.source.load(text, caller.reachable))
            if why := caller.verifier.screen(text, rewrite, caller.inputs, {}).rejection:
                return f"in {caller.name}, {why}"
        return ""

    def _of(self, text: str) -> list[_OtherCaller]:
        for own in self.source.changed(text):
            if own not in self._callers:
                found = [*self._recorded(own)]
                is_known = own is self.source.definitions[0] or any(
                    x == own.place for x, _ in found
                )
                self._callers[own] = [x for _, x in found] + ([] if is_known else [*self._own(own)])
        callers = (x for own in self.source.changed(text) for x in self._callers[own])
        return [*{x.name: x for x in callers}.values()]

    def _caller(self, name: str, target: Any, **options: Any) -> Iterator[_OtherCaller]:
        """None if it cannot be judged as it is now."""
        own = {"dtype": [x.name for x in self.evaluators.formats], "grad": self.study.grad}
        with suppress(StablabError):
            study = Study.of(target, samples=_SAMPLES, seed=self.study.seed, **own, **options)
            sampler = Sampler(Evaluators(resolve(study)))
            inputs = [
                x
                for fmt in sampler.evaluators.formats
                for x in (sampler.fresh(fmt, 1)[0], sampler.beyond(fmt, 0))
            ]
            function = sampler.evaluators.problem.targets[0].function
            verifier = Verifier(sampler, lambda _: ())
            is_private = name.rpartition(".")[2].startswith("_")
            verifier.callers = Callers(
                verifier.equivalence.evaluator, [] if is_private else [INTEGERS]
            )
            examples = verifier.equivalence.evaluator.reference.function.examples
            if verifier.equivalence.difference(function, examples):  # no exact value is known
                return
            yield _OtherCaller(name, Reachable(function, self.source.project.has), verifier, inputs)

    def _own(self, own: Definition) -> Iterator[_OtherCaller]:
        """The function itself. It is really called only with what the target gave it."""
        function: Callable[..., Any] | None = self.source.function_at(own.place)
        if function is None or (own.closure and "<locals>" in own.place.name):
            return
        given, adapter = self.source.seen[own.place].calls[0], self.source.adapter
        names = [*inspect.signature(function, follow_wrapped=False).parameters]
        if names[:1] in (["self"], ["cls"]):
            function = MethodType(function, given[names.pop(0)])
        values = {k: adapter.concrete(given[k]) for k in names if is_array(given[k])}
        if not values or any(x is None for x in values.values()):
            return
        arrays = {k: adapter.to_numpy(x) for k, x in values.items()}
        with suppress(*USER_EXCEPTIONS):
            yield from self._caller(
                own.place.name,
                function,
                at={
                    k: x + 0 if x.dtype.kind in "bic" else x.astype(float)
                    for k, x in arrays.items()
                },
                integer=[k for k, x in arrays.items() if x.dtype.kind in "bi"],
                domain={k: x for k, x in self.study.domain.items() if k in arrays},
                set={k: given[k] for k in names if k not in arrays},
                framework=adapter.name,
            )

    def _recorded(self, own: Definition) -> Iterator[tuple[Place, _OtherCaller]]:
        """The recorded functions that reach it, but for the target, each with its own place."""
        count = 0
        for spec, file in self._specs.items():
            is_own_file = file.resolve() == Path(own.file.path).resolve()
            with suppress(StablabError, OSError, SyntaxError, ValueError):
                if not (is_own_file or re.search(rf"\b{own.name}\b", file.read_text("latin-1"))):
                    continue
                if why_not_import(file, parse(file)):
                    continue
                target = find_targets(spec, self.study.calls)[0]
                reached = Reachable(target.function, self.source.project.has).functions
                code = getattr(inspect.unwrap(body_of(target.function)), "__code__", None)
                if code is None or (place := Place.of(code)) == self.source.definitions[0].place:
                    continue
                if count < _MOST_RECORDED and any(
                    Place.of(x.__code__) == own.place for x in reached
                ):
                    count += 1
                    for caller in self._caller(split_target(spec)[1], spec, calls=self.study.calls):
                        if place != own.place:
                            caller.inputs, caller.is_edited = _where_stable(caller.inputs), False
                        yield place, caller

    @cached_property
    def _specs(self) -> dict[str, Path]:
        """Each recorded function as a target, with its file."""
        found = files.descriptions(self.study.calls) if self.study.calls else []
        return {x.function: Path(x.file) for x in found if "<" not in x.function}


def _where_stable(inputs: list[Inputs]) -> list[Inputs]:
    """Those of the formats in which a caller is not unstable already.

    In the others, a helper's wrong result can hide one of the caller's own faults.
    """
    studied = (x for x in inputs if not isinstance(x.evaluator, UnboundedEvaluator))
    unstable = {
        x.evaluator.fmt for x in studied if UNSTABLE in levels(x.evaluate(), ORIGINAL).values()
    }
    return [x for x in inputs if x.evaluator.fmt not in unstable]
