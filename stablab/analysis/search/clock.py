"""A search's budget. The work is counted, so that a seed fixes it; the clock only cuts it short."""

import time

from stablab.errors import StablabError
from stablab.inputs.literals import number_or_nan

DEFAULT_BUDGET = 10.0


def seconds(budget: float | str | None) -> float:
    number = DEFAULT_BUDGET if budget is None else number_or_nan(budget)
    if not number > 0:
        raise StablabError(f"budget must be a positive number of seconds, not {budget!r}")
    return number


class Clock:
    """Calling it says whether there is time left."""

    def __init__(self, allowed: float) -> None:
        self._end = time.monotonic() + allowed
        self.ran_out = False

    def __call__(self) -> bool:
        self.ran_out |= time.monotonic() >= self._end
        return not self.ran_out

    def share(self, fraction: float) -> "Clock":
        """A clock for this fraction of the time that is left."""
        return Clock((self._end - time.monotonic()) * fraction)
