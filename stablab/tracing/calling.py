"""Calling a user's function point by point, whatever it does in return."""

import dis
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, format_of
from stablab.graph.node import Origin
from stablab.imports import is_own
from stablab.tracing.adapter import Cause, Computed, Raised
from stablab.tracing.source import is_library, is_users

USER_EXCEPTIONS = (Exception, SystemExit)

# Libraries refuse a number or a label with these. They use them for misuse too, and say so.
_DOMAIN_ERRORS = (ArithmeticError, ValueError, RuntimeError, IndexError, AssertionError)
_MISUSE = re.compile(
    "broadcast|reshape|shapes|shape '|size of tensor|size mismatch|dimension|dtype|scalar type"
    "|unpack|ambiguous|not ?implemented|recursion|inplace operation|too many indices",
    re.IGNORECASE,
)


class AlwaysRaises(StablabError):
    """The function raised at every point of a batch."""

    kind = "raises"

    def __init__(self, raised: dict[int, Raised]) -> None:
        self.raised, self.reason = raised, raised[0].reason
        super().__init__(f"the function raised {self.reason}")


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


def classify(error: BaseException) -> Raised:
    """An exception of the function's, with its cause and the user's line."""
    steps = [*traceback.walk_tb(error.__traceback__)]
    users = [(frame, line) for frame, line in steps if is_users(frame.f_code.co_filename)]
    users = users or [(f, line) for f, line in steps if is_library(f.f_code.co_filename)]
    origin = Origin(users[-1][0].f_code.co_filename, users[-1][1]) if users else None
    called = steps[steps.index(users[-1]) + 1 :][:1] if users else []
    by_helper = any("assert" in frame.f_code.co_name for frame, _ in called)  # as torch._assert
    if by_helper or (users and _is_own_raise(error, users[0][0])):
        cause = Cause.DELIBERATE
    elif isinstance(error, _DOMAIN_ERRORS) and not _MISUSE.search(f"{type(error)} {error}"):
        cause = Cause.DOMAIN
    else:
        cause = Cause.BUG
    progress = tuple(line for _, line in users)
    is_unbound, clauses = isinstance(error, NameError | ImportError), re.split("[;\n]", str(error))
    return Raised(describe(error), cause, origin, is_unbound, progress, len(clauses))


def is_overflow(raised: Raised) -> bool:
    """Whether a library refused a number for being beyond a format's range."""
    return raised.cause is Cause.DOMAIN and "overflow" in raised.reason.rpartition(" (")[0].lower()


def _is_own_raise(error: BaseException, outermost: FrameType) -> bool:
    """Whether a `raise` or `assert` of the user's project, or of the target's package, made it."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    own, other = (str(f.f_globals.get("__name__")).partition(".")[0] for f in (outermost, frame))
    raises = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raises and (is_own(frame.f_code.co_filename) or own == other)


def numeric(leaf: Any) -> Array:
    array = np.asarray(leaf)
    if array.dtype.kind not in "biu" and not format_of(array.real.dtype):
        found = f"{array.dtype} values" if hasattr(leaf, "dtype") else type(leaf).__name__
        why = f"the function returned {found}, not an array of numbers"
        raise StablabError(why).of_kind("no-output")
    return array


def as_pairs(x: Array) -> Array:
    """A complex array as a real one with a last axis of 2. Any other is left as it is."""
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def from_pairs(x: Array) -> Array:
    """The complex array that a real one with a last axis of 2 stands for."""
    return np.ascontiguousarray(x, float).view(complex)[..., 0]


def run_each(
    call: Callable[[int], tuple[Sequence[Array], Mapping[str, Array]]], count: int
) -> Computed:
    """Collect `call(i)`, the outputs and gradients at point `i`, for a whole batch."""
    results: dict[int, list[Array]] = {}
    raised: dict[int, Raised] = {}
    names: list[str] = []
    for point in range(count):
        try:
            values, gradients = call(point)
        except (StablabError, MemoryError):
            raise
        except USER_EXCEPTIONS as error:
            raised[point] = classify(error)
        else:
            names = list(gradients)
            results[point] = [*values, *gradients.values()]
    if not results:
        raise AlwaysRaises(raised)
    layouts = {tuple(x.shape for x in arrays) for arrays in results.values()}
    if len(layouts) > 1:
        first, second = sorted(layouts)[:2]
        raise StablabError(
            f"the function's outputs change shape with its input: {list(first)}, {list(second)}"
        )
    columns = [
        _stack(column, list(results), count) for column in zip(*results.values(), strict=True)
    ]
    places = frozenset(n for n, x in enumerate(columns) if x.dtype.kind == "c")
    columns = [*map(as_pairs, columns)]
    split = len(columns) - len(names)
    gradients = dict(zip(names, columns[split:], strict=True))
    return Computed(columns[:split], gradients, raised, places)


def _stack(arrays: Sequence[Array], points: list[int], count: int) -> Array:
    dtypes = {x.dtype for x in arrays}
    is_complex = any(x.kind == "c" for x in dtypes)
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(complex if is_complex else float)
    if len(points) == count:
        return np.array(arrays, dtype)
    kind = dtype if is_complex or format_of(dtype) else np.float64
    stacked = np.full(
        (count, *arrays[0].shape), complex(np.nan, np.nan) if is_complex else np.nan, kind
    )
    stacked[points] = np.array(arrays, dtype)
    return stacked
