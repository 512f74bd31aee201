"""What a user should know about how their function behaved, beside its verdicts."""

from collections.abc import Iterable, Iterator

from stablab.analysis.bench import Bench
from stablab.analysis.judge import Judged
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
        if node and node.dtype not in returned:
            place = at(node.origin)
            yield (
                f"{label} narrows to {node.dtype.name}{place}. If that is meant, use --dtype to "
                f"leave out inputs in {fmt.name}"
            )
        if computed.raised:
            reason = next(iter(computed.raised.values()))
            yield (
                f"{label} raised on some inputs, which count as NaN, or are excluded where the "
                f"formula itself refuses them: {reason}"
            )
        if any(quantity.is_gradient for quantity in bench.quantities) and not computed.gradients:
            yield f"{label} has no gradient that can be measured or simulated"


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
