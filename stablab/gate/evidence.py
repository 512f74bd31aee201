"""Evidence that a target is worse: inputs that clearly fail, and inputs that clearly pass."""

from collections.abc import Iterator

import msgspec
import numpy as np

from stablab.analysis import rows
from stablab.analysis.bench import Bench
from stablab.analysis.judge import CONFIRMED_BY_ROUND, Judgement, judge
from stablab.analysis.lab import Lab
from stablab.analysis.nearby import ABOVE, BELOW, CLEARLY, NEARBY, neighbours, scaled, spread
from stablab.analysis.plan import Chunk, draw, plan
from stablab.analysis.tally import Finding, Key, tally
from stablab.analysis.verdict import UNSTABLE
from stablab.formats import Array, Format
from stablab.result import VERDICTS, Row
from stablab.truth.ladder import Batch, size_of, subset

WELL_WITHIN = 0.25  # of the threshold: an error must then grow eightfold to fail clearly

_MOST_CANDIDATES, _CANDIDATES_AT_ONCE = 256, 16
_KEPT_CHUNKS = 8


class Trial:
    """Every target, judged on one batch. A `key` picks a target's quantity."""

    def __init__(self, lab: Lab, bench: Bench, batch: Batch) -> None:
        self.lab, self.bench, self.batch = lab, bench, batch
        self.judged = judge(bench, batch)
        self.judgements = {(j.subject, j.quantity): j for j in self.judged.judgements}

    def passes(self, key: Key, level: int, share: float = 1.0) -> Array:
        """Points that were judged, with errors within this share of the level's threshold."""
        if (j := self.judgements.get(key)) is None:
            return np.zeros(size_of(self.batch), bool)
        c = j.comparison
        return c.judged.any(axis=1) & ~c.unresolved.any(axis=1) & ~self.may_fail(key, level, share)

    def may_fail(self, key: Key, level: int, share: float = 1.0) -> Array:
        """By S as far as it is known, which can only overstate an error."""
        found = np.zeros(size_of(self.batch), bool)
        if (j := self.judgements.get(key)) is not None:
            found[j.suspects.points] = (_margins(j, level) > share).any(axis=1)
        return found

    def passes_steadily(self, key: Key, level: int, points: Array, share: float = 1.0) -> Array:
        """For each of `points`, whether it passes and so do its neighbours.

        Amid cancellation some inputs are right by luck, which another machine does not share.
        """
        if not len(points):
            return np.zeros(0, bool)
        nearby = self.nearby(points).may_fail(key, level, share).reshape(len(points), -1)
        return self.passes(key, level, share)[points] & ~nearby.any(axis=1)

    def passes_beyond_luck(self, key: Key, level: int, points: Array) -> Array:
        """For each of `points`, whether all is well down to half of it, or else up to twice it.

        Where most inputs are lucky, so are a few neighbours. Roundings repeat in each octave, so
        one octave shows them all; and the edge of a failing region lies on one side only.
        """
        sound = np.zeros(len(points), bool)
        sides = (BELOW, ABOVE)
        room = np.array([[self._distinct(p, factors) for p in points] for factors in sides])
        for factors, own in zip(sides, room, strict=True):
            # At the end of a range one side holds only the point itself, which shows nothing.
            left = np.flatnonzero(~sound & (2 * own >= room.max(axis=0)))
            for part in np.split(factors, [len(NEARBY)]):  # most failures show early
                if len(left):
                    failing = self.nearby(points[left], part).may_fail(key, level)
                    left = left[~failing.reshape(len(left), -1).any(axis=1)]
            sound[left] = True
        return sound

    def _distinct(self, point: int, factors: Array) -> int:
        moved = scaled(self.bench, subset(self.batch, np.full(len(factors), point)), factors)
        return len({b"".join(x[n].tobytes() for x in moved.values()) for n in range(len(factors))})

    def is_mended(self, key: Key, level: int) -> bool:
        """Whether every point passes, by more than noise."""
        points = np.flatnonzero(self.passes(key, level, WELL_WITHIN))
        whole = len(points) == size_of(self.batch)
        return whole and bool(self.passes_steadily(key, level, points, WELL_WITHIN).all())

    def nearby(self, points: Array, factors: Array = NEARBY) -> "Trial":
        batch = neighbours(self.bench, subset(self.batch, points), factors)
        return Trial(self.lab, self.bench, batch)

    def convict(
        self, key: Key, level: int, among: Array | None = None, margin: float = CLEARLY
    ) -> tuple[int, int] | None:
        """A (point, element) whose error, with S in full, is `margin` times the threshold."""
        if (j := self.judgements.get(key)) is None:
            return None
        points, place = j.suspects.points, j.quantity.place
        for most in (*CONFIRMED_BY_ROUND, 0):  # the last round only looks
            j.regrade(j.sensitivity)  # other targets share S, and may have raised it
            margins = _margins(j, level) * 1.0
            margins[(margins < margin) | (margins <= 1)] = 0
            if among is not None:
                margins[~among[points]] = 0
            if not margins.any():
                break
            sure = ~j.suspects.could_be_acquitted(j.grades) | j.sensitivity.full[place][points]
            proven = (sure & (margins > 0)).any()
            margins = np.where(sure, margins, 0) if proven else margins
            worst, size = margins.max(axis=1), np.abs(self.judged.signed_size[points])
            order = np.lexsort((size, -worst))[: np.count_nonzero(worst)]
            if proven:
                return int(points[order[0]]), int(margins[order[0]].argmax())
            if len(picked := order[:most]):
                elements = [(place, int(margins[n].argmax())) for n in picked]
                j.sensitivity.fully(points[picked], elements)
        return None

    def proof(
        self, row: Row, key: Key, level: int, among: Array | None = None, margin: float = CLEARLY
    ) -> Row | None:
        """The row, with a convicted input as its witness, if there is one."""
        if (found := self.convict(key, level, among, margin)) is None:
            return None
        (point, element), j, bench = found, self.judgements[key], self.bench
        level = int(j.grades.levels[np.searchsorted(j.suspects.points, point), element])
        counts = tally(bench, self.batch, self.judged, [])[key]
        counts.findings = {
            0: Finding(
                level=level,
                ratio=float(j.ratio[point]),
                size=abs(float(self.judged.signed_size[point])),
                length=bench.length,
                settings=bench.settings,
                point=subset(self.batch, slice(point, point + 1)),
                element=element,
                computed=j.comparison.computed[point],
                judged=j.comparison.judged[point],
            )
        }
        certifier = self.lab.certifier(bench.fmt, bench.length, bench.settings)
        own = rows.row(*key, counts, lambda finding: certifier)
        return msgspec.structs.replace(
            row,
            verdict=VERDICTS[level],
            max_ulp=max(row.max_ulp or 0, own.witness.ulp[element] or 0, key=float),  # type: ignore[union-attr]
            **{name: getattr(own, name) for name in ("kinds", "witness", "reproduce", "blame")},
        )

    def proof_beside(self, row: Row, key: Key, other: Key, level: int) -> Row | None:
        """An input that `other` passes, by more than luck, and that `key` clearly fails."""
        points = np.flatnonzero(self.may_fail(key, level, CLEARLY) & self.passes(other, level))
        points = points[np.argsort(self.judged.signed_size[points], kind="stable")]
        points = points[spread(len(points), _MOST_CANDIDATES)]
        points = points[self.passes_steadily(other, level, points)]
        for start in range(0, len(points), _CANDIDATES_AT_ONCE):
            some, among = points[start:][:_CANDIDATES_AT_ONCE], np.zeros(size_of(self.batch), bool)
            among[some] = self.passes_beyond_luck(other, level, some)
            if proof := self.proof(row, key, level, among):
                return proof
        return None


