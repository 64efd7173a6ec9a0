"""Sorts out, once traced code has run, what it changed in Python's state and what the next call must find there."""

from __future__ import annotations

import threading
from collections.abc import Collection, Hashable
from typing import cast

from anyshape.call.library import frontends
from anyshape.capture.observer import Observer
from anyshape.capture.state.containers import Entries, Items, Tail
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.native import Cached, Computed
from anyshape.capture.state.sources import Instance, Slot, Source
from anyshape.shapes import Symbolic
from anyshape.support.pytree import unnested


class Changes:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._state = observer, observer.state
        self._is_alone = threading.active_count() == 1
        self.own: list[Source] = []
        self.has_foreign = False  # If so, something else has changed what the code read, so the trace is out of date.
        self._changed: set[Hashable] = set()
        for source in [*self._state.sources.values(), *map(Tail, self._state.unread.values())]:
            if isinstance(source, Computed) and not source.reading.write:
                continue
            if isinstance(source, Entries):
                source.settle()
            for part in source.changed_parts():
                if self._is_own(source, part):
                    self.own.append(part)
                    self._changed.add(source.identity)
                elif not isinstance(source, Tail):
                    self.has_foreign |= source.has_changed()

    def _is_own(self, source: Source, part: Source) -> bool:
        """Another thread, an import or a logger may have changed state meanwhile, and that must not be undone."""
        observer = self._observer
        if not isinstance(source, Entries | Items | Tail) or any(map(_is_traced, unnested(part.read()))):
            return True
        if isinstance(source, Entries) and (source.mentioned or source.names) and isinstance(part, Slot):
            if part.name in observer.stored or observer.stores_anything:
                return True
            if not source.is_whole:
                return False
        is_possible = source.identity not in observer.changed_outside
        return is_possible and (self._is_alone or self._is_touched(source.identity, set()))

    def _is_touched(self, identity: Hashable, seen: set[Hashable]) -> bool:
        seen.add(identity)
        holders = self._state.holders.get(identity, ()) if isinstance(identity, int) else ()
        return identity in self._observer.touched or any(self._is_touched(x, seen) for x in holders if x not in seen)

    def undo(self) -> None:
        for source in self.own:
            source.restore()

    def guards(self, more: Collection[Source] = (), kept: Collection[int] = ()) -> StateGuards:
        """Call it outside the trace, after `undo`. The call leaves the objects with the ids in `kept` somewhere."""
        state, pinned = self._state, {*kept, *self._changed}
        for value in state.transient.values():
            if type(value).__weakrefoffset__ and not isinstance(value, type):
                instance = Instance(value, None, "")
                cast(Instance, state.sources.setdefault(instance.identity, instance)).weaken()
        sources = [*state.sources.values(), *more]
        sources += (Cached(wrapper, state.paths[id(wrapper)]) for wrapper in state.caches.values())
        replaceable: dict[int, Source] = {}
        for source in sources:
            if isinstance(source, Computed):  # The code may have read it inside a `with` that had set it.
                source.contents = source.read()
            elif isinstance(source, Items | Entries):
                container = source.container if isinstance(source, Items) else source.mapping
                is_data = isinstance(source, Items) or (source.is_whole and not (source.lifted or source.mentioned))
                is_compared = not self._observer.compared.isdisjoint(state.holders.get(id(container), ()))
                if is_data and type(container) in (list, dict, set) and not (id(container) in pinned or is_compared):
                    replaceable[id(container)] = source
                vars(source).pop("before", None)  # It holds values that the code never read.
        return StateGuards(sources, replaceable, frozenset([*state.paths, *state.unread]))


def _is_traced(value: object) -> bool:
    return isinstance(value, Symbolic) or any(own.traced_tensor(value) is not None for own in frontends())
