"""What a docstring says of each parameter, in Google's, NumPy's or Sphinx's style, or in a line."""

import inspect
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from stablab.hints.body import Body
from stablab.hints.hint import ANY_AXES, LABEL, MASKS, PADDINGS, REAL, Hint
from stablab.hints.names import IMAGE
from stablab.inputs.argument import Argument, Plausible

_SOURCE = "docstring"
_LONGEST = 1000  # characters read of a line or a description: some patterns are quadratic
_of = Argument.of_kind
_AXIS = r"(?:\.\.\.|…|\*\w*|[A-Za-z_]\w*|[1-9]\d*)"
_SIDE = r"(?:\.\.\.|[A-Z]|[1-9]\d*)"
_SHAPE = re.compile(
    rf"[(\[] *({_AXIS}(?: *, *{_AXIS})* *,?) *[)\]]|(?<![\w.])({_SIDE}(?: ?x ?{_SIDE})+)(?!\w)"
)
_NO_AXES = {"optional", "int", "float", "bool", "str", "none", "tensor", "array", "ndarray"}
_UNIT_INTERVAL = r"(in|range|between|within)\W+(the \w+\W+)?0(\.0?)?(,|\.\.| and| to) *1(\.0?)?\b"
_SORTED = (
    r"^\W*(sorted\b|(atoms|support)\b[^.]*distribution)"
    r"|(must|should|assumed to|expected to) be (\w+ly |in )?(sorted|increasing|ascending)"
)

# The first pattern that the description matches decides.
_TYPES: dict[str, tuple[Argument, ...]] = {
    r"^\W*(\w+\W+){0,3}logits|un-?normali[sz]ed|raw scores|before (the )?(softmax|sigmoid)": (
        REAL,
    ),
    r"log[- ]?prob|probabilit.*log[- ]space|log[- ]softmax": (_of("log-probability"),),
    r"sums? (up )?to (1|one)\b|probability (distribution|vector)": (_of("simplex"),),
    r"^(?!.*\b(or|soft|smooth|mix|probab|e\.g))[^.]*one[- ]hot": (_of("one-hot"),),
    r"one[- ]hot": (_of("simplex"),),
    r"zeroe?s,? followed by (\w+ ){0,2}ones": (*PADDINGS, *MASKS),
    r"^[^.]*\b(bool|boolean|mask|indicators?)\b": MASKS,
    r"^(?![^.]*\b(or float|float or)\b)[^.]*\b(int(32|64|egers?)?|long|indices)\b": (LABEL, REAL),
    r"^[^.]*binary (label|target)(?!.*probabilit)": (MASKS[1], LABEL),
    rf"{_UNIT_INTERVAL}|^[^.]*probabilit|^[^.(]*\bprobs\b": (_of("probability"),),
    r"^\W*(\w+ )?mixing (parameter|coefficient|weight|ratio)": (_of("probability"),),
    rf"^(?!.*(descending|\bdecreasing)).*({_SORTED})": (_of("sorted"), REAL),
    r"positive[- ](semi-?)?definite|covariance matri": (_of("spd"),),
    r"^[^.]*rotation matri": (_of("rotation"),),
    r"^[^.]*symmetric matri": (_of("symmetric"),),
    r"unit[- ](vector|norm|length|quaternion)|normali[sz]ed (quaternion|vector)": (_of("unit"),),
    r"(be|strictly) positive|non-?negative|^\W*positive\b(?! (class|example|sample|pair))": (
        _of("positive"),
    ),
    r"^\W*(\w+\W+){0,3}(images?|volumes?|heatmaps?)\b": (IMAGE,),
}


def hints(documented: Sequence[Any], parameters: Sequence[str]) -> dict[str, Hint]:
    """Each parameter's types and axes, from the first of the `documented` objects to give them."""
    found: dict[str, Hint] = {}
    for item in reversed(documented):
        text = inspect.cleandoc(item.__doc__) if isinstance(item.__doc__, str) else ""
        for name, words in _descriptions(text, parameters).items():
            prose = words.lower().replace("...", "")  # so that a dot ends a sentence
            types = next((x for key, x in _TYPES.items() if re.search(key, prose)), ())
            if re.search(r"strictly positive|(?<![<=])> ?0\b(?!\.\d*[1-9])", words.lower()):
                types = tuple(map(_without_zero, types))
            later, axes = found.get(name, Hint(_SOURCE)), _axes(words)
            found[name] = Hint(_SOURCE, types or later.types, axes=axes or later.axes)
    return found


def of_callees(body: Body, parameters: Sequence[str]) -> dict[str, Hint]:
    """For a parameter that is only passed on, what the docstring of its receiver says."""
    found = {}
    for name in parameters:
        if receiver := body.receiver_of(name):
            callee, own = receiver
            if hint := hints([callee], [*inspect.signature(callee).parameters]).get(own):
                found[name] = hint
    return found


def _without_zero(argument: Argument) -> Argument:
    """Zero stays in the domain, where it would show a fault, but counts as extreme."""
    usual = argument.plausible
    return argument.replace(plausible=Plausible(usual.smallest, usual.high))


def _descriptions(text: str, parameters: Sequence[str]) -> dict[str, str]:
    """What follows each `name:`, up to the next one or to a line that is indented no further."""
    name = "|".join(map(re.escape, parameters)) or "(?!)"
    head = rf"(?:^[ \-*`]*|:param (?:\w+ )?|[,;] +)((?:{name})(?:, *(?:{name}))*)`* *(\(.*?\))? *:"
    text = "\n".join(line[:_LONGEST] for line in text.split("\n"))
    text = re.sub(r"(?m)^ *(>>>|\.\.\. ).*|:math:|:class:", "", text)
    heads, found = [*re.finditer(head, text, re.MULTILINE | re.IGNORECASE)], dict[str, str]()
    for own, following in pairwise([*heads, None]):
        assert own is not None
        line = text[text.rfind("\n", 0, own.end()) + 1 :]
        indent = len(line) - len(line.lstrip(" "))
        rest = text[own.end() : following.start() if following else None]
        words = " ".join(re.split(rf"\n {{0,{indent}}}(?! )", rest)[0].split())
        for written in re.split(r", *", own[1]):
            key = next(
                k
                for k in (written, *parameters)
                if k in parameters and k.lower() == written.lower()
            )
            found[key] = f"{found.get(key, '')} {own[2] or ''} {words}".strip()[:_LONGEST]
    return found


def _axes(words: str) -> tuple[int | str, ...] | None:
    for found in _SHAPE.finditer(words):
        before = words[: found.start()].lower().rstrip("` ")
        parts = re.split(" ?x ?", found[2]) if found[2] else found[1].rstrip(", ").split(",")
        axes = [part.strip() for part in parts]
        is_prose = found[0][0] == "(" and "," not in found[0] and len(axes[0]) > 1
        is_range = re.search(r"\b(in|range|interval|between)$", before)
        if not (is_range or _NO_AXES & {x.lower() for x in axes}) and (
            not is_prose or before.endswith("shape")
        ):
            return tuple(
                int(x) if x.isdecimal() else x if x.isidentifier() else ANY_AXES for x in axes
            )
    counted = re.match(r"\W*([1-9]\d?)[- ]element", words)
    return (int(counted[1]),) if counted else None
