"""Ties what a function has learned from its traces to the lives of the objects that they read."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from typing import Any

from anyshape.call.arguments import Arguments
from anyshape.call.tree import Constant, walk
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.lifting import may_hold_memory, replaced_objects


def objects_in(arguments: Arguments) -> list[Constant]:
    """Returns the arguments that are known by their identity."""
    trees = (tree for root in arguments.spec for _, tree in walk(root))
    return [tree for tree in trees if isinstance(tree, Constant) and tree.is_object]


class Lifetimes:
    def __init__(self, on_death: Callable[[], None]) -> None:
        """`on_death` is a method of the owner, which is not kept alive."""
        owner = weakref.WeakMethod(on_death)
        self._on_death = lambda _: (method := owner()) and method()
        self._passed: dict[Hashable, list[Constant]] = {}  # Each kind of call is passed these objects.
        self._traces: list[tuple[weakref.ref[StateGuards], Hashable]] = []
        self._alarms: dict[int, weakref.ref[Any]] = {}

    def add(self, key: Hashable, passed: list[Constant], guards: StateGuards | None) -> None:
        """Notes a trace, whose spec from now on refers only weakly to the objects that it was passed."""
        if passed:
            self._passed.setdefault(key, passed)
        if guards:
            self._traces = [*(x for x in self._traces if x[0]()), (weakref.ref(guards), key)]
        for value in [*(x.value for x in passed), *(x() for x in (guards.transient if guards else ()))]:
            with suppress(TypeError):
                self._alarms[id(value)] = weakref.ref(value, self._on_death)
        for constant in passed:
            if constant.kind.__weakrefoffset__ and not issubclass(constant.kind, type):
                constant.weaken()

    def suspects(self) -> list[object]:
        """Returns the objects that may have no other owner. None stands for one that has died."""
        found = [x.value for passed in self._passed.copy().values() for x in passed]
        found += (x for guards, _ in self._guards() for x in _suspects_of(guards))
        if any(x is None for x in found):
            self._on_death(None)  # The lock was taken when it died.
        return list(filter(may_hold_memory, found))

    def take_ended(self, dead: Collection[int]) -> tuple[set[StateGuards], list[Hashable]]:
        """Returns the traces and the kinds of call that need an object which has died, or has one of these ids."""

        def has_ended(values: Iterable[object]) -> bool:
            return any(x is None or id(x) in dead for x in values)

        keys = [key for key, passed in self._passed.copy().items() if has_ended(x.value for x in passed)]
        for key in keys:
            self._passed.pop(key, None)
        self._alarms = {at: alarm for at, alarm in self._alarms.copy().items() if alarm() is not None}
        traces = self._guards()
        gone = {x for x, key in traces if key in keys or has_ended(_suspects_of(x, with_replaced=bool(dead)))}
        self._traces = [(weakref.ref(x), key) for x, key in traces if x not in gone]
        return gone, keys

    def _guards(self) -> list[tuple[StateGuards, Hashable]]:
        return [(guards, key) for reference, key in self._traces if (guards := reference())]


def _suspects_of(guards: StateGuards, with_replaced: bool = True) -> list[object]:
    replaced = replaced_objects(guards.changes()) if with_replaced and guards.may_have_changed() else []
    return [*(reference() for reference in guards.transient), *replaced]
