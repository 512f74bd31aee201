"""Reading a function's source as terms, through its temporaries and its library's spellings.

The reading may be wrong, as when `a.T` is taken for a matrix's transpose. That only costs time,
because every rewrite is verified by running it.
"""

import ast
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from stablab.commands.fix import idioms
from stablab.commands.fix.dialects import ARITY, LANES, LIBRARIES, REDUCTIONS, SYNONYMS
from stablab.commands.fix.terms import AxisArguments, Term, Terms
from stablab.graph.node import toposort
from stablab.graph.patterns import OPERATORS

_OPERATORS = {tree: op for tree, op in OPERATORS.items() if op != "or"}
_OPERATORS |= {ast.MatMult: "matmul", ast.BitAnd: "both", ast.NotEq: "ne"}
_REVERSED: dict[type, str] = {ast.Gt: "lt", ast.GtE: "le"}
_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEEPEST_CALL = 3  # helpers within helpers that are read through
_BOUNDS = {"min": 1, "a_min": 1, "max": 2, "a_max": 2}


@dataclass(frozen=True, eq=False)
class Scope:
    """What a function's names mean."""

    framework: str
    libraries: Mapping[str, str]  # "np" is "numpy", and "gammaln" is "scipy.special.gammaln"
    numbers: Mapping[str, float]  # settings and global constants
    settings: frozenset[str]
    taken: frozenset[str]  # global names
    integers: frozenset[str] = frozenset()
    helpers: dict[str, "Scope"] = field(default_factory=dict)  # those that it calls, by name
    path: tuple[int | str, ...] = (0,)  # its place in the text, then the names of nested functions
    file: str = ""
    objects: frozenset[str] = frozenset()  # neither arrays nor settings: `self`, lists, functions
    attributes: frozenset[str] = frozenset()  # of those, the numbers and arrays: "self.eps"


@dataclass(eq=False)
class Site:
    """One expression, where it stands."""

    tree: ast.expr
    term: Term
    statement: ast.stmt
    names: Mapping[str, Term]  # what each local holds just before the statement
    parent: "Site | None" = None


@dataclass(frozen=True)
class _Caller:
    """The call through which a helper is read."""

    reading: "Reading"
    values: Mapping[str, Term]  # of the helper's parameters
    sources: Mapping[str, str]  # the same, as the caller spells them
    depth: int


@lru_cache(maxsize=256)
def parsed(text: str) -> ast.Module:
    """A text's syntax tree, which is shared and must not be changed."""
    return ast.parse(text)


def function_in(text: str, scope: Scope) -> ast.FunctionDef:
    first, *names = scope.path
    function = parsed(text).body[int(first)]
    for name in names:
        inner = (x for part in ast.iter_child_nodes(function) for x in ast.walk(part))
        function = next(x for x in inner if isinstance(x, ast.FunctionDef) and x.name == name)
    assert isinstance(function, ast.FunctionDef)
    return function


