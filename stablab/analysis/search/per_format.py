"""The search for failures in one format, and everything that it has judged."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stablab.analysis.bench import Bench
from stablab.analysis.judge import judge
from stablab.analysis.lab import Lab
from stablab.analysis.plan import draw, plan
from stablab.analysis.search.explore import Explorer
from stablab.analysis.search.space import Space
from stablab.analysis.search.trials import History, Outcome
from stablab.analysis.tally import Finding, Key, Tally, tally
from stablab.analysis.verdict import INACCURATE, UNSTABLE
from stablab.analysis.witness import Certifier
from stablab.formats import FORMATS, Array, Format
from stablab.truth.ladder import Batch, size_of, subset

_MOST_VALUES = 2**16  # a range of no more values than this is tried in full
_BLOCK = 4096


class FormatSearch:
    def __init__(self, lab: Lab, fmt: Format) -> None:
        self.lab, self.fmt = lab, fmt
        self.bench = lab.bench(fmt, lab.length)
        self.space, self.history = Space(self.bench), History()
        self.tallies: dict[Key, Tally] = {}
        self.rng = np.random.default_rng([lab.setup.study.seed, list(FORMATS).index(fmt.name)])
        others = [name for name in self.bench.domains if name not in self.space.names]
        self.of_one_number = self.space.size == 1 and all(k in lab.setup.study.at for k in others)
        self.tried_every_value = False
        self.worst_elsewhere: dict[Key, int] = {}  # on long rows, or with other settings

    def certifier(self, finding: Finding) -> Certifier:
        return self.lab.certifier(self.fmt, finding.length, finding.settings)

    def examine(self, batch: Batch, bench: Bench | None = None) -> dict[Key, Outcome]:
        """Judge a batch and count it. Those of the main bench enter the history."""
        bench = bench or self.bench
        judged = judge(bench, batch)
        self.lab.take_notes(bench, batch, judged)
        if not self.tallies and size_of(batch) > 1:
            certifier = self.lab.certifier(self.fmt, bench.length, bench.settings)
            sample = slice(None, None, max(size_of(batch) * max(self.space.size, 1) // 16, 1))
            for of_gradients, truth in judged.truth.items():
                certifier.confirm(subset(batch, sample), [x[sample] for x in truth], of_gradients)
        for key, part in tally(bench, batch, judged, []).items():
            self.tallies.setdefault(key, Tally()).merge(part)
            if bench is not self.bench and part.level in (INACCURATE, UNSTABLE):
                self.worst_elsewhere[key] = max(part.level, self.worst_elsewhere.get(key, 0))
        outcomes = {(j.subject, j.quantity): Outcome.of(j) for j in judged.judgements}
        if bench is self.bench:
            self.history.add(batch, outcomes)
        return outcomes

    def include(self, batch: Batch, length: int | None, settings: Mapping[str, Any]) -> None:
        """Inputs that were judged outside this search, which the safe range must allow for."""
        bench = self.lab.bench(self.fmt, length, settings)
        if size_of(batch) and not (self.tried_every_value and bench is self.bench):
            self.examine(batch, bench)

    def examine_numbers(self, numbers: Array) -> None:
        """For a function of one number."""
        self.examine(self.space.placed(subset(self.history.batches[0], slice(1)), numbers[:, None]))

    def search(self, in_time: Callable[[], bool]) -> None:
        """A short sweep, whose first chunk runs whatever the time; then every value, or a hunt."""
        every = self._every_value()
        for chunk in plan(self.bench, self.lab.long_rows):
            if self.history.batches and not in_time():
                return
            bench = self.lab.bench(self.fmt, chunk.length, chunk.settings)
            batch, _ = draw(bench, chunk)
            if every is not None and bench is self.bench:  # so that each value counts once
                batch = subset(batch, np.unique(self.space.numbers(batch), return_index=True)[1])
            self.examine(batch, bench)
        if not (self.space.size and self.history.batches):
            return
        if every is not None:
            self._try_all(every, in_time)
            return
        explorer = Explorer(self.space, self.history, self.examine, self.rng, in_time)
        explorer.follow_the_graph()
        explorer.follow_the_error()

    def _every_value(self) -> Array | None:
        if not self.of_one_number:
            return None
        first, last = map(int, self.fmt.ordinal(self.space.ends[0]))
        if last - first >= _MOST_VALUES:
            return None
        values = self.fmt.at_ordinal(np.arange(first, last + 1))
        return np.append(values, -0.0) if first < 0 <= last else values

    def _try_all(self, values: Array, in_time: Callable[[], bool]) -> None:
        def untried() -> Array:
            tried = self.space.numbers(self.history.points()).ravel()
            return values[~np.isin(values.view(np.int64), tried.view(np.int64))]

        waiting = untried()
        blocks = -(-len(waiting) // _BLOCK)
        for block in range(blocks):  # each spans the whole range, in case time runs out
            if in_time():
                self.examine_numbers(waiting[block::blocks])
        self.tried_every_value = not len(untried())
