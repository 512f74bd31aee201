"""Gathering what flags, baselines, recorded calls and hints say of each parameter, by trust."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.inference import layouts
from stablab.evaluation.inference.guesses import Choices, Setting
from stablab.evaluation.inference.recorded import SOURCE, Recorded
from stablab.evaluation.signature import Signature
from stablab.formats import Array, Shape
from stablab.hints import annotations, docstrings, examples, names
from stablab.hints.body import Body
from stablab.hints.hint import INTEGER, LABEL, MASKS, PADDINGS, REAL, Hint
from stablab.inputs.argument import Argument
from stablab.inputs.trees import root_of
from stablab.options.study import Study
from stablab.tracing.source import body_of

FLAG = "flag"
_BINARY = ("mask", "padding")
_BY_DTYPE = {"float": [REAL], "integer": [LABEL], "boolean": [MASKS[0]]}
_BY_DTYPE["complex"] = [Argument.of_kind("complex")]
_BY_KIND = {"mask": MASKS, "padding": PADDINGS, "label": (LABEL,)}


def hints_of(signature: Signature) -> dict[str, list[Hint]]:
    """Each parameter's hints, the most trusted first."""
    body, parameters = body_of(signature.target.function), list(signature.named)
    owner = type(body.__self__) if hasattr(body, "__func__") else None
    source = Body(body)
    keys = {name: source.keys_used(name) for name in signature.required}
    sources = [
        annotations.hints(body, source),
        docstrings.of_callees(source, parameters)
        | docstrings.hints([body, *filter(None, [owner])], parameters),
        examples.hints(body, getattr(body, "__name__", ""), owner),
        {name: Hint("use", items=items) for name, items in keys.items() if items},
        source.asserted(),
        names.hints(parameters),
    ]
    hints = {name: [found[name] for found in sources if name in found] for name in parameters}
    return {
        k: [x if x.is_usable else replace(x, axes=None) for x in own] for k, own in hints.items()
    }


