"""Guard sources, where Python code keeps state. Each can be read, compared with what it held, and put back."""

from __future__ import annotations

import enum
import threading
import types
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from itertools import chain
from typing import Any

import numpy as np

from anyshape.call.library import Reading
from anyshape.call.tree import TEXT_TYPES, Constant, is_value_type
from anyshape.introspect.rewriting import original_code
from anyshape.runtime.guard_table import GuardTable
from anyshape.system import cpython
from anyshape.system.patching import unpatched


class _Marker(enum.Enum):
    ABSENT = enum.auto()
    ANYTHING = enum.auto()


ABSENT, _ANYTHING = _Marker


class Source:
    """A source remembers in `contents` what it held when it was found."""

    can_be_replayed = True  # If not, a trace that changes it is abandoned.

    def __init__(self, identity: Hashable, path: str = "") -> None:
        self.identity = identity  # It is equal whenever the same source is found again.
        self.path = path  # Messages call it this.
        self.contents = self.read()

    def read(self) -> list[Any]:
        raise NotImplementedError

    def write(self, contents: Sequence[Any]) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        self.write(self.contents)

    def has_changed(self) -> bool:
        return not same_contents(self.read(), self.contents)

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        """Adds guards of which one fails unless the source holds these very objects."""
        guards.same(True, _holds, self, contents)

    def changed_parts(self) -> Iterator[Source]:
        """Yields the smallest sources that cover how it has changed."""
        if self.has_changed():
            yield self

    def describe_change(self) -> str:
        return f"the items of `{self.path}` have changed" if self.path else "a hook or a container has changed"


def _holds(source: Source, contents: list[Any]) -> bool:
    return same_contents(source.read(), contents)


class Slot(Source):
    """A source of one value."""

    def __init__(self, owner: Any, name: Any, path: str = "") -> None:
        self.owner, self.name = owner, name
        super().__init__((id(owner), name), path or str(name))

    def describe_change(self) -> str:
        old, new = self.contents[0], self.read()[0]
        if all(type(value) in (bool, int, float, type(None)) for value in (old, new)):
            return f"`{self.path}` was {old}, and is now {new}"
        return f"`{self.path}` has been {'set' if old is ABSENT else 'deleted' if new is ABSENT else 'replaced'}"


class Entry(Slot):
    """One item of a dict, such as a global or an instance's attribute. A subclass's own methods are bypassed."""

    def read(self) -> list[Any]:
        return [dict.get(self.owner, self.name, ABSENT)]

    def write(self, contents: Sequence[Any]) -> None:
        base = _base_of(self.owner)
        if contents[0] is not ABSENT:
            base.__setitem__(self.owner, self.name, contents[0])
        elif dict.__contains__(self.owner, self.name):
            base.__delitem__(self.owner, self.name)


class ClassEntry(Slot):
    def read(self) -> list[Any]:
        return [vars(self.owner).get(self.name, ABSENT)]

    def write(self, contents: Sequence[Any]) -> None:
        if contents[0] is not ABSENT:
            type.__setattr__(self.owner, self.name, contents[0])
        elif self.name in vars(self.owner):
            type.__delattr__(self.owner, self.name)


class Attribute(Slot):
    """An attribute that a descriptor keeps outside any `__dict__`, such as the contents of a closure cell."""

    def __init__(self, owner: Any, name: str, path: str = "", field: int | None = None) -> None:
        """`field` is the offset of the pointer in the owner's memory, in words, if it is known."""
        self._field, self._descriptor = field, next(vars(x)[name] for x in type(owner).__mro__ if name in vars(x))
        super().__init__(owner, name, path)

    def read(self) -> list[Any]:
        try:
            return [self._descriptor.__get__(self.owner)]
        except (AttributeError, ValueError):
            return [ABSENT]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        if self._field is not None:
            is_null = contents[0] is ABSENT or (contents[0] is None and type(self.owner) is types.FunctionType)
            guards.same_field(self.owner, self._field, contents[0], is_null)
        elif contents[0] is ABSENT:
            super().add_guards(guards, contents)
        else:
            guards.same(contents[0], self._descriptor.__get__, self.owner)

    def write(self, contents: Sequence[Any]) -> None:
        if contents[0] is not ABSENT:
            self._descriptor.__set__(self.owner, contents[0])
        elif self.read()[0] is not ABSENT:
            self._descriptor.__delete__(self.owner)


