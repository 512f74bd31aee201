"""Putting proxies where the user's code will look, for the length of one trace.

Only the user's own namespaces change, so libraries keep the real NumPy. The search follows the
names that the code mentions. What it misses gets the real function, and the tracer then refuses.
"""

import builtins
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import RLock
from types import FunctionType, MethodType, ModuleType
from typing import Any

from stablab.tracing.numpy.proxies import BUILTINS, proxy
from stablab.tracing.numpy.recording import ACTIVE, NumpyRecorder
from stablab.tracing.numpy.values import Traced
from stablab.tracing.source import content_of, is_users, names_in

_ONE_AT_A_TIME = RLock()
_LONGEST_CONTAINER = 100  # longer ones hold data, not functions


def _is_users_module(module: Any) -> bool:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and is_users(file)


class _Patches:
    def __init__(self, state: NumpyRecorder, undo: ExitStack) -> None:
        self._state, self._undo = state, undo
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}

    def visit(self, x: Any, names: frozenset[str] = frozenset()) -> None:
        """Follow `x`, as reached from code that mentions `names`."""
        kind = type(x)
        key = (id(x), frozenset() if kind is FunctionType else names)
        if key in self._seen or issubclass(kind, Traced):
            return
        self._seen[key] = x
        if kind is FunctionType:
            self._function(x)
        elif kind is ModuleType:
            if _is_users_module(x):
                self._namespace(vars(x), names)
        elif kind is dict:
            if len(x) <= _LONGEST_CONTAINER:
                self._namespace(x, names, list(x))
        elif kind in (list, tuple):
            self._all(x[:_LONGEST_CONTAINER], names)
        elif issubclass(kind, partial):
            self._all([x.func, x.args, x.keywords], names)
        elif kind is MethodType:
            mentioned = names_in(x.__code__) if hasattr(x, "__code__") else names
            self._all([x.__func__, x.__self__], mentioned)
        elif kind is property:
            self.visit(x.fget)
        else:
            self._object(x, names)

    def _all(self, items: Any, names: frozenset[str]) -> None:
        for item in items:
            self.visit(item, names)

    def _object(self, x: Any, names: frozenset[str]) -> None:
        own = getattr(x, "__dict__", None)
        if type(own) is dict:
            self.visit(own.get("__wrapped__", own.get("pyfunc")))
        for kind in x.__mro__ if isinstance(x, type) else type(x).__mro__:
            members = (
                [getattr(m, "__func__", m) for m in vars(kind).values()]
                if _is_users_class(kind)
                else []
            )
            for member in members:
                self.visit(member)
                if type(own) is dict and type(member) is FunctionType:
                    self._namespace(own, names_in(member.__code__))

    def _function(self, function: FunctionType) -> None:
        self.visit(vars(function).get("__wrapped__"))
        if not is_users(function.__code__.co_filename):
            for cell in function.__closure__ or ():  # a wrapper, around the user's own perhaps
                if callable(content := content_of(cell)):
                    self.visit(content)
            return
        names, namespace = names_in(function.__code__), function.__globals__
        self._state.casts_by_dtype |= "type" in names
        for name in (names & BUILTINS.keys()) - namespace.keys():
            namespace[name] = proxy(BUILTINS[name])
            self._undo.callback(namespace.pop, name, None)
        self._namespace(namespace, names)
        for cell in function.__closure__ or ():
            self._replace(content_of(cell), partial(setattr, cell, "cell_contents"), names)
        self.visit(function.__kwdefaults__, names)
        if defaults := function.__defaults__:
            self._all(defaults, names)
            function.__defaults__ = tuple(map(proxy, defaults))
            self._undo.callback(setattr, function, "__defaults__", defaults)

    def _namespace(
        self, namespace: dict[Any, Any], names: frozenset[str], keys: Any = None
    ) -> None:
        for key in names & namespace.keys() if keys is None else keys:
            self._replace(namespace[key], partial(namespace.__setitem__, key), names)

    def _replace(self, x: Any, put: Callable[[Any], None], names: frozenset[str]) -> None:
        replacement = proxy(x)
        if replacement is x or callable(x):  # np.vectorize has the user's function inside
            self.visit(x, names)
        if replacement is not x:
            put(replacement)
            self._undo.callback(put, x)

    def wrapped_by(self, wrapper: Any) -> None:
        """Cover a library function that is itself the target, with only its settings bound."""
        inner = getattr(wrapper, "__wrapped__", None)
        for cell in getattr(wrapper, "__closure__", None) or ():
            if inner is not None and content_of(cell) is inner:
                cell.cell_contents = _with_stand_in(inner)
                self._undo.callback(setattr, cell, "cell_contents", inner)

    def imports(self) -> None:
        """Cover the imports that stand inside functions."""
        real = builtins.__import__

        def importing(
            name: str, globals: Any = None, locals: Any = None, *rest: Any, **kw: Any
        ) -> Any:
            module = real(name, globals, locals, *rest, **kw)
            # An import statement passes globals and a fromlist of None or a tuple; C passes a list.
            statement = len(rest) == 2 and type(rest[0]) is not list and locals is not globals
            if not statement or ACTIVE.get() is not self._state:
                return module
            code = sys._getframe(1).f_code
            if not is_users(code.co_filename):
                return module
            self.visit(module, names_in(code))
            return proxy(module)

        builtins.__import__ = importing
        self._undo.callback(setattr, builtins, "__import__", real)


def _is_users_class(kind: type) -> bool:
    """Whether its methods are the user's. Its module may not be in sys.modules."""
    members = (getattr(x, "__func__", x) for x in vars(kind).values())
    return kind.__module__ != "builtins" and any(
        type(x) is FunctionType and is_users(x.__code__.co_filename) for x in members
    )


def _with_stand_in(function: Any) -> Any:
    if isinstance(function, partial):
        return partial(_with_stand_in(function.func), *function.args, **function.keywords)
    return proxy(function)


@contextmanager
def patched(function: Callable[..., Any], state: NumpyRecorder) -> Iterator[Callable[..., Any]]:
    """Make `state` the active trace, and give the function to call."""
    with _ONE_AT_A_TIME, ExitStack() as undo:
        patches = _Patches(state, undo)
        patches.visit(function)
        patches.wrapped_by(function)
        patches.imports()
        undo.callback(ACTIVE.reset, ACTIVE.set(state))
        yield _with_stand_in(function)