def _margins(j: Judgement, level: int) -> Array:
    unstable, inaccurate = j.grades.unstable_margin, j.grades.inaccurate_margin
    return unstable if level == UNSTABLE else np.maximum(unstable, inaccurate)


class Sweep:
    """A format's inputs again, chunk by chunk, for when a verdict is not evidence enough."""

    def __init__(self, lab: Lab, fmt: Format) -> None:
        self.lab, self.bench = lab, lab.bench(fmt, lab.length)
        self._kept: dict[int, Trial] = {}

    def __iter__(self) -> Iterator[Trial]:
        return map(self._trial, plan(self.bench, self.lab.long_rows))

    def firsts(self) -> list[Trial]:
        """The first chunk; with --vary, the first at each value."""
        chunks: dict[object, Chunk] = {}
        for chunk in plan(self.bench, self.lab.long_rows):
            chunks.setdefault(chunk.varied, chunk)
        return [*map(self._trial, chunks.values())]

    def _trial(self, chunk: Chunk) -> Trial:
        if (trial := self._kept.get(chunk.number)) is None:
            bench = self.lab.bench(chunk.fmt, chunk.length, chunk.settings)
            trial = Trial(self.lab, bench, draw(bench, chunk)[0])
            if chunk.number < _KEPT_CHUNKS:
                self._kept[chunk.number] = trial
        return trial
