"""Finds the classes of a loaded function's results. It never imports or calls anything that a file names."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from types import MemberDescriptorType
from typing import Any

from anyshape.call.tree import Constant, Node


class Record(dict[Any, Any]):
    """Replaces a class that this process lacks, such as a ModelOutput. Read it by key, attribute or position."""

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if is_position else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        unlisted = vars(self).get("_unlisted", {})  # A ModelOutput does not list its fields that are None.
        if name.startswith("__") or (name not in self and name not in unlisted):
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(map(str, self))}")
        return self[name] if name in self else unlisted[name]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class NamedItems(tuple[Any, ...]):
    """Replaces a named tuple that this process lacks."""

    _fields: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self._fields:
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(map(str, self._fields))}")
        return self[self._fields.index(name)]


def with_class(node: Node) -> Node:
    """Returns a file's node with its original class, or with one that has the same fields."""
    (base, _, fields), count = node.kind, len(node.children) - len(node.names)
    items, attributes = node.children[:count], Node(dict, node.children[count:], node.names)
    if original := _original_class(node):
        return node._replace(kind=original)
    if base is tuple and fields:
        return Node(NamedItems, (*items, Constant.of(fields)), None, ("_fields",))
    if base is dict and node.names:
        return Node(Record, (*items, attributes), node.keys, ("_unlisted",))
    return attributes._replace(kind=Record) if base is object else Node(base, items, node.keys)


def _original_class(node: Node) -> Any:
    """Accepts only a dataclass or a named tuple that is imported, has these very fields, and runs no code for them."""
    base, origin, fields = node.kind
    if origin is None:
        return None
    found: Any = sys.modules.get(origin[0])
    for part in origin[1].split("."):
        found = inspect.getattr_static(found, part, None)
    if not isinstance(found, type) or hasattr(found, "__del__"):
        return None
    if base is tuple:
        is_named = found.__bases__ == (tuple,) and vars(found).get("_fields") == fields
        return found if is_named and not node.names else None
    if not dataclasses.is_dataclass(found) or {field.name for field in dataclasses.fields(found)} != set(node.names):
        return None
    members = (inspect.getattr_static(found, name, None) for name in node.names)
    if any(hasattr(member, "__set__") and not isinstance(member, MemberDescriptorType) for member in members):
        return None
    return found if base is not list and found.__new__ is base.__new__ else None
