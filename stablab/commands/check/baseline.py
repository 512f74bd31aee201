"""The baseline file: JSON, laid out so that a change to one row is a change to its lines alone."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from stablab.errors import StablabError
from stablab.inputs.argument import MAX_ELEMENTS, Argument
from stablab.options.study import MAX_SAMPLES
from stablab.results.rows import Number, Reach, Verdict, require
from stablab.storage import read_document, write_atomically

# Raise it only for a change that older releases would misread, and keep reading the older ones.
FORMAT = 2
MOST_INPUTS = 2**20  # whose outcomes one row holds

_Seed = Annotated[int, Meta(ge=0)]
_Samples = Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
_Length = Annotated[int, Meta(ge=1, le=MAX_ELEMENTS)]


class Part(Struct, array_like=True):
    """A chunk of a sweep, with a digest that shows whether it was drawn the same again."""

    number: _Seed
    length: _Length | None
    sources: list[tuple[int, Annotated[int, Meta(ge=0, le=MOST_INPUTS)]]]
    start: int
    settings: dict[str, str]
    constants: list[float]  # of the formula, whose neighbours were drawn
    digest: str
    matrices: list[str] = []  # the arguments that were drawn as hard matrices

    @property
    def count(self) -> int:
        return sum(count for _, count in self.sources)


class Draw(Struct, omit_defaults=True):
    """All that it takes to draw one format's inputs again, whatever the code is by then."""

    seed: _Seed
    samples: _Samples
    shapes: dict[str, list[_Length] | None] = {}  # by argument, in order; null if it is free
    ranges: dict[str, tuple[Number, Number]] = {}
    assume: list[str] = []
    elementwise: bool = False
    parts: list[Part] = []
    arguments: dict[str, Argument] = {}  # as they were inferred; none if nothing was
    reach: Reach | None = None

    def __post_init__(self) -> None:
        require(sum(part.count for part in self.parts) <= MOST_INPUTS, "it has too many inputs")
        require(
            all(x.size <= MAX_ELEMENTS for x in self.arguments.values()), "a shape is too large"
        )


class Entry(Struct, omit_defaults=True):
    """One row. Its witnesses are as `records` writes them, and its outcomes as `passes` does."""

    verdict: Verdict
    certified: bool = True
    kinds: list[str] = []
    fails_if_repeated: bool = False  # the rest of the entry is about a single step
    max_ulp: Number | None = None  # only where it is over the study's limit
    relative_error: Annotated[float, Meta(ge=1e-100)] | None = None  # a bound, and at least eps/2
    undefined: Literal["deliberate", "unstated", "stated"] | None = None
    precision: str | None = None  # the format that judged it, where that is not its own
    witnesses: list[dict[str, str]] = []
    fingerprint: str | None = None
    inputs: str = ""  # a key of its study's
    outcomes: str = ""
    # Format 1 has these instead of the three above.
    stable_at: list[dict[str, str]] = []
    at_worst_inaccurate_at: list[dict[str, str]] = []


class Recorded(Struct, omit_defaults=True):
    """One study."""

    rows: dict[str, Entry]
    inputs: dict[str, Draw] = {}
    seed: _Seed | None = None  # format 1 has these two instead of `inputs`
    samples: _Samples | None = None

    def __post_init__(self) -> None:
        if self.seed is not None and self.samples is not None:
            key = f"seed {self.seed}, {self.samples} samples"
            self.inputs, self.seed, self.samples = {key: Draw(self.seed, self.samples)}, None, None
            for entry in self.rows.values():
                entry.inputs = key
        known = all(entry.inputs in self.inputs for entry in self.rows.values())
        require(known, "a row's inputs are missing")


class Update(Struct):
    """What a run has to say of one study."""

    recorded: Recorded
    dropped: list[str]  # rows that it no longer has


class Baseline(Struct):
    """The whole file."""

    baseline_format: int
    studies: dict[str, Recorded]


def read(path: Path) -> dict[str, Recorded]:
    return read_document(path, Baseline, "baseline", "baseline_format", FORMAT).studies


def update(path: Path, updates: Mapping[str, Update]) -> None:
    """Change these rows of the file as it is now, since another run may have changed others."""
    import filelock

    name = hashlib.sha256(bytes(path.resolve()))
    try:
        with filelock.FileLock(
            Path(tempfile.gettempdir(), f"stablab-{name.hexdigest()[:16]}.lock"), mode=0o666
        ):
            studies = read(path) if path.exists() else {}
            studies |= {k: _updated(studies.get(k, Recorded({})), x) for k, x in updates.items()}
            document = msgspec.to_builtins(Baseline(FORMAT, dict(sorted(studies.items()))))
            write_atomically(path, f"{_laid_out(document, '')}\n".encode(errors="backslashreplace"))
    except OSError as error:
        raise StablabError(f"cannot lock {path}: {error}") from error


def _updated(before: Recorded, change: Update) -> Recorded:
    rows = {name: entry for name, entry in before.rows.items() if name not in change.dropped}
    rows = dict(sorted({**rows, **change.recorded.rows}.items()))
    draws = {**before.inputs, **change.recorded.inputs}
    return Recorded(rows, {key: draws[key] for key in sorted({x.inputs for x in rows.values()})})


def _laid_out(value: Any, indent: str) -> str:
    """JSON text, with one line for whatever holds no table and for each way of drawing inputs."""

    def holds_table(item: Any) -> bool:
        inner = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        return any(isinstance(x, dict) or holds_table(x) for x in inner)

    if not holds_table(value) or (isinstance(value, dict) and isinstance(value.get("seed"), int)):
        return json.dumps(value, ensure_ascii=False)
    deeper = indent + "  "
    if isinstance(value, list):
        lines, brackets = [_laid_out(item, deeper) for item in value], "[]"
    else:
        lines = [f"{_laid_out(key, '')}: {_laid_out(item, deeper)}" for key, item in value.items()]
        brackets = "{}"
    return f"{brackets[0]}\n{deeper}" + f",\n{deeper}".join(lines) + f"\n{indent}{brackets[1]}"
