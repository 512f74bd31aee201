"""What a function's recorded calls say of its arguments and settings."""

import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stablab.evaluation.inference import layouts
from stablab.evaluation.problem import Sample
from stablab.evaluation.realistic import LARGER, SMALLER
from stablab.evaluation.targets import Target
from stablab.formats import FORMATS, Array
from stablab.hints.hint import INTEGER, LABEL, MASKS, REAL
from stablab.inputs import literals, trees
from stablab.inputs.argument import DEFAULT_RANGE, Argument, Plausible
from stablab.inputs.calls import files
from stablab.inputs.calls.values import COMPLEX, FLOATS, CannotRestore, Stored
from stablab.inputs.kinds import KINDS
from stablab.tracing.calling import as_pairs
from stablab.tracing.source import body_of

SOURCE = "recorded calls"
_ENOUGH = 48  # different values, all of one sign or all masks, before that is no accident


@dataclass(frozen=True)
class _Call:
    templates: Mapping[str, Any]
    stored: Mapping[str, Stored]
    arrays: Mapping[str, Array]  # empty if only the shapes are known
    settings: Mapping[str, Any]
    autocast: bool = False

    @property
    def structure(self) -> list[tuple[str, int, bool]]:
        return [(name, len(x.shape), x.dtype in FLOATS) for name, x in self.stored.items()]


def _restored(call: files.Call, parameters: Sequence[str] | None) -> _Call:
    decoder, stored = call.decoder, dict[str, Stored]()

    def leaf(name: str, x: Any) -> Any:
        if not isinstance(x, Stored):
            return x
        stored[name] = x
        return trees.Leaf(name)

    templates, settings = {}, {}
    for name, value in call.description.arguments.items():
        if parameters is None or name in parameters:
            count = len(stored)
            template = trees.map_leaves(leaf, decoder.decode(value, keep_stored=True), name)
            if len(stored) > count:
                templates[name] = template
            else:
                settings[name] = decoder.decode(value)
    if not stored:  # a function of Python's floats
        own = {k: np.array(x) for k, x in settings.items() if isinstance(x, float | complex)}
        stored = {name: Stored("numpy", x.dtype.name, []) for name, x in own.items()}
        numbers = {name: as_pairs(x) for name, x in own.items()}
        settings = {name: x for name, x in settings.items() if name not in numbers}
        return _Call({name: trees.Leaf(name) for name in numbers}, stored, numbers, settings)
    arrays = {k: values for k, x in stored.items() if (values := decoder.numbers(x)) is not None}
    arrays = arrays if len(arrays) == len(stored) else {}
    return _Call(templates, stored, arrays, settings, call.description.autocast)


