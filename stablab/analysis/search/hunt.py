"""A hunt from end to end: sweep, search, shrink, replay, and find the safe range."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from stablab.analysis import rows
from stablab.analysis.bench import Bench
from stablab.analysis.judge import judge
from stablab.analysis.lab import Lab, Progress
from stablab.analysis.plan import draw, plan
from stablab.analysis.search.explore import Explorer
from stablab.analysis.search.shrink import shrink
from stablab.analysis.search.space import Space
from stablab.analysis.search.trials import History, Outcome, Probe
from stablab.analysis.setup import Setup
from stablab.analysis.tally import Finding, Key, Tally, tally
from stablab.analysis.verdict import INACCURATE, UNSTABLE
from stablab.analysis.witness import Certifier
from stablab.errors import StablabError
from stablab.formats import FORMATS, Format
from stablab.result import Result, Row
from stablab.study import Study, TargetSpec
from stablab.truth.ladder import Batch

DEFAULT_BUDGET = 10.0
FIRST_SAMPLES = 1024


def over_full_range(study: Study) -> Study:
    """A user's function is hunted over every finite value, where no range is given."""
    setup = Setup(study)
    free = [k for k, spec in setup.specs.items() if not (spec.integer or setup.is_given(k))]
    full = {} if setup.op else dict.fromkeys(free, (-math.inf, math.inf))
    return replace(study, range={**full, **study.range})


def seconds(budget: float | str | None) -> float:
    try:
        number = DEFAULT_BUDGET if budget is None else float(budget)
    except (TypeError, ValueError):
        number = math.nan
    if not number > 0:
        raise StablabError(f"budget must be a positive number of seconds, not {budget!r}")
    return number


def hunt(
    target: TargetSpec,
    options: dict[str, Any],
    budget: float | str | None,
    progress: Progress | None = None,
    brief: bool = False,
) -> Result:
    allowed = seconds(budget)
    if options.get("samples") is None:
        options = {**options, "samples": FIRST_SAMPLES}
    lab = Lab(over_full_range(Study.of(target, **options)))
    end = time.monotonic() + allowed
    found = []
    for number, fmt in enumerate(lab.formats):
        if progress:
            progress(number / len(lab.formats), fmt.name)
        one = FormatHunt(lab, fmt, (end - time.monotonic()) / (len(lab.formats) - number))
        one.search()
        found += [(key[0], one.row(key, brief)) for key in one.tallies]
    found.sort(key=lambda entry: entry[0])
    return Result(
        command="hunt",
        environment=lab._environment(),
        results=[row for _, row in found],
        notes=list(lab.notes),
    )


class FormatHunt:
    def __init__(self, lab: Lab, fmt: Format, seconds: float) -> None:
        self.lab, self.fmt, self.end = lab, fmt, time.monotonic() + seconds
        self.bench = lab.bench(fmt, lab.length)
        self.space, self.history = Space(self.bench), History()
        self.tallies: dict[Key, Tally] = {}
        self.rng = np.random.default_rng([lab.setup.study.seed, list(FORMATS).index(fmt.name)])

    def in_time(self) -> bool:
        return time.monotonic() < self.end

    def examine(self, batch: Batch, bench: Bench | None = None) -> None:
        bench = bench or self.bench
        judged = judge(bench, batch)
        self.lab._take_notes(bench, batch, judged)
        for key, part in tally(bench, batch, judged, []).items():
            self.tallies.setdefault(key, Tally()).merge(part)
        if bench is self.bench:
            self.history.add(
                batch, {(j.subject, j.quantity): Outcome.of(j) for j in judged.judgements}
            )

    def search(self) -> None:
        for chunk in plan(self.bench, self.lab.long_rows):
            bench = self.lab.bench(self.fmt, chunk.length, chunk.settings)
            self.examine(draw(bench, chunk)[0], bench)
        if self.space.size:
            explorer = Explorer(self.space, self.history, self.examine, self.rng, self.in_time)
            explorer.follow_the_graph()
            explorer.follow_the_error()

    def _certifier(self, finding: Finding) -> Certifier:
        return self.lab.certifier(self.fmt, finding.length, finding.settings)

    def row(self, key: Key, brief: bool) -> Row:
        found = self.tallies[key]
        worst = found.witness
        if worst.level in (INACCURATE, UNSTABLE) and self.space.size and not brief:
            bench = self._certifier(worst).bench
            worst = shrink(Space(bench), Probe(bench, key), worst, self.in_time)
            found = replace(found, findings={0: worst})
        return rows.row(*key, found, self._certifier)
