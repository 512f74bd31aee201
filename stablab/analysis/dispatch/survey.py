"""What some chunks of a sweep found. Surveys add up the same however the chunks are grouped."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from stablab.analysis.tally import Key, Tally

_MOST_ALIKE = 3  # notes that differ only in their reason, which may quote each input


@dataclass(frozen=True)
class Survey:
    chunks: int = 0
    tallies: dict[str, dict[Key, Tally]] = field(default_factory=dict)  # by format
    notes: tuple[str, ...] = ()

    def __add__(self, later: "Survey") -> "Survey":
        """Neither is changed, so an interruption leaves a survey that can be saved."""
        tallies = dict(self.tallies)
        for name, parts in later.tallies.items():
            tallies[name] = merged = dict(tallies.get(name, {}))
            for key, part in parts.items():
                both = Tally()
                both.merge(merged.get(key, Tally()))
                both.merge(part)
                merged[key] = both
        return Survey(self.chunks + later.chunks, tallies, _first_few([*self.notes, *later.notes]))


def _first_few(notes: Iterable[str]) -> tuple[str, ...]:
    seen: Counter[str] = Counter()
    kept = []
    for note in dict.fromkeys(notes):
        seen[subject := note.partition(": ")[0]] += 1
        if seen[subject] <= _MOST_ALIKE:
            kept.append(note)
    return tuple(kept)
