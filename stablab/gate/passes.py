"""What each input of a baseline's row passed, and the inputs that pass it no longer."""

import base64
import binascii
import zlib
from collections.abc import Iterator

import numpy as np

from stablab.analysis.nearby import CLEARLY, NEARBY, spread
from stablab.analysis.tally import Key
from stablab.analysis.verdict import INACCURATE, UNSTABLE
from stablab.errors import StablabError
from stablab.formats import Array
from stablab.gate.evidence import WELL_WITHIN, Trial
from stablab.result import Row
from stablab.truth.exact import INFINITE
from stablab.truth.ladder import size_of

# An input's outcome is the sum of these.
NO_NAN, NO_INF = 1, 2
PASSES = {UNSTABLE: 4, INACCURATE: 8}

# Where rounding errors cause a failure, they also cancel by luck at some inputs.
_BY_ROUNDING = {"cancellation", "absorption", "accumulation", "ill-conditioned"}
_MOST_CANDIDATES, _NEIGHBOURS_AT_ONCE = 64, 2**16


def encode(outcomes: Array) -> str:
    return base64.b64encode(zlib.compress(outcomes.astype(np.uint8).tobytes(), 9)).decode()


def decode(text: str, count: int) -> Array:
    try:
        raw = zlib.decompressobj().decompress(base64.b64decode(text), count + 1)
    except (binascii.Error, zlib.error, ValueError):
        raw = b""
    if len(raw) != count:
        raise StablabError(
            "a row's outcomes in the baseline are damaged. Restore or delete the file"
        )
    return np.frombuffer(raw, np.uint8)


def involves_luck(kinds: list[str]) -> bool:
    return not _BY_ROUNDING.isdisjoint(kinds)


def outcomes(trial: Trial, key: Key, luck: bool) -> Array:
    """For each point. With `luck`, only what it and its neighbours pass by a wide margin."""
    found = _outcomes(trial, key, WELL_WITHIN if luck else 1.0)
    if luck and trial.can_move:
        points = np.flatnonzero(found)
        numbers = len(NEARBY) * sum(x[0].size for x in trial.batch.values())
        for block in np.array_split(points, len(points) * numbers // (8 * _NEIGHBOURS_AT_ONCE) + 1):
            if len(block):
                around = trial.nearby(block)
                failed = [(bit, around.may_fail(key, n, WELL_WITHIN)) for n, bit in PASSES.items()]
                failed += _not_finite(around, key, judged_only=True)
                lost = np.sum([bit * fails for bit, fails in failed], axis=0)
                found[block] &= ~np.bitwise_or.reduce(np.reshape(lost, (len(block), -1)), axis=1)
    return found


def _outcomes(trial: Trial, key: Key, share: float) -> Array:
    if (j := trial.judgements.get(key)) is None:
        return np.zeros(size_of(trial.batch), int)
    c = j.comparison
    has_result = (c.judged | c.unresolved).any(axis=1)
    # A mask's -inf is a right result. One that overflowed may as well become NaN.
    is_sound = np.isfinite(c.computed) | (c.exact.state == INFINITE) & (c.computed == c.exact.near)
    found = has_result * (
        NO_NAN * is_sound.all(axis=1) + NO_INF * np.isfinite(c.computed).all(axis=1)
    )
    return found + sum(bit * trial.passes(key, level, share) for level, bit in PASSES.items())


def as_listed(trial: Trial, key: Key, level: int) -> Array:
    """The outcomes of inputs that format 1 lists as passing `level`.

    Some element of each was judged, and others may have overflowed. So only one that has no
    judged element left is known to have lost a finite result.
    """
    passed = sum(bit for other, bit in PASSES.items() if other >= level)
    if (j := trial.judgements.get(key)) is None:
        return np.zeros(size_of(trial.batch), int)
    return passed + (NO_NAN + NO_INF) * ~j.comparison.judged.any(axis=1)


def _not_finite(trial: Trial, key: Key, judged_only: bool = False) -> Iterator[tuple[int, Array]]:
    """The points with a NaN, then those with an inf, but for what the verdict forgives."""
    if (j := trial.judgements.get(key)) is None:
        return
    c = j.comparison
    counts = (c.judged if judged_only else np.ones_like(c.judged)) & trial.judged.admitted[:, None]
    counts[j.suspects.points] &= ~j.grades.near_overflow
    counts &= ~trial.bench.may_be_flushed(trial.batch)[:, None]
    yield NO_NAN, (np.isnan(c.computed) & counts).any(axis=1)
    yield NO_INF, (np.isinf(c.computed) & counts).any(axis=1)


def regression(
    trial: Trial, row: Row, key: Key, before: Array, levels: list[int], luck: bool
) -> tuple[str, Row] | None:
    """What an input that had the outcome `before` does now, and the row with it as its witness."""
    for bit, now in _not_finite(trial, key):
        among = now & (before & bit != 0)
        if proof := _proof(trial, row, key, UNSTABLE, among, luck, even_unjudged=True):
            raises = trial.judged.computed[key[0]].raised.keys() >= {*np.flatnonzero(among)}
            return "raises" if raises else "NaN" if bit == NO_NAN else "infinite", proof
    for level in sorted(levels, reverse=True):
        among = trial.may_fail(key, level, CLEARLY) & (before & PASSES[level] != 0)
        if proof := _proof(trial, row, key, level, among, luck):
            return proof.verdict, proof
    return None


def _proof(
    trial: Trial,
    row: Row,
    key: Key,
    level: int,
    among: Array,
    luck: bool,
    even_unjudged: bool = False,
) -> Row | None:
    """With `luck`, a failure by rounding counts only if the input's neighbours all fail too."""

    def proof_among(points: Array) -> Row | None:
        found = trial.proof(row, key, level, points) if points.any() else None
        return found or (trial.unjudged(row, key, points) if even_unjudged else None)

    proof = proof_among(among)
    if not (proof and luck and involves_luck(proof.kinds[:1]) and trial.can_move):
        return proof
    points = np.flatnonzero(among)
    points = points[spread(len(points), _MOST_CANDIDATES)]
    passing = trial.nearby(points).passes(key, level).reshape(len(points), -1)
    return proof_among(np.isin(np.arange(len(among)), points[~passing.any(axis=1)]))


def between_recorded(own: Trial, recorded: list[tuple[Trial, Array]]) -> Array | None:
    """For a function of one number: the outcome that each input's recorded neighbours share."""
    trials = [own, *(trial for trial, _ in recorded)]
    if any([d.shape for d in t.bench.domains.values()] not in ([()], [(1,)]) for t in trials):
        return None
    known = [(t, before) for t, before in recorded if t.bench.settings == own.bench.settings]
    if not known:
        return None
    x = np.concatenate([trial.judged.signed_size[trial.judged.admitted] for trial, _ in known])
    before = np.concatenate([before[trial.judged.admitted] for trial, before in known])
    padded = np.pad(before[np.argsort(x)], 1)
    below, above = (
        np.searchsorted(np.sort(x), own.judged.signed_size, s) for s in ("left", "right")
    )
    return padded[below] & padded[above + 1] * (below == above)