class Reading:
    """The terms and sites of one function, among those that a text defines.

    A call of one of the others has the term of that function's result.
    """

    def __init__(self, text: str, scope: Scope, caller: _Caller | None = None) -> None:
        self.text, self.scope, self._caller = text, scope, caller
        self.make: Terms = caller.reading.make if caller else Terms()
        self.function = function = function_in(text, scope)
        self.calls: dict[ast.Call, Term] = {}  # of the helpers that were read through
        self.binds: dict[ast.AST, list[Term]] = {}  # a comprehension's or a lambda's variables
        self.elements: dict[Term, ast.expr] = {}  # what such a variable runs over
        self._tuples: dict[ast.AST, list[Term]] = {}  # the results of helpers that have several
        self.sites: list[Site] = []
        self.at: dict[ast.AST, Site] = {}
        self.first_site: dict[Term, Site] = {}
        self.returns: list[Site] = []
        self.unused: set[ast.stmt] = set()  # assignments that nothing reads
        self.overwritten: dict[Term, tuple[str, ast.stmt]] = {}
        self.on_numbers = False  # whether it passes its arguments to `math`
        self.libraries = dict(scope.libraries)
        self._assigned: dict[str, ast.stmt] = {}
        self._names: dict[str, Term] = {}
        own = function.args
        for name in (p.arg for p in (*own.posonlyargs, *own.args, *own.kwonlyargs)):
            self._names[name] = self._leaf(name, name in scope.settings)
        arrays = (k for k, x in self._names.items() if not x.is_scalar and k not in scope.objects)
        self.arguments = {name: self._names[name] for name in arrays}
        self._names |= caller.values if caller else {}
        for name in sorted(scope.attributes):
            self._names[name] = self._attribute(name)
        self._block(function.body)
        self.unused |= _never_read(function)
        declared = (x for x in ast.walk(function) if isinstance(x, ast.Global | ast.Nonlocal))
        outer = {name for x in declared for name in x.names}
        self.unused = {x for x in self.unused if outer.isdisjoint(_changed(x))}

    def has_setting(self, term: Term) -> bool:
        """Whether it depends on a setting, which a caller may pass as an array."""
        parts = toposort([term], stop=lambda x: x.op == "count")
        return any(x.op == "name" and x.name in self.scope.settings for x in parts)

    def _leaf(self, name: str, is_setting: bool) -> Term:
        known = {"value": self.scope.numbers[name]} if name in self.scope.numbers else {}
        if self._caller and self._caller.reading.scope.file != self.scope.file:
            return self.make.raw("opaque", key=(self.scope.file, name), scalar=is_setting, **known)
        return self.make.raw("name", key=name, name=name, scalar=is_setting, **known)

    def _attribute(self, name: str) -> Term:
        root = name.partition(".")[0]
        if self._caller and self._caller.sources.get(root, root) != root:  # another object's
            return self.make.raw("opaque", key=object(), scalar=name in self.scope.numbers)
        return self._leaf(name, name in self.scope.numbers)

    def _unknown(self, name: str, is_scalar: bool = False) -> Term:
        """The value of a local that cannot be followed. A helper's has no name in its caller."""
        op = "opaque" if self._caller else "name"
        return self.make.raw(op, key=object(), name=name, scalar=is_scalar)

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement = statement
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    self._bind(name, self._read(value), statement)
                    self._assigned[name] = statement
                    self.unused.add(statement)
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(
                    values
                ) and all(isinstance(x, ast.Name) for x in targets):
                    for target, term in zip(targets, [*map(self._read, values)], strict=True):
                        self._bind(ast.unparse(target), term, statement)
                case ast.Assign([ast.Tuple(targets)], ast.Call() as call):
                    self._read(call)
                    self._use(targets)
                    self._forget(statement)
                    for target, term in zip(targets, self._tuples.get(call, ()), strict=False):
                        if isinstance(target, ast.Name) and len(targets) == len(self._tuples[call]):
                            self._bind(target.id, term, statement)
                case ast.AugAssign(ast.Name(name), operator, value) if (
                    type(operator) in _OPERATORS and name in self._names
                ):
                    self._use([statement])
                    operands = [self._names[name], self._read(value)]
                    self._bind(name, self._apply(_OPERATORS[type(operator)], operands), statement)
                    if name in self._assigned:  # otherwise it changes the caller's array
                        self._assigned[name] = statement
                        self.unused.add(statement)
                case ast.Return(ast.expr() as value):
                    self._read(value)
                    self.returns += [self.at[part] for part in _results(value)]
                case ast.Import() | ast.ImportFrom():
                    self.libraries |= imported(statement)
                case ast.With(_, body):
                    self._use(statement.items)
                    self._block(body)
                case ast.If() | ast.For() | ast.While() | ast.Try():
                    self._branches(statement)
                case _:
                    if isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr):
                        self._read(statement.value)
                    self._use([statement])
                    self._forget(statement)

    def _branches(self, statement: ast.If | ast.For | ast.While | ast.Try) -> None:
        self._use([statement])
        if not isinstance(statement, ast.If):
            self._forget(statement)
        if isinstance(statement, ast.For) and _counts(statement.iter):
            for name in _changed(statement.target):
                self._bind(name, self._unknown(name, is_scalar=True), statement)
        before = self._names
        for block in (statement.body, statement.orelse):
            self._names = before
            self._block(block)
            self.unused -= {self._assigned.get(name) for name in _changed(statement)}
        self._names = before
        self._forget(statement)

    def _bind(self, name: str, term: Term, statement: ast.stmt) -> None:
        if name in self._names:
            self.overwritten.setdefault(self._names[name], (name, statement))
        self._names = {**self._names, name: term}

    def _forget(self, statement: ast.stmt) -> None:
        for name in _changed(statement):
            self._bind(name, self._unknown(name), statement)

    def _use(self, trees: Iterable[ast.AST]) -> None:
        names = {x.id for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Name)}
        self.unused -= {self._assigned.get(name) for name in names}

    def _read(self, tree: ast.expr) -> Term:
        if tree in self.at:
            return self.at[tree].term
        first_inner = len(self.sites)
        idiom = idioms.meaning(tree, self._read, self.make)
        term = idiom or self._meaning(tree) or self._opaque(tree)
        site = self.at[tree] = Site(tree, term, self._statement, self._names)
        for inner in self.sites[first_inner:]:
            inner.parent = inner.parent or site
        self.sites.append(site)
        self.first_site.setdefault(term, site)
        return term

    def _opaque(self, tree: ast.expr) -> Term:
        self._use([tree])
        if isinstance(tree, _OWN_SCOPE):
            return self._in_own_scope(tree)
        parts: list[ast.AST] = []
        if isinstance(tree, ast.Subscript):  # an index is not a number to rewrite or widen
            parts = [tree.value]
        elif isinstance(tree, ast.Call):
            method = isinstance(tree.func, ast.Attribute) and not self.library_name(tree.func)
            parts = [*([tree.func.value] if method else []), *tree.args]  # type: ignore[attr-defined]
            parts += [keyword.value for keyword in tree.keywords]
            parts += [tree.func] * isinstance(tree.func, ast.Lambda | ast.Call)  # as in vmap(f)(x)
        elif not isinstance(tree, ast.JoinedStr):
            parts = list(ast.iter_child_nodes(tree))
        args = [self._read(part) for part in parts if isinstance(part, ast.expr)]
        plain = isinstance(tree, ast.Constant) or (bool(args) and all(x.is_scalar for x in args))
        names = (self._names.get(x.id) for x in ast.walk(tree) if isinstance(x, ast.Name))
        key = (ast.dump(tree), *names) if args or plain else object()
        return self.make.raw("opaque", *args, key=key, scalar=plain and not _is_call(tree))

    def _in_own_scope(self, tree: ast.expr) -> Term:
        """A comprehension or a lambda, whose body is read with its variables."""
        outer, variables = self._names, self.binds.setdefault(tree, [])

        def bind(name: str, is_scalar: bool = False) -> Term:
            variables.append(term := self._unknown(name, is_scalar))
            self._names = {**self._names, name: term}
            return term

        if isinstance(tree, ast.Lambda):
            for parameter in (x for x in ast.walk(tree.args) if isinstance(x, ast.arg)):
                bind(parameter.arg)
        for loop in getattr(tree, "generators", ()):
            for name in _changed(loop.target):
                self.elements[bind(name, _counts(loop.iter))] = loop.iter
        bodies = (getattr(tree, name, None) for name in ("body", "elt", "value"))
        body = self._read(next(filter(None, bodies)))
        self._names = outer
        return self.make.raw("opaque", body, key=object(), scalar=False)

    def _through_helper(self, call: ast.Call) -> Term | None:
        """The result of a helper that has one `return`, in terms of what it is given."""
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        scope, depth = self.scope.helpers.get(name), self._caller.depth if self._caller else 0
        if scope is None or depth >= _DEEPEST_CALL or self._is_librarys(call.func):
            return None
        helper = function_in(self.text, scope)
        returns = [x for x in ast.walk(helper) if isinstance(x, ast.Return)]
        if returns != helper.body[-1:] or (given := _given(call, helper)) is None:
            return None
        own = {*call.args, *(x.value for x in call.keywords), getattr(call.func, "value", None)}
        self._use([call.func])
        values = {k: self._read(x) for k, x in given.items() if x in own}
        for parameter, default in given.items():
            if default not in own:
                number = scope.numbers.get(parameter)
                is_number = type(number) in (int, float) and math.isfinite(number or 0)
                unknown = self.make.raw("opaque", key=object(), scalar=True)
                values[parameter] = self.make.number(number or 0) if is_number else unknown
        sources = {k: self._source(x) if x in own else ast.unparse(x) for k, x in given.items()}
        inner = Reading(self.text, scope, _Caller(self, values, sources, depth + 1))
        results = [site.term for site in inner.returns]
        if isinstance(returns[0].value, ast.Tuple):
            self._tuples[call] = results
        elif results and results[0].op != "opaque" and results[0] not in values.values():
            return self.calls.setdefault(call, results[0])
        return None

    def _is_librarys(self, tree: ast.expr) -> bool:
        return (self.library_name(tree) or "").partition(".")[0] in LIBRARIES

    def _source(self, tree: ast.expr) -> str:
        """An axis or the like, as the outermost caller would write it."""
        source = ast.unparse(tree)
        return self._caller.sources.get(source, source) if self._caller else source

    def _meaning(self, tree: ast.expr) -> Term | None:
        match tree:
            case ast.Attribute() if dotted(tree) in self._names:
                self._use([tree])
                return self._names[ast.unparse(tree)]
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                return self.make.number(value) if abs(value) < 1e308 else None
            case ast.Name(name) if name in self._names:
                self._use([tree])
                return self._names[name]
            case ast.Name() | ast.Attribute() if (self.library_name(tree) or "").endswith(".pi"):
                return self.make.raw("pi", value=math.pi, scalar=True)
            case ast.Name(name):
                return self._leaf(name, name in self.scope.numbers)
            case ast.UnaryOp(ast.USub(), operand):
                return self.make("neg", self._read(operand))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [self._read(a), self._read(b)])
            case ast.Compare(a, [op], [b]) if type(op) in _REVERSED:
                return self.make(_REVERSED[type(op)], *reversed([self._read(a), self._read(b)]))
            case ast.Attribute(ast.Call() as call, "values") | ast.Subscript(
                ast.Call() as call, ast.Constant(0)
            ) if self.scope.framework == "torch" and self._read(call).op == "max":
                return self._read(call)
            case (
                ast.Attribute(array, "size")
                | ast.Subscript(ast.Attribute(array, "shape"))
                | ast.Call(ast.Name("len"), [array])
                | ast.Call(ast.Attribute(array, "size" | "numel"))
            ) if not self.library_name(array):
                return self.make.raw("count", self._read(array), key=ast.dump(tree), scalar=True)
            case ast.Call():
                return self._through_helper(tree) or self._call(tree)
        return None

    def library_name(self, tree: ast.expr) -> str | None:
        if isinstance(tree, ast.Attribute):
            base = self.library_name(tree.value)
            return base and f"{base}.{tree.attr}"
        if isinstance(tree, ast.Name) and tree.id not in self._names:
            builtin = f"builtins.{tree.id}" if tree.id in ("abs", "pow", "sum") else None
            return self.libraries.get(tree.id, builtin)
        return None

    def _call(self, call: ast.Call) -> Term | None:
        name, operands = self.library_name(call.func), list(call.args)
        if name is None and isinstance(call.func, ast.Attribute):
            name, operands = call.func.attr, [call.func.value, *operands]
        elif name is None or name.partition(".")[0] not in LIBRARIES:
            return None
        if not operands or any(isinstance(x, ast.Starred) for x in operands):
            return None
        last = name.rpartition(".")[2]
        op, keywords = SYNONYMS.get(last, last), {k.arg or "": k.value for k in call.keywords}
        if op in REDUCTIONS | LANES:
            return self._reduction(op, name, operands, keywords)
        if op == "clip":
            return self._clip(operands, keywords)
        if last in ("clamp_min", "clamp_max"):
            operands, keywords = [*operands, *keywords.values()], {}
        if ARITY.get(op) != len(operands) or keywords:
            return None
        args = [self._read(x) for x in operands]
        self.on_numbers |= name.startswith("math.") and not all(x.is_scalar for x in args)
        return self._apply(op, args)

    def _apply(self, op: str, args: list[Term]) -> Term:
        make = self.make
        match op:
            case "dot":
                return make("sum", make("mul", *args), axis=AxisArguments())
            case "rsqrt":
                return make("div", make.number(1), make("sqrt", *args))
            case "reciprocal":
                return make("div", make.number(1), *args)
            case "relu":
                return make("maximum", *args, make.number(0))
        return make(op, *args)

    def _clip(self, operands: list[ast.expr], keywords: Mapping[str, ast.expr]) -> Term | None:
        if not keywords.keys() <= _BOUNDS.keys():
            return None
        given = dict(enumerate(operands)) | {_BOUNDS[k]: x for k, x in keywords.items()}
        terms = {n: self._read(x) for n, x in sorted(given.items()) if ast.unparse(x) != "None"}
        op = {(0, 1): "maximum", (0, 2): "minimum", (0, 1, 2): "clip"}.get(tuple(terms))
        return self.make(op, *terms.values()) if op else None

    def _reduction(
        self, op: str, name: str, operands: list[ast.expr], keywords: dict[str, ast.expr]
    ) -> Term | None:
        array, *rest = operands
        self._use([*rest, *keywords.values()])
        if op == "norm":
            order = rest.pop(0) if rest else keywords.pop("ord", None) or keywords.pop("p", None)
            if order is not None and ast.unparse(order) not in ("2", "2.0", "None"):
                return None
        if op == "max" and rest and not (other := self._read(rest[0])).is_scalar:
            return self.make("maximum", self._read(array), other)
        if op == "max" and "initial" in keywords:
            is_size = self._read(array).op == "abs"
            if re.fullmatch("0" if is_size else r"-\w+\.inf", ast.unparse(keywords["initial"])):
                del keywords["initial"]  # it matters only for an empty row
        texts = dict(zip(("axis", "keepdims"), map(self._source, rest), strict=False))
        for keyword, value in keywords.items():
            own = {"dim": "axis", "keepdim": "keepdims"}.get(keyword, keyword)
            texts[own] = self._source(value)
        if not texts.keys() <= {"axis", "keepdims"}:
            return None
        default = "-1" if op in LANES and name.startswith("jax.nn") else None
        along, keep = texts.get("axis", default), texts.get("keepdims")
        axis = AxisArguments(None if along == "None" else along, None if keep == "False" else keep)
        term = self._read(array)
        if op in LANES:
            axis = AxisArguments(axis.along, "True" if axis.along else None)
        return None if term.number is not None else self.make(op, term, axis=axis)


