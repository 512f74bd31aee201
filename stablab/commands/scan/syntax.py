"""What a file's source shows without being run: its numerical functions, and if it is a script."""

import ast
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from stablab.commands.scripts import called, top_level

_LIBRARIES = {"numpy", "scipy", "torch", "jax", "math", "flax", "equinox", "einops", "optax"}
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.MatMult)
_METHODS = re.compile(
    r"(sum|mean|var|std|norm|prod|cumsum|cumprod|pow|square|r?sqrt|exp|expm1|log|log1p|logsumexp"
    r"|(log_)?softmax|sigmoid|a?(sin|cos|tan)h?|dot|matmul|mul|div|sub|lerp|addc\w+)_?"
)
# Library functions that only make, move or describe arrays, and so round nothing.
_PLUMBING = re.compile(
    r"(as_?)?(array|tensor)|(zeros|ones|empty|full)(_like)?|arange|from_numpy|is_\w+|shape|ndim|size"
    r"|cat|concat(enate)?|[hv]?stack|split|chunk|reshape|transpose|permute|(un)?squeeze|expand_dims"
    r"|flatten|ravel|device|dtype|[fi]info|no_grad|load\w*|manual_seed|seed|[A-Z]\w*"
)
_NOT_NUMBERS = re.compile(r"(Optional\[)?(str|bytes|bool|(\w+\.)?Path\w*)(\]| \| None)?")
_CONVERTING = re.compile(r"as(any|contiguous|fortran)?array|check_array")
_ARRAY_LIKE = re.compile(r"^\w+ : .*array[-_]like", re.MULTILINE)
_RULE = re.compile(r"def(jvp|vjp)")

Function = ast.FunctionDef


@dataclass(frozen=True)
class Definition:
    """A function, a method such as `Class.method`, or a class whose instances are called."""

    name: str
    calls: frozenset[str]  # the last names of what it calls
    saves: bool  # it calls `torch.save`, which writes from compiled code
    is_autograd: bool  # a `torch.autograd.Function`


def definitions(tree: ast.Module) -> list[Definition]:
    """The functions that compute with their parameters, or pass them to others that may."""
    source = _Source(tree)
    functions = dict(_functions(tree, source.autograd))
    numerical = {name for name, function in functions.items() if source.computes(function)}
    while callers := {
        name
        for name, function in functions.items()
        if name not in numerical and _has_inputs(function) and _has_result(function)
        if source.calls(function) & {own.rpartition(".")[2] for own in numerical}
    }:
        numerical |= callers
    found = []
    for name, function in ((k, x) for k, x in functions.items() if k in numerical):
        own = re.sub(r"\.(forward|__call__)$", "", name)
        calls = source.run_by(own) - {own} if own in source.autograd else source.calls(function)
        found.append(Definition(own, calls, _saves(function), own in source.autograd))
    return found


def _functions(tree: ast.Module, autograd: Collection[str]) -> Iterator[tuple[str, Function]]:
    """Its functions and methods, but for custom derivatives, which their owners run."""
    calls = [x.value for x in top_level(tree.body) if isinstance(x, ast.Expr)]
    defining = [x for x in calls if isinstance(x, ast.Call) and _RULE.search(called(x))]
    rules = {ast.unparse(rule) for call in defining for rule in call.args}
    for statement in top_level(tree.body):
        if isinstance(statement, Function):
            is_rule = any(_RULE.search(ast.unparse(x)) for x in statement.decorator_list)
            if not (is_rule or statement.name in rules):
                yield statement.name, statement
        elif isinstance(statement, ast.ClassDef):
            is_autograd = statement.name in autograd
            for method in (x for x in statement.body if isinstance(x, Function)):
                is_special = method.name.startswith("__") and method.name != "__call__"
                is_property = any("setter" in ast.unparse(x) for x in method.decorator_list)
                if not (is_special or is_property or (is_autograd and method.name != "forward")):
                    yield f"{statement.name}.{method.name}", method


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _saves(function: Function) -> bool:
    saving = (x for x in ast.walk(function) if isinstance(x, ast.Call) and called(x) == "save")
    return any(re.search(r"torch\.(jit\.)?save$", ast.unparse(x.func)) for x in saving)


def _inputs(function: Function) -> list[ast.arg]:
    own = function.args
    every = [*own.posonlyargs, *own.args, *own.kwonlyargs, *filter(None, [own.vararg])]
    typed = ((x, ast.unparse(x.annotation) if x.annotation else "") for x in every)
    return [x for x, t in typed if x.arg not in ("self", "cls") and not _NOT_NUMBERS.fullmatch(t)]


def _has_inputs(function: Function) -> bool:
    return bool(_inputs(function))


