"""Evidence that a target is worse: inputs that clearly fail, and inputs that clearly pass."""

from collections.abc import Iterator

import msgspec
import numpy as np

from stablab.analysis import rows
from stablab.analysis.bench import Bench
from stablab.analysis.judge import CONFIRMED_BY_ROUND, Judged, Judgement, judge
from stablab.analysis.lab import Lab
from stablab.analysis.nearby import ABOVE, BELOW, CLEARLY, NEARBY, neighbours, scaled, spread
from stablab.analysis.plan import Chunk, draw
from stablab.analysis.replay import witness_of
from stablab.analysis.tally import Finding, Key, tally
from stablab.analysis.verdict import FLUSHED_NORMALS, INACCURATE, STABLE, UNSTABLE
from stablab.formats import FLOAT16, Array, Format
from stablab.result import VERDICTS, Row
from stablab.truth.ladder import Batch, size_of, subset

WELL_WITHIN = 0.25  # of the threshold: an error must then grow eightfold to fail clearly

_MOST_CANDIDATES, _CANDIDATES_AT_ONCE = 256, 16
KEPT_CHUNKS = 8
_MOST_REPLAYED = 8
_OF_THE_WITNESS = ("kinds", "witness", "reproduce", "blame", "exception")


class Trial:
    """Every target, judged on one batch. A `key` picks a target's quantity."""

    def __init__(self, lab: Lab, bench: Bench, batch: Batch, judged: Judged | None = None) -> None:
        self.lab, self.bench, self.batch = lab, bench, batch
        self.judged = judged or judge(bench, batch)
        self.judgements = {(j.subject, j.quantity): j for j in self.judged.judgements}

    @property
    def can_move(self) -> bool:
        """Whether inputs have neighbours. The function is called at none of the user's own."""
        return not all(map(self.bench.setup.is_given, self.bench.wrt))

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
        left = np.ones(size_of(self.batch), bool) if among is None else among.copy()
        is_mapped = len(left) > 1 and self.bench.subjects[key[0]].adapter.compiles_each_shape
        if (found := self.convict(key, level, left, margin)) is None:
            return None
        other: tuple[int, int] | None = found
        for _ in range(_MOST_REPLAYED * is_mapped):  # `vmap` may sum in another order
            if other is None:
                break
            alone = Trial(self.lab, self.bench, subset(self.batch, slice(other[0], other[0] + 1)))
            if replayed := alone.proof(row, key, level, margin=1):
                return replayed
            left[other[0]] = False
            other = self.convict(key, level, left, margin)
        (point, element), j = found, self.judgements[key]
        level = int(j.grades.levels[np.searchsorted(j.suspects.points, point), element])
        own = self._row_at(key, point, element, level)
        return msgspec.structs.replace(
            row,
            verdict=VERDICTS[level],
            max_ulp=max(row.max_ulp or 0, own.witness.ulp[element] or 0, key=float),  # type: ignore[union-attr]
            **{name: getattr(own, name) for name in _OF_THE_WITNESS},
        )

    def unjudged(self, row: Row, key: Key, among: Array) -> Row | None:
        """The row, with a NaN or an inf that has no truth in range as its witness."""
        c = self.judgements[key].comparison
        lost = ~np.isfinite(c.computed) & ~c.judged & among[:, None]
        if not len(points := np.flatnonzero(lost.any(axis=1))):
            return None
        point = int(points[np.abs(self.judged.signed_size[points]).argmin()])
        element, subject = int(lost[point].argmax()), self.bench.subjects[key[0]]
        own = self._row_at(key, point, element, STABLE)
        one, raised = (
            subset(self.batch, slice(point, point + 1)),
            self.judged.computed[key[0]].raised,
        )
        own.kinds, own.blame = (
            [],
            rows.without_result(subject, one, key[1], element, raised.get(point)),
        )
        return msgspec.structs.replace(
            row, **{name: getattr(own, name) for name in _OF_THE_WITNESS}
        )

    def _row_at(self, key: Key, point: int, element: int, level: int) -> Row:
        j, bench = self.judgements[key], self.bench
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
                raised=self.judged.computed[key[0]].raised.get(point),
            )
        }
        certifier = self.lab.certifier(bench.fmt, bench.length, bench.settings)
        return rows.row(*key, counts, lambda finding: certifier)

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
    margins = unstable if level == UNSTABLE else np.maximum(unstable, inaccurate)
    suspects = j.suspects
    if suspects.fmt == FLOAT16:
        return margins
    # Which steps are flushed to zero changes with any reordering, so that is never clearly worse.
    tiny = ~suspects.nonfinite & (suspects.error < FLUSHED_NORMALS * suspects.fmt.smallest_normal)
    return np.where(tiny, np.minimum(margins, np.nextafter(CLEARLY, 0)), margins)


class Sweep:
    """A format's inputs again, chunk by chunk, for when a verdict is not evidence enough."""

    def __init__(self, lab: Lab, fmt: Format) -> None:
        self.lab, self.bench = lab, lab.bench(fmt, lab.length)
        self.chunks = [chunk for chunk in lab.chunks if chunk.fmt == fmt]
        self._kept = {
            number: Trial(lab, *judged)
            for (name, number), judged in lab.kept.items()
            if name == fmt.name
        }

    def __iter__(self) -> Iterator[Trial]:
        return map(self.trial, self.chunks)

    def trial(self, chunk: Chunk) -> Trial:
        if (trial := self._kept.get(chunk.number)) is None:
            bench = self.lab.bench(chunk.fmt, chunk.length, chunk.settings)
            trial = Trial(self.lab, bench, draw(bench, chunk)[0])
            if chunk.number < KEPT_CHUNKS:
                self._kept[chunk.number] = trial
        return trial

    def judged_already(self, chunk: Chunk, batch: Batch) -> Trial | None:
        """The sweep's own trial of this number, if it has just these inputs and settings."""
        trial = self._kept.get(chunk.number)
        if trial is None or repr(trial.bench.settings) != repr(chunk.settings):
            return None
        same = all(np.array_equal(x, batch[k], equal_nan=True) for k, x in trial.batch.items())
        return trial if same else None

    def worse_verdict(self, row: Row, key: Key, other: int) -> Row | None:
        """Proof, from the sweep, of a verdict above `other`."""
        levels = [n for n in (UNSTABLE, INACCURATE) if other < n <= VERDICTS.index(row.verdict)]
        point = levels and witness_of(self.lab, row)
        if point and Trial(self.lab, point.bench, point.batch).convict(key, levels[0]):
            return row
        proofs = (trial.proof(row, key, level) for level in levels for trial in self)
        return next(filter(None, proofs), None)
