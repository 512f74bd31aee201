"""Putting new terms into a function's text, in its own names. Other lines stay as they are."""

import ast
import copy
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import count

from stablab.commands.fix import dialects
from stablab.commands.fix.patching import lines_of
from stablab.commands.fix.reading import Reading, Scope, Site, dotted, function_in, parsed
from stablab.commands.fix.template import DoesNotApply, build
from stablab.commands.fix.terms import TESTS, AxisArguments, Term
from stablab.graph.node import toposort

_LINE, _LONGEST_RATIO = 88, 40  # characters
NOUNS = {
    "abs": "size",
    "exp": "weights",
    "cbrt": "root",
    "sub": "difference",
    "add": "total",
    "mul": "product",
    "div": "ratio",
    "sqrt": "root",
}
_TYPES = ("dtype", "float_type", "promote")
_FLIPPED = {"lt": "gt", "le": "ge"}


@dataclass
class Edit:
    """New terms for some of a function's expressions."""

    changes: dict[Site, Term]
    names: dict[Term, str] = field(default_factory=dict)  # terms that get a line of their own
    preamble: Sequence[str] = ()  # lines to put first
    within: dict[Site, Term] = field(default_factory=dict)  # changes inside the changed sites


def apply(reading: Reading, edit: Edit) -> str:
    """The function's new text. Raises DoesNotApply if a term cannot be written there."""
    printer = _Printer(reading, edit)
    text = Text(reading.text)
    if edit.preamble:
        body = reading.function.body
        printer.inserted[body[ast.get_docstring(reading.function) is not None]] = [*edit.preamble]
    order = sorted(edit.changes, key=lambda site: text.span(site.tree))
    replacements = [(*text.span(x.tree), printer.source(x, edit.changes[x])) for x in order]
    insertions = [text.insertion(s, lines) for s, lines in printer.inserted.items() if lines]
    for site, term in edit.changes.items():
        if site.tree in reading.calls and _stays_inside(reading, site, term):
            raise DoesNotApply  # the helper's own reading has this rewrite
    result = reading.text
    for start, end, new in sorted(replacements + insertions, reverse=True):
        result = (
            result[:start] + new + result[end:] if start == end else put(result, start, end, new)
        )
    if _meaning(result) is None:
        raise DoesNotApply
    result = pruned(result, reading)
    start, end = Text(result).lines_span(function_in(result, _outermost(reading.scope)))
    own = renamed(result[start:end], printer.preferred, printer.aliases)
    return result[:start] + own + result[end:]


def _outermost(scope: Scope) -> Scope:
    return replace(scope, path=scope.path[:1])


def _operands(reading: Reading, call: ast.Call) -> dict[ast.expr, Term]:
    """The arrays that a helper is given."""
    given = (x for x in (*call.args, *(k.value for k in call.keywords)) if x in reading.at)
    return {x: reading.at[x].term for x in given if not reading.at[x].term.is_scalar}


def _stays_inside(reading: Reading, site: Site, new: Term) -> bool:
    """Whether a helper's new result only does something else with the same operands."""
    assert isinstance(site.tree, ast.Call)
    operands = _operands(reading, site.tree).values()

    def is_outside(term: Term) -> bool:
        """The call itself, with any operands; or a dtype, which needs none of their values."""
        return term.op in _TYPES or _unified(site.term, term, operands) is not None

    if not operands:
        return site.term not in toposort([new])
    parts = toposort([new], stop=is_outside)
    return {arg for x in parts if not is_outside(x) for arg in x.args}.issuperset(operands)


def _unified(old: Term, new: Term, operands: Collection[Term]) -> dict[Term, Term] | None:
    """The operands in place of which `new` has other terms, if that is all that differs."""
    found: dict[Term, Term] = {}
    waiting, seen = [(old, new)], set()
    while waiting:
        if (pair := waiting.pop()) in seen:
            continue
        seen.add(pair)
        a, b = pair
        if a in operands:
            if found.setdefault(a, b) is not b:
                return None
        elif a.args and (a.op, a.axis, len(a.args)) == (b.op, b.axis, len(b.args)):
            if a.op in ("opaque", "count") and a is not b:
                return None
            waiting += zip(a.args, b.args, strict=True)
        elif a is not b:
            return None
    return found


def as_source(reading: Reading, site: Site, term: Term) -> str:
    """A term of Python numbers, as it would be written at a site."""
    return _Printer(reading, Edit({})).source(site, term)


