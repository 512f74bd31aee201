"""What each input of a baseline's row passed, as the bits of `regression.py`."""

import base64
import binascii
import zlib

import numpy as np

from stablab.errors import StablabError
from stablab.evaluation.evaluator import Evaluation, Key
from stablab.evaluation.neighbours import NEARBY, fails_nearby, has_neighbours, neighbours
from stablab.evaluation.regression import NO_INF, NO_NAN, PASSES, not_finite
from stablab.formats import Array
from stablab.graph.node import LARGE
from stablab.truth.exact import INFINITE
from stablab.truth.ladder import batch_size

_WELL_WITHIN = 0.25  # of the threshold: an error must then grow eightfold to fail clearly
# Where rounding errors cause a failure, they also cancel by luck at some inputs.
_BY_ROUNDING = {"cancellation", "absorption", "accumulation", "ill-conditioned"}
_NUMBERS_AT_ONCE = 2**19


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


def passed(evaluation: Evaluation, key: Key, luck: bool) -> Array:
    """What each point passed. With `luck`, its neighbours must too, and by a wide margin."""
    if (row := evaluation.verdicts.get(key)) is None:
        return np.zeros(batch_size(evaluation.batch), int)
    c, share = row.comparison, _WELL_WITHIN if luck else 1.0
    finite = np.isfinite(c.computed)
    # A mask's -inf is a right result. One that overflowed may as well become NaN.
    is_sound = finite | (c.exact.state == INFINITE) & (c.computed == c.exact.near)
    found = NO_NAN * is_sound.all(axis=1) + NO_INF * finite.all(axis=1)
    found *= (c.judged | c.unresolved).any(axis=1)
    found += sum(bit * row.passes(level, share) for level, bit in PASSES.items())
    points = np.flatnonzero(found * (luck and has_neighbours(evaluation.evaluator.space)))
    numbers = len(points) * len(NEARBY) * sum(x[0].size for x in evaluation.batch.values())
    for block in np.array_split(points, numbers // _NUMBERS_AT_ONCE + 1):
        if len(block):
            lost = _lost(neighbours(evaluation, key, block), (0, key[1]))
            found[block] &= ~np.bitwise_or.reduce(lost.reshape(len(block), -1), axis=1)
    return found


def _lost(evaluation: Evaluation, key: Key) -> Array:
    """For each point, the bits of what it fails or only just passes."""
    if (row := evaluation.verdicts.get(key)) is None:
        return np.zeros(batch_size(evaluation.batch), int)
    nan, inf = not_finite(evaluation, key, judged_only=True)
    failed = sum(bit * row.may_fail(level, _WELL_WITHIN) for level, bit in PASSES.items())
    return NO_NAN * nan + NO_INF * inf + failed


def is_fixed(evaluation: Evaluation, key: Key, level: int) -> bool:
    """Whether every point passes the level by a wide margin, and so do its neighbours."""
    if (row := evaluation.verdicts.get(key)) is None or not row.passes(level, _WELL_WITHIN).all():
        return False
    points = np.arange(len(row.level) * (evaluation.evaluator.space.size <= LARGE))
    return not fails_nearby(evaluation, key, level, points, share=_WELL_WITHIN).any()


def as_listed(evaluation: Evaluation, key: Key, level: int) -> Array:
    """The outcomes of inputs that format 1 lists as passing `level`.

    Some element of each was judged, and others may have overflowed. So only one that has no
    judged element left is known to have lost a finite result.
    """
    if (row := evaluation.verdicts.get(key)) is None:
        return np.zeros(batch_size(evaluation.batch), int)
    bits = sum(bit for other, bit in PASSES.items() if other >= level)
    return bits + (NO_NAN + NO_INF) * ~row.comparison.judged.any(axis=1)


def between_recorded(own: Evaluation, recorded: list[tuple[Evaluation, Array]]) -> Array | None:
    """The outcome that each input's recorded neighbours share, for a function of one number."""
    spaces = [x.evaluator.space for x in (own, *(x for x, _ in recorded))]
    if any([d.shape for d in space.domains.values()] not in ([()], [(1,)]) for space in spaces):
        return None
    known = [pair for pair in recorded if pair[0].evaluator.space.settings == spaces[0].settings]
    if not known:
        return None
    x = np.concatenate([found.signed_size[found.admitted] for found, _ in known])
    before = np.concatenate([bits[found.admitted] for found, bits in known])
    padded = np.pad(before[np.argsort(x)], 1)
    below, above = (np.searchsorted(np.sort(x), own.signed_size, s) for s in ("left", "right"))
    return padded[below] & padded[above + 1] * (below == above)
