"""Calling a user's function point by point, whatever it does in return."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, format_of
from stablab.tracing.adapter import Computed
from stablab.tracing.source import is_users

USER_EXCEPTIONS = (Exception, SystemExit)


class AlwaysRaises(StablabError):
    """The function raised at every point of a batch."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the function raised {reason}")
        self.reason = reason


def leaves(returned: Any) -> list[Any]:
    """The arrays inside nested tuples, lists and dicts, in order."""
    if isinstance(returned, Mapping):
        returned = list(returned.values())
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in leaves(item)]
    return [returned]


def describe(error: BaseException) -> str:
    """An exception on one line, with the user's line that raised it."""
    message = " ".join(str(error).split())[:300]
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    return f"{text} ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else text


def numeric(leaf: Any) -> Array:
    array = np.asarray(leaf)
    if array.dtype.kind not in "biu" and not format_of(array.dtype):
        found = f"{array.dtype} values" if hasattr(leaf, "dtype") else type(leaf).__name__
        raise StablabError(f"the function returned {found}, not an array of real numbers")
    return array


def run_each(
    call: Callable[[int], tuple[Sequence[Array], Mapping[str, Array]]], count: int
) -> Computed:
    """Collect `call(i)`, the outputs and gradients at point `i`, for a whole batch."""
    results: dict[int, list[Array]] = {}
    raised: dict[int, str] = {}
    names: list[str] = []
    for point in range(count):
        try:
            values, gradients = call(point)
        except StablabError:
            raise
        except USER_EXCEPTIONS as error:
            raised[point] = describe(error)
        else:
            names = list(gradients)
            results[point] = [*values, *gradients.values()]
    if not results:
        raise AlwaysRaises(raised[0])
    layouts = {tuple(x.shape for x in arrays) for arrays in results.values()}
    if len(layouts) > 1:
        first, second = sorted(layouts)[:2]
        raise StablabError(
            f"the function's outputs change shape with its input: {list(first)}, {list(second)}"
        )
    columns = [
        _stack(column, list(results), count) for column in zip(*results.values(), strict=True)
    ]
    split = len(columns) - len(names)
    return Computed(columns[:split], dict(zip(names, columns[split:], strict=True)), raised)


def _stack(arrays: Sequence[Array], points: list[int], count: int) -> Array:
    dtypes = {x.dtype for x in arrays}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float64)
    if len(points) == count:
        return np.array(arrays, dtype)
    stacked = np.full((count, *arrays[0].shape), np.nan, dtype if format_of(dtype) else np.float64)
    stacked[points] = np.array(arrays, dtype)
    return stacked
