"""Arguments that are objects in which the code keeps state, such as a decoder's cache.

An object is otherwise known by its identity. A record is known by its outline, so a new one needs no new trace: the
tensors and numbers in it are inputs, and what the code stores in it is stored again after every call.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import lru_cache
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from anyshape.capture.state.sources import are_interchangeable
from anyshape.support.pytree import is_container, slot_names

EVERYTHING = slice(None)  # As the key of a change.
_IS_WRITTEN_IN_PYTHON = 1 << 9  # Of `type.__flags__`.


@lru_cache(maxsize=1 << 8)
def _is_plain(kind: Any) -> bool:
    return (
        not issubclass(kind, enum.Enum)
        and not is_container(kind)
        and kind.__new__ is object.__new__
        and bool(kind.__dictoffset__)
        and all(
            base.__flags__ & _IS_WRITTEN_IN_PYTHON and not vars(base).get("__slots__") for base in kind.__mro__[:-1]
        )
        and kind.__module__.partition(".")[0] not in ("anyshape", *sys.stdlib_module_names)
    )


def is_plain_object(value: object) -> bool:
    """Whether it is no more than its `__dict__`. Something that can be called is a model, and its tensors weights."""
    kind: type = type(value)
    return not callable(value) and _is_plain(kind)


def is_open_to_stores(value: object) -> bool:
    """Whether it is a dataclass or a namespace that may become a record, although it is copied until then."""
    kind = type(value)
    is_simple = is_dataclass(kind) and kind.__new__ is object.__new__ and not slot_names(kind)
    return is_simple or kind is SimpleNamespace


class Spot(NamedTuple):
    node: int
    key: Any


class Records:
    """The records of one call. Their `nodes` are objects, lists and dicts, and all else in them is a leaf."""

    __slots__ = ("_kinds", "holders", "leaves", "nodes", "positions")

    def __init__(self, kinds: Container[type] = ()) -> None:
        """Of the dataclasses and namespaces in a record, only those of these kinds are nodes."""
        self._kinds = kinds
        self.nodes: list[Any] = []
        self.holders: list[Any] = []  # For each node, the list or the dict that has its contents.
        self.leaves: list[Any] = []
        self.positions: dict[int, int] = {}

    @staticmethod
    def of(node: object) -> Records:
        (records := Records()).outline(node)
        return records

    def outline(self, node: Any) -> Hashable:
        """Takes in a record."""
        position = self.positions.setdefault(id(node), len(self.nodes))
        if position < len(self.nodes):
            return position
        kind = type(node)
        holder = node if kind is list or kind is dict else vars(node)
        self.nodes.append(node)
        self.holders.append(holder)
        outline: list[Any] = [kind, None if kind is list else tuple(holder)]
        for item in holder if kind is list else holder.values():
            if (own := type(item)) is list or own is dict or own in self._kinds or is_plain_object(item):
                outline.append(self.outline(item))
            else:
                self.leaves.append(item)
                outline.append(None)
        return tuple(outline)

    def walk(self, path: str, node: Any, seen: set[int]) -> Iterator[tuple[str, Hashable, Spot]]:
        """Where each leaf is, in the order of `leaves`, and a role that it shares with those of its siblings."""

        def visit(path: str, role: Hashable, position: int) -> Iterator[tuple[str, Hashable, Spot]]:
            seen.add(position)
            node, holder = self.nodes[position], self.holders[position]
            for key, item in _items(holder):
                inner = f"{path}[{key!r}]" if node is holder else f"{path}.{key}"
                own: Any = role if type(key) is int else (role, type(node), key)
                if id(item) not in self.positions:
                    yield inner, own, Spot(position, key)
                elif self.positions[id(item)] not in seen:
                    yield from visit(inner, own, self.positions[id(item)])

        if self.positions[id(node)] not in seen:
            yield from visit(path, path, self.positions[id(node)])

    def spots(self) -> list[Spot]:
        """Of each leaf."""
        seen: set[int] = set()
        return [spot for node in self.nodes for _, _, spot in self.walk("", node, seen)]

    def methods(self) -> Iterator[FunctionType]:
        """Even a library's compute with the numbers in a record."""
        bases = {base for node in self.nodes for base in type(node).__mro__}
        return (member for base in bases for member in vars(base).values() if type(member) is FunctionType)

    def contents(self) -> list[Any]:
        return [holder.copy() for holder in self.holders]

    def restore(self, contents: Sequence[Any]) -> None:
        for holder, old in zip(self.holders, contents, strict=True):
            replace_contents(holder, old)

    def changes_since(self, contents: Sequence[Any]) -> Iterator[tuple[Spot, Any]]:
        for position, (holder, old) in enumerate(zip(self.holders, contents, strict=True)):
            if len(holder) != len(old) or (type(old) is dict and list(holder) != list(old)):
                yield Spot(position, EVERYTHING), holder.copy()
            else:
                changed = ((key, new) for key, new in _items(holder) if not are_interchangeable(new, old[key]))
                yield from ((Spot(position, key), new) for key, new in changed)

    def write(self, spot: Spot, value: Any) -> None:
        if spot.key is EVERYTHING:
            replace_contents(self.holders[spot.node], value)
        else:
            self.holders[spot.node][spot.key] = value


def replace_contents(holder: Any, contents: Any) -> None:
    holder.clear()
    (holder.extend if type(holder) is list else holder.update)(contents)


def _items(holder: Any) -> Any:
    return enumerate(holder) if type(holder) is list else holder.items()