def _is_call(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Call) and ast.unparse(tree.func) not in ("float", "int")


def dotted(tree: ast.expr) -> str | None:
    """A name such as `self.config.eps`; None for any other expression."""
    if isinstance(tree, ast.Attribute):
        return (owner := dotted(tree.value)) and f"{owner}.{tree.attr}"
    return tree.id if isinstance(tree, ast.Name) else None


def _counts(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Call) and dotted(tree.func) == "range"


def _results(value: ast.expr) -> list[ast.expr]:
    """What a function returns, out of its tuples, as in a scan's `(a, b), None`."""
    if isinstance(value, ast.Tuple):
        return [x for part in value.elts for x in _results(part)]
    return [] if isinstance(value, ast.Constant) and value.value is None else [value]


def _given(call: ast.Call, helper: ast.FunctionDef) -> dict[str, ast.expr] | None:
    """What each of a helper's parameters is in a call; None if that is not plain."""
    own, args = helper.args, list(call.args)
    names = [p.arg for p in (*own.posonlyargs, *own.args)]
    if isinstance(call.func, ast.Attribute) and names[:1] in (["self"], ["cls"]):
        args.insert(0, call.func.value)
    given = dict(zip(reversed(names), reversed(own.defaults), strict=False))
    given |= {p.arg: x for p, x in zip(own.kwonlyargs, own.kw_defaults, strict=True) if x}
    given |= dict(zip(names, args, strict=False))
    given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
    is_plain = not (own.vararg or own.kwarg or any(isinstance(x, ast.Starred) for x in args))
    is_whole = given.keys() == {*names, *(p.arg for p in own.kwonlyargs)}
    return given if is_plain and is_whole and len(args) <= len(names) else None


