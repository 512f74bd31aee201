"""Giving a rewritten function its author's layout again, on a concrete syntax tree.

The search prints expressions plainly. Here each one that the original has gets its own spelling
back, new ones follow the original's style, and long lines are broken. The syntax stays the same.
"""

import ast
import re
from typing import TypeVar

import libcst as cst
from libcst import matchers

from stablab.commands.fix.patching import with_comments

_Node = TypeVar("_Node", bound=cst.CSTNode)
_INDENT = "    "
_SUMS = (cst.Add, cst.Subtract)


def restored(old: str, new: str, width: int) -> str:
    """The new text of a function, laid out as the old one, with all its comments."""
    try:
        before, after = cst.parse_module(old), cst.parse_module(new)
        text = after.visit(_Restorer(before, width)).code
        is_same = ast.dump(ast.parse(text)) == ast.dump(ast.parse(new))
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError):
        is_same = False
    return with_comments(old, text if is_same else new)


def _code(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def _meaning(node: cst.CSTNode) -> str | None:
    try:
        return ast.dump(ast.parse(f"({_code(node)})"))
    except SyntaxError:  # such as a starred element
        return None


def _bare(line: cst.SimpleStatementLine) -> str:
    return "".join(map(_code, line.body))


class _Restorer(cst.CSTTransformer):
    def __init__(self, old: cst.Module, width: int) -> None:
        super().__init__()
        self._width, self._depth, self._is_new = width, 0, False
        lines = [*matchers.findall(old, matchers.SimpleStatementLine())]
        self._lines = {_bare(x) for x in lines if isinstance(x, cst.SimpleStatementLine)}
        self._spellings: dict[str | None, cst.BaseExpression] = {}
        for node in (x for line in lines for x in matchers.findall(line, ~matchers.Name())):
            if isinstance(node, cst.BaseExpression):
                self._spellings.setdefault(_meaning(node), node)
        self._spellings.pop(None, None)
        self._indent = old.default_indent
        self._spaces_powers = " ** " in old.code
        self._quote = "'" if re.search(r"[(=, ]'\w*'", old.code) else '"'

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._depth += isinstance(node, cst.IndentedBlock)
        if isinstance(node, cst.SimpleStatementLine):
            self._is_new = _bare(node) not in self._lines
        return not isinstance(node, cst.FormattedString)

    def on_leave(self, original_node: _Node, updated_node: _Node) -> _Node:
        self._depth -= isinstance(original_node, cst.IndentedBlock)
        new: cst.CSTNode = updated_node
        if self._is_new and isinstance(new, cst.SimpleStatementLine):
            new, self._is_new = self._broken(new), False
        elif self._is_new and isinstance(new, cst.BaseExpression):
            new = self._spelled(new)
        return new  # type: ignore[return-value]

    def _spelled(self, node: cst.BaseExpression) -> cst.BaseExpression:
        if (old := self._spellings.get(_meaning(node))) is not None:
            bare = old.with_changes(lpar=node.lpar, rpar=node.rpar)
            return old if "\n" in _code(old) and old.lpar else bare
        if isinstance(node, cst.Call) and len(node.args) == 1:
            (only,) = node.args
            if isinstance(only.value, cst.GeneratorExp) and not (only.keyword or only.star):
                return node.with_changes(args=[cst.Arg(only.value.with_changes(lpar=[], rpar=[]))])
        if isinstance(node, cst.SimpleString) and re.fullmatch(r"'\w*'", node.value):
            return node.with_changes(value=node.value.replace("'", self._quote))
        if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Power):
            is_short = all(re.fullmatch(r"-?[\w.]+", _code(x)) for x in (node.left, node.right))
            if is_short and not self._spaces_powers:
                none = cst.SimpleWhitespace("")
                return node.with_changes(operator=cst.Power(none, none))
        return node

    def _broken(self, line: cst.SimpleStatementLine) -> cst.SimpleStatementLine:
        statement, *others = line.body
        room = self._width - self._depth * len(self._indent)
        value = getattr(statement, "value", None)
        if others or value is None or "\n" in _bare(line) or len(_bare(line)) <= room:
            return line
        return line.with_changes(body=[statement.with_changes(value=_split(value, 0, room))])


def _newline(level: int) -> cst.ParenthesizedWhitespace:
    return cst.ParenthesizedWhitespace(indent=True, last_line=cst.SimpleWhitespace(_INDENT * level))


def _fitted(node: cst.BaseExpression, level: int, room: int) -> cst.BaseExpression:
    fits = len(_code(node)) + len(_INDENT) * level + 2 <= room
    return node if fits else _split(node, level, room, is_enclosed=True)


def _split(
    node: cst.BaseExpression, level: int, room: int, is_enclosed: bool = False
) -> cst.BaseExpression:
    """An expression on several lines: between a call's arguments, or before operators."""
    inside = room - len(_INDENT) * (level + 1)
    if isinstance(node, cst.Call) and node.args and len(_code(node.func)) < room / 2:
        *args, last = node.args
        if sum(len(_code(x)) for x in node.args) <= inside:
            args.append(last.with_changes(whitespace_after_arg=_newline(level)))
        else:
            args = [
                x.with_changes(
                    value=_fitted(x.value, level + 1, room),
                    comma=cst.Comma(whitespace_after=_newline(level + (x is not last))),
                )
                for x in node.args
            ]
        return node.with_changes(whitespace_before_args=_newline(level + 1), args=args)
    if isinstance(node, cst.BinaryOperation) and isinstance(node.right, cst.Call):
        head = _code(node.left) + _code(node.right.func)
        if not node.lpar and node.right.args and len(head) < room / 2:
            return node.with_changes(right=_split(node.right, level, room, is_enclosed))
    if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and not node.lpar:
        owner = node.func.value
        if owner.lpar or isinstance(owner, cst.Call):  # the last of a chain of methods
            return node.with_changes(func=node.func.with_changes(value=_split(owner, level, room)))
    if isinstance(node, cst.UnaryOperation) and isinstance(node.expression, cst.Call):
        return node.with_changes(expression=_split(node.expression, level, room, is_enclosed))
    if not is_enclosed or node.lpar:
        inner = _fitted(node.with_changes(lpar=[], rpar=[]), level + 1, room)
        return inner.with_changes(
            lpar=[cst.LeftParen(_newline(level + 1))], rpar=[cst.RightParen(_newline(level))]
        )
    if isinstance(node, cst.BinaryOperation):
        left, is_sum = node.left, isinstance(node.operator, _SUMS)
        is_chain = isinstance(left, cst.BinaryOperation) and not left.lpar
        is_chain = is_chain and isinstance(left.operator, _SUMS) == is_sum  # type: ignore[attr-defined]
        return node.with_changes(
            left=_split(left, level, room, True) if is_chain else _fitted(left, level, room),
            operator=node.operator.with_changes(whitespace_before=_newline(level)),
            right=_fitted(node.right, level, room),
        )
    return node
