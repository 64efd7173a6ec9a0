"""Pytrees: taking nested Python values apart, and putting them together again with other contents."""

from __future__ import annotations

import dataclasses
import types
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_CONTAINERS = (tuple, list, dict, deque, UserDict, UserList, types.SimpleNamespace)
_SEQUENCES = tuple, list


class Parts(NamedTuple):
    """A container taken apart. Its children are its items, and then its attributes."""

    children: Sequence[Any]
    keys: tuple[Any, ...] | None = None  # Only a dict's items have keys.
    names: tuple[str, ...] = ()
    option: Any = None  # This is a defaultdict's factory or a deque's limit.


def is_container(kind: type) -> bool:
    """Tells whether the instances of a class are no more than their contents."""
    return issubclass(kind, _CONTAINERS) or dataclasses.is_dataclass(kind)


def slot_names(kind: type) -> tuple[str, ...]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def parts_of(value: Any) -> Parts:
    kind, keys = type(value), tuple(value) if isinstance(value, dict) else None
    items = [*value.values()] if keys is not None else [*value] if isinstance(value, tuple | list | deque) else []
    if kind in (tuple, list, dict):
        return Parts(items, keys)
    slots = {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    attributes = {**getattr(value, "__dict__", {}), **slots}
    limit = value.maxlen if isinstance(value, deque) else None
    option = value.default_factory if isinstance(value, defaultdict) else limit
    return Parts([*items, *attributes.values()], keys, tuple(attributes), option)


def assembler(kind: Any, keys: Sequence[Any] | None, names: Sequence[str], option: Any) -> Callable[[list[Any]], Any]:
    """Returns a function that makes a container from its children. No `__init__` runs, since it has run once."""
    if kind in (tuple, list) or (issubclass(kind, tuple) and not (hasattr(kind, "_fields") or kind.__dictoffset__)):
        return kind  # Tuples that are written in C, such as `torch.Size`, are made only by their own constructor.
    bases = (tuple, OrderedDict, dict, list, deque, types.SimpleNamespace, object)
    base: Any = next(base for base in bases if issubclass(kind, base))

    def assemble(children: list[Any]) -> Any:
        items = children[: len(children) - len(names)]
        new = base.__new__(kind, items) if base is tuple else base.__new__(kind)
        if keys is not None:
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(new, key, item)
            if option is not None:
                new.default_factory = option
        elif base is deque:
            deque.__init__(new, items, option)
        elif base is list:
            list.extend(new, items)
        for name, item in zip(names, children[len(items) :], strict=True):
            object.__setattr__(new, name, item)
        return new

    return assemble


def map_leaves(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Copies nested containers, with everything else in them replaced."""
    if not is_container(type(value)):
        return replace(value)
    parts = parts_of(value)
    return assembler(type(value), *parts[1:])([map_leaves(child, replace) for child in parts.children])


def leaves_of(value: Any) -> list[Any]:
    """Returns what `map_leaves` would replace."""
    if not is_container(type(value)):
        return [value]
    return [leaf for child in parts_of(value).children for leaf in leaves_of(child)]


def unnested(value: Any) -> list[Any]:
    """Flattens an operator's arguments or results, which are nested in tuples and lists alone."""
    if not isinstance(value, _SEQUENCES):
        return [value]
    leaves = []
    for item in value:
        if isinstance(item, _SEQUENCES):
            leaves += unnested(item)
        else:
            leaves.append(item)
    return leaves


def instances_in(value: Any, *kinds: type) -> list[Any]:
    return [leaf for leaf in unnested(value) if isinstance(leaf, kinds)]


def map_instances(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Replaces the instances of a class in nested tuples and lists, which all become tuples."""
    if isinstance(value, kind):
        return replace(value)
    return tuple([map_instances(item, kind, replace) for item in value]) if isinstance(value, tuple | list) else value
