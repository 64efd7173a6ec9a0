"""Finds the objects that only compiled functions still hold, so that those can let go of them.

Guards and programs need strong references to dicts and tensors, which would keep a replaced weight alive, or a model
that refers to itself. So each full collection also does what the collector does, with our references left out.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Collection
from functools import partial
from itertools import chain
from types import CodeType, ModuleType, NoneType
from typing import Protocol

from anyshape.graph import Graph, Node, Value
from anyshape.jit.history import History, VariantStats
from anyshape.runtime import Program

_MOST_OBJECTS = 1 << 18  # What lies beyond counts as held by somebody else.
_OLDEST_GENERATION = 2
_ATOMS = str, int, float, bool, NoneType, ModuleType, CodeType
_NOT_FOLLOWED = frozenset(map(id, (*_ATOMS, Program, Graph, Node, Value, History, VariantStats)))


class Holder(Protocol):
    def suspects(self) -> list[object]:
        """Returns the objects that it holds and that may have no other owner."""

    def forget(self, dead: Collection[int]) -> None:
        """Lets go of the objects with these ids. It is called at any moment, and so must not wait for a lock."""


_holders: dict[int, weakref.ref[Holder]] = {}
_counts: dict[int, int] = {}  # The last sweep saw these reference counts, by the suspects' ids.


def watch(holder: Holder) -> None:
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)
    _holders[id(holder)] = weakref.ref(holder, partial(_holders.pop, id(holder)))


def sweep(only_if_changed: bool = False) -> None:
    holders, suspects = _suspects()
    counts = {id(x): sys.getrefcount(x) for x in suspects}
    del suspects
    is_due = counts and not (only_if_changed and counts == _counts)
    if is_due and (dead := counts.keys() & _held_only_by(holders)):
        for holder in holders:
            holder.forget(dead)
    _counts.clear()
    _counts.update(counts)


def _suspects() -> tuple[list[Holder], list[object]]:
    found = [(holder, holder.suspects()) for x in _holders.copy().values() if (holder := x()) is not None]
    return [holder for holder, own in found if own], [x for _, own in found for x in own]


def _on_collection(phase: str, info: dict[str, int]) -> None:
    """Before a collection, our references may hide garbage from it. After one, garbage no longer hides ours."""
    if info["generation"] == _OLDEST_GENERATION and not sys.is_finalizing():
        sweep(only_if_changed=phase == "stop")


def _held_only_by(holders: list[Holder]) -> set[int]:
    """Returns the ids of the objects that can be reached only through the holders."""
    objects, children = _reachable(holders)
    inner = Counter(chain.from_iterable(children.values()))
    objects.append(object())  # It has only the references that counting them takes.
    *counts, ours = map(sys.getrefcount, objects)
    unreached = children.keys() - set(map(id, holders))
    pending = [at for at, count in zip(map(id, objects), counts, strict=False) if count - ours > inner[at]]
    while pending:
        if (at := pending.pop()) in unreached:
            unreached.remove(at)
            pending += children[at]
    return unreached


def _reachable(holders: list[Holder]) -> tuple[list[object], dict[int, list[int]]]:
    """Returns the objects, and under the id of each the ids of those that it refers to."""
    objects: list[object] = list(holders)
    children: dict[int, list[int]] = {id(holder): [] for holder in holders}
    for value in objects:
        if len(objects) > _MOST_OBJECTS:
            break
        if type(value) is not dict or "__builtins__" not in value:  # A module's globals lead to everything.
            own = children[id(value)]
            for child in gc.get_referents(value):
                if id(type(child)) not in _NOT_FOLLOWED and not issubclass(type(child), type):
                    own.append(at := id(child))
                    if at not in children:
                        children[at] = []
                        objects.append(child)
    return objects, children
