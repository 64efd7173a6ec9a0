"""Finds what traced code stored in its stateful arguments, which hold proxies meanwhile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

from anyshape.call.arguments import Arguments
from anyshape.call.mutations import EVERYTHING, replace_contents
from anyshape.call.tree import Leaf, holder_of
from anyshape.capture.state.sources import are_interchangeable
from anyshape.support.pytree import slot_names


def may_become_stateful(value: object) -> bool:
    """Tells whether a value is a dataclass or a namespace. The code gets a copy of one until it stores in it."""
    kind = type(value)
    is_simple = is_dataclass(kind) and kind.__new__ is object.__new__ and not slot_names(kind)
    return is_simple or kind is SimpleNamespace


def methods_of(objects: Sequence[object]) -> Iterator[FunctionType]:
    """Yields even a library's methods, since they compute with the numbers in these objects."""
    bases = {base for node in objects for base in type(node).__mro__}
    return (member for base in bases for member in vars(base).values() if type(member) is FunctionType)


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