class Text:
    """Converts the syntax tree's lines and UTF-8 columns to places in a string."""

    def __init__(self, text: str) -> None:
        self.lines = lines_of(text)

    def place(self, line: int, column: int = 0) -> int:
        within = len(self.lines[line - 1].encode()[:column].decode()) if column else 0
        return sum(map(len, self.lines[: line - 1])) + within

    def span(self, tree: ast.expr | ast.stmt) -> tuple[int, int]:
        end = self.place(tree.end_lineno or 0, tree.end_col_offset or 0)
        return self.place(tree.lineno, tree.col_offset), end

    def lines_span(self, function: ast.FunctionDef) -> tuple[int, int]:
        return self.place(function.lineno), self.place((function.end_lineno or 0) + 1)

    def insertion(self, statement: ast.stmt, lines: Sequence[str]) -> tuple[int, int, str]:
        indent = self.lines[statement.lineno - 1][: statement.col_offset]
        if indent.strip():  # it shares its line
            raise DoesNotApply
        start = self.place(statement.lineno)
        return start, start, "".join(f"{indent}{line}\n" for line in lines)


def put(text: str, start: int, end: int, new: str) -> str:
    """Replace an expression, with no more parentheses than it needs."""
    before, after = text[:start], text[end:]
    choices = [f"{before}{new}{after}", f"{before}({new}){after}"]
    if before.endswith("(") and after.startswith(")"):
        choices.insert(0, f"{before[:-1]}{new}{after[1:]}")
    meaning = _meaning(choices[-1])
    if meaning is None:
        raise DoesNotApply
    return next(choice for choice in choices if _meaning(choice) == meaning)


def _meaning(text: str) -> str | None:
    try:
        return ast.dump(ast.parse(text))
    except SyntaxError:
        return None


def pruned(text: str, before: Reading) -> str:
    """The text without the assignments that the edit left unused."""
    idle = {ast.dump(statement) for statement in before.unused}
    while True:
        reading, lines = Reading(text, before.scope), lines_of(text)
        dead = [s for s in reading.unused if ast.dump(s) not in idle and _is_alone(s, lines)]
        if not dead:
            return text
        gone = {n for s in dead for n in range(s.lineno, (s.end_lineno or 0) + 1)}
        text = "".join(line for n, line in enumerate(lines, 1) if n not in gone)
        if _meaning(text) is None:
            raise DoesNotApply


def _is_alone(statement: ast.stmt, lines: Sequence[str]) -> bool:
    """Whether no other code shares its lines."""
    before = lines[statement.lineno - 1].encode()[: statement.col_offset]
    after = lines[(statement.end_lineno or 0) - 1].encode()[statement.end_col_offset :]
    return not (before.strip() or after.partition(b"#")[0].strip())


def _words(text: str) -> set[str]:
    trees = list(ast.walk(parsed(text)))
    names = {x.id for x in trees if isinstance(x, ast.Name)}
    return names | {x.arg for x in trees if isinstance(x, ast.arg)}


def renamed(text: str, preferred: dict[str, str], aliases: dict[str, str]) -> str:
    """The text with plain names where pruning has freed them, and without needless copies."""
    for name, plain in preferred.items():
        if plain not in _words(text):
            text = re.sub(rf"(?<![.\w]){name}\b", plain, text)
    for alias, name in aliases.items():
        head, copied, tail = re.split(rf"(?m)(^\s*{alias} = {name}\n)|\Z", text, maxsplit=1)
        if copied and not re.search(rf"(?ms)^\s*{name} *[-+*/]?= [^\n]*\n.*\b{alias}\b", tail):
            text = head + re.sub(rf"\b{alias}\b", name, tail)
    return text


def substituted(tree: ast.AST, change: Callable[[ast.AST], ast.AST | None]) -> ast.AST:
    """A copy, in which `change` has had its say on each node, outermost first."""
    if (new := change(tree)) is not None:
        return new
    result = copy.copy(tree)
    for name, value in ast.iter_fields(tree):
        if isinstance(value, ast.AST):
            setattr(result, name, substituted(value, change))
        elif isinstance(value, list):
            setattr(result, name, [x and substituted(x, change) for x in value])
    return result


