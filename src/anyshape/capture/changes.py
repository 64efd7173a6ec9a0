"""Sorts out, once traced code has run, what it changed in Python's state and what the next call must find there."""

from __future__ import annotations

import threading
from collections.abc import Collection, Hashable
from typing import cast

import numpy as np

from anyshape.call.library import frontends
from anyshape.capture.finalizers import is_watched, watched_in, weakened
from anyshape.capture.observer import Observer
from anyshape.capture.state.containers import Entries, Items, Tail
from anyshape.capture.state.guards import StateGuards
from anyshape.capture.state.native import NUMPY_ERRORS, Cached, Computed, HandledException
from anyshape.capture.state.sources import Attribute, Instance, Slot, Source
from anyshape.introspect.summary import ANY_NAME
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
        self.dropped = self._first_dropped()

    def _first_dropped(self) -> str | None:
        """Names a place from which the code has dropped an object with a finalizer, which a guard would keep alive."""
        removed = [(x, source.path) for source in self.own for x in _removed_from(source)]
        if not (found := [(x, path, inner) for x, path in removed if (inner := set(watched_in([x])))]):
            return None
        holders = (x for x in self._state.sources.values() if isinstance(x, Entries | Items | Slot))
        held = {id(value) for source in holders for value in source.read()}
        kept = {at for source in self.own for at in watched_in(source.read())}
        return next((path for x, path, inner in found if id(x) not in held and not inner <= kept), None)

    def _is_own(self, source: Source, part: Source) -> bool:
        """Another thread, an import or a logger may have changed state meanwhile, and that must not be undone."""
        stores = self._observer.stores
        if any(map(_is_traced, unnested(part.read()))):
            return True
        if not isinstance(source, Entries | Items | Tail):
            return self._is_alone or not isinstance(source, Attribute) or stores.may_have_set(source)
        if isinstance(source, Entries) and (source.mentioned or source.names) and isinstance(part, Slot):
            names = stores.names | stores.on_new_objects if self._is_alone else stores.names
            if part.name in names or ANY_NAME in names:
                return True
            if not source.is_whole:
                return False
        is_possible = source.identity not in stores.changed_outside
        is_named = isinstance(part, Slot) and part.name in stores.names  # The dict may be an object's `__dict__`.
        return is_possible and (self._is_alone or is_named or stores.is_touched(source.identity))

    def undo(self) -> None:
        for source in self.own:
            source.restore()

    def guards(self, more: Collection[Source] = (), kept: Collection[int] = ()) -> StateGuards:
        """Call it outside the trace, after `undo`. The call leaves the objects with the ids in `kept` somewhere."""
        state, pinned = self._state, {*kept, *self._changed}
        watched = {id(x): x for x in state.objects() if is_watched(x) and id(x) not in kept}
        for value in (state.transient | watched).values():
            if type(value).__weakrefoffset__ and not isinstance(value, type):
                instance = Instance(value, None, "")
                cast(Instance, state.sources.setdefault(instance.identity, instance)).weaken()
        sources = [*state.sources.values(), *more]
        sources += (Cached(wrapper, state.paths[id(wrapper)]) for wrapper in state.caches.values())
        sources += [HandledException(self._observer.is_in_handler)] * self._observer.asks_for_exception
        sources += [Computed(NUMPY_ERRORS)] * (self._observer.uses_numpy or id(vars(np)) in state.sources)
        sources = [part for source in sources for part in weakened(source, set(watched))] if watched else sources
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


def _removed_from(source: Source) -> list[object]:
    kept = set(map(id, source.read()))
    return [x for x in source.contents if id(x) not in kept]


def _is_traced(value: object) -> bool:
    return isinstance(value, Symbolic) or any(own.traced_tensor(value) is not None for own in frontends())
