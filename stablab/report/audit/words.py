"""What an audit says, the same on the terminal and on the page."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from msgspec import UNSET, UnsetType

from stablab.recipes import alone
from stablab.results.audit import Audit, ModuleRow, Run
from stablab.results.rows import VERDICTS, Number

_HEADLINES = {
    "unstable": "first failure in",
    "undecided": "this device cannot run",
    "inaccurate": "no failure, but a warning in",
}
_MOST_TO_TRY = 6  # layers that are named as the first to keep wide


def reference(audit: Audit) -> str:
    kinds = ("the float32 model" if x.mode == "quantised" else "float64" for x in audit.runs)
    return f"The reference is {' or '.join(dict.fromkeys(kinds))}, which is not certified truth."


def name(row: ModuleRow) -> str:
    """The model itself has none in `named_modules()`."""
    return row.module or f"{row.type}.forward"


def _where(row: ModuleRow) -> str:
    """A module's name within a sentence, where a bare index would read as a count."""
    return f"module {row.module}" if row.module.isdigit() else name(row)


def _is_of_the_model(row: ModuleRow) -> bool:
    """Whether its finding comes from comparing the whole model with float64."""
    return bool({"amplification", "mismatch", "near-tie"} & {*row.kinds})


def number(value: Number | None) -> str:
    if value is None:
        return "-"
    size = float(value)
    if 1e3 <= size < 1e6:
        return f"{size:,.0f}"
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{size:.3g}" if 0.1 <= size < 1e3 else f"{size:.2g}")


def times(value: Number | None) -> str:
    return number(value) + "×" * (value is not None and math.isfinite(float(value)))


def share(value: float | None) -> str:
    if not value:
        return "-" if value is None else "0%"
    return "<0.1%" if value < 0.001 else f"{value:.1%}" if value < 0.1 else f"{value:.0%}"