def _never_read(function: ast.FunctionDef) -> set[ast.stmt]:
    """The assignments, in loops and branches too, to a name that the function never reads."""
    trees = list(ast.walk(function))
    read = {x.id for x in trees if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)}
    read |= {dotted(x.target) or "" for x in trees if isinstance(x, ast.AugAssign)}
    return {
        x
        for x in trees
        if isinstance(x, ast.Assign)
        for names in [[y for target in x.targets for y in getattr(target, "elts", [target])]]
        if all(isinstance(y, ast.Name) and y.id not in read for y in names)
    }


def _changed(statement: ast.AST) -> list[str]:
    """The names that a statement may assign, or whose arrays it may change in place."""
    found = []
    for tree in ast.walk(statement):
        match tree:
            case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), _, ast.Store()):
                found.append(name)
            case ast.Attribute(ctx=ast.Store()) if own := dotted(tree):
                found.append(own)
            case ast.Call(ast.Attribute(ast.Name(name), method)) if method.endswith("_"):
                found.append(name)
    return list(dict.fromkeys(found))


def imported(statement: ast.Import | ast.ImportFrom) -> dict[str, str]:
    """The full name behind each name that an import binds."""
    if isinstance(statement, ast.ImportFrom):
        return {x.asname or x.name: f"{statement.module}.{x.name}" for x in statement.names}
    tops = {x: x.name.partition(".")[0] for x in statement.names}
    return {x.asname or top: x.name if x.asname else top for x, top in tops.items()}
