"""The places where Python code keeps state: each can be read, compared with what it held, and put back."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

ABSENT = object()


class Place:
    """`contents` are what it held when it was found."""

    def __init__(self, is_attribute: bool) -> None:
        self.is_attribute = is_attribute  # Whether it belongs to an object, and not to a function's surroundings.
        self.contents = self.read()

    def read(self) -> list[Any]:
        raise NotImplementedError

    def write(self, contents: Sequence[Any]) -> None:
        raise NotImplementedError

    def has_changed(self) -> bool:
        return not _same_contents(self.read(), self.contents)


class Whole(Place):
    """A container. Its `views` stay current, so that all containers can be read in one sweep."""

    def __init__(self, container: Any, is_attribute: bool, has_fixed_keys: bool = False) -> None:
        self.container = container
        self.is_mapping = isinstance(container, dict | types.MappingProxyType)
        self.views: list[Collection[Any]] = [container]
        if self.is_mapping:
            self.views = [container.values()] if has_fixed_keys else [container.keys(), container.values()]
        super().__init__(is_attribute)

    def read(self) -> list[Any]:
        return [item for pair in self.container.items() for item in pair] if self.is_mapping else list(self.container)

    def write(self, contents: Sequence[Any]) -> None:
        if isinstance(self.container, list | deque):
            self.container.clear()
            self.container.extend(contents)
        else:
            new = dict(zip(contents[::2], contents[1::2], strict=True)) if self.is_mapping else contents
            self.container.clear()
            self.container.update(new)


class Name(Place):
    """One global of a module, or one attribute of a class."""

    def __init__(self, owner: dict[str, Any] | type, name: str) -> None:
        self._owner, self.name = owner, name
        self.namespace = owner if isinstance(owner, dict) else vars(owner)
        super().__init__(is_attribute=False)

    def read(self) -> list[Any]:
        return [self.namespace.get(self.name, ABSENT)]

    def write(self, contents: Sequence[Any]) -> None:
        if not isinstance(self._owner, dict):
            _set_attribute(self._owner, self.name, contents[0])
        elif contents[0] is ABSENT:
            self._owner.pop(self.name, None)
        else:
            self._owner[self.name] = contents[0]


class Attribute(Place):
    """One that is not in a `__dict__`: a slot, or the contents of a closure cell."""

    def __init__(self, owner: object, name: str, is_attribute: bool) -> None:
        self.owner, self.name = owner, name
        super().__init__(is_attribute)

    def read(self) -> list[Any]:
        try:
            return [getattr(self.owner, self.name)]
        except (AttributeError, ValueError):
            return [ABSENT]

    def write(self, contents: Sequence[Any]) -> None:
        _set_attribute(self.owner, self.name, contents[0])


def _set_attribute(owner: object, name: str, value: object) -> None:
    if value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _same_contents(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and all(map(_are_interchangeable, new, old))


def _are_interchangeable(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is tuple:
        return _same_contents(new, old)
    return type(new) in (int, float, str, bytes) and repr(new) == repr(old)