def _shows_arrays(function: Function) -> bool:
    """Whether it documents an array-like parameter or converts one, as wrappers of C do."""
    names = {x.arg for x in _inputs(function)}
    for node in ast.walk(function):
        match node:
            case ast.Call(args=[ast.Name(name), *_]) if name in names:
                if _CONVERTING.fullmatch(called(node)):
                    return True
    return bool(_ARRAY_LIKE.search(ast.get_docstring(function) or ""))


def _has_result(function: Function) -> bool:
    """Whether it returns something that may be numbers, or may change an array in place."""
    if function.returns and _NOT_NUMBERS.fullmatch(ast.unparse(function.returns)):
        return False
    for node in ast.walk(function):
        match node:
            case ast.Yield() | ast.YieldFrom():
                return False
    for node in ast.walk(function):
        match node:
            case ast.Return(value) if value and not isinstance(value, ast.Constant | ast.JoinedStr):
                return True
            case ast.AugAssign(ast.Name() | ast.Subscript()) | ast.Assign([ast.Subscript()]):
                return True
            case ast.Call(ast.Attribute(attr=name)) if re.fullmatch(r"[a-z]\w*[a-z]_", name):
                return True
            case ast.keyword("out"):
                return True
    return False


class _Source:
    """The names that one file imports, and its `torch.autograd.Function` classes."""

    def __init__(self, tree: ast.Module) -> None:
        self.libraries: set[str] = set()
        self.imported: set[str] = set()  # from anywhere else, so perhaps numerical helpers
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                is_relative = isinstance(node, ast.ImportFrom) and node.level > 0
                for alias in node.names:
                    package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                    name = alias.asname or alias.name.partition(".")[0]
                    if package in _LIBRARIES and not is_relative:
                        self.libraries.add(name)
                    elif package not in sys.stdlib_module_names or is_relative:
                        self.imported.add(name)
        self.autograd: dict[str, ast.ClassDef] = {}
        self._aliases: dict[str, str] = {}  # as in `relu = ReLU.apply`
        for statement in top_level(tree.body):
            match statement:
                case ast.ClassDef(name, bases):
                    names = map(_last_name, bases)
                    if any(x.endswith("Function") or x in self.autograd for x in names):
                        self.autograd[name] = statement
                case ast.Assign([ast.Name(name)], value) if applied := self._applied(value):
                    self._aliases[name] = applied

    def _applied(self, callee: ast.expr) -> str | None:
        """The autograd Function that calling this runs, as far as the file shows it."""
        match callee:
            case ast.Name(name):
                return self._aliases.get(name)
            case ast.Attribute(owner, "apply"):
                name, root = _last_name(owner), ast.unparse(owner).partition(".")[0]
                is_class = root in self.imported and re.fullmatch(r"_*[A-Z]\w*", name)
                return name if name in self.autograd or is_class else None
        return None

    def calls(self, code: ast.AST) -> frozenset[str]:
        """The last names of what it calls. `Name.apply` calls that class, and its bases."""
        found = set()
        for call in (x for x in ast.walk(code) if isinstance(x, ast.Call)):
            applied = self._applied(call.func)
            found |= self._lineage(applied) if applied else {called(call)}
        return frozenset(found)

    def run_by(self, name: str) -> frozenset[str]:
        """An autograd Function's bases, and what any of its methods calls."""
        return self.calls(self.autograd[name]) | self._lineage(name)

    def _lineage(self, name: str) -> set[str]:
        names = {name}
        for own, definition in reversed(self.autograd.items()):  # a base is defined earlier
            if own in names:
                names.update(map(_last_name, definition.bases))
        return names

    def computes(self, function: Function) -> bool:
        if not (_has_inputs(function) and _has_result(function)):
            return False
        types = " ".join(ast.unparse(x.annotation) for x in _inputs(function) if x.annotation)
        takes_arrays = bool(re.search("Tensor|Array|ndarray", types)) or function.name == "forward"
        takes_arrays |= _shows_arrays(function)
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        has_text = any(isinstance(x, ast.JoinedStr) for x in nodes)
        for node in nodes:
            match node:
                case ast.BinOp(left, operator, right) | ast.AugAssign(left, operator, right):
                    numbers = [x.value for x in (left, right) if isinstance(x, ast.Constant)]
                    is_text = any(isinstance(x, str | bytes) for x in numbers)
                    is_likely = self.libraries or takes_arrays or "float" in types or not has_text
                    if isinstance(operator, _ARITHMETIC) and is_likely and not is_text:
                        return True
                case ast.Call(callee) if self._applied(callee):
                    return True
                case ast.Call(callee):
                    name, root = called(node), ast.unparse(callee).partition(".")[0]
                    is_helper = takes_arrays and (root in self.imported or root == "self")
                    if (
                        _METHODS.fullmatch(name)
                        and isinstance(callee, ast.Attribute)
                        and self.libraries
                    ):
                        return True
                    if (root in self.libraries or is_helper) and not _PLUMBING.fullmatch(name):
                        return True
        return False
