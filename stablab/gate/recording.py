"""Choosing what a baseline keeps of a failing row: a witness, and inputs that pass."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from stablab.analysis.bench import Bench
from stablab.analysis.nearby import scaled, spread
from stablab.analysis.replay import Inputs, witness_of
from stablab.analysis.tally import Key
from stablab.formats import Array
from stablab.gate.evidence import WELL_WITHIN, Sweep, Trial
from stablab.gate.records import PERIODS, Codec, Record, usual_cotangents
from stablab.result import Row
from stablab.truth.ladder import Batch, size_of, subset

_EDGE_WINDOW, _MOST_EDGES = 24, 4
_AWAY_FROM_EDGE = np.array([0.96, 0.92, 0.85, 0.7, 0.4])
_RANKS_FROM_EDGE = np.array([0, 2, 8, 24])
_STRETCHES, _TRIES = 12, 3
_FEWEST, _CHARACTERS = 6, 800  # a row keeps this many passing inputs, or more if they are short
_LONGEST_UNREPEATED = 32


class Recorder:
    def __init__(self, sweep: Sweep, codec: Codec) -> None:
        self.sweep, self.codec = sweep, codec

    def witness(self, key: Key, level: int, row: Row) -> Record | None:
        """The row's witness; or if it is long, a repeating part of it that fails too."""
        if (whole := witness_of(self.sweep.lab, row)) is None:
            return None
        for period in (None, *PERIODS):
            batch = _repeating(whole.bench, whole.batch, period) if period else whole.batch
            record = self.codec.write(Inputs(whole.bench, batch), with_cotangent=key[1].is_gradient)
            point = record and self.codec.read(record)
            if point and Trial(self.sweep.lab, point.bench, point.batch).convict(
                key, level, None, 1
            ):
                return record
        return None

    @cached_property
    def _drawn(self) -> list[Trial]:
        return self.sweep.firsts()

    def passing(self, key: Key, levels: Sequence[int], cancels: bool) -> dict[int, list[Record]]:
        """Inputs that steadily pass each level: by the edges of failure, then all over."""
        parts = [self._passing(drawn, key, levels, cancels) for drawn in self._drawn]
        return {level: [record for part in parts for record in part[level]] for level in levels}

    def _passing(
        self, drawn: Trial, key: Key, levels: Sequence[int], cancels: bool
    ) -> dict[int, list[Record]]:
        bench = drawn.bench
        groups = [group for level in levels for group in self._by_edges(drawn, key, level)]
        groups += self._all_over(drawn, key, levels[-1])
        kept: dict[int, list[Record]] = {level: [] for level in levels}
        if not groups:
            return kept
        batch = {name: np.concatenate([g[name] for g in groups]) for name in bench.domains}
        count = size_of(batch)
        batch = {**_shortened(bench, batch), **usual_cotangents(bench, count)}
        trial = Trial(self.sweep.lab, bench, batch)
        places = np.split(np.arange(count), np.cumsum([size_of(g) for g in groups])[:-1])
        chosen: list[Record] = []
        for point, level in _first_steady(trial, key, levels, places):
            if cancels and not trial.passes_beyond_luck(key, level, np.array([point]))[0]:
                continue
            record = self.codec.write(Inputs(bench, subset(batch, slice(point, point + 1))))
            if record and record not in chosen:
                chosen.append(record)
                kept[level].append(record)
            if len(chosen) >= _FEWEST and len(str(chosen)) > _CHARACTERS:
                break
        return kept

    def _by_edges(self, drawn: Trial, key: Key, level: int) -> list[Batch]:
        """For each sharp change from failing to passing, candidates ever farther from it."""
        size = drawn.judged.signed_size
        failing = drawn.may_fail(key, level)
        order = np.flatnonzero(failing | drawn.passes(key, level))
        order = order[np.argsort(size[order], kind="stable")]
        fails = failing[order].astype(int)
        total = np.concatenate([[0], np.cumsum(np.pad(fails, _EDGE_WINDOW))])
        changes = np.flatnonzero(np.diff(fails)) + 1  # the first place after each
        before, at, after = (total[changes + n * _EDGE_WINDOW] for n in range(3))
        sharpness = ((after - at) - (at - before)) * (fails[changes] - fails[changes - 1])
        edges: list[int] = []
        for change in changes[np.argsort(-sharpness, kind="stable")]:
            if len(edges) < _MOST_EDGES and all(abs(change - e) > _EDGE_WINDOW for e in edges):
                edges.append(change)
        groups: list[Batch] = []
        for edge in sorted(edges):
            step = -1 if fails[edge] else 1  # towards the passing side
            last = edge if fails[edge] else edge - 1
            group = subset(
                drawn.batch, order.take(last + step * (1 + _RANKS_FROM_EDGE), mode="clip")
            )
            if not _is_supplied(drawn.bench):
                factors = _AWAY_FROM_EDGE ** (1 if step * size[order[last]] < 0 else -1)
                copies = subset(drawn.batch, np.full(len(factors), order[last]))
                moved = scaled(drawn.bench, copies, factors)
                group = {name: np.concatenate([moved[name], x]) for name, x in group.items()}
            groups.append(group)
        return groups

    def _all_over(self, drawn: Trial, key: Key, level: int) -> list[Batch]:
        """Zero, order one and both ends come first; then ever finer steps between."""
        size = drawn.judged.signed_size
        points = np.flatnonzero(drawn.passes(key, level, WELL_WITHIN))
        if not len(points):
            return []
        points = points[np.argsort(size[points], kind="stable")]
        places = [int(np.fmin(np.abs(size[points] - x), np.inf).argmin()) for x in (0, 1.3, -1.3)]
        places += [p for n in (2, 4, _STRETCHES + 1) for p in spread(len(points), n)]
        starts = (min(p, max(len(points) - _TRIES, 0)) for p in dict.fromkeys(places))
        return [subset(drawn.batch, points[start : start + _TRIES]) for start in starts]


