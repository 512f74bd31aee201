"""The catalogue on the terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import RenderableType

from stablab.inputs.argument import DEFAULT_LENGTH
from stablab.ops.libraries import built_ins
from stablab.ops.op import Op
from stablab.report.terminal import columns, indented
from stablab.report.text import text


def describe(op: Op) -> dict[str, Any]:
    """The op as plain data."""
    return {
        "name": op.name,
        "formula": op.formula,
        "arguments": {
            name: {
                "shape": list(a.shape_at(DEFAULT_LENGTH)),
                "range": a.range,
                "integer": a.integer,
            }
            for name, a in op.arguments.items()
        },
        "settings": op.settings,
        "implementations": {name: found.summary for name, found in op.implementations.items()},
        "libraries": built_ins(op.name),
        "sweeps": [sweep.axis for sweep in op.sweeps],
    }


def overview(ops: Iterable[Op]) -> Iterator[RenderableType]:
    table = columns(2)
    table.add_row(text(("op", "dim")), text(("implementations", "dim")))
    for op in ops:
        table.add_row(text((op.name, "bold")), text(", ".join(op.implementations)))
    yield table
    yield text(("\nstablab list OP describes one; stablab sweep OP measures it.", "dim"))


def details(op: Op) -> Iterator[RenderableType]:
    facts = describe(op)
    parameters = [*op.arguments, *(f"{name}={value!r}" for name, value in op.settings.items())]
    yield text((op.name, "bold"), f"({', '.join(parameters)})")
    yield indented(text(op.formula))
    arguments = {
        name: f"shape {','.join(map(str, a['shape'])) or 'scalar'}, "
        + "integers " * a["integer"]
        + "from {:g} to {:g}".format(*a["range"])
        for name, a in facts["arguments"].items()
    }
    sections = {"Arguments": arguments, "Implementations": facts["implementations"]}
    if facts["libraries"]:
        sections["Built-ins (--libraries)"] = facts["libraries"]
    for title, entries in sections.items():
        table = columns(2)
        for name, summary in entries.items():
            table.add_row(text(name), text(summary))
        yield text((f"\n{title}", "bold"))
        yield indented(table)
    yield text(("\nSweeps", "bold"))
    for axis in [*facts["sweeps"], "the general families of hard inputs"]:
        yield indented(text(axis))
