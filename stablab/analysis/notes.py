"""What a user should know about how their function behaved, beside its verdicts."""

from collections.abc import Iterable, Iterator

import numpy as np

from stablab.analysis.bench import Bench
from stablab.analysis.judge import Judged, Judgement
from stablab.analysis.subject import Subject
from stablab.formats import FORMATS, format_of
from stablab.tracing.source import at
from stablab.truth.ladder import Batch


def on_inputs(bench: Bench, batch: Batch) -> Iterator[str]:
    if bench.setup.op is not None:
        for name, (low, high) in bench.setup.study.range.items():
            if batch[name].min() < low or batch[name].max() > high:
                yield f"some of {name} is outside its range, to keep within the op's domain"


def on_calls(bench: Bench, judged: Judged) -> Iterator[str]:
    fmt = bench.fmt
    for subject, computed in zip(bench.subjects, judged.computed, strict=True):
        label = subject.target.label
        returned = {y.dtype for y in computed.values if format_of(y.dtype)} - {fmt.dtype}
        if returned and len(computed.raised) < len(judged.signed_size):
            names = " and ".join(sorted(dtype.name for dtype in returned))
            yield f"{label} returns {names}, judged unrounded, for inputs in {fmt.name}"
        node = bench.formula.narrowing if subject is bench.reference else None
        if subject.precision(None) != fmt and (cast := subject.formula.narrowing):
            yield (
                f"{label} casts to float32{at(cast.origin)}, so what follows is judged by "
                f"float32's ulps and thresholds, for inputs in {fmt.name}"
            )
        elif node and node.dtype not in returned:
            yield (
                f"{label} narrows to {node.dtype.name}{at(node.origin)}. If that is meant, use "
                f"--dtype to leave out inputs in {fmt.name}"
            )
        if raised := [x for point, x in computed.raised.items() if judged.admitted[point]]:
            yield f"{label} raised on some inputs, which counts as NaN: {raised[0].reason}"
        own = (j for j in judged.judgements if bench.subjects[j.subject] is subject)
        for j in own if subject.target.op is None else ():
            if _has_excused_nan(j, judged, subject):
                what = "a NaN gradient" if j.quantity.is_gradient else "NaN"
                yield (
                    f"{label} gives {what} at some inputs, which are excluded because an exact "
                    f"result overflows there too, in {fmt.name}"
                )
        if any(quantity.is_gradient for quantity in bench.quantities) and not computed.gradients:
            yield f"{label} has no gradient that can be measured or simulated"


def _has_excused_nan(j: Judgement, judged: Judged, subject: Subject) -> bool:
    """A NaN that is neither judged nor undefined."""
    c = j.comparison
    if (c.is_gradient and subject.simulated) or c.judged.all():
        return False
    excused = np.isnan(c.computed) & ~c.judged & ~c.unresolved & judged.admitted[:, None]
    if c.is_gradient:  # that of a value which is NaN itself is no news
        for y in judged.computed[j.subject].values:
            excused &= ~np.isnan(y.astype(float)).reshape(len(y), -1).any(axis=1, keepdims=True)
    return bool((excused if j.undefined is None else excused & (j.undefined == 0)).any())


def joined(notes: Iterable[str]) -> list[str]:
    """Those that differ only in the format that ends them become one."""
    endings: dict[str, list[str]] = {}
    for note in notes:
        start, _, end = note.rpartition(" in ")
        if end in FORMATS:
            endings.setdefault(f"{start} in ", []).append(end)
        else:
            endings.setdefault(note, [])
    return [start + ", ".join(names) for start, names in endings.items()]
