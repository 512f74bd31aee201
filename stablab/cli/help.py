"""A command's help, with its flags under headings."""

from textwrap import fill
from typing import Any

from typer.core import TyperCommand

# The headings and their flags, in the order in which they are shown.
HEADINGS = {
    "What runs": "module only dtype mode set grad libraries reference framework device",
    "Inputs": "calls at range shape domain integer assume data inputs cotangent reach",
    "Sampling": "samples exhaustive vary steps seed",
    "Gate": "fail_on fail_if_worse max_ulp max_ratio baseline update_baseline",
    "Time and processes": "budget timeout jobs cluster",
    "Output": "write out save no_plot plot_format json junit markdown",
}
_INDENT = " " * 25  # of the descriptions, in every section


def _row(term: str, text: str, width: int) -> str:
    """A flag and its description. No path or name is broken at its hyphen."""
    lines = fill(
        text, width, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False
    )
    if len(start := f"  {term}  ") > len(_INDENT):
        return f"{start.rstrip()}\n{lines}\n"
    return f"{start}{lines[len(start) :]}\n"


class GroupedCommand(TyperCommand):
    """A command whose help lists its flags by subject."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[FLAGS]", *(x.metavar for x in self._arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        flags: dict[Any, Any] = {
            x.name: x for x in self.get_params(ctx) if x not in self._arguments
        }
        sections = {"Arguments": [(x.metavar, x.help) for x in self._arguments]}
        for heading, names in HEADINGS.items():
            own = [flags.pop(name) for name in names.split() if name in flags]
            sections[heading] = [x.get_help_record(ctx) for x in own]
        sections["Other"] = [x.get_help_record(ctx) for x in flags.values()]
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write("".join(_row(*row, formatter.width) for row in rows))

    @property
    def _arguments(self) -> list[Any]:
        return [x for x in self.params if x.param_type_name == "argument"]
