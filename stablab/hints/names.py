"""The conventional names of parameters. A function's own name never counts."""

import re
from collections.abc import Iterable
from typing import Any

from stablab.hints.hint import INTEGER, LABEL, MASKS, REAL, Hint
from stablab.inputs.argument import DEFAULT_LENGTH, Argument, Plausible

_of = Argument.of_kind
IMAGE = Argument(plausible=Plausible(0, 1))  # other values are still swept, as extreme ones

# The first pattern that matches a name's last words decides. A plural and a number may follow.
_TYPES: dict[str, tuple[Argument, ...]] = {
    r"logit|logvar|log_(var|variance|std|sigma|scale)": (REAL,),
    r"log_?p|log_?prob|log_probabilit(y|ie)|lprob": (_of("log-probability"),),
    r"discount(_\w+)?|prob|proba|probabilit(y|ie)": (_of("probability"),),
    r"mask|mask_.*|padding|done": MASKS,
    r"label": (LABEL, _of("probability")),
    r"one_?hot": (_of("simplex"),),
    r"idx|index|indice|id|token|class(e)?|action": (LABEL, REAL),
    r"position|timestep|pos_id": (INTEGER.replace(range=(0, 1023)), REAL),
    r"length|len": (INTEGER.replace(range=(1, DEFAULT_LENGTH)), _of("positive")),
    r"var|variance|std|stddev|sigma|temperature": (_of("positive"),),
    r"cov|covariance|cov_matrix|covariance_matrix": (_of("spd"), _of("positive")),
    r"rotation_matri(x|ce)|rot_?mat": (_of("rotation"),),
    r"img|image": (IMAGE,),
}
_SETTINGS: dict[str, tuple[Any, ...]] = {
    r"dim|axis": (-1, DEFAULT_LENGTH),
    r"(.*_)?(eps|epsilon)": (1e-4,),  # the smallest power of ten that is normal in float16
    r"(num|n)_classe|vocab_size": (DEFAULT_LENGTH,),
    r"(num|n)_head": (2,),
    r"reduction": ("mean",),
    r"training|keepdim|is_training": (False,),
}
_SIZES = {r"head|group|layer|expert": (2, 1), r"kernel(_size)?|window(_size)?|k": (3, 1)}


def _look_up(table: dict[str, Any], name: str, start: str = "(.*_)?") -> Any:
    matches = (key for key in table if re.fullmatch(rf"{start}({key})s?_?\d*", name.lower()))
    return table.get(next(matches, ""), ())


def hints(parameters: Iterable[str]) -> dict[str, Hint]:
    found = {k: Hint("name", _look_up(_TYPES, k), values=usual_values(k)) for k in parameters}
    return {name: hint for name, hint in found.items() if hint.types or hint.values}


def usual_values(setting: str) -> tuple[Any, ...]:
    return _look_up(_SETTINGS, setting, start="")


def sizes(parameter: str) -> tuple[int, ...]:
    """Values for a constructor's whole number, which is most often a width."""
    return _look_up(_SIZES, parameter) or (DEFAULT_LENGTH,)
