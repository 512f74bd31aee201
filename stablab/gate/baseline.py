"""The baseline file: JSON, laid out so that a change to one row is a change to its lines alone."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stablab.result import Number, Verdict
from stablab.storage import read_document, write_atomically
from stablab.study import MAX_SAMPLES

# Raise it only for a change that older releases would misread, and keep reading the older ones.
FORMAT = 1


class Entry(Struct, omit_defaults=True):
    """One row. Its inputs are as `records` writes them."""

    verdict: Verdict
    kinds: list[str] = []
    max_ulp: Number | None = None  # only where it is over the study's limit
    witnesses: list[dict[str, str]] = []
    stable_at: list[dict[str, str]] = []
    at_worst_inaccurate_at: list[dict[str, str]] = []


class Recorded(Struct):
    """One study."""

    seed: Annotated[int, Meta(ge=0)]
    samples: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
    rows: dict[str, Entry]


class Baseline(Struct):
    baseline_format: int
    studies: dict[str, Recorded]


def read(path: Path) -> dict[str, Recorded]:
    return read_document(path, Baseline, "baseline", "baseline_format", FORMAT).studies


def write(path: Path, studies: dict[str, Recorded]) -> None:
    document = msgspec.to_builtins(Baseline(FORMAT, dict(sorted(studies.items()))))
    write_atomically(path, f"{_laid_out(document, '')}\n".encode(errors="backslashreplace"))


def _laid_out(value: Any, indent: str) -> str:
    """Whatever holds no table goes on one line."""

    def holds_table(item: Any) -> bool:
        inner = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        return any(isinstance(x, dict) or holds_table(x) for x in inner)

    if not holds_table(value):
        return json.dumps(value, ensure_ascii=False)
    deeper = indent + "  "
    if isinstance(value, list):
        lines, brackets = [_laid_out(item, deeper) for item in value], "[]"
    else:
        lines = [f"{_laid_out(key, '')}: {_laid_out(item, deeper)}" for key, item in value.items()]
        brackets = "{}"
    return f"{brackets[0]}\n{deeper}" + f",\n{deeper}".join(lines) + f"\n{indent}{brackets[1]}"
