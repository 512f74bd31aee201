"""Failures as findings: one for each culprit line, the most pressing first."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from stablab.errors import ErrorKind
from stablab.formats import DEFAULT_FORMATS, FORMATS
from stablab.imports import split_target
from stablab.ops import CATALOGUE
from stablab.ops.op import Op
from stablab.plurals import counted
from stablab.report import wording
from stablab.results.result import Result, Skipped
from stablab.results.rows import REACHES, VERDICTS, Row, Verdict, is_stored


@dataclass(frozen=True)
class Finding:
    """The failing rows that blame one line. The first is the one to show."""

    rows: Sequence[Row]
    flags: Sequence[str] = ()  # that state its study's inputs again, for the commands

    @property
    def row(self) -> Row:
        return self.rows[0]

    @property
    def place(self) -> str:
        return _place(self.row)

    @property
    def name(self) -> str:
        return split_target(self.row.target)[1]

    @property
    def kind(self) -> str:
        """The fault that its picture names, and that of its witness if it is another."""
        faults = *wording.faults(self.row)[:1], *wording.witness_faults(self.row)[:1]
        return ", ".join(dict.fromkeys(faults)) or self.row.verdict

    @property
    def formats(self) -> list[str]:
        """Those in which it has its verdict at its nearest reach."""
        alike = {
            x.dtype for x in self.rows if (x.reach, x.verdict) == (self.row.reach, self.row.verdict)
        }
        return [name for name in FORMATS if name in alike]

    @property
    def symptom(self) -> str:
        """A phrase such as "gradient nan, exact 0.25, at 3× your largest x"."""
        row, witness = self.row, self.row.witness
        if witness is None:
            return "; ".join(row.where)
        quantity = f"gradient of {row.wrt}" if row.wrt else "value"
        computed = float(witness.computed[witness.index])
        true = wording.exact(witness.exact[witness.index], 4)
        outcome = f"{quantity} {computed:.4g}, {wording.truth_name(row)} {true}"
        if witness.steps and row.where:
            return row.where[0]
        if row.beside_calls:
            return f"{outcome}, {'on' if row.reach == 'typical' else 'at'} {row.beside_calls}"
        return f"{outcome}, at {_sizes(row)}"

    @property
    def command(self) -> str:
        flags = ["--dtype", self.row.dtype, *self._context]
        if self.row.witness and (steps := self.row.witness.steps):
            return shlex.join(["stablab", "sweep", self.row.target, *flags, "--steps", str(steps)])
        if self.row.certified:
            return shlex.join(["stablab", "explain", self.row.target, *flags])
        # With no trace there are no steps to explain.
        return shlex.join(["stablab", "hunt", self.row.target, *flags, "--reference", "float64"])

    @property
    def fix_command(self) -> str | None:
        """For the formats in which it fails at plausible inputs, or else at extreme ones."""
        # A fix is verified against the trace, and for one step.
        if not self.row.certified or (self.row.witness and self.row.witness.steps):
            return None
        own = [x for x in self.rows if (x.target, x.verdict) == (self.row.target, self.row.verdict)]
        near = {x.dtype for x in own if x.reach != "extreme"} or {x.dtype for x in own}
        formats = [name for name in FORMATS if name in near]
        is_default = near == {x.name for x in DEFAULT_FORMATS}
        flags = [] if is_default else ["--dtype", ",".join(formats)]
        if self.row.simulated:  # which `fix` leaves alone, unless it is asked
            flags.append("--grad")
        return shlex.join(["stablab", "fix", self.row.target, *flags, *self._context])

    @property
    def _context(self) -> list[str]:
        words = []
        with suppress(ValueError):  # a damaged result's command
            words = shlex.split(self.row.reproduce or "")
        kept = (n for n, word in enumerate(words) if word in ("--calls", "--mode"))
        return [word for n in kept for word in words[n : n + 2]] + [*self.flags]


def stated_flags(result: Result, row: Row) -> list[str]:
    """The flags that gave a study its inputs, as far as its result tells."""
    if result.command == "scan":  # which takes none
        return []
    flags = []
    for name, x in (result.arguments or {}).get(row.target, {}).items():
        if x.shape_from == "flag":
            flags += ["--shape", f"{name}={','.join(map(str, x.shape)) or 'scalar'}"]
        if x.domain_from == "flag" and x.domain != "real":
            flags += ["--domain", f"{name}={x.domain}"]
        elif x.domain_from == "flag":
            ends = (wording.values(end, "float64") for end in x.range)
            flags += ["--range", f"{name}={':'.join(ends)}"]
    for name, value in (row.witness.settings if row.witness else {}).items():
        flags += ["--set", f"{name}={value!r}"]
    return flags


def op_of(row: Row) -> Op | None:
    """The catalogue's op, if the row is of one of its implementations or built-ins."""
    return CATALOGUE.get(row.target.partition(":")[0])


def _place(row: Row) -> str:
    return f"{row.blame[0].file}:{row.blame[0].line}" if row.blame else row.target


