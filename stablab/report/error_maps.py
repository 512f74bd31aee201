"""A picture of where in each array the error lies, on which a bad tile or edge stands out."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogLocator

from stablab.evaluation.accuracy import norms
from stablab.evaluation.patches import Patch, find_patch, mapped_axes
from stablab.formats import FORMATS, Array
from stablab.imports import split_target
from stablab.report import gate, titles, wording
from stablab.report.accuracy import figure as two_digits
from stablab.report.accuracy import ratio
from stablab.report.canvas import Picture
from stablab.results.gate import CheckResult
from stablab.results.result import ErrorMap, Result
from stablab.results.rows import Row

_PANEL, _LEFT, _ABOVE, _BELOW, _BAR = (2.7, 2.6), 0.75, 0.42, 0.5, 1.2  # inches
_MOST_ACROSS, _MOST_DOWN = 5, 6
_LEAST_SPAN = 10  # from the palest colour to the darkest, so that mere noise looks even
_DETAIL = "The maps show where in each array the error lies, on typical inputs."
_PATCH_STANDS_OUT, _CELL_STANDS_OUT = 3, 8  # times the usual error
_CHIEF_SHARE = 0.25
_MUCH_WORSE = 2  # times the first target's error


def figure(result: Result, maps: Sequence[ErrorMap]) -> Picture:
    """Some maps of one format."""
    rows = [result.results[x.row] for x in maps]
    names = _names(row.target for row in rows)
    labels = [wording.quantity(row, result.results) for row in rows]
    across, down = [*dict.fromkeys(labels)][:_MOST_ACROSS], [*names][:_MOST_DOWN]
    width = max(_PANEL[0] * len(across) + _BAR, 5.83)
    title, detail = _heading(result, maps, names)
    picture = Picture(
        width, title + wording.certification(rows), detail, 13 if len(across) > 1 else 10.5
    )
    picture.has_gradients = True
    errors = np.concatenate([np.array(x.errors, float).ravel() for x in maps])
    errors = errors[errors > 0] if (errors > 0).any() else np.ones(1)
    low = max(np.quantile(errors, 0.02), errors.max() / 1e6)
    high = max(errors.max(), low * _LEAST_SPAN)
    scale, cell = LogNorm(low, high, clip=True), (width - _BAR) / len(across)
    for found, row, label in zip(maps, rows, labels, strict=True):
        if row.target in down and label in across:
            left, top = cell * across.index(label) + _LEFT, _PANEL[1] * down.index(row.target)
            ax = picture.panel(left, top + _ABOVE, cell - _LEFT, _PANEL[1] - _ABOVE - _BELOW)
            image = _panel(ax, found, scale)
            error = two_digits(row.relative_error or None)
            title = f"{_cut(names[row.target], 32)}\n{_cut(label, 20)}: error {error}"
            ax.set_title(wording.printable(title), size=9)
    ax = picture.panel(width - _BAR + 0.25, _ABOVE, 0.14, _PANEL[1] * len(down) - _ABOVE - _BELOW)
    ax.set_axis_on()
    picture.colorbar(image, ax).set_label("RMS error / RMS value; red: NaN, inf", size=8)
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter("")
    picture.depth += _PANEL[1] * len(down)
    return picture.finish()


def is_enough(result: Result, dtype: str) -> bool:
    """Whether a format's map says all, so that a plot against the inputs would only mislead.

    A large array always has an element near zero, and so an error of many ulps.
    """
    rows = [row for row in result.results if row.dtype == dtype]
    is_mapped = any(result.results[x.row].dtype == dtype for x in result.curves.maps)
    if not (is_mapped and (chief := titles.chief(rows)).is_large):
        return False
    shown = (
        [x.row for x in gate.failures(result, rows) if x.row.witness] if result.gate else [chief]
    )
    return all(row.reach in (None, "typical") for row in shown)


def _heading(result: Result, maps: Sequence[ErrorMap], names: Mapping[str, str]) -> tuple[str, str]:
    """The title and the sentence below it. What fails a gate comes before all else."""

    def about(row: Row, words: str) -> str:
        whose = f"{titles.quantity(row, result.results)} of {names[row.target]}"
        return f"In {row.dtype}, the {whose} {words}"

    rows = [result.results[x.row] for x in maps]
    failures = gate.failures(result, rows)
    findings = [found for x in maps if (found := _stands_out(result, x))]
    if failures:
        findings = [x for x in findings if any(map(x.explains, failures))]
    chief = max(findings, key=lambda x: x.rank, default=None)
    if failures:
        failure = gate.failures(result, [chief.row])[0] if chief else failures[0]
        title = about(failure.row, chief.words if chief else "fails the gate")
        return title, f"The gate fails: {failure.reason}. {_DETAIL}"
    worst = two_digits(max(float(row.relative_error or 0) for row in rows))
    overall = f"the worst array's error is {worst}"
    if result.gate and result.gate.status == "passed":  # a causal mask alone makes a map uneven
        aside = f"{about(chief.row, chief.words)}. " if chief and chief.rank[0] else ""
        return f"In {rows[0].dtype}, the gate passes: {overall}", aside + _DETAIL
    if chief:
        return about(chief.row, chief.words), _DETAIL
    if (row := titles.chief(rows)).reach == "typical" and not result.gate:
        return about(row, f"is {row.verdict}, in no one part of its array"), _DETAIL
    row = max(rows, key=lambda x: ratio(x, result.results) or 0)
    if (times := ratio(row, result.results) or 0) >= _MUCH_WORSE:
        return about(row, f"has {wording.ulps(times)}× the first target's error all over"), _DETAIL
    return f"In {row.dtype}, no part of an array stands out: {overall}", _DETAIL


class _Finding(NamedTuple):
    row: Row
    words: str
    rank: tuple[bool, bool, float]  # whether the first target lacks it, and is a value's; its size
    share: float  # of the array's squared errors

    def explains(self, failure: CheckResult) -> bool:
        is_chief = self.share >= _CHIEF_SHARE or " at index " in failure.reason
        return is_chief and failure.row.key == self.row.key


def _stands_out(result: Result, found: ErrorMap) -> _Finding | None:
    """Where a map's errors are far above its usual ones, and if possible the first target's too."""
    row, errors = result.results[found.row], _errors(found)
    if np.isinf(errors).any():
        where = _around(np.isinf(errors)).indices((*found.shape,), found.cell)
        words = f"is NaN or inf {f'at {where}' if where else 'all over'}"
        return _Finding(row, words, (True, not row.wrt, np.inf), 1)
    low = np.quantile(errors[errors > 0], 0.25) if errors.any() else 0  # half of it may be bad
    usual = max(float(low), FORMATS[row.dtype].eps / 8)
    counts = math.prod(found.shape) / errors.size
    for is_own, expected in ((True, np.maximum(_of_first(result, found), usual)), (False, usual)):
        limits = _PATCH_STANDS_OUT * expected
        if patch := find_patch(errors, limits, counts):
            rest = errors.copy()
            patch.of(rest)[:] = 0
            more = ", and elsewhere" * bool(find_patch(rest, limits, counts))
            own = patch.of(errors)
        elif (cells := errors >= _CELL_STANDS_OUT * np.maximum(expected, np.median(errors))).any():
            patch, own, rest, more = _around(cells), errors[cells], errors * ~cells, ""
        else:
            continue
        is_solid = 2 * own.size > patch.of(errors).size
        where = patch.indices((*found.shape,), found.cell) if is_solid else ""
        size = float(norms(own.reshape(1, -1))[0]) / math.sqrt(own.size)
        others = max(float(np.median(rest[rest > 0])) if rest.any() else 0, usual)
        words = (
            f"has {wording.ulps(size / others)}× its usual error "
            f"{f'at {where}{more}' if where else 'in scattered places'} "
            f"({two_digits(size)} against {two_digits(others)})"
        )
        share = own.size * (size / float(norms(errors.reshape(1, -1))[0])) ** 2
        return _Finding(row, words, (is_own, not row.wrt, size / others), share)
    return None


def _errors(found: ErrorMap) -> Array:
    errors = np.array(found.errors, float)
    return np.where(np.isnan(errors), np.inf, errors)


def _of_first(result: Result, found: ErrorMap) -> Array:
    """The errors of the first map of the same array, which may be this one."""

    def array(x: ErrorMap) -> tuple[object, ...]:
        row = result.results[x.row]
        return row.study, row.dtype, row.output, row.wrt, len(x.errors), len(x.errors[0])

    return _errors(next(x for x in result.curves.maps if array(x) == array(found)))


def _around(cells: Array) -> Patch:
    return Patch(*(slice(int(x.min()), int(x.max()) + 1) for x in np.nonzero(cells)))


def _names(targets: Iterable[str]) -> dict[str, str]:
    """Each target's function; with its file or module too where two have one name."""
    own = {target: split_target(target)[1] or target for target in targets}
    namesakes = Counter(own.values())
    return {target: name if namesakes[name] == 1 else target for target, name in own.items()}


