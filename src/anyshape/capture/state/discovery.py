"""Finds the state that a function may read: everything that it can reach by name, short of library internals."""

from __future__ import annotations

import array
import dis
import enum
import functools
import gc
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from anyshape.call.library import Frontend, frontend_of, frontends
from anyshape.capture.redirection import functions_of_layer
from anyshape.capture.state.sources import Attribute, Bytes, ClassDictSize, InContext, Name, Source, ThreadLocal, Whole
from anyshape.introspect.rewriting import code_objects
from anyshape.support.pytree import slot_names
from anyshape.tensor import Array

# Their own globals and classes are taken not to change. Their instances, such as modules, are still looked into.
_LIBRARIES = frozenset({"anyshape", "torch", "numpy", "transformers", *sys.stdlib_module_names})
# The standard library's objects are machinery, such as locks and loggers, apart from these.
_STANDARD_RECORDS = frozenset({"types", "argparse", "collections"})
_VIEWS_OF_DICTS = frozenset({types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())})
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def _is_library(module_name: object) -> bool:
    """A user's own `code.py` may share its name with a standard module."""
    package = _package(module_name)
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    path = getattr(sys.modules.get(package), "__file__", None)
    return path is None or path.startswith((sys.base_prefix, sys.base_exec_prefix))


class Reachable:
    def __init__(self, roots: Iterable[object], apart: Container[int] = ()) -> None:
        """It does not look into the objects whose ids are in `apart`."""
        self._apart = apart
        self.sources: list[Source] = []
        self.arrays: list[Array] = []
        self.frontends: dict[Frontend, None] = {}  # Those of the tensors found.
        self.user_functions: list[types.FunctionType] = []
        self.library_functions: set[types.FunctionType] = set()  # Those that a model's layers run.
        self.memos: list[Any] = []  # Functions behind `functools.lru_cache`.
        self.paths: dict[int, str] = {}  # Of every object found, by id.
        self.found: list[object] = []  # Keeps those ids taken.
        self._names: set[tuple[int, str]] = set()
        self._namespaces: list[dict[str, Any]] = []  # Of modules and tensors.
        self.mentioned: set[str] = set()  # The names in the user's code.
        self._pending: deque[tuple[Any, str, bool]] = deque((root, "", True) for root in roots)
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for names in self._namespaces:  # `config.SCALE`: any name that any of the code mentions may be read.
                self._add_names(names, self.mentioned & names.keys())

    def _reach(self, value: object, path: str, is_attribute: bool) -> None:
        if type(value) not in _ATOMS and id(value) not in self.paths:
            self._pending.append((value, path, is_attribute))

    def _keep(self, source: Source, path: str) -> None:
        source.path = path
        self.sources.append(source)

    def _add(self, source: Source, path: str) -> None:
        self._keep(source, path)
        for value in source.contents:
            self._reach(value, path, source.is_attribute)

    def _add_names(self, owner: dict[str, Any] | type, names: Iterable[str]) -> None:
        for name in sorted(names):
            if (id(owner), name) not in self._names:
                self._names.add((id(owner), name))
                self._add(Name(owner, name), name)

    def _add_mapping(self, mapping: dict[Any, Any], path: str, is_attribute: bool) -> None:
        self._keep(Whole(mapping, is_attribute), path)
        for key, value in mapping.items():
            # `_parameters` and `_modules` are not how people spell a path.
            skipped = isinstance(value, dict) and str(key).startswith("_")
            self._reach(value, path if skipped else f"{path}.{key}".lstrip("."), is_attribute)

    def _visit(self, value: Any, path: str, is_attribute: bool) -> None:
        if id(value) in self.paths:
            return
        self.paths[id(value)] = path
        self.found.append(value)
        if id(value) in self._apart:
            return
        kind = type(value)
        if issubclass(kind, np.ndarray):
            self.arrays.append(value)
        elif issubclass(kind, dict):
            self._add_mapping(value, path, is_attribute)
        elif issubclass(kind, list | set | deque):
            self._keep(Whole(value, is_attribute), path)
        elif issubclass(kind, bytearray | array.array | memoryview):
            self._keep(Bytes(value), path)
        elif issubclass(kind, threading.local):
            self._add(ThreadLocal(value), path)
            self._reach(kind, path, False)
        elif kind is ContextVar:
            self._add(InContext(value), path)
        elif kind is weakref.ref:
            self._reach(value(), path, is_attribute)
        elif kind in _VIEWS_OF_DICTS:
            self._reach(gc.get_referents(value)[0], path, is_attribute)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            if not _is_library(value.__name__):
                self._namespaces.append(vars(value))
        elif issubclass(kind, type):
            self._visit_class(value)
        elif frontend := frontend_of(kind):
            self.frontends[frontend] = None
            if getattr(value, "__dict__", None):  # `weight.scale`. Libraries keep notes there too, which nobody reads.
                self._namespaces.append(vars(value))
        elif kind is not tuple:
            self._visit_object(value, path)
        if issubclass(kind, list | set | deque | tuple | frozenset):
            for position, item in enumerate(value):
                self._reach(item, f"{path}[{position}]", is_attribute)
        if issubclass(kind, dict | list) and kind.__module__ not in ("builtins", "collections"):
            self._visit_object(value, path)

    def _visit_function(self, function: types.FunctionType) -> None:
        is_library = _is_library(function.__globals__.get("__name__"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            source = Attribute(cell, "cell_contents", is_attribute=False)
            if not is_library:
                self._add(source, name)
            elif callable(source.contents[0]):  # A decorator may hold the user's function.
                self._reach(source.contents[0], name, False)
        if not is_library:
            self.user_functions.append(function)
            names = set(_names_in(function.__code__))
            self.mentioned |= names
            self._add_names(function.__globals__, names & function.__globals__.keys())
            self._add_names(function.__globals__, _globals_assigned_in(function.__code__))
            for module in filter(None, map(sys.modules.get, names)):  # An import inside the function.
                self._reach(module, "", False)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):  # A notebook's reload replaces these.
                self._add(Attribute(function, name, is_attribute=False), function.__name__)
            if vars(function):
                self._add_mapping(vars(function), function.__name__, False)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not _is_library(base.__module__):
                self._add_names(base, [name for name, member in vars(base).items() if _is_authored(name, member)])
                self.sources.append(ClassDictSize(base))
            elif isinstance(vars(base).get("forward"), types.FunctionType):  # People patch these.
                self._add_names(base, ["forward"])
                # PyTorch's layers are written for symbolic sizes, apart from the recurrent ones and batch norm.
                if _package(base.__module__) != "torch" or base.__module__.endswith((".rnn", ".batchnorm")):
                    self.library_functions |= functions_of_layer(base)

    def _visit_object(self, value: Any, path: str) -> None:
        kind: type = type(value)
        for name in _WRAPPED.get(kind, ()):
            self._reach(getattr(value, name), path, name == "__self__")
        package = _package(kind.__module__)
        if package == "anyshape" or hasattr(kind, "cache_info"):
            self._reach(getattr(value, "__wrapped__", None), path, True)
            self.memos += [value] * hasattr(kind, "cache_clear")
        elif not issubclass(kind, enum.Enum) and (
            package in _STANDARD_RECORDS or package not in sys.stdlib_module_names or not _is_library(package)
        ):
            self._reach(kind, path, False)
            if callable(value):  # People patch a module by giving it another class.
                self.sources.append(Attribute(value, "__class__", is_attribute=True))
            namespace = getattr(value, "__dict__", None)
            if isinstance(namespace, dict) and id(namespace) not in self.paths:
                self.paths[id(namespace)] = path
                self._add_mapping(namespace, path, True)
            for name in slot_names(kind):
                self._add(Attribute(value, name, is_attribute=True), f"{path}.{name}")
            for frontend in frontends():
                for shared in frontend.shared_state(value):
                    self._reach(shared, "", True)


def _is_authored(name: str, member: object) -> bool:
    """Whether a class attribute is the user's, and not Python's own bookkeeping."""
    return not name.startswith(("__", "_abc_")) or isinstance(member, types.FunctionType | staticmethod | classmethod)


_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Strings count, since `getattr` may be given one."""
    for inner in code_objects(code):
        yield from inner.co_names
        yield from (constant for constant in inner.co_consts if isinstance(constant, str) and constant.isidentifier())


@functools.lru_cache(maxsize=1 << 10)
def _globals_assigned_in(code: types.CodeType) -> frozenset[str]:
    instructions = (step for inner in code_objects(code) for step in dis.get_instructions(inner))
    return frozenset(step.argval for step in instructions if step.opname == "STORE_GLOBAL")
