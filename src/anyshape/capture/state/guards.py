"""Checks, at every call, that the state which a trace read means what it meant then."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from anyshape.capture.state.containers import Entries, Items
from anyshape.capture.state.native import Computed
from anyshape.capture.state.sources import ABSENT, Instance, Source, are_interchangeable, holder_id
from anyshape.runtime.guard_table import UNCHANGED, GuardTable

_Found = list[tuple[Source, list[Any]]]
_UNREADABLE = RuntimeError, AttributeError, ValueError  # It was deleted, released, or resized by another thread.


class StateGuards:
    """One native check finds the common case, in which every source holds the very same objects as at the last call.

    Where a guard fails and its source holds an equal value, guards for that value take its place.
    """

    def __init__(
        self, sources: Sequence[Source], replaceable: Mapping[int, Source] = {}, known: Collection[int] = ()
    ) -> None:
        """An equal container may take the place of one in `replaceable`, unless its id is among the `known`."""
        self._sources, self._replaceable, self._known = sources, replaceable, known
        self.table = GuardTable()
        # The code was passed these objects or has weak references to them. No guard holds once one has died.
        self.transient = [x.reference for x in sources if isinstance(x, Instance) and x.reference]
        self._guarded: list[Source] = []
        for source in sources:
            if isinstance(source, Entries) and source.mentioned and source.has_changed():
                self.table.same(False, bool, True)  # Its own guard would be made of the keys that it has now.
            else:
                source.add_guards(self.table, source.contents)
            self._guarded += [source] * (len(self.table) - len(self._guarded))

    def holds(self) -> bool:
        try:
            for _ in range(len(self._guarded) + 1):
                if (number := self.table.first_failure()) == UNCHANGED:
                    return True
                if (found := self._equal_state(self._guarded[number])) is None:
                    return False
                table = GuardTable()
                for source, contents in found:
                    source.add_guards(table, contents)
                self.table.replace(number, table)
                if table.first_failure() != UNCHANGED:  # Each read gives a new object, so only Python can compare.
                    (table := GuardTable()).same(True, _Comparison(self._replaceable, self._known).holds, found[0][0])
                    self.table.replace(number, table)
        except _UNREADABLE:
            pass
        return False

    def _equal_state(self, source: Source) -> _Found | None:
        return _Comparison(self._replaceable, self._known).equal_state(source)

    def changes(self) -> Iterator[Source]:
        """Yields the smallest sources that no longer mean what they did."""
        comparison = _Comparison(self._replaceable, self._known)
        for source in self._sources:
            with suppress(*_UNREADABLE):
                if not comparison.holds(source):
                    yield from (part for part in source.changed_parts() if not comparison.holds(part))

    def reached(self) -> Iterator[int]:
        """Yields the ids of the objects that the code could reach, and of what holds their state."""
        return chain(self._known, map(holder_id, self._sources))

    def may_have_changed(self) -> bool:
        with suppress(*_UNREADABLE):
            return self.table.first_failure() != UNCHANGED
        return True

    def first_change(self) -> str | None:
        """Describes the change that made `holds` false, without a look at all the sources."""
        with suppress(*_UNREADABLE):
            if (number := self.table.first_failure()) != UNCHANGED:
                source, comparison = self._guarded[number], _Comparison(self._replaceable, self._known)
                return next((x for x in source.changed_parts() if not comparison.holds(x)), source).describe_change()
        return None


class _Comparison(NamedTuple):
    replaceable: Mapping[int, Source]
    known: Collection[int]

    def holds(self, source: Source) -> bool:
        return self.equal_state(source) is not None

    def equal_state(self, source: Source) -> _Found | None:
        """Returns what the source and each new container in it hold, or None if that means something else."""
        found: _Found = [(source, now := source.read())]
        if isinstance(source, Computed):
            return found if now == source.contents else None
        return found if self._all_equal(now, source.contents, found) else None

    def _all_equal(self, new: Sequence[Any], old: Sequence[Any], found: _Found) -> bool:
        return len(new) == len(old) and all(self._equal(one, other, found) for one, other in zip(new, old, strict=True))

    def _equal(self, new: Any, old: Any, found: _Found) -> bool:
        if are_interchangeable(new, old):
            return True
        if type(new) is not type(old) or id(old) not in self.replaceable or id(new) in self.known:
            return False
        if any(source.identity == id(new) for source, _ in found):  # It may contain itself.
            return False
        source = Entries(new, "") if type(new) is dict else Items(new, type(new), "")
        if isinstance(source, Entries):
            source.is_whole = True
        found.append((source, now := source.read()))
        return self._all_equal(now, self.replaceable[id(old)].contents, found)


class ArgumentGuard(NamedTuple):
    """Something that the code asked of a tensor argument, apart from what its signature holds."""

    position: int
    question: str
    read: Callable[[Any], object]
    answer: object

    @property
    def is_usual(self) -> bool:
        """Whether a plain, dense tensor gives this answer."""
        return self.answer is ABSENT or self.answer is True


class ArgumentGuards(NamedTuple):
    guards: Sequence[ArgumentGuard]
    compared: frozenset[int]  # These are the ids of the state's tensors, if the code could tell an argument from them.

    def __bool__(self) -> bool:
        return any(chain(self.guards, self.compared))

    def failure(self, tensors: Sequence[Any]) -> str | None:
        if not self.compared.isdisjoint(map(id, tensors)):
            return "an argument is also a tensor of its own state, and the code compares identities"
        for position, question, read, answer in self.guards:
            if not are_interchangeable(read(tensors[position]), answer):
                return f"{question} of an argument has changed"
        return None
