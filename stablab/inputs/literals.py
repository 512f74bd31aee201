"""Numbers and nested lists as text, in both directions."""

import ast
import itertools
import math
from typing import Any

import numpy as np

from stablab.formats import Array, Format

_NAMES = {
    "inf": math.inf,
    "infinity": math.inf,
    "nan": math.nan,
    "true": True,
    "false": False,
    "none": None,
    "null": None,
}
_MAX_REPEATED = 2 * 10**7
_SHORTEST_RUN = 6


def parse(text: str) -> Any:
    """A Python literal, in which `inf` and `nan` are numbers and `[0]*4 + [1]` is a list.

    Raises ValueError for anything else. Nothing is executed.
    """
    count = 0  # of the numbers and lists so far, with their repeats

    def read(tree: ast.expr) -> Any:
        nonlocal count
        before, count = count, count + 1
        match tree:
            case ast.Constant(value) if isinstance(value, int | float | complex | str | None):
                return value
            case ast.Name(name) if name.lower() in _NAMES:
                return _NAMES[name.lower()]
            case ast.Call(ast.Name("complex"), [left, right], []):
                parts = [read(left), read(right)]
                if all(type(x) in (int, float) for x in parts):
                    return complex(*parts)
            case ast.List(items):
                return [read(item) for item in items]
            case ast.Tuple(items):
                return tuple(read(item) for item in items)
            case ast.Dict(keys, values) if all(isinstance(x, ast.Constant) for x in keys):
                return dict(zip(map(read, filter(None, keys)), map(read, values), strict=True))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                if isinstance(number := read(operand), int | float):
                    return -number if isinstance(sign, ast.USub) else number
                if isinstance(number, complex):
                    return 0 - number if isinstance(sign, ast.USub) else number
            case ast.BinOp(left, operator, right):
                match read(left), operator, read(right):
                    case int(real) | float(real), ast.Add() | ast.Sub(), complex(real=0, imag=imag):
                        return complex(real, imag if isinstance(operator, ast.Add) else -imag)
                    case list(first), ast.Add(), list(second):
                        first += second
                        return first
                    case list(part), ast.Mult(), int(n):
                        each = count - before - 3  # less the product, its list and its factor
                        if (count := count + each * max(n - 1, 0)) > _MAX_REPEATED:
                            raise ValueError(f"it is over the limit of {_MAX_REPEATED:,} items")
                        return part * n
        raise ValueError(f"{text!r} is not a number or a list of numbers")

    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a number or a list of numbers") from error


def is_literal(value: Any) -> bool:
    """Whether `parse` reads its `repr` back."""
    if type(value) in (list, tuple):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _write_complex(z: Array, fmt: Format) -> str:
    real, imag = write(z.real, fmt), write(z.imag, fmt)
    if not np.isfinite(z):
        return f"complex({real},{imag})"
    return f"{real}{imag if imag[0] == '-' else '+' + imag}j"


def write(values: Array, fmt: Format) -> str:
    """The shortest text that `parse` reads back as these values of the format."""
    if values.ndim == 0:
        if values.dtype.kind == "c":
            return _write_complex(values, fmt)
        if values.dtype.kind == "i":
            return str(values)
        return "-0.0" if values == 0 and np.signbit(values) else fmt.shortest(float(values))
    if values.ndim == 1 and values.dtype.kind != "c":  # long rows repeat their values
        _, first, same = np.unique(
            values.astype(np.float64).view(np.int64), return_index=True, return_inverse=True
        )
        texts = [write(values[place, ...], fmt) for place in first]
        items = [texts[n] for n in same]
    else:
        items = [write(np.asarray(item), fmt) for item in values]
    runs = [(item, len(list(same))) for item, same in itertools.groupby(items)]
    if len(runs) > 3 or max((n for _, n in runs), default=0) < _SHORTEST_RUN:
        return f"[{','.join(items)}]"
    return "+".join(f"[{item}]*{n}" if n > 1 else f"[{item}]" for item, n in runs)
