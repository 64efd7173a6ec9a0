"""What traced code may have changed, which tells its changes from another thread's."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterable
from types import CellType, CodeType, FrameType

from anyshape.capture.origins import Origin
from anyshape.capture.other_threads import Exclusion, is_alone
from anyshape.capture.state.containers import Entries, Items
from anyshape.capture.state.discovery import CALL_RESULT, Discovery
from anyshape.capture.state.sources import ABSENT, Slot
from anyshape.introspect.observation import Retrace, RunEagerly
from anyshape.introspect.summary import ANY_NAME, Summary


class Stores:
    def __init__(self, state: Discovery, exclusion: Exclusion, learned: set[Hashable]) -> None:
        """What it excludes other threads from is added to `learned`, for later attempts."""
        self._state, self._exclusion, self._learned = state, exclusion, learned
        self.names: set[str] = set()  # The code may have stored to these attributes and globals, or to `ANY_NAME`.
        self.on_new_objects: set[str] = set()  # It has stored to these too, but on objects that are not state.
        self.touched: set[Hashable] = {CALL_RESULT}  # It may have changed the containers with these ids or names.
        self.changed_outside: set[Hashable] = set()  # An import, a cache or another thread has changed these sources.
        self._locks_seen = 0

    def is_touched(self, identity: Hashable) -> bool:
        return not self.touched.isdisjoint(self._with_holders([identity]))

    def may_have_set(self, slot: Slot) -> bool:
        """Tells that of a closure's variable, or of an attribute that a descriptor keeps."""
        mentioned = self._state.mentioned
        is_named = type(slot.owner) is CellType and slot.path.isidentifier() and "__closure__" not in mentioned
        return slot.identity not in self.changed_outside and (
            not is_named or not self.names.isdisjoint((slot.path, slot.name))
        )

    def is_state(self, owner: object) -> bool:
        if self._state.has_reached(owner) or type(owner) in weakref.ProxyTypes:
            return True
        return bool(type(owner).__dictoffset__) and id(_namespace_of(owner)) in self._state.sources

    def note_function(self, code: CodeType, summary: Summary, excludes: bool) -> None:
        """Call it when a function first runs, once the state that it names has been found."""
        used = {*code.co_names, *code.co_freevars} if summary.stores_items else set()
        if excludes:
            containers = (at for at, holders in self._state.holders.items() if not used.isdisjoint(holders))
            self.exclude(summary.stored | summary.stored_cells, containers if used else ())
        self.names |= summary.stored | summary.stored_cells
        self.touched.update(used)

    def note_call(self, frame: FrameType, summary: Summary, origin: Origin) -> None:
        """Notes what a function stores in the objects that it is passed."""
        variables = frame.f_locals
        for parameter, names in summary.stored_on.items():
            if self.is_state(variables.get(parameter)):
                strings = (x for x in variables.values() if type(x) is str)
                self.note_names({*names, *strings, *summary.strings} if ANY_NAME in names else names)
            else:
                self.on_new_objects |= names
        if summary.stores_items and origin is not Origin.LIBRARY:
            self.exclude((), map(id, variables.values()))

    def note_names(self, names: Collection[str]) -> None:
        self.exclude(names)
        self.names.update(names)

    def exclude(self, names: Collection[str], containers: Iterable[int] = ()) -> None:
        """Call it before the code can change these. The trace starts again if another thread has changed one first."""
        state, exclusion = self._state, self._exclusion
        if is_alone():
            return
        found = [
            x for at in containers if isinstance(x := state.unread.get(at) or state.sources.get(at), Entries | Items)
        ]
        found = [x for x in found if x.identity not in exclusion.keys]
        new = set(names) - exclusion.keys - {ANY_NAME}
        if new or found:
            holders = (x for x in self._with_holders(x.identity for x in found) if type(x) is str)
            exclusion.extend(keys := {*new, *holders, *(x.identity for x in found)})
            self._learned |= keys
            changed = {x.identity for x in found if not self.is_touched(x.identity) and _has_changed(x)}
            if changed := changed.union(self._holding_changed(new - self.names)):
                self.changed_outside |= changed
                raise Retrace
        if exclusion.keys and (new or found or self._locks_seen < len(state.locks)):
            self._refuse_deadlock()

    def _refuse_deadlock(self) -> None:
        """A thread must wait before it takes a lock that the traced code may need, and not after."""
        locks, self._locks_seen = self._state.locks, len(self._state.locks)
        self._exclusion.extend([path.rpartition(".")[2] for _, path in locks])
        for lock, path in locks if locks and self._exclusion.frames_in_the_way() else ():
            if not lock.acquire(blocking=False):
                raise RunEagerly(f"another thread holds `{path}`, and uses state that the code changes", is_once=True)
            lock.release()

    def _holding_changed(self, names: set[str]) -> Iterable[Hashable]:
        for source in self._state.sources.values() if names else ():
            if isinstance(source, Entries):
                now, before = source.mapping, source.before
                if any(dict.get(now, x, ABSENT) is not before.get(x, ABSENT) for x in names - source.lifted):
                    yield from () if source.is_whole and self.is_touched(source.identity) else [source.identity]
            elif isinstance(source, Slot) and source.path.rpartition(".")[2] in names and source.has_changed():
                yield source.identity

    def _with_holders(self, identities: Iterable[Hashable]) -> set[Hashable]:
        found, pending = set(), list(identities)
        while pending:
            if (identity := pending.pop()) not in found:
                found.add(identity)
                pending += self._state.holders.get(identity, ()) if isinstance(identity, int) else ()
        return found


def _namespace_of(owner: object) -> object:
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None


def _has_changed(source: Entries | Items) -> bool:
    return next(source.changed_parts(), None) is not None
