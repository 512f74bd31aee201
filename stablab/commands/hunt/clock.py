"""A search's budget. The work is counted, so that a seed fixes it; the clock only cuts it short."""

import time


class Clock:
    """A deadline. Calling it says whether there is time left."""

    def __init__(self, allowed: float) -> None:
        self._end = time.monotonic() + allowed
        self.ran_out = False

    def __call__(self) -> bool:
        self.ran_out |= time.monotonic() >= self._end
        return not self.ran_out

    def share(self, fraction: float) -> "Clock":
        """A clock for this fraction of the time that is left."""
        return Clock((self._end - time.monotonic()) * fraction)
