"""What some chunks of a sweep found. Totals add up the same however the chunks are grouped."""

from dataclasses import dataclass, field

from stablab.commands.sweep.points import KeptPoints
from stablab.evaluation.evaluator import Key
from stablab.evaluation.notes import Note, first_few
from stablab.evaluation.stats import Stats, merge_into


@dataclass(frozen=True)
class Totals:
    """The statistics and notes of a number of chunks."""

    chunks: int = 0
    stats: dict[str, dict[Key, Stats]] = field(default_factory=dict)  # by format
    notes: tuple[Note, ...] = ()
    points: tuple[KeptPoints, ...] = ()

    def __add__(self, later: "Totals") -> "Totals":
        """The sum, as a new value, so that an interruption leaves totals that can be saved."""
        stats = dict(self.stats)
        for name, part in later.stats.items():
            stats[name] = {}
            merge_into(stats[name], self.stats.get(name, {}))
            merge_into(stats[name], part)
        notes = first_few([*self.notes, *later.notes])
        return Totals(self.chunks + later.chunks, stats, notes, self.points + later.points)
