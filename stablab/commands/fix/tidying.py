"""Taking out of a candidate what it does not need: idle casts, and temporaries that say nothing."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from stablab.commands.fix.editing import Text, put
from stablab.commands.fix.patching import lines_of
from stablab.commands.fix.reading import dotted, parsed
from stablab.commands.fix.template import DoesNotApply

_LINE, _SHORT = 88, 12  # characters of a line, and of a value that needs no name
_MOST_CASTS = 12  # that are tried
_OPERATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.IfExp, ast.For)
_REPEATING = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def tidied(old: str, new: str, is_unchanged: Callable[[str], bool]) -> str:
    """The new text, shortened. `is_unchanged` says whether another text computes the same bits."""
    place = 0
    for _ in range(_MOST_CASTS):
        if not (casts := _added_casts(old, new)[place:]):
            break
        with suppress(DoesNotApply):
            cast, operand = casts[0]
            shorter = put(new, *Text(new).span(cast), ast.get_source_segment(new, operand) or "")
            if is_unchanged(shorter):
                new = shorter
                continue
        place += 1
    while shorter := next(_without_a_temporary(old, new), ""):
        new = shorter
    while shorter := next(_with_a_cast_apart(old, new), ""):
        new = shorter
    return _unnumbered(old, new)


@lru_cache(maxsize=1024)
def added_operations(old: str, new: str) -> int:
    """How many of the new text's calls, operators and loops the old one does not have."""

    def operations(text: str) -> Counter[str]:
        return Counter(ast.dump(x) for x in ast.walk(parsed(text)) if isinstance(x, _OPERATIONS))

    return (operations(new) - operations(old)).total()


def _with_a_cast_apart(old: str, new: str) -> Iterator[str]:
    """Where a cast has made a line too long, its result or else its operand gets a name."""
    lines, trees = lines_of(new), list(ast.walk(parsed(new)))
    enclosed = {y for x in trees if isinstance(x, (*_REPEATING, ast.IfExp)) for y in ast.walk(x)}
    for statement in (x for x in trees if isinstance(x, ast.Assign | ast.Return)):
        if len(lines[statement.lineno - 1]) <= _LINE + 1 or not _has_its_line(new, statement):
            continue
        for cast, operand in reversed(_added_casts(old, new)):
            if cast.lineno != statement.lineno or cast in enclosed:
                continue
            if isinstance(operand, ast.Name):
                part, name = cast, f"wide_{operand.id}"
            else:
                part, name = operand, "result" if cast is statement.value else ""
            if name and part is not statement.value and not re.search(rf"\b{name}\b", new):
                text = Text(new)
                line = f"{name} = {ast.get_source_segment(new, part)}"
                start, _, inserted = text.insertion(statement, [line])
                shorter = put(new, *text.span(part), name)
                yield shorter[:start] + inserted + shorter[start:]


def _unnumbered(old: str, new: str) -> str:
    """The text with `size` for an added `size2`, if nothing else has that name any more."""
    for name, plain in dict.fromkeys(re.findall(r"(?m)^\s*(([a-z_]+)\d+) = ", new)):
        if not (re.search(rf"\b{name}\b", old) or re.search(rf"(?<![.\w]){plain}\b", new)):
            new = re.sub(rf"(?<![.\w]){name}\b", plain, new)
    return new


def _added_casts(old: str, new: str) -> list[tuple[ast.expr, ast.expr]]:
    """Each cast that the original does not have, with its operand."""
    own = {ast.dump(x) for x in ast.walk(parsed(old)) if isinstance(x, ast.Call)}
    found: list[tuple[ast.expr, ast.expr]] = []
    for tree in ast.walk(parsed(new)):
        match tree:
            case ast.Call(ast.Attribute(operand, "float" | "double" | "to" | "astype")) | ast.Call(
                ast.Attribute(_, "asarray" | "asanyarray"), [operand, _]
            ) if ast.dump(tree) not in own:
                found.append((tree, operand))
    return found


