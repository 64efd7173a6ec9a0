"""Taking nested Python values apart, and putting them together again with other contents."""

from __future__ import annotations

import dataclasses
import types
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Container, Sequence
from typing import Any

Assemble = Callable[[Sequence[Any]], Any]

_CONTAINERS = (tuple, list, dict, deque, UserDict, UserList, types.SimpleNamespace)


def is_container(kind: type) -> bool:
    """Whether its instances are no more than their contents."""
    return issubclass(kind, _CONTAINERS) or dataclasses.is_dataclass(kind)


def slot_names(kind: type) -> tuple[str, ...]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def _attributes_of(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    slots = {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def parts_of(value: Any) -> dict[tuple[bool, Any], Any]:
    """Its items and its attributes, keyed by (whether it is an attribute, its key or name)."""
    parts: dict[tuple[bool, Any], Any] = {}
    if isinstance(value, dict):
        parts = {(False, key): item for key, item in value.items()}
    elif isinstance(value, tuple | list | deque):
        parts = {(False, position): item for position, item in enumerate(value)}
    if type(value) not in (tuple, list, dict):
        parts |= {(True, name): item for name, item in _attributes_of(value).items()}
    return parts


def map_leaves(value: Any, replace: Callable[[Any], Any], leaves: Container[int] = ()) -> Any:
    """A copy of nested containers, with everything else in them replaced, and those whose ids are in `leaves`."""
    if id(value) in leaves or not is_container(type(value)):
        return replace(value)
    parts = parts_of(value)
    return assembler(value, list(parts))([map_leaves(item, replace, leaves) for item in parts.values()])


def leaves_of(value: Any) -> list[Any]:
    """What `map_leaves` would replace."""
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return leaves


def unnested(value: Any) -> list[Any]:
    """Operators nest their arguments and results in tuples and lists alone."""
    return [leaf for item in value for leaf in unnested(item)] if isinstance(value, tuple | list) else [value]


def instances_in(value: Any, *kinds: type) -> list[Any]:
    return [leaf for leaf in unnested(value) if isinstance(leaf, kinds)]


def map_instances(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """In tuples and lists, which all become tuples."""
    if isinstance(value, kind):
        return replace(value)
    return tuple([map_instances(item, kind, replace) for item in value]) if isinstance(value, tuple | list) else value


def path_to(path: str, part: tuple[bool, Any]) -> str:
    return f"{path}.{part[1]}" if part[0] else f"{path}[{part[1]!r}]"


def assembler(value: Any, parts: Sequence[tuple[bool, Any]]) -> Assemble:
    """Makes a value like this one from new contents. No `__init__` runs, since it has run once already."""
    kind = type(value)
    if kind in (tuple, list):
        return kind
    keys = [key for is_attribute, key in parts if not is_attribute]
    names = [name for is_attribute, name in parts if is_attribute]
    from_items = _item_assembler(value, keys)

    def assemble(contents: Sequence[Any]) -> Any:
        new = from_items(contents[: len(keys)])
        for name, item in zip(names, contents[len(keys) :], strict=True):
            object.__setattr__(new, name, item)
        return new

    return assemble if names else from_items


def _item_assembler(value: Any, keys: Sequence[Any]) -> Assemble:
    kind = type(value)
    if isinstance(value, tuple):
        is_written_in_python = hasattr(value, "_fields") or hasattr(value, "__dict__")
        return (lambda items: tuple.__new__(kind, items)) if is_written_in_python else kind
    base: Any = next((base for base in (OrderedDict, dict, list, deque) if isinstance(value, base)), None)
    allocate = (
        base.__new__
        if base
        else types.SimpleNamespace.__new__
        if isinstance(value, types.SimpleNamespace)
        else object.__new__
    )
    factory = value.default_factory if isinstance(value, defaultdict) else None
    limit = value.maxlen if isinstance(value, deque) else None

    def assemble(items: Sequence[Any]) -> Any:
        new = allocate(kind)
        if base is deque:
            deque.__init__(new, items, limit)
        elif base is list:
            list.extend(new, items)
        else:
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(new, key, item)
        if factory:
            new.default_factory = factory
        return new

    return assemble
