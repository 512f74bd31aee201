"""A study: some targets, and the options that say how to measure them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import FLOAT64, Array, Shape
from stablab.inputs.argument import MAX_AXES, MAX_ELEMENTS, OF_COMPLEX_PARTS, Argument
from stablab.inputs.trees import root_of
from stablab.options import parsers
from stablab.options.budget import Budget
from stablab.options.declarations import STUDY, TargetSpec
from stablab.options.option import Values
from stablab.options.parsers import LENGTH

MAX_SAMPLES, MAX_NUMBERS = 10**11, 10**12


class Study(Values):
    """The targets, and an attribute for each key of `StudyOptions`, as its parser returns it."""

    target: tuple[Any, ...]
    notes: tuple[str, ...]  # on how its files were read
    booleans: tuple[str, ...]  # the arguments that --at or --data gave as booleans
    # The arguments of a baseline, or of an earlier stage, which are not inferred again. With an
    # empty mapping nothing is inferred at all.
    pinned: Mapping[str, Argument] | None
    families_only: bool  # as a baseline from before the typical and plausible sources was drawn
    budget: Budget

    @classmethod
    def of(cls, target: TargetSpec | Sequence[TargetSpec], **options: Any) -> "Study":
        """A study from Python values, or the text of flags."""
        return cls.of_parsed(target, STUDY.parse(options))

    @classmethod
    def of_parsed(cls, target: TargetSpec | Sequence[TargetSpec], options: Values) -> "Study":
        """A study from any command's options. Those that the command lacks get their defaults."""
        targets = target if isinstance(target, list | tuple) else [target]
        if not targets:
            raise StablabError("no target was given")
        own = {k: x for k, x in vars(options).items() if k in ("given", *STUDY.options)}
        study = cls(**vars(STUDY.parse({})) | own)
        notes = (*study.at.notes, *study.data.notes)
        booleans = (*study.at.booleans, *study.data.booleans)
        study = study._with_pairs()
        study._check_sizes()
        study._check_conflicts()
        first = {name: values[0] for name, values in study.vary.items() if name != LENGTH}
        if "complex" in study.domain.values() and "dtype" not in study.given:
            study = study.replace(dtype=tuple(x for x in study.dtype if x in OF_COMPLEX_PARTS))
        if not study.is_certified:
            study = study.against_float64()
        return study.replace(
            target=tuple(parsers.target("target", x) for x in targets),
            set={**study.set, **first},
            grad=False if study.no_grad else study.grad,
            notes=notes,
            booleans=booleans,
            pinned=None,
            families_only=False,
            budget=Budget(),
        )

    def _with_pairs(self) -> "Study":
        given = {**self.at, **self.data}
        stated = [k for k in given if self.domain.get(k, self.domain.get(root_of(k))) == "complex"]
        names = [k for k, x in given.items() if k in stated or x.dtype.kind == "c"]
        others = {name: kind for name, kind in self.domain.items() if name not in stated}
        return self.replace(domain=others).with_complex(names)

    def with_complex(self, names: Collection[str]) -> "Study":
        """The study with these arguments complex, and any values of theirs as pairs of parts."""
        if not (new := [name for name in names if not self.is_complex(name)]):
            return self
        for name in self.domain.keys() & new:
            raise StablabError(f"{name} is complex, but --domain says {self.domain[name]}")

        def paired(arrays: Mapping[str, Array]) -> dict[str, Array]:
            own = {
                k: np.stack([x.real, x.imag], -1, dtype=float)
                for k, x in arrays.items()
                if k in new
            }
            return {**arrays, **own}

        domain = {**self.domain, **dict.fromkeys(new, "complex")}
        return self.replace(at=paired(self.at), data=paired(self.data), domain=domain)

    def is_complex(self, name: str) -> bool:
        return bool(self.domain.get(name) == "complex")

    @property
    def is_certified(self) -> bool:
        """Whether the truth is enclosed, and is not merely the target's own run in float64."""
        return not (isinstance(self.reference, str) and self.reference == FLOAT64.name)

    def against_float64(self) -> "Study":
        """The study with its target's own run in float64 as the reference."""
        narrower = tuple(fmt for fmt in self.dtype if fmt != FLOAT64)
        return self.replace(reference=FLOAT64.name, dtype=narrower)

    def settings_over(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """The settings for an input found earlier: the study's own, but for one that it varies."""
        varied = {name: recorded[name] for name in self.vary if name in recorded}
        return {**recorded, **self.set, **varied}

    def given_shape(self, name: str) -> Shape | None:
        """An argument's shape, if --at or --data fixes it."""
        end = -1 if self.is_complex(name) else None
        if name in self.at:
            return self.at[name].shape[:end]
        return self.data[name].shape[1:end] if name in self.data else None

    def _check_sizes(self) -> None:
        if self.samples > MAX_SAMPLES:
            raise StablabError(f"samples is {self.samples:,}, over the limit of {MAX_SAMPLES:,}")
        shapes = {k: self.given_shape(k) or () for k in (*self.at, *self.data)} | self.shape
        longest = (int(max(self.vary[LENGTH])),) if LENGTH in self.vary else ()
        for name, shape in {**shapes, "the longest row": longest}.items():
            if len(shape) > MAX_AXES:
                raise StablabError(f"{name} has {len(shape)} axes, over the limit of {MAX_AXES}")
            if (size := math.prod(shape)) > MAX_ELEMENTS:
                raise StablabError(
                    f"{name} has {size:,} elements in one input, over the limit of {MAX_ELEMENTS:,}"
                )
        drawn = sum(map(math.prod, self.shape.values())) or math.prod(longest)
        if (numbers := self.samples * drawn) > MAX_NUMBERS:
            raise StablabError(
                f"these samples and shapes make {numbers:,} numbers, over the limit of "
                f"{MAX_NUMBERS:,}"
            )

    def _check_conflicts(self) -> None:
        if self.grad and self.no_grad:
            raise StablabError("both grad and no_grad are given")
        if not self.is_certified and "dtype" in self.given and FLOAT64 in self.dtype:
            raise StablabError(
                "--reference float64 cannot judge float64 itself. Leave that out of --dtype, or "
                "pass --reference with an op or a function that can be traced"
            )
        if len(self.vary) > 1:
            raise StablabError("--vary takes one setting, or length")
        if LENGTH in self.vary and (self.shape or self.at or self.data or self.inputs):
            raise StablabError("--vary length sets the shapes, so nothing else may fix them")
        seen: dict[str, str] = {}
        for key in ("at", "range", "data", "set", "vary"):
            for name in getattr(self, key):
                if seen.setdefault(name, key) != key:
                    raise StablabError(f"{name} is given by both --{seen[name]} and --{key}")
        for name in self.domain.keys() & self.set.keys():
            raise StablabError(f"{name} is given by both --domain and --set")
        for name, shape in self.shape.items():
            if name in self.set:
                raise StablabError(f"{name} is given by both --shape and --set")
            if (given := self.given_shape(name)) not in (None, shape):
                raise StablabError(f"{name} has shape {given}, but --shape says {shape}")
        if len({len(x) for x in self.data.values()}) > 1:
            listed = ", ".join(f"{name} has {len(x)}" for name, x in self.data.items())
            raise StablabError(f"--data needs as many samples of each argument: {listed}")
        for key in ("samples", "data", "inputs", "vary") if self.exhaustive else ():
            if key in self.given and getattr(self, key):
                raise StablabError(
                    f"--exhaustive tries every value, so it does not go with --{key}"
                )
        if self.exhaustive and "dtype" in self.given and FLOAT64 in self.dtype:
            raise StablabError(
                "float64 has too many values for --exhaustive. Choose from float16, bfloat16 and "
                "float32, or use --samples"
            )