class Instance(Source):
    """An object's class and the identity of its `__dict__`. People patch a module by giving it another class."""

    can_be_replayed = False

    def __init__(self, owner: object, namespace: dict[str, Any] | None, path: str) -> None:
        self._owner, self._field = owner, None if namespace is None else cpython.dict_field(owner, namespace)
        super().__init__((id(owner), "__class__"), path)

    def read(self) -> list[Any]:
        namespace = [] if self._field is None else [_Same(object.__getattribute__(self._owner, "__dict__"))]
        return [type(self._owner), *namespace]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guards.same_field(self._owner, cpython.OBJECT_TYPE, contents[0])
        if self._field is not None:
            guards.same_field(self._owner, self._field, contents[1].value)

    def write(self, contents: Sequence[Any]) -> None:
        object.__setattr__(self._owner, "__class__", contents[0])
        if self._field is not None:
            object.__setattr__(self._owner, "__dict__", contents[1].value)

    def describe_change(self) -> str:
        return f"`{f'{self.path}.__class__'.lstrip('.')}` has been replaced"


class _Same:
    """Holds a container that an equal one cannot take the place of."""

    def __init__(self, value: object) -> None:
        self.value = value


class InContext(Slot):
    """The value of a context variable. The trace runs in a copy of the context, so nothing needs putting back."""

    def __init__(self, variable: ContextVar[Any], path: str) -> None:
        super().__init__(variable, None, path)

    def read(self) -> list[Any]:
        try:
            return [self.owner.get()]
        except LookupError:
            return [ABSENT]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guards.same(contents[0], self.owner.get, *[ABSENT] * (contents[0] is ABSENT))

    def write(self, contents: Sequence[Any]) -> None:
        if contents[0] is not ABSENT:  # Only whoever set it can unset it.
            self.owner.set(contents[0])


class Entries(Source):
    """The items of a dict: all of them in order, or only those that the code names, as in an object's `__dict__`."""

    def __init__(self, mapping: dict[Any, Any], path: str, kind: type | None = None) -> None:
        """`kind` is the class whose attributes these are, if any."""
        self._mapping, self._kind = mapping, kind
        self.is_whole = False
        self.names: set[Any] = set()  # These are guarded whether the dict has them or not.
        self.mentioned: set[str] | frozenset[str] = frozenset()  # Any of these matters if the dict has or gains it.
        self.lifted: set[Any] = set()
        self.before = _copy_of(self.mapping)
        self.identity, self.path, self.contents = id(mapping), path, []

    @property
    def mapping(self) -> dict[Any, Any]:
        return self._mapping

    def settle(self) -> None:
        """Fixes the contents once all names are known."""
        self.contents = self._selected(self.before)

    def read(self) -> list[Any]:
        return self._selected(self.mapping)

    def _selected(self, mapping: dict[Any, Any]) -> list[Any]:
        if self.is_whole and not dict.__len__(mapping):  # Most are a module's hooks.
            return []
        if self.is_whole:
            pairs = list(_base_of(mapping).items(mapping))
        else:
            keys = sorted(self.names.union(mapping.keys() & self.mentioned))
            pairs = [(key, mapping.get(key, ABSENT)) for key in keys]
        if self.lifted:
            pairs = [(key, _ANYTHING if key in self.lifted else value) for key, value in pairs]
        return list(chain.from_iterable(pairs))

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        mapping = self.mapping
        if self.is_whole and (len(contents) <= 2 or not isinstance(mapping, OrderedDict)):
            return guards.same_dict(mapping, contents, _ANYTHING)
        values = dict(zip(contents[::2], contents[1::2], strict=True))
        if not (self.is_whole or self.mentioned):
            pairs = [pair for pair in values.items() if pair[1] is not _ANYTHING]
            return guards.same_entries(mapping, list(chain.from_iterable(pairs)), ABSENT)
        if self.is_whole:  # An OrderedDict keeps its order apart from its items.
            guards.same_items(_base_of(mapping).keys(mapping), contents[::2])
        keys = list(dict.keys(mapping))
        unread = (ABSENT if self.is_whole or key in self.mentioned else _ANYTHING for key in keys)
        pairs = list(zip(keys, map(values.get, keys, unread), strict=True))
        guards.same_dict(mapping, list(chain.from_iterable(pairs)), _ANYTHING)

    def slot(self, key: Any, old: object) -> Slot:
        path = f"{self.path}.{key}".lstrip(".") if isinstance(key, str) else f"{self.path}[...]"
        slot = self._slot(key, path)
        slot.contents = [old]
        return slot

    def _slot(self, key: Any, path: str) -> Slot:
        return ClassEntry(self._kind, key, path) if self._kind else Entry(self.mapping, key, path)

    def changed_parts(self) -> Iterator[Source]:
        """While the trace runs, it compares the keys that nothing has named too."""
        is_tracing, now = hasattr(self, "before"), self.mapping
        if is_tracing and not (self.before or dict.__len__(now)):
            return
        old = self.before if is_tracing else dict(zip(self.contents[::2], self.contents[1::2], strict=True))
        new = _copy_of(now) if is_tracing else dict(zip(*[iter(self.read())] * 2, strict=True))
        if len(old) == len(new) and same_objects(old, new) and same_objects(old.values(), new.values()):
            return
        keys = list(new) if self.is_whole and not self._kind else None
        if keys is not None and not (
            same_contents(keys[: len(old)], list(old)) and all(type(x) in (str, int) for x in keys[len(old) :])
        ):
            yield self  # Writing the keys one by one would lose their order, or fail on a symbolic one.
            return
        for key in {**old, **new}:
            if key not in self.lifted and not are_interchangeable(new.get(key, ABSENT), old.get(key, ABSENT)):
                yield self.slot(key, old.get(key, ABSENT))

    def write(self, contents: Sequence[Any]) -> None:
        mapping, base = self.mapping, _base_of(self.mapping)
        lifted = {key: dict.get(mapping, key) for key in self.lifted}
        base.clear(mapping)
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(mapping, key, lifted.get(key, value))