def scale(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value < 1e5 else f"2^{math.log2(value):.0f}"


def decibels(value: Number | UnsetType | None) -> str:
    return "-" if value is None or value is UNSET else f"{float(value):.1f}"


def least_sqnr(row: ModuleRow) -> float:
    """That of its worst product, forward or backward."""
    levels = (row.product_sqnr, row.gradient_sqnr)
    return min((float(x) for x in levels if x is not None and x is not UNSET), default=math.inf)


def outliers(row: ModuleRow) -> str:
    """Such as "input channels 447, 138 (212×)"; empty if there are none."""
    if not (found := row.outliers):
        return ""
    numbers, plural = ", ".join(map(str, found.channels)), "s" * (len(found.channels) > 1)
    return f"{found.operand} channel{plural} {numbers} ({times(found.ratio)})"


def folded(modules: Sequence[str]) -> list[str]:
    """Names that differ in one index, as one: h.{0,1,2}.mlp."""
    groups: dict[tuple[str, str], list[str]] = {}
    for module in modules:
        found = re.fullmatch(r"(.*?\.)(\d+)(\..*|)", module)
        head, index, tail = found.groups() if found else (module or "the model", "", "")
        groups.setdefault((head, tail), []).append(index)
    return [
        f"{head}{{{','.join(indices)}}}{tail}" if len(indices) > 1 else f"{head}{indices[0]}{tail}"
        for (head, tail), indices in groups.items()
    ]


def headroom(row: ModuleRow) -> float:
    return math.inf if row.headroom is None else float(row.headroom)


def error_share(row: ModuleRow) -> str:
    return share(None if row.error_share is UNSET else row.error_share)


def ending(run: Run, gradients: bool = True) -> str:
    """How the model's own outputs fare, or else its gradients."""
    if run.output_error is None:
        return "raises"
    if run.output_error == "inf":
        reshaped = any({"mismatch", "near-tie"} & {*row.kinds} for row in run.results)
        finite = not any(row.nonfinite for row in run.results)
        return "other shape" if reshaped and finite else "NaN or inf"
    return number(run.output_error) if run.gradients_finite or not gradients else "NaN gradient"


@dataclass(frozen=True)
class Answer:
    """One format."""

    dtype: str
    runs: list[Run]
    rows: list[ModuleRow]
    command: str | None

    @property
    def is_quantised(self) -> bool:
        return self.runs[0].mode == "quantised"

    @property
    def recipe(self) -> str:
        run = self.runs[0]
        return (
            "The verdict rests on forward and backward: the signal-to-noise ratio, in dB, of the "
            f"layer's worst matrix product. Normal data gives {run.expected_sqnr}, and a layer "
            f"passes within 6 of that. Operands are in {run.recipe}; sums are in float32."
        )

    @property
    def has_shares(self) -> bool:
        return any(row.error_share for row in self.rows)

    @property
    def order(self) -> str:
        """That of a storage format's rows."""
        by = "estimated share of the squared output error" if self.has_shares else "noise"
        return f"Sorted by {'verdict, then by ' * bool(self.chief)}{by}."

    @property
    def kept(self) -> str | None:
        """What the user has kept out of the format."""
        if not (names := self.runs[0].kept):
            return None
        if not self.is_quantised:
            return f"Kept in float32, with any submodules: {', '.join(folded(names))}."
        count = f"{len(names)} layer{'s' * (len(names) > 1)}"
        exact = [alone(name, (row.module for row in self.rows)) for name in names]
        return f"{count} kept wide, and not judged: {', '.join(folded(exact))}."

    @property
    def explanation(self) -> str:
        """What is wrong with its chief row."""
        row = self.chief
        assert row is not None
        words = f"{row.type}: {row.explanation}"
        if found := row.outliers:
            channel = f"{found.operand} channel {found.channels[0]}"
            words += f". Its {channel} is {times(found.ratio)} as large as the median one"
        for other in self.rows:
            if other is not row and (other.error_share or 0) > 0.5:
                words += f". But {error_share(other)} of the error comes from {name(other)}"
        return words

    @property
    def chief(self) -> ModuleRow | None:
        """The first failure; or else the first overflow, what moves the outputs, or a warning."""

        def rank(row: ModuleRow) -> tuple[int, bool, bool]:
            if row.verdict == "unstable":
                return -VERDICTS.index(row.verdict), False, False
            return -VERDICTS.index(row.verdict), not row.nonfinite, not _is_of_the_model(row)

        return min((row for row in self.rows if row.verdict != "stable"), key=rank, default=None)

    @property
    def headline(self) -> str:
        if (row := self.chief) is None:
            if self.is_quantised and self.rows:
                return f"no layer fails, and the output error is {ending(self.runs[0], False)}"
            return "no failure"
        if self.is_quantised:
            what = "failure" if row.verdict == "unstable" else "warning"
            return f"the worst {what} is in {_where(row)}"
        modes = [
            run.mode
            for run in self.runs
            if any((r.module, r.verdict) == (row.module, row.verdict) for r in run.results)
        ]
        return f"{_HEADLINES[row.verdict]} {_where(row)} ({' and '.join(modes)})"

    @property
    def advice(self) -> list[tuple[str, str | None]]:
        """Sentences, each with the code that follows its advice."""
        said: dict[tuple[tuple[str, ...], tuple[str, ...], bool], list[Run]] = {}
        for run in self.runs:
            if advice := run.advice:
                said.setdefault(
                    (tuple(advice.keep), tuple(advice.wide), advice.verified), []
                ).append(run)
        return [_advice(runs) for runs in said.values()] or self._next_step()

    def _next_step(self) -> list[tuple[str, str | None]]:
        """Where every layer passes: the few that cause most of the output error."""
        run = self.runs[0]
        if not self.is_quantised or len(self.rows) < 2 or not run.output_error:
            return []
        lead, shares = "If that is too much, keep", [row.error_share for row in self.rows]
        if not all(isinstance(x, float) for x in shares):
            how = "with stablab.keep_in_float32 in the factory, and audit again"
            why = "A layer's share of the error is unknown where it has no gradient"
            return [(f"{lead} layers wide {how}. {why}.", None)]
        totals = list(accumulate(x or 0.0 for x in shares))[:_MOST_TO_TRY]
        count = min(1 + sum(x < 0.5 for x in totals), len(totals), len(shares) - 1)
        layers = [*run.kept, *(row.module for row in self.rows)]
        keep = [alone(row.module, layers) for row in self.rows[:count]]
        left = float(run.output_error) * math.sqrt(sum(x or 0 for x in shares[count:]))
        first = f"the table's top {count} layers" if count > 1 else "the table's top layer"
        lead += f" {first} wide, for an estimated {number(left)}. To check, add"
        if run.kept:  # a second call would replace the first
            return [(f"{lead} this to your keep list, and audit again:", repr(keep))]
        code = f"stablab.keep_in_float32(model, {keep!r}, {self.dtype!r})"
        return [(f"{lead} this to the factory, and audit again:", code)]

    @property
    def loss_scale(self) -> str | None:
        run = max(self.runs, key=lambda run: run.loss_scale or 0)
        if (run.loss_scale or 0) <= 1:
            return None
        return (
            f"{share(run.gradient_underflow)} of gradients round to zero; "
            f"with a loss scale of {scale(run.loss_scale)}, {share(run.scaled_underflow)} would."
        )


def _grouped(names: list[str], groups: Mapping[str, list[str]]) -> list[str]:
    """The names, with a pattern in place of each group that is wholly among them."""
    whole = {x: pattern for pattern, own in groups.items() if {*own} <= {*names} for x in own}
    return list(dict.fromkeys(whole.get(name, name) for name in names))


def _advice(runs: Sequence[Run]) -> tuple[str, str | None]:
    advice, modes = runs[0].advice, " and ".join(run.mode for run in runs)
    assert advice is not None
    is_quantised = runs[0].mode == "quantised"
    if advice.keep == [""] and is_quantised:
        return (
            "The model's own forward has that product. Move it into a submodule to keep it.",
            None,
        )
    if advice.keep == [""]:
        if not advice.verified:
            return f"It goes wrong in float32 too ({modes}). Change the code.", None
        rows = [row for row in runs[0].results if row.verdict == "unstable"]
        if rows and all(row.module and _is_of_the_model(row) for row in rows):
            return (
                f"Keeping submodules in float32 is not enough ({modes}): the values that reach "
                f"{_where(rows[0])} are already rounded too far, as the model's inputs or in "
                "its own forward. Keep them in float32, or centre them first.",
                None,
            )
        return (
            f"Keeping submodules in float32 is not enough ({modes}): the model's own forward "
            "needs it. Widen the operands of the step that fails with .float(), or move that "
            "step into a submodule. Then audit again.",
            None,
        )
    keep, wide = (_grouped(names, advice.groups) for names in (advice.keep, advice.wide))
    kept = ", ".join(folded(keep))
    if kept[:1].isdigit():  # a Sequential's, which would read as a count
        kept = f"module{'s' * (len(advice.keep) > 1)} {kept}"
    if not advice.verified:
        failing = ", ".join(folded(advice.still_failing)) or "the model"
        return (
            f"Keeping {kept} in float32 does not help ({modes}): "
            f"run that way, {failing} still goes wrong. Change the code.",
            None,
        )
    error = max(float(run.advice.output_error or 0) for run in runs if run.advice)
    also = f", wide={wide!r}" if wide else ""
    autocast = ", autocast=True" * (runs[0].mode == "autocast")
    lead = "Keep wide" if is_quantised else f"Keep in float32 ({modes})"
    outcome = "every other layer passes" if is_quantised else "nothing fails or overflows"
    return (
        f"{lead}: {kept}. Verified: run that way, {outcome}, and the output error is "
        f"{number(error)}.",
        f"stablab.keep_in_float32(model, {keep!r}, {runs[0].dtype!r}{also}{autocast})",
    )


def answers(audit: Audit) -> list[Answer]:
    return [
        Answer(
            dtype,
            [run for run in audit.runs if run.dtype == dtype],
            [row for row in audit.results if row.dtype == dtype],
            next((s.reproduce for s in audit.suspects if s.dtype == dtype), None),
        )
        for dtype in dict.fromkeys(run.dtype for run in audit.runs)
    ]
