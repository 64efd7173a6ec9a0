"""Finds the state that traced code can have read: what the functions that ran can reach by the names in them.

It grows with the trace. Each source is read when it is first reached, which is before any code could have changed it.
"""

from __future__ import annotations

import functools
import gc
import io
import operator
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from anyshape.call.library import Frontend, Reading, frontend_of, frontends
from anyshape.capture import allowlist
from anyshape.capture.origins import Origin, origin_of
from anyshape.capture.state.containers import Entries, Items, ThreadLocal
from anyshape.capture.state.definitions import FUNCTION_ATTRIBUTES, SPECIAL_METHODS, Registrations, attribute_of
from anyshape.capture.state.native import Computed, Memory, decimal_context, state_of_generator
from anyshape.capture.state.sources import ABSENT, Attribute, InContext, Instance, Slot, Source
from anyshape.introspect.summary import APPENDS, Chain, strings_in
from anyshape.system import cpython

CALL_RESULT = "<a result>"  # It holds what C code or an import gives the code.
_READS_CLOCK = "the code makes a `numpy.datetime64`, which may read the clock"
_IMPURE_CLASSES = {id(np.datetime64): _READS_CLOCK, id(io.FileIO): "the code opens a file"}
_PRESENT, _DATE_DTYPE = ("now", "today", "NOW", "TODAY", "Now", "Today"), re.compile("datetime64|[<>=]?M8")
_LONGEST_NAME = 200
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, complex, type(ABSENT)})
_VIEWS_OF_DICTS = frozenset({types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())})
_CACHE = type(functools.lru_cache(int))
_IS_IMMUTABLE_TYPE = 1 << 8  # This is a bit of `type.__flags__`.
_DESCRIPTORS = types.MemberDescriptorType, types.GetSetDescriptorType
_OPERATORS = "__call__", "__getitem__", "__setitem__", "__iter__", "__len__", "__contains__", "__bool__", "__getattr__"
_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}


