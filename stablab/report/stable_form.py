"""An op's stable implementation, as the fix for one of its other forms."""

import inspect
import textwrap
from dataclasses import dataclass

from stablab.ops.op import Op

STABLE = "stable"  # every op has an implementation of this name


@dataclass(frozen=True)
class StableForm:
    """An op's stable implementation, with the name, summary and source that a report shows."""

    op: Op

    @property
    def target(self) -> str:
        return f"{self.op.name}:{STABLE}"

    @property
    def summary(self) -> str:
        return self.op.implementations[STABLE].summary

    @property
    def source(self) -> str:
        """That of its function, and of those in the same file that it calls."""
        found = [inspect.unwrap(self.op.implementations[STABLE].function)]
        for function in found:
            names = inspect.getclosurevars(function).globals.values()
            helpers = [x for x in names if inspect.isfunction(x) and x not in found]
            found += [x for x in helpers if x.__module__ == function.__module__]
        return "\n".join(textwrap.dedent(inspect.getsource(x)) for x in found).rstrip()