class Evidence:
    """All that is known of one function's parameters before it is called."""

    def __init__(
        self,
        study: Study,
        signature: Signature,
        generated: Mapping[str, Array],
        recorded: Recorded | None,
        weights: Mapping[str, Array],
    ) -> None:
        self.signature, self.recorded, self.weights = signature, recorded, weights
        self.hints = {} if study.pinned == {} else hints_of(signature)
        self.samples = given_values(study, generated)
        self.pinned = _renamed(study.pinned or {}, signature, study.set)
        flags = (*self.samples, *study.range, *study.shape, *study.integer, *study.domain)
        self.flagged = [name for name in dict.fromkeys(flags) if name not in weights]
        stored = recorded.chief.stored if recorded else {}
        self.known = [k for k in (*stored, *self.pinned) if root_of(k) in signature.named]
        self.settings = self._settings(study)
        swept = map(root_of, (*self.flagged, *self.known))
        self.parameters = signature.arguments([*swept], {*study.set, *self.settings})
        self.names = [leaf for name in self.parameters for leaf in self._leaves(name)]
        self.study = study.replace(
            **{key: self._for_leaves(getattr(study, key)) for key in ("range", "shape", "domain")},
            integer=tuple(self._for_leaves(dict.fromkeys(study.integer))),
        )
        self.first_is_integer = {*generated, *study.data} - set(study.booleans)

    def _settings(self, study: Study) -> dict[str, list[Setting]]:
        """Values for the settings that were recorded, and for those that have no default."""
        taken = {*study.set, *map(root_of, (*self.flagged, *self.known))}
        recorded = self.recorded.chief.settings if self.recorded else {}
        found = {k: [Setting(x, SOURCE)] for k, x in recorded.items() if k not in taken}
        open_ = [k for k in self.signature.required if k not in {*taken, *found}]
        guessed = {name: values for name in open_ if (values := self._values(name))}
        has_arguments = taken - set(study.set) or guessed.keys() != set(open_)
        return found | (guessed if has_arguments else {})

    def _values(self, name: str) -> list[Setting]:
        """The hinted values of a parameter with no default; none if it is an argument."""
        hints = sorted(self.hints.get(name, []), key=lambda hint: hint.source != "example")
        values = [Setting(x, hint.source) for hint in hints for x in hint.values]
        if not values or (hints[0].is_array and hints[0].source == "example"):
            return []
        if values[0].source == "name" and any(hint.axes for hint in hints):  # a rotation's `axis`
            return []
        # Among plain numbers, each float is an argument.
        has_arrays = any(x.is_array for own in self.hints.values() for x in own)
        is_plain = not has_arrays and isinstance(values[0].value, float)
        return [] if is_plain and not names.usual_values(name) else values

    def _leaves(self, parameter: str) -> list[str]:
        def own(leaves: Iterable[str]) -> list[str]:
            return [name for name in leaves if root_of(name) == parameter]

        flagged = [name for name in own(self.flagged) if name != parameter]
        if own(self.samples):
            return own(self.samples) + [name for name in flagged if name not in self.samples]
        items = next((x.items for x in self.hints.get(parameter, ()) if x.items), ())
        known = own(self.known) or [f"{parameter}[{item}]" for item in items]
        return list(dict.fromkeys([*known, *flagged])) or [parameter]

    def _for_leaves(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """A flag's values, where that of a container stands for each of its arrays."""
        leaves = {name: table[root_of(name)] for name in self.names if root_of(name) in table}
        return leaves | {k: x for k, x in table.items() if k in (*self.names, *self.weights)}

    def choices(self) -> Choices:
        choices = Choices({name: self._types(name) for name in self.names}, self.settings)
        for name in self.names:
            if name in self.samples or name in self.study.shape:
                values = self.samples.get(name)
                shape = None if values is None else shape_of(self.study, name, values)
                choices.shapes[name] = self.study.shape[name] if shape is None else shape, FLAG
            elif (pin := self.pinned.get(name)) and pin.shape_from != FLAG:
                choices.shapes[name] = pin.shape, pin.shape_from
            is_assumed = any(root_of(name) in text for text in self.study.assume)
            if is_assumed or name in (
                *self.samples,
                *self.known,
                *self.study.domain,
                *self.study.integer,
            ):
                choices.settled.add(name)
        if self.recorded:
            choices.layouts += [(layout, SOURCE) for layout in self.recorded.layouts()]
        for source in ("annotation", "docstring", "example", "use"):
            hints = {k: x for k in self.names for x in self._hints(k) if x.source == source}
            if named := {k: x.axes for k, x in hints.items() if x.axes is not None}:
                if source == "example" and all(not x[0].integer for x in choices.types.values()):
                    choices.layouts.append((dict.fromkeys(self.names, layouts.VECTOR), "default"))
                choices.layouts += [(layout, source) for layout in layouts.of_named_axes(named)]
        widths = dict.fromkeys(n for x in self.weights.values() for n in x.shape[:2][::-1] if n > 1)
        own = [shape for n in list(widths)[:3] for shape in ((n,), (4, n), (2, 4, n), (2, n, 4, 4))]
        choices.leads = [layouts.VECTOR, *own, *layouts.USUAL[1:]]
        return choices

    def as_plain_integers(self, name: str) -> Argument | None:
        """What a hint makes of integers that turn out to be no labels, such as positions."""
        hinted = ((x, hint.source) for hint in self._hints(name) for x in hint.types)
        return next((x.replace(domain_from=why) for x, why in hinted if x.kind == "integer"), None)

    def _hints(self, name: str) -> list[Hint]:
        key = name.rpartition("[")[2].rstrip("]")
        by_key = names.hints([key]).values() if key != name and self.hints else ()
        return [*self.hints.get(root_of(name), ()), *by_key]

    def _types(self, name: str) -> list[Argument]:
        study, hints = self.study, self._hints(name)
        hinted = [x.replace(domain_from=hint.source) for hint in hints for x in hint.types]
        # An example may pass whole numbers only because they are short to write.
        shown = [x for x in hinted if (x.kind, x.domain_from) == ("label", "example")]
        hinted = [x for x in hinted if x not in shown]
        is_recorded = self.recorded is not None and name in self.recorded.chief.stored
        certain = next(((x.dtype, x.source) for x in hints if x.dtype), None)
        if self.recorded and is_recorded:
            certain = self.recorded.dtype(name), SOURCE
        if name in study.integer:
            certain = "integer", FLAG
        if name in study.domain:
            kind = study.domain[name]
            stated = _BY_KIND.get(kind, [Argument.of_kind(kind)])
            types = [x.replace(domain_from=FLAG) for x in stated]
        elif name in self.samples or name in study.range:
            types = self._as_stated(name, hinted)
        elif name in self.pinned and name not in study.integer:
            return [self.pinned[name]]
        elif name in study.integer:
            types = [x.replace(domain_from=FLAG) for x in (INTEGER, LABEL)]
        elif self.recorded and is_recorded:
            return self.recorded.types(name, hinted)
        else:
            types = [*hinted, REAL, *shown]
        if certain:
            fitting = [x for x in types if x.dtype == certain[0]]
            usual = [x.replace(domain_from=certain[1]) for x in _BY_DTYPE[certain[0]]]
            types = fitting or (types if types[0].domain_from == FLAG else usual)
            if certain[0] == "complex" and name not in (*study.domain, *self.samples):
                types = usual  # a range is that of each part
        if name in self.samples:
            types = [x for x in types if x.is_complex == study.is_complex(name)]
            types = self._holding(name, types)
        return _distinct(types)

    def _as_stated(self, name: str, hinted: Sequence[Argument]) -> list[Argument]:
        """Floats first, unless the values came as booleans, or from a file as integers."""
        others = [x for key, x in self.samples.items() if key != name]
        has_floats = len(others) < len(self.names) - 1 or any(x.dtype.kind == "f" for x in others)
        has_floats |= any(key in self.study.at for key in self.samples if key != name)
        types = [REAL, INTEGER]
        if name in self.first_is_integer and self.samples[name].dtype.kind == "i" and has_floats:
            types = [INTEGER]
        if hinted and hinted[0].kind == "label" and hinted[0].domain_from == "docstring":
            types.sort(key=lambda x: not x.integer)  # JAX would take floats for labels too
        if name in self.samples or self.study.range[name] == (0, 1):
            is_mask = any(x.kind == "mask" for x in hinted) and types[0] is REAL
            types.insert(0 if name in self.study.booleans else 1 if is_mask else 2, MASKS[0])
        is_alone = not has_floats and name not in self.study.integer
        return [x.replace(domain_from=FLAG) for x in ([REAL] if is_alone else types)]

    def _holding(self, name: str, types: Sequence[Argument]) -> list[Argument]:
        """Those of the types that can hold the user's values."""
        values = self.samples[name]
        holding = [x for x in types if holds(x, values)]
        holding = [x for x in holding if x.kind not in _BINARY or np.isin(values, (0, 1)).all()]
        if not holding and (name in self.study.integer or name in self.study.domain):
            what = "zeros and ones" if types[0].kind in _BINARY else "integers"
            raise other_numbers(name, what)
        return holding or [REAL.replace(domain_from=FLAG)]


def given_values(study: Study, generated: Mapping[str, Array]) -> dict[str, Array]:
    """The user's own values of each argument that has any, batch axis first."""
    return {**generated, **study.data, **{k: x[None] for k, x in study.at.items()}}


def shape_of(study: Study, name: str, values: Array) -> Shape:
    """The shape of the argument that has these values, batch axis first."""
    return values.shape[1:-1] if study.is_complex(name) else values.shape[1:]


def holds(argument: Argument, values: Array) -> bool:
    """Whether the values are whole numbers, if the argument's must be."""
    return not argument.integer or bool(np.all(np.isfinite(values) & (values == values.round())))


def other_numbers(name: str, what: str = "integers") -> StablabError:
    return StablabError(f"{name} holds {what}, but was given other numbers")


def _renamed(
    pinned: Mapping[str, Argument], signature: Signature, settings: Collection[str]
) -> dict[str, Argument]:
    """The pinned arguments, of which a renamed one has the new name in its order."""
    roots = dict.fromkeys(root_of(k) for k, x in pinned.items() if x.shape_from != "module")
    old = [name for name in roots if name not in signature.named]
    new = [name for name in signature.required if name not in (*roots, *settings)]
    names = dict(zip(old, new, strict=True)) if len(old) == len(new) else {}
    return {names.get(root_of(k), root_of(k)) + k[len(root_of(k)) :]: x for k, x in pinned.items()}


def _distinct(types: Sequence[Argument]) -> list[Argument]:
    """One type of each dtype: whether a function runs does not tell two float domains apart."""
    first: dict[tuple[str, bool, bool], Argument] = {}
    for x in types:
        first.setdefault(
            (x.dtype, x.classes is None, x.kind in ("spd", "rotation", "symmetric")), x
        )
    return list(first.values())
