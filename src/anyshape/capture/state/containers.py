"""Guard sources for the items of dicts, lists and sets, which include the attributes of objects and the globals."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from anyshape.capture.state.sources import (
    ABSENT,
    ANYTHING,
    ClassEntry,
    Entry,
    Slot,
    Source,
    are_interchangeable,
    base_of,
    same_contents,
)
from anyshape.runtime.guard_table import GuardTable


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
            pairs = list(base_of(mapping).items(mapping))
        else:
            keys = sorted(self.names.union(mapping.keys() & self.mentioned))
            pairs = [(key, mapping.get(key, ABSENT)) for key in keys]
        if self.lifted:
            pairs = [(key, ANYTHING if key in self.lifted else value) for key, value in pairs]
        return list(chain.from_iterable(pairs))

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        mapping = self.mapping
        if self.is_whole and (len(contents) <= 2 or not isinstance(mapping, OrderedDict)):
            return guards.same_dict(mapping, contents, ANYTHING)
        values = dict(zip(contents[::2], contents[1::2], strict=True))
        if not (self.is_whole or self.mentioned):
            pairs = [pair for pair in values.items() if pair[1] is not ANYTHING]
            return guards.same_entries(mapping, list(chain.from_iterable(pairs)), ABSENT)
        if self.is_whole:  # An OrderedDict keeps its order apart from its items.
            guards.same_items(base_of(mapping).keys(mapping), contents[::2])
        keys = list(dict.keys(mapping))
        unread = (ABSENT if self.is_whole or key in self.mentioned else ANYTHING for key in keys)
        pairs = list(zip(keys, map(values.get, keys, unread), strict=True))
        guards.same_dict(mapping, list(chain.from_iterable(pairs)), ANYTHING)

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
        mapping, base = self.mapping, base_of(self.mapping)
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


def _copy_of(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return mapping.copy() if type(mapping) is dict else dict(base_of(mapping).items(mapping))


def same_objects(new: Any, old: Any) -> bool:
    return list(map(id, new)) == list(map(id, old))