class Recorded:
    """The calls of one target that pass the same arrays as its fullest, most extreme one."""

    def __init__(self, calls: Sequence[_Call]) -> None:
        self.chief = max(calls, key=lambda call: (bool(call.arrays), len(call.stored)))
        self.calls = [x for x in calls if x.structure == self.chief.structure]
        self.left_out = len(calls) - len(self.calls)

    @classmethod
    def of(cls, target: Target, folder: Path, parameters: Sequence[str] | None) -> "Recorded":
        """Raises CannotRestore if it has no calls that can be repeated."""
        body, found = body_of(target.function), list[files.Call]()
        with suppress(TypeError, AttributeError, OSError):  # it has no file
            own = inspect.unwrap(body)
            file, name = own.__code__.co_filename, own.__code__.co_qualname
            if inspect.ismethod(body) and not isinstance(body.__self__, type):
                owner = type(body.__self__)
                file, name = inspect.getfile(owner), f"{owner.__qualname__}.{own.__name__}"
            found = files.read(folder, file, name)
        if target.instance and target.instance.source == SOURCE:
            found = [x for x in found if x.description.constructor == target.instance.arguments]
        calls, why = [], f"{folder} has no calls of it"
        for call in found:
            try:
                calls.append(_restored(call, parameters))
            except CannotRestore as error:
                why = str(error)
        if not (
            calls := [x for x in calls if x.stored and all(all(y.shape) for y in x.stored.values())]
        ):
            raise CannotRestore(why)
        return cls(calls)

    @property
    def autocast(self) -> bool:
        """Whether all its calls ran under it. If one did not, it must also work without."""
        return all(call.autocast for call in self.calls)

    @property
    def framework(self) -> str:
        return next(iter(self.chief.stored.values())).framework

    @property
    def length(self) -> int | None:
        """The size of the last axis of its largest float array."""
        shapes = [x.shape for x in self.chief.stored.values() if x.shape and x.dtype in FLOATS]
        return max(shapes, key=math.prod)[-1] if shapes else None

    def layouts(self) -> list[layouts.Layout]:
        return layouts.cropped({k: x.shape for k, x in self.chief.stored.items()}, self.length)

    def samples(self, defaults: Mapping[str, Any], stated: Sequence[str]) -> list[Sample]:
        """Each call's arrays, with the settings in which it differs from the chief one."""
        chief, samples = {**defaults, **self.chief.settings}, []
        for call in (x for x in self.calls if x.arrays):
            own = {k: x for k, x in {**defaults, **call.settings}.items() if k not in stated}
            literal = {k: x for k, x in own.items() if literals.is_literal(x)}
            samples.append(
                Sample(
                    call.arrays, {k: x for k, x in literal.items() if repr(x) != repr(chief.get(k))}
                )
            )
        return samples

    def _values(self, name: str) -> list[Array]:
        return [call.arrays[name] for call in self.calls if name in call.arrays]

    def dtype(self, name: str) -> str:
        dtype = self.chief.stored[name].dtype
        if dtype in COMPLEX:
            return "complex"
        return "float" if dtype in FORMATS else "boolean" if dtype == "bool" else "integer"

    def types(self, name: str, hinted: Sequence[Argument]) -> list[Argument]:
        """The argument's domain: as its values show it, or a `hinted` one that holds them."""
        arrays, dtype = self._values(name), self.dtype(name)
        if dtype == "complex":
            return [Argument.of_kind("complex", domain_from=SOURCE)]
        flat = np.concatenate([np.zeros(0), *(x[np.isfinite(x)] for x in arrays)])
        is_binary = bool(np.isin(flat, (0, 1)).all())
        mask = next(x for x in MASKS if x.dtype == dtype).replace(domain_from=SOURCE)
        if dtype == "boolean" or (is_binary and any(x.kind == "mask" for x in hinted)):
            return [mask]
        if dtype == "integer":
            negative = np.unique(flat[flat < 0])
            ignored = int(negative[0]) if len(negative) == 1 else None
            return [LABEL.replace(ignored=ignored, domain_from=SOURCE)]
        fitting = [x for x in hinted if x.dtype == "float" and _holds(x.kind, arrays)]
        if not arrays:
            return [*fitting, REAL]
        kinds = [
            k for k in ("rotation", "spd", "symmetric", "simplex", "unit") if _shows(k, arrays)
        ]
        kinds += [x.kind for x in fitting if x.kind not in ("real", "mask")]
        if len(np.unique(flat)) >= _ENOUGH or (is_binary and len(flat) >= _ENOUGH and flat.any()):
            # Small positive numbers, such as variances, lie below 1 too.
            if flat.max() >= 0.9 and _holds("probability", arrays):
                kinds.append("probability")
            kinds += [k for k in ("positive", "log-probability") if _holds(k, arrays)]
        return [Argument.of_kind(next(iter(kinds), "real"), domain_from=SOURCE)]

    def with_sizes(self, name: str, argument: Argument, has_classes: bool) -> Argument:
        """The argument with the range and the plausible sizes that its values lead to."""
        arrays = [np.nan_to_num(x, posinf=0, neginf=0) for x in self._values(name)]
        if argument.kind == "mask" or has_classes:
            return argument
        rows = np.concatenate(
            [[], *(np.abs(np.atleast_1d(x)).max(axis=-1).ravel() for x in arrays)]
        )
        top = min(LARGER * float(rows.max(initial=0) or 1), np.finfo(float).max)
        if argument.integer:
            least = float(min((x.min() for x in arrays), default=0))
            ends = (min(least, 1), top) if arrays else INTEGER.range
            return argument.replace(kind="integer", classes=None, ignored=None, range=ends)
        if not arrays:
            return argument
        low, high = (
            np.sign(end) * max(abs(end), top) if end in DEFAULT_RANGE else end
            for end in argument.range
        )
        smallest = min((float(np.abs(x[x != 0]).min()) for x in arrays if x.any()), default=1)
        row = float(rows[rows > 0].min()) if rows.any() else 1
        plausible = Plausible(max(low, -top), min(high, top), smallest / SMALLER, row / SMALLER)
        return argument.replace(range=(float(low), float(high)), plausible=plausible)


def _holds(kind: str, arrays: Sequence[Array]) -> bool:
    """Whether the arrays lie in a domain, to the precision of a half format."""
    own, rough = KINDS[kind], FORMATS["bfloat16"]
    for x in arrays:
        if (x < own.bounds[0]).any() or (x > own.bounds[1]).any() or not own.fits(x.shape):
            return False
        if own.integer and not np.isin(x, (0, 1)).all():
            return False
        if own.project:
            if not np.isfinite(x).all():
                return False
            moved = own.project(x[None], FORMATS["float64"])[0]
            if np.abs(moved - x).max() > rough.eps * np.abs(x).max():
                return False
    return True


def _shows(kind: str, arrays: Sequence[Array]) -> bool:
    """Whether they lie in it, and not merely because they are single numbers or all alike."""
    return all(x.ndim and x.shape[-1] > 1 and np.ptp(x) for x in arrays) and _holds(kind, arrays)
