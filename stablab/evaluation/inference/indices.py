"""The end of the axis that an integer argument indexes, as real calls show it.

A trace may give a value beyond that end, and a function may have no trace at all.
"""

import re
from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from stablab.evaluation.function import BoundFunction
from stablab.formats import Array
from stablab.inputs.argument import DEFAULT_LENGTH, LENGTH, Argument
from stablab.truth.ladder import Batch, subset

_INDEX_ERROR = re.compile(r"IndexError|out of (bounds|range)|smaller than num_classes")


def within_axis(
    function: BoundFunction,
    admits: Callable[[Batch], Array],
    name: str,
    argument: Argument,
    has_length: bool,
) -> Argument:
    """The argument without the large values at which the function raises an index error."""
    point = subset(function.examples, slice(1))

    def is_beyond(index: int) -> bool:
        batch = {**point, name: np.full_like(point[name], index)}
        raised = function.compute(batch, False).raised if admits(batch).all() else {}
        return any(_INDEX_ERROR.search(x.reason) for x in raised.values())

    low, high = map(int, argument.range_at(DEFAULT_LENGTH))
    first, last = max(low, 0), min(high, np.iinfo(np.int32).max)
    # If the least index raises too, the error has another cause, and may be a fault.
    if first > last or not is_beyond(last) or is_beyond(first):
        return argument
    end = bisect_left(range(last), True, first, key=is_beyond)
    if has_length and end == DEFAULT_LENGTH:
        return argument.replace(kind="label", classes=LENGTH)
    if argument.kind == "label":
        return argument.replace(classes=end)
    return argument.replace(range=(low, end - 1))
