"""Which outputs of an update are state: the next values of which of its arguments."""

import ast
import inspect
import re
import textwrap
from contextlib import suppress

import numpy as np

from stablab.evaluation.function import BoundFunction
from stablab.formats import Array

_NEAR = 0.5  # of an argument's norm: an output that is nearer to it looks like its next value
_AFFIXES = re.compile(r"^(new|next|updated)_|_(new|next|updated|out)$")
_UPDATING = re.compile(r"(update|step|ema|decay|momentum|average|polyak|lerp|accumulate)s?", re.I)


def states_of(function: BoundFunction) -> dict[str, int]:
    """Each state's argument, with the place of its output.

    That is the argument which is changed in place; or has the returned name; or is near the output.
    """
    names = [
        k for k in function.wrt if k not in {*function.passing.weights, *function.passing.complex}
    ]
    if changed := function.passing.changed:
        return {name: n for n, name in enumerate(changed) if name in names}
    distances = {
        (place, name): _distance(y, function.examples[name])
        for place, y in enumerate(function.on_examples.values)
        for name in names
        if y.shape == function.examples[name].shape and y.dtype.kind not in "biu"
    }
    named = [pair for pair in enumerate(_returned_names(function)) if pair in distances]
    near = [
        pair for pair in sorted(distances, key=distances.__getitem__) if distances[pair] < _NEAR
    ]
    states: dict[str, int] = {}
    for place, name in [*named, *near] or [*distances][: len(distances) == 1]:
        if name not in states and place not in states.values():
            states[name] = place
    return dict(sorted(states.items(), key=lambda pair: pair[1]))


def looks_like_an_update(function: BoundFunction) -> bool:
    """Whether it changes its arguments or is named as an update is. A residual block is not one."""
    words = re.split(r"_|\W|(?=[A-Z][a-z])", function.target.label.rpartition(":")[2])
    is_named = any(_UPDATING.fullmatch(word) for word in words)
    return (is_named or bool(function.passing.changed)) and bool(states_of(function))


def _distance(output: Array, argument: Array) -> float:
    with np.errstate(all="ignore"):
        shares = np.abs(output.astype(float) - argument) / np.abs(argument)
    return float(np.median(np.where(np.isnan(shares), np.inf, shares)))


def _returned_names(function: BoundFunction) -> list[str]:
    """The variable that each output is returned from, without a prefix such as `new_`."""
    with suppress(OSError, TypeError, SyntaxError):
        source = textwrap.dedent(inspect.getsource(function.target.function))
        match ast.parse(source).body:
            case [ast.FunctionDef(body=[*_, ast.Return(value)])]:
                items = value.elts if isinstance(value, ast.Tuple) else [value]
                if len(items) == len(function.shapes):
                    return [_AFFIXES.sub("", getattr(x, "id", "")) for x in items]
    return []