class Discovery:
    def __init__(
        self,
        apart: Container[int],
        lifted: Collection[Slot],
        on_function: Callable[[types.FunctionType], None],
        on_frontend: Callable[[Frontend], None],
    ) -> None:
        """It does not look into the objects whose ids are in `apart`, or at what the `lifted` slots hold."""
        self._apart, self._on_function, self._on_frontend = apart, on_function, on_frontend
        self._lifted: dict[int, set[Hashable]] = defaultdict(set)
        for slot in lifted:
            self._lifted[id(slot.owner)].add(slot.name)
        self.sources: dict[Hashable, Source] = {}
        self.paths: dict[int, str] = {}  # It has the id of every object that was reached.
        self.holders: dict[int, list[Hashable]] = defaultdict(list)  # A container has these names, or is in these.
        self.unread: dict[int, Items] = {}  # So far the code only appends to these lists.
        self.tensors: set[int] = set()
        self.keys: set[int] = set()  # These are the ids of what dicts and sets look up by identity.
        self.transient: dict[int, object] = {}  # It was passed these, or has a weak reference to them.
        self.weak_only: set[int] = set()  # These are the ids of those that it reaches in no other way.
        self.caches: dict[int, Any] = {}  # Each `lru_cache` is under the id of the function that it wraps.
        self._cache_counts: dict[int, dict[Any, Any]] = defaultdict(dict)
        self.locks: list[tuple[Any, str]] = []  # Each has its path.
        self.mentioned: set[str] = set()
        self._nested: set[str] = set()
        self.obstacle: str | None = None
        self.can_make_references = False  # If so, the code has named a kind of weak reference.
        self._appended: set[str] = set()
        self._opens_all = False
        self._opened: set[Hashable] = set()
        self._runs: set[Chain] = set()
        self._modules: list[dict[str, Any]] = []
        self._namespaces: dict[int, Entries] = {}  # Each is under the id of its owner.
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._found: list[object] = []  # This keeps their ids taken.
        self._pending: deque[tuple[Any, str]] = deque()

    def reach(self, value: object, path: str = "", holder: Hashable = None, is_appended: bool = False) -> None:
        """Notes that the code can get hold of a value. `finish` looks into it."""
        if (kind := type(value)) in _ATOMS:
            if isinstance(value, str) and len(value) < _LONGEST_NAME:  # It may name a module, or be a format.
                self.mention(strings_in([value]))
            return
        if holder is not None and issubclass(kind, list | dict | set | deque | tuple):
            self.holders[id(value)].append(holder)
        if id(value) in self.paths:
            return self.weak_only.discard(id(value))
        if is_appended and id(value) not in self._apart:
            if kind is list and holder not in self._nested:
                self.unread.setdefault(id(value), Items(value, list, path))
                return
            if kind in (dict, defaultdict) and holder in self._nested and self._reach_logs(value, path):
                return
        self.paths[id(value)] = path
        self._found.append(value)
        self._pending.append((value, path))

    def _reach_weakly(self, value: object, path: str) -> None:
        if value is not None:
            is_only = id(value) in self.weak_only or id(value) not in self.paths
            self.reach(value, path, CALL_RESULT)
            self.transient[id(value)] = value
            self.weak_only.update([id(value)] * is_only)

    def _reach_logs(self, logs: Any, path: str) -> bool:
        """Reaches a dict of lists to which the code only appends, as a hook does, and returns whether it is one."""
        if getattr(logs, "default_factory", list) is not list or not all(type(key) in _ATOMS for key in logs):
            return False
        source = self._entries(logs, path)
        source.is_whole = True
        for key, log in source.before.items():
            self.reach(log, f"{path}.{key}", id(logs), is_appended=True)
        return True

    def note_nested(self, names: set[str]) -> None:
        """Notes that the code appends to items of what has these names. So it reads a list that has one."""
        self._nested |= names
        for identity, items in list(self.unread.items()) if names else ():
            if not names.isdisjoint(self.holders[identity]):
                self.reach(items.container, items.path)

    def has_reached(self, owner: object) -> bool:
        return id(owner) in self.paths or id(owner) in self.sources

    def objects(self) -> list[object]:
        """Returns what was reached, apart from tensors and stateful arguments."""
        return [x for x in self._found if id(x) not in self.tensors and id(x) not in self._apart]

    def existing(self) -> set[int]:
        """Returns the ids of the objects that are known to be older than the trace, closures' cells included."""
        return {*self.paths, *self.unread, *(id(x.owner) for x in self.sources.values() if isinstance(x, Attribute))}

    def fingerprints(self) -> dict[Hashable, list[int]]:
        """Returns, for each container, a value that differs once it has been changed."""
        found = {
            key: list(map(id, x.read()))
            for key, x in [*self.sources.items(), *self.unread.items()]
            if isinstance(x, Items)
        }
        dicts = ((key, x.mapping) for key, x in self.sources.items() if isinstance(x, Entries) and x.is_whole)
        return found | {key: list(map(id, dict.values(mapping))) for key, mapping in dicts}

    def is_miss(self, function: object) -> bool:
        """Tells whether a cache may be calling its function, and not the code itself. A cache counts the miss first."""
        before = self._cache_counts[id(function)]
        self._cache_counts[id(function)] = now = {cache: cache.cache_info() for cache in before}
        return now != before

    def names_in_reach(self) -> set[str]:
        """Returns the names in all the user's functions that were reached, whether they ran or not."""
        functions = (x for x in self._found if type(x) is types.FunctionType)
        codes = [x.__code__ for x in functions if origin_of(x.__globals__.get("__name__")) is Origin.USER]
        return self.mentioned.union(*(strings_in(code.co_consts) for code in codes))

    def finish(self) -> None:
        while self._pending:
            value, path = self._pending.popleft()
            if id(value) not in self._apart:
                self._visit(value, path)

    def mention(self, names: Iterable[str], appended: Iterable[str] = ()) -> None:
        """Notes that the code can read these attributes of any object, and can append to those."""
        new, new_appended = set(names) - self.mentioned, set(appended) - self._appended
        self.mentioned |= new
        self._appended |= new_appended
        if new and not self.mentioned.isdisjoint(_PRESENT) and any(map(_DATE_DTYPE.match, self.mentioned)):
            self.obstacle = self.obstacle or _READS_CLOCK
        for name in sorted((new | new_appended) & self._waiting.keys()):
            for follow in self._waiting.pop(name):
                self._when_mentioned(name, follow)

    def read_chain(
        self, scope: dict[str, Any], names: Sequence[str], is_called: bool = True, is_searched: bool = False
    ) -> None:
        """Notes that the code reads a global and these attributes of it. A module is guarded only for those."""
        for position, name in enumerate(names):
            source = self._entries(scope, "")
            source.names.add(name)
            if name in source.lifted:
                return
            value, rest = source.before.get(name, ABSENT), names[position + 1 :]
            if value is ABSENT and position:
                value = source.before.get("__getattr__")
            if type(value) is types.ModuleType and rest and rest[0] != "__dict__":
                scope = vars(value)
                continue
            self.can_make_references |= value is weakref.ref or value is weakref.proxy
            if is_called and not rest:  # The observer does not hear of a call of a class.
                self.obstacle = self.obstacle or _IMPURE_CLASSES.get(id(value))
            if is_called and not rest and type(value) is types.BuiltinFunctionType:
                self._reach_owner(value, name)  # The observer judges the call if it is made.
            elif type(value) is set and (rest == ("add",) or (is_searched and not rest)):
                self.add(Items(value, set, name))  # The code cannot get at its members, as in a registry of classes.
                self.holders[id(value)].append(name)
                self.keys.update(map(id, value))
            elif not (is_called and type(value) is types.ModuleType and not rest):
                self.reach(value, name, name, bool(rest) and rest[0] in APPENDS)
            return

    def read_runs(self, runs: set[Chain]) -> None:
        """Notes that the code reads these attributes of something, which may be a module in a variable."""
        for run in sorted(runs - self._runs):
            self._runs.add(run)
            for scope in self._modules:
                self._read_run(scope, run)

    def _read_run(self, scope: dict[str, Any], run: Chain) -> None:
        if run.names[0] in scope:
            self.read_chain(scope, *run)

    def read_attribute(self, definition: types.FunctionType | type, name: str) -> None:
        if (id(definition), name) not in self.sources:
            self.add(source := attribute_of(definition, name))
            self.reach(source.contents[0] if name not in cpython.FUNCTION_NAMES else None, source.path)

    def read_signature(self, function: object) -> None:
        function = function.__func__ if type(function) is types.MethodType else function
        if type(function) is types.FunctionType and id(function) in self.paths:
            for name in cpython.FUNCTION_FIELDS:
                self.read_attribute(function, name)
            self.read_signature(vars(function).get("__wrapped__"))

    def note_subclass_test(self, kind: object, base: type) -> None:
        source = self.sources.get(Registrations) or self.sources.setdefault(Registrations, Registrations())
        if isinstance(source, Registrations) and isinstance(kind, type):
            source.note(kind, base)

    def open(self, owner: object) -> None:
        """Notes that the code can read all of an object's attributes."""
        if source := self._namespaces.get(id(owner)):
            self._open(source)

    def open_all(self) -> None:
        self._opens_all = True
        for owner in list(self._found):
            if not issubclass(type(owner), type | types.ModuleType | types.FunctionType):
                self.open(owner)

    def add(self, source: Source) -> None:
        self.sources.setdefault(source.identity, source)

    def add_slot(self, slot: Slot, is_appended: bool = False) -> None:
        if slot.name not in self._lifted.get(id(slot.owner), ()):
            slot = self.sources.setdefault(slot.identity, slot)  # type: ignore[assignment]
            holder = CALL_RESULT if isinstance(slot, InContext) else slot.path.rpartition(".")[2]
            self.reach(slot.contents[0], slot.path, holder, is_appended)
        else:
            self.paths.setdefault(id(slot.owner), slot.path)

    def add_readings(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            known = self.sources.get(reading.identity)
            if not isinstance(known, Computed) or (reading.write and not known.reading.write):
                source = Computed(reading)
                self.sources[source.identity] = source

    def _when_mentioned(self, name: str, follow: Callable[[], None]) -> None:
        if name in self.mentioned or name in self._appended:
            follow()
        if name not in self.mentioned:
            self._waiting[name].append(follow)

    def _entries(self, mapping: dict[Any, Any], path: str, kind: type | None = None) -> Entries:
        if not isinstance(source := self.sources.get(id(mapping)), Entries):
            source = self.sources[id(mapping)] = Entries(mapping, path, kind)
            source.lifted = self._lifted.get(id(kind or mapping), source.lifted)
        return source

    def _follow(self, source: Entries, key: Any, is_read: bool = False) -> None:
        if key in source.lifted:
            return
        if type(value := source.before[key]) in _ATOMS:
            return
        if isinstance(key, str):
            # `_parameters` and `_modules` are not how people spell a path.
            path = source.path if isinstance(value, dict) and key.startswith("_") else f"{source.path}.{key}"
            holder: Hashable = source.identity if source.is_whole and not source.mentioned else key
        else:
            path, holder = f"{source.path}.{key}" if type(key) is int else source.path, source.identity
        if not (is_read or key in self.mentioned):
            source.names.add(key)
        self.reach(value, path.lstrip("."), holder, not (is_read or key in self.mentioned))

    def _watch(self, owner: object, source: Entries) -> None:
        """Guards those attributes that the code mentions, now or later."""
        self._namespaces[id(owner)] = source
        if source.mentioned is not self.mentioned:
            source.mentioned = self.mentioned
            for key, value in source.before.items():
                if type(value) not in _ATOMS and type(key) is str:
                    self._when_mentioned(key, functools.partial(self._follow, source, key))

    def _open(self, source: Entries) -> None:
        if source.identity not in self._opened:
            self._opened.add(source.identity)
            source.is_whole = True
            for key in source.before:
                self._follow(source, key, is_read=True)
                if type(key) not in _ATOMS:
                    self.keys.add(id(key))
                    self.reach(key, source.path)

    def _visit(self, value: Any, path: str) -> None:
        kind = type(value)
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):  # C code may call it, which gives no event.
            self.holders[id(value.__self__)].append(CALL_RESULT)
        if kind is types.FunctionType:
            return self._visit_function(value)
        if issubclass(kind, type):
            return self._visit_class(value)
        if kind is types.BuiltinFunctionType:
            return self._visit_builtin(value, path)
        if value is sys.modules:  # The code asks what has been imported, and reads no more than the modules it names.
            return self._watch(value, self._entries(value, ""))
        if kind is dict or (kind is OrderedDict and not vars(value)):  # Each module has several, for its hooks.
            return self._open(self._entries(value, path))
        origin = origin_of(getattr(kind, "__module__", None))
        if origin is Origin.OURS and not frontend_of(kind):
            self.mention(getattr(kind, "attributes_read", ()))
            return self.reach(getattr(value, "__dict__", {}).get("__wrapped__"), path)
        if origin is Origin.MACHINERY and not any(frontend.is_model(value) for frontend in frontends()):
            return None
        self.reach(kind)
        if origin is Origin.LOGGING:  # The code may read a logger's level. Its handlers and streams are not followed.
            self._entries(getattr(value, "__dict__", {}), path).mentioned = self.mentioned
        elif self._visit_native_part(value, allowlist.native_base(kind), path):
            self._visit_attributes(value, path)

    def _visit_native_part(self, value: Any, base: type, path: str) -> bool:
        """Looks into what C code keeps in an object. Returns whether the object may have attributes too."""
        for name in _WRAPPED.get(base, ()):
            self.reach(getattr(value, name), path)
        if base is defaultdict or issubclass(base, BaseException):
            self._follow_descriptor(value, "default_factory" if base is defaultdict else "args", path)
        if issubclass(base, dict):
            self._open(self._entries(value, path))
        elif issubclass(base, list | set | deque) or (issubclass(base, np.ndarray) and value.dtype.hasobject):
            items = self.unread.pop(id(value), None)
            self.add(items or Items(value, base, path))
            self._reach_items(value, self.sources[id(value)].contents, path)
        elif issubclass(base, tuple | frozenset):
            self._reach_items(value, base.__iter__(value), path)
        elif frontend := frontend_of(base) or frontend_of(type(value)):
            self._on_frontend(frontend)
            self.tensors.add(id(value))
            if isinstance(value, np.ndarray):
                self.add(Memory(value, path))
            elif origin_of(base.__module__) is Origin.OURS or origin_of(type(value).__module__) is Origin.OURS:
                return False
        elif base is threading.local:
            self.add(local := ThreadLocal(value, path))
            local.lifted = self._lifted.get(id(value), local.lifted)
            self._watch(value, local)
            return False
        elif base is ContextVar:
            self.add_slot(InContext(value, path))
        elif base is types.CellType:
            self.add_slot(Attribute(value, "cell_contents", path, cpython.CELL_CONTENTS))
        elif base is weakref.ref:
            self._reach_weakly(weakref.ref.__call__(value), path)
        elif base in weakref.ProxyTypes:
            with suppress(ReferenceError):
                self._reach_weakly(value.__repr__.__self__, path)
            return False
        elif base in _VIEWS_OF_DICTS:
            self.reach(gc.get_referents(value)[0], path)
        elif base is _CACHE:
            self.caches[id(value.__wrapped__)] = value
            self._cache_counts[id(value.__wrapped__)][value] = value.cache_info()
            for result in cpython.contents_of_cache(value)[1]:
                self.reach(result, f"{path}()", CALL_RESULT)
        elif base in (operator.attrgetter, operator.methodcaller, operator.itemgetter):
            self.mention(part for x in gc.get_referents(value) for part in _names_in(x))
        elif base in allowlist.LOCKS:
            self.locks.append((value, path))
        elif base not in (object, types.ModuleType, types.SimpleNamespace, *_WRAPPED):
            self._visit_unknown(value, base, path)
        return not allowlist.is_immutable(base) or hasattr(value, "__dict__")

    def _reach_items(self, container: object, items: Iterable[object], path: str) -> None:
        for position, item in enumerate(items):
            if type(item) not in _ATOMS:
                self.keys.update([id(item)] * isinstance(container, set | frozenset))
                self.reach(item, f"{path}[{position}]", id(container))

    def _visit_unknown(self, value: Any, base: type, path: str) -> None:
        """Its methods are judged when they are called. Operators and iteration tell the observer nothing."""
        for frontend in frontends():
            if (readings := frontend.readings_of(value)) is not None:
                self._on_frontend(frontend)
                return self.add_readings(readings)
        module = str(base.__module__)  # The class of Cython's functions has a descriptor there.
        package = module.partition(".")[0]
        if module.startswith("numpy.random") and hasattr(value, "__setstate__"):
            return self.add_readings([state_of_generator(value, path)])
        if allowlist.is_immutable(base) or issubclass(base, BaseException) or _is_numpys(value, package):
            return None
        with suppress(TypeError, ValueError):
            return self.add(Memory(value, path))
        is_sink = package == "_io" and (value in (sys.stdout, sys.stderr) or value.closed or not value.readable())
        if not is_sink and any(name in vars(own) for own in base.__mro__ for name in ("__next__", *_OPERATORS)):
            what = "an iterator" if hasattr(base, "__next__") else f"a {base.__name__}, which is written in C"
            self.obstacle = self.obstacle or f"the code uses {f'`{path}`, ' * bool(path)}{what}"

    def _visit_attributes(self, value: Any, path: str) -> None:
        kind, namespace = type(value), None
        if kind.__dictoffset__:
            with suppress(AttributeError):
                namespace = object.__getattribute__(value, "__dict__")
        if issubclass(kind, types.ModuleType) and namespace is not None:
            self._namespaces[id(value)] = source = self._entries(namespace, "")
            source.mentioned = self.mentioned
            self._modules.append(namespace)
            for run in sorted(run for run in self._runs if run.names[0] in namespace):
                self._read_run(namespace, run)
        elif isinstance(namespace, dict):
            self._watch(value, source := self._entries(namespace, path))
            if self._opens_all or kind is types.SimpleNamespace:  # Its `==` and its `repr` read every attribute.
                self._open(source)
        if (is_tensor := id(value) in self.tensors) and not any(frontend.is_wrapper(value) for frontend in frontends()):
            return
        if not kind.__flags__ & _IS_IMMUTABLE_TYPE:
            self.add(Instance(value, namespace, path))
        for name in _descriptors_of(kind):
            # A tensor's own properties are the front end's to guard.
            if not is_tensor or isinstance(getattr(kind, name), types.MemberDescriptorType):
                self._when_mentioned(name, functools.partial(self._follow_descriptor, value, name, path))

    def _follow_descriptor(self, value: object, name: str, path: str) -> None:
        self.add_slot(Attribute(value, name, f"{path}.{name}".lstrip(".")), name not in self.mentioned)

    def _visit_function(self, function: types.FunctionType) -> None:
        """Its globals and cells are read only if it runs."""
        self._on_function(function)
        origin = origin_of(function.__globals__.get("__name__"))
        if origin in (Origin.OURS, Origin.MACHINERY):  # A decorator's frame is not observed, but what it calls is.
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):
                    self.reach(cell.cell_contents if callable(cell.cell_contents) else None, name)
        elif origin is Origin.USER or vars(function):
            self._watch(function, self._entries(vars(function), function.__name__))
        if origin is Origin.USER:
            self._watch_definition(function, FUNCTION_ATTRIBUTES)
            scope = function.__globals__
            self._when_mentioned("__globals__", lambda: self._watch(scope, self._entries(scope, "")))

    def _watch_definition(self, definition: types.FunctionType | type, names: Iterable[str]) -> None:
        for name in names:
            self._when_mentioned(name, functools.partial(self.read_attribute, definition, name))

    def _visit_class(self, kind: type) -> None:
        self.can_make_references |= kind is weakref.ref
        if kind.__name__ == "Decimal" and kind.__module__ == "decimal":  # Its operators use the context unseen.
            self.add_readings([decimal_context()])
        if kind.__flags__ & _IS_IMMUTABLE_TYPE or origin_of(vars(kind).get("__module__")) is Origin.MACHINERY:
            return
        if origin_of(vars(kind).get("__module__")) is not Origin.OURS:
            self._watch(kind, source := self._entries(cpython.dict_of_class(kind), kind.__name__, kind))
            # Python calls these without naming them.
            self.mention(name for name, x in source.before.items() if name[:2] == "__" and _is_method(name, x))
            if origin_of(vars(kind).get("__module__")) is Origin.USER:
                self._watch_definition(kind, cpython.CLASS_FIELDS)
                self.read_attribute(kind, "__bases__")
                self.mention(SPECIAL_METHODS)
            if vars(kind).get("_is_protocol"):  # `isinstance` looks for these attributes.
                self.mention([*source.before, *source.before.get("__annotations__", ())])
        for base in (*kind.__bases__, type(kind)):
            self.reach(base)

    def _visit_builtin(self, function: Any, path: str) -> None:
        """The code passes it on, so C code may call it, which the observer would not hear of."""
        self._reach_owner(function, path)
        judges = (allowlist.readings_of_call, *(frontend.readings_of for frontend in frontends()))
        if all(judge(function) is None for judge in judges):
            self.obstacle = self.obstacle or f"the code uses {allowlist.name_of(function)}"

    def _reach_owner(self, function: Any, path: str) -> None:
        self.reach(allowlist.owner_of(function), path, path)


def _is_method(name: str, member: object) -> bool:
    return name.endswith("__") and isinstance(member, types.FunctionType | staticmethod | classmethod)


def _is_numpys(value: object, package: str) -> bool:
    """NumPy's ufuncs, index helpers and Cython functions keep no state."""
    return package == "numpy" or (callable(value) and str(getattr(value, "__module__", "")).startswith("numpy"))


def _names_in(value: object) -> list[str]:
    if type(value) is tuple:
        return [name for item in value for name in _names_in(item)]
    return value.split(".") if type(value) is str else []


_descriptors: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


def _descriptors_of(kind: type) -> list[str]:
    """Returns the names of an instance's slots, and of the properties that a class written in C gives it."""
    if kind not in _descriptors:
        bases = (x for x in kind.__mro__ if x.__module__ not in ("builtins", "numpy") and not allowlist.is_immutable(x))
        members = (pair for base in bases for pair in vars(base).items())
        _descriptors[kind] = [name for name, x in members if isinstance(x, _DESCRIPTORS) and name[:2] != "__"]
    return _descriptors[kind]