def module_name(module: str, scope: Scope) -> str:
    """What the user calls a module, or else what an added import will."""
    return next((name for name, full in scope.libraries.items() if full == module), module)


def filled(template: str, scope: Scope, **operands: str) -> str:
    """A template as source, with the user's names for its modules."""
    names = {k: module_name(module, scope) for k, module in dialects.MODULES.items()} | operands
    return re.sub(r"(?<![.\w])\w+", lambda found: names.get(found[0], found[0]), template)


class _Printer:
    def __init__(self, reading: Reading, edit: Edit) -> None:
        self.reading, self.make, self.wanted = reading, reading.make, dict(edit.names)
        self.within = edit.within
        self.dialect = "math" if reading.on_numbers else reading.scope.framework
        self.inserted: dict[ast.stmt, list[str]] = {}
        self.aliases: dict[str, str] = {}
        self._written: dict[Term, tuple[str, ast.stmt]] = {}
        self._defined: dict[Term, Term] = {}
        self.preferred: dict[str, str] = {}  # for each numbered name, the one that was taken
        self._outer = {*reading.scope.taken, *reading.scope.libraries}
        start, end = Text(reading.text).lines_span(
            function_in(reading.text, _outermost(reading.scope))
        )
        self._taken = _words(reading.text[start:end]) | self._outer
        self._variables = {x for own in reading.binds.values() for x in own}
        self._closed = {reading.at[tree].term for tree in reading.binds}
        self._open: set[Term] = set()  # the variables of the comprehensions being printed

    def source(self, site: Site, term: Term) -> str:
        known = self.reading.first_site
        operands = (x for y in toposort([term], stop=known.__contains__) for x in y.args)
        written = (x for x in operands if x in known or x.op == "name")
        arrays = (x for x in written if not x.is_scalar and x.op not in TESTS)
        self._like = next(arrays, None)  # gives its format and device to a setting
        self.site, root = site, self._lowered(term)
        new = toposort([root], stop=known.__contains__)
        self._uses = Counter(arg for node in new for arg in node.args)
        return ast.unparse(self._tree(root))

    def fresh(self, name: str) -> str:
        choices = (name if n == 1 else f"{name}{n}" for n in count(1))
        self._taken.add(chosen := next(x for x in choices if x not in self._taken))
        if chosen != name and name not in self._outer:
            self.preferred[chosen] = name
        return chosen

    def _lowered(self, term: Term) -> Term:
        """The term in the operations that this library has."""
        if term in self._defined:
            return self._defined[term]
        if term in self.reading.first_site:
            return term
        make, torch = self.make, self.dialect == "torch"
        new = make.rebuilt(term, tuple(map(self._lowered, term.args)))
        op, args, axis = new.op, new.args, new.axis
        spelled = op in dialects.TEMPLATES[self.dialect]
        on_setting = new.is_scalar and self.dialect != "math" and self.reading.has_setting(new)
        if torch and op in dialects.NEEDS_AXIS and axis == AxisArguments():
            flat = make(op, make("flatten", args[0]), axis=AxisArguments("0"))
            new = make("reshape_as", flat, args[0]) if op in dialects.LANES else flat
        elif on_setting and op == "sqrt":
            new = make.raw("pow", *args, make.number(0.5))
        elif on_setting and args and op not in dialects.TAKES_ANY_NUMBER:
            new = self._lowered(make(op, self._as_array(args[0]), *args[1:]))
        elif op in dialects.DEFINITIONS and not spelled:
            bound = {**dict(zip("ab", args, strict=False)), "axis": axis}
            new = self._lowered(build(dialects.DEFINITIONS[op], bound, make, self.wanted))
        elif op == "detach" and dialects.TEMPLATES[self.dialect][op] == "A":
            new = args[0]
        elif torch and op in dialects.TENSORS_ONLY and sum(x.is_scalar for x in args) == 1:
            array, number = sorted(args, key=lambda x: x.is_scalar)
            if clamp := {"maximum": "clamp_min", "minimum": "clamp_max"}.get(op):
                new = make(clamp, array, number)
            else:
                is_fixed = not self.reading.has_setting(number)
                full = make("full_like", array, number) if is_fixed else self._as_array(number)
                full = make("zeros_like", array) if number.number == 0 else full
                new = make(op, *(full if x is number else x for x in args))
        if term in self.wanted:
            self.wanted.setdefault(new, self.wanted[term])
        self._defined[term] = self._defined[new] = new
        return new

    def _as_array(self, setting: Term) -> Term:
        """A setting as an array, since `math` would refuse one or drop its gradient."""
        if self._like is None:
            raise DoesNotApply
        return self.make("as_array", setting, self._like)

    def _tree(self, term: Term) -> ast.expr:
        held = [name for name, x in self.site.names.items() if x is term]
        if held and term.op != "const":
            return ast.Name(held[-1])
        if term in self._written and self._in_reach(self._written[term][1]):
            return ast.Name(self._written[term][0])
        if term.op == "horner":
            return self._horner(term)
        tree = self._spelled(term)
        source = ast.unparse(tree)
        repeated = self._uses[term] > 1 and term.op != "neg" and not term.is_scalar
        named = term in self.wanted
        parts = toposort([term], stop=self._closed.__contains__)
        indexed = any(x.op == "index" or x in self._variables for x in parts)
        if (named or repeated) and term.args and not indexed:
            name = self.fresh(self.wanted.get(term) or NOUNS.get(term.op, "value"))
            self._line(f"{name} = {source}")
            self._written[term] = name, self.site.statement
            return ast.Name(name)
        return tree

    def _in_reach(self, statement: ast.stmt) -> bool:
        return statement is self.site.statement or statement in self.reading.function.body

    def _line(self, line: str) -> None:
        self.inserted.setdefault(self.site.statement, []).append(line)

    def _spelled(self, term: Term) -> ast.expr:
        if term.op == "const":
            site = self.reading.first_site.get(term)
            written = site and ast.get_source_segment(self.reading.text, site.tree)
            if written and re.fullmatch(r"-?[\d.]+e\d+", written):  # 1e9, and not ten digits
                return ast.parse(repr(term.value), mode="eval").body
            return ast.parse(_number(term.exact), mode="eval").body
        if term.op == "index":
            return ast.Name("k")
        if term.op == "name":
            return self._name(term)
        site = self.site if term is self.site.term else self.reading.first_site.get(term)
        if site and dotted(site.tree) not in site.names and not isinstance(site.tree, ast.Name):
            return self._as_written(site.tree)
        if call := self._as_call(term):
            return call
        op, args = term.op, term.args
        if op in _FLIPPED and args[0].number == 0 and args[1].op == "neg":
            args = args[1].args[0], args[0]
        elif op in _FLIPPED and args[0].is_scalar:
            op, args = _FLIPPED[op], args[::-1]
        template = dialects.TEMPLATES["math" if term.is_scalar else self.dialect].get(op)
        if template is None:
            raise DoesNotApply
        template = re.sub("(, )?AXIS", lambda m: self._axis(term, m[1] or ""), template)
        if len(re.findall(r"\bA\b", template)) > 1:
            self._uses[args[0]] += 2
        letters = re.findall(r"\b[ABC]\b", template)
        operands = {k: self._tree(x) for k, x in zip("ABC", args, strict=False) if k in letters}
        if op in dialects.TAKES_A_LIST and isinstance(items := operands["A"], ast.GeneratorExp):
            operands["A"] = ast.ListComp(items.elt, items.generators)

        def fill(tree: ast.AST) -> ast.AST | None:
            if isinstance(tree, ast.Attribute) and (own := self._imported(tree)):
                return ast.Name(own)
            if isinstance(tree, ast.Name) and tree.id in dialects.MODULES:
                return ast.Name(module_name(dialects.MODULES[tree.id], self.reading.scope))
            return operands.get(tree.id) if isinstance(tree, ast.Name) else None

        tree = substituted(ast.parse(template, mode="eval").body, fill)
        if op == "promote" and self.dialect != "torch":  # one call takes any number of arrays
            tree.args[1:] = tree.args[1].args  # type: ignore[attr-defined]
        return tree  # type: ignore[return-value]

    def _imported(self, function: ast.Attribute) -> str | None:
        """The user's own name for a template's function, if they import it and not its module."""
        scope, module = self.reading.scope, dialects.MODULES.get(dotted(function.value) or "")
        if module is None or module_name(module, scope) in scope.taken:
            return None
        names = (k for k, x in scope.libraries.items() if x == f"{module}.{function.attr}")
        return next(names, None)

    def _as_call(self, term: Term) -> ast.expr | None:
        """A call of a helper, if the term is its result for other operands."""
        for call, result in self.reading.calls.items():
            operands = _operands(self.reading, call)
            if found := _unified(result, term, operands.values()):
                new = {tree: found[x] for tree, x in operands.items() if x in found}
                return self._as_written(call, new)
        return None

    def _axis(self, term: Term, comma: str) -> str:
        axis = term.axis or AxisArguments()
        along, keep = dialects.AXIS_KEYWORDS.get(self.dialect, ("axis", "keepdims"))
        explicit = self.dialect == "jax" and term.op in dialects.LANES
        words = [f"{along}={axis.along}"] * (axis.along is not None or explicit)
        if axis.keep and term.op in dialects.REDUCTIONS:
            words.append(f"{keep}={axis.keep}")
        return comma + ", ".join(words) if words else ""

    def _name(self, term: Term) -> ast.expr:
        """A name, or a copy of it if it has been assigned again since."""
        if term in self._variables and term not in self._open:
            if not isinstance(items := self.reading.elements.get(term), ast.Name):
                raise DoesNotApply
            return ast.Subscript(items, ast.Constant(0))  # as good as any other for its dtype
        if term not in self.reading.overwritten:
            return ast.Name(term.name)
        if term not in self._written:
            name, statement = self.reading.overwritten[term]
            alias = self.fresh(f"{name.rpartition('.')[2]}_in")
            self.inserted.setdefault(statement, []).insert(0, f"{alias} = {name}")
            self._written[term], self.aliases[alias] = (alias, statement), name
        return ast.Name(self._written[term][0])

    def _as_written(self, tree: ast.expr, new: dict[ast.expr, Term] | None = None) -> ast.expr:
        """The expression as it stands, but for the `new` terms of some of its parts."""
        whole = self.reading.at[tree].term
        entered = {x for part in ast.walk(tree) for x in self.reading.binds.get(part, ())}
        entered -= self._open

        def keep(part: ast.AST) -> ast.AST | None:
            site = self.reading.at.get(part)
            if new and isinstance(part, ast.expr) and part in new:
                return self._tree(new[part])
            if site in self.within and part is not tree:
                return self._tree(self.within[site])
            if site and part is not tree and site.term in self.wanted and site.term is not whole:
                return self._tree(site.term)
            if isinstance(part, ast.Constant) and isinstance(part.value, float):
                return ast.Name(ast.get_source_segment(self.reading.text, part) or repr(part.value))
            is_name = isinstance(part, ast.Name) or (site and dotted(site.tree) in site.names)
            if site and is_name and self.site.names.get(ast.unparse(part)) is site.term:
                return part
            return self._tree(site.term) if site and is_name else None

        self._open |= entered
        written = substituted(tree, keep)
        self._open -= entered
        return written  # type: ignore[return-value]

    def _horner(self, term: Term) -> ast.expr:
        """A polynomial, from its variable and its coefficients, lowest first."""
        variable = self._tree(term.args[0])
        last, *others = (_coefficient(x.exact) for x in reversed(term.args[1:]))
        name, weight = self.fresh("series"), self.fresh("coefficient")
        self._line(f"{name} = {last}")
        if len(head := f"for {weight} in [{', '.join(others)}]:") <= _LINE:
            self._line(head)
        else:
            rows = [""]
            for number in others:
                if len(rows[-1] + number) > _LINE - 20:
                    rows.append("")
                rows[-1] += f" {number},"
            for line in (f"for {weight} in [", *(f"   {row}" for row in rows), "]:"):
                self._line(line)
        product = ast.unparse(ast.BinOp(ast.Name(name), ast.Mult(), variable))
        self._line(f"    {name} = {product} + {weight}")
        self._written[term] = name, self.site.statement
        return ast.Name(name)


def _coefficient(value: Fraction) -> str:
    """As a ratio, which a reader can check against a table, unless that is far longer."""
    ratio = str(value).replace("/", " / ")
    return ratio if len(ratio) <= _LONGEST_RATIO else repr(float(value))


def _number(value: Fraction) -> str:
    if abs(value) >= 10**6 and float(short := f"{float(value):.0e}") == value:
        return re.sub(r"e\+0?", "e", short)
    if value.denominator == 1 and abs(value) < 2**53:
        return str(value.numerator)
    decimal, ratio = repr(float(value)), f"{value.numerator} / {value.denominator}"
    return decimal if len(decimal) <= len(ratio) else ratio
