"""Finds what traced code stored in its stateful arguments, which hold proxies meanwhile."""

from __future__ import annotations

from collections import UserDict, UserList
from collections.abc import Container, Iterator, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from anyshape.call.arguments import Arguments
from anyshape.call.mutations import EVERYTHING, replace_contents
from anyshape.call.tree import Leaf, holder_of
from anyshape.capture.state.definitions import has_finalizer
from anyshape.capture.state.sources import are_interchangeable, same_contents
from anyshape.support.pytree import Parts, is_container, parts_of, slot_names
from anyshape.system import cpython


def may_become_stateful(value: object) -> bool:
    """Tells whether a value is a container that can be filled in place. The code gets a copy until it changes one."""
    kind = type(value)
    is_simple = is_dataclass(kind) and kind.__new__ is object.__new__ and not slot_names(kind)
    return is_simple or kind in (list, dict, SimpleNamespace) or issubclass(kind, UserDict | UserList)


class Copies:
    """The copies that the code was given of the caller's containers."""

    def __init__(self, given: Sequence[Any], stateful: Container[int]) -> None:
        self._stateful = stateful
        self._found: list[tuple[Any, Any, Parts]] = []  # Each has a copy, what it belongs to, and its first contents.
        for value in given:
            self._add(value, None)

    def _add(self, value: Any, owner: Any) -> None:
        if id(value) not in self._stateful and is_container(type(value)):
            owner = owner if isinstance(owner, UserDict | UserList) else value
            self._found.append((value, owner, parts := parts_of(value)))
            if has_finalizer(type(value)):
                cpython.skip_finalizer(value)
            for child in parts.children:
                self._add(child, value)

    def changed(self) -> list[Any]:
        pairs = ((owner, parts_of(value), old) for value, owner, old in self._found)
        return [x for x, new, old in pairs if new[1:] != old[1:] or not same_contents(new.children, old.children)]

    def among(self, identities: Container[int]) -> list[Any]:
        return [x for x, _, _ in self._found if id(x) in identities and may_become_stateful(x)]


class Contents:
    """A copy of what the nodes of some stateful arguments hold."""

    def __init__(self, objects: Sequence[object]) -> None:
        self.holders = list(map(holder_of, objects))
        self._copies = [holder.copy() for holder in self.holders]
        nodes = set(map(id, objects))
        self.leaves = [item for holder in self.holders for _, item in _items(holder) if id(item) not in nodes]

    @staticmethod
    def as_if_stateful(value: object) -> Contents:
        return Contents(Arguments((value,), {}, {type(value)}).objects)

    def restore(self) -> None:
        for holder, old in zip(self.holders, self._copies, strict=True):
            replace_contents(holder, old)

    def changes(self) -> Iterator[tuple[Leaf, Any]]:
        """Yields the target and the new value of each store since the copy was made."""
        for position, (holder, old) in enumerate(zip(self.holders, self._copies, strict=True)):
            if len(holder) != len(old) or (type(old) is dict and list(holder) != list(old)):
                yield Leaf("object", position, EVERYTHING), holder.copy()
            else:
                changed = ((key, new) for key, new in _items(holder) if not are_interchangeable(new, old[key]))
                yield from ((Leaf("object", position, key), new) for key, new in changed)


def _items(holder: Any) -> Any:
    return enumerate(holder) if type(holder) is list else holder.items()