def _without_a_temporary(old: str, new: str) -> Iterator[str]:
    for before, after in zip(parsed(old).body, parsed(new).body, strict=True):
        own = {x.id for x in ast.walk(before) if isinstance(x, ast.Name)}
        names = [x for x in ast.walk(after) if isinstance(x, ast.Name)]
        blocks = (getattr(x, k, None) for x in ast.walk(after) for k in ("body", "orelse"))
        for block in (x for x in blocks if isinstance(x, list)):
            for number, statement in enumerate(block):
                match statement:
                    case ast.Assign([ast.Name(name)], value) if (
                        name not in own or dotted(value) == name
                    ) and (block[1:] and _has_its_line(new, statement)):
                        uses = [x for x in names if x.id == name and x not in statement.targets]
                        later = block[number + 1 :]
                        with suppress(DoesNotApply):
                            yield _reused(new, statement, uses, later)
                        with suppress(DoesNotApply):
                            yield _inlined(new, statement, uses, later)


def _has_its_line(text: str, statement: ast.stmt) -> bool:
    line = lines_of(text)[statement.lineno - 1]
    return line.strip() == ast.get_source_segment(text, statement)


def _reused(text: str, statement: ast.Assign, uses: list[ast.Name], later: list[ast.stmt]) -> str:
    """The text with a temporary's name where its value is computed again."""
    value, trees = statement.value, (x for part in later for x in ast.walk(part))
    again = (x for x in trees if type(x) is type(value) and ast.dump(x) == ast.dump(value))
    is_set_once = all(isinstance(x.ctx, ast.Load) for x in uses)
    if isinstance(value, ast.Call | ast.BinOp) and is_set_once:
        for tree in again:
            if isinstance(tree, ast.expr) and _holds_until(value, [tree], later):
                return put(text, *Text(text).span(tree), ast.unparse(statement.targets[0]))
    raise DoesNotApply


def _inlined(text: str, statement: ast.Assign, uses: list[ast.Name], later: list[ast.stmt]) -> str:
    """The text with a temporary's value in place of its uses, where that reads no worse."""
    name, value = ast.unparse(statement.targets[0]), statement.value
    source = ast.get_source_segment(text, value) or ""
    is_idle = source == name or not uses
    if not is_idle:
        says_nothing = re.fullmatch(r"wide\w*|.*\d", name) or len(source) <= max(len(name), _SHORT)
        if not (isinstance(value, ast.Name) or (len(uses) == 1 and says_nothing)):
            raise DoesNotApply
        if not _holds_until(value, uses, later):
            raise DoesNotApply
        for use in sorted(uses, key=Text(text).span, reverse=True):
            text = put(text, *Text(text).span(use), source)
            if len(lines_of(text)[use.lineno - 1]) > _LINE and not isinstance(value, ast.Name):
                raise DoesNotApply
    lines = lines_of(text)
    return "".join([*lines[: statement.lineno - 1], *lines[statement.lineno :]])


def _holds_until(value: ast.expr, uses: Sequence[ast.expr], later: list[ast.stmt]) -> bool:
    """Whether the value is the same at each use, and is not computed over and over there."""
    read = {x.id for x in ast.walk(value) if isinstance(x, ast.Name)}
    left = {x for x in uses if not isinstance(getattr(x, "ctx", None), ast.Store)}
    if len(left) < len(uses):
        return False
    for statement in later:
        trees = list(ast.walk(statement))
        is_plain = isinstance(statement, ast.Assign | ast.Return | ast.Expr | ast.AugAssign)
        repeats = any(y in left for x in trees if isinstance(x, _REPEATING) for y in ast.walk(x))
        if not is_plain or repeats:
            return False
        if not (left := left.difference(trees)):
            return True
        is_assignment = isinstance(statement, ast.Assign)
        targets = [dotted(x) for x in getattr(statement, "targets", ())]
        in_place = any(isinstance(x, ast.Attribute) and x.attr.endswith("_") for x in trees)
        if not is_assignment or in_place or any(x is None or x in read for x in targets):
            return False
    return False