class _LocalEntry(Slot):
    def read(self) -> list[Any]:
        return [vars(self.owner).get(self.name, ABSENT)]

    def write(self, contents: Sequence[Any]) -> None:
        Entry(vars(self.owner), self.name).write(contents)


class ThreadLocal(Entries):
    """The attributes of a `threading.local`, as the calling thread sees them."""

    add_guards = Source.add_guards

    def __init__(self, local: threading.local, path: str) -> None:
        self._local = local
        super().__init__({}, path)
        self.identity = id(local)

    @property
    def mapping(self) -> dict[Any, Any]:
        return vars(self._local)

    def _slot(self, key: Any, path: str) -> Slot:
        return _LocalEntry(self._local, key, path)


class Items(Source):
    """All the items of a list, a deque, a set or an array of objects."""

    def __init__(self, container: Any, base: Any, path: str) -> None:
        """`base` is its class among those, whose methods are used in place of a subclass's own."""
        self.container, self._base = container, base
        super().__init__(id(container), path)

    def read(self) -> list[Any]:
        return list(self.container.flat if self._base is np.ndarray else self._base.__iter__(self.container))

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        if type(self.container) is not self._base or self._base is np.ndarray:
            super().add_guards(guards, contents)
        elif contents:
            guards.same_items(self.container, contents)
        else:
            guards.same(0, len, self.container)

    def write(self, contents: Sequence[Any]) -> None:
        if self._base is np.ndarray:
            for position, item in enumerate(contents):
                self.container.flat[position] = item
        elif self._base is list:
            list.__setitem__(self.container, slice(None), contents)
        else:
            self._base.clear(self.container)
            (set.update if self._base is set else self._base.extend)(self.container, contents)


class Tail(Source):
    """What the code appends to a list that it never reads, such as a history. It needs no guard."""

    def __init__(self, items: Items) -> None:
        self.container, self._length = items.container, len(items.contents)
        self.identity, self.path, self.contents = items.identity, items.path, []

    def read(self) -> list[Any]:
        return self.container[self._length :]

    def write(self, contents: Sequence[Any]) -> None:
        self.container.extend(contents)

    def restore(self) -> None:
        del self.container[self._length :]


