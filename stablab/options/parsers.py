"""Parsers of options. Each takes the option's name and a Python value or a flag's text.

Whatever needs NumPy is imported on use, so that `--help` does not load it.
"""

import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from stablab.errors import StablabError, unknown

LENGTH = "length"  # for `vary`: the length of the rows
PlotFormat: TypeAlias = Literal["png", "svg"]
PLOT_FORMATS: tuple[PlotFormat, ...] = get_args(PlotFormat)  # the first is the default
_LONGEST_WAIT = 1e6  # seconds; the system's timers take no more


class Arrays(dict[str, Any]):
    """Arrays by argument, with `notes` on what their files held besides."""

    notes: tuple[str, ...] = ()
    booleans: tuple[str, ...] = ()  # the arguments whose zeros and ones were given as booleans


def text(key: str, value: Any) -> str:
    return str(value)


def path(key: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise StablabError(f"{key} must name a file or a folder, not {str(value)!r}")
    return Path(value)


def switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise StablabError(f"{key} must be true or false, not {value!r}")
    return value


def callback(key: str, value: Any) -> Any:
    if not callable(value):
        raise StablabError(f"{key} must be a function, not {value!r}")
    return value


def target(key: str, value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise StablabError(f"{key} must be a function or a name such as 'losses.py:focal'")
    return value


def reference(key: str, value: Any) -> Any:
    """A target, or the name of float64."""
    from stablab.formats import FORMATS

    names = {name: x.name for x in FORMATS.values() for name in (x.name, *x.aliases)}
    name = names.get(value.lower()) if isinstance(value, str) else None
    if name not in (None, "float64"):
        raise StablabError(f"{key} may be float64, an op or a function, but not {name}")
    return name or target(key, value)


def whole(least: int) -> Callable[[str, Any], int]:
    """A parser of whole numbers from `least` up."""

    def parse(key: str, value: Any) -> int:
        number = _setting(key, value)
        is_number = hasattr(number, "__index__") or isinstance(number, float)
        if not (is_number and _float(number) >= least and number < 2**63 and number == int(number)):
            raise StablabError(f"{key} must be a whole number from {least} up, not {value!r}")
        return int(number)

    return parse


def seconds(key: str, value: Any) -> float:
    if not _float(value) > 0:
        raise StablabError(f"{key} must be a positive number of seconds, not {value!r}")
    return min(_float(value), _LONGEST_WAIT)


def limit(key: str, value: Any) -> float:
    if not _float(value) >= 0:
        raise StablabError(f"{key} must be a number from 0 up, not {value!r}")
    return _float(value)


def ratio(key: str, value: Any) -> float:
    if not _float(value) >= 1:
        raise StablabError(f"{key} must be a number from 1 up, not {value!r}")
    return min(_float(value), 1e100)


def names(key: str, value: Any) -> tuple[str, ...]:
    return tuple(str(name).strip() for name in _items(value))


def framework(key: str, value: Any) -> str:
    from stablab.tracing.frameworks import FRAMEWORKS

    return _choice(key, value, *FRAMEWORKS)


def fail_on(key: str, value: Any) -> str:
    return _choice("verdict", value, "unstable", "inaccurate", where=" for --fail-on")


def reach(key: str, value: Any) -> str:
    return _choice(key, value, "typical", "plausible", "extreme")


def mode(key: str, value: Any) -> str:
    return _choice(key, value, "cast", "autocast")


def plot_format(key: str, value: Any) -> str:
    return _choice("plot format", value, *PLOT_FORMATS)


def modes(key: str, value: Any) -> tuple[str, ...]:
    return tuple(mode(key, x) for x in _items(value or "cast,autocast"))


def cotangent(key: str, value: Any) -> Any:
    if isinstance(value, str) and value.isalpha():
        return _choice(key, value, "ones", "random")
    if isinstance(value, str) and "@" in value:  # one file, or a list of files and numbers
        from stablab.inputs.files import read_array

        is_list = value.startswith("[")
        items = (
            re.split(r",(?=@|[-+.\d]+(?:e[-+]?\d+)?(?:,|$))", value[1:-1]) if is_list else [value]
        )
        arrays = [
            read_array(x[1:], key, True) if x[:1] == "@" else _literal("--cotangent", x)
            for x in items
        ]
        return arrays if is_list else arrays[0]
    return _literal("--cotangent", value)


def conditions(key: str, value: Any) -> tuple[str, ...]:
    texts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise StablabError(f"{key} must be an expression such as 'x > 0', or a list of them")
    return tuple(dict.fromkeys(text.strip() for text in texts))


def formats(key: str, value: Any, stored: bool = False) -> tuple[Any, ...]:
    """Formats, from their names or from the dtypes of any library; if `stored`, recipes too."""
    from stablab.formats import FORMATS, format_named
    from stablab.recipes import RECIPES

    def named(name: str) -> Any:
        if (recipe := RECIPES.get(name.strip().lower().rpartition(".")[2])) and not stored:
            raise StablabError(f"{recipe.name} is a storage format, which only `audit` takes")
        return recipe or format_named(name, [*FORMATS, *(RECIPES if stored else ())])

    spelled = [getattr(x, "name", None) or getattr(x, "__name__", x) for x in _items(value)]
    if not spelled:
        raise StablabError("dtype lists no format")
    return tuple(dict.fromkeys(named(str(name)) for name in spelled))


def _float(value: Any) -> float:
    """A number or its text as a float; NaN for anything else, a boolean included."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _choice(what: str, value: Any, *choices: str, where: str = "") -> str:
    if (word := str(value).strip().lower()) not in choices:
        raise unknown(what, str(value), choices, where)
    return word


def _items(value: Any) -> list[Any]:
    """A list's items, where text may hold several between commas."""
    items = value if isinstance(value, list | tuple | set) else [value]
    return [x for item in items for x in (item.split(",") if isinstance(item, str) else [item])]


def _literal(what: str, value: Any) -> Any:
    from stablab.inputs import literals

    try:
        return literals.parse(value) if isinstance(value, str) else value
    except ValueError as error:
        raise StablabError(f"{what}: {error}") from error


def _setting(name: str, value: Any) -> Any:
    """The number, list, true, false or none that text spells. Other text stays text."""
    try:
        return _literal(name, value)
    except StablabError:
        return value


def _range(name: str, value: Any) -> tuple[float, float]:
    if isinstance(value, str) and value.strip().lower() == "full":
        return -math.inf, math.inf
    try:
        low, high = map(float, value.split(":") if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        low = high = math.nan
    if math.isnan(low) or math.isnan(high):
        raise StablabError(f"the range of {name} must be LOW:HIGH or full, not {value!r}")
    if low > high:
        raise StablabError(f"the range of {name} is reversed: {low:g} is above {high:g}")
    return low, high


def _domain(name: str, value: Any) -> str:
    from stablab.inputs.kinds import KINDS

    return _choice("domain", value, *KINDS, where=f" for {name}")


def _shape(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = value.strip().lower().strip("()[],").replace("x", ",")
        if value in ("scalar", ""):
            return ()
    lengths = names(name, value)
    if not all(n.isdecimal() and len(n) < 100 and int(n) > 0 for n in lengths):
        raise StablabError(
            f"the shape of {name} must be positive lengths such as 4,8, or scalar; not {value!r}"
        )
    return tuple(map(int, lengths))


def _steps(name: str, value: Any) -> tuple[float, ...]:
    steps = _literal(f"--vary {name}", value)
    if not (isinstance(steps, list | tuple) and steps):
        raise StablabError(f"--vary {name} takes a list of numbers, not {value!r}")
    steps = [whole(2)(name, x) if name == LENGTH else _setting(name, x) for x in steps]
    if not all(isinstance(x, int | float) and abs(x) <= sys.float_info.max for x in steps):
        raise StablabError(f"--vary {name} takes a list of finite numbers, not {value!r}")
    return tuple(dict.fromkeys(steps))


def _by_name(parse: Callable[[str, Any], Any], key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise StablabError(f"{key} must map names to values, as in {{'x': …}}")
    return {str(name): parse(name, item) for name, item in value.items()}


def _array(what: str, value: Any) -> Any:
    import numpy as np

    def numbers(item: Any) -> Any:
        item = _literal(what, item)
        return [numbers(x) for x in item] if isinstance(item, list | tuple) else item

    if hasattr(value, "detach"):  # a tensor, which NumPy cannot read in bfloat16
        value = value.detach().tolist()
    try:
        array = np.asarray(numbers(value))
        if array.dtype.kind in "US" or (array.dtype == object and None in array):
            raise TypeError
        kinds = {"b": bool, "i": np.int64, "u": np.int64, "c": complex}
        array = array.astype(kinds.get(array.dtype.kind, float))
    except (ValueError, TypeError, OverflowError) as error:
        raise StablabError(
            f"{what} must be a number, or lists of numbers of equal length"
        ) from error
    if not array.size:
        raise StablabError(f"{what} is empty")
    return array


def _arrays(key: str, value: Any, single: bool) -> Arrays:
    """Each argument's one value if `single`, else its samples; from a file if it names one."""
    from stablab.inputs.files import read_array

    given, arrays = _by_name(lambda name, item: item, key, value), Arrays()
    files = {
        name: os.fspath(x).removeprefix("@")
        for name, x in given.items()
        if isinstance(x, os.PathLike) or (isinstance(x, str) and (x[:1] == "@" or not single))
    }
    notes: list[str] = []
    for name, item in given.items():
        if name in files:
            shared = [*files.values()].count(files[name]) > 1
            item = read_array(files[name], name, single, shared, notes.append)
        if (array := _array(f"--{key} {name}", item)).dtype == bool:
            array, arrays.booleans = array.astype("int64"), (*arrays.booleans, name)
        arrays[name] = array if single or array.ndim else array[None]
    arrays.notes = tuple(notes)
    return arrays


fixed, data = partial(_arrays, single=True), partial(_arrays, single=False)
ranges, shapes = partial(_by_name, _range), partial(_by_name, _shape)
domains = partial(_by_name, _domain)
settings, steps = partial(_by_name, _setting), partial(_by_name, _steps)