def _first_steady(
    trial: Trial, key: Key, levels: Sequence[int], groups: Sequence[Array]
) -> Iterator[tuple[int, int]]:
    """Each group's first point that steadily passes, with its strictest level.

    Neighbours are dear, so only those of the points that come up are judged.
    """
    passes = {n: trial.passes(key, n, WELL_WITHIN) for n in levels}
    hopeful = [points[passes[levels[-1]][points]] for points in groups]
    for start in range(0, len(hopeful), _FEWEST):
        some = hopeful[start : start + _FEWEST]
        found: dict[int, tuple[int, int]] = {}
        for part in (slice(1), slice(1, None)):
            tried = [
                (g, p) for g, points in enumerate(some) if g not in found for p in points[part]
            ]
            if not tried:
                break
            nearby = trial.nearby(np.array([p for _, p in tried]))
            shaky: dict[int, Any] = {
                n: nearby.may_fail(key, n, WELL_WITHIN).reshape(len(tried), -1).any(axis=1)
                for n in levels
            }
            for place, (group, point) in enumerate(tried):
                for level in (n for n in levels if passes[n][point] and not shaky[n][place]):
                    found.setdefault(group, (int(point), level))
        yield from (found[group] for group in sorted(found))


def _is_supplied(bench: Bench) -> bool:
    """Whether inputs come from the user, whose domain a changed one might leave."""
    return bool(bench.setup.study.data or bench.setup.study.inputs)


def _shortened(bench: Bench, batch: Batch) -> dict[str, Array]:
    """With no more digits than it takes to keep different elements apart."""
    if _is_supplied(bench):
        return dict(batch)
    short = dict(batch)
    for name in bench.wrt:
        if name not in bench.setup.study.at:
            if batch[name][0].size > _LONGEST_UNREPEATED:
                short[name] = _repeating(bench, {name: batch[name]}, PERIODS[0])[name]
            flat = short[name].reshape(len(batch[name]), -1).copy()
            for row in flat:
                values, places = np.unique(row.view(np.int64), return_inverse=True)
                for digits in (3, 5, 8):
                    rounded = np.array([float(f"{x:.{digits}g}") for x in values.view(float)])
                    if len(np.unique(rounded)) == len(values) and np.isfinite(rounded).all():
                        row[:] = rounded[places]
                        break
            short[name] = flat.reshape(batch[name].shape)
    for name in bench.domains.keys() - {*bench.wrt, *bench.setup.study.at}:
        short[name] = _repeating(bench, {name: batch[name]}, PERIODS[1])[name]
    return scaled(bench, short, np.ones(size_of(batch)))


def _repeating(bench: Bench, batch: Batch, period: int) -> dict[str, Array]:
    """Each long array as repeats of the stretch that holds its largest element."""

    def repeat(x: Array) -> Array:
        start = min(int(np.abs(x).argmax()) // period * period, x.size - period)
        return np.resize(x.ravel()[start : start + period], x.shape)

    return {
        name: np.array([repeat(x) for x in points])
        if points[0].size > period and not (name in bench.domains and bench.setup.is_given(name))
        else points
        for name, points in batch.items()
    }
