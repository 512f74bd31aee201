"""Notes: what a user should know about how their function behaved, beside its verdicts."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stablab.evaluation.evaluator import Evaluation
from stablab.evaluation.grading import Verdicts
from stablab.formats import format_of
from stablab.tracing.source import at

_MOST_REASONS = 3


@dataclass(frozen=True)
class Note:
    """One remark, in the parts by which similar ones are merged."""

    text: str
    dtype: str = ""  # the format in which it holds, which ends the sentence
    reason: str = ""  # an exception's message, which may quote each input


def first_few(notes: Iterable[Note]) -> tuple[Note, ...]:
    """The distinct notes, with only a few of those that differ in nothing but their reason."""
    seen: Counter[str] = Counter()
    kept = []
    for note in dict.fromkeys(notes):
        seen[note.text] += bool(note.reason)
        if seen[note.text] <= _MOST_REASONS:
            kept.append(note)
    return tuple(kept)


def sentences(notes: Iterable[Note]) -> list[str]:
    """The notes as text. Those that differ only in their format become one."""
    formats: dict[str, list[str]] = {}
    for note in first_few(notes):
        text = f"{note.text}: {note.reason}" if note.reason else note.text
        formats.setdefault(text, []).extend(filter(None, [note.dtype]))
    return [f"{text} in {', '.join(names)}" if names else text for text, names in formats.items()]


def notes_on(evaluation: Evaluation) -> Iterator[Note]:
    evaluator, batch = evaluation.evaluator, evaluation.batch
    for name, (low, high) in evaluator.problem.study.range.items() if evaluator.problem.op else ():
        if batch[name].min() < low or batch[name].max() > high:
            yield Note(f"some of {name} is outside its range, to keep within the op's domain")
    for place in range(len(evaluator.functions)):
        yield from _on_function(evaluation, place)


def _on_function(evaluation: Evaluation, place: int) -> Iterator[Note]:
    evaluator, computed = evaluation.evaluator, evaluation.computed[place]
    fmt, function, reference = evaluator.fmt, evaluator.functions[place], evaluator.reference
    label = function.target.label
    returned = {y.dtype for y in computed.values if format_of(y.dtype)} - {fmt.dtype}
    if returned and len(computed.raised) < len(evaluation.admitted):
        names = " and ".join(sorted(dtype.name for dtype in returned))
        yield Note(f"{label} returns {names}, judged unrounded, for inputs", fmt.name)
    formula = reference.formula if function is reference.function else None
    node = formula and formula.narrowing
    if function.precision(None) != fmt and (cast := function.formula.narrowing):
        yield Note(
            f"{label} casts to float32{at(cast.origin)}, so what follows is judged by "
            "float32's ulps and thresholds, for inputs",
            fmt.name,
        )
    elif node and node.dtype not in returned and node.dtype.itemsize > 1:  # float8 is always meant
        yield Note(
            f"{label} narrows to {node.dtype.name}{at(node.origin)}. If that is meant, use "
            "--dtype to leave out inputs",
            fmt.name,
        )
    if raised := [x for point, x in computed.raised.items() if evaluation.admitted[point]]:
        yield Note(f"{label} raised on some inputs, which counts as NaN", reason=raised[0].reason)
    for row in evaluation.of(place).values() if function.target.op is None else ():
        if _has_excused_nan(evaluation, place, row):
            what = "a NaN gradient" if row.quantity.is_gradient else "NaN"
            yield Note(
                f"{label} gives {what} at some inputs, which are excluded because an exact "
                "result overflows there too,",
                fmt.name,
            )
    gradients = (row for quantity, row in evaluation.of(place).items() if quantity.is_gradient)
    if reference.is_a_search and any(row.comparison.unresolved.any() for row in gradients):
        yield Note(
            f"{label} finds its result by a search, such as a bisection, whose derivative is not "
            "its slope. To judge the gradient, give a --reference in closed form"
        )
    if evaluator.with_gradients and not computed.gradients:
        yield Note(f"{label} has no gradient that can be measured or simulated")


def _has_excused_nan(evaluation: Evaluation, place: int, row: Verdicts) -> bool:
    """Whether the row has a NaN that is neither judged nor undefined."""
    c = row.comparison
    if (c.is_gradient and evaluation.evaluator.functions[place].simulated) or c.judged.all():
        return False
    excused = np.isnan(c.computed) & ~c.judged & ~c.unresolved & evaluation.admitted[:, None]
    if c.is_gradient:  # that of a value which is NaN itself is no news
        for y in evaluation.computed[place].values:
            excused &= ~np.isnan(y.astype(float)).reshape(len(y), -1).any(axis=1, keepdims=True)
    return bool((excused if row.undefined is None else excused & (row.undefined == 0)).any())
