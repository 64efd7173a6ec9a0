"""Guard sources, where Python code keeps state. Each can be read, compared with what it held, and put back."""

from __future__ import annotations

import enum
import types
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from anyshape.call.tree import TEXT_TYPES, Constant, is_value_type
from anyshape.introspect.rewriting import original_code
from anyshape.runtime.guard_table import GuardTable
from anyshape.system import cpython
from anyshape.system.patching import unpatched


class _Marker(enum.Enum):
    ABSENT = enum.auto()
    ANYTHING = enum.auto()


ABSENT, ANYTHING = _Marker
FREED = "an object that it read has been freed"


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
        base = base_of(self.owner)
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
        self.reference: weakref.ref[Any] | None = None
        super().__init__((id(owner), "__class__"), path)

    def weaken(self) -> None:
        """From now on it does not keep the object alive, and its guards fail once that has died."""
        self._owner, self.reference = None, self.reference or weakref.ref(self._owner)

    def read(self) -> list[Any]:
        if (owner := self.reference() if self.reference else self._owner) is None:
            return []
        return [type(owner), *([] if self._field is None else [_Same(object.__getattribute__(owner, "__dict__"))])]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guard: Any = guards.same_field_behind if self.reference else guards.same_field
        guard(owner := self.reference or self._owner, cpython.OBJECT_TYPE, contents[0])
        if self._field is not None:
            guard(owner, self._field, contents[1].value)

    def write(self, contents: Sequence[Any]) -> None:
        object.__setattr__(self._owner, "__class__", contents[0])
        if self._field is not None:
            object.__setattr__(self._owner, "__dict__", contents[1].value)

    def describe_change(self) -> str:
        if not self.read():
            return FREED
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


def holder_id(source: Source) -> int:
    """Returns the id of the dict, the list or the object that holds a source."""
    return id(source.owner) if isinstance(source, Slot) else hash(source.identity)


def base_of(mapping: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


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
