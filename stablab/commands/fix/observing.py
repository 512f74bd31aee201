"""Which of the project's functions a call runs, and what they are given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from stablab.tracing.frameworks import framework_of_array
from stablab.tracing.source import is_outside, profiling

_MOST_CALLS = 16  # that are kept of one function


class Place(NamedTuple):
    """Where a function is defined. Code objects of two files can be equal, and places cannot."""

    file: str
    line: int
    name: str  # qualified

    @classmethod
    def of(cls, code: CodeType) -> "Place":
        return cls(code.co_filename, code.co_firstlineno, code.co_qualname)


@dataclass
class Observed:
    """A function that ran."""

    code: CodeType
    globals: dict[str, Any]
    calls: list[dict[str, Any]] = field(default_factory=list)  # its parameters and closure
    callers: set[Place] = field(default_factory=set)

    def is_array(self, name: str) -> bool:
        """Whether it is given an array there, or a float that changes from call to call."""
        values = [call[name] for call in self.calls if name in call]
        floats = {repr(x) for x in values if type(x) is float}
        return any(map(is_array, values)) or len(floats) > 1


def is_array(value: Any) -> bool:
    return isinstance(value, np.generic) or framework_of_array(value) is not None


def observe(run: Callable[[], object], is_project: Callable[[str], bool]) -> dict[Place, Observed]:
    """The functions that ran, in the order in which they started."""
    found: dict[Place, Observed] = {}

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or not is_project((code := frame.f_code).co_filename):
            return
        seen = found.setdefault(Place.of(code), Observed(code, frame.f_globals))
        if len(seen.calls) < _MOST_CALLS:
            seen.calls.append(dict(frame.f_locals))
        caller = frame.f_back
        while caller and not is_outside(caller.f_code.co_filename):
            if (place := Place.of(caller.f_code)) in found:
                seen.callers.add(place)
            caller = caller.f_back

    with profiling(watch):
        run()
    return found
