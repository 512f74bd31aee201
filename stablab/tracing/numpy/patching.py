"""Putting proxies where the user's code will look, for the length of one trace.

The search follows the names that the code mentions. What it misses gets the real function, and the
tracer then refuses. A library is too large to search, so each of its functions is patched as it is
entered. NumPy's own namespaces never change.
"""

import builtins
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from threading import RLock
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from stablab.tracing.numpy.proxies import BUILTINS, TracingDtype, is_compiled, proxy
from stablab.tracing.numpy.recording import ACTIVE, NumpyRecorder
from stablab.tracing.numpy.values import Traced
from stablab.tracing.source import content_of, is_library, is_users, names_in

_ONE_AT_A_TIME = RLock()
_ISDTYPE = getattr(np.isdtype, "__code__", None)
_LONGEST_CONTAINER = 100  # longer ones hold data, not functions

_Change = Callable[[dict[str, Any]], None]
_ON_ENTRY: dict[tuple[Any, str], _Change] = {}


def on_entry(module: str, functions: str) -> Callable[[_Change], _Change]:
    """Register a change to the arguments of a library's functions, made as a trace enters them."""

    def register(change: _Change) -> _Change:
        _ON_ENTRY.update({(module, name): change for name in functions.split()})
        return change

    return register


def _file_of(module: Any) -> str:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) else "<frozen>"


@cache
def _is_followed(file: str) -> bool:
    return is_library(file) or is_users(file)


class _Patches:
    def __init__(self, state: NumpyRecorder, undo: ExitStack) -> None:
        self._state, self._undo = state, undo
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}
        self._entered: set[tuple[int, int]] = set()
        self._following = False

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
            self._notice(file := _file_of(x))
            if not file.endswith(".py"):  # compiled code cannot take a traced constant
                names = frozenset(k for k in names if is_compiled(vars(x).get(k)))
            if _is_followed(file) and proxy(x) is x:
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
            if self._notice(_file_of(sys.modules.get(str(kind.__module__)))):
                continue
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
        if not _is_followed(file := function.__code__.co_filename):
            for cell in function.__closure__ or ():  # a wrapper, around the user's own perhaps
                if callable(content := content_of(cell)):
                    self.visit(content)
            return
        names = names_in(function.__code__)
        for cell in function.__closure__ or ():
            self._replace(content_of(cell), partial(setattr, cell, "cell_contents"), names)
        if self._notice(file):
            return
        self._globals(function.__code__, function.__globals__)
        self.visit(function.__kwdefaults__, names)
        if defaults := function.__defaults__:
            self._all(defaults, names)
            function.__defaults__ = tuple(map(proxy, defaults))
            self._undo.callback(setattr, function, "__defaults__", defaults)

    def _globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if (key := (id(code), id(namespace))) in self._entered:
            return
        self._entered.add(key)
        names = names_in(code)
        self._state.casts_by_dtype |= "type" in names
        for name in (names & BUILTINS.keys()) - namespace.keys():
            namespace[name] = proxy(BUILTINS[name])
            self._undo.callback(namespace.pop, name, None)
        self._namespace(namespace, names)

    def _notice(self, file: str) -> bool:
        """Whether the file is a library's. From then on every call is watched."""
        if is_library(file):
            self.watch_calls()
        return is_library(file)

    def watch_calls(self) -> None:
        """Patch each function as it is entered, which is slower than a search."""
        if not self._following:
            self._following = True
            self._undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code is _ISDTYPE and type(given := frame.f_locals["dtype"]) is TracingDtype:
            frame.f_locals["dtype"] = given.dtype  # NumPy 2.6 takes no stand-in for a dtype
        if not _is_followed(code.co_filename) or ACTIVE.get() is not self._state:
            return None
        if code.co_name == "<module>":
            return _untraced(frame)
        self._globals(code, frame.f_globals)
        variables = frame.f_locals  # what a trace function writes here reaches the frame
        if change := _ON_ENTRY.get((frame.f_globals.get("__name__"), code.co_qualname)):
            change(variables)
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            x = variables.get(name)
            if name == "self":
                with suppress(AttributeError):
                    self._namespace(object.__getattribute__(x, "__dict__"), names_in(code))
            elif type(x) is not type and (stand_in := proxy(x)) is not x:
                variables[name] = stand_in
        return None

    def _namespace(
        self, namespace: dict[Any, Any], names: frozenset[str], keys: Any = None
    ) -> None:
        for key in names & namespace.keys() if keys is None else keys:
            self._replace(namespace[key], partial(namespace.__setitem__, key), names)

    def _replace(self, x: Any, put: Callable[[Any], None], names: frozenset[str]) -> None:
        replacement = proxy(x)
        # np.vectorize has the user's function inside, and a module may be a library's.
        if replacement is x or callable(x) or type(x) is ModuleType:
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
            if not _is_followed(code.co_filename):
                return module
            self.visit(module, names_in(code))
            return proxy(module)

        builtins.__import__ = importing
        self._undo.callback(setattr, builtins, "__import__", real)


def _untraced(frame: FrameType) -> Any:
    """Pause the trace while a module is imported, or its arrays would stay traced for good."""
    token = ACTIVE.set(None)
    frame.f_trace_lines = False

    def until_return(frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            ACTIVE.reset(token)
        return until_return

    return until_return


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
        if state.watches_calls:
            patches.watch_calls()
        undo.callback(ACTIVE.reset, ACTIVE.set(state))
        yield _with_stand_in(function)