def _sizes(row: Row) -> str:
    """The witness in a few words: its single numbers, and how large its arrays are."""
    assert row.witness is not None
    stored = [name for name, values in row.witness.inputs.items() if is_stored(values)]
    phrases = [f"the saved {', '.join(stored)}"] if stored else []
    for name, values in row.witness.inputs.items():
        try:
            x = np.array(values, complex)
        except (ValueError, OverflowError):  # it is stored, or damaged
            continue
        if not x.size:
            continue
        x = x if x.imag.any() else x.real
        if np.ptp(np.nan_to_num(x)) == 0:
            phrases.append(f"{name} = {x.flat[0]:.4g}")
        elif not all(isinstance(n, int) for n in np.array(values, object).flat):
            has_zero_row = x.ndim > 1 and not x.any(axis=-1).all()
            peak = float(np.abs(x).max())
            if has_zero_row:  # perhaps by chance, at a size that fails anyway
                phrases.append(_failing_sizes(row, name, peak) or f"a zero row of {name}")
            else:
                phrases.append(f"|{name}| ≤ {peak:.3g}")
    return ", ".join(phrases[:3]) + (", …" if len(phrases) > 3 else "")


def _failing_sizes(row: Row, name: str, peak: float) -> str | None:
    """The row's region of an argument's sizes, in words, if it holds this size and not all."""
    for region in row.regions or ():
        if region.axis in (f"largest |{name}|", "largest input") and region.edges:
            spans = ((low or 0, np.inf if high is None else high) for low, high in region.spans)
            # A witness is stored in its shortest decimals, and an edge is not.
            if any(0.99 * low <= peak <= 1.01 * high for low, high in spans):
                return region.describe()
    return None


def findings(result: Result, mildest: Verdict = "unstable") -> list[Finding]:
    return by_line(row for row in result.results if fails(row, mildest))


def fails(row: Row, mildest: Verdict = "unstable") -> bool:
    """Whether a real run of it has this verdict, or is unstable."""
    return row.verdict in ("unstable", mildest) and bool(row.witness) and not row.simulated


def line_of(row: Row) -> tuple[str, str]:
    """What the rows of one finding share. The catalogue's have one for each implementation."""
    if op_of(row) or not row.blame:
        return row.target, ""
    return _place(row), row.blame[0].source  # results may be of different versions of a file


def by_line(failing: Iterable[Row]) -> list[Finding]:
    """The findings that these rows make, which may come from several results."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in failing:
        groups.setdefault(line_of(row), []).append(row)

    def nearness(row: Row) -> tuple[int, int]:
        return REACHES.index(row.reach or "extreme"), -VERDICTS.index(row.verdict)

    def order(row: Row) -> tuple[object, ...]:
        module = split_target(row.target)[0].removesuffix(".py").replace(".", "/")
        is_elsewhere = not _place(row).partition(".py:")[0].endswith(module)
        return (
            *nearness(row),
            is_elsewhere,
            bool(row.wrt),
            -FORMATS[row.dtype].bits,
            len(row.target),
        )

    found = [Finding(sorted(rows, key=order)) for rows in groups.values()]
    return sorted(found, key=lambda x: (*nearness(x.row), -max(FORMATS[k].bits for k in x.formats)))


def tally(result: Result) -> str:
    """A sentence such as "Judged 21 functions: 12 unstable, 9 passed."."""
    worst: dict[str, Row] = {}
    for row in (x for x in result.results if not x.simulated):
        worst[row.target] = max(worst.get(row.target, row), row, key=wording.urgency)
    counts = Counter(
        "unstable only at extreme inputs"
        if (x.verdict, x.reach) == ("unstable", "extreme")
        else x.verdict
        for x in worst.values()
    )
    counts["passed"] = counts["stable"] + counts["inaccurate"]
    order = ("unstable", "unstable only at extreme inputs", "undecided", "passed")
    parts = ", ".join(f"{counts[word]} {word}" for word in order if counts[word])
    warned = f" ({counts['inaccurate']} of them inaccurate)" if counts["inaccurate"] else ""
    judged = f"Judged {counted(len(worst), 'function')}"
    return f"{judged}: {parts}{warned}." if parts else f"{judged}."


def uncertified(result: Result) -> list[str]:
    """The functions that were judged against their own runs in float64."""
    return [*dict.fromkeys(row.target for row in result.results if not row.certified)]


def general_notes(result: Result) -> list[str]:
    """The notes on a whole scan, without those on one function."""
    studies = tuple({f"{row.study}: " for row in result.results})
    return [note for note in result.notes if not note.startswith(studies)]


def skipped_by_reason(skipped: Sequence[Skipped]) -> dict[str, list[Skipped]]:
    """The skipped functions under a few short reasons, the most common first."""
    groups: dict[str, list[Skipped]] = {}
    for entry in skipped:
        groups.setdefault(_REASONS[entry.kind], []).append(entry)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


_REASONS: dict[ErrorKind, str] = {
    "private": "judged through their callers",
    "script": "in a script with no main guard",
    "timeout": "out of time (--timeout)",
    "crash": "crashed",
    "side-effect": "stopped before a write, a program or a connection",
    "import": "could not be imported",
    "unreadable": "could not be read",
    "fixed-precision": "not traced, and in a fixed precision",
    "trace": "could not be traced",
    "random": "random",
    "constructor": "need a constructor's arguments (--calls)",
    "raises": "took none of the inputs tried (--calls)",
    "no-output": "return no arrays",
    "no-input": "take no arrays",
    "model": "whole models (stablab audit)",
    "other": "for other reasons",
}
