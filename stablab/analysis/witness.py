"""A finding as a witness: confirmed by mpmath, replayed, and with the command that repeats it."""

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from stablab.analysis.bench import Bench, Quantity
from stablab.analysis.formula import cotangents_of
from stablab.analysis.subject import Subject
from stablab.analysis.tally import Finding
from stablab.analysis.verdict import in_ulps_of
from stablab.formats import Array
from stablab.inputs import literals
from stablab.result import Witness, plain
from stablab.tracing.frameworks import candidates
from stablab.truth.exact import KNOWN, Exact
from stablab.truth.ladder import TOLERANCE, Batch, Goal


class Certifier:
    """The truth by mpmath alone, worked out once for each input."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self._known: dict[tuple[bytes, bool], list[Exact]] = {}

    def __call__(self, point: Batch, of_gradients: bool) -> list[Exact]:
        names = point if of_gradients else self.bench.domains
        key = b"".join(point[name].tobytes() for name in names), of_gradients
        if key not in self._known:
            self._known[key] = self.bench.truth(of_gradients)(
                point, Goal(self.bench.fmt, certify=True)
            )
        return self._known[key]

    def confirm(self, points: Batch, found: Sequence[Exact], of_gradients: bool) -> None:
        """Raises if the fast rungs' truth is not mpmath's, which would be a fault of ours."""
        fmt = self.bench.fmt
        goal = Goal(fmt, certify=True, max_bits=2560)
        for fast, certain in zip(found, self.bench.truth(of_gradients)(points, goal), strict=True):
            comparable = (fast.state == KNOWN) & (certain.state == KNOWN)
            for band in (fast, certain):  # limits at a kink come from nudges, and are less sharp
                comparable &= band.upper is None or band.upper.near == band.near
            with np.errstate(all="ignore"):
                gap = certain.error(fast.near, fmt) + fast.offset * (
                    fmt.ulp(fast.near) / fmt.ulp(certain.near)
                )
            if (np.abs(gap[comparable]) > 4 * TOLERANCE).any():
                raise RuntimeError(f"two rungs of the truth disagree on {dict(points)}")


def witness(
    bench: Bench, subject: Subject, quantity: Quantity, finding: Finding, exact: Exact
) -> tuple[Witness, str]:
    """`exact` is the certified truth nearest to what was computed."""
    point, copies = finding.point, 1
    if bench.length is None and bench.admits(point)[0]:
        point = subject.replaying(point, quantity.place, quantity.wrt, finding.computed) or point
        copies = next(iter(point.values())).size
    fmt = subject.precision(quantity.output)
    arguments = {name: point[name][0, ...] for name in bench.domains}
    weights = (
        [x[0, ...] for x in cotangents_of(point, len(bench.shapes))] if quantity.is_gradient else []
    )
    if all((x == 1).all() for x in weights):
        weights = []
    ulps = np.where(
        np.isfinite(finding.computed),
        np.abs(in_ulps_of(fmt, exact, bench.fmt).error(finding.computed, fmt)),
        np.inf,
    )
    found = Witness(
        inputs=plain(arguments),
        settings=plain(dict(finding.settings)),
        cotangent=plain(weights[0] if len(weights) == 1 else weights or None),
        index=finding.element,
        computed=plain(finding.computed) * copies,
        exact=exact.texts() * copies,
        ulp=[
            plain(round_ulps(u)) if ok else None for u, ok in zip(ulps, finding.judged, strict=True)
        ]
        * copies,
    )
    return found, _command(bench, subject, arguments, weights, finding.settings)


def round_ulps(ulps: float) -> float:
    """To the hundredth of an ulp that is known, and to six digits."""
    return float(f"{ulps:.6g}") if not ulps < 1e4 else round(float(ulps), 2)


def _command(
    bench: Bench, subject: Subject, arguments: dict[str, Array], weights: list[Array], settings: Any
) -> str:
    setup, target, fmt = bench.setup, subject.target, bench.fmt
    words = ["stablab", "eval", target.label, "--dtype", fmt.name]
    for name, values in arguments.items():
        words += ["--at", f"{name}={literals.write(values, fmt)}"]
        if setup.specs[name].integer and not setup.op:
            words += ["--integer", name]
    for name, value in settings.items():
        words += ["--set", f"{name}={value!r}"]
    if setup.reference is not target and (target.op is None or target.op is not setup.op):
        words += ["--reference", setup.reference.label]
    if target.framework is None and (
        setup.study.framework or subject.adapter.name != candidates(target.function)[0]
    ):
        words += ["--framework", subject.adapter.name]
    if setup.study.device != "cpu":
        words += ["--device", setup.study.device]
    if weights:
        texts = ",".join(literals.write(x, fmt) for x in weights)
        words += ["--cotangent", texts if len(weights) == 1 else f"[{texts}]"]
    return shlex.join(words)
