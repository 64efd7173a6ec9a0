"""Guard sources, where Python code keeps state. Each can be read, compared with what it held, and put back."""

from __future__ import annotations

import threading
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from anyshape.introspect.rewriting import original_code
from anyshape.runtime.guard_table import GuardTable

ABSENT = object()


class Source:
    """A source remembers in `contents` what it held when it was found."""

    def __init__(self, identity: Hashable, is_attribute: bool) -> None:
        self.identity = identity  # It is equal whenever the same source is found again.
        self.is_attribute = is_attribute  # If not, it belongs to a function's surroundings.
        self.contents = self.read()
        self.path = ""  # Messages call it this.

    def read(self) -> list[Any]:
        raise NotImplementedError

    def write(self, contents: Sequence[Any]) -> None:
        raise NotImplementedError

    def has_changed(self) -> bool:
        return not _same_contents(self.read(), self.contents)

    def add_guards(self, guards: GuardTable) -> None:
        """Adds guards of which one fails if the source has changed. They may also fail if it has not."""
        guards.same(False, self.has_changed)

    def describe_change(self) -> str:
        return _change_of(self.path, self.contents[0], self.read()[0])

    def follow(self, other: Source) -> None:
        """Takes over a change that another view of this source saw, unless an earlier change came before it."""
        if _same_contents(self.contents, other.contents):
            self.contents = self.read()


class Whole(Source):
    """All the items of a container."""

    def __init__(self, container: Any, is_attribute: bool) -> None:
        self.container = container
        self.is_mapping = isinstance(container, dict)
        super().__init__(id(container), is_attribute)

    def read(self) -> list[Any]:
        return [item for pair in self.container.items() for item in pair] if self.is_mapping else list(self.container)

    def add_guards(self, guards: GuardTable) -> None:
        container, contents = self.container, self.contents
        if not self.is_mapping:
            guards.same_items(container, contents) if contents else guards.same(0, len, container)
        elif type(container).items is dict.items or (type(container) is OrderedDict and len(contents) <= 2):
            guards.same_dict(container, contents)
        else:
            guards.same_items(container.keys(), contents[::2])
            guards.same_items(container.values(), contents[1::2])

    def describe_change(self) -> str:
        if self.is_mapping:
            old, new = (dict(zip(items[::2], items[1::2], strict=True)) for items in (self.contents, self.read()))
            for key in {**old, **new}:
                before, after = old.get(key, ABSENT), new.get(key, ABSENT)
                if isinstance(key, str) and not are_interchangeable(before, after):
                    return _change_of(f"{self.path}.{key}".lstrip("."), before, after)
        return f"the items of `{self.path}` have changed" if self.path else "a hook or a container has changed"

    def write(self, contents: Sequence[Any]) -> None:
        if isinstance(self.container, list | deque):
            self.container.clear()
            self.container.extend(contents)
        elif self.is_mapping:
            # It is emptied only if it must be: another thread may be reading the object that it belongs to.
            if list(self.container) != list(contents[: 2 * len(self.container) : 2]):
                self.container.clear()
            for key, value in zip(contents[::2], contents[1::2], strict=True):
                if self.container.get(key, ABSENT) is not value:
                    self.container[key] = value
        else:
            self.container.clear()
            self.container.update(contents)


class ClassDictSize(Source):
    """The number of a class's attributes, since a new one may hide another."""

    def __init__(self, owner: type) -> None:
        self.namespace = vars(owner)
        super().__init__(id(owner), is_attribute=False)
        self.path = owner.__name__

    def read(self) -> list[Any]:
        return [len(self.namespace)]

    def add_guards(self, guards: GuardTable) -> None:
        guards.same(self.contents[0], len, self.namespace)

    def describe_change(self) -> str:
        return f"the class `{self.path}` has gained or lost an attribute"

    def write(self, contents: Sequence[Any]) -> None:
        """An attribute that traced code gives to a class stays."""


class Slot(Source):
    """A source of one value."""

    def __init__(self, owner: Any, name: Any, is_attribute: bool) -> None:
        self.owner, self.name = owner, name
        super().__init__((id(owner), name), is_attribute)
        self.path = str(name)


class Name(Slot):
    """One item of a dict, such as a global, or one attribute of a class."""

    def __init__(self, owner: dict[Any, Any] | type, name: Any) -> None:
        self.namespace = owner if isinstance(owner, dict) else vars(owner)
        super().__init__(owner, name, is_attribute=False)

    def read(self) -> list[Any]:
        return [self.namespace.get(self.name, ABSENT)]

    def add_guards(self, guards: GuardTable) -> None:
        guards.same(self.contents[0], self.namespace.get, self.name, ABSENT)

    def write(self, contents: Sequence[Any]) -> None:
        if not isinstance(self.owner, dict):
            _set_attribute(self.owner, self.name, contents[0])
        elif contents[0] is ABSENT:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = contents[0]


class Attribute(Slot):
    """An attribute that is not in a `__dict__`, such as the contents of a closure cell."""

    def read(self) -> list[Any]:
        try:
            return [getattr(self.owner, self.name)]
        except (AttributeError, ValueError):
            return [ABSENT]

    def add_guards(self, guards: GuardTable) -> None:
        if self.contents[0] is ABSENT:
            super().add_guards(guards)
        else:
            guards.same(self.contents[0], getattr, self.owner, self.name)

    def write(self, contents: Sequence[Any]) -> None:
        _set_attribute(self.owner, self.name, contents[0])


class ThreadLocal(Source):
    """The attributes of a `threading.local`, as the calling thread sees them."""

    def __init__(self, local: threading.local) -> None:
        self._local = local
        super().__init__(id(local), is_attribute=False)

    def read(self) -> list[Any]:
        return [item for pair in vars(self._local).items() for item in pair]

    def write(self, contents: Sequence[Any]) -> None:
        vars(self._local).clear()
        vars(self._local).update(zip(contents[::2], contents[1::2], strict=True))

    def describe_change(self) -> str:
        return f"`{self.path}` holds other values on this thread"


class InContext(Source):
    """The value of a context variable."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable
        super().__init__(id(variable), is_attribute=False)

    def read(self) -> list[Any]:
        try:
            return [self._variable.get()]
        except LookupError:
            return [ABSENT]

    def write(self, contents: Sequence[Any]) -> None:
        if contents[0] is not ABSENT:  # Only whoever set it can unset it.
            self._variable.set(contents[0])


class Bytes(Source):
    """What a `bytearray`, an `array.array` or a `memoryview` holds."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        super().__init__(id(owner), is_attribute=False)

    def read(self) -> list[Any]:
        try:
            return [bytes(self._owner)]
        except ValueError:  # The view has been released.
            return [ABSENT]

    def write(self, contents: Sequence[Any]) -> None:
        """Nothing that is traced can be stored in bytes."""

    def describe_change(self) -> str:
        return f"the items of `{self.path}` have changed"


def _change_of(path: str, old: object, new: object) -> str:
    if all(type(value) in (bool, int, float, type(None)) for value in (old, new)):
        return f"`{path}` was {old}, and is now {new}"
    return f"`{path}` has been {'set' if old is ABSENT else 'deleted' if new is ABSENT else 'replaced'}"


def _set_attribute(owner: object, name: str, value: object) -> None:
    if value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _same_contents(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and all(map(are_interchangeable, new, old))


def are_interchangeable(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is types.CodeType:
        return original_code(new) is original_code(old)
    if type(new) is tuple:
        return _same_contents(new, old)
    return repr(new) == repr(old) if type(new) is float else type(new) in (int, str, bytes) and new == old
