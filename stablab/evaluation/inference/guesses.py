"""Whole guesses at how a function is called, from the choices that each parameter has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

from stablab.evaluation.inference.layouts import USUAL, VECTOR, WITH_LABELS, Axes, Layout, beside
from stablab.hints.hint import LABEL, MASKS
from stablab.inputs.argument import Argument
from stablab.inputs.kinds import KINDS

TRIAL = "trial"
_MOST_TYPES, _MOST_SHAPES = 12, 6  # combinations
_WHOLE_NUMBERS = (2, 1)


@dataclass(frozen=True)
class Setting:
    value: Any
    source: str


@dataclass(frozen=True)
class Guess:
    """A shape and a domain for each argument, and a value for each setting that lacks one."""

    arguments: Mapping[str, Argument]
    settings: Mapping[str, Setting]

    def with_argument(self, name: str, *instead: tuple[str, Argument]) -> "Guess":
        pairs = [instead if key == name else [(key, x)] for key, x in self.arguments.items()]
        return replace(self, arguments=dict(pair for own in pairs for pair in own))


@dataclass
class Choices:
    """What may be tried. Every list has the likeliest first."""

    types: dict[str, list[Argument]]  # by argument
    settings: dict[str, list[Setting]] = field(default_factory=dict)
    shapes: dict[str, tuple[Axes, str]] = field(default_factory=dict)  # certain, with its source
    layouts: list[tuple[Layout, str]] = field(default_factory=list)  # hinted, with their source
    leads: Sequence[Axes] = USUAL  # for the chief float argument, where nothing is hinted
    settled: set[str] = field(default_factory=set)  # arguments that have no types but those listed


def first_guesses(choices: Choices) -> Iterator[Guess]:
    """The hinted shapes with each combination of types, and then the usual shapes."""
    settings = {name: values[0] for name, values in choices.settings.items()}
    combinations = [
        dict(zip(choices.types, types, strict=True))
        for types in islice(product(*choices.types.values()), _MOST_TYPES)
    ]
    for types in combinations:
        for layout, source in choices.layouts:
            known = {name: (shape, source) for name, shape in layout.items()} | choices.shapes
            for arguments in _completed(types, known, _longest(known, types), source):
                yield Guess(arguments, settings)
    for types in combinations:
        has_labels = any(x.kind == "label" for x in types.values())
        usual = WITH_LABELS if has_labels else choices.leads
        own = [_longest(choices.shapes, types)] if choices.shapes else []
        for lead in [*own, *usual] if has_labels else [usual[0], *own, *usual[1:]]:
            source = "default" if lead == VECTOR and not has_labels else TRIAL
            for arguments in _completed(types, choices.shapes, lead, source):
                yield Guess(arguments, settings)


def _longest(known: Mapping[str, tuple[Axes, str]], types: Mapping[str, Argument]) -> Axes:
    floats = [shape for k, (shape, _) in known.items() if k in types and not types[k].integer]
    return max(floats, key=len, default=VECTOR)


def _completed(
    types: Mapping[str, Argument], known: Mapping[str, tuple[Axes, str]], lead: Axes, source: str
) -> Iterator[dict[str, Argument]]:
    """The arguments with their known shapes, and the others with shapes that go with `lead`."""
    labels = (known.get(k, (lead[:-1],))[0] for k, x in types.items() if x.kind == "label")
    first_labels = next(labels, None)
    options = [
        [known[name]] if name in known else [(s, source) for s in beside(lead, x, first_labels)]
        for name, x in types.items()
    ]
    for shapes in islice(product(*map(dict.fromkeys, options)), _MOST_SHAPES):
        pairs = zip(types.items(), shapes, strict=True)
        arguments = {k: x.replace(shape=shape, shape_from=why) for (k, x), (shape, why) in pairs}
        if all(map(_is_possible, arguments.values())):
            yield arguments


def _is_possible(argument: Argument) -> bool:
    return KINDS[argument.kind].fits(argument.shape_at(1000))


def with_definite_matrices(guess: Guess, choices: Choices) -> Iterator[Guess]:
    """The guess with one more of its open square matrices positive definite."""
    for name, own in guess.arguments.items():
        definite = Argument.of_kind("spd", shape=own.shape, shape_from=own.shape_from)
        if own.kind == "real" and name not in choices.settled and _is_possible(definite):
            yield guess.with_argument(name, (name, definite.replace(domain_from=TRIAL)))


def changes(guess: Guess, choices: Choices, sizes: Sequence[int]) -> Iterator[Guess]:
    """The guesses that differ in one parameter. `sizes` are worth trying for an axis."""
    for name, values in choices.settings.items():
        yield from (replace(guess, settings={**guess.settings, name: x}) for x in values)
    for name, own in guess.arguments.items():  # the likeliest changes first: an axis less or more
        for shape in () if name in choices.shapes else (own.shape[:-1], (4, *own.shape)):
            if _is_possible(changed := own.replace(shape=shape, shape_from=TRIAL)):
                yield guess.with_argument(name, (name, changed))
    lead = max((x.shape for x in guess.arguments.values()), key=len)
    shapes = [lead[:-1], lead[-1:], (), lead[-1:] * 2, lead[:1] + lead[2:], (*lead[:-1], 1)]
    shapes += [(*lead[:-1], n) for n in (*sizes, 3, 4, 2)] + [lead[::-1], (2, *lead), (3, 3)]
    for name, own in reversed([*guess.arguments.items()]):
        others = [x.replace(domain_from=TRIAL) for x in (LABEL, MASKS[0])]
        is_open = name in choices.types and name not in choices.settled
        is_needed = sum(not x.integer for x in guess.arguments.values()) == (not own.integer)
        is_fixed = name in choices.shapes
        variants = [] if is_fixed else [own.replace(shape=x, shape_from=TRIAL) for x in shapes]
        for other in [*choices.types.get(name, ()), *others * (is_open and not is_needed)]:
            variants.append(other.replace(shape=own.shape, shape_from=own.shape_from))
            if not is_fixed:
                fitting = beside(lead, other, None)
                variants += [other.replace(shape=x, shape_from=TRIAL) for x in fitting]
        yield from (guess.with_argument(name, (name, x)) for x in variants if _is_possible(x))
        if is_open and not is_fixed and "[" not in name:
            yield guess.with_argument(name, (f"{name}[0]", own), (f"{name}[1]", own))
            for number in () if is_needed else _WHOLE_NUMBERS:
                settings = {**guess.settings, name: Setting(number, TRIAL)}
                yield replace(guess.with_argument(name), settings=settings)
