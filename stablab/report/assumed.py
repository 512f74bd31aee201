"""What a study assumed, in one sentence."""

from stablab.report.wording import listed
from stablab.results.result import ArgumentInfo, Result

_STATED = ("flag", "op", "module")
_SOURCES = {"default": "by default", "trial": "by trial", "name": "by name", "use": "by use"}
_MOST_NAMES = 4


def sentence(result: Result, target: str) -> str:
    """Such as "Assumed x: 8 real (by default). Change with --shape or --domain."; or empty."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    flags: dict[str, None] = {}
    for name, x in (result.arguments or {}).get(target, {}).items():
        own = {"--shape": x.shape_from, "--domain": x.domain_from}
        if open_ := {flag: source for flag, source in own.items() if source not in _STATED}:
            known = [x for x in open_.values() if x != "default"] or ["default"]
            what = describe(x) if "--domain" in open_ else f"shape {_shape(x)}"
            groups.setdefault((what, (*dict.fromkeys(known),)), []).append(name)
            flags |= dict.fromkeys(open_)
    phrases = [(f"{_some(names)}: {what}", sources) for (what, sources), names in groups.items()]
    for name, setting in (result.settings or {}).get(target, {}).items():
        words = str(setting.value) if name == "self" else f"{name} = {setting.value!r:.40}"
        phrases.append((words, (setting.source,)))
        flags |= {"Class(…)" if name == "self" else "--set": None}
    if not phrases:
        return ""
    parts = []
    for (words, sources), following in zip(phrases, [*phrases[1:], ("", ())], strict=True):
        origin = ", ".join(_SOURCES.get(source, source) for source in sources)
        parts.append(words if sources == following[1] else f"{words} ({origin})")
    return f"Assumed {'; '.join(parts)}. Change with {listed([*flags], 'or')}."


def describe(argument: ArgumentInfo) -> str:
    """A shape and a domain, such as "4×8 real" or "4 label 0 to 7"."""
    words = f"{_shape(argument)} {argument.domain}"
    low, high = map(float, argument.range)
    is_narrowed = argument.domain == "real" and argument.domain_from == "use"
    if argument.domain in ("label", "integer") or is_narrowed:
        return f"{words} {low:g} to {high:g}"
    return words


def _shape(argument: ArgumentInfo) -> str:
    return "×".join(map(str, argument.shape)) or "scalar"


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES + 1} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[: _MOST_NAMES - bool(rest)]) + rest
