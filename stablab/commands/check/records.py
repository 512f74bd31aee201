"""Inputs as a baseline records them: one short line of text each.

A record maps each argument to its numbers, flat and in C order, or to the digest of a long value
that the study itself supplies. It may add a "row length", "cotangent N"s and "set NAME"s.
Baselines outlive releases, so what a record means never changes.
"""

import hashlib
import math
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.drawing import cotangents
from stablab.evaluation.evaluator import Evaluator
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.replay import Inputs
from stablab.formats import Array, Format
from stablab.inputs import literals

Record: TypeAlias = dict[str, str]

PERIODS = (8, 32)
_LONGEST = 320  # characters for one argument
_LENGTH, _COTANGENT, _SETTING = "row length", "cotangent ", "set "


class Codec:
    """Converts between the inputs of one format and their records."""

    def __init__(self, evaluators: Evaluators, fmt: Format) -> None:
        self.evaluators, self.fmt, self.study = evaluators, fmt, evaluators.problem.study

    def write(self, point: Inputs, with_cotangent: bool = False) -> Record | None:
        """The record; None if an argument is too long. A long cotangent is left out."""
        evaluator, record = point.evaluator, {}
        for name in (k for k in evaluator.space.domains if k not in evaluator.problem.weights):
            text = self._text(values := point.batch[name][0])
            if text is None and _digest(values) in self._given.get(name, ()):
                text = _digest(values)
            if text is None:
                return None
            record[name] = text
        if evaluator.space.length != self.evaluators.length:
            record[_LENGTH] = str(evaluator.space.length)
        for name, value in evaluator.space.settings.items():
            if name not in self.study.set or name in self.study.vary:
                record[_SETTING + name] = repr(value)
        for place, (name, usual) in enumerate(usual_cotangents(evaluator, 1).items()):
            own = point.batch.get(name, usual)
            if with_cotangent and not np.array_equal(own, usual) and (text := self._text(own)):
                record[f"{_COTANGENT}{place}"] = text
        return record

    def _text(self, values: Array) -> str | None:
        flat = np.ravel(values)
        if flat.size == 1:
            return literals.write(flat.reshape(()), self.fmt)

        def listed(part: Array) -> str:
            return f"[{','.join(literals.write(np.asarray(x), self.fmt) for x in part)}]"

        texts = []
        if flat.size <= _LONGEST // 2 or np.count_nonzero(flat[1:] != flat[:-1]) < 3:
            texts.append(literals.write(flat, self.fmt))
        for period in PERIODS:
            times, rest = divmod(flat.size, period)
            if times and flat.tobytes() == np.resize(flat[:period], flat.size).tobytes():
                texts.append(
                    f"{listed(flat[:period])}*{times}"
                    + (f"+{listed(flat[:rest])}" if rest > 0 else "")
                )
        return min((text for text in texts if len(text) <= _LONGEST), key=len, default=None)

    @cached_property
    def _given(self) -> dict[str, dict[str, Array]]:
        """The study's own values of each argument, by digest."""
        given = {**self.study.data, **{name: x[None] for name, x in self.study.at.items()}}
        return {
            name: {_digest(row): row for row in self._typed(name, rows)}
            for name, rows in given.items()
            if rows[0].size > 1
        }

    def _typed(self, name: str, values: Array) -> Array:
        integer = self.evaluators.problem.arguments[name].integer
        return values.astype(np.int64) if integer else self.fmt.round(values)

    def read(self, record: Record) -> Inputs | None:
        """The input; None if the study's arguments or ranges no longer admit it."""
        try:
            return self._read(record)
        except (ValueError, TypeError, KeyError, OverflowError, StablabError):
            return None

    def _read(self, record: Record) -> Inputs | None:
        length = int(record[_LENGTH]) if _LENGTH in record else self.evaluators.length
        if _LENGTH in record and not self.evaluators.problem.shapes_are_free:
            return None
        extra = {
            key.removeprefix(_SETTING): literals.parse(text)
            for key, text in record.items()
            if key.startswith(_SETTING)
        }
        if any(
            name in extra and extra[name] not in steps for name, steps in self.study.vary.items()
        ):
            return None
        evaluator = self.evaluators.get(self.fmt, length, self.study.settings_over(extra))
        batch = usual_cotangents(evaluator, 1)
        for place, name in enumerate(list(batch)):
            if text := record.get(f"{_COTANGENT}{place}"):
                batch[name] = self.fmt.round(literals.parse(text)).reshape(batch[name].shape)
        for name, domain in evaluator.space.domains.items():
            if name in (weights := evaluator.problem.weights):
                batch[name] = self._typed(name, weights[name]).reshape(1, *domain.shape)
                continue
            text = record[name]
            found = self._given[name][text] if text[:1] == "#" else literals.parse(text)
            values = self._typed(name, np.array(found, float))
            low, high = self.study.range.get(name, (-math.inf, math.inf))
            if (values < low).any() or (values > high).any():
                return None
            if name in self.study.at:
                fixed = self._typed(name, self.study.at[name])
                if not np.array_equal(fixed.ravel(), values.ravel(), equal_nan=True):
                    return None
            shape = (1, *domain.shape)
            batch[name] = np.full(shape, values) if values.ndim == 0 else values.reshape(shape)
        return Inputs(evaluator, batch)


def usual_cotangents(evaluator: Evaluator, count: int) -> dict[str, Array]:
    """The same for every input, so that records need not hold them."""
    frozen = cast(Any, np.random.RandomState(0))  # the one stream that NumPy never changes
    return {
        k: np.repeat(x, count, axis=0)
        for k, x in cotangents(evaluator.reference, frozen, 1).items()
    }


def _digest(values: Array) -> str:
    return "#" + hashlib.sha256(values.astype("<f8").tobytes()).hexdigest()[:12]
