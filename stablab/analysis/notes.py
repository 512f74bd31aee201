"""What a user should know about how their function behaved, beside its verdicts."""

from collections.abc import Iterator

from stablab.analysis.bench import Bench
from stablab.analysis.judge import Judged
from stablab.formats import format_of


def on_calls(bench: Bench, judged: Judged) -> Iterator[str]:
    fmt = bench.fmt
    for subject, computed in zip(bench.subjects, judged.computed, strict=True):
        label = subject.target.label
        returned = {y.dtype for y in computed.values if format_of(y.dtype)} - {fmt.dtype}
        if returned and len(computed.raised) < len(judged.signed_size):
            names = " and ".join(sorted(dtype.name for dtype in returned))
            yield (
                f"{label} returns {names} for {fmt.name} inputs; "
                f"it is judged as it comes, in {fmt.name} ulps"
            )
        if computed.raised:
            reason = next(iter(computed.raised.values()))
            yield (
                f"{label} raised on some inputs, which count as NaN, or are excluded where the "
                f"formula itself refuses them: {reason}"
            )
        if any(quantity.is_gradient for quantity in bench.quantities) and not computed.gradients:
            yield f"{label} has no gradient that can be measured or simulated"