def _cut(words: str, room: int) -> str:
    """Both ends, since names may differ at either."""
    half = (room - 1) // 2
    return words if len(words) <= room else f"{words[:half]}…{words[half + 1 - room :]}"


def _panel(ax: Axes, found: ErrorMap, scale: LogNorm) -> matplotlib.image.AxesImage:
    errors = np.maximum(np.array(found.errors, float), scale.vmin or 0)
    axes = mapped_axes(found.shape)
    height, width = (1, 1, *(found.shape[n] for n in axes))[-2:]
    ax.set_axis_on()
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["bottom", "left"]].set_position(("outward", 3))  # or they would hide a bad edge
    image = ax.imshow(
        errors,
        matplotlib.colormaps["Blues"].with_extremes(bad="#D50000"),
        scale,
        aspect="auto",
        interpolation="nearest",
        extent=(0, errors.shape[1] * found.cell[1], errors.shape[0] * found.cell[0], 0),
    )
    ax.set(xlim=(0, width), ylim=(height, 0), xlabel=f"index on axis {axes[-1]}")
    ax.set(ylabel=f"index on axis {axes[-2]}") if len(axes) > 1 else ax.set_yticks([])
    for axis, length in ((ax.xaxis, width), (ax.yaxis, height))[: len(axes)]:
        axis.set_ticks(np.unique(np.linspace(0, length, 3 if length > 9999 else 5).astype(int)))
    return image