class Memory(Source):
    """The bytes of an array or another buffer. NumPy counts no writes, so they are compared at each call."""

    can_be_replayed = False

    def __init__(self, owner: Any, path: str) -> None:
        self._owner, self.identity, self.path, self.contents = owner, id(owner), path, []
        self._copy: Any = owner.copy(order="K") if isinstance(owner, np.ndarray) else bytes(memoryview(owner))

    def read(self) -> list[Any]:
        return [] if self._is_unchanged() else [False]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guards.same(True, self._is_unchanged)

    def _is_unchanged(self) -> bool:
        owner, copy = self._owner, self._copy
        if isinstance(copy, bytes):
            return bytes(memoryview(owner)) == copy
        if owner.shape != copy.shape or owner.dtype != copy.dtype:
            return False
        if owner.strides == copy.strides:
            return not cpython.compare_memory(owner.ctypes.data, copy.ctypes.data, owner.nbytes)
        return np.asarray(owner).tobytes() == np.asarray(copy).tobytes()

    def restore(self) -> None:
        owner, copy = self._owner, self._copy
        if isinstance(owner, np.ndarray):
            owner.shape = copy.shape
            owner[...] = copy
        elif hasattr(owner, "extend"):  # Its length may have changed too.
            del owner[:]
            getattr(owner, "frombytes", owner.extend)(copy)
        else:
            memoryview(owner).cast("B")[:] = copy

    def describe_change(self) -> str:
        is_array = isinstance(self._owner, np.ndarray)
        return "a NumPy array that the code reads has been written to" if is_array else super().describe_change()


class Computed(Source):
    """State that only a function can tell, such as a setting of PyTorch's."""

    can_be_replayed = False

    def __init__(self, reading: Reading) -> None:
        """It is read only if it may have to be put back. Its guard is for its value when the trace has ended."""
        self.reading, self.identity, self.path = reading, reading.identity, reading.name
        self.contents = self.read() if reading.write else []

    def read(self) -> list[Any]:
        return [self.reading.read(*self.reading.arguments)]

    def has_changed(self) -> bool:
        return self.read() != self.contents

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guards.equal(contents[0], self.reading.read, *self.reading.arguments)

    def write(self, contents: Sequence[Any]) -> None:
        if self.reading.write:
            self.reading.write(contents[0])

    def describe_change(self) -> str:
        return f"{self.path} has changed"


class Cached(Source):
    """The entries that a `functools.lru_cache` had when the trace ended. It may gain others."""

    def __init__(self, wrapper: object, path: str) -> None:
        self._table = cpython.contents_of_cache(wrapper)[0]
        self._entries = list(self._table.values())
        super().__init__(id(wrapper), path)

    def read(self) -> list[Any]:
        return [set(map(id, self._table.values())).issuperset(map(id, self._entries))]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guards.same_dict(self._table, list(chain.from_iterable(self._table.items())), _ANYTHING)

    def describe_change(self) -> str:
        return f"the cache of `{self.path}` has lost an entry"


def _base_of(mapping: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _copy_of(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return mapping.copy() if type(mapping) is dict else dict(_base_of(mapping).items(mapping))


def same_objects(new: Any, old: Any) -> bool:
    return list(map(id, new)) == list(map(id, old))


def same_contents(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and all(map(are_interchangeable, new, old))


def are_interchangeable(new: Any, old: Any) -> bool:
    if new is old or unpatched(new) is unpatched(old):
        return True
    if (kind := type(new)) is not type(old):
        return False
    if kind is types.CodeType:
        return original_code(new) is original_code(old)
    if kind is _Same:
        return new.value is old.value
    if kind is types.MethodType:
        return new.__func__ is old.__func__ and new.__self__ is old.__self__
    if issubclass(kind, tuple):
        return not getattr(new, "__dict__", None) and same_contents(new, old)
    is_value = (issubclass(kind, TEXT_TYPES) or is_value_type(kind)) and not hasattr(new, "__dict__")
    return is_value and Constant.of(new) == Constant.of(old)
